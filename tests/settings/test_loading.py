import json
from pathlib import Path

import pytest

from toughen import InputError
from toughen.settings.loading import RecipeRequest, load_recipe, parse_assignment
from toughen.settings.recipe import Recipe

RECIPE_TEXT = 'epochs = 7\n[threat]\neps = "4/255"\n[method]\nbeta = 0.02\n'


def test_load_recipe_paper_recipe_has_no_tuned_defaults():
    recipe = load_recipe("atss-paper", {})
    optimizer, schedule = recipe.optimizer, recipe.schedule
    assert (recipe.model, recipe.epochs, recipe.batch_size) == ("resnet18", 60, 128)
    assert (optimizer.name, optimizer.lr, optimizer.momentum) == ("sgd", 0.01, 0.9)
    assert (optimizer.weight_decay, optimizer.averaging) == (5e-4, 0)
    assert (schedule.warmup, schedule.eps_ramp) == (0, 0)


@pytest.mark.parametrize(
    "content", [RECIPE_TEXT, "\ufeff" + RECIPE_TEXT, RECIPE_TEXT.replace("\n", "\r\n")]
)
def test_load_recipe_file_and_overrides_extend_default(content):
    Path("custom.toml").write_bytes(content.encode())
    recipe = load_recipe("custom.toml", {"method.step": 1, "seed": "3"})
    assert (recipe.epochs, recipe.seed, recipe.threat.eps) == (7, 3, 4 / 255)
    assert recipe.method == {"name": "atss", "beta": 0.02, "step": 1}
    assert recipe.optimizer == load_recipe("default", {}).optimizer


def test_load_recipe_file_with_base_extends_that_recipe():
    Path("custom.toml").write_text('base = "atss-paper"\nepochs = 2')
    assert load_recipe("custom.toml", {}) == load_recipe("atss-paper", {"epochs": 2})


def test_load_recipe_new_budget_and_method_replace_previous():
    recipe = load_recipe("atss-paper", {"minutes": 2, "method": "pgd", "method.steps": 3})
    assert (recipe.epochs, recipe.minutes) == (None, 2)
    assert recipe.method == {"name": "pgd", "steps": 3}


def test_recipe_infinite_bounds_round_trip_through_strict_json():
    recipe = load_recipe("default", {"threat.bounds": ["-inf", "inf"]})
    text = json.dumps(recipe.to_mapping(), allow_nan=False)
    assert Recipe.from_mapping(json.loads(text)) == recipe


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=0.02", 0.02),
        ("a=8/255", "8/255"),
        ("a = true", True),
        ("a=[1, 2]", [1, 2]),
        ("a=x", "x"),
    ],
)
def test_parse_assignment_toml_or_bare_string_returns_value(text, value):
    assert parse_assignment(text) == ("a", value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer.momentun": 0.5}, "did you mean 'optimizer.momentum'"),
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"optimizer.lr": -1}, "optimizer.lr cannot be -1"),
        ({"optimizer": 3}, "optimizer cannot be 3"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"epochs": 1, "minutes": 1}, "keep one"),
    ],
)
def test_load_recipe_invalid_override_raises_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe("default", overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[threat]\neps = 8/255", "line 2.*quotes"),
        (RECIPE_TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_load_recipe_unreadable_file_raises_input_error(content, message):
    Path("custom.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_recipe("custom.toml", {})


def test_load_recipe_steps_replace_epochs_and_exclude_minutes():
    assert load_recipe("atss-paper", {"steps": 7}).epochs is None
    with pytest.raises(InputError, match="both steps and minutes"):
        load_recipe("default", {"steps": 7, "minutes": 1})


def test_request_automatic_overrides_rank_between_recipe_and_explicit_values():
    request = RecipeRequest(None, {"augment.crop": 3})
    recipe = request.load("compact-wide", {"augment.crop": 4, "batch_size": 64})
    assert (recipe.augment.crop, recipe.batch_size, recipe.augment.reflect) == (3, 64, True)


def test_request_file_values_are_explicit_and_base_values_only_specified():
    Path("custom.toml").write_text('base = "compact-wide"\naugment.erase = 0')
    request = RecipeRequest("custom.toml", {"loss": {"consistency": 1}})
    assert request.is_explicit("augment.erase") and request.is_explicit("loss.consistency")
    assert request.is_specified("batch_size") and not request.is_explicit("batch_size")
    assert not request.is_specified("augment.cutmix")
