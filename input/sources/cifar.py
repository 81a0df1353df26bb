"""The official CIFAR-10 and CIFAR-100 archives: Python or binary, packed or unpacked."""

import codecs
import functools
import gzip
import io
import os
import pickle
import re
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Example, Source, from_arrays
from tpu_trainer.input.sources import files

CLASS_COUNTS = {"cifar-10": 10, "cifar-100": 100}
CIFAR_10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip

_ARCHIVE = re.compile(
    r"(cifar-100?)-(python|binary|batches-py|batches-bin)(\.tar\.gz|\.tgz|\.tar)?"
)
_BATCHES = {
    "cifar-10": {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]},
    "cifar-100": {"train": ["train"], "test": ["test"]},
}
_IMAGE_BYTES = 3 * 32 * 32


def canonical_name(dataset: str | None) -> str | None:
    """Normalises a spelling to "cifar-10" or "cifar-100". Any other data set gives None."""
    match = re.fullmatch(r"cifar[-_]?(100?)", (dataset or "").lower())
    return match and f"cifar-{match[1]}"


def dataset_with(class_names: Sequence[str]) -> str | None:
    return "cifar-10" if tuple(class_names) == CIFAR_10_CLASSES else None


def check_class_count(dataset: str | None, source: Source) -> None:
    expected = CLASS_COUNTS.get(canonical_name(dataset) or "")
    if expected not in (None, len(source.class_names)):
        raise UsageError(
            f"--dataset={dataset} has {expected} classes; {source.location} has "
            f"{len(source.class_names)}. Leave --dataset out to use what is there."
        )


def recognize(place: str, dataset: str | None) -> Source | None:
    candidates = [place, *(os.path.join(place, name) for name in files.entries(place))]
    found = [
        (match[1], path)
        for path in candidates
        if (match := _ARCHIVE.fullmatch(files.base_name(path)))
        and (dataset is None or match[1] == canonical_name(dataset))
    ]
    if not found:
        return None
    name, path = min(found)  # CIFAR-10 before CIFAR-100, and a folder before its archive.
    members = _members(path)
    splits = {
        split: functools.partial(_examples, path, name, members, batches)
        for split, batches in _BATCHES[name].items()
    }
    return Source(name, path, _class_names(path, name, members), splits, is_shuffled=True)


def _members(path: str) -> dict[str, bytes]:
    """The contents of each file, by its name. Nothing is unpacked to disk."""
    if storage.is_folder(path):
        return {name: files.read(os.path.join(path, name)) for name in files.entries(path)}
    try:
        content = files.read(path)
        if content.startswith(b"\x1f\x8b"):  # tarfile would stop short of gzip's checksum.
            content = gzip.decompress(content)
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            return {
                os.path.basename(member.name): file.read()
                for member in archive
                if member.isfile() and (file := archive.extractfile(member))
            }
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise _damaged(path, str(error).splitlines()[0]) from None


def _class_names(path: str, dataset: str, members: Mapping[str, bytes]) -> list[str]:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if name in members:
            return members[name].decode("utf-8-sig", "replace").split()
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if name in members:
            return [_text(each) for each in _unpickle(path, members[name], key)[0]]
    return [str(label) for label in range(CLASS_COUNTS[dataset])]


def _examples(
    path: str, dataset: str, members: Mapping[str, bytes], batches: Sequence[str]
) -> list[Example]:
    is_100 = dataset == "cifar-100"
    examples = []
    for name in batches:
        if name in members:
            keys = "data", "fine_labels" if is_100 else "labels"
            rows, labels = map(np.asarray, _unpickle(path, members[name], *keys))
        elif name + ".bin" in members:
            header = 1 + is_100  # CIFAR-100 has its coarse label first.
            content = np.frombuffer(members[name + ".bin"], np.uint8)
            if len(content) % (header + _IMAGE_BYTES):
                raise _damaged(path, f"{name}.bin ends in the middle of an image")
            table = content.reshape(-1, header + _IMAGE_BYTES)
            rows, labels = table[:, header:], table[:, header - 1]
        else:
            raise _damaged(path, f"it has no {name}")
        if rows.shape != (len(labels), _IMAGE_BYTES):
            raise _damaged(path, f"{name} has {len(labels)} labels and data of shape {rows.shape}")
        images = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        examples += from_arrays(f"{path}, {name}", images, labels.tolist())
    return examples


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle can run any code. This one can make only arrays and plain data."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        is_numpy = module == "numpy" or module.startswith(("numpy.core.", "numpy._core."))
        if is_numpy and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(path: str, content: bytes, *keys: str) -> list[Any]:
    try:
        entries = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        by_name = {_text(key): value for key, value in entries.items()}
        return [by_name[key] for key in keys]
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _damaged(path, f"{type(error).__name__}: {error}") from None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _damaged(path: str, reason: str) -> UsageError:
    return UsageError(
        f"{path} must be a whole CIFAR archive, but is not ({reason}). Download it again."
    )
