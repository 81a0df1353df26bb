"""Times a recipe at batch 32, with its own input and augmentation, on random images.

echo | recipe_models.py cifar-cnn|revnet-38
"""

import json
import sys
import tempfile

import numpy as np

STEPS = {"cifar-cnn": 80, "revnet-38": 24}


def main(name):
    from tpu_trainer import ProgressHook, RunConfig, TPUEstimator
    from tpu_trainer.input import batches, tables
    from tpu_trainer.models.catalog import RECIPES

    recipe, random = RECIPES[name], np.random.default_rng(0)
    images = random.integers(0, 256, (512, 32, 32, 3), "uint8")
    table = tables.InMemory(images, random.integers(0, 10, 512, "int32"))
    input_fn = batches.training_input_fn(table, recipe.augmentation({}))
    params = {"config": name, "classes": 10, "learning_rate": 1e-3, "train_steps": 10**6}
    hook, splits = ProgressHook(), []
    hook.after_training = splits.append
    with tempfile.TemporaryDirectory() as folder:
        estimator = TPUEstimator(recipe.model_fn, folder, RunConfig(), params, True, 32)
        estimator.train(input_fn, [hook], steps=2)
        print(json.dumps({"first_call_secs": sum(splits[-1].values())}), flush=True)
        for _ in sys.stdin:
            estimator.train(input_fn, [hook], steps=STEPS[name])
            stepping = splits[-1]["compute"] + splits[-1]["input"]
            figures = {"steps_per_sec": STEPS[name] / stepping}
            print(json.dumps(figures | {"input_share": splits[-1]["input"] / stepping}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
