"""The summary that `toughen train` prints."""

from toughen.cli import main


def test_train_declining_accuracy_prints_best_epoch_last_epoch_and_gap(monkeypatch, capsys):
    accuracies = iter([0.56, 0.49])
    metric_names = ["clean_accuracy", "fgsm_accuracy", "pgd_accuracy"]
    monkeypatch.setattr(
        "toughen.training.callbacks.validation.validate",
        lambda *_: dict.fromkeys(metric_names, next(accuracies)),
    )
    flags = "--model toy_models:TinyNet --epochs 2 --set train_samples=256 closing.limit=0"
    assert main(["train", "--data", "sample", *flags.split()]) == 0
    output = capsys.readouterr().out
    for expected in ("best epoch 1", "last epoch 2", "last: 7.0 points"):
        assert expected in output
