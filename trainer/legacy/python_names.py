"""Aliases that Python and NumPy have dropped since 2019. Each still means what it meant."""

import base64
import collections
import collections.abc
import functools
import inspect
import linecache
import math
import re
import sys
import threading
import time
from typing import Any, NamedTuple

from tpu_trainer.legacy import guards

_ABSTRACT_COLLECTIONS = """AsyncGenerator AsyncIterable AsyncIterator Awaitable Callable Collection
    Container Coroutine Generator Hashable ItemsView Iterable Iterator KeysView Mapping MappingView
    MutableMapping MutableSequence MutableSet Reversible Sequence Set Sized ValuesView"""
_NUMPY_BUILTINS = {
    "complex": complex, "float": float, "int": int, "math": math, "object": object, "str": str,
    "unicode": str, "NINF": -math.inf,
}  # fmt: skip
_NUMPY_RENAMED = {
    "Inf": "inf", "Infinity": "inf", "NAN": "nan", "NaN": "nan", "PINF": "inf", "alltrue": "all",
    "bool8": "bool_", "complex_": "complex128", "cumproduct": "cumprod", "float_": "float64",
    "infty": "inf", "mat": "asmatrix", "product": "prod", "round_": "round", "sometrue": "any",
    "string_": "bytes_", "unicode_": "str_",
}  # fmt: skip
PYTHON_2 = {"basestring": str, "long": int, "unichr": chr, "unicode": str, "xrange": range}
_PYTHON_2_NAME = re.compile(rf"\b({'|'.join(PYTHON_2)})\b")


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def restore_standard_library() -> None:
    names = _ABSTRACT_COLLECTIONS.split()
    _add(collections, {name: getattr(collections.abc, name) for name in names})
    _add(base64, {"decodestring": base64.decodebytes, "encodestring": base64.encodebytes})
    threading.Thread.isAlive = threading.Thread.is_alive  # type: ignore[attr-defined]
    _add(time, {"clock": time.process_time})
    _add(inspect, {"ArgSpec": ArgSpec, "getargspec": _getargspec})


def supply_python_2_names(module_globals: Any) -> None:
    """Gives one module those of Python 2's builtins that it uses.

    They are not made builtins, since libraries look for them there to learn which Python this is.
    """
    path = module_globals.get("__file__")
    for name in _python_2_names_in(path) if path else PYTHON_2:
        module_globals.setdefault(name, PYTHON_2[name])


def restore_numpy() -> None:
    numpy = sys.modules["numpy"]
    renamed = {old: getattr(numpy, new) for old, new in _NUMPY_RENAMED.items()}
    _add(numpy, _NUMPY_BUILTINS | renamed | {"asscalar": lambda array: array.item()})
    _add(numpy, {"in1d": lambda values, *rest, **more: numpy.isin(values, *rest, **more).ravel()})
    from_text = numpy.fromstring

    @functools.wraps(from_text)
    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        """With no `sep` it read binary data, which NumPy 2.3 refuses."""
        if sep:
            return from_text(string, dtype, count, sep=sep)
        data = string.encode() if isinstance(string, str) else string
        return numpy.frombuffer(data, dtype, count).copy()

    vars(numpy)["fromstring"] = fromstring


@functools.cache
def _python_2_names_in(path: str) -> set[str]:
    lines = linecache.getlines(path)
    uses = [(name, n) for n, line in enumerate(lines, 1) for name in _PYTHON_2_NAME.findall(line)]
    if not uses:
        return set()
    catches = guards.of_source("".join(lines)).catches
    return {name for name, _ in uses} - {name for name, line in uses if catches(line, NameError)}


def _getargspec(func: Any) -> ArgSpec:
    return ArgSpec(*inspect.getfullargspec(func)[:4])


def _add(module: Any, names: dict[str, Any]) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)
