"""Trains and evaluates in turn, in one process."""

from collections.abc import Sequence
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.estimator.estimator import Estimator, InputFn
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.jobs.records import Results


def train_and_eval(
    estimator: Estimator,
    train_input_fn: InputFn,
    eval_input_fn: InputFn,
    train_steps: int,
    steps_per_eval: int,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    """Returns the last scores. A run that has already finished is evaluated once more."""
    results = Results(estimator.eval_dir())
    step = checkpoints.latest_global_step(estimator.model_dir)
    while True:
        # Multiples of steps_per_eval, wherever a restart finds the run.
        target = min(step - step % steps_per_eval + steps_per_eval, train_steps)
        estimator.train(train_input_fn, hooks, max_steps=target)
        scores = estimator.evaluate(eval_input_fn)
        step = int(scores["global_step"])
        results.add(scores, step)
        if step >= train_steps or step < target:
            return scores
