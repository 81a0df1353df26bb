"""The `checkpoint` file, which lists a folder's checkpoints and names the latest."""

import os
from collections.abc import Collection, Sequence

from google.protobuf import text_format

from tpu_trainer.checkpoints import files
from tpu_trainer.common import storage, tf_internals


def listed_checkpoints(folder: str) -> list[str]:
    """The run's checkpoints, the latest last. Some may be damaged, or gone.

    A list that was written for this folder is believed, since people edit it to go back to an
    earlier step. Without one, the folder's own files say what there is.
    """
    listed = named_in_list(folder)
    if (
        listed
        and all(_is_inside(path, folder) for path in listed)
        and any(map(files.is_visible, listed))
    ):
        return listed
    present = files.numbered_in(folder)
    moved = [os.path.join(folder, os.path.basename(path)) for path in listed]
    # Failing all else, a list may point at a checkpoint elsewhere on purpose.
    return present or [*filter(files.is_visible, moved)] or [*filter(files.is_visible, listed)]


def write_list(folder: str, checkpoints: Sequence[str]) -> None:
    # Relative paths, so that the folder can be moved.
    names = [os.path.relpath(path, folder) for path in checkpoints]
    state = tf_internals.CheckpointState(
        model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
    )
    storage.replace(os.path.join(folder, "checkpoint"), text_format.MessageToString(state))


def put_last(folder: str, latest: str, leaving_out: Collection[str] = ()) -> None:
    others = [p for p in listed_checkpoints(folder) if p != latest and p not in leaving_out]
    write_list(folder, [*filter(files.is_visible, others), latest])


def is_readable_by_tensorflow(folder: str, latest: str) -> bool:
    """Whether `tf.train.latest_checkpoint`, which programs call, would find `latest`."""
    return named_in_list(folder)[-1:] == [latest]


def named_in_list(folder: str) -> list[str]:
    content = storage.read(os.path.join(folder, "checkpoint")) or b""
    try:
        state = text_format.Merge(content.decode("utf-8-sig"), tf_internals.CheckpointState())
    except (text_format.ParseError, UnicodeDecodeError):
        return []
    latest = state.model_checkpoint_path
    if not latest:
        return []
    names = [*(name for name in state.all_model_checkpoint_paths if name != latest), latest]
    return [_resolve(name, folder) for name in dict.fromkeys(names)]


def _resolve(name: str, folder: str) -> str:
    if storage.is_local(name) and not os.path.isabs(name):
        return os.path.join(folder, name)
    is_here = os.path.realpath(os.path.dirname(name)) == os.path.realpath(folder)
    return os.path.join(folder, os.path.basename(name)) if is_here else name


def _is_inside(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, "")) and ".." not in path[len(folder) :].split("/")
