"""Finds the latest usable checkpoint, whatever state its folder was left in."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from tpu_trainer.checkpoints import bundle, provenance, state_file
from tpu_trainer.checkpoints.lease import Lease, claims_on
from tpu_trainer.common import ownership, storage
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.common.log import logger, some_of

_MOST_NAMED = 3
# Where `model_to_estimator` keeps the step, in an object-based checkpoint.
_KERAS_GLOBAL_STEP = "estimator_global_step/.ATTRIBUTES/VARIABLE_VALUE"
_POLL_SECS = 1.0
_MOST_BUCKET_POLL_SECS = 10.0


class AllDamagedError(TrainerError):
    pass


def check_model_dir(model_dir: str) -> None:
    """Rejects glob characters: TensorFlow reads a checkpoint's path as a pattern."""
    if any(character in model_dir for character in "[*?\\" if character != os.sep):
        raise UsageError(
            f"model_dir may not contain [, *, ? or a backslash; received {model_dir!r}. "
            "TensorFlow cannot read checkpoints from such a path, so choose another."
        )
    if os.path.isfile(model_dir):
        raise UsageError(f"model_dir must be a folder; {model_dir!r} is a file. Choose another.")


def latest_checkpoint(model_dir: str) -> str | None:
    """The newest intact checkpoint. Newer, damaged ones are set aside if no trainer is running."""
    latest, damaged = survey(model_dir)
    if any(map(ownership.has_receipt, damaged)) and not claims_on(model_dir):
        # Reading must work in a folder that we may not write to.
        with contextlib.suppress(TrainerError, *storage.ERRORS), Lease(model_dir, "trainer"):
            return repair(model_dir)
    for path, damage in damaged.items():
        logger.warning("%s is damaged (%s). Using %s instead.", path, damage, latest)
    return latest


def survey(model_dir: str) -> tuple[str | None, dict[str, str]]:
    """The newest intact checkpoint, and what is wrong with each newer one."""
    damaged: dict[str, str] = {}
    for path in reversed(listed := provenance.candidates(model_dir)):
        damage = bundle.damage_of(path)
        if damage is None:
            return path, damaged
        damaged[path] = damage
    if provenance.candidates(model_dir) != listed:  # A trainer has moved on meanwhile.
        return survey(model_dir)
    # The state file may not list every checkpoint of the run.
    for path in reversed(provenance.checkpoints_of_run(model_dir) if damaged else []):
        if path not in damaged and bundle.damage_of(path) is None:
            return path, damaged
    if not all(map(bundle.is_being_saved, damaged)):
        path, damage = next(iter(damaged.items()))
        raise AllDamagedError(
            f"Every checkpoint in {model_dir} is damaged; the newest is {path} ({damage}). "
            "Restore one from a copy, or move them away to start again from step 0."
        )
    return None, {}


def repair(model_dir: str) -> str | None:
    """Sets damaged checkpoints aside, and corrects the state file. Needs the folder's lease."""
    latest, damaged = survey(model_dir)
    if not ownership.may_overwrite(state_file.path_of(model_dir), state_file.is_list):
        _set_list_aside(model_dir, has_run=latest is not None)
    if latest is None:
        if others := [*filter(bundle.is_visible, bundle.numbered_in(model_dir))]:
            logger.warning(
                "Starting from step 0. %s has %s, which this run did not write and no list names. "
                'To continue from one, write model_checkpoint_path: "NAME" in %s.',
                model_dir,
                some_of([*map(os.path.basename, reversed(others))], _MOST_NAMED),
                state_file.path_of(model_dir),
            )
        return None
    if damaged or not state_file.is_readable_by_tensorflow(model_dir, latest):
        if not damaged:
            logger.warning(
                "The list of checkpoints in %s was lost or wrong. Found %s.", model_dir, latest
            )
        if os.path.dirname(latest) == os.path.dirname(os.path.join(model_dir, "")):
            state_file.put_last(model_dir, latest, leaving_out=damaged)
    for path, damage in damaged.items():
        is_ours = ownership.has_receipt(path)
        moved = f", and is now in {_set_aside(path, model_dir)}" if is_ours else ""
        logger.warning("%s is damaged (%s)%s. Using %s instead.", path, damage, moved, latest)
    return latest


