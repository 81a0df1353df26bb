import io
import os
import pickle
import random
import tarfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from support.images import write_folders
from tpu_trainer import UsageError
from tpu_trainer.common import storage
from tpu_trainer.input import conversion, tables
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources import open_source, records
from tpu_trainer.input.splits import Splits

_random = np.random.default_rng(0)
PLANES = _random.integers(0, 256, (12, 3, 32, 32), "uint8")  # Channels first, as CIFAR has them.
PIXELS = PLANES.transpose(0, 2, 3, 1)
LABELS = _random.integers(0, 10, 12).tolist()


def loaded(source, size=32):
    splits = Splits(source)
    return [tables.load(each, Framing(size)) for each in (splits.training, splits.evaluation)]


def assert_holds_the_pixels(source, train=10):
    training, test = loaded(source)
    np.testing.assert_array_equal(training.values, PIXELS[:train])
    np.testing.assert_array_equal(test.values, PIXELS[train:])
    assert [*training.labels, *test.labels] == LABELS


def cifar_members(classes, binary):
    spans = {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)}
    spans = (
        {**spans, "test_batch": slice(10, 12)}
        if classes == 10
        else {"train": slice(10), "test": slice(10, 12)}
    )
    members = {}
    for name, span in spans.items():
        rows, labels = PLANES[span].reshape(-1, 3072), LABELS[span]
        if binary:
            coarse = [19] * (classes == 100)
            members[name + ".bin"] = b"".join(
                bytes([*coarse, label]) + row.tobytes()
                for row, label in zip(rows, labels, strict=True)
            )
        else:
            key = b"labels" if classes == 10 else b"fine_labels"
            members[name] = pickle.dumps({b"data": rows, key: labels}, protocol=2)
    return members


def write_archive(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"inside/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("kind", ["python", "binary"])
def test_official_archives_packed_and_unpacked(tmp_path, classes, kind):
    members = cifar_members(classes, kind == "binary")
    archive = tmp_path / f"cifar-{classes}-{kind}.tar.gz"
    write_archive(archive, members)
    folder = (
        tmp_path / "unpacked" / (f"cifar-100-{kind}" if classes == 100 else "cifar-10-batches-py")
    )
    folder.mkdir(parents=True)
    for name, content in members.items():
        (folder / name).write_bytes(content)
    for place, dataset in [(tmp_path, f"cifar-{classes}"), (archive, None), (folder.parent, None)]:
        source = open_source(str(place), dataset)
        assert len(source.class_names) == classes
        assert_holds_the_pixels(source)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = cifar_members(10, binary=False) | {"data_batch_1": pickle.dumps(Payload())}
    write_archive(tmp_path / "cifar-10-python.tar.gz", members)
    with pytest.raises(UsageError, match=r"asks to run posix.mkdir"):
        loaded(open_source(str(tmp_path), None))
    assert not (tmp_path / "ran").exists()


def write_legacy_records(folder):
    folder.mkdir()
    for split, span in (("train_all", range(10)), ("test", range(10, 12))):
        with tf.io.TFRecordWriter(str(folder / f"{split}.tfrecords")) as writer:
            for index in span:
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(PLANES[index].tobytes())
                example.features.feature["label"].int64_list.value.append(LABELS[index])
                writer.write(example.SerializeToString())
    return folder / "train_all.tfrecords"


@pytest.mark.parametrize("dataset", [None, "cifar-10"])
def test_the_2018_record_layout(tmp_path, dataset):
    write_legacy_records(tmp_path / "cifar-10")
    assert_holds_the_pixels(open_source(str(tmp_path), dataset))


@pytest.mark.parametrize("kind", ["records", "archive"])
def test_a_damaged_file_is_named_and_never_misread(tmp_path, kind):
    if kind == "records":
        path = write_legacy_records(tmp_path / "cifar-10")
    else:
        path = tmp_path / "cifar-10-binary.tar.gz"
        write_archive(path, cifar_members(10, binary=True))
    whole, rng = path.read_bytes(), random.Random(0)
    for _ in range(40):
        at = rng.randrange(40, len(whole) - 20)  # Past the gzip header, which holds no data.
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(rng.choice([whole[:at], flipped]))
        with pytest.raises(UsageError, match=path.name):
            loaded(open_source(str(tmp_path), None))


def test_a_file_cut_within_a_records_header_is_noticed(tmp_path):
    path = write_legacy_records(tmp_path / "cifar-10")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 10 + 4])
    with pytest.raises(UsageError, match=f"damaged at offset {len(whole) // 10}"):
        loaded(open_source(str(tmp_path), None))


def prepare_with_tfds(folder, name, spans):
    import tensorflow_datasets as tfds

    assert tfds.core.utils.gcs_utils._is_gcs_disabled  # Or it would call Cloud Storage.
    tfds.core.add_data_dir(folder)
    examples = tf.data.Dataset.from_tensor_slices({"image": PIXELS, "label": np.int64(LABELS)})
    tfds.dataset_builders.store_as_tfds_dataset(
        name,
        "1.0.0",
        tfds.features.FeaturesDict(
            {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=10)}
        ),
        {split: examples.skip(start).take(count) for split, (start, count) in spans.items()},
        data_dir=folder,
        disable_shuffling=True,
    )


