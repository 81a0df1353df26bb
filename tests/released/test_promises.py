"""What each release offered still works, and what it stored still opens."""

import json
import pathlib
import runpy
import tarfile

import pytest

from support import promises


@pytest.fixture(params=sorted(pathlib.Path(__file__).parent.glob("*.tar.xz")), ids=lambda p: p.name)
def seen(request, tmp_path, monkeypatch):
    """Unpacks what the release stored, and returns what it made of that itself."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "seen.json").read_text())


def test_every_flag_and_argument_is_still_there(seen):
    flags, signatures = promises.flags(), promises.signatures()
    for command, before in seen["flags"].items():
        assert set(before) <= set(flags[command]), command
    for name, before in seen["signatures"].items():
        assert signatures[name][: len(before)] == before, name


def test_what_was_stored_gives_the_same_results_and_goes_on(seen):
    now = promises.use()
    assert now["exact"] == seen["exact"]
    assert now["close"] == pytest.approx(seen["close"], rel=1e-3)


def test_recipes_that_users_copied_still_import_and_now_train(seen):
    for path in pathlib.Path("copied").iterdir():
        assert callable(runpy.run_path(str(path))["model_fn"])
    flags = "--config=copied/small_cnn.py --data_dir=photos --image_size=4 --model_dir=new"
    assert promises.result(f"{flags} --train_steps=2 --report=false")["examples"] == 10
