"""Execution of attack batches: seeding, sharding over ranks, and the journal."""

import time

from torch import Tensor

from toughen.attacks import Attack
from toughen.evaluation.context import EvaluationContext
from toughen.evaluation.oracle import BatchAttackResult, VerifyingOracle
from toughen.parallel import process_group
from toughen.runtime.rng import seed_generators
from toughen.storage.journal import Journal


class BatchExecutor:
    """Numbers and seeds every batch of an evaluation, so that a resumed one repeats it exactly.

    Args:
        context: The evaluation's inputs.
        journal: Stores finished batches. Only rank 0 has one.
    """

    def __init__(self, context: EvaluationContext, journal: Journal | None = None) -> None:
        self.context = context
        self._journal = journal
        self._batch_number = 0
        self._timed_seconds, self._timed_passes = 0.0, 0

    @property
    def seconds_per_pass(self) -> float | None:
        """The mean duration of one row's pass with all its EOT samples, once it is measured."""
        return self._timed_seconds / self._timed_passes if self._timed_passes else None

    def run_or_load_batch(
        self,
        oracle: VerifyingOracle,
        attack: Attack,
        indices: Tensor,
        targets: Tensor,
        keep_examples: bool,
    ) -> BatchAttackResult:
        """Return the next batch's result, from the journal if it is there. All ranks call this.

        Args:
            oracle: An unused oracle.
            attack: The attack.
            indices: Each row's position in `context.samples`.
            targets: Each row's target class.
            keep_examples: Whether the result includes the adversarial examples.
        """
        pass_counter, journal = self.context.pass_counter, self._journal
        self._batch_number += 1
        entry = None if journal is None else journal.read(self._batch_number)
        if entry := process_group.broadcast_object(entry):
            tensors, (pass_counter.forward, pass_counter.backward) = entry
            return BatchAttackResult(**tensors)
        start_time, start_passes = time.monotonic(), pass_counter.total
        result = self._run_on_all_ranks(oracle, attack, indices, targets, keep_examples)
        self._timed_seconds += time.monotonic() - start_time
        pass_count = pass_counter.total - start_passes
        self._timed_passes += pass_count // self.context.model.eot_sample_count
        if journal is not None:
            journal.write(
                self._batch_number, vars(result), [pass_counter.forward, pass_counter.backward]
            )
        return result

    def _run_on_all_ranks(
        self,
        oracle: VerifyingOracle,
        attack: Attack,
        indices: Tensor,
        targets: Tensor,
        keep_examples: bool,
    ) -> BatchAttackResult:
        samples, pass_counter = self.context.samples, self.context.pass_counter
        # All rows of a sample go to one rank, so that a success removes them together.
        ranks = indices.unique(return_inverse=True)[1] % process_group.get_world_size()
        is_local = ranks == process_group.get_rank()
        start_forward, start_backward = pass_counter.forward, pass_counter.backward
        shard = None
        if is_local.any():
            self._seed_batch()
            x, y = samples.load_batch(indices[is_local])
            shard = oracle.run_attack(
                attack, indices[is_local].to(x.device), x, y, targets[is_local].to(x.device)
            )
            if not keep_examples:
                shard.examples = shard.examples[:0].clone()
        local = (
            shard,
            pass_counter.forward - start_forward,
            pass_counter.backward - start_backward,
        )
        shards, forward, backward = zip(*process_group.all_gather_object(local), strict=True)
        pass_counter.forward = start_forward + sum(forward)
        pass_counter.backward = start_backward + sum(backward)
        nonempty_shards = [shard for shard in shards if shard is not None]
        return BatchAttackResult.from_shards(nonempty_shards, ranks.argsort(stable=True))

    def _seed_batch(self) -> None:
        # Rank 0 uses the same random stream as a single process.
        rank_key = [] if process_group.is_main_process() else [process_group.get_rank()]
        device, seed = self.context.samples.device, self.context.seed
        seed_generators(device, seed, "search", self._batch_number, *rank_key)
