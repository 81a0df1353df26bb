"""The commands that are methods of `Experiment`."""

from typing import Any

from tpu_trainer.cli.parser import Invocation
from tpu_trainer.experiment.experiment import Experiment
from tpu_trainer.input.sources import sample


def demo(call: Invocation) -> dict[str, Any]:
    recipe = call.config.config or "small-cnn"
    return _experiment(call).train_and_eval(config=recipe, dataset=sample.NAME)


def train_and_eval(call: Invocation) -> dict[str, Any]:
    return _experiment(call).train_and_eval()


def train(call: Invocation) -> dict[str, Any]:
    return _experiment(call).train()


def evaluate(call: Invocation) -> dict[str, Any]:
    return _experiment(call).eval()


def predict(call: Invocation) -> dict[str, Any]:
    return _experiment(call).predict(*call.paths)


def export(call: Invocation) -> dict[str, Any]:
    return _experiment(call).export()


def report(call: Invocation) -> dict[str, Any]:
    return _experiment(call).report(*call.paths)


def preflight(call: Invocation) -> dict[str, Any]:
    return _experiment(call).preflight(call.flags.mode or "train")


def _experiment(call: Invocation) -> Experiment:
    return Experiment(**call.config.given_values())
