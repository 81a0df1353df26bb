"""`replicate_model_fn` and `TowerOptimizer`: data parallelism inside one graph.

The towers' arithmetic is kept. Their placement is not, since a step runs on one device.
"""

import collections
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.graph.model_fn import parameter_names
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.legacy.contrib.optimizers import OptimizerWrapper

Reduction = v1.losses.Reduction


@dataclasses.dataclass
class _Towers:
    count: int
    loss_scale: float
    # For each tower so far, the (gradient, variable) pairs of each call of `apply_gradients`.
    gradients: list[list[list[tuple[Any, Any]]]] = dataclasses.field(default_factory=list)


_towers: contextvars.ContextVar[_Towers | None] = contextvars.ContextVar("towers", default=None)


class TowerOptimizer(OptimizerWrapper):
    """Applies the sum of every tower's gradients, in the last tower.

    Outside `replicate_model_fn` it is the optimizer that it wraps.
    """

    def __init__(self, optimizer_or_optimizer_fn: Any) -> None:
        given = optimizer_or_optimizer_fn
        super().__init__(given() if callable(given) else given, "TowerOptimizer")

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        towers = _towers.get()
        scaled = loss if towers is None else loss * towers.loss_scale
        return self._opt.compute_gradients(scaled, *args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, **kwargs: Any
    ) -> Any:
        towers = _towers.get()
        if towers is None:
            return self._opt.apply_gradients(grads_and_vars, global_step, **kwargs)
        calls = towers.gradients[-1]
        calls.append([(grad, var) for grad, var in grads_and_vars if grad is not None])
        if len(towers.gradients) < towers.count:
            return tf.no_op()
        by_variable = collections.defaultdict(list)
        for tower in towers.gradients:
            for grad, var in tower[len(calls) - 1] if len(tower) >= len(calls) else ():
                by_variable[var.ref()].append(grad)
        summed = [(_add(grads), key.deref()) for key, grads in by_variable.items()]
        # The optimizer's variables are new, and have the names that one tower would give them.
        with v1.variable_scope(v1.get_variable_scope(), reuse=v1.AUTO_REUSE), v1.name_scope(None):
            return self._opt.apply_gradients(summed, global_step, **kwargs)


def replicate_model_fn(
    model_fn: Callable[..., Any],
    loss_reduction: str = Reduction.SUM_BY_NONZERO_WEIGHTS,
    devices: Sequence[str] | None = None,
) -> Callable[..., Any]:
    """A `model_fn` that splits each batch among towers, which share their variables.

    Args:
        model_fn: It must train with a `TowerOptimizer`, if there are several towers.
        loss_reduction: `Reduction.SUM` adds the towers' losses. Any other averages them.
        devices: One for each tower. By default the GPUs, or else the CPU.
    """
    if loss_reduction == Reduction.NONE:
        raise UsageError("The towers' losses must be reduced; received Reduction.NONE. Use SUM.")
    count = len(devices or tf.config.get_visible_devices("GPU")) or 1
    scale = 1 if loss_reduction == Reduction.SUM else 1 / count
    if count > 1:
        logger.warning(
            "replicate_model_fn's %d towers run on one device. For several, drop it and use "
            "RunConfig(train_distribute=tf.distribute.MirroredStrategy()).",
            count,
        )

    def replicated(
        features: Any, labels: Any, mode: str, params: Any = None, config: Any = None
    ) -> Any:
        def call(features: Any, labels: Any) -> Any:
            offered = {"labels": labels, "mode": mode, "params": params, "config": config}
            wanted = parameter_names(model_fn) & offered.keys()
            return model_fn(features=features, **{name: offered[name] for name in wanted})

        if count == 1 or mode == ModeKeys.PREDICT:
            return call(features, labels)
        towers = _Towers(count, scale)
        specs = _build_towers(towers, call, (features, labels))
        loss = tf.add_n([spec.loss * scale for spec in specs], name="loss")
        if mode == ModeKeys.EVAL:  # Metrics are those of the whole batch.
            with v1.variable_scope(v1.get_variable_scope(), reuse=True):
                return call(features, labels)._replace(loss=loss)
        calls = [len(tower) for tower in towers.gradients]
        if len(set(calls)) > 1 or not calls[0]:
            raise UsageError(
                "Each tower must apply gradients as often as the others, through a TowerOptimizer; "
                f"they did so {calls} times. Wrap the optimizer in one."
            )
        return specs[0]._replace(loss=loss, train_op=tf.group([spec.train_op for spec in specs]))

    return replicated


def _build_towers(towers: _Towers, call: Callable[..., Any], batch: Any) -> list[Any]:
    shards = [_split(each, towers.count) for each in tf.nest.flatten(batch)]
    specs, token = [], _towers.set(towers)
    try:
        for index, shard in enumerate(zip(*shards, strict=True)):
            towers.gradients.append([])
            with (
                v1.variable_scope(v1.get_variable_scope(), reuse=index > 0 or None),
                v1.name_scope(f"tower_{index}" if index else ""),
            ):
                specs.append(call(*tf.nest.pack_sequence_as(batch, shard)))
    finally:
        _towers.reset(token)
    return specs


def _split(rows: Any, count: int) -> Sequence[Any]:
    if rows is None:
        return [None] * count
    is_sparse = isinstance(rows, tf.SparseTensor)
    return list((tf.sparse.split if is_sparse else tf.split)(rows, count, axis=0))


def _add(gradients: list[Any]) -> Any:
    """Sparse gradients stay sparse, since some optimizers treat those differently."""
    if not all(isinstance(each, tf.IndexedSlices) for each in gradients):
        return tf.add_n([tf.convert_to_tensor(each) for each in gradients])
    join = functools.partial(tf.concat, axis=0)
    return tf.IndexedSlices(
        join([each.values for each in gradients]),
        join([each.indices for each in gradients]),
        gradients[0].dense_shape,
    )
