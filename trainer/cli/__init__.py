"""The `tpu-trainer` command: flags in, exit status out."""

from tpu_trainer.cli.dispatch import main

__all__ = ["main"]
