"""`resume/`: the input position and RNG state that an interrupted `train` call needs to resume.

They are stored apart from the checkpoints, which stay exactly what TensorFlow 2.15 reads and
writes.
"""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tpu_trainer.checkpoints import bundle
from tpu_trainer.checkpoints.snapshot import write_tensors
from tpu_trainer.common import json_files, ownership, storage, tf_internals
from tpu_trainer.common.log import logger

FORMAT_VERSION = 1
_NOTES = "notes"


@dataclasses.dataclass(frozen=True)
class Position:
    """The state saved for one step."""

    notes: Mapping[str, Any]  # Anything that JSON can hold.
    tensors: Mapping[str, tf.Tensor]


def write(model_dir: str, step: int, position: Position | None) -> None:
    """Saves `position` for `step`. None deletes it, so that the next call restarts its input."""
    prefix = _prefix(model_dir, step)
    is_free = _delete(prefix) and not os.path.isfile(_folder(model_dir))
    if position is None:
        return
    if not is_free:
        logger.warning(
            "A restart from step %d will begin its input again: files that tpu-trainer did not "
            "write are in the way of %s. Move them.",
            *(step, prefix),
        )
        return
    notes = json.dumps({"format_version": FORMAT_VERSION, **position.notes})
    tensors = {_NOTES: notes, **position.tensors}
    write_tensors(prefix, list(tensors), [""] * len(tensors), list(tensors.values()))


def read(model_dir: str, step: int) -> Position | None:
    """The position saved for `step`, or None. An unreadable one logs a warning."""
    prefix = _prefix(model_dir, step)
    if not bundle.parts_of(prefix):
        return None
    with bundle.readable(prefix, keep=False) as source:
        problem = bundle.verify(source)
        if problem is None and not _is_position(source):
            return None
        tensors = _read_tensors(source) if problem is None else {}
    if problem is None:
        notes = json.loads(tensors.pop(_NOTES).numpy())
        if notes["format_version"] <= FORMAT_VERSION:
            return Position(notes, tensors)
        problem = "a later release wrote it"
    logger.warning(
        "The input starts again from its beginning: %s cannot be read (%s).", prefix, problem
    )
    return None


def steps_in(model_dir: str) -> set[int]:
    """The steps that have a saved position, judging by file names."""
    matches = (re.match(r"step-([0-9]+)\.(index|data)", name) for name in _names(model_dir))
    return {int(match[1]) for match in matches if match}


def has_any(model_dir: str) -> bool:
    return any(_is_position(_prefix(model_dir, step)) for step in steps_in(model_dir))


def prune(model_dir: str) -> None:
    """Deletes drafts, and positions whose checkpoint is gone. No save may be in progress."""
    folder, names = _folder(model_dir), _names(model_dir)
    if any(map(storage.is_draft, names)):
        ownership.delete_drafts(folder)
    steps, recorded = steps_in(model_dir), ownership.recorded_in(folder)
    for name in recorded - {f"step-{step}" for step in steps}:
        ownership.forget(os.path.join(folder, name))
    stale = steps - {*map(bundle.step_in_name, bundle.numbered_in(model_dir))}
    storage.for_each(_delete, [_prefix(model_dir, step) for step in stale])
    if names:
        ownership.delete_if_empty(folder)


def _delete(prefix: str) -> bool:
    """Returns whether the name is now free."""
    if bundle.delete(prefix):
        return True
    if not _is_position(prefix):  # An earlier release gave no receipts.
        return False
    bundle.adopt(prefix)
    return bundle.delete(prefix)


def _is_position(prefix: str) -> bool:
    with bundle.readable(prefix, keep=False) as source:
        try:
            notes = tf.compat.v1.train.NewCheckpointReader(source).get_tensor(_NOTES)
        except (tf.errors.OpError, ValueError, RuntimeError):
            return False
    return isinstance(notes, bytes) and json_files.is_ours(notes)


def _read_tensors(prefix: str) -> dict[str, tf.Tensor]:
    dtypes = tf.compat.v1.train.NewCheckpointReader(prefix).get_variable_to_dtype_map()
    with tf_internals.eager(), tf.device("CPU:0"):
        values = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=[*dtypes],
            shape_and_slices=[""] * len(dtypes),
            dtypes=[*dtypes.values()],
        )
    return dict(zip(dtypes, values, strict=True))


def _names(model_dir: str) -> list[str]:
    return storage.names_in(_folder(model_dir))


def _folder(model_dir: str) -> str:
    return os.path.join(model_dir, "resume")


def _prefix(model_dir: str, step: int) -> str:
    return os.path.join(_folder(model_dir), f"step-{step}")
