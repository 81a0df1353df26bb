"""`tf.contrib.tpu.AsyncCheckpointSaverHook`."""

import tensorflow.compat.v1 as v1


class AsyncCheckpointSaverHook(v1.train.CheckpointSaverHook):
    """Reads the variables between steps, so that a checkpoint never mixes two of them."""
