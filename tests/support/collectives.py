"""Random uses of the replica ops, and what NumPy says that they and their gradients give."""

import dataclasses
import random

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.tpu.ops import tpu_ops

from simulators import devices
from support import toy
from tpu_trainer import TPUEstimatorSpec

KINDS = ("sum", "all_reduce", "reduce_scatter", "all_to_all", "all_gather", "permute", "own")
PLACES = ("top", "cond", "case", "loop", "function", "loop in a cond")
_REDUCTIONS = {"Add": np.sum, "Mean": np.mean, "Mul": np.prod, "Min": np.min, "Max": np.max}
_STEP = 1e-6


@dataclasses.dataclass
class Case:
    """A function of a square matrix on each replica that keeps its shape, so that it can repeat."""

    kind: str
    place: str
    replicas: int
    groups: list
    pairs: list
    reduction: str
    axes: tuple
    uses_v2: bool

    @classmethod
    def draw(cls, seed, kind, replicas):
        rng = random.Random(f"{seed} {kind}")
        size = rng.choice([n for n in range(1, replicas + 1) if replicas % n == 0][1:] or [1])
        order = rng.sample(range(replicas), replicas)
        groups = [order[first : first + size] for first in range(0, replicas, size)]
        count = rng.randint(1, replicas)
        pairs = list(zip(order[:count], rng.sample(range(replicas), count), strict=True))
        place = PLACES[(seed + KINDS.index(kind)) % len(PLACES)]
        if devices.KIND == "TPU" and place == "loop in a cond":  # XLA has no gradient for that.
            place = "loop"
        reduction, axes = rng.choice(list(_REDUCTIONS)), (rng.randrange(2), rng.randrange(2))
        return cls(kind, place, replicas, groups, pairs, reduction, axes, rng.random() < 0.5)

    def in_tensorflow(self, x):
        was_v2 = tf.control_flow_v2_enabled()
        (tf.enable_control_flow_v2 if self.uses_v2 else tf.disable_control_flow_v2)()
        try:
            y = self._placed(x, tf.equal(tf.train.get_global_step(), 0))
            (gradient,) = tf.gradients(tf.reduce_sum(y * tf.stop_gradient(x)), x)
        finally:
            (tf.enable_control_flow_v2 if was_v2 else tf.disable_control_flow_v2)()
        return y, gradient

    def in_numpy(self, xs):
        """The gradient is that of the sum of all the replicas' losses, by central differences."""

        def whole(values):
            for _ in range(2 if "loop" in self.place else 1):
                values = np.sin(self._numpy_op(values))
            return values

        gradient = np.zeros_like(xs)
        for index in np.ndindex(xs.shape):
            nudge = np.zeros_like(xs)
            nudge[index] = _STEP
            gradient[index] = np.sum((whole(xs + nudge) - whole(xs - nudge)) * xs) / (2 * _STEP)
        return whole(xs), gradient

    def _placed(self, x, yes):
        def once(value):
            return tf.sin(tf.reshape(self._tensorflow_op(value), x.shape))

        def twice():
            body = lambda i, value: (i + 1, once(value))  # noqa: E731
            return tf.while_loop(lambda i, _: i < 2, body, (0, x), maximum_iterations=2)[1]

        return {
            "top": lambda: once(x),
            "cond": lambda: tf.cond(~yes, lambda: 2 * x, lambda: once(x)),
            "case": lambda: tf.switch_case(tf.cast(yes, tf.int32), [lambda: -x, lambda: once(x)]),
            "loop": twice,
            "function": lambda: tf.function(once, autograph=False)(x),
            "loop in a cond": lambda: tf.cond(yes, twice, lambda: x),
        }[self.place]()

    def _tensorflow_op(self, x):
        size, (axis, other) = len(self.groups[0]), self.axes
        if self.kind == "sum":
            return tf.tpu.cross_replica_sum(x, self.groups)
        if self.kind == "all_reduce":
            return gen_xla_ops.xla_all_reduce(x, self.groups, self.reduction, "CrossReplica")
        if self.kind == "reduce_scatter":
            part = gen_xla_ops.xla_reduce_scatter(x, self.groups, axis, self.reduction)
            return tf.concat([part] * size, axis)
        if self.kind == "all_to_all":
            return tpu_ops.all_to_all(x, other, axis, size, self.groups)
        if self.kind == "all_gather":
            gathered = tf.distribute.get_replica_context().all_gather(x, axis)
            return gathered[:: self.replicas] if axis == 0 else gathered[:, :: self.replicas]
        if self.kind == "permute":
            return tpu_ops.collective_permute(x, self.pairs)
        own = tpu_ops.tpu_replicated_input([float(n * n) for n in range(self.replicas)])
        return x * tf.cast(xla.replica_id() + 1, x.dtype) + own

    def _numpy_op(self, xs):
        size, (axis, other), results = len(self.groups[0]), self.axes, np.zeros_like(xs)
        if self.kind == "own":
            numbers = np.arange(self.replicas)[:, None, None]
            return xs * (numbers + 1) + numbers**2
        if self.kind == "permute":
            for source, target in self.pairs:
                results[target] = xs[source]
            return results
        if self.kind == "all_gather":
            gathered = np.concatenate(xs, axis)
            return results + gathered.take(range(0, gathered.shape[axis], self.replicas), axis)
        for group in self.groups:
            total = _REDUCTIONS["Add" if self.kind == "sum" else self.reduction](xs[group], 0)
            for rank, replica in enumerate(group):
                if self.kind == "all_to_all":
                    pieces = [np.split(xs[member], size, axis)[rank] for member in group]
                    results[replica] = np.concatenate(pieces, other).reshape(xs[0].shape)
                elif self.kind == "reduce_scatter":
                    part = np.split(total, size, axis)[rank]
                    results[replica] = np.concatenate([part] * size, axis)
                else:
                    results[replica] = total
        return results


def compare_with_numpy(folder, seed, replicas, **options):
    """Runs a case of every kind in one training step. A worker other than the chief checks none."""
    cases = [Case.draw(seed, kind, replicas) for kind in KINDS]
    xs = np.random.RandomState(seed).uniform(-1, 1, (replicas, 4, 4)).astype("float32")
    path = f"{folder}.results"

    def write(*tensors):  # A pod's hosts cannot call our Python.
        return tf.io.write_file(path, tf.io.serialize_tensor(tf.stack(tensors)))

    def model_fn(features, mode, params):
        own = tf.gather(xs, xla.replica_id()) + features
        own.set_shape(xs.shape[1:])
        sent = [each[None] for case in cases for each in case.in_tensorflow(own)]
        with tf.control_dependencies(sent):
            train_op = tf.train.get_global_step().assign_add(1)
        host_call = write, sent
        return TPUEstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op, host_call=host_call)

    def zeros(params):
        return tf.data.Dataset.from_tensors(tf.zeros([params["batch_size"]])).repeat()

    estimator = toy.estimator(folder, model_fn, shards=replicas, batch=replicas, **options)
    estimator.train(zeros, steps=1)
    if not estimator.config.is_chief:
        return
    values = tf.io.parse_tensor(tf.io.read_file(path), tf.float32).numpy()
    for case, *actual in zip(cases, values[::2], values[1::2], strict=True):
        np.testing.assert_allclose(
            actual, case.in_numpy(xs.astype(float)), 1e-3, 1e-4, err_msg=case
        )
