import json
import math
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from toughen import InputError, Threat
from toughen.methods import StatelessMethod
from toughen.settings import Positive, Settings, option
from toughen.settings.recipe import DataSettings, Recipe


@dataclass(frozen=True)
class Inner(Settings):
    rate: Positive = option(1.0, "a rate")
    limits: tuple[float, float] = option((0.0, math.inf), "a range")


@dataclass(frozen=True)
class Middle(Settings):
    inner: Inner = field(default_factory=Inner)


@dataclass(frozen=True)
class Outer(Settings):
    middle: Middle = field(default_factory=Middle)
    table: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CustomMethod(StatelessMethod):
    step: Positive = option(1.0, "step size")

    def perturb(self, model, x, y):
        return x


def test_settings_plain_dataclass_subclass_coerces_and_validates_fields():
    method = CustomMethod(Threat(), step="1/2")
    assert method.step == 0.5
    assert CustomMethod.describe()["step"] == "step size"
    with pytest.raises(InputError, match=r"^step cannot be 0: input should be greater than 0$"):
        replace(method, step=0)


def test_settings_section_instance_is_kept_with_its_explicit_values():
    threat = Threat(eps=0.1)
    assert CustomMethod(threat).threat is threat
    recipe = Recipe(data=DataSettings(channels=3))
    assert replace(recipe, seed=1).data.explicit_fields == {"channels": 3}


def test_settings_section_mapping_records_explicit_values():
    assert Recipe.from_mapping({"data": {"channels": 3}}).data.explicit_fields == {"channels": 3}
    assert CustomMethod({"eps": 0.1}).threat.get_explicit_values() == {"eps": 0.1}


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ({"rate": -1}, "middle.inner.rate cannot be -1: input should be greater than 0"),
        ({"rate": "1/0"}, "middle.inner.rate cannot be '1/0': write a number, or a fraction"),
        ({"limits": 3}, "middle.inner.limits cannot be 3: input should be a list"),
        (3, "middle.inner cannot be 3: it is a table"),
    ],
)
def test_from_mapping_invalid_nested_value_names_dotted_key(inner, message):
    with pytest.raises(InputError) as raised:
        Outer.from_mapping({"middle": {"inner": inner}})
    assert str(raised.value).startswith(message)


def test_to_mapping_infinity_is_stored_as_string():
    settings = Outer(table={"bounds": (-math.inf, math.inf)})
    mapping = settings.to_mapping()
    assert mapping == {
        "middle": {"inner": {"rate": 1.0, "limits": [0.0, "inf"]}},
        "table": {"bounds": ["-inf", "inf"]},
    }
    restored = Outer.from_mapping(json.loads(json.dumps(mapping, allow_nan=False)))
    assert restored.middle == settings.middle
