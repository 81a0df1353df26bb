"""Stands in for a TPU's resolver, so that the real `TPUStrategy` can build its graph."""

import tensorflow as tf
from tensorflow.python.client import session

CORES = 2
DEVICES = [
    session._DeviceAttributes(f"/job:localhost/replica:0/task:0/device:{name}", name[:-2], 0, 0)
    for name in ["CPU:0", "TPU_SYSTEM:0", *(f"TPU:{core}" for core in range(CORES))]
]


class ImaginedTpu(tf.distribute.cluster_resolver.TPUClusterResolver):
    tpu_hardware_feature = None

    def __init__(self):  # The parent's constructor may call Google Cloud.
        tf.config.set_soft_device_placement(True)  # It is off if a Session ran first.
        self.task_type, self.task_id, self._tpu, self._coordinator_name = "worker", 0, "local", None

    def master(self, *args, **kwargs):
        return ""

    def cluster_spec(self):
        return tf.train.ClusterSpec({})

    def get_tpu_system_metadata(self):
        return tf.tpu.experimental.TPUSystemMetadata(CORES, 1, CORES, None, DEVICES)


def cluster_for_tpu(function):
    """Runs TensorFlow's TPU clustering passes on a concrete function, and returns the MLIR."""
    devices = ", ".join(f'"{device.name}"' for device in DEVICES)
    module = tf.mlir.experimental.convert_function(function, pass_pipeline="")
    module = module.replace("attributes {", f"attributes {{tf.devices = {{{devices}}}, ", 1)
    return tf.mlir.experimental.run_pass_pipeline(module, "tf-replicated-clustering-bridge-v2")