def global_step_of(checkpoint: str | None) -> int:
    if checkpoint is None:
        return 0
    with bundle.readable(checkpoint) as source:
        reader = tf.compat.v1.train.NewCheckpointReader(source)
        for key in ("global_step", _KERAS_GLOBAL_STEP):
            if reader.has_tensor(key):
                return int(reader.get_tensor(key))
    # A `tf.train.Checkpoint` keeps the step under whatever key the program chose.
    return bundle.step_in_name(checkpoint) or 0


def latest_global_step(checkpoint_dir: str) -> int:
    return global_step_of(latest_checkpoint(checkpoint_dir))


def wait_between_polls(folder: str, waited_secs: float, timeout_secs: float | None) -> None:
    """Sleeps between two polls for a checkpoint. A bucket bills each request, so it backs off."""
    secs = _POLL_SECS
    if storage.in_bucket(folder):
        secs = min(max(secs, waited_secs), _MOST_BUCKET_POLL_SECS)
    time.sleep(secs if timeout_secs is None else max(0, min(secs, timeout_secs - waited_secs)))


def checkpoints_iterator(
    checkpoint_dir: str | os.PathLike[str],
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Yields the newest intact checkpoint each time that there is a new one.

    Like `tf.train.checkpoints_iterator`, but damaged and half-written checkpoints are skipped. If
    several appear while the caller is busy, only the newest is yielded.

    Args:
        checkpoint_dir: The folder to watch, local or `gs://`. It need not exist yet.
        min_interval_secs: The least time between two checkpoints being yielded.
        timeout: Seconds to wait for a new checkpoint. None waits for ever.
        timeout_fn: Called after each timeout. Iteration ends if it returns True, and otherwise
            waits again. Without it, the first timeout ends the iteration.

    Yields:
        Checkpoint prefixes, such as `model_dir/model.ckpt-1000`.

    Example:
        for path in checkpoints_iterator(estimator.model_dir, timeout=600):
            print(estimator.evaluate(eval_input_fn, steps=100, checkpoint_path=path))
    """
    seen: set[str | None] = {None}
    waiting_since = time.monotonic()
    while True:
        latest = None
        with contextlib.suppress(AllDamagedError):  # A good one may yet come.
            latest, _ = survey(os.fspath(checkpoint_dir))
        now = time.monotonic()
        if latest is not None and latest not in seen:
            seen.add(latest)
            yield latest
            time.sleep(max(0, now + min_interval_secs - time.monotonic()))
            waiting_since = time.monotonic()
        elif timeout is None or now - waiting_since < timeout:
            wait_between_polls(os.fspath(checkpoint_dir), now - waiting_since, timeout)
        elif timeout_fn is None or timeout_fn():
            return
        else:
            waiting_since = now


def _set_aside(checkpoint: str, model_dir: str) -> str:
    folder = _place_in_damaged(model_dir, os.path.basename(checkpoint))
    storage.make_folder(folder)
    for path in reversed(bundle.parts_of(checkpoint)):
        storage.move(path, os.path.join(folder, os.path.basename(path)))
    ownership.forget(checkpoint)
    return folder


def _set_list_aside(model_dir: str, has_run: bool) -> None:
    """Backs up an unparseable state file. With no checkpoints beside it, it is the user's file."""
    path = state_file.path_of(model_dir)
    if not has_run or os.path.isdir(path):
        raise UsageError(
            f"{path} must be TensorFlow's list of checkpoints, which training rewrites; it is "
            "something else. Move it, or use another model_dir."
        )
    place = _place_in_damaged(model_dir, "checkpoint")
    storage.make_folder(os.path.dirname(place))
    storage.copy(path, place)
    logger.warning("%s cannot be read as a list of checkpoints. A copy is in %s.", path, place)


def _place_in_damaged(model_dir: str, name: str) -> str:
    folders = ownership.numbered(os.path.join(model_dir, "damaged"))
    folder = next(each for each in folders if not os.path.isfile(each))
    places = ownership.numbered(os.path.join(folder, name))
    return next(each for each in places if not storage.exists(each))
