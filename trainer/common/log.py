"""Our loggers, and how their lines reach a terminal."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

# A child of TensorFlow's, so that a program's `set_verbosity` governs our lines as well.
logger = logging.getLogger("tensorflow.tpu_trainer")
# For the line every so many steps, which a progress bar replaces.
step_logger = logger.getChild("steps")


def some_of(names: Sequence[object], most: int) -> str:
    """Such as "a, b and 7 more"."""
    shown, more = ", ".join(map(str, names[:most])), len(names) - most
    return f"{shown} and {more:,} more" if more > 0 else shown


@contextlib.contextmanager
def shown_plainly() -> Iterator[None]:
    """Prints our lines as a command does: with no prefix, and above its progress bar."""
    if any(isinstance(each, _AboveProgressBar) for each in logger.handlers):
        yield
        return
    handler, levels, propagates = _AboveProgressBar(), _levels(), logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    step_logger.setLevel(logging.WARNING)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates
        for each, level in levels.items():
            each.setLevel(level)


def print_lines_once() -> None:
    """TensorFlow's logger has a handler of its own, and also passes each line up to the root's.

    Those print twice once `absl.app.run` or `logging.basicConfig` has given the root a handler.
    """
    for handler in filter(_prints, logging.getLogger("tensorflow").handlers):
        handler.addFilter(_is_not_printed_by_the_root)


def _is_not_printed_by_the_root(record: logging.LogRecord) -> bool:
    return not logging.getLogger("tensorflow").propagate or not any(
        _prints(handler) and record.levelno >= handler.level for handler in logging.root.handlers
    )


def _prints(handler: logging.Handler) -> bool:
    inner = getattr(handler, "python_handler", handler)  # absl's wraps one.
    return getattr(inner, "stream", None) in (sys.stderr, sys.stdout)


def _levels() -> dict[logging.Logger, int]:
    return {each: each.level for each in (logger, step_logger)}


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)
