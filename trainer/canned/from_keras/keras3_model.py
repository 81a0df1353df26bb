"""Copies a Keras 3 model into a graph."""

import collections
import inspect
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.canned import optimizers
from tpu_trainer.canned.from_keras.interface import (
    Copy,
    as_tensors,
    for_subclass,
    freeze_like,
    in_order,
    numbered,
)
from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.estimator.modes import ModeKeys


class Keras3Model:
    def __init__(self, model: Any, custom_objects: Mapping[str, Any]) -> None:
        if type(model).train_step is not keras.Model.train_step:
            raise UnsupportedError(
                f"An estimator minimizes compute_loss, and would skip {type(model).__name__}."
                "train_step. Override compute_loss instead, or write that step as a model_fn."
            )
        self._model = model
        layers = tf_internals.keras_layers(model)
        self._config = keras.saving.serialize_keras_object(model)
        self._custom_objects = _own_objects(layers, model.loss) | dict(custom_objects)
        self._custom_objects |= _name_lambdas(self._config, layers)
        for later in ("build_config", "compile_config"):
            self._config.pop(later, None)
        self._compile_config = model.get_compile_config() | {"jit_compile": False}
        # `compile` recorded the optimizer as it was then, and its rate may have been set since.
        self._compile_config["optimizer"] = keras.optimizers.serialize(model.optimizer)

    def values(self, variables: list[Any]) -> list[np.ndarray]:
        return [variable.numpy() for variable in variables]

    def copy(self, features: Any, labels: Any, sample_weights: Any, mode: str) -> Copy:
        is_training = mode == ModeKeys.TRAIN
        with keras.saving.custom_object_scope(self._custom_objects):
            model = self._clone()
            inputs = self._inputs(features)
            outputs = model(inputs, training=is_training)
            names = self._output_names(outputs)
            predictions = dict(zip(names, tf.nest.flatten(outputs), strict=True))
            copy = Copy(
                [each.value for each in model.trainable_weights],
                [each.value for each in model.non_trainable_weights],
                predictions,
            )
            if mode == ModeKeys.PREDICT:
                return copy
            arguments = _rebuilt(self._compile_config)
            if not is_training:  # Checkpoints need not have its variables.
                arguments["optimizer"] = None
            model.compile(**arguments)

            def like_outputs(what: str, given: Any) -> Any:
                return tf.nest.pack_sequence_as(outputs, in_order(what, given, names))

            if labels is not None:
                labels = like_outputs("labels", labels)
            if sample_weights is not None:
                is_shared = not tf.nest.is_nested(sample_weights)
                sample_weights = (
                    as_tensors(sample_weights)
                    if is_shared
                    else like_outputs("sample_weights", sample_weights)
                )
            copy.loss = model.compute_loss(inputs, labels, outputs, sample_weights, is_training)
            if is_training:
                pairs = zip(self._model.trainable_weights, model.trainable_weights, strict=False)
                tf_internals.copy_decay_exclusions(self._model.optimizer, model.optimizer, pairs)
                # Keras has already divided the loss between replicas.
                loss, step = model.optimizer.scale_loss(copy.loss), v1.train.get_global_step()
                copy.train_op = optimizers.minimize(
                    model.optimizer, loss, model.trainable_weights, step, False
                )
            else:
                results = model.compute_metrics(inputs, labels, outputs, sample_weights)
                # The estimator runs Keras 3's updates by itself.
                copy.metrics = {k: (v, tf.no_op()) for k, v in results.items() if k != "loss"}
        return copy

    def _clone(self) -> Any:
        clone = _rebuilt(self._config)
        is_sequential = isinstance(clone, keras.Sequential)
        if is_sequential and not clone.built and len(getattr(self._model, "inputs", ())) == 1:
            clone.build(self._model.inputs[0].shape)  # A call would use the batch's own size.
        if not isinstance(clone, keras.Sequential | keras.Function):
            freeze_like(self._model, clone)
        return clone

    def _inputs(self, features: Any) -> Any:
        model = self._model
        if isinstance(model, keras.Function):
            names = [each.name for each in model.inputs]
            keys = sorted(model.input) if isinstance(model.input, Mapping) else ()
            return tf.nest.pack_sequence_as(
                model.input, in_order("features", features, names, keys)
            )
        if isinstance(model, keras.Sequential) and len(getattr(model, "inputs", ())) == 1:
            return in_order("features", features, [model.inputs[0].name])[0]
        return for_subclass(features)

    def _output_names(self, outputs: Any) -> list[str]:
        model, count = self._model, len(tf.nest.flatten(outputs))
        if isinstance(outputs, Mapping) and len(outputs) == count:
            return sorted(outputs)
        names = getattr(model, "output_names", ())
        if isinstance(model, keras.Sequential):
            names = [model.layers[-1].name]
        return list(names) if len(set(names)) == count else numbered("output", count)


def _rebuilt(config: dict[str, Any]) -> Any:
    try:
        # The config is of a model in this process, so its lambdas are the program's own code.
        return keras.saving.deserialize_keras_object(deepcopy(config), safe_mode=False)
    except TypeError as error:
        if missing := re.search(r"Could not locate (\w+ '[^']+')", str(error)):
            raise UsageError(
                f"An estimator copies the model from its config, which names the {missing[1]}. "
                "Pass that in model_to_estimator's custom_objects."
            ) from error
        raise


def _own_objects(layers: list[Any], loss: Any) -> dict[str, Any]:
    """The program's classes of layer, and its losses, by the names that a config has for them."""
    losses = filter(callable, tf.nest.flatten(loss))
    found = [
        *map(type, layers),
        *(each if inspect.isfunction(each) else type(each) for each in losses),
    ]
    return {each.__name__: each for each in found if not each.__module__.startswith("keras.")}


def _name_lambdas(config: Any, layers: list[Any]) -> dict[str, Any]:
    """Has `config` name each `Lambda`'s function, since a copy of its code has no globals."""
    by_name = collections.defaultdict(list)
    for layer in layers:
        if type(layer) is keras.layers.Lambda:
            by_name[layer.name].append(layer.function)
    functions = {}
    for settings in _lambda_configs(config):
        if len(by_name[settings["name"]]) == 1:
            settings["function"] = f"function of {settings['name']}"
            (functions[settings["function"]],) = by_name[settings["name"]]
    return functions


def _lambda_configs(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and config.get("class_name") == "Lambda":
        yield config["config"]
    elif isinstance(config, dict | list):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _lambda_configs(part)
