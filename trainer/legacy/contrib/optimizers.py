"""The optimizers of `tf.contrib.opt` that the TPU reference models use."""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1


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

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> Any:
        with tf.control_dependencies([var.assign_sub(self._decay_of(var) * var)]):
            return super()._resource_apply_dense(grad, var)

    def _resource_apply_sparse(self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor) -> Any:
        shrinkage = tf.IndexedSlices(self._decay_of(var) * tf.gather(var, indices), indices)
        with tf.control_dependencies([var.scatter_sub(shrinkage)]):
            return super()._resource_apply_sparse(grad, var, indices)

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
