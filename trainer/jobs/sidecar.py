"""Scores the checkpoints that another process writes."""

from typing import Any

import tensorflow as tf

from tpu_trainer import checkpoints
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import Estimator, InputFn
from tpu_trainer.jobs.records import Results


def evaluate_checkpoints(
    estimator: Estimator, input_fn: InputFn, last_step: int, timeout_secs: float
) -> dict[str, Any]:
    """Returns the last scores, once `last_step` is scored or no checkpoint comes in time."""
    results, scores = Results(estimator.eval_dir()), None
    for checkpoint in checkpoints.checkpoints_iterator(estimator.model_dir, timeout=timeout_secs):
        try:
            scores = estimator.evaluate(input_fn, checkpoint_path=checkpoint)
        except tf.errors.NotFoundError:
            if tf.io.gfile.exists(checkpoint + ".index"):
                raise
            logger.warning("Skipping %s, which the trainer has deleted.", checkpoint)
            continue
        results.add(scores)
        if scores["global_step"] >= last_step:
            break
    if scores is None:
        raise UsageError(
            f"No checkpoint appeared in {estimator.model_dir} within {timeout_secs} s. "
            "Check --model_dir, or raise --eval_timeout."
        )
    return scores
