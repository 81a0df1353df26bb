"""The optimizers of `tf.contrib.opt`, and `tf.contrib.estimator`'s gradient clipping.

A program's own `Session` may hold reference variables, for which `_apply_*` are called.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError


class LARSOptimizer(v1.train.Optimizer):
    """Momentum, with each layer's rate scaled by |weights| / |gradient| (You et al., 2017)."""

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        name: str = "LARSOptimizer",
        skip_list: Sequence[str] | None = None,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(use_locking=False, name=name)
        self._learning_rate = learning_rate
        self._momentum = momentum
        self._weight_decay = weight_decay
        self._eeta = eeta
        self._epsilon = epsilon
        self._skip_list = skip_list or ()
        self._use_nesterov = use_nesterov

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        for variable in var_list:
            self._zeros_slot(variable, "momentum", self._name)

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        rate = self._learning_rate
        if not any(part in var.name for part in self._skip_list):
            size, steepness = tf.norm(var), tf.norm(grad)
            trust = self._eeta * size / (steepness + self._weight_decay * size + self._epsilon)
            rate *= tf.where((size > 0) & (steepness > 0), trust, 1.0)
            grad += self._weight_decay * var
        velocity = self.get_slot(var, "momentum")
        return tf.raw_ops.ResourceApplyMomentum(
            var=var.handle, accum=velocity.handle, lr=tf.ones([], grad.dtype), grad=rate * grad,
            momentum=tf.cast(self._momentum, grad.dtype), use_nesterov=self._use_nesterov,
        )  # fmt: skip

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor
    ) -> tf.Operation:
        dense = tf.convert_to_tensor(tf.IndexedSlices(grad, indices, tf.shape(var)))
        return self._resource_apply_dense(dense, var)


class _DecoupledDecay(v1.train.Optimizer):
    """Shrinks each weight by `weight_decay` before the optimizer's own update."""

    def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weight_decay = weight_decay
        self._decayed: Collection[str] = ()

    def minimize(self, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> Any:
        self._decayed = [variable.name for variable in decay_var_list or ()]
        return super().minimize(*args, **kwargs)

    def apply_gradients(self, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> Any:
        self._decayed = [variable.name for variable in decay_var_list or ()] or self._decayed
        return super().apply_gradients(*args, **kwargs)

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> Any:
        with self._after_decay(var):
            return super()._apply_dense(grad, var)

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> Any:
        with self._after_decay(var):
            return super()._resource_apply_dense(grad, var)

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> Any:
        with self._after_decay(var, grad.indices):
            return super()._apply_sparse(grad, var)

    def _resource_apply_sparse(self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor) -> Any:
        with self._after_decay(var, indices):
            return super()._resource_apply_sparse(grad, var, indices)

    def _after_decay(self, var: tf.Variable, rows: tf.Tensor | None = None) -> Any:
        if rows is None:
            return tf.control_dependencies([var.assign_sub(self._decay_of(var) * var)])
        shrinkage = tf.IndexedSlices(self._decay_of(var) * tf.gather(var, rows), rows)
        return tf.control_dependencies([var.scatter_sub(shrinkage)])

    def _decay_of(self, variable: tf.Variable) -> Any:
        if self._decayed and variable.name not in self._decayed:
            return 0.0
        return self._weight_decay() if callable(self._weight_decay) else self._weight_decay


class AdamWOptimizer(_DecoupledDecay, v1.train.AdamOptimizer):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        use_locking: bool = False,
        name: str = "AdamW",
    ) -> None:
        super().__init__(weight_decay, learning_rate, beta1, beta2, epsilon, use_locking, name)


class MomentumWOptimizer(_DecoupledDecay, v1.train.MomentumOptimizer):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any,
        momentum: float,
        use_locking: bool = False,
        name: str = "MomentumW",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(weight_decay, learning_rate, momentum, use_locking, name, use_nesterov)


def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """A subclass whose first argument is `weight_decay`, as `AdamWOptimizer` is of Adam."""
    return type("OptimizerWithDecoupledWeightDecay", (_DecoupledDecay, base_optimizer), {})


class LazyAdamOptimizer(v1.train.AdamOptimizer):
    """Adam, but a sparse gradient moves only its own rows, and only their moments decay."""

    def _apply_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        return self._resource_apply_sparse(grad.values, var, grad.indices)

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor
    ) -> tf.Operation:
        settings = self._lr_t, self._beta1_t, self._beta2_t, self._epsilon_t
        learning_rate, beta1, beta2, epsilon, beta1_power, beta2_power = (
            tf.cast(each, grad.dtype) for each in (*settings, *self._get_beta_accumulators())
        )
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        mean = beta1 * tf.gather(m, indices) + (1 - beta1) * grad
        square = beta2 * tf.gather(v, indices) + (1 - beta2) * tf.square(grad)
        step_size = learning_rate * tf.sqrt(1 - beta2_power) / (1 - beta1_power)
        return tf.group(
            v1.scatter_update(m, indices, mean),
            v1.scatter_update(v, indices, square),
            v1.scatter_sub(var, indices, step_size * mean / (tf.sqrt(square) + epsilon)),
        )


