"""What old programs expect of imports, Python, NumPy, tf-keras and Colab.

Starting TensorFlow takes seconds, so one program runs every case, and each test reads its result.
"""

import json

import pytest

from support import old_world, processes
from tpu_trainer.legacy import typos
from tpu_trainer.legacy.installed import is_installed


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old_world")
    unnamed = dict.fromkeys(("TPU_NAME", "COLAB_TPU_ADDR", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS"), "")
    command = [*processes.TPU_TRAINER, "run", "--tensorflow=2", "-m", "support.old_world"]
    return processes.last_line(processes.run(command, cwd=folder, env=unnamed).stdout)


@pytest.mark.parametrize("case", [name for name in vars(old_world) if name.startswith("case_")])
def test_under_run(failures, case):
    assert failures[case] is None, failures[case]


def test_a_package_is_installed_if_a_dist_info_lists_it(tmp_path):
    for folder, record in (("libs", "theirs/a.py,,\nsingle.py,,\n"), ("bazel", None)):
        info = tmp_path / folder / "theirs-1.0.dist-info"
        info.mkdir(parents=True)
        (info.parent / "theirs").mkdir()
        if record:
            (info / "RECORD").write_text(record)
    expected = {
        "libs/theirs/deep/a.py": True,
        "libs/single.py": True,
        "bazel/theirs/a.py": True,
        "libs/mine.py": False,
        "site-packages/mine/a.py": False,
    }
    assert {path: is_installed(str(tmp_path / path)) for path in expected} == expected
    assert is_installed(json.__file__) and is_installed(pytest.__file__)


@pytest.mark.parametrize(
    ("typed", "is_typo"),
    [
        *[(each, True) for each in ("GRUCel", "GRUCelll", "GRUCall", "GURCell", "GruCell")],
        *[(each, False) for each in ("GRUBlockCell", "SGUCell", "Cell", "GRUCell")],
    ],
)
def test_a_typo_is_one_slip_from_a_known_name(typed, is_typo):
    message = f"There is no rnn.{typed}. Did you mean GRUCell?"
    assert typos.explain(f"rnn.{typed}", ["GRUCell", "LSTMCell"]) == (message if is_typo else None)
