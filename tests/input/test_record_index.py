"""The index spares a restart from reading the records, and never outlives what it describes."""

import io
import json
import os
import random
import tracemalloc
import zipfile

import numpy as np
import pytest

from support.images import write_records
from tpu_trainer import UsageError
from tpu_trainer.common import tf_internals
from tpu_trainer.input import tables
from tpu_trainer.input.examples import Source
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.record_index import RecordIndex
from tpu_trainer.input.sources import open_source
from tpu_trainer.input.splits import Splits


def write(path, labels, compression=""):
    """Images of one pixel, whose value is their label. Files of as many records are as long."""
    rows = [
        {"image": bytes([label] * 3), "label": label, "image_id": f"é\n{path.name}{n}".encode()}
        for n, label in enumerate(labels)
    ]
    write_records(path, rows, compression)


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "data" / "train-a.tfrecord", [0, 1, 2])
    write(tmp_path / "data" / "train-b.tfrecord", [2, 1], "GZIP")
    write(tmp_path / "data" / "train-c.tfrecord", [])
    write(tmp_path / "data" / "test.tfrecord", [1])
    return tmp_path / "data"


@pytest.fixture
def opened(monkeypatch):
    names, read_records = [], tf_internals.read_records

    def noting(path, compression):
        names.append(os.path.basename(path))
        return read_records(path, compression)

    monkeypatch.setattr(tf_internals, "read_records", noting)
    return names


def start(data, model_dir=None):
    index = RecordIndex(model_dir and str(model_dir))
    source = open_source(str(data), None, index)
    found = {s: [(e.name, e.label, e.id) for e in source.examples(s)] for s in source.splits}
    if model_dir:
        index.save(str(model_dir))
    return source.class_names, found


def test_a_restart_opens_no_file_and_writes_nothing(data, tmp_path, opened, logged, monkeypatch):
    first, saved = start(data, tmp_path), (tmp_path / "record_index.zip").stat()
    assert [label for _, label, _ in first[1]["train"]] == [0, 1, 2, 2, 1]
    opened.clear()
    assert start(data, tmp_path) == first
    monkeypatch.chdir(tmp_path)
    assert start("data", tmp_path)[1]["test"][0][0] == "data/test.tfrecord, record 0"
    assert (opened, logged) == ([], [])
    assert (tmp_path / "record_index.zip").stat().st_ino == saved.st_ino


def relabel_keeping_size_and_time(data):
    path = data / "train-a.tfrecord"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock ticks in steps.
        write(path, [3, 3, 0])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize(
    ("change", "read", "warning"),
    [
        (relabel_keeping_size_and_time, "a", "a.tfrecord differs"),
        (lambda data: write(data / "train-c.tfrecord", [4]), "c", "c.tfrecord differs"),
        (lambda data: write(data / "train-0.tfrecord", [5, 0]), "0", "0.tfrecord is new"),
        (lambda data: (data / "train-a.tfrecord").unlink(), "", "a.tfrecord has gone"),
        (lambda data: (data / "train-b.tfrecord").replace(data / "train-a.tfrecord"), "a", "gone"),
        (lambda data: os.utime(data / "train-a.tfrecord", (0, 0)), "a", None),
    ],
)
def test_only_what_has_changed_is_read_again(data, tmp_path, opened, logged, change, read, warning):
    start(data, tmp_path)
    change(data)
    expected = start(data)
    opened.clear()
    assert start(data, tmp_path) == expected
    assert set(opened) == {f"train-{each}.tfrecord" for each in read}
    opened.clear()
    assert start(data, tmp_path) == expected
    assert not opened
    assert [warning in each for each in logged] == [True] * bool(warning)


def test_a_file_that_is_cut_after_it_was_indexed_is_refused(data, tmp_path):
    start(data, tmp_path)
    os.truncate(data / "train-a.tfrecord", 100)
    with pytest.raises(UsageError, match=r"train-a\.tfrecord must be a whole TFRecord file"):
        start(data, tmp_path)


def test_a_broken_link_is_refused(data):
    (data / "train-d.tfrecord").symlink_to(data / "nothing")
    with pytest.raises(UsageError, match=r"train-d\.tfrecord has gone"):
        start(data)


def test_a_damaged_index_is_never_misread(data, tmp_path):
    expected, path = start(data, tmp_path), tmp_path / "record_index.zip"
    whole, rng = path.read_bytes(), random.Random(0)
    for _ in range(300):
        at = rng.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(rng.choice([whole[:at], flipped, flipped]))
        assert start(data, tmp_path) == expected


def test_an_index_of_a_later_version_is_not_read(data, tmp_path, opened):
    expected, path = start(data, tmp_path), tmp_path / "record_index.zip"
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        head = json.loads(old.read("files.json")) | {"format_version": 2}
        for name in old.namelist():
            new.writestr(name, json.dumps(head) if name == "files.json" else old.read(name))
    opened.clear()
    assert start(data, tmp_path) == expected
    assert "train-a.tfrecord" in opened


@pytest.mark.parametrize(
    "expressions",
    [
        (),
        ("train[:70%]",),
        (None, "train[-25%:]", "train[:9]"),
        ("validation[:5]+train[10:]+train[5:20]", "validation[5:]+train[:5]"),
        ("train[:80%]", "train[70%:]"),
    ],
)
def test_records_are_split_as_a_list_of_their_examples_would_be(tmp_path, opened, expressions):
    rng = np.random.default_rng(0)
    for name in ("train-a", "train-b", "train-c", *["validation"] * (len(expressions) == 2)):
        write(tmp_path / f"{name}.tfrecord", rng.integers(0, 3, 20).tolist())
    source = open_source(str(tmp_path), None)
    lists = {name: list(source.examples(name)).copy for name in source.splits}

    def outcome(splits):
        try:
            splits.check()
        except UsageError as error:
            return str(error)
        return [list(each) for each in (splits.training, splits.evaluation, splits.test)]

    splits = Splits(source, *expressions)
    assert outcome(splits) == outcome(Splits(Source("", "", "012", lists), *expressions))
    opened.clear()
    table = tables.load(splits.training, Framing(1))
    assert table.values[:, 0, 0, 0].tolist() == [each.label for each in splits.training]
    assert len(opened) == len(set(opened))  # In one pass, whatever their order.


def test_splitting_makes_no_object_for_each_record(tmp_path):
    for number in range(20):
        write(tmp_path / f"train{number}.tfrecord", [0, 1] * 500)
    start(tmp_path, tmp_path)
    index = RecordIndex(str(tmp_path))
    tracemalloc.start()
    try:
        splits = Splits(open_source(str(tmp_path), None, index))
        splits.check()
        blocks = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert (len(splits.training), len(splits.evaluation)) == (16_000, 4_000)
    assert blocks < 5_000
