import shutil

import pytest

from support import line_recipe
from tpu_trainer import Experiment


@pytest.fixture
def recipe_file(tmp_path):
    """A copy of the recipe that a test may edit."""
    return shutil.copy(line_recipe.__file__, tmp_path / "line.py")


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run of 12 steps, scored at every fourth."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    Experiment(line_recipe.__file__, model_dir=folder, train_batch_size=8).train_and_eval(
        train_steps=12, steps_per_eval=4
    )
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A copy of it, to change."""
    return shutil.copytree(finished, tmp_path / "run")
