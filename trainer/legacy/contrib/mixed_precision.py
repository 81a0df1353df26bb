"""`tf.contrib.mixed_precision`: loss scaling, which keeps float16 gradients from underflowing."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy.contrib.optimizers import OptimizerWrapper


class LossScaleManager:
    """Says what the loss is multiplied by."""

    def get_loss_scale(self) -> Any:
        """Returns a float32 scalar."""
        raise NotImplementedError(f"{type(self).__name__} must define get_loss_scale.")

    def update_loss_scale(self, finite_grads: Any) -> Any:
        """Returns the op to run after a step whose gradients were, or were not, all finite."""
        raise NotImplementedError(f"{type(self).__name__} must define update_loss_scale.")


class FixedLossScaleManager(LossScaleManager):
    """A scale that never changes."""

    def __init__(self, loss_scale: float) -> None:
        if loss_scale < 1:
            raise UsageError(f"loss_scale must be at least 1; received {loss_scale}.")
        self._loss_scale = loss_scale

    def get_loss_scale(self) -> tf.Tensor:
        return tf.constant(self._loss_scale, tf.float32)

    def update_loss_scale(self, finite_grads: Any) -> tf.Operation:
        return tf.no_op()


class ExponentialUpdateLossScaleManager(LossScaleManager):
    """Grows the scale after a run of finite steps, and shrinks it, not below 1, after overflows."""

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
    ) -> None:
        self._incr_every_n_steps = incr_every_n_steps
        self._decr_every_n_nan_or_inf = decr_every_n_nan_or_inf
        self._incr_ratio = incr_ratio
        self._decr_ratio = decr_ratio
        initial = tf.cast(init_loss_scale, tf.float32)
        self._loss_scale = v1.Variable(initial, trainable=False, name="loss_scale")
        self._good_steps = v1.Variable(0, trainable=False, name="good_steps")
        self._bad_steps = v1.Variable(0, trainable=False, name="bad_steps")

    def get_loss_scale(self) -> tf.Variable:
        return self._loss_scale

    def update_loss_scale(self, finite_grads: Any) -> tf.Operation:
        finite = tf.convert_to_tensor(finite_grads)
        good = tf.where(finite, self._good_steps + 1, 0)
        bad = self._bad_steps + tf.cast(~finite, tf.int32)
        grows = finite & (good >= self._incr_every_n_steps)
        shrinks = ~finite & (bad >= self._decr_every_n_nan_or_inf)
        grown = self._loss_scale * self._incr_ratio
        scale = tf.where(grows & tf.math.is_finite(grown), grown, self._loss_scale)
        scale = tf.where(shrinks, tf.maximum(1.0, scale * self._decr_ratio), scale)
        with tf.control_dependencies([scale]):
            return tf.group(
                self._loss_scale.assign(scale),
                self._good_steps.assign(tf.where(grows | shrinks, 0, good)),
                self._bad_steps.assign(tf.where(grows | shrinks, 0, bad)),
            )


class LossScaleOptimizer(OptimizerWrapper):
    """Differentiates a scaled loss. A step with a NaN or Inf gradient is skipped, and does not
    advance the global step. Sparse gradients become dense.
    """

    def __init__(self, opt: v1.train.Optimizer, loss_scale_manager: LossScaleManager) -> None:
        super().__init__(opt, "LossScaleOptimizer")
        self._loss_scale_manager = loss_scale_manager

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        scale = tf.convert_to_tensor(self._loss_scale_manager.get_loss_scale())

        def scaled() -> tf.Tensor:
            value = loss() if callable(loss) else loss
            return value * tf.cast(scale, value.dtype.base_dtype)

        pairs = self._opt.compute_gradients(scaled if callable(loss) else scaled(), *args, **kwargs)
        return [
            (None if grad is None else tf.multiply(grad, tf.cast(1 / scale, grad.dtype)), var)
            for grad, var in pairs
        ]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        values = [tf.convert_to_tensor(grad) for grad, _ in pairs if grad is not None]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in values])
        update = tf.cond(
            finite, lambda: tf.group(self._opt.apply_gradients(pairs, global_step, name)), tf.no_op
        )
        return tf.group(update, self._loss_scale_manager.update_loss_scale(finite))
