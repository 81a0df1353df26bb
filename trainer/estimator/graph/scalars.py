"""The numbers that training reports beside its loss: `log_scalar`'s, and the learning rate."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import Session, needed_ops, written_variables
from tpu_trainer.estimator.graph.model_graph import ModelGraph

LEARNING_RATE = "learning_rate"  # Also a collection, in which a model may put its own.
_COLLECTION = ("tpu_trainer", "scalars")  # A key that is not text stays out of a MetaGraph.
_RESERVED = ("loss", "global_step", "examples_per_sec", "time", "format_version")
_ONLY_READ = ("VarHandleOp", "ReadVariableOp", "VarIsInitializedOp", "Assert", "If", "Case")


def log_scalar(name: str, value: Any) -> None:
    """Reports a number from each training step, as Keras reports a metric. Call it in `model_fn`.

    Its mean over the replicas, and over the steps since the last report, goes to the log, the
    progress bar, TensorBoard and the report. It works on a TPU, where `tf.summary` needs a
    `host_call`. In evaluation and prediction it does nothing.

    Args:
        name: What to call it.
        value: A tensor of numbers or booleans. The mean of its elements is taken.

    Example:
        log_scalar("accuracy", tf.equal(tf.argmax(logits, 1), labels))
    """
    graph = v1.get_default_graph()
    if tf.executing_eagerly() or tf.inside_function():
        raise UsageError(
            f"log_scalar must be called by model_fn itself, outside any tf.function, cond or loop; "
            f"{name!r} was not. Return the tensor to model_fn, and log it there."
        )
    taken = [*_RESERVED, *(each for each, _ in graph.get_collection(_COLLECTION))]
    if not isinstance(name, str) or not name or name in taken:
        raise UsageError(f"log_scalar needs a name other than {taken}; received {name!r}.")
    graph.add_to_collection(_COLLECTION, (name, tf.reduce_mean(tf.cast(value, tf.float32))))


class TrainingScalars:
    """Keeps running totals on the host, so that reading them never cuts a loop short."""

    def __init__(self, graph: ModelGraph) -> None:
        """Call within `trace.building()`. It adds to the step."""
        logged = dict(graph.trace.graph.get_collection(_COLLECTION))
        self._names = list(logged)
        self._fetches: dict[str, tf.Tensor] = {}
        if logged:
            self._fetches["totals"] = _accumulate(graph, list(logged.values()))
        may_find = graph.replication.logs_learning_rate and LEARNING_RATE not in logged
        if may_find and (rate := _learning_rate(graph)) is not None:
            self._fetches[LEARNING_RATE] = rate

    def reader(self, session: Session) -> "ScalarReader":
        return ScalarReader(session, self._names, self._fetches)


class ScalarReader:
    """Each gives the means since its own last reading."""

    def __init__(self, session: Session, names: list[str], fetches: dict[str, tf.Tensor]) -> None:
        self._session, self._names, self._fetches = session, names, fetches
        self._last: Any = 0

    def read(self) -> dict[str, float]:
        """The learning rate is that of the next step."""
        values = self._session.run(self._fetches) if self._fetches else {}
        scalars: dict[str, float] = {}
        if self._names:
            (sums, faults), self._last = values["totals"] - self._last, values["totals"]
            if steps := sums[0]:
                means = np.where(faults, np.nan, sums / steps)[1:].tolist()
                scalars = dict(zip(self._names, means, strict=True))
        if LEARNING_RATE in values:
            scalars[LEARNING_RATE] = float(f"{values[LEARNING_RATE]:.6g}")
        return scalars


def _accumulate(graph: ModelGraph, values: list[tf.Tensor]) -> tf.Tensor:
    """Returns two rows: the count of steps and each value's total, then how often each was NaN."""
    row = tf.stack([1.0, *values])[None]
    with graph.trace.on_host():
        means = tf.reduce_mean(tf.cast(graph.send_to_host(row), tf.float64), 0)
        totals = v1.Variable(
            tf.zeros([2, 1 + len(values)], tf.float64),
            trainable=False,
            collections=[v1.GraphKeys.LOCAL_VARIABLES],
            name="logged_scalars",
        )
        # Added in, one NaN would spoil every later difference of two totals.
        is_finite = tf.math.is_finite(means)
        rows = [tf.where(is_finite, means, tf.zeros_like(means)), tf.cast(~is_finite, tf.float64)]
        graph.run_on_host([totals.assign_add(tf.stack(rows), read_value=False)])
        return totals.read_value()


def _learning_rate(graph: ModelGraph) -> tf.Tensor | None:
    """The first optimizer's, if it can be computed without running any of the step."""
    trace = graph.trace
    rates = [
        *trace.graph.get_collection(LEARNING_RATE),
        *(optimizer.learning_rate for optimizer in trace.keras_optimizers),
    ] or [
        tensor
        for op in trace.graph.get_operations()
        if op.type.startswith("Resource") and "Apply" in op.type
        for argument, tensor in zip(op.op_def.input_arg, op.inputs, strict=False)
        if argument.name in ("lr", "alpha")
    ]
    if not rates:
        return None
    rate = tf.convert_to_tensor(rates[0])
    if rate.shape.rank != 0 or tf_internals.control_flow_of(rate.op):
        return None
    if (constant := tf.get_static_value(rate)) is not None:
        return tf.constant(constant, tf.float64)
    ops = needed_ops([rate])
    has_effects = written_variables(ops) or any(
        op.type == "Placeholder" or (op.op_def.is_stateful and op.type not in _ONLY_READ)
        for op in ops
    )
    return None if has_effects else tf.cast(rate, tf.float64)
