"""Our loggers, and a way to keep their lists short."""

import logging
from collections.abc import Sequence

# A child of TensorFlow's, so that a program's `set_verbosity` governs our lines as well.
logger = logging.getLogger("tensorflow.tpu_trainer")
# For the line every so many steps, which a progress bar replaces.
step_logger = logger.getChild("steps")


def some_of(names: Sequence[object], most: int) -> str:
    """Such as "a, b and 7 more"."""
    more = len(names) - most
    return ", ".join(map(str, names[:most])) + f" and {more:,} more" * (more > 0)
