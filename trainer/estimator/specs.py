"""What a `model_fn` returns."""

import collections
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.modes import ModeKeys

Hook: TypeAlias = v1.train.SessionRunHook
# A function to run on the host, and its arguments: a list, or a dictionary of keywords.
HostCall = tuple[Callable[..., Any], Sequence[Any] | Mapping[str, Any]]


class EstimatorSpec(
    collections.namedtuple(
        "EstimatorSpec",
        "mode predictions loss train_op eval_metric_ops export_outputs training_chief_hooks "
        "training_hooks scaffold evaluation_hooks prediction_hooks",
    )
):
    """What a `model_fn` returns: the model's ops for one mode. It is a named tuple.

    Args:
        mode: The `mode` that `model_fn` was given.
        predictions: A tensor, or a dictionary of tensors. Required for prediction.
        loss: A scalar tensor. Required for training and evaluation.
        train_op: The op that makes one training step and advances the global step. Required for
            training.
        eval_metric_ops: Metrics by name. Each is a `(value, update_op)` pair, as
            `tf.compat.v1.metrics` return, or a Keras metric whose `update_state` has been called.
        export_outputs: A SavedModel's signatures by name, each an `export.ExportOutput`. By default
            `predictions` is the only one.
        training_chief_hooks: `SessionRunHook`s for training, on the chief only.
        training_hooks: `SessionRunHook`s for training, on every worker.
        scaffold: A `tf.compat.v1.train.Scaffold`, to customise initialisation or saving.
        evaluation_hooks: `SessionRunHook`s for evaluation.
        prediction_hooks: `SessionRunHook`s for prediction.

    Raises:
        UsageError: If something that the mode requires is missing, `loss` is not a scalar, or a
            tensor is of another graph.
        TypeError: If an argument has the wrong type.
    """

    __slots__ = ()

    def __new__(
        cls,
        mode: str,
        predictions: Any = None,
        loss: tf.Tensor | None = None,
        train_op: Any = None,
        eval_metric_ops: Mapping[str, Any] | None = None,
        export_outputs: Mapping[str, Any] | None = None,
        training_chief_hooks: Iterable[Hook] | None = None,
        training_hooks: Iterable[Hook] | None = None,
        scaffold: v1.train.Scaffold | None = None,
        evaluation_hooks: Iterable[Hook] | None = None,
        prediction_hooks: Iterable[Hook] | None = None,
    ) -> Self:
        required = {
            ModeKeys.TRAIN: {"train_op": train_op, "loss": loss},
            ModeKeys.EVAL: {"loss": loss},
            ModeKeys.PREDICT: {"predictions": predictions},
        }
        for name, value in required.get(mode, {}).items():
            if value is None:
                raise UsageError(f"Missing {name}: a spec for mode {mode!r} must have one.")
        if scaffold is not None and not isinstance(scaffold, v1.train.Scaffold):
            raise TypeError(f"scaffold must be a tf.train.Scaffold; received {scaffold!r}.")
        if predictions is not None and not _are_dense(predictions):
            raise TypeError(
                f"predictions must be a dense tensor or a dictionary of them; received "
                f"{predictions!r}."
            )
        _check_graph(predictions=predictions, loss=loss, train_op=train_op)
        if mode == ModeKeys.PREDICT:
            tensors = _without_variables(predictions)
            export_outputs = tf_internals.export_utils.get_export_outputs(export_outputs, tensors)
        return super().__new__(
            cls,
            mode,
            {} if predictions is None else predictions,
            None if loss is None else _scalar_loss(loss),
            None if train_op is None else _runnable(train_op),
            _metric_pairs(eval_metric_ops),
            export_outputs,
            checked_hooks(training_chief_hooks),
            checked_hooks(training_hooks),
            scaffold or v1.train.Scaffold(),
            checked_hooks(evaluation_hooks),
            checked_hooks(prediction_hooks),
        )

    def _replace(self, **changes: Any) -> "EstimatorSpec":
        """Checks the new fields, as the constructor does."""
        if changes.get("mode", self.mode) != self.mode:
            raise UsageError(
                f"A spec's mode must stay {self.mode!r}; received {changes['mode']!r}. Make a new "
                "EstimatorSpec."
            )
        return EstimatorSpec(*super()._replace(**changes))


