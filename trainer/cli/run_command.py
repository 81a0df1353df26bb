"""`run`: a legacy program in place of a recipe."""

import sys
import types
from collections.abc import Sequence

from absl.flags import FlagValues

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy import launcher

_OUR_FRAMES = (
    "runpy",
    "tpu_trainer.cli",
    "tpu_trainer.legacy.launcher",
    "tpu_trainer.legacy.installing",
)


def run(flags: FlagValues, program: Sequence[str]) -> int:
    """`program` is what would follow `python`. Returns the exit status."""
    tensorflow = None if flags.tensorflow == "auto" else int(flags.tensorflow)
    if not program or list(program) == ["-m"]:
        raise UsageError(
            "run needs a program: `tpu-trainer run SCRIPT ...` or `run -m MODULE ...`."
        )
    if flags.check:
        return _check(program, tensorflow)
    try:
        if program[0] == "-m":
            launcher.run_module(program[1], program[2:], tensorflow)
        else:
            launcher.run_script(program[0], program[1:], tensorflow)
    except Exception as error:
        frames = _from_the_program(error.__traceback__)
        if frames is None and isinstance(error, UsageError):
            raise
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _from_the_program(frames: types.TracebackType | None) -> types.TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OUR_FRAMES):
        frames = frames.tb_next
    return frames


def _check(paths: Sequence[str], tensorflow: int | None) -> int:
    from tpu_trainer.cli import startup
    from tpu_trainer.legacy import checking, installing

    installing.install_for(None, 2)
    startup.load_tensorflow(device=None)
    from tpu_trainer.common import json_files

    files, findings = checking.check(paths, tensorflow)
    for each in findings:
        note = " (The program is ready for that.)" * each.is_guarded
        print(f"{each.path}:{each.line}: {each.problem}{note}")
    missing = sorted({each.name for each in findings if not each.is_guarded})
    print(json_files.dumps({"files": files, "missing": missing}))
    return int(bool(missing))
