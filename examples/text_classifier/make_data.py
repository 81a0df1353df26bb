"""Writes a small, real text data set that needs no download: which package is a docstring from?

python make_data.py FOLDER
"""

import ast
import csv
import pathlib
import random
import sys
import sysconfig

PACKAGES = ["asyncio", "email", "logging", "unittest"]


def docstrings(package):
    folder = pathlib.Path(sysconfig.get_path("stdlib"), package)
    for path in sorted(folder.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                yield " ".join(ast.get_docstring(node).split())


def main(folder):
    labels = {text: label for label, name in enumerate(PACKAGES) for text in docstrings(name)}
    rows = sorted(labels.items())
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    held_out = len(rows) // 5
    for name, part in (("test.csv", rows[:held_out]), ("train.csv", rows[held_out:])):
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *part])
        print(f"{folder / name}: {len(part)} rows")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
