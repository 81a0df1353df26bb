"""The interface of a head, and the `EstimatorSpec` that follows from it."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.canned import optimizers
from tpu_trainer.canned.keys import MetricKeys
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator import export
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.specs import EstimatorSpec

SUM = "sum"
SUM_OVER_BATCH_SIZE = "sum_over_batch_size"
DEFAULT_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
PREDICT_SIGNATURE = "predict"

Losses = Sequence[Any] | None


class Head(abc.ABC):
    """The end of a model: from logits and labels to a loss, predictions and metrics.

    A subclass defines the abstract members, which also work eagerly. For example:

        def model_fn(features, labels, mode):
            model = tf.keras.layers.Dense(head.logits_dimension)
            return head.create_estimator_spec(
                features, mode, model(features["x"]), labels,
                optimizer=tf.keras.optimizers.legacy.Adam(),
                trainable_variables=model.trainable_variables,
            )
    """

    @property
    @abc.abstractmethod
    def name(self) -> str | None:
        """What its metrics and summaries end with, and its key in a `MultiHead`."""

    @property
    @abc.abstractmethod
    def logits_dimension(self) -> int:
        """The size of the last dimension of its logits."""

    @property
    @abc.abstractmethod
    def loss_reduction(self) -> str:
        """How the examples' losses are combined."""

    @abc.abstractmethod
    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Any = None,
        mode: str | None = None,
        regularization_losses: Losses = None,
    ) -> tf.Tensor:
        """The scalar training loss, with `regularization_losses` added."""

    @abc.abstractmethod
    def predictions(self, logits: Any, keys: Sequence[str] | None = None) -> dict[Any, Any]:
        """The predictions named by `keys`, or all of them."""

    @abc.abstractmethod
    def metrics(self, regularization_losses: Losses = None) -> dict[str, Any]:
        """New tf-keras metrics, by name."""

    @abc.abstractmethod
    def update_metrics(
        self,
        eval_metrics: dict[str, Any],
        features: Any,
        logits: Any,
        labels: Any,
        regularization_losses: Losses = None,
    ) -> dict[str, Any]:
        """Adds a batch to the metrics that `metrics` made, and returns them."""

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        trainable_variables: Sequence[Any] | None = None,
        train_op_fn: Callable[[tf.Tensor], Any] | None = None,
        update_ops: Sequence[Any] | None = None,
        regularization_losses: Losses = None,
    ) -> EstimatorSpec:
        """Returns what a `model_fn` returns.

        Args:
            features: The batch's features, among which are any weights.
            mode: One of `ModeKeys`.
            logits: Of shape `[D0, ..., DN, logits_dimension]`.
            labels: Needed for training and evaluation.
            optimizer: Minimizes the loss. Training needs either this or `train_op_fn`.
            trainable_variables: What `optimizer` updates. A Keras optimizer needs them.
            train_op_fn: Takes the loss, and returns the training op.
            update_ops: More ops for each training step, such as batch normalization's.
            regularization_losses: Scalars to add to the loss.
        """
        # Subclasses of the original's heads override this in place of the public method.
        if override := getattr(self, "_create_tpu_estimator_spec", None):
            spec: EstimatorSpec = override(
                features=features, mode=mode, logits=logits, labels=labels, optimizer=optimizer,
                trainable_variables=trainable_variables, train_op_fn=train_op_fn,
                update_ops=update_ops, regularization_losses=regularization_losses,
            ).as_estimator_spec()  # fmt: skip
            return spec
        if mode not in (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT):
            raise UsageError(f"mode must be one of ModeKeys; received {mode!r}.")
        with v1.name_scope(self.name or "head"):
            predictions = self.predictions(logits)
            if mode == ModeKeys.PREDICT:
                outputs = self._export_outputs(features, logits, predictions)
                return EstimatorSpec(mode, predictions, export_outputs=outputs)
            loss = self.loss(labels, logits, features, mode, regularization_losses)
            if mode == ModeKeys.EVAL:
                metrics = self.update_metrics(
                    self.metrics(regularization_losses), features, logits, labels,
                    regularization_losses=regularization_losses,
                )  # fmt: skip
                return EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)
            self._summarize(features, logits, labels)
            with self._optimizer_scope():
                train_op = self._train_op(loss, optimizer, trainable_variables, train_op_fn)
            if updates := self._update_ops(update_ops):
                train_op = tf.group(train_op, *updates)
        self._scalar_summary(MetricKeys.LOSS, loss)
        if regularization_losses:
            self._scalar_summary(MetricKeys.LOSS_REGULARIZATION, tf.add_n(regularization_losses))
        return EstimatorSpec(mode, predictions, loss, train_op)

    def _train_op(
        self,
        loss: tf.Tensor,
        optimizer: Any,
        variables: Sequence[Any] | None,
        train_op_fn: Callable[[tf.Tensor], Any] | None,
    ) -> Any:
        if (optimizer is None) == (train_op_fn is None):
            raise UsageError(
                "Training needs exactly one of optimizer and train_op_fn; received "
                f"{optimizer!r} and {train_op_fn!r}."
            )
        if train_op_fn is not None:
            return train_op_fn(loss)
        # A program tells a tf-keras optimizer itself, by `optimizer.iterations = global_step`.
        step = None if hasattr(optimizer, "get_updates") else v1.train.get_global_step()
        return optimizers.minimize(optimizer, loss, variables, step, is_mean(self.loss_reduction))

    def _update_ops(self, given: Sequence[Any] | None) -> list[Any]:
        return list(given or ())

    def _export_outputs(
        self, features: Any, logits: Any, predictions: dict[Any, Any]
    ) -> dict[str, Any]:
        output = export.PredictOutput(predictions)
        return {DEFAULT_SIGNATURE: output, PREDICT_SIGNATURE: output}

    def _optimizer_scope(self) -> contextlib.AbstractContextManager[Any]:
        return optimizers.training_scope()

    def _summarize(self, features: Any, logits: Any, labels: Any) -> None:  # noqa: B027
        """Adds any summaries of training other than the loss."""

    def _scalar_summary(self, key: str, value: tf.Tensor) -> None:
        with v1.get_default_graph().name_scope(None):
            v1.summary.scalar(self._key(key), value)

    def _key(self, key: str) -> str:
        return f"{key}/{self.name}" if self.name else key


def is_mean(loss_reduction: str) -> bool:
    return loss_reduction not in (SUM, v1.losses.Reduction.SUM)


def regularized(loss: tf.Tensor, regularization_losses: Losses) -> tf.Tensor:
    return loss + tf.add_n(regularization_losses) if regularization_losses else loss
