"""Trains the recipe at each width, through the Python API, and prints the held-out loss."""

import argparse
import json
import os

from curve import recipe

from tpu_trainer import Estimator


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--widths", type=int, nargs="+", default=[1, 4, 16])
    arguments = parser.parse_args()
    # Bazel starts a py_binary in its runfiles. Go back to where `bazel run` was typed.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))

    for width in arguments.widths:
        estimator = Estimator(
            recipe.model_fn,
            model_dir=os.path.join(arguments.output_dir, f"width-{width}"),
            params=recipe.params | {"width": width},
        )
        estimator.train(recipe.train_input_fn, max_steps=recipe.params["train_steps"])
        scores = estimator.evaluate(recipe.eval_input_fn)
        print(json.dumps({"width": width, "loss": float(scores["loss"])}))


if __name__ == "__main__":
    main()
