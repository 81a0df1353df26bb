"""The half of `doctor` that loads TensorFlow. It prints what it finds as JSON."""

import os
import sys
import tempfile
from typing import Any

import numpy as np

from tpu_trainer.bootstrap import gpus, loading
from tpu_trainer.common import json_text

_STEPS = 20
# A TPU multiplies in bfloat16, and a recent GPU in TensorFloat-32.
_TOLERANCE = {"CPU": 1e-5, "GPU": 5e-3, "TPU": 3e-2}


def look(trains: bool) -> dict[str, Any]:
    import tensorflow as tf

    names = [each.name.partition(":")[2] for each in tf.config.list_physical_devices()]
    found: dict[str, Any] = {"devices": names, "problems": []}
    wants_gpus = gpus.count() and os.environ.get(gpus.VISIBLE_VARIABLE) != ""
    if wants_gpus and not tf.config.list_physical_devices("GPU"):
        found["problems"].append(
            "This machine has an NVIDIA GPU that TensorFlow cannot use. Run: pip install '.[cuda]'"
        )
    if trains:
        found["selftest"] = result = _compare_with_the_cpu()
        if not result["agrees"]:
            found["problems"].append(f"{result['summary']}. Reinstall the device's runtime.")
    return found


def _compare_with_the_cpu() -> dict[str, Any]:
    from tpu_trainer import devices

    placement = devices.tpu_or_fallback(None, None)
    # With one device there would be no all-reduce to check.
    replicas = placement.replicas if placement.is_tpu else max(2, placement.replicas)
    actual, expected = (_trained(replicas, use_tpu) for use_tpu in (True, False))
    difference = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    agrees = difference <= _TOLERANCE[placement.kind]
    summary = (
        f"After {_STEPS} steps, {replicas} replicas on the {placement.kind} "
        f"{'agree' if agrees else 'disagree'} with one on the CPU "
        f"(relative difference {difference:.1g})"
    )
    return {
        "device": placement.kind,
        "difference": difference,
        "agrees": agrees,
        "summary": summary,
    }


def _trained(replicas: int, use_tpu: bool) -> Any:
    import tensorflow as tf
    import tensorflow.compat.v1 as v1

    from tpu_trainer import (
        CrossShardOptimizer,
        RunConfig,
        TPUConfig,
        TPUEstimator,
        TPUEstimatorSpec,
    )

    random = np.random.default_rng(0)
    x, hidden = (random.standard_normal(shape, "float32") for shape in [(256, 16), (16, 32)])

    def input_fn(params: dict[str, Any]) -> tf.data.Dataset:
        rows = tf.data.Dataset.from_tensor_slices((x, x[:, :4].argmax(1)))
        return rows.repeat().batch(params["batch_size"], drop_remainder=True)

    def model_fn(features: Any, labels: Any, mode: str, params: Any) -> TPUEstimatorSpec:
        activations = tf.tanh(features @ v1.get_variable("hidden", initializer=hidden / 4))
        logits = activations @ v1.get_variable("out", initializer=tf.zeros([32, 4]))
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer = CrossShardOptimizer(v1.train.GradientDescentOptimizer(0.1))
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    cpu = None if use_tpu else tf.distribute.OneDeviceStrategy("CPU:0")
    with tempfile.TemporaryDirectory() as folder:
        config = RunConfig(TPUConfig(10, replicas), model_dir=folder, train_distribute=cpu)
        estimator = TPUEstimator(model_fn, None, config, None, use_tpu, 8 * replicas)
        return estimator.train(input_fn, steps=_STEPS).get_variable_value("out")


if __name__ == "__main__":
    os.environ.pop("TF_CONFIG", None)
    loading.load_tensorflow(device=None)
    print(json_text.dumps(look(trains=sys.argv[1:] == ["train"])))
