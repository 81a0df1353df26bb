import json
import random
from unittest import mock

import pytest

from support import processes
from tpu_trainer import UsageError
from tpu_trainer.legacy import magics, notebook
from tpu_trainer.legacy.dialects import Dialects
from tpu_trainer.legacy.shell_script import without_installs


def write(folder, *sources):
    cells = [{"cell_type": "markdown", "source": ["# A title\n", "!exit"]}]
    cells += [{"cell_type": "code", "source": each.splitlines(keepends=True)} for each in sources]
    path = folder / "book.ipynb"
    path.write_text(json.dumps({"nbformat": 4, "cells": cells}))
    return str(path)


def executed(path):
    namespace = {}
    with mock.patch("sys.excepthook"):
        exec(magics.compile_notebook(path, namespace), namespace)
    return namespace


def test_run_gives_cells_one_namespace_and_shows_the_failing_line(tmp_path):
    path = write(
        tmp_path,
        "%matplotlib inline\n!pip install -q tensorflow==1.15\nname = 'sub'\nlen?",
        "from __future__ import print_function\n!mkdir {name}\n%cd $name\n%env COLOUR=red",
        "%%writefile helper.py\nVALUE = 7",
        "%%bash\npip install nothing\necho $COLOUR > colour",
        "%%time\nimport helper\nif helper.VALUE:\n  lines = !cat \\\n colour\n%time n = 2",
        "print(__name__, lines, helper.VALUE, n)\nraise KeyError(name)",
    )
    done = processes.run([*processes.TPU_TRAINER, "run", path], status=1, cwd=tmp_path)
    assert done.stdout == "__main__ ['red'] 7 2\n"
    assert done.stderr.count("Skipping the notebook's `pip install") == 2
    assert "    raise KeyError(name)\n" in done.stderr


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%run other.py", "Cell 3 of the notebook .*: %run needs IPython"),
        ("%%cython\npass", "%%cython needs IPython"),
        ("%tensorflow_version 3", "must be 1.x or 2.x; received '3'"),
        ("x = 1\nprint 'old'", "cannot read cell 3:2 of the notebook"),
    ],
)
def test_what_cannot_be_run_is_refused_before_any_cell_runs(tmp_path, cell, message):
    with pytest.raises(UsageError, match=message):
        executed(write(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')", cell))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"worksheets": []}', '{"cells": [1]}', '{"cells": []}']
)
def test_a_file_with_no_code_cells_is_refused(tmp_path, text):
    (tmp_path / "book.ipynb").write_text(text)
    with pytest.raises(UsageError, match="A notebook must"):
        notebook.read(str(tmp_path / "book.ipynb"))


@pytest.mark.parametrize(
    ("cell", "dialect"),
    [
        ("try:\n  %tensorflow_version 1.x\nexcept Exception:\n  pass", 1),
        ("%tensorflow_version 2.x\ntf.contrib", 2),
        ("tf.contrib", 1),
    ],
)
def test_the_version_magic_decides_the_dialect(tmp_path, cell, dialect):
    assert Dialects(write(tmp_path, "import tensorflow as tf", cell), None).program == dialect


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("pip install -q 'a>=1;b' 2>&1 && mkdir x", ": && mkdir x"),
        (
            "cd a; sudo apt-get update && X=1 /bin/python3 -m pip install . | tail",
            "cd a; : && : | tail",
        ),
        ("if true; then pip install \\\n $(cat a); fi # it's", "if true; then : \\ ; fi # it's"),
        ("cat <<-'E' >f\npip install a\n\tE\npip install b", "cat <<-'E' >f pip install a E :"),
        ("bash -c 'pip install a && ls'; x=$(pip install b)", "bash -c ': && ls'; x=$(: )"),
        ("echo $((1<<2)) <<< a\npip install b", "echo $((1<<2)) <<< a :"),
    ],
)
def test_only_the_command_that_installs_is_skipped(script, left):
    assert without_installs(script).split() == left.split()


def test_text_that_mentions_an_install_is_written_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "pip install a \\\n  b\n"
    cells = f"%%bash\ncat > f <<'EOF'\n{text}EOF", "!echo pip install c 'd; pip install e' >> f"
    executed(write(tmp_path, *cells))
    assert (tmp_path / "f").read_text() == f"{text}pip install c d; pip install e\n"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("# Note\n  a = 1\n  if a:\n    x = 2", 2),
        ("% matplotlib inline\nx = 7 \\\n% 4", 3),
        ("out = !echo a; echo b\nx = out.s, out.n, out.l", ("a b", "a\nb", ["a", "b"])),
        ("a = 1\nx = !echo $a '$a'", ["1 $a"]),
        ("def f(a): return get_ipython().getoutput('echo {a}')\nx = f(4)", ["4"]),
        ("get_ipython().run_line_magic('time', 'x = 5')", 5),
        ("get_ipython().run_cell_magic('time', '', 'x = 6')", 6),
    ],
)
def test_a_cell_means_what_it_does_in_ipython(tmp_path, cell, expected):
    assert executed(write(tmp_path, cell))["x"] == expected


def test_check_reads_a_module_that_the_notebook_writes(tmp_path):
    (tmp_path / "model.py").write_text("print 'stale'")
    model = "%%writefile model.py\nimport tensorflow as tf\ntf.reduce_meen(1)"
    path = write(tmp_path, model, "%%writefile other.py\n", "import model, other")
    done = processes.run([*processes.TPU_TRAINER, "run", "--check", path], cwd=tmp_path)
    assert "cell 2:3: may fail: There is no tf.reduce_meen" in done.stdout + done.stderr
    assert processes.last_line(done.stdout)["not_installed"] == []


def test_python_that_looks_like_magic_is_kept_and_lines_keep_their_places(tmp_path):
    rng = random.Random(0)
    python = [
        "seen.append('''\n!rm it\n%cd there\n''')",
        "seen.append(7\n% 4)",
        "seen.append(1\n!= 2)",
        "ls = cd = 3\nseen.append(ls -cd)",
        "# !comment",
    ]
    magic = [
        "%matplotlib inline",
        "%config it's (odd",
        "if seen:\n  %load_ext a \\\n b",
        "for _ in 'a':\n\t%time 1",
        "seen??",
    ]
    for _ in range(200):
        cells = [rng.choices(python + magic, k=rng.randint(1, 6)) for _ in range(3)]
        expected = {"seen": []}
        exec("\n".join(part for cell in cells for part in cell if part in python), expected)
        texts = ["\n".join(cell) for cell in cells]
        path = write(tmp_path, "seen = []", *texts[:-1], texts[-1] + "\nlast = 1")
        assert executed(path)["seen"] == expected["seen"]
        book = notebook.read(path)
        assert book.place(len(book.lines)) == f"cell 5:{texts[-1].count(chr(10)) + 2}"
