"""`train`, `eval`, `train_and_eval` and `demo`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from absl.flags import FlagValues

from tpu_trainer import ProgressHook, checkpoints
from tpu_trainer.cli.progress import ProgressDisplay
from tpu_trainer.cli.recipe_run import RecipeRun
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import serving
from tpu_trainer.input.examples import Source
from tpu_trainer.input.sources import check_data_dir
from tpu_trainer.input.sources.sample import open_sample
from tpu_trainer.jobs import alternating, records, sidecar


def demo(flags: FlagValues) -> dict[str, Any]:
    flags.config = flags.config or "small-cnn"
    return train_and_eval(flags, open_sample())


def train_and_eval(flags: FlagValues, source: Source | None = None) -> dict[str, Any]:
    run = RecipeRun(flags, trains=True, source=source)
    inputs = run.training_input_fn(), run.evaluation_input_fn()
    with _training(run) as hooks:
        scores = alternating.train_and_eval(
            run.estimator, *inputs, run.train_steps, flags.steps_per_eval, hooks
        )
    return {**scores, "model_dir": run.estimator.model_dir}


def train(flags: FlagValues) -> dict[str, Any]:
    run = RecipeRun(flags, trains=True)
    input_fn = run.training_input_fn()
    with _training(run) as hooks:
        run.estimator.train(input_fn, hooks, max_steps=run.train_steps)
    step = checkpoints.global_step_of(run.estimator.latest_checkpoint())
    return {"global_step": step, "model_dir": run.estimator.model_dir}


def evaluate(flags: FlagValues) -> dict[str, Any]:
    if flags.model_dir is None:
        raise UsageError("eval needs --model_dir, the folder that the trainer writes to.")
    checkpoints.check_model_dir(flags.model_dir)
    if flags.data_dir is not None:
        check_data_dir(flags.data_dir)
    last_step = flags.train_steps  # Unless it is given, run.json is followed as it changes.
    # The trainer writes run.json, which has the rest of the flags, before its first checkpoint.
    sidecar.wait_for_a_checkpoint(flags.model_dir, None if flags.eval_once else flags.eval_timeout)
    run = RecipeRun(flags, trains=False)
    scores = sidecar.evaluate_checkpoints(
        run.estimator,
        run.evaluation_input_fn(),
        last_step=last_step,
        timeout_secs=flags.eval_timeout,
        newest_only=flags.eval_newest_only,
        once=flags.eval_once,
        best_metric=flags.best_metric,
        higher_is_better=flags.best_metric == "accuracy",
        serving_input_receiver_fn=serving.pixels_receiver_fn(flags.image_size)
        if flags.export_best
        else None,
    )
    return {**scores, "model_dir": run.estimator.model_dir}


@contextlib.contextmanager
def _training(run: RecipeRun) -> Iterator[list[ProgressHook]]:
    with run.estimator.lease, ProgressDisplay(run.train_steps, run.batch_sizes.train) as display:
        run.record()
        yield [display, records.MetricsLog(run.estimator.model_dir, run.batch_sizes.train)]
