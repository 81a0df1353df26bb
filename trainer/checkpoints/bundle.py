"""The files of one checkpoint (a tensor bundle): listing, verifying, copying and publishing.

A checkpoint in a bucket is read from a local copy, because TensorFlow's reader seeks within the
data and downloads a block of 64 MiB or more at every seek.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tpu_trainer.checkpoints.scratch import Scratch
from tpu_trainer.common import ownership, storage, tf_internals
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.common.log import logger

_PART = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})")
_USUAL_NAME = re.compile(r"model\.ckpt(_[0-9]+)?-[0-9]+")
_MARKER = re.compile(r"\.(saving|deleting)-(.+)")
_MOST_NUMBERS_AT_ONCE = 2**20
# The errors that mean corruption. Any other, such as a lost connection, says nothing about the
# files.
_DAMAGE = (
    tf.errors.DataLossError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
    tf.errors.InvalidArgumentError,
)

# Each part's path, size and times.
Version = tuple[tuple[str, int, int, int], ...]


@dataclasses.dataclass(frozen=True)
class _LocalCopy:
    versions: list[Version]  # One for each bucket path that holds this checkpoint.
    scratch: Scratch


# The checkpoint last uploaded or downloaded, which is the one most likely to be read next.
_last_copy: _LocalCopy | None = None


def step_in_name(prefix: str) -> int | None:
    match = re.search(r"-([0-9]+)\Z", prefix)
    return int(match[1]) if match else None


def has_usual_name(prefix: str) -> bool:
    """Whether it is named like `model.ckpt-100`. That does not prove that we wrote it."""
    return bool(_USUAL_NAME.fullmatch(os.path.basename(prefix)))


def prefix_of(path: str) -> str | None:
    """The prefix of the checkpoint that a file is a part of, if it is named like one."""
    match = _PART.fullmatch(path)
    return match[1] if match else None


def numbered_in(folder: str) -> list[str]:
    """The prefix of every numbered checkpoint in `folder`, complete or not, in order of step."""
    names = {match[1] for match in map(_PART.fullmatch, storage.names_in(folder)) if match}
    steps = {
        name: step for name in names if (step := step_in_name(name)) is not None and name[0] != "."
    }
    return [
        os.path.join(folder, name) for name in sorted(steps, key=lambda name: (steps[name], name))
    ]


def parts_of(prefix: str) -> list[str]:
    """A checkpoint's files. The index is last: it is written last, and deleted first."""
    folder, name = os.path.split(prefix)
    matches = map(_PART.fullmatch, storage.names_in(folder or "."))
    found = [os.path.join(folder, match[0]) for match in matches if match and match[1] == name]
    return sorted(found, key=lambda path: path.endswith(".index"))


def is_visible(prefix: str) -> bool:
    """Whether its index exists, which is what makes TensorFlow see a checkpoint."""
    return storage.exists(prefix + ".index")


def marker(doing: str, prefix: str) -> str:
    """The path of the file that exists while `prefix` is being saved or deleted."""
    folder, name = os.path.split(prefix)
    return os.path.join(folder, f".{doing}-{name}")


def marked_in(folder: str) -> list[tuple[str, str]]:
    """The (`doing`, `prefix`) of each marker in `folder`."""
    matches = filter(None, map(_MARKER.fullmatch, storage.names_in(folder)))
    return [
        (match[1], os.path.join(folder, match[2]))
        for match in matches
        if has_usual_name(match[2])
        and ownership.may_overwrite(os.path.join(folder, match[0]), ownership.is_empty)
    ]


def is_being_saved(prefix: str) -> bool:
    """Whether a save of it is in progress, was interrupted, or has only just completed."""
    return storage.exists(marker("saving", prefix)) or damage_of(prefix) is None


def delete(prefix: str) -> bool:
    """Deletes a checkpoint if we wrote it and it is unchanged. Returns whether the name is free."""
    return not parts_of(prefix) or (ownership.delete(prefix) and not parts_of(prefix))