class OptimizerWrapper(v1.train.Optimizer):
    """Leaves to `opt` whatever a subclass does not override."""

    def __init__(self, opt: v1.train.Optimizer, name: str) -> None:
        super().__init__(use_locking=False, name=name)
        self._opt = opt

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        return self._opt.compute_gradients(loss, *args, **kwargs)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._opt.get_slot_names()

    def variables(self) -> Any:
        return self._opt.variables()


class MovingAverageOptimizer(OptimizerWrapper):
    """Also keeps an exponential moving average of each variable that `opt` updates."""

    def __init__(
        self,
        opt: v1.train.Optimizer,
        average_decay: Any = 0.9999,
        num_updates: Any = None,
        sequential_update: bool = True,
    ) -> None:
        super().__init__(opt, "MovingAverage")
        self._averages = v1.train.ExponentialMovingAverage(average_decay, num_updates)
        self._is_sequential = sequential_update
        self._averaged: list[tf.Variable] = []

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: Any = None
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        self._averaged = [variable for gradient, variable in pairs if gradient is not None]
        update = self._opt.apply_gradients(pairs, global_step=global_step, name=name)
        with tf.control_dependencies([update] if self._is_sequential else []):
            return tf.group(update, self._averages.apply(self._averaged))

    def swapping_saver(
        self, var_list: Any = None, name: str = "swapping_saver", **kwargs: Any
    ) -> v1.train.Saver:
        """Saves each average under its variable's name, and the variable under the average's."""
        if not self._averaged:
            raise UsageError("swapping_saver needs the averages: call minimize first.")
        by_name = v1.global_variables() if var_list is None else var_list
        if not isinstance(by_name, dict):
            by_name = tf_internals.by_checkpoint_name(by_name)
        pairs = [(each, self._averages.average(each)) for each in self._averaged]
        partners = {a.name: b for pair in pairs for a, b in (pair, pair[::-1])}
        saved = {each.name for each in tf.nest.flatten(by_name)}
        if lost := sorted({partners[each].name for each in saved & partners.keys()} - saved):
            raise UsageError(
                f"var_list must hold both a variable and its average; it lacks {lost}. Add them."
            )
        swapped = tf.nest.map_structure(lambda each: partners.get(each.name, each), by_name)
        return v1.train.Saver(swapped, name=name, **kwargs)


class _ClipByGlobalNorm(OptimizerWrapper):
    def __init__(self, opt: v1.train.Optimizer, clip_norm: Any) -> None:
        super().__init__(opt, f"ClipByNorm{opt.get_name()}")
        self._clip_norm = clip_norm

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *args: Any, **kwargs: Any
    ) -> Any:
        gradients, variables = zip(*grads_and_vars, strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        return self._opt.apply_gradients(
            list(zip(clipped, variables, strict=True)), *args, **kwargs
        )


def clip_gradients_by_norm(optimizer: v1.train.Optimizer, clip_norm: Any) -> v1.train.Optimizer:
    """An optimizer that clips gradients to a global norm, and then has `optimizer` apply them."""
    return _ClipByGlobalNorm(optimizer, clip_norm)
