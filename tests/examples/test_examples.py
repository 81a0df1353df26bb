"""Runs the tutorial and the examples as their pages print them."""

import csv
import json
import os
import pathlib
import re
import sys

from support import processes

ROOT = pathlib.Path(__file__).parents[2]


def blocks(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def shell(script, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return processes.run(["bash", "-ec", script], cwd=folder, env={"PATH": path}).stdout


def example(word, tmp_path):
    (script,) = (text for _, text in blocks("examples/README.md") if word in text)
    return shell(script.replace("/tmp/", f"{tmp_path}/"), ROOT / "examples").splitlines()


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_the_tutorial(tmp_path):
    for language, text in blocks("docs/tutorial.md"):
        if language == "python":
            with open(tmp_path / "ring.py", "a") as file:
                file.write(text)
        else:
            said = shell(text, tmp_path)
    assert said == "[1 0]\n"
    scored = (tmp_path / "runs/wide/eval/results.jsonl").read_text().splitlines()
    scores = {line["global_step"]: line["accuracy"] for line in map(json.loads, scored)}
    assert list(scores) == [0, 500, 1000, 1500]
    pairs = zip(rows(tmp_path / "guesses.csv")[1:], rows(tmp_path / "data/test.csv"), strict=True)
    right = sum(guess[0] == truth[2] for guess, truth in pairs)
    assert right == round(999 * max(scores.values())) > 900
    assert "<th>width</th><td>4</td><td>32</td>" in (tmp_path / "compared.html").read_text()


def test_the_text_classifier(tmp_path):
    *_, trained, _, exported = example("text_classifier", tmp_path)
    assert json.loads(trained)["accuracy"] > 0.8
    assert rows(tmp_path / "runs/text/predictions.csv")[1][0] == "0"  # asyncio
    assert pathlib.Path(json.loads(exported)["export_dir"], "saved_model.pb").exists()


def test_the_tf1_program(tmp_path):
    trainer, sidecar, reported = example("spirals", tmp_path)
    assert trainer == sidecar
    assert float(trainer.split()[-1]) > 0.95
    assert "<h3>Accuracy" in pathlib.Path(json.loads(reported)["report"]).read_text()


def test_the_notebook():
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    checks = "assert scores[0.01]['mae'] < 0.2 < scores[0.0001]['mae']; print(open(page).read())"
    assert "<h1>2 runs</h1>" in processes.run_python("\n".join([*code, checks])).stdout
