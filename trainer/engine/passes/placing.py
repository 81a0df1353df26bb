"""Fits a replica's program to the kind of device that will run it."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from tpu_trainer.engine.program.model import INPUT_HOST_JOB, AttrValue, Program


def input_host(number: int) -> str:
    """The device under which to trace the input that one of a pod's hosts reads."""
    return f"/job:{INPUT_HOST_JOB}/task:{number}/device:CPU:0"


def host_of(device: str, hosts: Sequence[str]) -> str:
    """The host for an op that was traced under `device`."""
    spec = tf.DeviceSpec.from_string(device)
    return hosts[spec.task if spec.job == INPUT_HOST_JOB else 0]


def place_input(program: Program, hosts: Sequence[str]) -> None:
    for node in program.walk():
        if INPUT_HOST_JOB in node.device:
            node.device = host_of(node.device, hosts)


def forget_devices(program: Program) -> None:
    """Every replica runs the same function, so no node in it may name a device."""
    for node in program.walk():
        node.device = ""


def prepare_for_tpu(program: Program, outside_compilation: Collection[str]) -> None:
    """Keeps control flow whole for XLA, and marks the nodes that asked to run on the host."""
    for node in program.walk():
        node.attrs.pop("_lower_using_switch_merge", None)
    for node in program.nodes:
        if node.name in outside_compilation:
            node.attrs["_xla_outside_compilation"] = AttrValue(s=b"0")
