"""`run --check`. Its verdicts are compared with what happens when the same programs run."""

import ast
import random
import textwrap

import pytest

from support import checked_programs, processes
from tpu_trainer.legacy import control_flow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [*processes.TPU_TRAINER, "run", "--tensorflow=1", "-m", "support.checked_programs"]
    return processes.last_line(processes.run(command, cwd=tmp_path_factory.mktemp("check")).stdout)


@pytest.mark.parametrize("name", checked_programs.PROGRAMS)
def test_the_verdict_is_true_of_the_program(outcomes, name):
    verdict, outcome = name.partition(":")[0], outcomes[name]
    summary = outcome["summary"]
    said = "will" if summary["missing"] else "may" if summary["may_fail"] else "fine"
    assert said == verdict, outcome
    assert bool(outcome["error"]) == (verdict == "will"), outcome


def test_a_typo_is_not_called_a_removed_name(outcomes):
    assert [line.partition(" fail: ")[2] for line in outcomes["will: typos"]["lines"]] == [
        "There is no tf.nn.rellu. Did you mean relu?",
        "There is no tf.contrib.layers.layer_nrom. Did you mean layer_norm?",
        "There is no tf.reduce_meen. Did you mean reduce_mean?",
    ]


def test_a_folder_fails_only_if_all_its_scripts_do(outcomes):
    some, every = outcomes["folders"]
    assert (some["missing"], some["failing_scripts"]) == ([], ["folder/bad.py"])
    assert some["may_fail"] == ["Python 3", "tf.contrib.rnn.NASCell"]
    assert (every["missing"], every["not_installed"]) == (
        ["tf.contrib.rnn.NASCell"],
        ["absent_one"],
    )


def test_what_is_said_always_to_run_does_run():
    rng, claims = random.Random(0), 0
    blocks = [
        "if coin():\n{}", "if coin():\n{}\nelse:\n{}", "for _ in range(coin()):\n{}",
        "while coin():\n{}", "with nullcontext(mark(#)):\n{}", "def inner():\n{}",
        "try:\n    1 / coin()\n{}\nexcept ZeroDivisionError:\n{}", "try:\n{}\nfinally:\n{}",
        "with suppress(ZeroDivisionError):\n    1 / coin()\n{}",
    ]  # fmt: skip
    simple = [
        "mark(#)", "mark(#)", "return mark(#)", "coin() and mark(#)", "lambda: mark(#)",
        "mark(#) if coin() else mark(#)", "[mark(#) for _ in range(coin())]", "sys.exit()",
    ]  # fmt: skip

    def block(depth):
        parts = rng.choices(simple + blocks * bool(depth), k=rng.randint(1, 3))
        filled = (
            each.format(*(block(depth - 1) for _ in range(each.count("{}")))) for each in parts
        )
        return textwrap.indent("\n".join(filled), "    ")

    for _ in range(300):
        first, *rest = f"def program():\n{block(2)}".split("#")
        source = first + "".join(f"{number}{text}" for number, text in enumerate(rest))
        nodes = control_flow.always_run(ast.parse(source).body[0].body)
        calls = (each for each in nodes if isinstance(each, ast.Call))
        sure = {each.args[0].value for each in calls if control_flow.called_name(each) == "mark"}
        claims += len(sure)
        for _ in range(5):
            ran = set()
            names = {"mark": ran.add, "coin": lambda: rng.randint(0, 1)}
            exec(f"import sys\nfrom contextlib import *\n{source}", names)
            exec("with suppress(SystemExit): program()", names)
            assert sure <= ran, source
    assert claims > 100
