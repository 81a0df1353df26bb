"""Trains a recipe with our command, then the same network with Keras `fit`, on the same images.

    python benchmarks/against_keras.py resnet50-transfer FOLDER
    python benchmarks/against_keras.py cifar-cnn FOLDER --epochs=5

Both times are of a whole process, decoding included. Keras gets oneDNN and images in memory, as we
do, and evaluates only once, at the end. For `cifar-cnn`, whose accuracy depends much on its seed,
Keras also gets our initial weights and our order of images. Dropout still differs.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time


def transfer_model(classes):
    import keras

    from tpu_trainer.input.framing import Framing
    from tpu_trainer.models import backbones

    description = backbones.describe("microsoft/resnet-50", "resnet50")
    backbone = backbones.build(description, trainable=False)
    for variable, value in backbone.pretrained():
        variable.assign(value)
    frozen = keras.layers.Lambda(lambda images: backbone(images, False), output_shape=(2048,))
    model = keras.Sequential([frozen, keras.layers.Dense(classes)])
    return model, keras.optimizers.Adam(), 64, Framing(224, description["crop"])


def cifar_model(classes):
    import keras

    from tpu_trainer.input.framing import Framing
    from tpu_trainer.models import cifar_cnn

    learning_rate = keras.optimizers.schedules.InverseTimeDecay(1e-3, 1, 1e-6)
    return cifar_cnn.network(classes), keras.optimizers.RMSprop(learning_rate), 32, Framing(32)


MODELS = {"resnet50-transfer": transfer_model, "cifar-cnn": cifar_model}


def start_as_we_do(model, folder, seed):
    import tensorflow as tf

    model.build((None, 32, 32, 3))
    flags = ["--config=cifar-cnn", f"--data_dir={folder}", f"--seed={seed}", "--train_steps=1"]
    with tempfile.TemporaryDirectory() as model_dir:
        command = [sys.executable, "-m", "tpu_trainer", "train", *flags, f"--model_dir={model_dir}"]
        subprocess.run(command, check=True, capture_output=True)
        for weight in model.weights:
            weight.assign(tf.train.load_variable(f"{model_dir}/model.ckpt-0", weight.path))


def fit(recipe, folder, epochs, seed):
    import keras

    from tpu_trainer.input import batches, tables
    from tpu_trainer.input.sources import open_source
    from tpu_trainer.input.splits import Splits

    keras.utils.set_random_seed(seed)
    splits = Splits(open_source(folder, None))
    model, optimizer, batch, frame = MODELS[recipe](len(splits.source.class_names))
    train, test = (tables.load(each, frame) for each in (splits.training, splits.evaluation))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    if recipe == "cifar-cnn":
        start_as_we_do(model, folder, seed)
        steps = math.ceil(epochs * len(train.labels) / batch)
        rows, *_ = batches.Epochs(len(train.labels), 0, seed).batch(0, steps * batch)
        model.fit(train.values[rows], train.labels[rows], batch, shuffle=False, verbose=0)
    else:
        model.fit(train.values, train.labels, batch, epochs, verbose=0)
    print(json.dumps(model.evaluate(test.values, test.labels, batch, 0, return_dict=True)))


def timed(command):
    start, environment = time.perf_counter(), {"TF_ENABLE_ONEDNN_OPTS": "1", **os.environ}
    output = subprocess.check_output([sys.executable, *command], env=environment)
    accuracy = json.loads(output.splitlines()[-1])["accuracy"]
    return {"accuracy": round(accuracy, 4), "secs": round(time.perf_counter() - start)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=MODELS)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, help="by default the recipe's own, and 10 for Keras")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keras_only", action="store_true")
    given = parser.parse_args()
    if given.keras_only:
        return fit(given.recipe, given.folder, given.epochs or 10, given.seed)
    flags = [f"--config={given.recipe}", f"--data_dir={given.folder}", f"--seed={given.seed}"]
    if given.epochs:
        flags.append(f"--epochs={given.epochs}")
    with tempfile.TemporaryDirectory() as model_dir:
        ours = timed(["-m", "tpu_trainer", *flags, f"--model_dir={model_dir}"])
    theirs = timed([*sys.argv, "--keras_only"])
    print(json.dumps({"ours": ours, "keras": theirs, "speed_up": theirs["secs"] / ours["secs"]}))


if __name__ == "__main__":
    main()
