"""Every file is read, or counted and named."""

import random

import numpy as np
import pytest
from PIL import features

from support.images import encoded, noise, write_folders, write_records
from tpu_trainer import UsageError
from tpu_trainer.input import conversion, tables
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources import open_source, unlabelled
from tpu_trainer.input.sources.image_files import Rules

PNG = encoded(noise(0), "PNG")
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64)


def write(root, *paths, content=PNG):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    return root


def ids(examples):
    return [each.id for each in examples]


@pytest.fixture
def photos(tmp_path):
    root = write(tmp_path / "photos", "train/cat/a.png", "train/dog/b.png", "train/dog/IMG_1")
    write(root, "train/bird/2023/c.png", "train/bird/2024/may/d.jpg_large")
    write(root, "train/cat/e.HEIC", content=HEIC)
    return write(root, "train/cat/notes", "train/cat/Thumbs.db", content=b"BM, and no image")


def test_subfolders_and_files_with_no_suffix_are_read_and_the_rest_named(photos, logged):
    source = open_source(str(photos), None)
    table = tables.load(source.examples("train"), Framing(12))
    assert source.class_names == ["bird", "cat", "dog"]
    assert table.labels.tolist() == [0, 0, 1, 2, 2]
    assert (table.values == noise(0)).all()
    nested, others, undecodable = logged
    assert f"subfolders: {photos / 'train/bird'}." in nested
    assert others.startswith("Left out 1 as not images") and others.endswith("train/cat/notes")
    assert undecodable.startswith("Skipped 1 ") and "e.HEIC. Convert HEIC" in undecodable


def test_conversion_and_prediction_read_the_same_files(photos, tmp_path, logged):
    _, counts = conversion.convert(open_source(str(photos), None), str(tmp_path / "out"))
    assert counts == {"train": 5}
    assert len(unlabelled.examples_at([str(photos)])) == 6
    assert sum(line.endswith("train/cat/notes") for line in logged) == 2


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="needs Pillow 11.3")
def test_avif_is_read_with_or_without_its_suffix_and_never_crashes(tmp_path, logged):
    red = np.full((16, 16, 3), (200, 20, 20), "uint8")
    whole, rng = encoded(red, "AVIF"), random.Random(0)
    write(tmp_path, "good/a.avif", "good/b", content=whole)
    table = tables.load(unlabelled.examples_at([str(tmp_path / "good")]), Framing(16))
    np.testing.assert_allclose(table.values, [red, red], atol=4)
    for number in range(60):
        at = rng.randrange(len(whole))
        damaged = rng.choice([whole[:at], whole[:at] + rng.randbytes(4) + whole[at + 4 :]])
        write(tmp_path, f"bad/{number}.avif", content=damaged)
    read = len(tables.load(unlabelled.examples_at([str(tmp_path)]), Framing(16)).labels)
    assert logged[-1].startswith(f"Skipped {62 - read} images")


def test_whatever_the_layout_every_image_is_an_example_or_is_left_out_by_name(tmp_path):
    rng = random.Random(0)
    for trial in range(60):
        top = rng.choice([["train/", "train/", "val/", "extra/", ""], [""]])
        paths = {f"{top[0]}{name}/0.png" for name in "abc"} | {
            rng.choice(top)
            + rng.choice(["a/", "b/", "c/x/", "c/x.jpg/y/", ""])
            + f"{number}{rng.choice(['.png', '.JPG', '.avif', '.HEIC'])}"
            for number in range(1, 12)
        }
        root = write(tmp_path / str(trial), *paths)
        if trial % 3 == 0:
            listed = [f"{top[0]}a/0.png", *sorted(paths)[::2]]
            (root / "train.csv").write_text("path,label\n" + ",1\n".join([*listed, ""]))
        for rules in Rules:
            source = open_source(str(root), None, None, rules)
            read = {each.name for split in source.splits for each in source.examples(split)}
            assert read.isdisjoint(source.left_out)
            for path in (root / each for each in paths):
                assert {str(path), *map(str, path.parents)} & {*read, *source.left_out}, path


def test_a_folder_that_gives_no_class_is_named(tmp_path):
    root = write_folders(tmp_path, [("train", 1)])
    write(root, "train/raw/a.cr2", content=b"?")
    (root / "train/empty").mkdir()
    (root / "train/red/loop").symlink_to(root / "train/red")
    source = open_source(str(root), None)
    assert ids(source.examples("train")) == ["blue/0.png", "red/0.png"]
    assert list(source.left_out) == [str(root / "train/empty"), str(root / "train/raw")]


@pytest.mark.parametrize("layout", ["seg_{split}/{name}/0.png", "{name}/{split}/0.png"])
def test_splits_are_not_taken_for_classes_or_mixed_into_them(tmp_path, layout):
    write(tmp_path, *(layout.format(split=s, name=n) for s in ("train", "test") for n in "ab"))
    with pytest.raises(UsageError, match="laid out as train/<class>/"):
        open_source(str(tmp_path), None)


def test_unlabelled_test_images_are_not_left_out(tmp_path):
    source = open_source(str(write(tmp_path, "train/a/0.png", "train/b/0.png", "test/0")), None)
    assert (ids(source.unlabelled()), source.left_out) == (["0"], {})


def test_csv_files_that_are_not_read_and_rows_that_a_quote_swallows_are_named(tmp_path):
    write(tmp_path, "a.png", "b", "c.png")
    write(tmp_path, "b.HEIC", content=HEIC)
    (tmp_path / "train.csv").write_text('id,label,note\na,0,\nb,1,"tall\nc,1,\n')
    (tmp_path / "train_part2.csv").write_text("id,label\nc,1\n")
    (tmp_path / "val.csv").write_text("c,1\n")
    source = open_source(str(tmp_path), None)
    assert [each.name for each in source.examples("train")] == [
        f"{tmp_path}/a.png",
        f"{tmp_path}/b",
    ]
    names = {path.rpartition("/")[2] for path in source.left_out}
    assert names == {"train_part2.csv", "val.csv", "b.HEIC", "c.png"}


def test_records_that_are_not_read_are_named(tmp_path, logged):
    for name in ("train.tfrecord", "more.record", "val/old/0.tfrecord"):
        write_records(tmp_path / name, [{"image": PNG, "label": 1}])
    left_out = open_source(str(tmp_path), None).left_out
    assert list(left_out) == [f"{tmp_path}/more.record", f"{tmp_path}/val/old/0.tfrecord"]
    write(tmp_path, "photo.png")
    assert len(unlabelled.examples_at([str(tmp_path)])) == 1
    assert logged[-1].startswith("Left out 3 ") and "photo.png" in logged[-1]


def test_the_first_rules_read_what_they_always_did_and_name_the_rest(photos, logged):
    source = open_source(str(photos), None, None, Rules.BY_SUFFIX)
    assert source.class_names == ["cat", "dog"]
    assert ids(source.examples("train")) == ["cat/a.png", "dog/b.png"]
    assert logged[0].startswith("Left out 4 as not read when this run began")
