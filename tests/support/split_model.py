"""A network whose hidden layer is split over the replicas, in the manner of Mesh TensorFlow.

Checkpoints hold whole weights. Hooks cut them into slices, and join those again before a save.
"""

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops.control_flow_ops import XLAControlFlowContext
from tensorflow.python.tpu.ops import tpu_ops

from support import toy
from tpu_trainer import InputPipelineConfig, ModeKeys, TPUEstimatorSpec

SHAPES = {"hidden": (4, 8), "out": (8, 2)}
_SPLIT_AXES = {"hidden": 1, "out": 0}
_RATE, _MICROBATCHES = 0.3, 2


def by_the_context(slices):
    context = tf.get_default_graph()._get_control_flow_context()
    while context and not isinstance(context, XLAControlFlowContext):
        context = context.outer_context
    return context.get_replicated_var_handle("weight", slices) if context else slices[0].handle


def by_placement(slices):
    return slices[0].handle


def by_an_input(slices):
    return tpu_ops.tpu_replicated_input([each.handle for each in slices])


class _Copying(tf.train.SessionRunHook, tf.train.CheckpointSaverListener):
    def __init__(self, to_slices, to_masters):
        self._to_slices, self._to_masters = to_slices, to_masters

    def after_create_session(self, session, coord):
        session.run(self._to_slices)

    def before_save(self, session, step):
        session.run(self._to_masters)

    def end(self, *_):
        pass


def model(batch_ways, handle_of=by_the_context, seeded=True):
    """The replicas are a grid: the batch is split `batch_ways` ways, and the model the rest."""

    def model_fn(features, labels, mode, params, config):
        context = params["context"]
        grid = np.arange(context.num_replicas).reshape(batch_ways, -1)
        model_ways, handles, to_slices, to_masters = grid.shape[1], {}, [], []
        for name, shape in SHAPES.items():
            master = toy.weight(name, shape) if seeded else tf.get_variable(name, shape)
            parts, slices = tf.split(master, model_ways, _SPLIT_AXES[name]), []
            for replica in grid.flat:
                core = context.device_assignment.tpu_device(replica)
                with tf.device(core if handle_of is by_placement else None):
                    blank = tf.zeros(parts[0].shape)
                    slices.append(tf.Variable(blank, collections=["slices"], use_resource=True))
                to_slices.append(slices[-1].assign(parts[replica % model_ways]).op)
            # From the grid's last row, so that what is saved comes from the last worker too.
            to_masters.append(master.assign(tf.concat(slices[-model_ways:], _SPLIT_AXES[name])).op)
            handles[name] = handle_of(slices)
        weights = [
            tf.raw_ops.ReadVariableOp(resource=h, dtype=tf.float32) for h in handles.values()
        ]
        copying = _Copying(to_slices, to_masters)

        def logits_of(rows):
            own = tf.matmul(tf.tanh(tf.matmul(rows, weights[0])), weights[1])
            return tf.tpu.cross_replica_sum(own, grid.tolist())

        if mode == ModeKeys.PREDICT:  # Each round's input is the last one's output.

            def decode(count, rows):
                return count + 1, tf.reshape(tf.tile(logits_of(rows), [1, 2]), features.shape)

            _, decoded = tf.while_loop(lambda count, _: count < 3, decode, (0, features))
            return TPUEstimatorSpec(mode, decoded, prediction_hooks=[copying])

        def loss_of(rows, targets):
            return tf.losses.sparse_softmax_cross_entropy(
                targets, logits_of(rows), loss_collection=None
            )

        if mode == ModeKeys.EVAL:
            return TPUEstimatorSpec(
                mode, loss=loss_of(features, labels), evaluation_hooks=[copying]
            )

        def accumulate(count, totals):
            index = xla.replica_id() // model_ways * _MICROBATCHES + count
            rows, targets = (
                tf.gather(tf.stack(tf.split(each, batch_ways * _MICROBATCHES)), index)
                for each in (features, labels)
            )
            # Every replica of a row computes the loss, and the all-reduce's gradient adds them up.
            loss = loss_of(rows, targets) / (context.num_replicas * _MICROBATCHES)
            return count + 1, list(map(tf.add, totals, tf.gradients(loss, weights)))

        start = 0, list(map(tf.zeros_like, weights))
        _, gradients = tf.while_loop(lambda count, _: count < _MICROBATCHES, accumulate, start)
        updates = [
            tf.raw_ops.AssignSubVariableOp(
                resource=handle, value=_RATE * tf.tpu.cross_replica_sum(each, grid.T.tolist())
            )
            for handle, each in zip(handles.values(), gradients, strict=True)
        ]
        saving = tf.train.CheckpointSaverHook(config.model_dir, save_steps=4, listeners=[copying])
        return TPUEstimatorSpec(
            mode,
            loss=loss_of(features, labels),
            train_op=tf.group(updates, tf.train.get_global_step().assign_add(1)),
            training_hooks=[copying, saving],
        )

    return model_fn


def estimator(folder, replicas, batch_ways=1, cores=1, config=(), **options):
    tpu = {
        "per_host_input_for_training": InputPipelineConfig.BROADCAST,
        "num_cores_per_replica": cores,
    }
    model_fn = model(batch_ways, **options)
    return toy.estimator(folder, model_fn, shards=replicas, loop=3, tpu=tpu, config=config)


def whole_model(features, labels, mode, params):
    """The same network with nothing split, for a real `Session`."""
    hidden, out = (toy.weight(name, shape) for name, shape in SHAPES.items())
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.tanh(features @ hidden) @ out)
    train_op = tf.train.GradientDescentOptimizer(_RATE).minimize(loss, tf.train.get_global_step())
    return TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def check_results(trained, steps):
    """Its weights are a `Session`'s, and its loss and what it decodes are NumPy's."""
    weights = toy.train_in_a_session(whole_model, steps)
    toy.assert_same_weights(trained, weights)

    def logits_of(rows):
        return np.tanh(rows @ weights["hidden"]) @ weights["out"]

    logits, decoded = logits_of(toy.X), toy.X
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(toy.Y)), toy.Y]
    np.testing.assert_allclose(trained.evaluate(toy.once)["loss"], losses.mean(), 1e-5)
    for _ in range(3):
        decoded = np.tile(logits_of(decoded), [1, 2])
    np.testing.assert_allclose(list(trained.predict(toy.once)), decoded, atol=1e-5)


def contrastive(features, labels, mode, params):
    """As in SimCLR: each row is told from all those of the global batch."""
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        views = [toy.mlp(features * scale, mode) for scale in (1.0, 0.5)]
    rows, others, own = features.shape[0], views[1], 0
    if "context" in params:
        own, replicas = xla.replica_id(), params["context"].num_replicas
        spread = tf.scatter_nd([[own]], [views[1]], [replicas, rows, 2])
        others = tf.reshape(tf.tpu.cross_replica_sum(spread), [-1, 2])
    similarities = tf.matmul(views[0], others, transpose_b=True)
    loss = tf.losses.sparse_softmax_cross_entropy(tf.range(rows) + own * rows, similarities)
    return TPUEstimatorSpec(mode, loss=loss, train_op=toy.momentum(loss))


def check_contrastive(folder, replicas):
    trained = toy.estimator(folder, contrastive, shards=replicas).train(toy.forever, steps=10)
    toy.assert_same_weights(trained, toy.train_in_a_session(contrastive, steps=10))
