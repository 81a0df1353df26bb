"""A folder of checkpoints, and the `checkpoint` file that lists them."""

import os
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from tpu_trainer.checkpoints.snapshot import Snapshot
from tpu_trainer.common.errors import UsageError


def check_model_dir(model_dir: str) -> None:
    """TensorFlow reads a checkpoint's path as a pattern, and would never find these again."""
    if any(character in model_dir for character in "[*?\\" if character != os.sep):
        raise UsageError(
            f"model_dir may not contain [, *, ? or a backslash; received {model_dir!r}. "
            "TensorFlow cannot read checkpoints from such a path, so choose another."
        )
    if os.path.isfile(model_dir):
        raise UsageError(f"model_dir must be a folder; {model_dir!r} is a file. Choose another.")


def latest_checkpoint(model_dir: str) -> str | None:
    path: str | None = tf.train.latest_checkpoint(model_dir)
    return path


def global_step_of(checkpoint: str | None) -> int:
    if checkpoint is None:
        return 0
    return int(tf.train.load_variable(checkpoint, tf.compat.v1.GraphKeys.GLOBAL_STEP))


def latest_global_step(checkpoint_dir: str) -> int:
    return global_step_of(latest_checkpoint(checkpoint_dir))


def checkpoints_iterator(
    checkpoint_dir: str | os.PathLike[str],
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Yields the newest checkpoint each time that there is a new one.

    Ends after `timeout` seconds without one, unless `timeout_fn` is given and returns False.
    """
    yield from tf.train.checkpoints_iterator(
        os.fspath(checkpoint_dir), min_interval_secs, timeout, timeout_fn
    )


class CheckpointDirectory:
    """Adds checkpoints to a folder, and deletes those that are no longer wanted."""

    def __init__(
        self, model_dir: str, keep_max: int | None, keep_every_hours: float | None
    ) -> None:
        self._model_dir = model_dir
        self._keep_max = keep_max
        self._keep_every_secs = keep_every_hours * 3600 if keep_every_hours else float("inf")
        self._last_kept_for_good = time.time()
        state = tf.train.get_checkpoint_state(model_dir)
        listed = state.all_model_checkpoint_paths if state else ()
        # A copied folder's list may still point into the original, which is not ours to prune.
        paths = [os.path.join(model_dir, os.path.basename(path)) for path in listed]
        self._written_at = {
            path: tf.io.gfile.stat(path + ".index").mtime_nsec / 1e9
            for path in paths
            if tf.io.gfile.exists(path + ".index")
        }

    def save(self, snapshot: Snapshot, step: int) -> str:
        prefix = os.path.join(self._model_dir, f"model.ckpt-{step}")
        snapshot.write(prefix)
        self._written_at.pop(prefix, None)
        self._written_at[prefix] = time.time()
        surplus = list(self._written_at)[: -self._keep_max] if self._keep_max else []
        expired = [path for path in surplus if not self._keep_for_good(self._written_at.pop(path))]
        # The list changes first, so that it never names a checkpoint that is gone.
        self._write_list()
        for path in expired:
            self._delete(path)
        return prefix

    def _write_list(self) -> None:
        # Bare names, so that the folder can be moved.
        names = [os.path.basename(path) for path in self._written_at]
        state = tf.compat.v1.train.generate_checkpoint_state_proto(os.sep, names[-1], names)
        path = os.path.join(self._model_dir, "checkpoint")
        with tf.io.gfile.GFile(path + ".tmp", "w") as file:
            file.write(str(state))
        tf.io.gfile.rename(path + ".tmp", path, overwrite=True)

    def _keep_for_good(self, written_at: float) -> bool:
        if written_at - self._last_kept_for_good < self._keep_every_secs:
            return False
        self._last_kept_for_good = written_at
        return True

    def _delete(self, prefix: str) -> None:
        start = os.path.basename(prefix) + "."
        names = [name for name in tf.io.gfile.listdir(self._model_dir) if name.startswith(start)]
        for name in sorted(names, key=lambda name: not name.endswith(".index")):
            if name.removeprefix(start).startswith(("index", "meta", "data-")):
                tf.io.gfile.remove(os.path.join(self._model_dir, name))
