"""A recipe that fits the points of points.csv, which lie on a sine."""

import pathlib

import numpy as np
import tensorflow as tf
from curve import network

from tpu_trainer import ServingInputReceiver

POINTS = pathlib.Path(__file__).with_name("points.csv")  # `data` puts it beside this module.

params = {"width": 16, "learning_rate": 0.02, "batch_size": 16, "train_steps": 500}
model_fn = network.model_fn


def _points(held_out):
    """Every fifth point is held out for evaluation."""
    table = np.loadtxt(POINTS, np.float32, delimiter=",", skiprows=1)
    rows = table[(np.arange(len(table)) % 5 == 2) == held_out]
    return tf.data.Dataset.from_tensor_slices(({"x": rows[:, :1]}, rows[:, 1:]))


def train_input_fn(params):
    points = _points(held_out=False).shuffle(100, seed=0).repeat()
    return points.batch(params["batch_size"], drop_remainder=True)


def eval_input_fn(params):
    return _points(held_out=True).batch(params["batch_size"])


predict_input_fn = eval_input_fn


def serving_input_receiver_fn():
    features = {"x": tf.compat.v1.placeholder(tf.float32, [None, 1])}
    return ServingInputReceiver(features, features)
