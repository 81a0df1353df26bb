"""Runs the `case_*` functions of some modules here, and writes what they return as JSON.

    run_cases.py OUTPUT.json [--v1] MODULE[:CASE] ...

Under a real old TensorFlow this makes a file in `recorded/`, whose first entry says how. Under
`tpu-trainer run` it makes the file to compare with that one.
"""

import faulthandler
import importlib
import json
import sys
import tempfile
import traceback

import numpy as np
import tensorflow.compat.v1 as tf


def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return plain(value.tolist())
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}")
    return value.decode() if isinstance(value, bytes) else value


def outcome(case):
    faulthandler.dump_traceback_later(120, exit=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            return plain(case(folder))
        except Exception:
            return {"raised": traceback.format_exc()}


def main(output, *arguments):
    if "--v1" in arguments:
        tf.disable_v2_behavior()
    results = {"made with": {"tensorflow": tf.__version__, "arguments": arguments}}
    for argument in (each for each in arguments if each != "--v1"):
        module, _, only = argument.partition(":")
        for name, case in list(vars(importlib.import_module(module)).items()):
            if name.startswith("case_" + only):
                results[f"{module}.{name[5:]}"] = outcome(case)
    lines = [
        f"{json.dumps(name)}: {json.dumps(each, sort_keys=True)}" for name, each in results.items()
    ]
    with open(output, "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
