import json

import pytest

from support.images import write_folders
from tpu_trainer.cli import main


@pytest.fixture
def command(capsys):
    """Runs `tpu-trainer` in this process. Returns its last line, or its complaint."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return json.loads(output.out.splitlines()[-1]) if status == 0 else output.err

    return run


@pytest.fixture
def recipe(tmp_path):
    """The flags of a quick run on a folder of red and blue squares."""
    return [
        f"--data_dir={write_folders(tmp_path / 'colors')}",
        *("--config=small-cnn", "--image_size=8", "--train_batch_size=8", "--num_shards=2"),
    ]
