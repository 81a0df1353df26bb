"""Writes values as strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any


def dumps(entries: Any, indent: int | None = None) -> str:
    """Strict JSON, from NumPy's values too. Infinity and NaN, which it lacks, become null."""
    return json.dumps(_plain(entries), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if isinstance(value, float) and not math.isfinite(value) else value
