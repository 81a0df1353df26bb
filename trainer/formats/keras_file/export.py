"""`export_keras_model`."""

import contextlib
import dataclasses
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.checkpoints import bundle, check_shapes
from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.engine import Trace
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.formats import comparison, new_files
from tpu_trainer.formats.comparison import Array
from tpu_trainer.formats.keras_file import calls

_MOST_REASON_CHARACTERS = 300


@dataclasses.dataclass(frozen=True)
class KerasFile:
    """What `export_keras_model` wrote.

    Attributes:
        path: The file.
        largest_difference: Between the outputs of the model that is loaded from it and those of
            the model in the estimator's graph, on sample inputs.
        inputs: The features that the model takes, such as `features['image']`. None if `model_fn`
            prepares them first, which whoever uses the file must then do too.
        outputs: How the estimator's predictions follow from the model's outputs, where that is
            simple, such as `predictions['probabilities'] = softmax(outputs)`.
        custom_objects: The classes and functions that must be registered before it is loaded.
    """

    path: str
    largest_difference: float
    inputs: list[str] | None
    outputs: list[str]
    custom_objects: list[str]


@dataclasses.dataclass(frozen=True)
class _Restored:
    """What the model in the graph has, and gives, once the checkpoint is restored."""

    config: dict[str, Any]  # As Keras serializes the model.
    weights: list[Array]
    args: tuple[Any, ...]  # Those of `model_fn`'s call, with samples in place of the tensors.
    kwargs: Mapping[str, Any]
    outputs: Any


def export_keras_model(
    estimator: Estimator,
    serving_input_receiver_fn: Callable[[], Any],
    path: str | os.PathLike[str],
    checkpoint_path: str | os.PathLike[str] | None = None,
) -> KerasFile:
    """Saves the Keras 3 model that `model_fn` predicts with, holding a checkpoint's weights.

    A subclassed model may have a method `as_functional()`, which returns an equivalent model of
    Keras's own layers with the same weights. That is saved in its place, and loads anywhere.

    Example:
        export_keras_model(estimator, serving_input_receiver_fn, "model.keras")
        model = keras.saving.load_model("model.keras")

    Args:
        estimator: Its `model_fn` is called once, in `PREDICT` mode.
        serving_input_receiver_fn: Gives the features for that call.
        path: The file to write, which must end in `.keras` and not exist.
        checkpoint_path: Defaults to the latest.

    Raises:
        UnsupportedError: If the predictions do not come from one model, or Keras cannot save it.
        TrainerError: If the outputs differ on sample inputs. Nothing is written then.
    """
    path = os.fspath(path)
    folder, name = os.path.split(path)
    if not name.endswith(".keras"):
        raise UsageError(f"A Keras file's name must end in .keras; received {path!r}.")
    checkpoint = checkpoint_path or estimator.latest_checkpoint()
    if checkpoint is None:
        raise UsageError(f"Could not find a trained model in {estimator.model_dir}. Train first.")

    with Trace(estimator.config.tf_random_seed).building():
        v1.train.create_global_step()
        features = serving_input_receiver_fn().features
        with calls.recording() as recorded:
            spec = estimator.model_fn(features, None, ModeKeys.PREDICT, estimator.config)
        call = calls.the_predicting_call(recorded, spec.predictions)
        restored = _restore(call, spec.scaffold, os.fspath(checkpoint))

    with new_files.drafting(folder, [name]) as draft, tf_internals.eager(), tf.device("CPU:0"):
        found = _save_and_load(call.model, restored, os.path.join(draft, name))
        difference = comparison.check_outputs(
            _by_position(found),
            _by_position(restored.outputs),
            "The Keras file",
            is_half_precision=_has_half_precision(call.model),
        )
        custom_objects = _custom_objects(os.path.join(draft, name))
    inputs, outputs = call.features_taken(features), call.predictions_given(spec.predictions)
    if (count := sum(each.model is call.model for each in recorded)) > 1:
        logger.warning("model_fn calls the model %d times, and the file is one call.", count)
        inputs, outputs = None, []
    written = KerasFile(path, difference, inputs, outputs, custom_objects)
    _explain(written)
    return written


