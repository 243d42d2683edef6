"""The datasets that can be requested by name. To add one, add an entry to `DATASETS`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from toughen.data.downloads import Download

SAMPLE_FILE = Path(__file__).with_name("sample") / "fashion.npz"


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """How to obtain, read and recognize a named dataset, and its defaults.

    A copy on disk is recognized if it has the dataset's split sizes and class count, and matches
    `leading_labels` or `leading_classes`. A dataset with neither is only available by name.

    Attributes:
        source: The files to download, or the path of a file inside the package.
        reader: The key in `toughen.data.readers.READERS` of the reader for those files.
        shape: The shape of one sample.
        num_classes: The number of classes.
        train_count: The number of samples in the training split.
        test_count: The number of samples in the test split.
        class_names: The class names, if the files do not contain them.
        leading_labels: The first training labels. They distinguish datasets with the same layout
            and sizes, such as MNIST and KMNIST.
        leading_classes: The first class names, if the files contain class names.
        default_eps: The default eps for each norm, as a fraction of the input range. If None,
            the defaults for RGB images apply.
        is_flip_invariant: Whether a horizontal flip preserves the label.
    """

    source: Download | Path
    reader: str
    shape: tuple[int, ...]
    num_classes: int
    train_count: int
    test_count: int
    class_names: tuple[str, ...] | None = None
    leading_labels: tuple[int, ...] = ()
    leading_classes: tuple[str, ...] = ()
    default_eps: Mapping[str, float] | None = None
    is_flip_invariant: bool = False


_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)

DATASETS = {
    "sample": DatasetSpec(
        source=SAMPLE_FILE,
        reader="npz",
        shape=(1, 28, 28),
        num_classes=10,
        train_count=7000,
        test_count=1000,
        class_names=_FASHION_CLASSES,
        default_eps={"linf": 0.1},
        is_flip_invariant=True,
    ),
    "cifar10": DatasetSpec(
        source=Download(
            "https://www.cs.toronto.edu/~kriz/",
            {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        ),
        reader="cifar10",
        shape=(3, 32, 32),
        num_classes=10,
        train_count=50_000,
        test_count=10_000,
        class_names=_CIFAR10_CLASSES,
        leading_labels=(6, 9, 9, 4, 1, 1, 2, 7, 8, 3),
        is_flip_invariant=True,
    ),
    "cifar100": DatasetSpec(
        source=Download(
            "https://www.cs.toronto.edu/~kriz/",
            {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        ),
        reader="cifar100",
        shape=(3, 32, 32),
        num_classes=100,
        train_count=50_000,
        test_count=10_000,
        leading_classes=("apple", "aquarium_fish", "baby"),
        is_flip_invariant=True,
    ),
    "tiny-imagenet": DatasetSpec(
        source=Download(
            "http://cs231n.stanford.edu/",
            {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
        ),
        reader="tiny-imagenet",
        shape=(3, 64, 64),
        num_classes=200,
        train_count=100_000,
        test_count=10_000,
        leading_classes=("n01443537", "n01629819", "n01641577"),
        is_flip_invariant=True,
    ),
    "mnist": DatasetSpec(
        source=Download(
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            {
                "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
                "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
                "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
            },
        ),
        reader="idx",
        shape=(1, 28, 28),
        num_classes=10,
        train_count=60_000,
        test_count=10_000,
        class_names=tuple("0123456789"),
        leading_labels=(5, 0, 4, 1, 9, 2, 1, 3, 1, 4),
        default_eps={"linf": 0.3},
    ),
    "fashion-mnist": DatasetSpec(
        source=Download(
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            {
                "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
                "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
                "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
            },
        ),
        reader="idx",
        shape=(1, 28, 28),
        num_classes=10,
        train_count=60_000,
        test_count=10_000,
        class_names=_FASHION_CLASSES,
        leading_labels=(9, 0, 0, 3, 0, 2, 7, 2, 5, 5),
        default_eps={"linf": 0.1},
        is_flip_invariant=True,
    ),
}
