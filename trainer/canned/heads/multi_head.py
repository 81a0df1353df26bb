"""A head made of several, for a model with several objectives."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tpu_trainer.canned.heads import checks
from tpu_trainer.canned.heads.base import (
    DEFAULT_SIGNATURE,
    PREDICT_SIGNATURE,
    Head,
    Losses,
    regularized,
)
from tpu_trainer.canned.keys import MetricKeys
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator import export
from tpu_trainer.estimator.modes import ModeKeys


class MultiHead(Head):
    """Trains on the weighted sum of its heads' losses.

    Labels are a dictionary by head name. So are logits, or else one tensor that is split along its
    last dimension. Predictions are keyed by `(head name, key)`.

    Args:
        heads: Named heads, which to be trained must have one `loss_reduction`. The first gives the
            default signature.
        head_weights: A weight for each head's loss. By default all are 1.
    """

    def __init__(self, heads: Sequence[Head], head_weights: Sequence[float] | None = None) -> None:
        self._heads = {head.name: head for head in heads or () if head.name}
        if not heads or len(self._heads) != len(heads):
            names = [head.name for head in heads or ()]
            raise UsageError(
                f"heads must be one or more, each with its own name; received {names}."
            )
        if head_weights and len(head_weights) != len(heads):
            raise UsageError(
                f"head_weights must have a weight for each of the {len(heads)} heads; received "
                f"{head_weights}."
            )
        self._penalty_key = f"{MetricKeys.LOSS_REGULARIZATION}/{self.name}"
        self._head_weights = tuple(head_weights or [1.0] * len(heads))

    @property
    def name(self) -> str:
        return "_".join(self._heads)

    @property
    def logits_dimension(self) -> int:
        return sum(head.logits_dimension for head in self._heads.values())

    @property
    def loss_reduction(self) -> str:
        reductions = [head.loss_reduction for head in self._heads.values()]
        if len(set(reductions)) > 1:
            raise UsageError(
                f"To train, heads must have one loss_reduction; received {reductions}."
            )
        return str(reductions[0])

    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Any = None,
        mode: str | None = None,
        regularization_losses: Losses = None,
    ) -> tf.Tensor:
        losses = self._losses(features, logits, labels, mode).values()
        weighted = [loss * weight for loss, weight in zip(losses, self._head_weights, strict=True)]
        return regularized(tf.add_n(weighted), regularization_losses)

    def predictions(self, logits: Any, keys: Sequence[Any] | None = None) -> dict[Any, Any]:
        return {
            (name, key): value
            for name, own in self._split(logits).items()
            for key, value in self._heads[name].predictions(own).items()
            if not keys or key in keys or (name, key) in keys
        }

    def metrics(self, regularization_losses: Losses = None) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for name, head in self._heads.items():
            metrics |= head.metrics() | {_loss_key(name): tf_keras.metrics.Mean()}
        if regularization_losses is not None:
            metrics[self._penalty_key] = tf_keras.metrics.Mean()
        return metrics

    def update_metrics(
        self,
        eval_metrics: dict[str, Any],
        features: Any,
        logits: Any,
        labels: Any,
        regularization_losses: Losses = None,
    ) -> dict[str, Any]:
        logits = self._split(logits)
        for key, loss in self._losses(features, logits, labels, ModeKeys.EVAL).items():
            eval_metrics[key].update_state(loss)
        for name, head in self._heads.items():
            head.update_metrics(eval_metrics, features, logits[name], labels[name])
        if regularization_losses is not None:
            total = regularized(tf.constant(0.0), regularization_losses)
            eval_metrics[self._penalty_key].update_state(total)
        return eval_metrics

    def _export_outputs(
        self, features: Any, logits: Any, predictions: dict[Any, Any]
    ) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name, own in self._split(logits).items():
            spec = self._heads[name].create_estimator_spec(features, ModeKeys.PREDICT, own)
            outputs.setdefault(DEFAULT_SIGNATURE, spec.export_outputs[DEFAULT_SIGNATURE])
            for key, output in spec.export_outputs.items():
                outputs[name if key == DEFAULT_SIGNATURE else f"{name}/{key}"] = output
            merged |= {f"{name}/{key}": value for key, value in spec.predictions.items()}
        return outputs | {PREDICT_SIGNATURE: export.PredictOutput(merged)}

    def _summarize(self, features: Any, logits: Any, labels: Any) -> None:
        # Each spec has its head's summaries. It also takes a training scope, as the original's
        # did, which old checkpoints show: two heads leave the optimizer in "training_2".
        for name, own in self._split(logits).items():
            self._heads[name].create_estimator_spec(
                features, ModeKeys.TRAIN, own, labels[name], train_op_fn=lambda _: tf.no_op()
            )

    def _key(self, key: str) -> str:
        return key

    def _losses(self, features: Any, logits: Any, labels: Any, mode: str | None) -> dict[str, Any]:
        self._check_has_every_head("labels", labels)
        return {
            _loss_key(name): self._heads[name].loss(labels[name], own, features, mode)
            for name, own in self._split(logits).items()
        }

    def _split(self, logits: Any) -> dict[str, Any]:
        if isinstance(logits, Mapping):
            self._check_has_every_head("logits", logits)
            return {name: logits[name] for name in self._heads}
        logits = checks.logits_of_width(logits, self.logits_dimension)
        widths = [head.logits_dimension for head in self._heads.values()]
        return dict(zip(self._heads, tf.split(logits, widths, axis=-1), strict=True))

    def _check_has_every_head(self, what: str, given: Any) -> None:
        if not isinstance(given, Mapping) or not given.keys() >= self._heads.keys():
            received = list(given) if isinstance(given, Mapping) else given
            raise UsageError(
                f"{what} must be a dictionary with the keys {list(self._heads)}; received "
                f"{received!r}."
            )


def _loss_key(name: str) -> str:
    return f"{MetricKeys.LOSS}/{name}"
