"""`tf.contrib.training.HParams`."""

import json
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from tpu_trainer.common.errors import UnsupportedError, UsageError

_ASSIGNMENT = re.compile(r"([A-Za-z][\w.]*)\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))(?:,\s*|\Z)")
_WORDS = {"true": True, "True": True, "false": False, "False": False}


class HParams:
    """Named values, each an attribute. A value keeps the type that it was first given."""

    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def is not None:
            raise UnsupportedError("hparam_def is not supported. Pass the values as keywords.")
        # Each name's type, and whether it is a list of those. Programs read this attribute.
        self._hparam_types: dict[str, tuple[type, bool]] = {}
        self._model_structure = model_structure
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise UsageError(f"The name {name!r} is taken. Use set_hparam to change its value.")
        is_list = isinstance(value, list | tuple)
        if is_list and not value:
            raise UsageError(f"The list {name!r} may not start empty: its items give its type.")
        self._hparam_types[name] = type(value[0] if is_list else value), is_list
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        kind, is_list = self._hparam_types[name]
        if isinstance(value, list) != is_list:
            wanted = "a list" if is_list else "a single value"
            raise UsageError(f"{name} must be {wanted}; received {value!r}.")
        cast = [_cast(name, kind, each) for each in (value if is_list else [value])]
        setattr(self, name, cast if is_list else cast[0])

    def del_hparam(self, name: str) -> None:
        if self._hparam_types.pop(name, None):
            delattr(self, name)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> Self:
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> Self:
        return self.override_from_dict(values_map)

    def parse(self, values: str) -> Self:
        """Sets values from text such as "rate=0.1,layers=[64,32],name=small"."""
        parsed: dict[str, Any] = {}
        for name, text in _assignments(values):
            if name not in self._hparam_types:
                known = ", ".join(self._hparam_types)
                raise UsageError(f"Unknown hyperparameter {name!r}. The known ones are {known}.")
            if name in parsed:
                raise UsageError(f"{name} may be set only once; received {values!r}.")
            kind, _ = self._hparam_types[name]
            read = [
                _read(name, kind, each) for each in (text if isinstance(text, list) else [text])
            ]
            parsed[name] = read if isinstance(text, list) else read[0]
        return self.override_from_dict(parsed)

    def parse_json(self, values_json: str) -> Self:
        return self.override_from_dict(json.loads(values_json))

    def to_json(
        self, indent: int | None = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        values = _without_callables(self.values())
        return json.dumps(values, indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"


def _assignments(text: str) -> Iterator[tuple[str, str | list[str]]]:
    position = 0
    while position < len(text):
        match = _ASSIGNMENT.match(text, position)
        if match is None:
            raise UsageError(
                f"Hyperparameters must be name=value or name=[a,b], with commas between; "
                f"received {text[position:]!r}."
            )
        name, items, single = match.groups()
        yield name, single if items is None else re.findall(r"[^ ,]+", items)
        position = match.end()


def _read(name: str, kind: type, text: str) -> Any:
    try:
        if kind is bool:
            return _WORDS[text] if text in _WORDS else bool(int(text))
        return kind(text)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be of type {kind.__name__}; received {text!r}.") from None


def _cast(name: str, kind: type, value: Any) -> Any:
    if kind is type(None):
        return value
    if issubclass(kind, bool) or isinstance(value, bool):
        fits = kind is bool and isinstance(value, bool)
    else:
        families: list[Any] = [numbers.Integral, numbers.Number, (str, bytes), object]
        fits = isinstance(value, next(each for each in families if issubclass(kind, each)))
    if not fits:
        raise UsageError(f"{name} must be of type {kind.__name__}; received {value!r}.")
    if kind is str and isinstance(value, bytes):
        return value.decode()
    convert: Any = kind
    return convert(value) if isinstance(value, numbers.Number) else value


def _without_callables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_callables(each) for key, each in value.items() if not callable(each)}
    if isinstance(value, list):
        return [_without_callables(each) for each in value if not callable(each)]
    return value