class TPUEstimatorSpec(
    collections.namedtuple(
        "TPUEstimatorSpec",
        "mode predictions loss train_op eval_metrics export_outputs scaffold_fn host_call "
        "training_hooks evaluation_hooks prediction_hooks",
    )
):
    """What a `TPUEstimator`'s `model_fn` returns, with the host's work set apart.

    `eval_metrics` and `host_call` are each a pair: a function, and a list or dictionary of tensors
    to call it with. With `use_tpu=True` the function runs on the host after every step. Each tensor
    arrives concatenated across the replicas along its first dimension, so reshape a scalar to
    `[1]`.

    Args:
        mode, predictions, loss, train_op, export_outputs: As for `EstimatorSpec`.
        eval_metrics: `(metric_fn, tensors)`. The function returns what `EstimatorSpec` takes as
            `eval_metric_ops`.
        scaffold_fn: Takes no arguments, and returns a `tf.compat.v1.train.Scaffold`.
        host_call: `(function, tensors)`. The function returns ops to run, usually summaries.
        training_hooks, evaluation_hooks, prediction_hooks: As for `EstimatorSpec`. With
            `use_tpu=True` they are called once per loop, not once per step.

    Raises:
        UsageError: If `eval_metrics` or `host_call` is not a pair, or its tensors do not match its
            function's arguments.

    Example:
        def model_fn(features, labels, mode, params):  # For evaluation.
            logits = keras.layers.Dense(10)(features)
            loss = tf.compat.v1.losses.sparse_softmax_cross_entropy(labels, logits)

            def metric_fn(labels, logits):
                return {"accuracy": tf.compat.v1.metrics.accuracy(labels, tf.argmax(logits, 1))}

            return TPUEstimatorSpec(mode, loss=loss, eval_metrics=(metric_fn, [labels, logits]))
    """

    __slots__ = ()

    def __new__(
        cls,
        mode: str,
        predictions: Any = None,
        loss: tf.Tensor | None = None,
        train_op: Any = None,
        eval_metrics: HostCall | None = None,
        export_outputs: Mapping[str, Any] | None = None,
        scaffold_fn: Callable[[], v1.train.Scaffold] | None = None,
        host_call: HostCall | None = None,
        training_hooks: Iterable[Hook] | None = None,
        evaluation_hooks: Iterable[Hook] | None = None,
        prediction_hooks: Iterable[Hook] | None = None,
    ) -> Self:
        for name, call in (("eval_metrics", eval_metrics), ("host_call", host_call)):
            if call is not None:
                _check_host_call(name, call)
        hooks = map(checked_hooks, (training_hooks, evaluation_hooks, prediction_hooks))
        return super().__new__(
            cls, mode, predictions, loss, train_op, eval_metrics, export_outputs, scaffold_fn,
            host_call, *hooks,
        )  # fmt: skip

    def as_estimator_spec(self) -> EstimatorSpec:
        """Returns an equivalent `EstimatorSpec`, in which `host_call` is run by a hook."""
        metrics = self.eval_metrics and call_on_host(self.eval_metrics)
        hooks = (_RunEveryStep(call_on_host(self.host_call)),) if self.host_call else ()
        return without_host_calls(self, metrics, hooks)


def without_host_calls(
    spec: TPUEstimatorSpec, metrics: Mapping[str, Any] | None, hooks: tuple[Hook, ...] = ()
) -> EstimatorSpec:
    # A TPU ignored the predictions of other modes, whatever they were.
    has_predictions = spec.mode == ModeKeys.PREDICT or _are_dense(spec.predictions)
    return EstimatorSpec(
        mode=spec.mode,
        predictions=spec.predictions if has_predictions else None,
        loss=spec.loss,
        train_op=spec.train_op,
        eval_metric_ops=metrics,
        export_outputs=spec.export_outputs,
        scaffold=spec.scaffold_fn() if spec.scaffold_fn else None,
        training_hooks=spec.training_hooks + hooks,
        evaluation_hooks=spec.evaluation_hooks + hooks,
        prediction_hooks=spec.prediction_hooks + hooks,
    )


def call_on_host(call: HostCall) -> Any:
    function, arguments = call
    with tf.device("/device:CPU:0"):
        return function(**arguments) if isinstance(arguments, Mapping) else function(*arguments)


