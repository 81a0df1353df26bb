"""TFRecords in other people's schemas, held in memory or streamed."""

import types

import numpy as np
import pytest
import tensorflow as tf

from support.images import encoded, noise, write_kaggle_records, write_records
from tpu_trainer import UsageError
from tpu_trainer.input import batches, record_files, streaming, tables
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources import open_source
from tpu_trainer.input.splits import Splits

FRAME = Framing(12)


def numbered(folder, sizes):
    """Each record's label is its own number."""
    numbers = iter(range(sum(sizes)))
    for index, size in enumerate(sizes):
        labels = [next(numbers) for _ in range(size)]
        rows = [{"image": encoded(noise(n, 20, 30)), "label": n} for n in labels]
        write_records(folder / f"train-{index:05}-of-{len(sizes):05}", rows)
    return open_source(str(folder), None).examples("train")


def read(input_fn, count, step=0, host=0, hosts=1, size=4):
    context = types.SimpleNamespace(current_input_fn_deployment=lambda: ("", host, hosts, 1))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.train.create_global_step().load(step)
        dataset = input_fn({"batch_size": size, "context": context})
        iterator = tf.compat.v1.data.make_initializable_iterator(
            dataset.take(count).unbatch().batch(9999)
        )
        session.run(iterator.initializer)
        return session.run(iterator.get_next())


def test_kaggles_files_are_split_by_file_and_its_test_records_are_named(tmp_path):
    source = open_source(str(write_kaggle_records(tmp_path)), None)
    splits = Splits(source)
    assert (len(splits.training), len(splits.evaluation)) == (16, 4)
    assert len({each.read.file.path for each in splits.evaluation}) == 1
    assert all(each.label == int(each.id[:-4]) % 2 for each in splits.training)
    assert [each.id for each in source.unlabelled()] == ["902.jpg", "900.jpg", "901.jpg"]


@pytest.mark.parametrize(
    ("name", "keys", "compression"),
    [
        ("train-00000-of-00001", ("image/encoded", "image/class/label"), ""),
        ("train.tfrecord.gz", ("image", "label"), "GZIP"),
        ("train.tfrecord", ("image", "label"), "GZIP"),
    ],
)
def test_schemas_and_compression(tmp_path, name, keys, compression):
    rows = [dict(zip(keys, (encoded(noise(n), "PNG"), n), strict=True)) for n in range(3)]
    write_records(tmp_path / name, rows, compression)
    examples = open_source(str(tmp_path), None).examples("train")
    features, labels = read(streaming.evaluation_input_fn(examples, FRAME), 9, size=3)
    for images in (features["image"], tables.load(examples, FRAME).values):
        np.testing.assert_array_equal(images, [noise(n) for n in labels])


def test_records_with_no_images_are_refused(tmp_path):
    write_records(tmp_path / "train.tfrecord", [{"species": 1, "mass": 3}])
    with pytest.raises(UsageError, match="have mass, species"):
        open_source(str(tmp_path), None)


@pytest.mark.parametrize("sizes", [(4, 4, 4, 4), (13, 3)])
def test_hosts_stream_their_own_shares_and_resume_from_the_step(tmp_path, sizes):
    input_fn = streaming.training_input_fn(numbered(tmp_path, sizes), FRAME, None, seed=0)
    first, second = (read(input_fn, 6, host=host, hosts=2)[1] for host in (0, 1))
    for epoch in (slice(0, 8), slice(8, 16)):
        assert sorted([*first[epoch], *second[epoch]]) == list(range(16))
    assert list(first[:8]) != list(first[8:16])
    assert list(read(input_fn, 3, step=3, hosts=2)[1]) == list(first[12:])


@pytest.mark.parametrize(("files", "block_bytes"), [(150, None), (3, 1)])
def test_a_stream_of_several_rounds_resumes_exactly_at_any_step(
    tmp_path, monkeypatch, files, block_bytes
):
    if block_bytes:  # Each record of these few files is then a block.
        monkeypatch.setattr(record_files, "_BLOCK_BYTES", block_bytes)
    sizes = np.random.default_rng(0).integers(0, 600 // files + 1, files).tolist()
    examples = numbered(tmp_path, sizes)[3:]
    count, input_fn = len(examples), streaming.training_input_fn(examples, FRAME, None, seed=1)
    whole = read(input_fn, 2 * count + 9, size=1)[1].tolist()
    assert sorted(whole[:count]) == sorted(whole[count : 2 * count]) == list(range(3, count + 3))
    assert abs(np.corrcoef(whole[:count], whole[count : 2 * count])[0, 1]) < 0.3
    for step in (1, count // 2, count - 1, count, count + count // 3, 2 * count - 4):
        assert read(input_fn, 9, step, size=1)[1].tolist() == whole[step : step + 9]


def test_a_batch_mixes_many_files_and_each_epoch_groups_them_anew(tmp_path):
    input_fn = streaming.training_input_fn(numbered(tmp_path, [4] * 128), FRAME, None, seed=0)
    files = read(input_fn, 24, size=32)[1].reshape(24, 32) // 4
    assert min(len(set(batch)) for batch in files) > 20
    assert 16 < len(set(files[:8].flat) & set(files[16:].flat)) < 48  # Of each first round's 64.


@pytest.mark.parametrize("count", [0, 2, 4])
def test_a_file_that_changes_under_a_run_stops_it(tmp_path, count):
    examples = numbered(tmp_path, (3, 3))
    rows = [{"image": encoded(noise(0)), "label": 1}] * count
    write_records(tmp_path / "train-00001-of-00002", rows)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"00001-of-00002.*has changed"):
        read(streaming.training_input_fn(examples, FRAME, None, seed=0), 4)
    with pytest.raises(UsageError, match="00001-of-00002 has changed"):
        tables.load(examples, FRAME)


def test_streamed_evaluation_gives_what_memory_does(tmp_path):
    examples = numbered(tmp_path, (6, 5))[1:]
    held = batches.evaluation_input_fn(tables.load(examples, FRAME))
    for host in (0, 1):
        tf.nest.map_structure(
            np.testing.assert_array_equal,
            read(streaming.evaluation_input_fn(examples, FRAME), 9, host=host, hosts=2),
            read(held, 9, host=host, hosts=2),
        )


def test_a_streamed_image_that_cannot_be_decoded_weighs_nothing(tmp_path, capfd):
    rows = [{"image": each, "label": 1} for each in (encoded(noise(0)), b"junk")]
    write_records(tmp_path / "train.tfrecord", rows)
    examples = open_source(str(tmp_path), None).examples("train")
    features, _ = read(streaming.evaluation_input_fn(examples, FRAME), 1, size=2)
    assert features["weight"].tolist() == [1, 0]
    assert "train.tfrecord, record 1" in capfd.readouterr().err