def make_way(prefix: str, sparing: str | None = None) -> str:
    """Returns a free name for a checkpoint: `prefix`, unless someone else's files have it.

    A checkpoint of ours with that name, left by a run that was since rolled back, is deleted,
    unless it is `sparing`.
    """
    stem = re.sub(r"(_[0-9]+)?-[0-9]+\Z", "", prefix)
    ending = "" if stem == prefix else f"-{step_in_name(prefix)}"
    names = itertools.chain([prefix], ownership.numbered(stem, ending))
    free = next(name for name in names if name != sparing and delete(name))
    if prefix not in (free, sparing):
        logger.warning("%s is not as tpu-trainer wrote it, so it stays. Writing %s.", prefix, free)
    return free


def adopt(prefix: str) -> None:
    """Writes a receipt for a checkpoint known to be ours, and for its temporary files."""
    folder, name = os.path.split(prefix)
    draft = re.compile(re.escape(name) + r"\.(index|data-\d{5}-of-\d{5})\.tempstate\d+")
    names = [*filter(draft.fullmatch, storage.names_in(folder))]
    names += map(os.path.basename, parts_of(prefix))
    ownership.record(prefix, {each: os.path.join(folder, each) for each in names})


def copy(prefix: str, folder: str, sparing: str | None = None) -> str:
    """Copies a checkpoint into `folder`, renamed if its name is taken or is `sparing`."""
    target = os.path.join(folder, os.path.basename(prefix))
    with readable(prefix) as source:
        # The index has every tensor's checksum.
        is_there = is_visible(target) and _index_of(target) == _index_of(source)
        if is_there and damage_of(target) is None:
            return target
        target = make_way(target, sparing)
        if storage.is_local(folder):
            with drafting(target) as draft:
                link(source, draft)
        else:
            publish(source, target, storage.copy)
            if (local := _last_copy) and source == local.scratch.path_for(target):
                local.versions.append(version_of(target))
    return target


def link(prefix: str, target: str) -> None:
    """Hard-links the files, or copies if that fails. Checkpoints are never modified in place."""
    for destination, path in _parts_as(prefix, target).items():
        try:
            os.link(path, destination)
        except OSError:
            storage.copy(path, destination)


@contextlib.contextmanager
def drafting(prefix: str) -> Iterator[str]:
    """Yields a temporary prefix on the same disk, and then moves what was written to `prefix`."""
    folder = storage.draft_in(os.path.dirname(prefix))
    storage.make_folder(folder)
    try:
        yield (draft := os.path.join(folder, os.path.basename(prefix)))
        publish(draft, prefix, storage.move)
    finally:
        ownership.delete(folder)


def publish(source: str, prefix: str, transfer: Callable[[str, str], None]) -> None:
    """Copies or moves a checkpoint to a free name. The receipt goes first, and the index last."""
    sources = _parts_as(source, prefix)
    if prefix + ".index" not in sources:
        raise tf.errors.NotFoundError(None, None, f"{source}.index is not there.")
    ownership.record(prefix, {os.path.basename(path): each for path, each in sources.items()})
    *rest, index = sources
    storage.for_each(lambda path: transfer(sources[path], path), rest)
    transfer(sources[index], index)


def _parts_as(source: str, prefix: str) -> dict[str, str]:
    """Maps the path that each file would have under `prefix` to its path under `source`."""
    name = os.path.basename(source)
    return {prefix + os.path.basename(path).removeprefix(name): path for path in parts_of(source)}


def _index_of(prefix: str) -> bytes | None:
    return storage.read(prefix + ".index")


def keep_local_copy(prefix: str, scratch: Scratch) -> None:
    """Remembers that `prefix` was just uploaded from `scratch`, to avoid downloading it again."""
    global _last_copy
    with contextlib.suppress(*storage.ERRORS):
        _last_copy = _LocalCopy([version_of(prefix)], scratch)


def drop_local_copy() -> None:
    """Forgets the local copy, which is deleted as soon as nothing is reading it."""
    global _last_copy
    _last_copy = None


@contextlib.contextmanager
def readable(prefix: str, *, keep: bool = True) -> Iterator[str]:
    """Yields a prefix that is fast to read. With `keep`, a download is cached for the next read."""
    version = version_of(prefix) if storage.in_bucket(prefix) else ()
    with _readable(prefix, version, keep) as source:
        yield source


