"""Logging of epoch records to TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toughen.errors import import_optional
from toughen.storage.records import EpochRecord
from toughen.training.trainer import EpochCallback


def require_tensorboard() -> None:
    """Check that TensorBoard is installed.

    Raises:
        InputError: If it is not.
    """
    import_optional("tensorboard", "tensorboard")


@contextmanager
def open_tensorboard_log(directory: Path, from_step: int) -> Iterator[EpochCallback]:
    """Yield a function that logs the metrics of an epoch record.

    Args:
        directory: The directory for the event files.
        from_step: The step that training resumes from. Earlier events of later steps are purged.
    """
    from torch.utils.tensorboard import SummaryWriter

    def log_epoch(record: EpochRecord) -> None:
        for name, value in record.items():
            if name not in ("epoch", "step"):
                writer.add_scalar(name, value, record["step"])
        writer.flush()

    with SummaryWriter(str(directory), purge_step=from_step + 1) as writer:
        yield log_epoch
