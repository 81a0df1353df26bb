"""The loop that would run on a TPU passes TensorFlow's own TPU clustering passes."""

import tensorflow.compat.v1 as tf
from tensorflow import distribute

from support import toy
from support.imagined_tpu import CORES, ImaginedTpu, cluster_for_tpu
from tpu_trainer import devices
from tpu_trainer.common import tf_internals
from tpu_trainer.engine import Loop, Session, Step, Trace, Workspace


def clustered(net):
    trace = Trace(seed=1)
    with trace.building(), tf_internals.shard_count(CORES):
        counter = tf.train.create_global_step()
        iterator = tf.data.make_initializable_iterator(toy.forever({"batch_size": 16}))
        shares = [tf.split(tensor, CORES) for tensor in iterator.get_next()]
        inputs = [tf.placeholder(share[0].dtype, share[0].shape) for share in shares]
        spec = toy.classifier(net)(*inputs, "train", {})
        losses = tf.placeholder(tf.float32, [CORES])
        step = Step(
            counter,
            replica_ops=[spec.train_op],
            replica_inputs=list(zip(inputs, shares, strict=True)),
            host_inputs=[(losses, spec.loss[None])],
            reports=[tf.reduce_mean(losses)],
        )
        initializer = tf.global_variables_initializer()
    placement = devices.Placement(distribute.TPUStrategy(ImaginedTpu()))
    with Session(trace, Workspace(placement)) as session:
        session.run(initializer)
        return cluster_for_tpu(Loop(session, step).compile()[1])


def test_the_step_becomes_one_replicated_cluster_with_its_sums():
    module = clustered(lambda x, mode: toy.mlp(tf.nn.dropout(x, rate=0.5), mode))
    assert module.count("tf_device.cluster_func") == 1
    for op in ("tf_device.replicate", "tf.CrossReplicaSum", "tf.StatelessRandomUniformV2"):
        assert op in module
    assert "_XlaHostComputeMlir" not in module


def test_outside_compilation_stays_on_the_host():
    def net(x, mode):
        return toy.mlp(tf.tpu.outside_compilation(tf.tanh, x + 1) * 2, mode)

    assert "_XlaHostComputeMlir" in clustered(net)
