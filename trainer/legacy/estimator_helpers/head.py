"""The base class that a library's own head had in TensorFlow 1."""

from typing import Any

from tpu_trainer.common.errors import UsageError


class HeadV1:
    """A subclass defines `name`, `logits_dimension`, `create_loss` and its spec."""

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Any = None,
        regularization_losses: Any = None,
    ) -> Any:
        create = getattr(self, "_create_tpu_estimator_spec", None)
        if create is None:
            raise UsageError(f"A head must define create_estimator_spec; {self!r} does not.")
        spec = create(features, mode, logits, labels, optimizer, train_op_fn, regularization_losses)
        return spec.as_estimator_spec()
