"""Runs an `Experiment`'s training on Ray, whose workers need a command line."""

import json
import os
import subprocess
import sys
from typing import Any

from tpu_trainer.common import json_text
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.experiment.config import ExperimentConfig


def run(command: str, config: ExperimentConfig) -> dict[str, Any]:
    """Returns the command's last line."""
    values = config.given_values()
    if not isinstance(recipe := values.get("config", ""), str):
        values["config"] = getattr(recipe, "__file__", None)
        if values["config"] is None:
            raise UsageError(
                "Ray's workers import the recipe themselves, so it must be in a file; received "
                f"{recipe!r}. Pass that file's path."
            )
    flags = [
        f"--{name}={value if isinstance(value, str) else json_text.dumps(value)}"
        for name, value in values.items()
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tpu_trainer", command, *flags],
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        kind = UsageError if done.returncode == 2 else TrainerError
        raise kind(f"{command} ended with status {done.returncode} on Ray. Its log says why.")
    return dict(json.loads(done.stdout.splitlines()[-1]))
