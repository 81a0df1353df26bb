"""What `line_recipe` must give, by NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from support import line_recipe


def weights(folder):
    return [float(tf.train.load_variable(str(folder), name).sum()) for name in ("slope", "bias")]


def trained_by_numpy(steps, batch=8, rate=0.1, start=(0, 0)):
    features, y = line_recipe.rows(64)
    values, momentum = np.array(start, float), np.zeros(2)
    for step in range(steps):
        rows = np.arange(step * batch, (step + 1) * batch) % 64
        x = features["x"][rows]
        error = values[0] * x + values[1] - y[rows]
        momentum = 0.5 * momentum + [2 * np.mean(error * x), 2 * np.mean(error)]
        values -= rate / (1 + 0.01 * step) * momentum
    return pytest.approx(values.tolist(), rel=1e-4)


def scored_by_numpy(folder, count):
    (features, y), (slope, bias) = line_recipe.rows(count), weights(folder)
    error = slope * features["x"] + bias - y
    exact = {"loss": np.mean(error**2), "mae": np.abs(error).mean(), "rows": count}
    return pytest.approx(exact | {"row_total": count * (count - 1) // 2}, rel=1e-5)


def some(scores):
    return {name: scores[name] for name in ("loss", "mae", "rows", "row_total")}
