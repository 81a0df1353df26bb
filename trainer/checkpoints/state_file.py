"""The state file, named `checkpoint`, which lists a folder's checkpoints and names the latest."""

import os
from collections.abc import Collection, Sequence

from google.protobuf import text_format

from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import storage, tf_internals


def path_of(folder: str) -> str:
    return os.path.join(folder, "checkpoint")


def listed_here(folder: str) -> list[str]:
    """The listed checkpoints, as paths in `folder` even if it was moved. Some may be gone."""
    paths = [
        path if is_inside(path, folder) else os.path.join(folder, os.path.basename(path))
        for path in named_in_list(folder)
    ]
    return [*dict.fromkeys(reversed(paths))][::-1]


def write_list(folder: str, checkpoints: Sequence[str], comment: str | None = None) -> None:
    text = text_of(folder, checkpoints)
    storage.replace(path_of(folder), f"{text}# {comment}\n" if comment else text)


def text_of(folder: str, checkpoints: Sequence[str]) -> str:
    # Relative paths, so that the folder can be moved.
    names = [os.path.relpath(path, folder) for path in checkpoints]
    state = tf_internals.CheckpointState(
        model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
    )
    return str(text_format.MessageToString(state))


def put_last(folder: str, latest: str, leaving_out: Collection[str] = ()) -> None:
    """Lists `latest` as the newest. Unlisted checkpoints stay so: they may be kept on purpose."""
    others = [p for p in listed_here(folder) if p != latest and p not in leaving_out]
    write_list(folder, [*filter(bundle.is_visible, others), latest])


def is_readable_by_tensorflow(folder: str, latest: str) -> bool:
    """Whether `tf.train.latest_checkpoint`, which programs call, would find `latest`."""
    return named_in_list(folder)[-1:] == [latest]


def named_in_list(folder: str) -> list[str]:
    """The checkpoints exactly as the state file names them, with the latest last."""
    is_folder = os.path.isdir(path_of(folder))
    return [] if is_folder else parse(storage.read(path_of(folder)) or b"", folder)


def is_list(content: bytes) -> bool:
    """Whether `content` is a state file, or the blank that a crash can leave in place of one."""
    return bool(parse(content, "")) or not content.strip(b"\0 \r\n")


def parse(content: bytes, folder: str) -> list[str]:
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


def is_inside(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, "")) and ".." not in path[len(folder) :].split("/")
