"""Copies a tf-keras model into a graph, where tf-keras compiles it in TensorFlow 1's way."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_keras

from tpu_trainer.canned import optimizers
from tpu_trainer.canned.from_keras.interface import Copy, for_subclass, freeze_like, in_order
from tpu_trainer.common import tf_internals
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.modes import ModeKeys


class TfKerasModel:
    def __init__(self, model: Any, custom_objects: Mapping[str, Any], saves_objects: bool) -> None:
        self._model = model
        self._custom_objects = dict(custom_objects)
        self._saves_objects = saves_objects
        self._is_eager = tf.executing_eagerly()
        self._restore_classes()
        self._compile_arguments = tf_internals.tf_keras_compile_arguments(model)
        self._optimizer = optimizer = model.optimizer
        if not _wraps_tf1_optimizer(optimizer):
            if hasattr(optimizer, "get_updates"):  # It may have been used, by `fit`.
                with tf_keras.utils.custom_object_scope(self._custom_objects):
                    optimizer = type(optimizer).from_config(optimizer.get_config())
            self._optimizer = optimizers.unused_copy(optimizer)
        if getattr(type(model).train_step, "__module__", "").partition(".")[0] != "tf_keras":
            logger.warning(
                "An estimator minimizes the compiled loss, and never calls %s.train_step. To keep "
                "that step, write it as a model_fn.",
                type(model).__name__,
            )

    def values(self, variables: list[Any]) -> list[np.ndarray]:
        return list(tf_keras.backend.batch_get_value(variables))

    def copy(self, features: Any, labels: Any, sample_weights: Any, mode: str) -> Copy:
        try:
            return self._copy(features, labels, sample_weights, mode)
        finally:
            self._restore_classes()

    def _restore_classes(self) -> None:
        """Keeps the user's model usable.

        Making a layer in a graph gives its class TensorFlow 1's base, until one is made eagerly.
        """
        if self._is_eager:
            with tf_internals.eager():
                kinds: set[Any] = {type(layer) for layer in tf_internals.keras_layers(self._model)}
                for kind in (*kinds, tf_keras.metrics.Mean):
                    kind.__new__(kind)

    def _copy(self, features: Any, labels: Any, sample_weights: Any, mode: str) -> Copy:
        with tf_keras.utils.custom_object_scope(self._custom_objects):
            with tf_internals.tf_keras_learning_phase(mode == ModeKeys.TRAIN):
                model = self._clone(features)
            predictions = dict(zip(model.output_names, model.outputs, strict=True))
            copy = Copy(model.trainable_weights, model.non_trainable_weights, predictions)
            if mode != ModeKeys.PREDICT:
                self._compile(model, labels, sample_weights, copy)
        step = v1.train.get_global_step()
        if mode == ModeKeys.TRAIN:
            # Keras has already divided the loss between replicas.
            with optimizers.training_scope():
                update = optimizers.minimize(
                    model.optimizer, copy.loss, copy.trainable, step, False
                )
            layer_updates = model.get_updates_for(None) + model.get_updates_for(model.inputs)
            copy.train_op = tf.group(update, layer_updates)
        if self._saves_objects:
            model.estimator_global_step = step
            copy.saveables = tf_internals.object_saveables(model)
        return copy

    def _clone(self, features: Any) -> Any:
        model = self._model
        if tf_internals.is_tf_keras_functional(model):
            keys = sorted(model.input) if isinstance(model.input, Mapping) else ()
            inputs = in_order("features", features, model.input_names, keys)
            return tf_keras.models.clone_model(model, inputs)
        features = for_subclass(features)
        if not isinstance(model, tf_keras.Sequential):
            clone = type(model).from_config(model.get_config())
            freeze_like(model, clone)
        elif isinstance(features, Mapping):
            clone = tf_keras.models.clone_model(model)
        else:
            return tf_keras.models.clone_model(model, features)
        tf_internals.set_tf_keras_inputs(clone, features)
        return clone

    def _compile(self, model: Any, labels: Any, sample_weights: Any, copy: Copy) -> None:
        arguments, names = dict(self._compile_arguments), model.output_names
        for key in ("metrics", "weighted_metrics"):
            arguments[key] = tf.nest.map_structure(_new_metric, arguments[key])
        if _wraps_tf1_optimizer(self._optimizer):
            optimizer = type(self._optimizer)(self._optimizer.optimizer, v1.train.get_global_step())
        else:
            optimizer = optimizers.unused_copy(self._optimizer)
        outputs = model.output if tf_internals.is_tf_keras_functional(model) else None
        keys = sorted(outputs) if isinstance(outputs, Mapping) else ()
        # Without labels, the loss is what the layers add.
        targets = None if labels is None else in_order("labels", labels, names, keys)
        model.compile(optimizer, target_tensors=targets, **arguments)
        unweighted = {metric.name: len(metric.updates) for metric in model.metrics}
        if sample_weights is not None:
            weights = in_order("sample_weights", sample_weights, names, keys)
            tf_internals.weigh_tf_keras_samples(model, weights)
        copy.loss = model.total_loss
        for metric in model.metrics:
            for variable in metric.variables:
                v1.add_to_collection(v1.GraphKeys.LOCAL_VARIABLES, variable)
            # A weighted metric has just got a second update, which replaces its first.
            updates = metric.updates[unweighted[metric.name] :] or metric.updates
            if updates and metric.name != "loss":  # The rest belong to a model's own train_step.
                with tf.control_dependencies([tf.group(updates)]):
                    updated = (
                        metric.result()
                    )  # Like `tf.metrics`' update ops, it gives the new value.
                copy.metrics[metric.name] = metric.result(), updated


def _wraps_tf1_optimizer(optimizer: Any) -> bool:
    return optimizers.is_tf1(getattr(optimizer, "optimizer", None))


def _new_metric(metric: Any) -> Any:
    is_stateful = isinstance(metric, tf_keras.metrics.Metric)
    return type(metric).from_config(metric.get_config()) if is_stateful else metric