@contextlib.contextmanager
def _readable(prefix: str, version: Version, keep: bool = True) -> Iterator[str]:
    global _last_copy
    if not (storage.in_bucket(prefix) and version):
        yield prefix
        return
    local = _last_copy
    if local is None or version not in local.versions:
        if keep:
            local = _last_copy = None  # Frees its disk space first.
        local = _LocalCopy([version], _download(prefix, [path for path, *_ in version]))
        if keep:
            _last_copy = local
    yield local.scratch.path_for(prefix)


def _download(prefix: str, parts: Sequence[str]) -> Scratch:
    logger.info("Downloading %s", prefix)
    try:
        scratch = Scratch()
        storage.for_each(lambda path: storage.copy(path, scratch.path_for(path)), parts)
    except OSError as error:
        raise TrainerError(
            f"Reading {prefix} takes room for a copy in the temporary folder ({error}). "
            "Make room, or set TMPDIR."
        ) from None
    return scratch


def damage_of(prefix: str) -> str | None:
    """Reads every tensor against its checksum. Returns what is wrong, if anything is."""
    try:
        version = version_of(prefix)
        if not any(path.endswith(".index") for path, *_ in version):
            return "its .index file is missing"
        return _damage_of(prefix, version)
    except tf.errors.NotFoundError:
        return "it is being deleted"


def version_of(prefix: str) -> Version:
    """A value that changes whenever any of the checkpoint's files does."""
    return tuple(
        storage.for_each(
            lambda path: (path, *storage.stat(path), _change_time(path)), parts_of(prefix)
        )
    )


def _change_time(path: str) -> int:
    # gfile gives whole seconds for a local file.
    return os.stat(path).st_ctime_ns if os.path.exists(path) else 0


@functools.lru_cache(maxsize=64)
def _damage_of(prefix: str, version: Version) -> str | None:
    with _readable(prefix, version) as source:
        damage = verify(source)
    return damage and damage.replace(source, prefix)


def verify(prefix: str) -> str | None:
    """Like `damage_of`, but uncached, and for a prefix that `readable` gave."""
    # The reader's errors all look alike, so first see that the index can be reached at all.
    storage.read(prefix + ".index")
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
    except (tf.errors.OpError, ValueError):
        return "its .index file is corrupt or cut short"
    if not dtypes:
        return "it lists no variables"
    # Executing an op would leave this process unable to fork a trainer.
    if not tf_internals.has_started_its_threads():
        with contextlib.suppress(Exception):  # The op below says what is wrong.
            for name in dtypes:
                reader.get_tensor(name)
            return None
    try:
        with tf_internals.eager(), tf.device("CPU:0"):
            for names in _in_handfuls(shapes):
                _read(prefix, {name: dtypes[name] for name in names})
    except _DAMAGE as error:
        return re.sub(r"\{\{.*?\}\} | \[Op:.*", "", storage.reason(error))
    return None


def _read(prefix: str, dtypes: Mapping[str, tf.DType]) -> None:
    try:
        tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=list(dtypes),
            shape_and_slices=[""] * len(dtypes),
            dtypes=list(dtypes.values()),
        )
    except tf.errors.InvalidArgumentError as error:
        # TF1's canned estimators save each slice of a slot under a name of its own. Such a tensor
        # can be read only by the slice, so it is checked when it is restored.
        if "sufficient slices" not in error.message:
            raise
        for name in dtypes if len(dtypes) > 1 else ():
            _read(prefix, {name: dtypes[name]})


def _in_handfuls(shapes: Mapping[str, Sequence[int]]) -> Iterator[list[str]]:
    """Groups the names: each read reopens the index, but one read of all would double memory."""
    names, numbers = [], 0
    for name, shape in sorted(shapes.items()):  # The order in which they were saved.
        names.append(name)
        numbers += math.prod(shape)
        if numbers >= _MOST_NUMBERS_AT_ONCE:
            yield names
            names, numbers = [], 0
    if names:
        yield names
