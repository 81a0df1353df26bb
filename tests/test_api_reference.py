"""docs/reference.md is the only reference that users have, so it must be complete and current."""

import ast
import pathlib
import re
import runpy
import types

import pytest

import tpu_trainer

TOOL = pathlib.Path(__file__).parent.parent / "tools" / "api_reference.py"
HEADINGS = {"Args", "Attributes", "Example"}


@pytest.fixture(scope="module")
def tool():
    return types.SimpleNamespace(**runpy.run_path(str(TOOL)))


def test_the_page_is_current(tool):
    assert tool.PAGE.read_text(encoding="utf-8") == tool.render(), "Run `make reference`."


def test_every_public_name_has_a_docstring(tool):
    entries = {each.name: each for each in tool.entries()}
    nested = {"Estimator.train", "Estimator.model_dir", "early_stopping.stop_if_lower_hook"}
    assert entries.keys() >= {*tpu_trainer.__all__, *nested}
    # A dataclass or a named tuple with no docstring gets its signature as one.
    bare = [n for n, each in entries.items() if re.fullmatch(r"(\w+\(.*\))?", each.docstring)]
    assert bare == []


def test_args_name_exactly_the_arguments(tool):
    wrong = {}
    for entry in tool.entries():
        actual = set(entry.signature.parameters) if entry.signature else set()
        listed = ",".join(each.arg_name for each in entry.described("param"))
        if difference := actual ^ set(re.findall(r"\w+", listed)):
            wrong[entry.name] = sorted(difference)
    assert wrong == {}


def test_examples_are_python(tool):
    examples = {each.name: each.example for each in tool.entries() if each.example}
    assert "Estimator" in examples
    for name, code in examples.items():
        ast.parse(code, name)


def test_no_word_of_a_docstring_is_lost(tool):
    """The parser silently drops a paragraph that follows a section."""
    lost = {}
    for entry in tool.entries():
        shown = re.findall(r"\w+", "\n".join(tool.blocks_of(entry)))
        if words := set(re.findall(r"\w+", entry.docstring)) - {*shown, *HEADINGS}:
            lost[entry.name] = sorted(words)
    assert lost == {}
