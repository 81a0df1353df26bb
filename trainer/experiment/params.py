"""Reads `--params`. A recipe's defaults say which names there are, and give each its type."""

import copy
import decimal
import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment.config import nearest

_SUFFIXES = (".json", ".yaml", ".yml")
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}
_NAME = re.compile(r"\s*([\w.-]+)\s*=")
_CLOSERS = {"[": "]", "{": "}"}


class _Unquoted(str):
    """Text as it was typed, which may stand for a number, a boolean or nothing."""


def read(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """The entries as they were written. Only a JSON file has given them types."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if not isinstance(given, str):
        raise UsageError(f"params must be a dictionary, text or a path; received {given!r}.")
    if given.lstrip().startswith("{"):
        return _mapping(given, "--params")
    is_a_file = given.lower().endswith(_SUFFIXES) and not _NAME.match(given)
    if given and (is_a_file or "=" not in given or os.path.isfile(given)):
        content = None if storage.is_folder(given) else storage.read(given)
        if content is None:
            raise UsageError(
                f"--params must be name=value pairs, or a JSON or YAML file; {given!r} is neither. "
                "Check the path."
            )
        return _mapping(content, given)
    return _pairs(given)


def typed(entries: Mapping[str, Any], defaults: Mapping[str, Any], within: str = "") -> Any:
    """Each entry, as a value of its default's type."""
    for name in entries:
        if name not in defaults:
            names = [f"{within}{each}" for each in defaults]
            raise UsageError(
                f"The recipe has no param {f'{within}{name}'!r}. "
                + (f"{nearest(f'{within}{name}', names)} " if names else "")
                + f"Its params are: {', '.join(names) or 'none'}."
            )
    return {
        str(name): _as_type_of(defaults[name], value, f"{within}{name}")
        for name, value in entries.items()
    }


def is_storable(value: Any) -> bool:
    """Whether `run.json` can hold it. Any other value always comes from the recipe itself."""
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and is_storable(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_storable, value))
    return type(value) in (str, int, bool, type(None)) or (
        isinstance(value, float) and math.isfinite(value)
    )


def restored(stored: Any, default: Any) -> Any:
    """A value from `run.json`, with the tuples that JSON made lists."""
    if isinstance(default, Mapping) and isinstance(stored, Mapping):
        return {**default, **{k: restored(each, default.get(k)) for k, each in stored.items()}}
    if isinstance(default, list | tuple) and isinstance(stored, list):
        items = [restored(each, _item_default(default, index)) for index, each in enumerate(stored)]
        return tuple(items) if isinstance(default, tuple) else items
    return stored


def _pairs(text: str) -> dict[str, Any]:
    """A comma ends a value only outside brackets and quotes, and before another `name=`."""
    entries: dict[str, Any] = {}
    rest = text.strip().removesuffix(",")
    while rest:
        if not (match := _NAME.match(rest)):
            raise UsageError(f"--params must be like rate=0.2,layers=3; received {text!r}.")
        name, rest = match[1], rest[match.end() :].lstrip()
        end = _end_of_value(rest)
        value, rest = rest[:end].strip(), rest[end + 1 :]
        if name in entries:
            raise UsageError(f"--params may give {name} only once; received {text!r}.")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        entries[name] = value[1:-1] if is_quoted else _Unquoted(value)
    return entries


def _end_of_value(text: str) -> int:
    start = text.find(text[0], 1) if text[:1] in ("'", '"') else 0
    open_brackets: list[str] = []
    for index in range(max(start, 0), len(text)):
        if text[index] in _CLOSERS:
            open_brackets.append(_CLOSERS[text[index]])
        elif text[index] in open_brackets[-1:]:
            open_brackets.pop()
        elif text[index] == "," and not open_brackets and _NAME.match(text, index + 1):
            return index
    return len(text)


