"""`train`, `eval`, `train_and_eval` and `demo`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from absl.flags import FlagValues

from tpu_trainer import ProgressHook, checkpoints
from tpu_trainer.cli.progress import ProgressDisplay
from tpu_trainer.cli.recipe_run import RecipeRun
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Source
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
    run = RecipeRun(flags, trains=False)
    scores = sidecar.evaluate_checkpoints(
        run.estimator, run.evaluation_input_fn(), run.train_steps, flags.eval_timeout
    )
    return {**scores, "model_dir": run.estimator.model_dir}


@contextlib.contextmanager
def _training(run: RecipeRun) -> Iterator[list[ProgressHook]]:
    run.record()
    with ProgressDisplay(run.train_steps, run.batch_sizes.train) as display:
        yield [display, records.MetricsLog(run.estimator.model_dir, run.batch_sizes.train)]
