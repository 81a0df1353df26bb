"""Fits a replica's program to the kind of device that will run it."""

from collections.abc import Collection

from tpu_trainer.engine.program.model import AttrValue, Program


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
