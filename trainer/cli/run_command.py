"""`run`: a legacy program in place of a recipe."""

from collections.abc import Sequence

from absl.flags import FlagValues

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy import launcher


def run(flags: FlagValues, program: Sequence[str]) -> int:
    """`program` is what would follow `python`. Returns the exit status."""
    tensorflow = None if flags.tensorflow == "auto" else int(flags.tensorflow)
    if not program or list(program) == ["-m"]:
        raise UsageError(
            "run needs a program: `tpu-trainer run SCRIPT ...` or `run -m MODULE ...`."
        )
    if flags.check:
        return _check(program, tensorflow)
    if program[0] == "-m":
        launcher.run_module(program[1], program[2:], tensorflow)
    else:
        launcher.run_script(program[0], program[1:], tensorflow)
    return 0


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
