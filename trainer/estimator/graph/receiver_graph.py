"""Traces a `model_fn` on placeholders, as an export and a predictor do."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator import specs
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.modes import ModeKeys


def trace_with_receiver(
    model: Model, extra_params: Mapping[str, Any], mode: str, receiver_fn: Callable[[], Any]
) -> tuple[Any, specs.EstimatorSpec]:
    """Call within `trace.building()`. Returns the receiver, and a spec with nothing for a TPU."""
    v1.train.create_global_step()
    receiver = receiver_fn()
    if not hasattr(receiver, "receiver_tensors"):
        raise UsageError(
            "A receiver function must return a ServingInputReceiver or a SupervisedInputReceiver; "
            f"received {receiver!r}."
        )
    labels = getattr(receiver, "labels", None)
    spec = model.call_model_fn(receiver.features, labels, mode, extra_params)
    if isinstance(spec, specs.TPUEstimatorSpec):
        metrics = None if mode == ModeKeys.PREDICT else spec.eval_metrics
        spec = specs.without_host_calls(spec, metrics and specs.call_on_host(metrics))
    return receiver, spec