def _restore(call: calls.Call, scaffold: v1.train.Scaffold, checkpoint: str) -> _Restored:
    generator = np.random.default_rng(0)

    def sample(argument: Any) -> Any:
        if not tf.is_tensor(argument):
            return argument
        if not tf.is_symbolic_tensor(argument):
            raise UnsupportedError(
                f"A Keras file is checked on dense inputs; the model {call.model.name!r} is called "
                f"on a {type(argument).__name__}. Pad it first, or use the SavedModel."
            )
        return comparison.sample(argument, generator)

    # A new call, since model_fn's own may be inside a function, where it cannot be fed.
    args, kwargs = tf.nest.map_structure(sample, (call.args, call.kwargs))
    outputs = _call(call.model, args, kwargs)
    weights = [weight.value for weight in call.model.weights]
    local_init_op = scaffold.local_init_op or v1.train.Scaffold.default_local_init_op()
    if scaffold.saver is None:
        check_shapes(checkpoint, {each.op.name: each.shape for each in v1.global_variables()})
    saver = scaffold.saver or v1.train.Saver()
    on_cpu = v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    with v1.Session(config=on_cpu) as session, bundle.readable(checkpoint) as source:
        saver.restore(session, source)
        session.run(local_init_op)
        # A layer may hold a tensor of the graph, such as the size of its vocabulary.
        with _explaining_failure(call.model), tf_internals.tensors_as_arrays(session):
            config = keras.saving.serialize_keras_object(call.model)
        _check_has_vocabularies(config)
        return _Restored(config, session.run(weights), args, kwargs, session.run(outputs))


def _has_half_precision(layer: keras.Layer) -> bool:
    inner = layer.layers if isinstance(layer, keras.Model) else ()
    return layer.compute_dtype in ("float16", "bfloat16") or any(map(_has_half_precision, inner))


def _check_has_vocabularies(config: Mapping[str, Any]) -> None:
    """Sample inputs are unknown words, so they would not show that a vocabulary was lost."""
    entries = dict(keras.tree.flatten_with_path(config))
    for (*layer, key), value in entries.items():
        if key == "vocabulary" and value is None:
            raise UnsupportedError(
                "A lookup layer can be saved only if its constructor is given the vocabulary; "
                f"{entries.get((*layer, 'name'))!r} gets its own later. Pass vocabulary=."
            )


def _save_and_load(traced: keras.Model, restored: _Restored, path: str) -> Any:
    """Returns the outputs of the model that a plain `load_model` gives."""
    own_class = {keras.saving.get_registered_name(type(traced)): type(traced)}
    with _explaining_failure(traced):
        # Keras saves only live variables, so a copy of the model takes the values.
        model = keras.saving.deserialize_keras_object(restored.config, own_class)
        _call(model, restored.args, restored.kwargs)  # A subclass may build its layers only now.
        model.set_weights(restored.weights)
        if hasattr(model, "as_functional"):
            model = model.as_functional()
        model.save(path)
        return _call(keras.saving.load_model(path), restored.args, restored.kwargs)


@contextlib.contextmanager
def _explaining_failure(model: keras.Model) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # The user's own classes run here.
        raise UnsupportedError(
            f"Keras must be able to save and load the model {model.name!r}; it cannot "
            f"({_reason(error)}). Give each class of your own a get_config and "
            "@keras.saving.register_keras_serializable(), and use no Lambda of a lambda."
        ) from error


def _call(model: keras.Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = tf.nest.map_structure(
        lambda value: tf.constant(value) if isinstance(value, np.ndarray) else value, (args, kwargs)
    )
    return model(*args, **kwargs)


def _by_position(outputs: Any) -> dict[str, Array]:
    return {f"output {n}": np.asarray(value) for n, value in enumerate(tf.nest.flatten(outputs))}


def _reason(error: BaseException) -> str:
    """The first sentence of the innermost error. Keras wraps each in the whole configuration."""
    while error.__context__ is not None:
        error = error.__context__
    return re.split(r"\.\s|\n", str(error).strip())[0][:_MOST_REASON_CHARACTERS]


def _custom_objects(path: str) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        mentioned = keras.tree.flatten(json.loads(archive.read("config.json")))
    return sorted(keras.saving.get_custom_objects().keys() & set(mentioned))


def _explain(written: KerasFile) -> None:
    logger.info(
        "Wrote %s. Its outputs are within %.1e of the estimator's.",
        written.path,
        written.largest_difference,
    )
    if written.inputs is None:
        logger.warning(
            "model_fn prepares the model's inputs, and the file does not: give it inputs that are "
            "prepared in the same way."
        )
    else:
        logger.info("The model takes %s.", ", ".join(written.inputs))
    if written.outputs:
        logger.info("In model_fn, %s.", " and ".join(written.outputs))
    else:
        logger.warning("model_fn works on the model's outputs to predict, and the file does not.")
    if written.custom_objects:
        logger.warning(
            "Before load_model, import the code that registers %s.",
            ", ".join(written.custom_objects),
        )
