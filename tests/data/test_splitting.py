from data_fixtures import (
    write_class_directories,
)

from toughen.data import LoadOptions, load_data
from toughen.settings.recipe import DataSettings


def test_build_splits_test_split_is_stratified_seeded_and_spares_rare_classes():
    write_class_directories("dataset", {"common": 70, "other": 29, "rare": 1})
    data = load_data("dataset")
    assert data.test.labels.bincount(minlength=3).tolist() == [7, 3, 0]
    other = load_data("dataset", LoadOptions(DataSettings(split_seed=1)))
    assert (
        data.file_names.tolist()
        == load_data("dataset").file_names.tolist()
        != other.file_names.tolist()
    )
    assert len(set(data.file_names.tolist())) == 100
