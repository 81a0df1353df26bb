"""Our results against those that TensorFlow 2.15.1 and 1.15.5 gave for the same programs."""

import functools
import json
import pathlib
import tempfile

import pytest

from support import processes

FOLDER = pathlib.Path(__file__).parent / "differential"
RECORDED = {
    path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("recorded/*.json"))
}


@functools.cache
def ours(recording):
    arguments = RECORDED[recording]["made with"]["arguments"]
    with tempfile.NamedTemporaryFile() as output:
        processes.run(
            [*processes.TPU_TRAINER, "run", FOLDER / "run_cases.py", output.name, *arguments]
        )
        return json.load(output)


def leaves(value, path=""):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            where: leaf
            for key, item in items
            for where, leaf in leaves(item, f"{path}/{key}").items()
        }
    return {path: value if isinstance(value, float) else json.dumps(value)}


@pytest.mark.parametrize(
    ("recording", "case"),
    [(name, case) for name, cases in RECORDED.items() for case in cases if case != "made with"],
)
def test_results_are_the_originals(recording, case):
    actual, expected = leaves(ours(recording)[case]), leaves(RECORDED[recording][case])
    assert "/raised" not in actual, json.loads(actual["/raised"])
    assert actual == {
        where: pytest.approx(leaf, rel=1e-4, abs=1e-5) if isinstance(leaf, float) else leaf
        for where, leaf in expected.items()
    }
