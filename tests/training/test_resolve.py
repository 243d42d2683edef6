import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from toughen import InputError, Threat, models
from toughen.data.sizes import DatasetInfo
from toughen.runtime.flops import ModelCost
from toughen.settings.loading import RecipeRequest
from toughen.settings.recipe import DataSettings
from toughen.settings.resolved import ResolvedRecipe
from toughen.training.facts import DatasetFacts, HardwareFacts, ModelFacts
from toughen.training.model_selection import CANDIDATES
from toughen.training.resolve import resolve_model_name, resolve_recipe

CPU = HardwareFacts(device=torch.device("cpu"), memory_bytes=2**36, conv_throughput=6e11)
GPU = replace(CPU, device=torch.device("cuda"))
UNBOUNDED = Threat("linf", 0.1, (-math.inf, math.inf))
IMAGE_AUGMENTATIONS = ("affine", "color_jitter", "erase", "cutmix")


def make_dataset(shape=(3, 32, 32), sample_count=50_000, threat=None):
    return DatasetFacts(
        info=DatasetInfo(shape, 10, sample_count, 10_000),
        kind="arrays",
        is_flip_invariant=True,
        threat=threat or Threat("linf", 8 / 255),
        settings=DataSettings(),
        train_count=sample_count - 1000,
        validation_count=1000,
    )


def make_model(name="compact-48", flops=10**8, **facts):
    return ModelFacts(name=name, cost=ModelCost(flops, 1000), spec=models.get_spec(name), **facts)


def resolve(overrides=None, source=None, dataset=None, model=None, hardware=CPU):
    request = RecipeRequest(source, overrides or {})
    return resolve_recipe(request, dataset or make_dataset(), model or make_model(), hardware)


def select_candidate_index(overrides, dataset=None, hardware=CPU):
    name = resolve_model_name(RecipeRequest(None, overrides), dataset or make_dataset(), hardware)
    return list(CANDIDATES.min_sample_counts).index(name)


def test_resolve_model_name_more_minutes_or_throughput_selects_larger_model():
    indices = [select_candidate_index({"minutes": 2 ** (power / 2)}) for power in range(-4, 28)]
    assert indices == sorted(indices)
    assert set(indices) == set(range(len(CANDIDATES.min_sample_counts)))
    baseline = select_candidate_index({"minutes": 20})
    assert select_candidate_index({"minutes": 20, "method": "pgd"}) < baseline
    assert select_candidate_index({"minutes": 20}, make_dataset((3, 64, 64))) < baseline
    faster = replace(CPU, conv_throughput=6e12)
    assert select_candidate_index({"minutes": 2}, hardware=faster) == baseline
    assert select_candidate_index({"minutes": 0.1}, hardware=faster) == 0  # all of it is overhead


@pytest.mark.parametrize(
    ("minutes", "expected"), [(7, "compact-32"), (35, "compact-64"), (106, "deep-32")]
)
def test_resolve_model_name_float32_processor_selects_benchmarked_models(minutes, expected):
    hardware = replace(CPU, conv_throughput=165e9, is_conv_float32=True)
    request = RecipeRequest(None, {"minutes": minutes})
    assert resolve_model_name(request, make_dataset(), hardware) == expected


def test_resolve_model_name_loss_terms_count_toward_step_cost():
    # A step of ATSS costs 5 passes, consistency adds 2, and the teacher adds 1.
    loss = {"loss.consistency": 1, "loss.teacher_weight": 0.5}
    for minutes in (1, 3, 10, 30):
        expected = select_candidate_index({"minutes": 5 * minutes})
        assert select_candidate_index(loss | {"minutes": 8 * minutes}) == expected


def test_resolve_model_name_equal_processed_samples_selects_equal_model():
    one_epoch, ten_epochs = (select_candidate_index({"epochs": count}) for count in (1, 10))
    assert ten_epochs == select_candidate_index({"steps": 3900}) > one_epoch
    assert select_candidate_index({"epochs": 10, "train_samples": 5000}) == one_epoch


