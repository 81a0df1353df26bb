"""Calls a program's `model_fn` and `input_fn` with the arguments that they name."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.specs import EstimatorSpec, TPUEstimatorSpec
from tpu_trainer.estimator.warm_start import WarmStartSettings

_MODEL_FN_ARGUMENTS = ("features", "labels", "mode", "params", "config")


def parameter_names(function: Callable[..., Any]) -> set[str]:
    """Its named parameters, except those that `functools.partial` has already bound."""
    bound = getattr(function, "keywords", None) or {}
    return {
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and name not in bound
    }


def check_model_fn(model_fn: Any, params: Any) -> None:
    if not callable(model_fn):
        raise UsageError(f"model_fn must be a function; received {model_fn!r}.")
    names = parameter_names(model_fn)
    if "features" not in names or not names <= {*_MODEL_FN_ARGUMENTS, "self"}:
        raise UsageError(
            f"model_fn must take `features`, and may take only {_MODEL_FN_ARGUMENTS}; it takes "
            f"{sorted(names)}. Pass anything else through `params`."
        )
    if params is not None and "params" not in names:
        raise UsageError("The estimator was given params, so model_fn must take `params`. Add it.")


@dataclasses.dataclass(frozen=True)
class Model:
    """A `model_fn`, with the estimator's `params`, config and warm start."""

    model_fn: Callable[..., Any]
    params: Any
    config: BaseRunConfig
    warm_start: WarmStartSettings | None
    init_checkpoint: str | None = None  # Gives a new run whichever of its weights it has.

    def call_model_fn(
        self, features: Any, labels: Any, mode: str, extra_params: Mapping[str, Any]
    ) -> EstimatorSpec | TPUEstimatorSpec:
        if labels is not None and "labels" not in parameter_names(self.model_fn):
            raise UsageError("input_fn returns labels, so model_fn must take `labels`. Add it.")
        spec = self._call(self.model_fn, mode, extra_params, features=features, labels=labels)
        if not isinstance(spec, EstimatorSpec | TPUEstimatorSpec):
            raise UsageError(
                f"model_fn must return an EstimatorSpec or a TPUEstimatorSpec; received {spec!r}."
            )
        # A spec is checked against the mode that it names, which may not be the one asked for.
        return spec if spec.mode == mode else type(spec)(**{**spec._asdict(), "mode": mode})

    def call_input_fn(
        self,
        input_fn: Callable[..., Any],
        mode: str,
        context: tf.distribute.InputContext | None,
        extra_params: Mapping[str, Any],
    ) -> Any:
        with tf.device("/device:CPU:0"):
            return self._call(input_fn, mode, extra_params, input_context=context)

    def _call(
        self,
        function: Callable[..., Any],
        mode: str,
        extra_params: Mapping[str, Any],
        **offered: Any,
    ) -> Any:
        names = parameter_names(function)
        offered |= {"mode": mode, "config": self.config.replace()}
        if "params" in names:
            offered["params"] = _with_entries(self.params, extra_params)
        return function(**{name: value for name, value in offered.items() if name in names})


def _with_entries(params: Any, entries: Mapping[str, Any]) -> Any:
    """A deep copy of `params` with `entries` added, so that no call affects the next."""
    params = copy.deepcopy(params)
    for key, value in entries.items():
        if not hasattr(params, "add_hparam"):
            params[key] = value
        elif key in params:
            params.set_hparam(key, value)
        else:
            params.add_hparam(key, value)
    return params