def checked_hooks(hooks: Iterable[Hook] | None) -> tuple[Hook, ...]:
    hooks = tuple(hooks or ())
    for hook in hooks:
        if not isinstance(hook, v1.train.SessionRunHook):
            raise TypeError(f"All hooks must be SessionRunHook instances; received {hook!r}.")
    return hooks


class _RunEveryStep(Hook):
    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def before_run(self, run_context: v1.train.SessionRunContext) -> v1.train.SessionRunArgs:
        return v1.train.SessionRunArgs(self._ops)


def _check_host_call(name: str, call: Any) -> None:
    if not isinstance(call, tuple | list) or len(call) != 2:
        raise UsageError(f"{name} must be a pair (function, tensors); received {call!r}.")
    function, arguments = call
    if not callable(function):
        raise TypeError(f"{name}[0] must be callable; received {function!r}.")
    if not isinstance(arguments, tuple | list | Mapping):
        raise UsageError(f"{name}[1] must be a list or a dictionary; received {arguments!r}.")
    signature = inspect.signature(function)
    try:
        signature.bind(**arguments) if isinstance(arguments, Mapping) else signature.bind(
            *arguments
        )
    except TypeError as error:
        raise UsageError(
            f"The tensors of {name} must match its function's {signature}: {error}."
        ) from None


def _are_dense(predictions: Any) -> bool:
    values = predictions.values() if isinstance(predictions, Mapping) else [predictions]
    sparse = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)
    return all(tf.is_tensor(value) and not isinstance(value, sparse) for value in values)


def _without_variables(predictions: Any) -> Any:
    """For an export, which takes only tensors. In TF1 a reference variable's update was one."""
    if isinstance(predictions, Mapping):
        return {key: _without_variables(value) for key, value in predictions.items()}
    is_variable = isinstance(predictions, tf.Variable)
    return tf.convert_to_tensor(predictions) if is_variable else predictions


def _check_graph(**arguments: Any) -> None:
    if tf.executing_eagerly():
        return
    for name, given in arguments.items():
        for each in tf.nest.flatten(list(given.values()) if isinstance(given, Mapping) else given):
            is_symbolic = isinstance(each, tf.Operation) or tf.is_symbolic_tensor(each)
            if is_symbolic and each.graph is not v1.get_default_graph():
                raise UsageError(
                    f"{name} must be made in this call of model_fn; {each.name} is of another "
                    "graph. Keep no tensor from one call to the next."
                )


def _scalar_loss(loss: Any) -> tf.Tensor:
    if not tf.is_tensor(loss):
        raise TypeError(f"loss must be a tensor; received {loss!r}.")
    loss = tf.convert_to_tensor(loss)
    if loss.shape.num_elements() not in (None, 1):
        raise UsageError(f"loss must be a scalar; received shape {loss.shape}. Use tf.reduce_mean.")
    return loss if loss.shape.rank == 0 else tf.reshape(loss, [])


def _runnable(train_op: Any) -> Any:
    # A Keras optimizer returns its step counter. Its writes are collected separately.
    if isinstance(train_op, keras.Variable):
        return tf.no_op()
    if not isinstance(train_op, tf.Operation) and not tf.is_tensor(train_op):
        raise TypeError(f"train_op must be an op or a tensor; received {train_op!r}. Use tf.group.")
    return train_op


def _metric_pairs(metrics: Mapping[str, Any] | None) -> dict[str, tuple[Any, Any]]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics must be a dictionary; received {metrics!r}.")
    pairs = {}
    for name, metric in (metrics or {}).items():
        if isinstance(metric, keras.metrics.Metric):
            pairs[name] = metric.result(), tf.no_op()
        elif hasattr(metric, "result") and hasattr(metric, "updates"):  # tf-keras's.
            for key in (v1.GraphKeys.LOCAL_VARIABLES, v1.GraphKeys.METRIC_VARIABLES):
                listed = v1.get_collection_ref(key)
                listed += [new for new in metric.variables if all(new is not v for v in listed)]
            if not metric.updates:
                raise UsageError(f"Metric {name!r} has no data. Call its update_state first.")
            pairs[name] = metric.result(), tf.group(metric.updates)
        elif isinstance(metric, tuple) and len(metric) == 2:
            pairs[name] = metric
        else:
            raise TypeError(
                f"Metric {name!r} must be a (value, update_op) pair or a Keras metric; "
                f"received {metric!r}."
            )
    _check_graph(eval_metric_ops=list(pairs.values()))
    return pairs
