from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from toughen import InputError, Threat, methods, remedies
from toughen.settings.loading import load_recipe, parse_assignment
from toughen.settings.recipe import Recipe

SETTING_KEYS = st.sampled_from(
    [
        *Recipe.describe(),
        "method",
        "method.step",
        "remedy",
        "remedy.awp.gamma",
        "threat",
        "method.name",
        "remedy.awp",
    ]
)


SETTING_VALUES = st.recursive(
    st.one_of(st.booleans(), st.integers(), st.floats(), st.text(max_size=5), st.just("8/255")),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.dictionaries(SETTING_KEYS, SETTING_VALUES, min_size=1, max_size=2))
def test_load_recipe_with_any_override_raises_or_round_trips(overrides):
    with suppress(InputError):
        recipe = load_recipe("default", overrides)
        remedies.build(recipe, methods.build(recipe.method, Threat()), torch.Size((3, 8, 8)))
        if Recipe.from_mapping(recipe.to_mapping()) != recipe:
            pytest.fail(f"{overrides} does not round-trip")


@given(st.floats(1e-9, 1e9), st.integers(1, 10**6))
def test_parse_assignment_with_any_number_is_exact(lr, steps):
    overrides = map(
        parse_assignment, [f"optimizer.lr={lr!r}", f" steps = {steps}", f"threat.eps={steps}/255"]
    )
    recipe = load_recipe("default", dict(overrides))
    assert (recipe.optimizer.lr, recipe.steps, recipe.threat.eps) == (lr, steps, steps / 255)