@pytest.mark.parametrize(
    ("name", "image_size", "sample_count", "train_samples", "expected"),
    [
        ("compact-96", 32, 50_000, None, "compact-wide"),
        ("deep-64", 32, 50_000, None, "compact-wide"),
        ("compact-24", 32, 50_000, None, "compact"),
        ("compact-96", 32, 2000, None, "compact"),
        ("compact-96", 32, 50_000, 2000, "compact"),
        ("compact-96", 224, 50_000, None, "compact"),
        ("small", 32, 50_000, None, "default"),
    ],
)
def test_resolve_recipe_unnamed_recipe_follows_model_and_dataset(
    name, image_size, sample_count, train_samples, expected
):
    dataset = make_dataset((3, image_size, image_size), sample_count)
    facts = {"dataset": replace(dataset, is_flip_invariant=False), "model": make_model(name)}
    overrides = {"train_samples": train_samples, "epochs": 30}
    # These settings follow the sample count and the width.
    overrides |= {"optimizer.muon_weight_decay": 0.1, "augment.warmup_epochs": 10}
    overrides |= {"schedule.muon_decay_steps": 100}
    assert resolve(overrides, **facts) == resolve(overrides, expected, **facts)


@pytest.mark.parametrize(
    ("name", "sample_count", "train_samples", "expected"),
    [
        ("compact-48", 50_000, None, (0.05, 9638, 133.3)),
        ("deep-16", 50_000, None, (0.05, 0, 133.3)),
        ("compact-32", 50_000, None, (0.05, 4000, 200)),
        ("compact-32", 200_000, None, (0.05, 4000, 800)),
        ("compact-64", 50_000, None, (0.05, 0, 100)),
        ("compact-48", 15_811, None, (0.077, 19_276, 42.2)),
        ("compact-32", 50_000, 5000, (0.12, 0, 20)),
        ("compact-32", 2000, None, (0.12, 0, 20)),
    ],
)
def test_resolve_recipe_regularization_follows_sample_count_and_width(
    name, sample_count, train_samples, expected
):
    facts = {"dataset": make_dataset(sample_count=sample_count), "model": make_model(name)}
    recipe = resolve({"train_samples": train_samples, "minutes": 10}, **facts)
    assert expected == (
        recipe.optimizer.muon_weight_decay,
        recipe.schedule.muon_decay_steps,
        recipe.augment.warmup_epochs,
    )


def test_resolve_recipe_neighboring_sample_counts_have_similar_batch_size_and_lr():
    datasets = [make_dataset(sample_count=count) for count in range(4000, 24_000, 1000)]
    model = make_model("compact-96")
    recipes = [resolve({"epochs": 30}, dataset=dataset, model=model) for dataset in datasets]
    assert (recipes[0].batch_size, recipes[-1].batch_size) == (128, 512)
    for smaller, larger in pairwise(recipes):
        assert 0 <= larger.batch_size - smaller.batch_size <= 32
        assert 1 <= larger.optimizer.muon_lr / smaller.optimizer.muon_lr < 1.1
        assert 1 <= smaller.optimizer.muon_weight_decay / larger.optimizer.muon_weight_decay < 1.1


@pytest.mark.parametrize(
    ("name", "budget", "expected"),
    [
        ("compact-24", {"minutes": 1}, (128, 0.07, 1)),
        ("compact-32", {"minutes": 7}, (256, 0.092, 1)),
        ("compact-48", {}, (128, 0.07, 1)),
        ("compact-48", {"minutes": 15}, (384, 0.107, 1)),
        ("compact-64", {"minutes": 35}, (512, 0.12, 1)),
        ("deep-16", {"steps": 1500}, (512, 0.12, 1)),
        ("deep-32", {"epochs": 1}, (128, 0.07, 1)),
        ("deep-32", {"epochs": 8}, (352, 0.104, 2)),
        ("deep-32", {"epochs": 15}, (512, 0.12, 2)),
    ],
)
def test_resolve_recipe_batch_size_lr_and_crop_follow_model_and_budget(name, budget, expected):
    recipe = resolve(budget, model=make_model(name))
    assert (recipe.batch_size, recipe.optimizer.muon_lr, recipe.augment.initial_crop) == expected


def test_resolve_recipe_unknown_data_keeps_colors_and_orientation():
    known = resolve().augment
    unknown = resolve(dataset=replace(make_dataset(), is_flip_invariant=False)).augment
    assert known.color_jitter and known.flip
    assert not unknown.color_jitter and not unknown.flip and unknown.erase


