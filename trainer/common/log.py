"""The one logger."""

import logging

# A child of TensorFlow's, so that a program's `set_verbosity` governs our lines as well.
logger = logging.getLogger("tensorflow.tpu_trainer")
