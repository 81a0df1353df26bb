"""What every image classifier does with its logits."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import CrossShardOptimizer, ModeKeys, PredictOutput, TPUEstimatorSpec, log_scalar

Features = Mapping[str, tf.Tensor]
Params = Mapping[str, Any]

LEARNING_RATE = "learning_rate"  # A collection.


def use_precision(params: Params) -> None:
    """Sets how the layers of this trace compute. Their weights stay in float32."""
    is_mixed = params.get("precision") == "bfloat16"
    keras.config.set_dtype_policy("mixed_bfloat16" if is_mixed else "float32")


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """One loss for each example."""
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32))


def mean_loss(features: Features, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Rows whose `features["weight"]` is 0 only fill a batch."""
    return tf.reduce_mean(cross_entropy(labels, logits) * features.get("weight", 1.0))


def log_accuracy(labels: tf.Tensor, logits: tf.Tensor) -> None:
    """Reports the training batch's, beside its loss."""
    log_scalar("accuracy", tf.equal(tf.argmax(logits, 1, tf.int32), tf.cast(labels, tf.int32)))


def training_spec(loss: tf.Tensor, optimizer: Any, rate: Any = None) -> TPUEstimatorSpec:
    """`rate` is for the run's records. A Keras optimizer tells its own."""
    step = v1.train.get_global_step()
    v1.add_to_collection(
        LEARNING_RATE, tf.convert_to_tensor(optimizer.learning_rate if rate is None else rate)
    )
    for variable in v1.global_variables():  # Before the optimizer adds its own.
        if variable.dtype.is_floating:
            v1.add_to_collection(v1.GraphKeys.MODEL_VARIABLES, variable)
    train_op = CrossShardOptimizer(optimizer).minimize(loss, step)
    return TPUEstimatorSpec(ModeKeys.TRAIN, loss=loss, train_op=train_op)


def inference_spec(
    mode: str, features: Features, labels: tf.Tensor | None, logits: tf.Tensor
) -> TPUEstimatorSpec:
    """Evaluates or predicts. An export's `features` also have the `class_names`."""
    classes = tf.argmax(logits, axis=1, output_type=tf.int32)
    if mode == ModeKeys.PREDICT:
        outputs = {"classes": classes, "probabilities": tf.nn.softmax(tf.cast(logits, tf.float32))}
        if "class_names" in features:
            outputs["class_names"] = tf.gather(features["class_names"], classes)
        return TPUEstimatorSpec(mode, outputs, export_outputs={"classify": PredictOutput(outputs)})
    weights = features.get("weight", tf.ones_like(classes, tf.float32))
    loss = mean_loss(features, labels, logits)
    return TPUEstimatorSpec(mode, loss=loss, eval_metrics=(_metrics, [labels, classes, weights]))


def _metrics(labels: tf.Tensor, classes: tf.Tensor, weights: tf.Tensor) -> dict[str, Any]:
    is_real = weights > 0
    examples, count_examples = _count("examples", is_real)
    correct, count_correct = _count(
        "correct", is_real & tf.equal(tf.cast(labels, tf.int32), classes)
    )
    return {
        "accuracy": (correct / examples, count_correct),
        "examples": (examples, count_examples),
    }


def _count(name: str, flags: tf.Tensor) -> tuple[tf.Tensor, tf.Operation]:
    # In integers, because float32 stops counting at 2**24.
    total = v1.Variable(
        0, dtype=tf.int64, trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES], name=name
    )
    return total.read_value(), total.assign_add(tf.math.count_nonzero(flags), read_value=False)
