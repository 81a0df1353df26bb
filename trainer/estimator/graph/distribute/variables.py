"""Variables that honour their `aggregation` and `synchronization`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.estimator.graph.distribute.collectives import Collectives


class _Aggregated(tf_internals.ResourceVariable):
    """Outside its strategy, as in a hook or a saver, it is an ordinary variable."""

    collectives: Collectives

    def _is_in_strategy(self) -> bool:
        return tf.distribute.get_strategy() is self._distribute_strategy

    def _aggregate(self, value: Any) -> Any:
        if self.aggregation.name == "ONLY_FIRST_REPLICA":
            return self.collectives.of_replica(0, value)
        if self.aggregation.name == "SUM":
            return self.collectives.sum(value)
        return tf.cast(self.collectives.mean(value), self.dtype)


def _combining(name: str) -> Callable[..., Any]:
    def write(self: "SyncOnWrite", value: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(SyncOnWrite, self), name)(self.combined(value, name), *args, **kwargs)

    return write


class SyncOnWrite(_Aggregated):
    """Aggregates the replicas' values before each write, so that all its copies stay equal."""

    assign = _combining("assign")
    assign_add = _combining("assign_add")
    assign_sub = _combining("assign_sub")
    scatter_add = _combining("scatter_add")
    scatter_sub = _combining("scatter_sub")
    scatter_update = _combining("scatter_update")
    scatter_mul = _combining("scatter_mul")
    scatter_div = _combining("scatter_div")
    scatter_min = _combining("scatter_min")
    scatter_max = _combining("scatter_max")
    scatter_nd_add = _combining("scatter_nd_add")
    scatter_nd_sub = _combining("scatter_nd_sub")
    scatter_nd_update = _combining("scatter_nd_update")

    def combined(self, value: Any, method: str) -> Any:
        if not self._is_in_strategy() or tf.distribute.in_cross_replica_context():
            return value
        kind = self.aggregation.name
        if method.startswith("assign"):
            tensor = tf.convert_to_tensor(value, self.dtype)
            # A constant is the same on every replica, as a step counter's 1 is.
            if kind != "SUM" and tf.get_static_value(tensor) is not None:
                return tensor
            return self._aggregate(tensor)
        is_linear = method in ("scatter_add", "scatter_sub")
        if "_nd_" in method or not (is_linear or kind == "ONLY_FIRST_REPLICA"):
            raise UnsupportedError(
                f"Replicas cannot combine their calls of {method} by {kind}, which {self.name} "
                "asks for. Use scatter_add or assign, or another aggregation."
            )
        return self._aggregate(value)


class SyncOnRead(_Aggregated):
    """Each replica writes its own value, and a cross-replica read gets the aggregate.

    Between steps every copy holds the aggregate, for hooks and checkpoints. A second variable holds
    the difference between the replica's own value and its part of the aggregate.
    """

    def _read_variable_op(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        own = super()._read_variable_op(*args, **kwargs)
        return self._aggregate(own) if self._is_across_replicas() else own

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_across_replicas():
            value = self._own_part(tf.convert_to_tensor(value, self.dtype))
        return super().assign(value, *args, **kwargs)

    def around_a_step(self) -> tuple[tf.Operation, list[tf.Operation]]:
        """The ops to run before and after a step's own. Call it outside the strategy."""
        deviation = tf.compat.v1.Variable(
            lambda: tf.zeros(self.shape, self.dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            name=f"{self.op.name}/deviation",
        )
        before = self.assign(self._own_part(self.read_value()) + deviation, read_value=False)
        own = self.read_value()
        total = self._aggregate(own)
        return before, [
            self.assign(total, read_value=False),
            deviation.assign(own - self._own_part(total), read_value=False),
        ]

    def _is_across_replicas(self) -> bool:
        is_across = self._is_in_strategy() and tf.distribute.in_cross_replica_context()
        return is_across and not self._distribute_strategy.extended.is_updating

    def _own_part(self, total: tf.Tensor) -> tf.Tensor:
        """A replica's part of an aggregate. Replica 0 takes all of an integer sum."""
        if self.aggregation.name != "SUM":
            return total
        if self.dtype.is_floating:
            return total / self.collectives.replicas
        return tf.where(tf.equal(self.collectives.replica_id, 0), total, tf.zeros_like(total))


def summing_initial_values(options: dict[str, Any], replicas: int) -> dict[str, Any]:
    """Each replica starts from the initial value, and a variable that is summed holds their sum."""
    kinds = [getattr(options.get(key), "name", None) for key in ("synchronization", "aggregation")]
    if kinds != ["ON_READ", "SUM"]:
        return options
    given, dtype = options["initial_value"], options.get("dtype")

    def total() -> tf.Tensor:
        return tf.convert_to_tensor(given() if callable(given) else given, dtype) * replicas

    return {**options, "initial_value": total}


def honour_aggregation(variable: tf.Variable, collectives: Collectives) -> None:
    """Changes the variable's class in place, since only TensorFlow's creators may construct it."""
    if variable.aggregation.name != "NONE" and type(variable) is tf_internals.ResourceVariable:
        is_on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
        variable.__class__ = SyncOnRead if is_on_read else SyncOnWrite
        variable.collectives = collectives
