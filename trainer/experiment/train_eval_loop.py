"""Trains and evaluates in turn, in one process."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import bundle, finished_marker
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import InputFn
from tpu_trainer.estimator.running.training import Stages
from tpu_trainer.estimator.sidecar.scoreboard import Scoreboard, Scores
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.experiment.plateau import Plateau, Standing
from tpu_trainer.experiment.recipe_estimator import RecipeEstimator


class TrainEvalLoop:
    """`estimator_at` gives the estimator whose learning rate is multiplied by a factor.

    Use it while holding `model_dir`. Of several workers, the chief keeps the records and decides.
    `name` is as for `evaluate`, and `input_fingerprint` as for `evaluate_checkpoints`.
    """

    def __init__(
        self,
        estimator_at: Callable[[float], RecipeEstimator],
        train_input_fn: InputFn,
        eval_input_fn: InputFn,
        steps_per_eval: int,
        plateau: Plateau,
        input_fingerprint: str | None = None,
        name: str | None = None,
    ) -> None:
        self._estimator_at = functools.lru_cache(maxsize=1)(estimator_at)
        self._scorer = estimator_at(1.0)
        self._train_input_fn, self._eval_input_fn = train_input_fn, eval_input_fn
        self._steps_per_eval = steps_per_eval
        self._plateau = plateau
        self._on_the_chief = self._scorer.workers.broadcast_from_chief
        self._has_fingerprint = input_fingerprint is not None
        self._name = name
        self._board = Scoreboard(
            self._scorer.model_dir,
            name,
            lambda path: self._scorer.evaluate(eval_input_fn, checkpoint_path=path, name=name),
            input_fingerprint,
            *plateau.metric,
        )
        self._results = self._board.results
        self._scores: Scores = {}  # The last that this object computed.

    def run(self, train_steps: int, hooks: Sequence[Hook] = ()) -> Scores:
        """Returns the last scores. A run that has already finished is evaluated once more."""
        step, factor = self._latest_step(), 1.0
        self._on_the_chief(self._take_up_stored_scores)
        is_scored = self._on_the_chief(lambda: step in self._results.by_step())
        if 0 < step < train_steps and step % self._steps_per_eval == 0 and not is_scored:
            self._evaluate(is_new=True)  # It was cut off between a checkpoint and its evaluation.
        while not (standing := self._standing()).should_stop:
            if standing.rate_factor != factor:
                factor = standing.rate_factor
                logger.info(
                    "The %s has stalled: the learning rate is now %g of the first.",
                    *(self._plateau.metric.name, factor),
                )
            stages = Stages(self._steps_per_eval, functools.partial(self._changes, standing))
            self._estimator_at(factor).train_in_stages(
                self._train_input_fn, hooks, train_steps, stages
            )
            before, step = step, self._latest_step()
            if self._scores.get("global_step") != step:
                self._evaluate(is_new=step > before)
            after = self._standing()
            if not after.should_stop and (step >= train_steps or after == standing):
                return self._scores
        self._on_the_chief(self._go_back_to_the_best)
        scores = self._scorer.evaluate_together(self._eval_input_fn, self._name)
        return {**scores, "stopped_early": True}

    def _changes(self, standing: Standing) -> bool:
        """Scores a stage, and says whether training must stop, or change its learning rate."""
        self._evaluate(is_new=True)
        return self._standing() != standing

    def _latest_step(self) -> int:
        return self._on_the_chief(lambda: checkpoints.latest_global_step(self._scorer.model_dir))

    def _take_up_stored_scores(self) -> None:
        def compute(checkpoint: str) -> Scores | None:
            is_whole = bundle.damage_of(checkpoint) is None
            return self._board.compute(checkpoint, checkpoint) if is_whole else None

        if self._has_fingerprint:
            self._board.trust_unmarked_lines()
        else:
            self._board.check_stored_scores(compute)

    def _standing(self) -> Standing:
        def judge() -> tuple[Any, ...]:
            scored = self._results.by_step().items()  # A sidecar may have scored other steps too.
            own = {step: each for step, each in scored if step and not step % self._steps_per_eval}
            return dataclasses.astuple(self._plateau.judge(own))

        return Standing(*self._on_the_chief(judge))

    def _evaluate(self, is_new: bool) -> None:
        self._scores = scores = self._scorer.evaluate_together(self._eval_input_fn, self._name)
        self._plateau.metric.check_among(scores)
        self._on_the_chief(lambda: self._record(scores, is_new))

    def _record(self, scores: Scores, is_new: bool) -> None:
        board, checkpoint = self._board, self._scorer.latest_checkpoint()
        assert checkpoint is not None
        with bundle.readable(checkpoint) as copy:
            board.note_weights(checkpoint, copy)
        board.add(checkpoint, scores, is_new=is_new)
        if self._plateau.keep_best:
            board.keep_the_best()

    def _go_back_to_the_best(self) -> None:
        self._board.keep_the_best()
        model_dir, best = self._scorer.model_dir, self._board.best.path
        logger.info(
            "The %s has stopped improving. Stopping, with the weights of %s.",
            *(self._plateau.metric.name, best),
        )
        if best:
            checkpoints.make_latest(model_dir, best)
        finished_marker.note_finished(model_dir, max(self._results.by_step()), early=True)
