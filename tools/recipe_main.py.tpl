"""Runs one command of tpu-trainer on one recipe. Written by tools/recipe.bzl."""

import os
import pathlib
import sys

from tpu_trainer.cli import main

if __name__ == "__main__":
    runfiles = str(pathlib.Path(os.path.abspath(__file__)).parents[%DEPTH%])
    sys.argv[1:1] = [each.replace("%RUNFILES%", runfiles) for each in %ARGUMENTS%]
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))  # Paths in flags are the caller's.
    sys.exit(main())
