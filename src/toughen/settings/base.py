"""The base class of all settings: validation, and conversion from and to plain mappings."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cache
from typing import Annotated, Any, Self, TypedDict, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, ValidationInfo
from pydantic_core import CoreSchema, core_schema

from toughen.errors import InputError, make_unknown_name_error


def _parse_fraction(value: object) -> object:
    if isinstance(value, str) and "/" in value:
        try:
            numerator, denominator = value.split("/")
            return float(Fraction(numerator) / Fraction(denominator))
        except (ValueError, ZeroDivisionError):
            raise ValueError("write a number, or a fraction such as 8/255") from None
    return value


Number = Annotated[float, BeforeValidator(_parse_fraction)]
NonNegative = Annotated[Number, Field(ge=0), Field(lt=math.inf)]
Positive = Annotated[Number, Field(gt=0), Field(lt=math.inf)]
UnitFloat = Annotated[Number, Field(ge=0, le=1)]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]


def option[T](default: T, description: str) -> T:
    """Declare a documented field of a `Settings` class.

    Args:
        default: The field's default value.
        description: The text that `--help` and `toughen list settings` show.

    Returns:
        A `dataclasses.field`.
    """
    return field(default=default, metadata={"description": description})


class SettingError(InputError):
    """A setting has an invalid value. The message starts with its dotted key."""


@dataclass(frozen=True)
class Settings:
    """A frozen dataclass whose fields pydantic validates and coerces to their annotations.

    Subclasses are plain `@dataclass(frozen=True)` classes. A field that is itself a `Settings`
    class is a section: it accepts an instance or a mapping.
    """

    def __post_init__(self) -> None:
        values = self._get_field_values()
        try:
            validated = _get_adapter(type(self)).validate_python(values)
        except ValidationError as error:
            raise _translate_error(error, values) from None
        for name, value in validated.items():
            object.__setattr__(self, name, value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source_type: object, handler: object) -> CoreSchema:
        """Make pydantic build a section with `from_mapping`.

        Its own dataclass schema bypasses the constructor, in which `Threat` and `DataSettings`
        record which arguments are explicit.
        """

        def validate_section(value: object, info: ValidationInfo) -> Settings:
            if isinstance(value, cls):
                return value
            return cls.from_mapping(value, section=info.field_name or "")

        return core_schema.with_info_plain_validator_function(
            validate_section,
            serialization=core_schema.plain_serializer_function_ser_schema(cls.to_mapping),
        )

    @classmethod
    def from_mapping(cls, values: object, section: str = "", **fixed: Any) -> Self:
        """Build an instance from untrusted values.

        Args:
            values: Field values by name.
            section: The dotted key of `values` in a recipe, for error messages.
            **fixed: Further field values, which `values` may not contain.

        Returns:
            The validated settings.

        Raises:
            InputError: `values` is not a mapping, or has an unknown key or an invalid value.
        """
        prefix = f"{section}." if section else ""
        names = [name for name in _get_field_types(cls) if name not in fixed]
        if not isinstance(values, Mapping):
            raise SettingError(f"{section} cannot be {values!r}: it is a table of {names}")
        for key in values:
            if key in names:
                continue
            nested_keys = [prefix + other for other in cls.describe() if other.endswith(f".{key}")]
            if nested_keys:
                alternatives = " or ".join(nested_keys)
                raise InputError(f"unknown setting '{prefix}{key}'; write {alternatives}")
            known_keys = [prefix + name for name in names]
            raise make_unknown_name_error("setting", f"{prefix}{key}", known_keys)
        try:
            return cls(**values, **fixed)
        except SettingError as error:
            raise SettingError(f"{prefix}{error}") from None

    def to_mapping(self) -> dict[str, Any]:
        """Return the fields as values that strict JSON can store and `from_mapping` accepts."""
        values = _get_adapter(type(self)).dump_python(self._get_field_values())
        # Strict JSON has no infinity, so it is stored as the string "inf" or "-inf".
        # pydantic's JSON mode would store null instead.
        return json.loads(json.dumps(values), parse_constant=lambda text: str(float(text)))

    @classmethod
    def describe(cls) -> dict[str, str]:
        """Return the description of every setting, by dotted key."""
        descriptions: dict[str, str] = {}
        for entry in fields(cls):
            field_type = _get_field_types(cls)[entry.name]
            if isinstance(field_type, type) and issubclass(field_type, Settings):
                for key, description in field_type.describe().items():
                    descriptions[f"{entry.name}.{key}"] = description
            elif entry.metadata:
                descriptions[entry.name] = entry.metadata["description"]
        return descriptions

    def _get_field_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _get_field_types(type(self))}


def _resolve_field_types(cls: type[Settings]) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {entry.name: hints[entry.name] for entry in fields(cls)}


def _build_adapter(cls: type[Settings]) -> TypeAdapter[Any]:
    """Build the adapter that validates and serializes the fields of `cls` as one dictionary."""
    schema: Any = TypedDict("schema", _get_field_types(cls))  # type: ignore[misc]
    return TypeAdapter(schema)


# Both run once for each class, since a training step may copy settings.
_get_field_types: Callable[..., dict[str, Any]] = cache(_resolve_field_types)
_get_adapter: Callable[..., TypeAdapter[dict[str, Any]]] = cache(_build_adapter)


def _translate_error(error: ValidationError, values: Mapping[str, Any]) -> InputError:
    """Return an error that names the first invalid field and its value."""
    details = error.errors()[0]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InputError):  # a section's error, which already has the dotted key
        return cause
    name = str(details["loc"][0])
    reason = details["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:].replace("valid tuple", "list, in [brackets]")
    return SettingError(f"{name} cannot be {values[name]!r}: {reason}")
