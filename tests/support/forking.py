"""Real processes that start at once, forked from one that has already imported TensorFlow."""

import logging
import multiprocessing
import os
import signal
import time

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tpu_trainer.api", "tpu_trainer.experiment.training"])


class Child:
    """Calls an importable function, with its output going to `log`.

    `environment` is added to its variables, too late for those that TensorFlow reads as it loads.
    """

    def __init__(self, log, function, *arguments, environment=(), **options):
        self._log = log
        log.touch()
        self._process = _context.Process(
            target=_enter, args=(log, environment, function, arguments, options), daemon=True
        )
        self._process.start()

    @property
    def output(self):
        return self._log.read_text()

    def is_running(self):
        return self._process.is_alive()

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait_until(self, condition, secs=200):
        deadline = time.monotonic() + secs
        while not condition():
            assert self.is_running() or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def status(self, secs=200):
        self._process.join(secs)
        if self._process.is_alive():
            self._process.kill()
            raise AssertionError(f"It did not end:\n{self.output}")
        return self._process.exitcode


def wait_for(condition, explain, secs=200):
    deadline = time.monotonic() + secs
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)


def run_command(*arguments):
    from tpu_trainer.cli import main

    raise SystemExit(main(list(map(str, arguments))))


def _enter(log, environment, function, arguments, options):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    logging.getLogger("tensorflow.tpu_trainer").setLevel(logging.INFO)
    function(*arguments, **options)
