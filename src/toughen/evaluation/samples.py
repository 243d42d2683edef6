"""The samples under evaluation, and the model's predictions for them before any attack."""

from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from toughen.data.splits import Bounds, Split, to_input_units
from toughen.errors import InputError
from toughen.evaluation.target_model import TargetModel
from toughen.evaluation.verifier import Verifier, is_correct
from toughen.parallel import process_group

MAX_TARGET_COUNT = 9


@dataclass(frozen=True)
class Samples:
    """The rows `indices` of `split`, which are loaded onto `device` on demand."""

    split: Split
    indices: Tensor
    bounds: Bounds
    device: torch.device

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> Tensor:
        """All labels, on the CPU."""
        return self.split.labels[self.indices].cpu()

    def load_batch(self, positions: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return a float32 copy of the inputs at `indices[positions]`, and their labels."""
        batch = self.split[self.indices[positions]].to(self.device)
        return to_input_units(batch.inputs, self.bounds).contiguous(), batch.labels

    def load_all_inputs(self) -> Tensor:
        """Return a float32 copy of all inputs, on the CPU."""
        inputs = torch.empty(len(self), *self.split.inputs.shape[1:])
        for chunk in self.list_chunks():
            inputs[chunk] = self.load_batch(chunk)[0]
        return inputs

    def list_chunks(self) -> list[slice]:
        """Return slices that cover all samples, each small enough to load at once."""
        size = self.split.samples_per_chunk
        return [slice(start, start + size) for start in range(0, len(self), size)]


@dataclass(frozen=True)
class CleanPredictions:
    """The model's results on unperturbed inputs: CPU tensors with one row for each sample."""

    num_classes: int
    predictions: Tensor
    correctness: Tensor
    targets: Tensor  # the most likely wrong classes, in descending order
    target_margins: Tensor  # the true logit minus the logit of each target


def predict_clean(
    samples: Samples, verifier: Verifier, model: TargetModel, num_classes: int
) -> CleanPredictions:
    """Classify all samples. Each rank computes one shard, and all ranks return the whole result.

    Raises:
        InputError: An output is NaN or positive infinity.
    """
    shards = samples.indices.tensor_split(process_group.get_world_size())
    shard = replace(samples, indices=shards[process_group.get_rank()])
    parts = []
    for chunk in shard.list_chunks():
        x, y = shard.load_batch(chunk)
        outputs = verifier.compute_outputs(x)
        is_invalid = ~(outputs < torch.inf).all(1)
        if is_invalid.any():
            index = int(shard.indices[chunk][is_invalid.cpu()][0])
            raise InputError(
                f"the model's output is NaN or infinite for sample {index}; check its weights"
            )
        correctness = is_correct(outputs, y).float()
        if verifier.eot_sample_count > 1:
            correctness = verifier.measure_correctness(x, y)
        logits = model.compute_logits(x, outputs)
        other_logits = logits.scatter(1, y[:, None], -torch.inf)
        target_logits, targets = other_logits.topk(min(MAX_TARGET_COUNT, logits.shape[1] - 1))
        margins = logits.gather(1, y[:, None]) - target_logits
        parts.append([part.cpu() for part in (outputs.argmax(1), correctness, targets, margins)])
    all_parts = chain.from_iterable(process_group.all_gather_object(parts))
    predictions, correctness, targets, margins = map(torch.cat, zip(*all_parts, strict=True))
    return CleanPredictions(
        num_classes=num_classes,
        predictions=predictions,
        correctness=correctness,
        targets=targets,
        target_margins=margins,
    )
