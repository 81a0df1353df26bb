"""Passes metrics from a worker's process to whoever started it, as marked lines of its log."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common import json_text

VARIABLE = "TPU_TRAINER_ANNOUNCE"
_MARK = "\x1emetrics "


def announce(metrics: Mapping[str, Any]) -> None:
    if os.environ.get(VARIABLE):
        sys.stderr.write(f"{_MARK}{json_text.dumps(metrics)}\n")
        sys.stderr.flush()


def split(line: str) -> tuple[str, dict[str, Any] | None]:
    """The line less what it announces, and that."""
    text, mark, metrics = line.partition(_MARK)
    return text, json.loads(metrics) if mark else None
