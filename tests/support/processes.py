"""Runs Python and `tpu-trainer` as real processes."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import textwrap

TESTS = pathlib.Path(__file__).parent.parent
TPU_TRAINER = [sys.executable, "-m", "tpu_trainer"]


def environment(**more):
    inherited = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    return inherited | {"PYTHONPATH": python_path(TESTS), **more}


def python_path(first):
    return os.pathsep.join([str(first), *filter(None, [os.environ.get("PYTHONPATH")])])


def run(command, status=0, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True, text=True, timeout=300, env=environment(**env or {}), **options,
    )  # fmt: skip
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_python(code, **options):
    return run([sys.executable, "-c", textwrap.dedent(code)], **options)


def last_line(output):
    return json.loads(output.splitlines()[-1])


def free_addresses(count):
    with contextlib.ExitStack() as sockets:
        servers = [
            sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in servers]
