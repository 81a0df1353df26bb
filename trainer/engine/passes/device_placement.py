"""Fits a replica's program to the kind of device that will run it."""

from collections.abc import Sequence

import tensorflow as tf

from tpu_trainer.common.errors import TpuRuleError
from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir.functionalize.branches import CHECKS_RESULT, STANDS_FOR_SHAPE
from tpu_trainer.engine.ir.program import INPUT_HOST_JOB, Program


def input_host(number: int) -> str:
    """The device string under which to trace the input pipeline of a pod's host `number`."""
    return f"/job:{INPUT_HOST_JOB}/task:{number}/device:CPU:0"


def host_of(device: str, hosts: Sequence[str]) -> str:
    """The host for an op that was traced under `device`."""
    spec = tf.DeviceSpec.from_string(device)
    return hosts[spec.task if spec.job == INPUT_HOST_JOB else 0]


def place_input(program: Program, hosts: Sequence[str]) -> None:
    """Replaces the devices from `input_host` with the real hosts."""
    for node in program.walk():
        if INPUT_HOST_JOB in node.device:
            node.device = host_of(node.device, hosts)


def forget_devices(program: Program, placement: Placement) -> None:
    """Clears device assignments: every replica runs this same function on its own device."""
    kept = ["CPU"] if placement.kind == "GPU" else []
    if placement.is_tpu and placement.cores_per_replica > 1:
        kept.append("TPU_REPLICATED_CORE")  # From `tf.tpu.core`, a core within the replica.
    for node in program.walk():
        if tf.DeviceSpec.from_string(node.device).device_type not in kept:
            node.device = ""


def forget_tpu_cores(program: Program) -> None:
    """For a program that no TPU runs. Each replica runs whole, so shardings mean nothing."""
    for node in program.walk():
        if "TPU" in node.device:
            node.device = ""
        if node.op == "XlaSharding":
            node.op, node.attrs = "Identity", {"T": node.attrs["T"]}


def keep_control_flow_whole(program: Program) -> None:
    """Stops `If` and `While` from being lowered to Switch and Merge, which XLA cannot compile."""
    for node in program.walk():
        node.attrs.pop("_lower_using_switch_merge", None)
        if STANDS_FOR_SHAPE in node.attrs:
            node.op = "FakeParam"
            node.attrs = {"dtype": node.attrs["dtype"], "shape": node.attrs[STANDS_FOR_SHAPE]}
        elif CHECKS_RESULT in node.attrs:
            raise TpuRuleError(
                "On a TPU, a tensor may leave a cond only as its result; "
                f"{node.attrs[CHECKS_RESULT].s.decode()} depends on one that leaves otherwise. "
                "Have both branches return it."
            )
