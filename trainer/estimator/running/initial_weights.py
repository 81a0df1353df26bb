"""Logs where a new run's weights come from, and warns of loads that had no effect."""

import os

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.log import logger, some_of
from tpu_trainer.engine import Trace, needed_ops, written_variables
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.modes import ModeKeys

_MOST_NAMED = 6
_FROM_OUTSIDE = ("Placeholder", "RestoreV2")


class InitialWeights:
    def __init__(self, trace: Trace, model: Model, scaffold: v1.train.Scaffold) -> None:
        """Call after any warm start, and before our own saver is built."""
        self._model_dir, self._has_init_fn = model.config.model_dir, bool(scaffold.init_fn)
        self._has_init_checkpoint = bool(model.init_checkpoint)
        self._by_checkpoint: dict[str | None, list[str]] = {}
        for variable in v1.global_variables():
            if variable is not v1.train.get_global_step():
                names = self._by_checkpoint.setdefault(_checkpoint_of(variable), [])
                names.append(variable.op.name)
        self._unused = [path for path, gave in trace.initial_checkpoints.items() if not gave]
        if model.warm_start and not any(self._by_checkpoint.keys()):
            self._unused.append(model.warm_start.ckpt_to_initialize_from)
        self._lost = _loaded_in_another_session(trace)
        self._never_run = [] if self._has_init_fn or self._lost else _restored_by_objects(trace)

    def report(self, mode: str) -> None:
        total = sum(map(len, self._by_checkpoint.values()))
        sentences = [
            f"{f'From {path}' if path else 'Untrained'}, {len(names):,} of {total:,} variables: "
            f"{some_of(names, _MOST_NAMED)}."
            for path, names in self._by_checkpoint.items()
        ]
        if self._has_init_fn:
            sentences.append("The Scaffold's init_fn may replace them.")
        log = logger.info if mode == ModeKeys.TRAIN else logger.warning
        if not (self._has_init_checkpoint and mode == ModeKeys.TRAIN):  # That has its own report.
            log("%s has no checkpoint. %s", self._model_dir, " ".join(sentences))
        for path in dict.fromkeys(self._unused):
            logger.warning(
                "No variable was initialised from %s. Compare the model's names and scopes with "
                "those that tf.train.list_variables gives for it.",
                path,
            )
        if self._lost:
            logger.warning(
                "What model_fn loads through a Session of its own, as tf.keras's load_weights and "
                "pretrained applications do, is lost with that Session: %s. Save it as a "
                "checkpoint, and use warm_start_from or tf.compat.v1.train.init_from_checkpoint.",
                some_of(self._lost, _MOST_NAMED),
            )
        if self._never_run:
            logger.warning(
                "In a model_fn, tf.train.Checkpoint.restore only makes ops. Unless a hook runs "
                "them, it loads nothing: %s. Use warm_start_from, or call its result's "
                "run_restore_ops in a Scaffold's init_fn.",
                some_of(self._never_run, _MOST_NAMED),
            )


def _checkpoint_of(variable: tf.Variable) -> str | None:
    restores = (op for op in needed_ops([variable.initializer]) if op.type == "RestoreV2")
    path = next((tf.get_static_value(op.inputs[0]) for op in restores), None)
    return None if path is None else os.fsdecode(np.asarray(path).item())


def _loaded_in_another_session(trace: Trace) -> list[str]:
    if not trace.graph.has_run_in_a_session:
        return []
    loads = _assignments(trace).items()
    return sorted(written_variables(op for op, source in loads if source.type in _FROM_OUTSIDE))


def _restored_by_objects(trace: Trace) -> list[str]:
    """The variables that a `tf.train.Checkpoint` has restore ops for. A `Saver`'s do not count."""
    return sorted(
        written_variables(
            op
            for op, source in _assignments(trace).items()
            if source.type == "RestoreV2"
            and "/.ATTRIBUTES/" in str(tf.get_static_value(source.inputs[1]))
        )
    )


def _assignments(trace: Trace) -> dict[tf.Operation, tf.Operation]:
    """Maps each assignment, except initializers, to the op that its value comes from."""
    initializers = {variable.initializer for variable in v1.global_variables()}
    sources = {}
    for op in trace.graph.get_operations():
        if op.type == "AssignVariableOp" and op not in initializers:
            sources[op] = op.inputs[1].op
            while sources[op].type == "Identity":
                sources[op] = sources[op].inputs[0].op
    return sources
