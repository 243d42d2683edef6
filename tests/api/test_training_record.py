"""A run's record holds the settings that determine its weights."""

import torch
from toy_models import TinyNet

from toughen import Threat, train


def test_train_attack_mode_is_recorded_and_controls_batch_norm_updates(small_train_set):
    update_counts = {}
    for mode in ("train", "eval"):
        settings = {"method.attack_mode": mode}
        run = train(TinyNet(), small_train_set, Threat("linf", 0.1), epochs=1, settings=settings)
        assert run.record["recipe"]["method"]["attack_mode"] == mode
        update_counts[mode] = int(run.model.features[1].num_batches_tracked)
    assert update_counts["train"] == 2 * update_counts["eval"]


def test_train_from_recorded_recipe_reproduces_weights(trained_run):
    record = trained_run.record
    assert record["versions"]["torch"] == torch.__version__
    assert record["hardware"]["threads"] > 0
    torch.manual_seed(0)
    rerun = train(TinyNet(), record["data"]["source"], settings=record["recipe"], progress=False)
    torch.testing.assert_close(rerun.model.state_dict(), trained_run.model.state_dict())