def test_tensorflow_datasets_by_name_or_folder_with_its_split_expressions(tmp_path):
    import tensorflow_datasets as tfds

    prepare_with_tfds(tmp_path, "squares", {"train": (0, 10), "test": (10, 2)})
    assert_holds_the_pixels(open_source(None, "squares"))
    for place in (tmp_path, tmp_path / "squares", tmp_path / "squares" / "1.0.0"):
        assert_holds_the_pixels(open_source(str(place), None))
    builder = tfds.builder_from_directory(tmp_path / "squares" / "1.0.0")
    for expression in ("train[:80%]", "train[25%:75%]", "train[-3:]+test[:1]"):
        ours = tables.load(Splits(open_source(None, "squares"), expression).training, Framing(32))
        theirs = builder.as_dataset(split=expression).as_numpy_iterator()
        assert sorted(map(bytes, ours.values)) == sorted(bytes(each["image"]) for each in theirs)
    with pytest.raises(UsageError, match="one of train, test"):
        Splits(open_source(None, "squares"), "trian[:5]").check()
    with pytest.raises(UsageError, match="No evaluation image may be trained on"):
        Splits(open_source(None, "squares"), "train[:80%]", "train[70%:]").check()


def test_cats_and_dogs_default_to_eighty_ten_ten_of_train(tmp_path):
    prepare_with_tfds(tmp_path, "cats_vs_dogs", {"train": (0, 10)})
    splits = Splits(open_source(str(tmp_path), "cats_vs_dogs"))
    assert [len(each) for each in (splits.training, splits.evaluation, splits.test)] == [8, 1, 1]


def test_class_folders_as_people_keep_them(tmp_path, logged):
    root = write_folders(tmp_path / "my [photos] é", [("Train", 4), ("valid", 2)])
    red = root / "Train" / "red"
    (red / "0.png").rename(red / "0.JPG")
    Image.new("CMYK", (40, 20), (0, 255, 255, 0)).save(red / "cmyk.jpeg")
    for junk in (".DS_Store", "Thumbs.db", "._1.png", "broken.jpg"):
        (red / junk).write_bytes(b"junk")
    source = open_source(str(root), None)
    training, validation = loaded(source, size=8)
    assert source.class_names == ["blue", "red"]
    assert training.labels.tolist() == [0] * 4 + [1] * 5
    assert (training.values.mean(axis=(1, 2)).argmax(1) == 2 - 2 * training.labels).all()
    assert validation.values.shape == (4, 8, 8, 3)
    assert logged == [f"Skipped 1 images that cannot be decoded: {red / 'broken.jpg'}"]


def test_without_split_folders_a_fifth_is_held_out(tmp_path):
    source = open_source(str(write_folders(tmp_path, [("all", 10)]) / "all"), None)
    training, held_out = (
        {each.name for each in part}
        for part in (Splits(source).training, Splits(source).evaluation)
    )
    assert (len(training), len(held_out), len(training | held_out)) == (16, 4, 20)


def test_wrong_folders_are_refused(tmp_path):
    with pytest.raises(UsageError, match="None of these"):
        open_source(str(tmp_path), None)
    write_folders(tmp_path)
    with pytest.raises(UsageError, match=r"cifar-100 has 100 classes; .* has 2"):
        open_source(str(tmp_path), "cifar-100")
    (tmp_path / "test" / "red").rename(tmp_path / "test" / "green")
    with pytest.raises(UsageError, match=r"also has \['green'\]"):
        open_source(str(tmp_path), None)


def test_converted_data_reads_back_and_is_never_overwritten(tmp_path):
    source = open_source(str(write_folders(tmp_path / "colors")), None)
    folder, counts = conversion.convert(source, str(tmp_path / "out"), 32)
    assert counts == {"train": 16, "validation": 4, "train_all": 20, "test": 6}
    converted = open_source(str(tmp_path / "out"), None)
    assert converted.class_names == ["blue", "red"]
    for actual, expected in zip(loaded(converted), loaded(source), strict=True):
        pairs = [
            sorted(zip(map(bytes, s.values), s.labels, strict=True)) for s in (actual, expected)
        ]
        assert pairs[0] == pairs[1]
    first = next(iter(tf.data.TFRecordDataset(records.shard_path(folder, "test")))).numpy()
    raw = tf.train.Example.FromString(first).features.feature["image"].bytes_list.value[0]
    assert raw == loaded(source)[1].values[0].transpose(2, 0, 1).tobytes()
    with pytest.raises(UsageError, match="overwrites nothing"):
        conversion.convert(source, str(tmp_path / "out"), 32)


def test_a_conversion_that_is_cut_short_is_not_taken_for_data(tmp_path, monkeypatch):
    def move_all_but_the_test_split(draft, path):
        if path.endswith("test.tfrecords"):
            raise KeyboardInterrupt
        os.rename(draft, path)

    monkeypatch.setattr(storage, "move", move_all_but_the_test_split)
    source = open_source(str(write_folders(tmp_path / "colors")), None)
    with pytest.raises(KeyboardInterrupt):
        conversion.convert(source, str(tmp_path / "out"))
    with pytest.raises(UsageError, match="was cut short"):
        open_source(str(tmp_path / "out"), None)
