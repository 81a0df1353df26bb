"""Times legacy models under TensorFlow 2.15.1's TPUEstimator and under ours, in turns.

    python3.11 -m venv .venv-tf215 && .venv-tf215/bin/pip install tensorflow-cpu==2.15.1
    .venv/bin/python benchmarks/speed.py .venv-tf215/bin/python mlp

Run it on an idle machine. Each ratio is of two runs that were next to each other in time.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys

PROGRAM = pathlib.Path(__file__).with_name("legacy_models.py")


def measure(launcher, workload):
    done = subprocess.run([*launcher, PROGRAM, workload], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def spread(values):
    values = list(values)
    return {
        "median": round(statistics.median(values), 2),
        "range": [round(min(values), 2), round(max(values), 2)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python_215", help="a Python that has tensorflow-cpu==2.15.1")
    parser.add_argument("workloads", nargs="+", choices=["mlp", "cnn", "resnet", "transformer"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    launchers = [arguments.python_215], [sys.executable, "-m", "tpu_trainer", "run"]
    for workload in arguments.workloads:
        pairs = [[measure(each, workload) for each in launchers] for _ in range(arguments.rounds)]
        report = {
            figure: {
                "2.15.1": spread(theirs[figure] for theirs, _ in pairs),
                "ours": spread(ours[figure] for _, ours in pairs),
                "ours / 2.15.1": spread(ours[figure] / theirs[figure] for theirs, ours in pairs),
            }
            for figure in ("steps_per_sec", "short_call_secs")
        }
        print(json.dumps({"workload": workload, **report}), flush=True)


if __name__ == "__main__":
    main()
