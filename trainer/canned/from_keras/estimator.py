"""The estimator around a Keras model, which starts from that model's weights."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_keras

from tpu_trainer.canned.from_keras.interface import Copy, check_has_keys
from tpu_trainer.canned.from_keras.keras3_model import Keras3Model
from tpu_trainer.canned.from_keras.tf_keras_model import TfKerasModel
from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.estimator import export
from tpu_trainer.estimator.estimator import Estimator, Path
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.specs import EstimatorSpec


def model_to_estimator(
    keras_model: Any = None,
    keras_model_path: Path | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    model_dir: Path | None = None,
    config: BaseRunConfig | None = None,
    checkpoint_format: str | None = "checkpoint",
    metric_names_map: Mapping[str, str] | None = None,
    export_outputs: Mapping[str, Any] | None = None,
    use_v2_estimator: bool = True,
) -> Estimator:
    """Returns an estimator that trains a copy of a compiled model, from its present weights.

    Features and labels are tensors, lists in the model's order, or dictionaries by its input and
    output names. To weigh examples, make features `{"features": ..., "sample_weights": ...}`.

        model.compile("adam", "mse")
        model_to_estimator(model, model_dir="/tmp/model").train(input_fn, steps=1000)

    Args:
        keras_model: A tf-keras or Keras 3 model. Training does not change it.
        keras_model_path: Or else where a tf-keras model is saved.
        custom_objects: The model's own classes and functions, by name.
        model_dir, config: As for `Estimator`. A checkpoint there overrides the model's weights.
        checkpoint_format: For tf-keras, "checkpoint" keys variables as `model.load_weights` reads
            them, and "saver" by their names. Keras 3's are always keyed by name.
        metric_names_map: New names for the model's metrics.
        export_outputs: For any of the model's outputs, the `ExportOutput` class of a signature.
        use_v2_estimator: Has no effect. tf-keras passes it.
    """
    if (keras_model is None) == (keras_model_path is None):
        raise UsageError(
            "Exactly one of keras_model and keras_model_path must be set; received "
            f"{keras_model!r} and {keras_model_path!r}."
        )
    if checkpoint_format not in (None, "checkpoint", "saver"):
        raise UsageError(
            f"checkpoint_format must be 'checkpoint' or 'saver'; received {checkpoint_format!r}."
        )
    if keras_model is None:
        keras_model = tf_keras.models.load_model(keras_model_path, custom_objects)
    if not getattr(keras_model, "optimizer", None):
        raise UsageError(
            f"keras_model must be a Keras model, compiled with an optimizer; received "
            f"{keras_model!r}. Call its compile first."
        )
    _check_can_be_copied(keras_model)
    source = (
        Keras3Model(keras_model, custom_objects or {})
        if isinstance(keras_model, keras.Model)
        else TfKerasModel(keras_model, custom_objects or {}, checkpoint_format != "saver")
    )
    trainable = source.values(keras_model.trainable_weights) if keras_model.built else []
    frozen = source.values(keras_model.non_trainable_weights) if keras_model.built else []

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> EstimatorSpec:
        sample_weights = None
        if isinstance(features, Mapping) and features.keys() == {"features", "sample_weights"}:
            features, sample_weights = features["features"], features["sample_weights"]
        copy = source.copy(features, labels, sample_weights, mode)
        scaffold = v1.train.Scaffold(
            init_fn=_weight_loader(copy, trainable, frozen), saver=_saver(copy, config)
        )
        metrics = _renamed(copy.metrics, metric_names_map) if mode != ModeKeys.PREDICT else None
        outputs = _signatures(copy, export_outputs or {}) if mode == ModeKeys.PREDICT else None
        return EstimatorSpec(
            mode, copy.predictions, copy.loss, copy.train_op, metrics, outputs, scaffold=scaffold
        )

    return _KerasEstimator(model_fn, model_dir, config)


class _KerasEstimator(Estimator):
    def _checkpoint_to_export(self) -> str | None:
        """Before any training, an export has the weights that the Keras model had."""
        return self.latest_checkpoint()


def _weight_loader(copy: Copy, trainable: list[Any], frozen: list[Any]) -> Any:
    """Returns a `Scaffold`'s `init_fn`, or None for a model that had not been built."""
    if not trainable and not frozen:
        return None

    def load(scaffold: Any, session: Any) -> None:
        feeds = {}
        for variables, values in ((copy.trainable, trainable), (copy.frozen, frozen)):
            shapes, wanted = (
                [tuple(v.shape.as_list()) for v in variables],
                [v.shape for v in values],
            )
            if shapes != wanted:
                raise UsageError(
                    f"The model's copy must have weights of the shapes {wanted}; on this input it "
                    f"has {shapes}. Check the features' shapes, and that get_config describes the "
                    "whole model."
                )
            for variable, value in zip(variables, values, strict=True):
                feeds[variable.initializer.inputs[1]] = value
        session.run([each.initializer for each in (*copy.trainable, *copy.frozen)], feeds)

    return load


def _saver(copy: Copy, config: Any) -> v1.train.Saver | None:
    if copy.saveables is None:
        return None
    return v1.train.Saver(
        copy.saveables,
        max_to_keep=config.keep_checkpoint_max,
        keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
        save_relative_paths=True,
    )


def _renamed(metrics: dict[str, Any], names: Mapping[str, str] | None) -> dict[str, Any]:
    names = names or {}
    if not names.keys() <= metrics.keys():
        raise UsageError(
            f"metric_names_map's keys must be among {list(metrics)}; received {list(names)}."
        )
    return {names.get(name, name): metric for name, metric in metrics.items()}


def _signatures(copy: Copy, kinds: Mapping[str, Any]) -> dict[str, Any]:
    check_has_keys("For export_outputs, the model's outputs", copy.predictions, kinds)
    default = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    chosen = {name: kind(copy.predictions[name]) for name, kind in kinds.items()}
    return {default: export.PredictOutput(copy.predictions)} | chosen


def _check_can_be_copied(model: Any) -> None:
    """A copy is made from the model's config and weights. Refuses state that is in neither."""
    for layer in tf_internals.keras_layers(model):
        if hasattr(layer, "get_vocabulary") and layer.get_config().get("vocabulary") is None:
            raise UnsupportedError(
                f"A lookup layer must be given its vocabulary; {layer.name} was not. Make it again "
                "with vocabulary=layer.get_vocabulary()."
            )
        is_metric = isinstance(layer, tf_keras.metrics.Metric)
        if not model.built and layer.built and not is_metric and layer.weights:
            raise UsageError(
                f"A model that holds weights must be built; {layer.name} has some, and "
                f"{model.name} is not built. Give it an input shape, or call it on a batch."
            )
