"""Turns an unedited program into the continuous evaluator of a run that another process trains."""

from collections.abc import Callable, Iterable
from typing import Any

from tpu_trainer.common.log import logger
from tpu_trainer.experiment.metric import Metric


class ProgramSidecar:
    """As `RuntimeOptions.sidecar`, it hears of each `train`, and takes the first `evaluate`."""

    def __init__(self, timeout_secs: float, metric: Metric) -> None:
        self._timeout_secs, self._metric = timeout_secs, metric
        self._has_skipped = False
        self.has_started = False

    def skip_training(self) -> None:
        if not self._has_skipped:
            logger.warning("This is the sidecar, so the program's calls of train do nothing.")
        self._has_skipped = True

    def evaluate(
        self,
        estimator: Any,
        input_fn: Callable[..., Any],
        steps: int | None,
        hooks: Iterable[Any] | None,
        checkpoint_path: Any,
        name: str | None,
    ) -> dict[str, Any]:
        """A call that names a checkpoint follows the run too, but gets that one's scores."""
        self.has_started, hooks = True, list(hooks or ())
        named = checkpoint_path and estimator.evaluate(
            input_fn, steps, hooks, checkpoint_path, name
        )
        last = self.follow(estimator, input_fn, steps, hooks, name)
        return named or last

    def follow(
        self,
        estimator: Any,
        input_fn: Callable[..., Any],
        steps: int | None,
        hooks: Iterable[Any] | None,
        name: str | None,
        after_scoring: Callable[[str, dict[str, Any]], None] | None = None,
    ) -> dict[str, Any]:
        """Returns the last checkpoint's scores, as `evaluate` would."""
        # Not before: the program must be the one to load TensorFlow.
        from tpu_trainer.estimator.sidecar.evaluator import evaluate_checkpoints

        self.has_started = True
        scores = evaluate_checkpoints(
            estimator,
            input_fn,
            steps=steps,
            name=name,
            timeout_secs=self._timeout_secs,
            best_metric=self._metric.name,
            higher_is_better=self._metric.higher_is_better,
            hooks=list(hooks or ()),
            after_scoring=after_scoring,
            raw_scores=True,
        )
        del scores["checkpoint"]
        return scores
