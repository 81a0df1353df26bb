"""Where a command's result goes, so that it never overwrites a file that is not ours."""

import contextlib
import os
import re

from tpu_trainer.checkpoints import run_file
from tpu_trainer.common import ownership
from tpu_trainer.input.sources.image_files import Rules

# How a result starts. In a run that began without receipts, that is all there is to go by.
_STARTS = {
    "predictions.csv": rb"(\xef\xbb\xbf)?image_id,label(,class_name)?(,probability_.*)?\r\n",
    "report.html": rb'(?s)<!doctype html>\n.{0,200}<link rel="icon" href="data:,">\n<title>',
}


def output(asked: str | None, model_dir: str, name: str) -> contextlib.AbstractContextManager[str]:
    """A path that was `asked` for is overwritten. The default one is only if the file is ours."""
    if asked:
        return contextlib.nullcontext(asked)

    def is_an_early_result(content: bytes) -> bool:
        looks_so = name in _STARTS and re.match(_STARTS[name], content)
        return bool(looks_so) and _began_without_receipts(model_dir)

    return ownership.output(os.path.join(model_dir, name), is_an_early_result)


def _began_without_receipts(model_dir: str) -> bool:
    """Receipts came together with the second rules for reading images."""
    run = run_file.read(model_dir)
    by_suffix = Rules.BY_SUFFIX.value
    return bool(run and run["classes"] and run.get("data_rules", by_suffix) == by_suffix)
