"""`preflight`, and what `run --preflight` shares with it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from tpu_trainer import RunConfig, TPUConfig
from tpu_trainer.bootstrap import options
from tpu_trainer.checkpoints import run_file
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator import dry_run
from tpu_trainer.experiment import schedule
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.image_set import describe_backbone
from tpu_trainer.experiment.inputs import with_paths
from tpu_trainer.experiment.recipe_estimator import RecipeEstimator
from tpu_trainer.experiment.run import model_params
from tpu_trainer.experiment.settings import settled_after
from tpu_trainer.input import batches
from tpu_trainer.preflight import checks
from tpu_trainer.preflight.accelerators import Accelerator

_INPUT_FNS = {"eval": "eval_input_fn", "predict": "predict_input_fn", "export": "predict_input_fn"}
_NOMINAL_EPOCH = 1000  # In steps. The length of a run changes only constants in its step.


class _Examined(BaseException):
    """Ends a program at its first call, past its own `except Exception`."""


def preflight(config: ExperimentConfig, mode: str) -> dict[str, Any]:
    """`mode` is the command whose step is compiled."""
    if config.accelerator is None:
        raise UsageError("preflight needs --accelerator, the TPU to compile for, such as v5e-8.")
    accelerator = Accelerator.named(config.accelerator)
    earlier = run_file.read(config.model_dir) if config.model_dir and not config.config else None
    with settled_after(config, earlier or {}) as settings:
        config, input_name = settings.config, _INPUT_FNS.get(mode, "train_input_fn")
        sizes = schedule.batch_sizes(settings, checks.imagine(accelerator), trains=True)
        params = model_params(settings, schedule.train_steps(settings, _NOMINAL_EPOCH))
        if config.image_size:
            params |= {"backbone": describe_backbone(settings), "classes": config.classes}
            input_fn = batches.blank_input_fn(config.image_size)
        else:
            input_fn = with_paths(settings.needed(input_name, "This preflight"), [])
        run_config = RunConfig(
            TPUConfig(config.iterations_per_loop, config.num_shards),
            master=config.tpu,
            model_dir=config.model_dir or "unused://",
            tf_random_seed=config.seed,
        )
        estimator = RecipeEstimator(
            *(settings.recipe.model_fn, None, run_config, params, True),
            *(sizes.train, sizes.eval, sizes.eval),
        )
        with diverted(accelerator, config.largest_batch) as result:
            if input_name == "predict_input_fn":
                next(estimator.predict(input_fn))
            elif input_name == "eval_input_fn":
                estimator.evaluate(input_fn)
            else:
                estimator.train(input_fn)
    return result


@contextlib.contextmanager
def diverted(accelerator: Accelerator, find_largest_batch: bool) -> Iterator[dict[str, Any]]:
    """Ends the block at its first call of an estimator, prints the verdict, and fills it in."""
    result: dict[str, Any] = {}

    def examine(call: dry_run.Call) -> NoReturn:
        verdict = checks.examine(call, accelerator, find_largest_batch)
        print(verdict.as_text())
        result.update(verdict.as_json())
        raise _Examined

    try:
        with options.using(
            dry_run=dry_run.DryRun(lambda cores: checks.imagine(accelerator, cores), examine)
        ):
            yield result
    except _Examined:
        pass
    except SystemExit as ending:
        if ending.code and not result:
            raise
    if not result:
        raise UsageError(
            "A preflight needs a call of train, evaluate or predict; the program ended without "
            "one. Pass its own flag for that, such as --do_train."
        )
