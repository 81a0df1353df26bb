"""Passes metrics from a worker's process to the Ray task that started it, as marked log lines."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common import json_text

VARIABLE = "TPU_TRAINER_RELAY_METRICS"  # Set for a worker whose log is read for them.
_MARK = "\x1emetrics "


def send(metrics: Mapping[str, Any]) -> None:
    sys.stderr.write(f"{_MARK}{json_text.dumps(metrics)}\n")
    sys.stderr.flush()


def split(line: str) -> tuple[str, dict[str, Any] | None]:
    """The line without its metrics, and those."""
    text, mark, metrics = line.partition(_MARK)
    return text, json.loads(metrics) if mark else None
