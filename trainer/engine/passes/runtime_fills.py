"""Keeps the runtime from constant-folding the `Fill` ops of a function that runs once.

It would compute each on one thread, and hold three copies. For the zeros that start BERT-Base's
optimizer, that takes four seconds and 2 GB.
"""

import dataclasses

from tpu_trainer.engine.ir.program import Node, Program, make_node


def keep(program: Program) -> None:
    dtypes = program.dtypes()

    def unfoldable(fill: Node) -> list[Node]:
        dims, value = fill.inputs
        # Despite its name, this is a stateful identity. Nothing after it is folded.
        guard = make_node(f"{fill.name}/unfolded", "GuaranteeConst", [dims], T=dtypes[dims])
        return [guard, dataclasses.replace(fill, inputs=[guard.ref, value])]

    program.replace_nodes({node.name for node in program.nodes if node.op == "Fill"}, unfoldable)
