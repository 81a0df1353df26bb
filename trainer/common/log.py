"""Our loggers."""

import logging

# A child of TensorFlow's, so that a program's `set_verbosity` governs our lines as well.
logger = logging.getLogger("tensorflow.tpu_trainer")
# For the line every so many steps, which a progress bar replaces.
step_logger = logger.getChild("steps")
