"""Functionalizes TF1 control flow: converts Switch, Merge, Enter and Exit to `If` and `While`.

A program is traced with the control flow that it chose, since seeds, names and collections depend
on that. Converting afterwards means that no pass has to handle a dead tensor or a cycle.
"""

import tensorflow as tf

from tpu_trainer.engine.ir.functionalize.branches import ShapeOf, functionalize_branches
from tpu_trainer.engine.ir.functionalize.loops import functionalize_loops
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Program

_PRIMITIVES = frozenset({"Switch", "Merge", "Enter", "Exit", "NextIteration", "ControlTrigger"})


def functionalize(program: Program, shape_of: ShapeOf) -> None:
    """Converts in place. Tensors outside loops keep their names. Dataset functions are skipped."""
    for node in program.nodes:
        for body in node.all_bodies() if node.op in CONTROL_FLOW else ():
            functionalize(body, lambda _: tf.TensorShape(None))
    if any(node.op in _PRIMITIVES for node in program.nodes):
        functionalize_loops(program, lambda body: functionalize_branches(body, shape_of))
        functionalize_branches(program, shape_of)
