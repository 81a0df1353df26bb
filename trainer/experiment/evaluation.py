"""`eval`: the sidecar, or the scores of one checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.bootstrap import cluster
from tpu_trainer.checkpoints import bundle, run_file, state_file
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.sidecar import evaluator, scoreboard
from tpu_trainer.experiment import named_checkpoint, recipe_loader
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.inputs import inputs_of
from tpu_trainer.experiment.inputs import Inputs
from tpu_trainer.experiment.metric import Metric
from tpu_trainer.experiment.run import Run, opened
from tpu_trainer.input.sources import check_data_dir
from tpu_trainer.models.catalog import RECIPES


def evaluate(config: ExperimentConfig) -> dict[str, Any]:
    model_dir, test_split = config.model_dir, config.test_split
    if model_dir is None:
        raise UsageError("eval needs --model_dir, the folder that the trainer writes to.")
    checkpoints.check_model_dir(model_dir)
    _check_before_waiting(config, model_dir)
    if not (config.train_split or config.eval_split):  # Or it would change what is held out.
        config = config.giving(test_split=None)

    checkpoint = named_checkpoint.find(config) if config.checkpoint else None
    if checkpoint is None:
        # The trainer writes run.json, which has the other settings, before its first checkpoint.
        evaluator.wait_for_a_checkpoint(
            model_dir, None if config.eval_once else config.eval_timeout
        )
    with opened(config, trains=False) as run:
        inputs = inputs_of(run, checkpoint)
        if checkpoint is None:
            name = _name(run, inputs)
            scores = _follow(run, inputs, name, last_step=config.train_steps)
            checkpoint = os.path.join(model_dir, scores["checkpoint"])
        else:
            named_checkpoint.check_it_fits(run, checkpoint)
            name = _name(run, inputs) if named_checkpoint.is_of(run, checkpoint) else "others"
            scores = run.estimator.evaluate(inputs.for_evaluation(), None, None, checkpoint, name)
            scores["checkpoint"] = checkpoint
        if test_split:
            if (test := inputs.for_the_test(test_split)) is None:
                raise UsageError("--test_split is for image recipes. Use --data_dir or --params.")
            name = f"{name}_test" if name else "test"
            scores |= as_test_scores(run.estimator.evaluate(test, None, None, checkpoint, name))
    return {**scores, "model_dir": model_dir}


def as_test_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    return {f"test_{name}": value for name, value in scores.items() if name != "global_step"}


def _check_before_waiting(config: ExperimentConfig, model_dir: str) -> None:
    """A sidecar may wait for a day, so a slip that can be seen now is told now."""
    if config.best_metric:
        Metric.of(config)
    run = run_file.read(model_dir) if config.config or config.data_dir else None
    is_for_images = not run or run["classes"]  # Another recipe's data_dir need not be a path.
    if config.config:
        source = recipe_loader.locate(config.config, (run or {}).get("recipe_root"))
        is_for_images = source.name in RECIPES
    if config.data_dir and is_for_images:
        check_data_dir(config.data_dir)


def _follow(run: Run, inputs: Inputs, name: str | None, last_step: int | None) -> dict[str, Any]:
    """Without `last_step`, `run.json` is followed as it changes."""
    config, metric = run.config, Metric.of(run.config)
    scores = evaluator.evaluate_checkpoints(
        run.estimator,
        inputs.for_evaluation(),
        name=name,
        last_step=last_step,
        timeout_secs=config.eval_timeout,
        newest_only=config.eval_newest_only,
        once=config.eval_once,
        best_metric=metric.name,
        higher_is_better=metric.higher_is_better,
        serving_input_receiver_fn=inputs.receiver_fn() if config.export_best else None,
        after_scoring=lambda _, scores: metric.check_among(scores),
        input_fingerprint=inputs.evaluation_fingerprint,
        raw_scores=True,
    )
    metric.check_among(scores)
    for kept in state_file.named_in_list(scoreboard.best_folder(run.model_dir, name))[-1:]:
        scores["best_step"] = bundle.step_in_name(kept)
    return scores | {"eval_dir": run.estimator.eval_dir(name)}


def _name(run: Run, inputs: Inputs) -> str | None:
    if cluster.current().is_evaluator:  # It has the trainer's command line.
        return None
    if name := inputs.evaluation_name():
        logger.info("This is not the run's own evaluation: see %s.", run.estimator.eval_dir(name))
    return name