class _Loader(yaml.BaseLoader):
    """Guesses no types, so that `1e-3` and `no` mean what their defaults say."""

    def construct_scalar(self, node: Any) -> Any:
        if node.style:
            return node.value
        return None if node.value.lower() in ("", "null", "~") else _Unquoted(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _without_repeats([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in (each for each in names if names.count(each) > 1):
        raise ValueError(f"{name} is there twice")
    return dict(pairs)


def _parsed(content: str | bytes, source: str) -> Any:
    try:
        if source.lower().endswith(".json"):
            return json.loads(content, object_pairs_hook=_without_repeats)
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{source} must be valid JSON or YAML, in UTF-8 or UTF-16; "
            f"{' '.join(str(error).split())}. Correct it."
        ) from None


def _mapping(content: str | bytes, source: str) -> dict[str, Any]:
    found = _parsed(content, source)
    if not isinstance(found, dict):
        held = "nothing" if found is None else f"{found!r:.80}"
        raise UsageError(f"{source} must map names to values; it holds {held}. Correct it.")
    return found


def _as_type_of(default: Any, value: Any, name: str) -> Any:
    if isinstance(default, Mapping | list | tuple) and isinstance(value, str):
        is_bare = isinstance(default, list | tuple) and not value.startswith("[")
        value = _parsed(f"[{value.strip('()')}]" if is_bare else value, f"The param {name}")
    if isinstance(default, Mapping) and isinstance(value, Mapping):
        known = default or dict.fromkeys(value)  # An empty dictionary takes any names.
        return {**copy.deepcopy(default), **typed(value, known, f"{name}.")}
    if isinstance(default, list | tuple) and isinstance(value, list | tuple):
        items = [
            _as_type_of(_item_default(default, index), each, f"{name}[{index}]")
            for index, each in enumerate(value)
        ]
        return tuple(items) if isinstance(default, tuple) else items
    if default is None:
        return _guessed(value)
    for kind, rule, convert in _SCALARS:
        if isinstance(default, kind):
            try:
                return convert(value)
            except (ValueError, KeyError, TypeError, OverflowError):
                raise _misfit(name, rule, default, value) from None
    if isinstance(default, Mapping | list | tuple):
        raise _misfit(
            name, "a dictionary" if isinstance(default, Mapping) else "a list", default, value
        )
    raise UsageError(
        f"The param {name} can be changed only in the recipe, since it is a "
        f"{type(default).__name__}; received {value!r}."
    )


def _item_default(default: Any, index: int) -> Any:
    """One float in a list of numbers makes them all floats."""
    if not default:
        return None
    floats = [each for each in default if isinstance(each, float)]
    item = default[min(index, len(default) - 1)]
    return floats[0] if floats and type(item) is int else item


def _misfit(name: str, rule: str, default: Any, value: Any) -> UsageError:
    return UsageError(
        f"The param {name} must be {rule}, like its default {default!r}; received {value!r}."
    )


def _guessed(value: Any) -> Any:
    """For a default of None, which has no type to go by."""
    if isinstance(value, Mapping):
        return {str(key): _guessed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_guessed(each) for each in value]
    if not isinstance(value, _Unquoted):
        return value
    if value.lower() in ("", "null", "none"):
        return None
    if value.lower() in ("true", "false"):
        return _switch(value)
    try:
        return json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        return str(value)


def _switch(value: Any) -> bool:
    return _SWITCHES[str(value).lower()]


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _integer(value: Any) -> int:
    exact = decimal.Decimal(str(value)) if _number(value) else decimal.Decimal(0)
    if exact != int(exact):
        raise ValueError
    return int(exact)


def _text(value: Any) -> str:
    return str(os.fspath(value))  # Which refuses whatever is not text or a path.


_SCALARS = (
    (bool, "true or false", _switch),
    (numbers.Integral, "an integer", _integer),
    (numbers.Real, "a finite number", _number),
    ((str, os.PathLike), "text", _text),
)
