import pathlib
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

TINY_BERT = pathlib.Path(__file__).parents[1] / "formats" / "tiny_bert"


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter")
def test_every_form_of_an_export_classifies_alike(command, recipe, tmp_path):
    run = f"--model_dir={tmp_path / 'run'}"
    command("train", run, *recipe, "--train_steps=2", "--num_shards=1", "--report=false")
    made = command("export", run, "--tflite", "--keras", "--zip")
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype="uint8")
    files = tf.stack([tf.io.encode_png(image) for image in pixels])
    signatures = tf.saved_model.load(made["export_dir"]).signatures
    expected = signatures["serving_default"](image_bytes=files)

    lite = tf.lite.Interpreter(made["tflite"]).get_signature_runner()
    for classify in (signatures["pixels:serving_default"], lite):
        found = classify(pixels=pixels)
        np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)
        np.testing.assert_array_equal(found["class_names"], expected["class_names"])
    logits = keras.saving.load_model(made["keras"])(pixels)
    np.testing.assert_allclose(tf.nn.softmax(logits), expected["probabilities"], atol=1e-5)
    assert {"model.keras", "model.tflite"} < set(zipfile.ZipFile(made["zip"]).namelist())


def test_convert_bert(command, tmp_path):
    made = command("convert_bert", TINY_BERT, tmp_path, "--keep_classifier=false")
    assert (made["do_lower_case"], made["parts"]) == (True, ["encoder", "pooler"])
    assert tf.train.list_variables(made["init_checkpoint"])
    assert "already has" in command("convert_bert", TINY_BERT, tmp_path, status=2)
    assert "a source and a destination" in command("convert_bert", TINY_BERT, status=2)
