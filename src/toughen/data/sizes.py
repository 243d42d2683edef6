"""The size of a dataset. That of a named dataset is available without downloading it."""

from dataclasses import dataclass, replace

from toughen.data.downloads import Download
from toughen.data.registry import DATASETS
from toughen.data.splits import DatasetSplits


@dataclass(frozen=True)
class DatasetInfo:
    """The shape of a sample, and the numbers of classes, training samples and test samples."""

    shape: tuple[int, ...]
    num_classes: int
    train_count: int
    test_count: int

    @classmethod
    def from_splits(cls, data: DatasetSplits) -> "DatasetInfo":
        """Return the sizes of the loaded `data`."""
        return cls(tuple(data.shape), data.num_classes, len(data.train), len(data.test or ()))

    def limit_train_size(self, train_samples: int | None) -> "DatasetInfo":
        """Return a copy with at most `train_samples` training samples. None sets no limit."""
        return replace(self, train_count=min(self.train_count, train_samples or self.train_count))


PUBLIC_SIZES = {
    name: DatasetInfo(spec.shape, spec.num_classes, spec.train_count, spec.test_count)
    for name, spec in DATASETS.items()
    if isinstance(spec.source, Download)
}
