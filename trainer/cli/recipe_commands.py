"""`train`, `eval`, `train_and_eval` and `demo`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from absl.flags import FlagValues

from tpu_trainer import checkpoints
from tpu_trainer.cli import result_commands
from tpu_trainer.cli.progress import ProgressDisplay
from tpu_trainer.cli.recipe_inputs import RecipeInputs
from tpu_trainer.cli.recipe_run import RecipeRun
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.input.sources import check_data_dir, sample
from tpu_trainer.jobs import records, sidecar
from tpu_trainer.jobs.alternating import Alternation

_NEED_EVALUATIONS = ("early_stopping", "keep_best", "rate_patience", "stop_patience")


def demo(flags: FlagValues) -> dict[str, Any]:
    flags.config, flags.dataset = flags.config or "small-cnn", sample.NAME
    return train_and_eval(flags)


def train_and_eval(flags: FlagValues) -> dict[str, Any]:
    run = RecipeRun(flags, trains=True)
    run.splits.check()
    inputs = RecipeInputs(run, trains=True)
    with _training(run) as hooks:
        both = inputs.for_training(), inputs.for_evaluation()
        scores = Alternation(run.variant, *both, run.steps_per_eval, run.plateau).run(
            run.train_steps, hooks
        )
        if test := inputs.for_the_test():
            found = run.estimator.evaluate_together(test, name="test")
            scores |= {f"test_{name}": found[name] for name in ("accuracy", "examples", "loss")}
        return scores | _ending(run, None if run.placement.is_remote else inputs)


def train(flags: FlagValues) -> dict[str, Any]:
    for name in _NEED_EVALUATIONS:
        if flags[name].value:
            raise UsageError(f"--{name} needs evaluations, which train lacks. Use train_and_eval.")
    run = RecipeRun(flags, trains=True)
    with _training(run) as hooks:
        input_fn = RecipeInputs(run, trains=True).for_training()
        run.estimator.train(input_fn, hooks, max_steps=run.train_steps)
        step = checkpoints.global_step_of(run.estimator.latest_checkpoint())
        return {"global_step": step, **_ending(run, None)}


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
        RecipeInputs(run, trains=False).for_evaluation(),
        last_step=last_step,
        timeout_secs=flags.eval_timeout,
        newest_only=flags.eval_newest_only,
        once=flags.eval_once,
        best_metric=flags.best_metric,
        higher_is_better=flags.best_metric == "accuracy",
        serving_input_receiver_fn=run.receiver_fn() if flags.export_best else None,
    )
    return {**scores, "model_dir": run.estimator.model_dir}


@contextlib.contextmanager
def _training(run: RecipeRun) -> Iterator[list[Hook]]:
    size = run.batch_sizes.train
    with run.estimator.holding_model_dir(), ProgressDisplay(run.train_steps, size) as display:
        run.workers.from_chief(run.record)
        log = [records.MetricsLog(run.estimator.model_dir, size)] * run.workers.is_chief
        yield [run.summary, display, *log]


def _ending(run: RecipeRun, inputs: RecipeInputs | None) -> dict[str, Any]:
    if run.flags.report and run.workers.is_chief:
        result_commands.write_report(run, inputs, run.estimator.latest_checkpoint())
    return {"workers": run.workers.count, "model_dir": run.estimator.model_dir}
