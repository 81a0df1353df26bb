"""`data convert`."""

from typing import Any

from absl.flags import FlagValues

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import conversion
from tpu_trainer.input.sources import open_source

_IMAGE_SIZE = 32


def convert(flags: FlagValues) -> dict[str, Any]:
    if flags.output_dir is None:
        raise UsageError("data convert needs --output_dir, the folder to write to.")
    source = open_source(flags.data_dir, flags.dataset)
    folder, examples = conversion.convert(source, flags.output_dir, flags.image_size or _IMAGE_SIZE)
    return {"examples": examples, "folder": folder}
