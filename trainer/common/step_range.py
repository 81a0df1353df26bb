"""`--profile_steps`, which reaches a program's own estimators through the environment."""

import re

from tpu_trainer.common.errors import UsageError

PROFILE_VARIABLE = "TPU_TRAINER_PROFILE_STEPS"


def parse_step_range(text: str) -> range:
    """The global steps at which those to profile start. A count leaves out the first step."""
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:[,:-]\s*([0-9]{1,18})\s*)?", text)
    steps = range(0)
    if match:
        first, last = (2, int(match[1]) + 1) if match[2] is None else map(int, match.groups())
        steps = range(max(first, 1) - 1, last)
    if not steps:
        raise UsageError(
            f"--profile_steps must be FIRST,LAST, such as 100,110, or a count; received {text!r}."
        )
    return steps
