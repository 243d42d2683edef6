"""The counters and the history of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from toughen.storage.records import EpochRecord

# The checkpoint's key for each field.
_STORED_KEYS = {
    "step": "step",
    "fraction": "progress",
    "elapsed_seconds": "seconds",
    "step_seconds": "step_seconds",
    "step_passes": "step_passes",
    "epoch_step_count": "epoch_steps",
    "epoch_seconds": "epoch_seconds",
    "snapshot_step": "healthy_step",
    "best_epoch": "best_epoch",
    "is_finished": "finished",
}


@dataclass
class TrainingProgress:
    """How far a run has advanced."""

    step: int = 0  # number of completed steps
    fraction: float = 0.0  # of the budget
    elapsed_seconds: float = 0.0  # over all process invocations, up to the last checkpoint
    step_seconds: float = 0.0  # median duration of recent steps
    step_passes: int = 1  # cost of such a step, in forward passes per sample
    epoch_step_count: int = 0  # in the current epoch
    epoch_seconds: float = 0.0  # spent on those steps
    snapshot_step: int = 0  # the step that the guard would roll back to
    best_epoch: int | None = None  # counted from 1
    is_finished: bool = False
    history: list[EpochRecord] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        counters = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        return {"position": counters, "history": self.history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, key in _STORED_KEYS.items():
            setattr(self, name, state["position"][key])
        self.history = state["history"]
