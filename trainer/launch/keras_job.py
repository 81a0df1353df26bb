"""Wraps a compiled Keras model and its datasets in an `Estimator`, for `TFTrainer`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.specs import EstimatorSpec, Hook

Config = Mapping[str, Any]


@dataclasses.dataclass
class KerasJob:
    """One worker's side of a `TFTrainer`. It can be pickled until it is first used."""

    model_creator: Callable[[Config], Any]
    data_creator: Callable[[Config], tuple[tf.data.Dataset, tf.data.Dataset]]
    config: Config
    model_dir: str

    @functools.cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._model_fn, config=BaseRunConfig(self.model_dir))

    @functools.cached_property
    def _from_tf_keras(self) -> Estimator | None:
        """None for a Keras 3 model, which needs no help to train in a graph."""
        with tf_internals.eager(), tf_internals.fresh_keras_state(None):
            model = self.model_creator(self.config)
            if isinstance(model, keras.Model) or not getattr(model, "optimizer", None):
                return None
            from tpu_trainer.canned import model_to_estimator  # It loads tf-keras, which is slow.

            return model_to_estimator(model, model_dir=self.model_dir)

    @functools.cached_property
    def _reader(self) -> "_MetricsReader":
        return _MetricsReader()

    def train(self, max_steps: int | None) -> dict[str, float]:
        """Trains, and returns the metrics over the chief's shard of those steps."""
        self._estimator.train(self._input_fn, [self._reader], max_steps=max_steps)
        return self._reader.values

    def validate(self, steps: int | None) -> dict[str, float]:
        if not self._estimator.workers.is_chief:
            return {}
        scores = self._estimator.evaluate(self._input_fn, steps)
        return {k.removeprefix("keras/"): float(v) for k, v in scores.items() if "keras/" in k}

    def _input_fn(self, mode: str, input_context: Any = None) -> tf.data.Dataset:
        """As under `fit`, the dataset's batches are global, and each worker takes a shard."""
        index = input_context.input_pipeline_id if input_context else 0
        count = input_context.num_input_pipelines if input_context else 1

        def rows_of(*batch: Any) -> tf.Tensor:
            return tf.shape(tf.nest.flatten(batch)[0])[0]

        def take_shard(*batch: Any) -> dict[str, Any]:
            own = tf.nest.map_structure(lambda each: each[index::count], batch)
            shard_weight = tf.cast(rows_of(own) * count / rows_of(batch), tf.float32)
            return {"batch": own, "rows": rows_of(own), "shard_weight": shard_weight}

        plain = tf.autograph.experimental.do_not_convert
        dataset = self.data_creator(self.config)[mode != ModeKeys.TRAIN]
        return dataset.filter(plain(lambda *batch: rows_of(batch) >= count)).map(plain(take_shard))

    def _model_fn(self, features: Mapping[str, Any], mode: str) -> EstimatorSpec:
        if self._from_tf_keras:
            return self._tf_keras_spec(self._from_tf_keras, features, mode)
        model, training = self.model_creator(self.config), mode == ModeKeys.TRAIN
        if not isinstance(model, keras.Model) or not model.compiled:
            raise UsageError(
                f"model_creator must return a compiled Keras 3 or tf-keras model; received "
                f"{model!r}. Call its compile."
            )
        x, y, weights = keras.utils.unpack_x_y_sample_weight(features["batch"])
        outputs = model(x, training=training)
        loss = model.compute_loss(x, y, outputs, weights, training=training)
        mean_loss = keras.metrics.Mean("mean_loss")
        mean_loss.update_state(loss, features["rows"])
        values = {**model.compute_metrics(x, y, outputs, weights), "loss": mean_loss.result()}
        values = {name: tf.convert_to_tensor(value) for name, value in values.items()}
        self._reader.tensors = values
        if not training:
            metrics = {f"keras/{name}": (value, tf.no_op()) for name, value in values.items()}
            return EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        variables = model.trainable_weights
        gradients = tf.gradients(
            loss * features["shard_weight"], [each.value for each in variables]
        )
        model.optimizer.apply(gradients, variables)
        return EstimatorSpec(mode, loss=loss, train_op=tf.no_op())

    def _tf_keras_spec(
        self, source: Estimator, features: Mapping[str, Any], mode: str
    ) -> EstimatorSpec:
        """As under tf-keras's `fit`, the workers' shards weigh the same, whatever their sizes."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(features["batch"])
        inputs = x if weights is None else {"features": x, "sample_weights": weights}
        spec = source.model_fn(inputs, y, mode, self._estimator.config)
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        mean_loss = keras.metrics.Mean("mean_loss")
        mean_loss.update_state(spec.loss * replicas, features["rows"])
        if mode == ModeKeys.TRAIN:
            # Reading such a metric sums across workers, which only a step can do.
            latest = {name: _local_scalar() for name in spec.eval_metric_ops}
            updates = [latest[name].assign(new) for name, (_, new) in spec.eval_metric_ops.items()]
            self._reader.tensors = {**latest, "loss": mean_loss.result()}
            train_op = tf.group(spec.train_op, updates)
            return EstimatorSpec(mode, loss=spec.loss, train_op=train_op, scaffold=spec.scaffold)
        metrics = {**spec.eval_metric_ops, "loss": (mean_loss.result(), tf.no_op())}
        metrics = {f"keras/{name}": metric for name, metric in metrics.items()}
        return EstimatorSpec(mode, loss=spec.loss, eval_metric_ops=metrics, scaffold=spec.scaffold)

    def model(self) -> Any:
        """A new model, with the latest checkpoint's weights if there is a checkpoint."""
        # So that its variable names match the traced model's.
        with tf_internals.fresh_keras_state(None):
            model = self.model_creator(self.config)
            if not model.built:
                first = next(iter(self.data_creator(self.config)[0]))
                model(keras.utils.unpack_x_y_sample_weight(first)[0])
        if checkpoint := checkpoints.latest_checkpoint(self.model_dir):
            with bundle.readable(checkpoint) as source:
                if not isinstance(model, keras.Model):
                    tf.train.Checkpoint(model).read(source).expect_partial()
                    return model
                reader, seen = tf.train.load_checkpoint(source), collections.Counter[str]()
                for weight in model.weights:  # A graph adds a suffix to repeated names.
                    name, again = weight.path, seen[weight.path]
                    weight.assign(reader.get_tensor(f"{name}_{again}" if again else name))
                    seen[name] += 1
        return model


def _local_scalar() -> tf.Variable:
    return tf.compat.v1.Variable(
        0.0,
        trainable=False,
        collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


class _MetricsReader(Hook):
    def __init__(self) -> None:
        self.tensors: dict[str, tf.Tensor] = {}
        self.values: dict[str, float] = {}

    def end(self, session: Any) -> None:
        self.values = {name: float(value) for name, value in session.run(self.tensors).items()}
