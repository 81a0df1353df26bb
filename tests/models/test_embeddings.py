import types

import numpy as np
import pytest
import tensorflow as tf

from support.images import write_records
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources import open_source
from tpu_trainer.input.splits import Splits
from tpu_trainer.models.backbones.embeddings import EmbeddingCache


@pytest.fixture
def features(tmp_path):
    """The features of a slice of some records, by a backbone that gives an image's one pixel."""

    def predict(input_fn, *_, yield_single_examples):
        compute.runs += 1
        return [tf.reshape(each["image"], [-1, 3]).numpy() for each in input_fn({"batch_size": 4})]

    params = {"backbone": {}, "precision": "float32"}
    backbone = types.SimpleNamespace(model_dir=str(tmp_path), params=params, predict=predict)

    def compute(pixels, expression, weight=1.0):
        saved = tf.train.Checkpoint(weight=tf.Variable(weight)).write(str(tmp_path / "weights"))
        rows = [{"image": bytes([p] * 3), "label": n // 5} for n, p in enumerate(pixels)]
        write_records(tmp_path / "data" / "train.tfrecord", rows)
        examples = Splits(open_source(str(tmp_path / "data"), None), expression).training
        table = EmbeddingCache(backbone, Framing(1), True, saved).table(examples)
        return table.values[:, 0].tolist(), table.labels.tolist()

    compute.runs = 0
    return compute


def test_features_of_records_are_kept_until_the_images_slice_or_weights_change(features):
    first = features(np.arange(10), "train[:4]")
    assert first == ([0, 5, 1, 6], [0, 1, 0, 1])
    assert (features(np.arange(10), "train[:4]"), features.runs) == (first, 1)
    assert (features(np.arange(10), "train[:4]", weight=2.0), features.runs) == (first, 2)
    assert features(np.arange(10), "train[2:6]")[0] == [1, 6, 2, 7]
    assert features(np.arange(10) + 20, "train[:4]")[0] == [20, 25, 21, 26]
