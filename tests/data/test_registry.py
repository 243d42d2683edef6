from toughen.data.readers import READERS
from toughen.data.registry import DATASETS, SAMPLE_FILE
from toughen.data.sizes import DatasetInfo


def test_sample_dataset_is_small_balanced_and_credited(sample):
    assert SAMPLE_FILE.stat().st_size <= 4_000_000
    assert sample.train.labels.bincount().tolist() == [700] * 10
    assert sample.test.inputs.shape == (1000, 1, 28, 28)
    assert "Zalando" in SAMPLE_FILE.with_name("LICENSE").read_text()


def test_datasets_checksums_match_torchvision():
    from torchvision import datasets

    for name, torchvision_dataset in (
        ("cifar10", datasets.CIFAR10),
        ("cifar100", datasets.CIFAR100),
    ):
        assert DATASETS[name].source.md5_by_file == {
            torchvision_dataset.filename: torchvision_dataset.tgz_md5
        }
    for name, torchvision_dataset in (
        ("mnist", datasets.MNIST),
        ("fashion-mnist", datasets.FashionMNIST),
    ):
        assert DATASETS[name].source.md5_by_file == dict(torchvision_dataset.resources)


def test_datasets_sample_spec_matches_its_file(sample):
    spec = DATASETS["sample"]
    expected = DatasetInfo(spec.shape, spec.num_classes, spec.train_count, spec.test_count)
    assert DatasetInfo.from_splits(sample) == expected


def test_datasets_every_spec_names_a_registered_reader():
    assert {spec.reader for spec in DATASETS.values()} <= READERS.keys()
