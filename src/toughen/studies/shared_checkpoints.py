"""Checkpoints that several trials share, because they are identical until a remedy starts."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from toughen.remedies import Remedy
from toughen.studies.identity import hash_json
from toughen.studies.plan import Trial

SharedCheckpoints = dict[int, str]  # the key of the checkpoint after each epoch, in ascending order


def plan_shared_checkpoints(trials: Sequence[Trial]) -> dict[str, SharedCheckpoints]:
    """Return the checkpoints that each trial shares with another one, by trial key.

    Two trials have the same checkpoint key for an epoch if they are identical up to that epoch.
    """
    branch_epochs: dict[str, set[int]] = defaultdict(set)
    for trial in trials:
        for remedy in trial.remedies.values():
            branch_epochs[trial.settings_digest].add(_count_epochs_before_start(trial, remedy))
    candidates = {
        trial.key: {
            epoch: _compute_checkpoint_key(trial, epoch)
            for epoch in sorted(branch_epochs[trial.settings_digest])
            if 0 < epoch < (trial.recipe.epochs or 0)
        }
        for trial in trials
    }
    trial_counts = Counter(key for keys in candidates.values() for key in keys.values())
    return {
        trial_key: {epoch: key for epoch, key in keys.items() if trial_counts[key] > 1}
        for trial_key, keys in candidates.items()
    }


def _count_epochs_before_start(trial: Trial, remedy: Remedy) -> int:
    return math.floor(remedy.start * (trial.recipe.epochs or 0) + 1e-9)


def _compute_checkpoint_key(trial: Trial, epoch: int) -> str:
    active_remedy_digests = [
        trial.remedy_digests[name]
        for name, remedy in trial.remedies.items()
        if _count_epochs_before_start(trial, remedy) < epoch
    ]
    # The guard adds a remedy for robust overfitting only to a run that has none.
    guard_may_add_remedy = trial.recipe.guard.enabled and not trial.remedies
    return hash_json([trial.settings_digest, epoch, active_remedy_digests, guard_may_add_remedy])
