"""Times a recipe at batch 32, with its own input and augmentation, on random images.

recipe_models.py cifar-cnn|revnet-38|resnet50-transfer|xception-cassava
"""

import os
import sys
import tempfile

import numpy as np
import workloads
from PIL import Image

# Name: (image size, timed steps, more flags). The last two train all of a backbone, from scratch.
WORKLOADS = {
    "cifar-cnn": (32, 80, ["--augment_data"]),
    "revnet-38": (32, 16, []),
    "resnet50-transfer": (64, 6, ["--backbone=none", "--fine_tune", "--augment_data"]),
    "xception-cassava": (71, 6, ["--backbone=none"]),
}


def write_images(folder, size):
    images = np.random.default_rng(0).integers(0, 256, (512, size, size, 3), "uint8")
    for index, image in enumerate(images):
        os.makedirs(f"{folder}/{index % 10}", exist_ok=True)
        Image.fromarray(image).save(f"{folder}/{index % 10}/{index}.png")


def main(name, folder):
    from tpu_trainer.bootstrap import loading

    loading.load_tensorflow(device=None)  # As the command does, which chooses its kernels.
    from tpu_trainer.cli import parser
    from tpu_trainer.experiment.images.inputs import inputs_of
    from tpu_trainer.experiment.run import opened

    size, steps, more = WORKLOADS[name]
    write_images(f"{folder}/images", size)
    places = [f"--data_dir={folder}/images", f"--model_dir={folder}/model"]
    sizes = [f"--image_size={size}", "--train_batch_size=32", "--learning_rate=0.001"]
    config = parser.parse(["train", f"--config={name}", *places, *sizes, *more]).config
    with opened(config, trains=True) as run:
        time_steps(run, inputs_of(run).for_training(), steps)


def time_steps(run, input_fn, steps):
    from tpu_trainer import ProgressHook

    hook, splits = ProgressHook(), []
    hook.after_training = splits.append

    run.estimator.train(input_fn, [hook], steps=1)
    run.estimator.train(input_fn, [hook], steps=steps)
    first, later = splits
    speed = steps / (later["compute"] + later["input"])
    workloads.print_figures(speed, sum(first.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
