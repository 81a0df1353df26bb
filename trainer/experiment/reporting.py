"""`report`: for a recipe's run, for any folder of event files, or for several of either."""

import os
from collections.abc import Sequence
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import run_file
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.experiment import named_checkpoint, outputs
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.inputs import inputs_of
from tpu_trainer.experiment.images.outcome import Outcome
from tpu_trainer.experiment.report import page
from tpu_trainer.experiment.report.records import Records, runs_in


def report(config: ExperimentConfig, folders: Sequence[str]) -> dict[str, Any]:
    if config.output and not config.output.lower().endswith((".html", ".htm")):
        raise UsageError(f"--output must be an .html file; received {config.output!r}.")
    given = [*filter(None, [config.model_dir]), *folders]
    for folder in (each for each in given if not storage.is_folder(each)):
        raise _nothing_to_draw(folder)
    runs = [run for each in given for run in runs_in(each)]
    folders = list({os.path.abspath(each): each for each in runs}.values())
    if not folders:
        raise UsageError("report needs --model_dir, or the folders of the runs to compare.")
    if len(folders) > 1:
        return _compare(config, folders, given[0])
    (folder,) = folders
    if not (run_file.read(folder) or {}).get("classes"):
        _refuse_a_checkpoint(config)
        records = _recorded(folder)
        path = _write(config.output, folder, "report.html", page.of_one_run(records, None))
        return {"global_step": records.last_step, "report": path}
    with named_checkpoint.trained(config.giving(model_dir=folder), "report") as (run, checkpoint):
        outcome = inputs_of(run, checkpoint).outcome(checkpoint)
    path = write_report(folder, config.output, outcome)
    return {"global_step": checkpoints.global_step_of(checkpoint), "report": path}


def write_report(model_dir: str, asked: str | None, outcome: Outcome | None) -> str:
    """Without an `outcome` the page has only what the run's records say."""
    return _write(asked, model_dir, "report.html", page.of_one_run(Records(model_dir), outcome))


def _compare(config: ExperimentConfig, folders: Sequence[str], home: str) -> dict[str, Any]:
    _refuse_a_checkpoint(config)
    text = page.of_several_runs([_recorded(folder) for folder in folders])
    return {
        "runs": list(folders),
        "report": _write(config.output, home, "comparison.html", text),
    }


def _refuse_a_checkpoint(config: ExperimentConfig) -> None:
    if config.checkpoint:
        raise UsageError(
            "--checkpoint chooses the weights whose mistakes one image run's report shows; this "
            "report has only curves and scores. Leave it out."
        )


def _recorded(folder: str) -> Records:
    records = Records(folder)
    if not (records.run or records.curves):
        raise _nothing_to_draw(folder)
    return records


def _nothing_to_draw(folder: str) -> UsageError:
    return UsageError(
        f"A report needs a folder with a run.json or with event files; {folder!r} has neither. "
        "Check the path, or train first."
    )


def _write(asked: str | None, model_dir: str, name: str, text: str) -> str:
    with outputs.output(asked, model_dir, name) as path:
        storage.make_folder(os.path.dirname(path))
        storage.replace(path, text.encode(errors="backslashreplace"))
    logger.info("Saved %s", path)
    return path
