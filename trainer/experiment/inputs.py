"""What the commands need of a recipe's data, and the form of it that input functions give."""

import abc
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tpu_trainer.common import json_text, storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import InputFn
from tpu_trainer.estimator.graph.input_sharding import DATASETS
from tpu_trainer.estimator.graph.model_fn import parameter_names
from tpu_trainer.experiment import schedule
from tpu_trainer.experiment.images.outcome import Outcome
from tpu_trainer.experiment.run import Run
from tpu_trainer.experiment.settings import absolute


class Predictions(NamedTuple):
    rows: Iterable[Mapping[str, Any]]
    expected: int | None = None  # How many examples there were, if some may be skipped.
    # CSV headings for the items of a list, in place of name_0, name_1 and so on.
    headings: Mapping[str, Sequence[str]] = {}


class Inputs(abc.ABC):
    tflite_signature = "serving_default"  # The one of an export that `--tflite` converts.

    @abc.abstractmethod
    def for_training(self) -> InputFn: ...

    @abc.abstractmethod
    def for_evaluation(self) -> InputFn: ...

    def for_the_test(self, split: str | None = None) -> InputFn | None:
        """What is scored once, at the end, if anything is."""
        return None

    def check_evaluation(self) -> None:
        """Refuses, before any training, an evaluation that cannot be made or would mislead."""
        self.for_evaluation()

    @property
    def evaluation_fingerprint(self) -> str | None:
        """Changes whenever the scores of the same weights would. None if there is no telling."""
        return None

    @abc.abstractmethod
    def evaluation_name(self) -> str | None:
        """None for the run's own evaluation. Any other gets folders of its own, under this name."""

    @abc.abstractmethod
    def predict(self, paths: Sequence[str], checkpoint: str) -> Predictions: ...

    @abc.abstractmethod
    def receiver_fn(self) -> Callable[[], Any]: ...

    def assets(self) -> dict[str, str]:
        """The text of each file for an export's `assets.extra`."""
        return {}

    def outcome(self, checkpoint: str | None) -> Outcome | None:
        """What a classifier got right and wrong, for the report."""
        return None


class OwnInputs(Inputs):
    """The recipe's own input functions."""

    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.settings

    def for_training(self) -> InputFn:
        run, input_fn = self._run, self._needed("train_input_fn", "Training")
        logger.info(
            "Training %s to step %s at batch %d.",
            *(self._settings.source.short_name, f"{run.train_steps:,}", run.batch_sizes.train),
        )
        return input_fn

    def for_evaluation(self) -> InputFn:
        input_fn = self._needed("eval_input_fn", "Evaluation")
        if not self._run.config.smoke_test:
            return input_fn

        @functools.wraps(input_fn)
        def first_batches(**arguments: Any) -> Any:
            source = input_fn(**arguments)
            return (
                source.take(schedule.SMOKE_TEST_STEPS) if isinstance(source, DATASETS) else source
            )

        return first_batches

    def evaluation_name(self) -> str | None:
        settings, changed = self._settings, self._settings.changes_to_scoring()
        data_dir = settings.earlier_flags.get("data_dir")
        has_moved = changed == {"data_dir"} and data_dir and not storage.exists(data_dir)
        if not changed or has_moved:
            return None
        config = settings.config
        asked = [absolute(config.data_dir), config.smoke_test, settings.stored_params()]
        return hashlib.sha256(json_text.dumps(asked).encode()).hexdigest()[:8]

    def predict(self, paths: Sequence[str], checkpoint: str) -> Predictions:
        input_fn = self._needed("predict_input_fn", "predict")
        if paths and "paths" not in parameter_names(input_fn):
            raise UsageError(
                f"To be given paths, predict_input_fn must take `paths`; received {list(paths)}. "
                "Add that argument, or use --data_dir."
            )
        for path in (each for each in paths if not storage.exists(each)):
            raise UsageError(f"What is to be predicted must exist; {path!r} does not. Check it.")
        found = self._run.estimator.predict(with_paths(input_fn, paths), None, None, checkpoint)
        return Predictions(e if isinstance(e, Mapping) else {"prediction": e} for e in found)

    def receiver_fn(self) -> Callable[[], Any]:
        receiver_fn: Callable[..., Any] = self._settings.needed(
            "serving_input_receiver_fn", "An export"
        )
        if "params" in parameter_names(receiver_fn):
            return functools.partial(receiver_fn, params=self._run.estimator.params)
        return receiver_fn

    def _needed(self, name: str, purpose: str) -> InputFn:
        input_fn: InputFn = self._settings.needed(name, purpose)
        if "params" not in parameter_names(input_fn):
            raise UsageError(
                f'{name} must take `params`, and batch by params["batch_size"]; it takes '
                f"{sorted(parameter_names(input_fn))}."
            )
        return input_fn


def with_paths(input_fn: InputFn, paths: Sequence[str]) -> InputFn:
    """Gives them to a function that takes `paths`. With none, its own default holds."""
    parameter = inspect.signature(input_fn).parameters.get("paths")
    if parameter is None or not (paths or parameter.default is parameter.empty):
        return input_fn
    return functools.partial(input_fn, paths=list(paths))
