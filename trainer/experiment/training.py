"""`train` and `train_and_eval`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.experiment import evaluation, reporting, run_record
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.inputs import inputs_of
from tpu_trainer.experiment.inputs import Inputs
from tpu_trainer.experiment.metrics_log import MetricsLog
from tpu_trainer.experiment.plateau import Plateau
from tpu_trainer.experiment.progress import ProgressDisplay
from tpu_trainer.experiment.run import Run, opened
from tpu_trainer.experiment.train_eval_loop import TrainEvalLoop

_NEED_EVALUATIONS = ("early_stopping", "keep_best", "rate_patience", "stop_patience")


def train_and_eval(config: ExperimentConfig) -> dict[str, Any]:
    with opened(config, trains=True) as run:
        plateau = Plateau() if run.is_a_guest else Plateau.of(run.settings)
        inputs = inputs_of(run)
        inputs.check_evaluation()
        with _training(run) as hooks:
            loop = TrainEvalLoop(
                run.variant,
                inputs.for_training(),
                inputs.for_evaluation(),
                run.steps_per_eval,
                plateau,
                inputs.evaluation_fingerprint if run.workers.is_chief else None,
                "smoke_test" if run.is_a_guest else None,
            )
            scores = loop.run(run.train_steps, hooks)
            if test := inputs.for_the_test():
                scores |= evaluation.as_test_scores(run.estimator.evaluate_together(test, "test"))
            return scores | _ending(run, None if run.placement.is_remote else inputs)


def train(config: ExperimentConfig) -> dict[str, Any]:
    for name in _NEED_EVALUATIONS:
        if getattr(config, name):
            raise UsageError(f"--{name} needs evaluations, which train lacks. Use train_and_eval.")
    with opened(config, trains=True) as run:
        Plateau.of(run.settings)  # A later command inherits these, so they must be sound.
        with _training(run) as hooks:
            run.estimator.train(inputs_of(run).for_training(), hooks, max_steps=run.train_steps)
            step = checkpoints.global_step_of(run.estimator.latest_checkpoint())
            return {"global_step": step, **_ending(run, None)}


@contextlib.contextmanager
def _training(run: Run) -> Iterator[list[Hook]]:
    if not run.images:
        run.settings.needed("train_input_fn", "Training")
    with run.estimator.holding_model_dir(), ProgressDisplay() as display:
        hyperparameters = run.workers.broadcast_from_chief(lambda: run_record.record(run))
        hooks = [run.summary, display]
        if run.workers.is_chief:
            hooks += [MetricsLog(run.model_dir), run.estimator.hparams_hook(hyperparameters)]
        yield hooks


def _ending(run: Run, inputs: Inputs | None) -> dict[str, Any]:
    if run.config.report and run.workers.is_chief:
        outcome = inputs.outcome(run.estimator.latest_checkpoint()) if inputs else None
        reporting.write_report(run.model_dir, None, outcome)
    return {"workers": run.workers.count, "model_dir": run.model_dir}
