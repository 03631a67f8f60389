"""Strict validation of YAML options, with one-line error messages."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from heft_likelihoods.core.errors import InputError, format_suggestion

T = TypeVar("T")


class Options(BaseModel):
    """A block of options. A validator rejects a value with `ValueError`; `parse_options` adds the option's path."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> Any:
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if isinstance(value, Mapping) else ():
            if key not in valid_keys:
                raise ValueError(f"unknown option {key!r}. {format_suggestion(str(key), valid_keys)}")
        return value


def parse_options(cls: type[T], value: Any, location: str) -> T:
    """Validate `value` and convert it to `cls`.

    Args:
        cls: An `Options` subclass, or a type composed of them such as `dict[str, SomeOptions]`.
        value: The parsed YAML.
        location: The path of `value` in the configuration, which prefixes error messages.

    Raises:
        InputError: If `value` is invalid.
    """
    try:
        return TypeAdapter(cls).validate_python(value)
    except ValidationError as error:
        # A union yields one error per member. The longest path identifies the member that the user intended.
        errors_with_paths = [(_get_error_path(details, value), details) for details in error.errors()]
        error_path, details = max(
            errors_with_paths, key=lambda pair: (len(pair[0]), pair[1]["type"] in ("value_error", "missing"))
        )
        raise InputError(f"{location}{''.join(error_path)}: {_format_error(details)}") from None


def _get_error_path(details: Mapping[str, Any], value: Any) -> list[str]:
    """Return the path segments from `value` to the invalid item, without pydantic's labels of union members."""
    segments = []
    for key in details["loc"]:
        if isinstance(value, Mapping) and key in value:
            segments.append(f".{key}")
            value = value[key]
        elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
            segments.append(f"[{key}]")
            value = value[key]
    return segments


def _format_error(details: Mapping[str, Any]) -> str:
    """Return the message for one of pydantic's errors."""
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    if details["type"] == "missing":
        key = details["loc"][-1]
        return f"{key!r} is required." if isinstance(key, str) else f"{details['input']!r} has too few items."
    expected = "should be a mapping" if details["type"] == "model_type" else details["msg"].removeprefix("Input ")
    return f"{expected[0].lower()}{expected[1:]}; found {' '.join(repr(details['input']).split()):.80}."
