"""Trains and evaluates in turn, in one process."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import finishing
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import Estimator, InputFn
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.jobs.best import BestCheckpoint
from tpu_trainer.jobs.plateau import Plateau, Standing
from tpu_trainer.jobs.records import Results


class Alternation:
    """`estimator_at` gives the estimator whose learning rate is multiplied by a factor.

    Use it under the trainer's lease.
    """

    def __init__(
        self,
        estimator_at: Callable[[float], Estimator],
        train_input_fn: InputFn,
        eval_input_fn: InputFn,
        steps_per_eval: int,
        plateau: Plateau,
    ) -> None:
        self._estimator_at = functools.lru_cache(maxsize=1)(estimator_at)
        self._scorer = estimator_at(1.0)
        self._train_input_fn, self._eval_input_fn = train_input_fn, eval_input_fn
        self._steps_per_eval = steps_per_eval
        self._plateau = plateau
        self._results = Results(self._scorer.eval_dir())
        self._best = BestCheckpoint(os.path.join(self._scorer.model_dir, "best"), "loss", False)

    def run(self, train_steps: int, hooks: Sequence[Hook] = ()) -> dict[str, Any]:
        """Returns the last scores. A run that has already finished is evaluated once more."""
        every, factor = self._steps_per_eval, 1.0
        step = checkpoints.latest_global_step(self._scorer.model_dir)
        if 0 < step < train_steps and step % every == 0 and step not in self._results.by_step():
            self._evaluate()  # It was cut off between a checkpoint and its evaluation.
        while not (standing := self._standing()).should_stop:
            if standing.rate_factor != factor:
                factor = standing.rate_factor
                logger.info("The loss has stalled: the rate is now %g of the first.", factor)
            # Multiples of steps_per_eval, wherever a restart finds the run.
            target = min(step - step % every + every, train_steps)
            was_scored = target in self._results.by_step()
            self._estimator_at(factor).train(self._train_input_fn, hooks, max_steps=target)
            scores = self._evaluate(is_retrained=was_scored and step < target)
            step = int(scores["global_step"])
            if (step >= train_steps or step < target) and not self._standing().should_stop:
                return scores
        self._go_back_to_the_best()
        return {**self._scorer.evaluate(self._eval_input_fn), "stopped_early": True}

    def _standing(self) -> Standing:
        # A sidecar may have scored other steps too.
        scored = self._results.by_step().items()
        return self._plateau.judge({s: v for s, v in scored if s and s % self._steps_per_eval == 0})

    def _evaluate(self, is_retrained: bool = False) -> dict[str, Any]:
        scores = self._scorer.evaluate(self._eval_input_fn)
        checkpoint = self._scorer.latest_checkpoint()
        if self._plateau.keep_best and checkpoint:
            self._best.offer(self._best.stage(checkpoint), scores, self._results.by_step().values())
            self._best.discard_the_rest()
        self._results.add(scores, int(scores["global_step"]), is_retrained=is_retrained)
        return scores

    def _go_back_to_the_best(self) -> None:
        model_dir, best = self._scorer.model_dir, self._best.path
        logger.info("The loss has stopped falling. Stopping, with the weights of %s.", best)
        if best:
            checkpoints.make_latest(model_dir, best)
        finishing.note_finished(model_dir, max(self._results.by_step()), early=True)
