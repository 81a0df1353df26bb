"""Finds the checkpoint that `--checkpoint` names, and checks that it fits the run."""

import contextlib
import os
from collections.abc import Iterator

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import bundle, run_file
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.sidecar import scoreboard
from tpu_trainer.estimator.sidecar.results import Results, merit
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.image_set import check_same_classes
from tpu_trainer.experiment.metric import Metric
from tpu_trainer.experiment.recipe_loader import Source
from tpu_trainer.experiment.run import Run, opened
from tpu_trainer.experiment.settings import names_one_of_ours


@contextlib.contextmanager
def trained(config: ExperimentConfig, command: str) -> Iterator[tuple[Run, str]]:
    """The run in `--model_dir`, and the path of the checkpoint."""
    folder = config.model_dir
    # A module of the user's own says all that is needed. Ours need the classes in run.json too.
    if folder is None or (names_one_of_ours(config) and not run_file.read(folder)):
        raise UsageError(
            f"{command} needs a --model_dir that a recipe was trained in, with its run.json; "
            f"received {folder!r}. Train first, or name the recipe's module with --config."
        )
    checkpoint = find(config)
    with opened(config, trains=False) as run:
        check_it_fits(run, checkpoint)
        yield run, checkpoint


def find(config: ExperimentConfig) -> str:
    folder, which = config.model_dir, config.checkpoint or "latest"
    assert folder is not None
    found: str | None = which
    by_step = {bundle.step_in_name(path): path for path in checkpoints.checkpoints_of_run(folder)}
    if which.isdecimal():
        found = by_step.get(int(which), os.path.join(folder, f"model.ckpt-{int(which)}"))
    elif which in ("latest", "best"):
        place = scoreboard.best_folder(folder) if which == "best" else folder
        found = checkpoints.latest_checkpoint(place)
    if found is None or not bundle.is_visible(found):
        raise UsageError(
            f"--checkpoint must be there; {which!r} is not. {folder} has the steps {[*by_step]}, "
            "and a best one only after --keep_best or a sidecar."
        )
    if damage := bundle.damage_of(found):
        raise UsageError(f"--checkpoint must be whole; {found} is not ({damage}). Choose another.")
    return found


def is_of(run: Run, checkpoint: str) -> bool:
    """Whether this run wrote it."""
    return os.path.realpath(_run_folder(checkpoint)) == os.path.realpath(run.model_dir)


def check_it_fits(run: Run, checkpoint: str) -> None:
    """Weights of the right shapes load, whatever recipe and classes they were trained with."""
    if run.config.checkpoint == "best":
        _warn_if_outdone(run, checkpoint)
    folder = _run_folder(checkpoint)
    if is_of(run, checkpoint) or (other := run_file.read(folder)) is None:
        return
    flags = other["flags"]
    differing = [] if run.settings.source.may_be(Source(flags["config"])) else ["config"]
    if run.images:
        check_same_classes(folder, other["classes"], run.images.classes)
        differing += [
            n for n in ("image_size", "backbone") if flags.get(n) != getattr(run.config, n)
        ]
    for name in differing:
        raise UsageError(
            f"--checkpoint must be of a run with --{name}={getattr(run.config, name)}; "
            f"{checkpoint} has {flags.get(name)}. Pass --model_dir={folder}."
        )


def _run_folder(checkpoint: str) -> str:
    folder = os.path.dirname(checkpoint) or "."
    is_kept = os.path.basename(folder).partition("_")[0] == "best"
    return os.path.dirname(folder) or "." if is_kept and not run_file.read(folder) else folder


def _warn_if_outdone(run: Run, best: str) -> None:
    """Training may have gone on with nothing to keep `best/` up to date."""
    scored = Results(run.estimator.eval_dir()).on_the_last_input()
    kept, metric = scored.get(bundle.step_in_name(best) or 0), Metric.of(run.config)
    # A sidecar may have chosen by accuracy, which `run.json` would not know.
    better = [
        step
        for step, line in scored.items()
        if kept
        and merit(line, *metric) > merit(kept, *metric)
        and merit(line, "accuracy", True) >= merit(kept, "accuracy", True)
    ]
    if better:
        logger.warning(
            "Step %d has scored better than %s. `tpu-trainer eval` chooses the best again.",
            *(max(better), best),
        )
