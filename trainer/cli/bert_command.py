"""`convert_bert`."""

import dataclasses
from typing import Any

from tpu_trainer import formats
from tpu_trainer.cli.parser import Invocation
from tpu_trainer.common.errors import UsageError


def convert_bert(call: Invocation) -> dict[str, Any]:
    if len(call.paths) != 2 or not all(call.paths):
        raise UsageError(
            f"convert_bert takes a source and a destination; received {call.paths}. For example: "
            "tpu-trainer convert_bert google-bert/bert-base-uncased bert"
        )
    made = formats.convert_bert(*call.paths, keep_classifier=call.flags.keep_classifier)
    return dataclasses.asdict(made)
