"""`run.json`: what a recipe's run was started with. docs/files.md describes it."""

import os
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common import json_files, storage

FORMAT_VERSION = 3


def read(model_dir: str) -> dict[str, Any] | None:
    return json_files.read(_path(model_dir), FORMAT_VERSION, "flags", "classes")


def write(model_dir: str, description: Mapping[str, Any]) -> None:
    storage.make_folder(model_dir)
    json_files.write(_path(model_dir), FORMAT_VERSION, description)


def stop_step(model_dir: str) -> int | None:
    """Where the last command that trained was to stop, which may be short of the run's plan."""
    run = read(model_dir)
    return run.get("stop_step", run["flags"].get("train_steps")) if run else None


def _path(model_dir: str) -> str:
    return os.path.join(model_dir, "run.json")
