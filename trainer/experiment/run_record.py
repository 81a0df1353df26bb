"""Writes `run.json`, with the history of the run's settings, and says how a run continues."""

import datetime
import platform
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

import tpu_trainer
from tpu_trainer.checkpoints import run_file
from tpu_trainer.common import json_text
from tpu_trainer.common.log import logger
from tpu_trainer.experiment import params as param_reader
from tpu_trainer.experiment.config import SETTINGS
from tpu_trainer.experiment.run import Run
from tpu_trainer.experiment.settings import absolute

_MOST_HISTORY = 1000


def record(run: Run) -> dict[str, Any]:
    """Call on the chief, under the trainer's lease. Returns the hyperparameters that it wrote."""
    settings = run.settings
    if run.images:
        run.images.record_index.save(run.model_dir)
    if run.is_a_guest:
        return {}
    defaults = settings.recipe.default_params
    description = {
        "flags": _flags(run),
        "params": settings.stored_params(),
        "default_params": {k: v for k, v in defaults.items() if param_reader.is_storable(v)},
        "recipe_root": settings.source.root,
        "stop_step": max(run.train_steps, settings.reached),
        "classes": [],
        **(run.images.description() if run.images else {}),
        "devices": run.placement.devices,
        "replicas": run.placement.replicas,
        "workers": run.workers.count,
        "versions": {
            "tpu-trainer": tpu_trainer.__version__,
            "tensorflow": tf.__version__,
            "keras": keras.__version__,
            "python": platform.python_version(),
        },
    }
    before, now = hyperparameters(settings.earlier), hyperparameters(description)
    changes = {
        name: [before.get(name), now.get(name)]
        for name in {**before, **now}
        if before and not _is_same(before.get(name), now.get(name))
    }
    entry = {"step": settings.reached, "time": _now(), "changes": changes}
    if run.init_checkpoint:
        entry["init_checkpoint"] = absolute(run.init_checkpoint)
    history = list(settings.earlier.get("history", ()))
    if changes or not history or settings.reached < run.train_steps:
        history.append(entry)
    del history[1:-_MOST_HISTORY]  # A job that restarts for ever must not grow without end.
    run_file.write(run.model_dir, description | {"history": history})
    if settings.reached:
        _say_it_continues(run, changes)
    return now


def hyperparameters(description: Mapping[str, Any]) -> dict[str, Any]:
    """Of a `run.json`: the recipe's params, and the settings that a continued run inherits."""
    flags = description.get("flags", {})
    params = description.get("params")
    if params is None:  # Before version 3 each was a flag.
        params = {name: flags.get(name) for name, each in SETTINGS.items() if each.is_param}
    inherited = {name: flags.get(name) for name, each in SETTINGS.items() if each.inherited}
    found = {**inherited, "replicas": description.get("replicas"), **params}
    if "config" in params:
        found["config"] = flags.get("config")
    return {name: value for name, value in found.items() if value is not None}


def _flags(run: Run) -> dict[str, Any]:
    config = run.config
    return {name: getattr(config, name) for name in SETTINGS} | {
        "params": None,
        "data_dir": absolute(config.data_dir),
        "train_steps": run.planned_steps,
        "steps_per_eval": run.steps_per_eval,
        "epochs": None,
        "train_batch_size": run.batch_sizes.train,
        "per_replica_batch_size": None,
    }


def _is_same(stored: Any, value: Any) -> bool:
    return json_text.dumps(stored) == json_text.dumps(value)


def _say_it_continues(run: Run, changes: Mapping[str, list[Any]]) -> None:
    told = ", ".join(f"{name} from {old} to {new}" for name, (old, new) in changes.items())
    logger.info(
        "Continuing the run in %s from step %s.%s",
        *(run.model_dir, f"{run.settings.reached:,}", f" Changed: {told}." if told else ""),
    )


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
