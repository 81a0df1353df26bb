"""Chooses the tensors that a cluster computes again, rather than read from an earlier one.

A GELU's gradient uses five of its forward pass's tensors, which all follow from its input. Keeping
only that input saves both time and memory.
"""

from collections.abc import Collection

from tpu_trainer.engine.cpu.fusion.dataflow import ELEMENTWISE, Dataflow
from tpu_trainer.engine.ir.program import Ref


def recomputable(flow: Dataflow, fused: Collection[str], stored: Collection[Ref]) -> set[Ref]:
    """The `fused` nodes that are elementwise functions of one large tensor, no wider than theirs.

    `stored` are in memory in any case.
    """
    origins: dict[Ref, Ref] = {}
    for name, node in flow.nodes.items():
        if name not in fused or node.op not in ELEMENTWISE or node.ref in stored:
            continue
        size = flow.size(node.ref)
        large = [ref for ref in node.inputs if ref not in flow.literals and flow.size(ref) == size]
        sources = {origins.get(ref, ref) for ref in large}
        if len(sources) == 1 and flow.dtypes[origin := sources.pop()].size <= node.outputs[0].size:
            origins[node.ref] = origin
    return set(origins)
