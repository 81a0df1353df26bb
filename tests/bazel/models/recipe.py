"""Trains only if each of its dependencies is where Bazel's users would look for it."""

import pathlib

import vendored
from curve import recipe

from models import generated

params = {"width": generated.WIDTH, "learning_rate": vendored.LEARNING_RATE}
model_fn = recipe.model_fn


def train_input_fn(params):
    assert pathlib.Path(__file__).with_name("generated.txt").read_text() == "3\n"
    assert pathlib.Path(params["data_dir"]).read_text() == "3\n"
    return recipe.train_input_fn(params)
