import json
import shutil
from pathlib import Path

import pytest
import torch
from data_fixtures import (
    save_image_file,
)
from PIL import Image
from toy_models import TinyNet

import toughen
from toughen import InputError
from toughen.cli import main
from toughen.data import LoadOptions, load_data
from toughen.data.leakage import exclude_training_samples
from toughen.settings.recipe import DataSettings


@pytest.fixture
def directory_run(sample):
    for row in range(300):
        name = sample.classes[sample.train.labels[row]].replace("/", " ")
        save_image_file(
            Image.fromarray(sample.train.inputs[row, 0].numpy()), f"photos/{name}/{row}.png"
        )
    overrides = {"data.channels": 1, "threat.eps": 0.02, "closing.limit": 0, "batch_size": 16}
    return toughen.train(TinyNet(), "photos", epochs=3, settings=overrides, out="run")


def make_data_settings():
    return DataSettings(size=(28, 28), channels=1)


def test_evaluate_training_files_are_excluded_and_splits_recorded(directory_run):
    splits = json.loads(Path("run/splits.json").read_text())
    assert (len(splits["test"]), len(splits["validation"])) == (30, 14)
    assert not set(splits["test"]) & set(splits["validation"])
    options = {"attacks": "fgsm", "threat": directory_run.threat}
    assert toughen.evaluate(directory_run.model, "photos", **options).samples == 30
    whole_result = toughen.evaluate(directory_run.model, "photos", whole=True, **options)
    assert whole_result.samples == 300 and not whole_result.reliable
    assert "validated on 270 of the 300" in whole_result.warnings[-1]
    for name in splits["test"][:20]:
        Path("photos", name).unlink()
    result = toughen.evaluate(directory_run.model, "photos", **options)
    assert len(load_data("photos").test) == 28 and result.samples <= 10
    assert "those were left out" in result.warnings[-1]


def test_evaluate_renamed_training_files_are_excluded_after_fine_tuning(directory_run, capsys):
    splits = json.loads(Path("run/splits.json").read_text())
    unseen = {Path("photos", name) for name in splits["test"]}
    for path in list(Path("photos").glob("*/*")):
        mark = "unseen" if path in unseen else "seen"
        path.rename(path.with_name(f"{mark}-{path.name}"))
    data = load_data("photos")
    unseen_count = sum(
        "unseen" in name for name in data.get_file_names(slice(len(data.train), None))
    )
    assert 0 < unseen_count < 30
    start = "--model toy_models:TinyNet --weights run/best.safetensors --data photos --eps 0.02"
    assert main(f"eval {start} --attacks fgsm --allow-chance --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == unseen_count
    assert main(f"train {start} --epochs 1 --out again --set closing.attacks=fgsm".split()) == 0
    fine_tuned = toughen.Run("again", TinyNet())
    assert fine_tuned.before["samples"] == fine_tuned.test["samples"] == unseen_count
    assert set(directory_run.model.trained_on) < set(fine_tuned.model.trained_on)

    resized = load_data("photos", LoadOptions(DataSettings(size=(20, 20), channels=3)))
    assert (
        len(exclude_training_samples(resized, directory_run.model.trained_on).split) == unseen_count
    )


def test_evaluate_only_training_files_raises_input_error(directory_run, evaluation_batch):
    overrides = {"data.channels": 1, "closing.limit": 0, "validation.size": 1}
    run = toughen.train(
        TinyNet(),
        "photos",
        directory_run.threat,
        test=evaluation_batch,
        epochs=1,
        settings=overrides,
    )
    with pytest.raises(InputError, match="validated on 30 of the 30"):
        toughen.evaluate(run.model, "photos", directory_run.threat)


def test_evaluate_other_directory_uses_stored_classes_and_decoding(directory_run, capsys):
    for path in Path("photos/Trouser").iterdir():
        with Image.open(path) as image:
            save_image_file(image.resize((56, 56)).convert("RGB"), Path("test/Trouser", path.name))
    command = ["--model", "toy_models:TinyNet", "--data", "test", "--attacks", "fgsm", "--json"]
    for source in (["run"], ["--weights", "run/best.safetensors", "--eps", "0.02"]):
        assert main(["eval", *source, *command]) == 0
        summary = json.loads(capsys.readouterr().out)
        assert list(summary["per_class"]) == ["Trouser"] and summary["clean_accuracy"] > 0.7
    with pytest.raises(InputError, match="10 outputs and the data 1 classes"):
        toughen.evaluate(
            TinyNet(), load_data("test", LoadOptions(make_data_settings())), directory_run.threat
        )
    Path("test/Trouser").rename("test/Hat")
    assert main(["eval", "run", *command]) == 2
    assert "has the class 'Hat'" in capsys.readouterr().err


def test_resume_copied_directory_gives_identical_weights(directory_run):
    def interrupt(epoch):
        raise KeyboardInterrupt

    overrides = {
        "data.channels": 1,
        "threat.eps": 0.02,
        "closing.limit": 0,
        "optimizer.name": "adamw",
    }
    model, options = TinyNet(), {"epochs": 2, "settings": overrides | {"optimizer.lr": 0.01}}
    whole = toughen.train(model, "photos", **options)
    with pytest.raises(KeyboardInterrupt):
        toughen.train(model, "photos", callback=interrupt, out="cut", **options)
    shutil.copytree("photos", "moved")
    resumed = toughen.resume("cut", model, data="moved")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