def test_resolve_recipe_own_result_is_fixed_point():
    recipe = resolve({"remedy": "mlcat-ls"})
    assert recipe.augment.flip is True and recipe.threat.eps == 8 / 255
    assert resolve(recipe.to_mapping(), "default", hardware=GPU) == recipe


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("augment", "flip", "auto"), ("validation", "every", "auto"), ("guard", "every", None)],
)
def test_resolved_recipe_unresolved_value_raises_input_error(section, key, value):
    values = resolve().to_mapping()
    values[section][key] = value
    with pytest.raises(InputError, match=f"{section}.{key} cannot be"):
        ResolvedRecipe.from_mapping(values)


def test_resolve_recipe_trained_model_derives_lr_unless_explicit_or_named():
    model = make_model(is_trained=True, weight_rms=0.2)
    assert resolve(model=model).optimizer.lr == 0.004
    assert resolve({"optimizer": {"lr": 0.5}}, model=model).optimizer.lr == 0.5
    assert resolve(source="fine-tune", model=model).optimizer.lr == 0.001


def test_resolve_recipe_small_dataset_validates_less_often_unless_explicit():
    def resolve_interval(sample_count, **overrides):
        dataset = make_dataset(sample_count=sample_count)
        return resolve({"epochs": 600} | overrides, dataset=dataset).validation.every

    assert resolve_interval(5000) > resolve_interval(50_000) > resolve_interval(500_000) == 1
    assert resolve_interval(5000, validation={"every": 1}) == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"method": "n-fgsm"}, 0.2),
        ({"method": "n-fgsm", "loss.label_smoothing": 0.1}, 0.1),
        ({"method.label_smoothing": 0, "loss.label_smoothing": 0.1}, 0),
    ],
)
def test_resolve_recipe_label_smoothing_prefers_method_then_loss(overrides, expected):
    recipe = resolve(overrides)
    assert recipe.method["label_smoothing"] == recipe.loss.label_smoothing == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, 128), ({"loss.consistency": 1}, 64), ({"loss.consistency": 1, "batch_size": 128}, 128)],
)
def test_resolve_recipe_second_graph_halves_batch_unless_explicit(overrides, expected):
    # A sample has 1,000 activations of 4 bytes, and a quarter of the memory is usable.
    hardware = replace(CPU, memory_bytes=4 * 128 * 4000)
    assert resolve(overrides, hardware=hardware).batch_size == expected


@pytest.mark.parametrize("name", IMAGE_AUGMENTATIONS)
def test_resolve_recipe_explicit_augmentation_of_non_images_raises_input_error(name):
    vectors = make_dataset((20,))
    assert getattr(resolve({f"augment.{name}": 0.5}).augment, name) == 0.5
    assert getattr(resolve({f"augment.{name}": 0}, dataset=vectors).augment, name) == 0
    Path("custom.toml").write_text(f"augment.{name} = 0.5")
    for request in ({"overrides": {f"augment.{name}": 0.5}}, {"source": "custom.toml"}):
        with pytest.raises(InputError, match=rf"augment.{name}=0.5 requires .*\(20,\)"):
            resolve(**request, dataset=vectors)


def test_resolve_recipe_explicit_color_jitter_without_bounds_raises_input_error():
    with pytest.raises(InputError, match="requires finite bounds"):
        resolve({"augment.color_jitter": 0.5}, dataset=make_dataset(threat=UNBOUNDED))


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [(make_dataset((20,)), [0, 0, 0, 0]), (make_dataset(threat=UNBOUNDED), [0.5, 0, 0.5, 0.5])],
)
def test_resolve_recipe_inapplicable_automatic_augmentation_is_disabled(
    dataset, expected, monkeypatch
):
    overrides = {f"augment.{name}": 0.5 for name in IMAGE_AUGMENTATIONS}
    monkeypatch.setattr(
        "toughen.training.resolve.compute_automatic_overrides", lambda *_: overrides
    )
    augment = resolve(dataset=dataset).augment
    assert [getattr(augment, name) for name in IMAGE_AUGMENTATIONS] == expected
