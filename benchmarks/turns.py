"""Has programs take turns, so that each ratio is of measurements next to each other in time."""

import json
import os
import pathlib
import re
import statistics
import subprocess
import sys

HERE = pathlib.Path(__file__).parent
OURS = [sys.executable, "-m", "tpu_trainer", "run"]
AS_INSTALLED = dict(os.environ)


def take_turns(commands, rounds):
    """For each command's name, each figure that it prints as JSON, with a value for each round."""
    figures = {name: {} for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            for key, value in _run(command).items():
                figures[name].setdefault(key, []).append(value)
    return figures


def _run(command):
    done = subprocess.run(command, env=AS_INSTALLED, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{command} failed.")
    return json.loads(done.stdout.splitlines()[-1])


def ratios(first, second):
    return [a / b for a, b in zip(first, second, strict=True)]


def spread(values):
    summary = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*map(_rounded, summary))


def _rounded(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_row(*cells, is_header=False):
    print("|", " | ".join(cells), "|", flush=True)
    if is_header:
        print("|---" * len(cells) + "|")


def machine():
    """The CPU's name, with its family and model numbers, since cloud CPUs have vague names."""
    facts = dict(re.findall(r"(.+?)\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text()))
    name, family, model = map(facts.get, ("model name", "cpu family", "model"))
    return f"{len(os.sched_getaffinity(0))} cores of {name} (family {family}, model {model})"
