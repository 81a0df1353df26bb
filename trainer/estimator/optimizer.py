"""An optimizer wrapper that all-reduces the replicas' gradients before applying them."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError

Reduction = v1.losses.Reduction

GradientsAndVariables = list[tuple[Any, Any]]


class _Undivided(v1.train.Optimizer):
    """Computes gradients as a TF1 optimizer does, without scaling the loss under a strategy."""

    @staticmethod
    def _scale_loss(loss_value: Any) -> Any:
        return loss_value


class CrossShardOptimizer(v1.train.Optimizer):
    """Wraps an optimizer so that it all-reduces the replicas' gradients before applying them.

    It is a `tf.compat.v1.train.Optimizer`, so call `minimize(loss, global_step)`. With
    `Reduction.MEAN`, and a loss that is a mean over the replica's batch, that gives the same update
    on any number of replicas. Sparse gradients become dense.

    Where the division happens matters only if you compute gradients yourself. Around a TF1
    optimizer, `compute_gradients` divides and `apply_gradients` sums. Around a Keras optimizer,
    `apply_gradients` does both.

    Args:
        opt: A `tf.compat.v1.train` optimizer, or a Keras 3 one.
        reduction: `tf.compat.v1.losses.Reduction.MEAN` or `SUM`.
        name: The name of the ops that it creates.
        group_assignment: Lists of replica numbers, all of one length. Gradients are then
            all-reduced only within each list.

    Raises:
        TypeError: If `opt` is any other kind of optimizer.
        UsageError: For any other `reduction`, or groups of different lengths.
        UnsupportedError: For a `group_assignment` under `train_distribute`.
    """

    def __init__(
        self,
        opt: Any,
        reduction: str = Reduction.MEAN,
        name: str = "CrossShardOptimizer",
        group_assignment: Sequence[Sequence[int]] | None = None,
    ) -> None:
        if reduction not in (Reduction.SUM, Reduction.MEAN):
            raise UsageError(
                f"reduction must be Reduction.SUM or Reduction.MEAN; received {reduction!r}."
            )
        self._is_keras = isinstance(opt, keras.optimizers.Optimizer)
        if not self._is_keras and not isinstance(opt, v1.train.Optimizer):
            raise TypeError(
                f"opt must be a tf.compat.v1.train or Keras 3 optimizer; received {opt!r}."
            )
        if group_assignment and len({len(group) for group in group_assignment}) > 1:
            raise UsageError(
                f"The groups of group_assignment must be of one size; received {group_assignment}."
            )
        if group_assignment and tf.distribute.has_strategy():
            raise UnsupportedError(
                "Under train_distribute all replicas are one group; received the group_assignment "
                f"{group_assignment}. Leave it out, or use use_tpu=True."
            )
        super().__init__(use_locking=False, name=name)
        self._opt = opt
        self._reduction = reduction
        self._group_assignment = group_assignment

    def compute_gradients(
        self, loss: Any, var_list: Any = None, **kwargs: Any
    ) -> GradientsAndVariables:
        """Computes this replica's gradients. It does not all-reduce them.

        Args:
            loss: This replica's loss, or a function that returns it.
            var_list: TensorFlow or Keras variables. By default all the trainable ones.
            **kwargs: Passed to `tf.compat.v1.train.Optimizer.compute_gradients`.

        Returns:
            `(gradient, variable)` pairs.
        """
        if var_list is not None:
            var_list = [_tf_variable(variable) for variable in tf.nest.flatten(var_list)]
        if self._is_keras:
            return list(_Undivided(False, self._name).compute_gradients(loss, var_list, **kwargs))
        scale = self._scale()
        if scale == 1:
            scaled = loss
        else:
            scaled = (lambda: loss() * scale) if callable(loss) else loss * scale
        return list(self._opt.compute_gradients(scaled, var_list=var_list, **kwargs))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        """All-reduces the gradients, and applies them with the wrapped optimizer.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. A gradient of None is skipped.
            global_step: If given, it is incremented.
            name: The name of the returned op.

        Returns:
            The op to use as `train_op`.
        """
        scale = self._scale() if self._is_keras else 1
        strategy = tf.distribute.get_strategy()
        if self._is_keras and self._reduction == Reduction.MEAN and tf.distribute.has_strategy():
            scale /= strategy.num_replicas_in_sync  # Under a strategy, the wrapped optimizer sums.
            strategy.loss_is_a_sum = False
        summed = [
            (_sum_across_replicas(gradient, scale, self._group_assignment), variable)
            for gradient, variable in grads_and_vars
        ]
        if not self._is_keras:
            summed = [(gradient, _tf_variable(variable)) for gradient, variable in summed]
            return self._opt.apply_gradients(summed, global_step, name)
        # Keras applies constraints and weight-decay exclusions to its own variables only.
        self._opt.apply_gradients(
            [(g, tf_internals.keras_variable(v)) for g, v in summed if g is not None]
        )
        return tf.group([] if global_step is None else global_step.assign_add(1), name=name)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a slot variable of the wrapped TF1 optimizer, such as a momentum.

        Args:
            *args, **kwargs: The variable and the slot's name, passed to its `get_slot`.
        """
        return self._opt.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the names of the wrapped TF1 optimizer's slots.

        Args:
            *args, **kwargs: Passed to its `get_slot_names`.
        """
        return self._opt.get_slot_names(*args, **kwargs)

    def variables(self) -> Any:
        """Returns the wrapped optimizer's own variables."""
        return self._opt.variables if self._is_keras else self._opt.variables()

    def _scale(self) -> float:
        if self._reduction == Reduction.SUM or tf.distribute.has_strategy():
            return 1
        if self._group_assignment:
            return 1 / len(self._group_assignment[0])
        return 1 / (tf_internals.current_shard_count() or 1)


def _sum_across_replicas(
    gradient: Any, scale: float, groups: Sequence[Sequence[int]] | None
) -> Any:
    """All-reduces `gradient * scale`. Sparse gradients become dense, as they do on a TPU."""
    if gradient is None:
        return None
    if scale != 1:
        gradient = tf.scalar_mul(scale, gradient)
    shards = tf_internals.current_shard_count()
    if tf.distribute.has_strategy() or (shards is None and groups is None):
        return gradient
    return tf.raw_ops.CrossReplicaSum(
        input=tf.convert_to_tensor(gradient), group_assignment=groups or [list(range(shards or 1))]
    )


def _tf_variable(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable
