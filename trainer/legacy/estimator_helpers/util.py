"""Small functions and constants of the original's `util`, `model_fn`, `hooks` and TPU modules."""

import enum
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import errors
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.estimator.tpu_config import LoopLength

LOSS_METRIC_KEY = "loss"
AVERAGE_LOSS_METRIC_KEY = "average_loss"


class ExportSavedModelApiVersion(enum.Enum):
    """The two differed in how an export's TPU graph was made, and ours has none."""

    V1 = 1
    V2 = 2


class IterationsPerLoopCounter(NamedTuple):
    value: int
    unit: str


class MultiHostDatasetInitializerHook(Hook):
    def __init__(self, dataset_initializers: Any) -> None:
        self._initializers = dataset_initializers

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._initializers)


def parse_input_fn_result(result: Any) -> tuple[Any, Any, list[Hook]]:
    """The features, the labels, and the hooks that a session needs in order to read them."""
    if not isinstance(result, tf.data.Dataset):
        return *parse_iterator_result(result), []
    iterator = v1.data.make_initializable_iterator(result)
    hook = MultiHostDatasetInitializerHook(iterator.initializer)
    return *parse_iterator_result(iterator.get_next()), [hook]


def parse_iterator_result(result: Any) -> tuple[Any, Any]:
    features, *labels = result if isinstance(result, list | tuple) and result else (result, None)
    if len(labels) != 1:
        raise errors.UsageError(
            f"input_fn must give features, or a pair (features, labels); received {result!r}."
        )
    return features, labels[0]


def parse_iterations_per_loop(iterations_per_loop: int | str) -> IterationsPerLoopCounter:
    length = LoopLength.parse(iterations_per_loop)
    if length.secs:
        return IterationsPerLoopCounter(length.secs, "seconds")
    return IterationsPerLoopCounter(length.most_iterations, "count")


def check_positive_integer(value: object, name: str) -> None:
    errors.check_positive_integer(name, value)


def make_stop_at_checkpoint_step_hook(
    estimator: Any, last_step: int, wait_after_file_check_secs: float = 30
) -> Hook:
    """Stops at `last_step`. `train` itself keeps the workers until the chief has saved it."""
    return v1.train.StopAtStepHook(last_step=last_step)
