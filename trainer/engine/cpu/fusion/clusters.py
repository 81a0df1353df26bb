"""Groups fusible nodes into clusters, and keeps those that pay for their compile time.

Each node gets a level, which rises along every edge that fusion cannot cross. A cluster is a
connected piece of one level, so clusters never form a cycle. The rules are local, so equal layers
get equal clusters.
"""

import collections

from tpu_trainer.engine.cpu.fusion.dataflow import VIEWS, Dataflow
from tpu_trainer.engine.ir.program import Node

Cluster = list[Node]  # In program order.

# A learning rate would otherwise join every variable's update into one cluster.
_MOST_USES_OF_A_SCALAR = 4
# Costs are counted in elements that an op writes, of about 0.2 ns each. Compiling takes 50 ms, and
# 3 ms more for each op. These let a cluster win that back in some 500 steps.
CALL_COST = 100_000
COMPILE_COST, COMPILE_COST_PER_OP = 500_000, 30_000
_MOST_OPS = 500  # Compile time grows faster than a cluster.


def find_clusters(flow: Dataflow) -> list[Cluster]:
    levels = _levels(flow)
    leaders = {name: name for name in flow.fusible}

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = name = leaders[leaders[name]]
        return name

    for name in flow.fusible:
        for producer in flow.producers[name]:
            if levels[producer] == levels[name]:
                leaders[leader(producer)] = leader(name)
    clusters = collections.defaultdict(list)
    for name, node in flow.nodes.items():
        if name in flow.fusible:
            clusters[leader(name)].append(node)
    return list(clusters.values())


def worth_compiling(flow: Dataflow, clusters: list[Cluster]) -> list[Cluster]:
    alike = collections.defaultdict(list)
    for cluster in clusters:
        alike[tuple((node.op, flow.shape_of(node.ref)) for node in cluster)].append(cluster)
    return [
        cluster
        for ops, group in alike.items()
        if len(ops) <= _MOST_OPS
        and len(group) * saving(flow, group[0]) >= COMPILE_COST + len(ops) * COMPILE_COST_PER_OP
        for cluster in group
    ]


def saving(flow: Dataflow, cluster: Cluster) -> int:
    """Roughly how many elements fewer are written at each step, if `cluster` is fused."""
    written = [flow.size(node.ref) for node in cluster if node.op not in VIEWS]
    return sum(written) - max(written, default=0) - CALL_COST


def _levels(flow: Dataflow) -> dict[str, int]:
    def rise(producer: str, consumer: str) -> int:
        return 0 if _may_join(flow, producer, consumer) else 1

    levels: dict[str, int] = {}
    for name, producers in flow.producers.items():
        levels[name] = max((levels[each] + rise(each, name) for each in producers), default=0)

    # What could run early, such as the decay of an optimizer's slot, waits to join its consumer.
    for name in reversed(flow.nodes):
        if name in flow.fusible and not _reduces(flow, flow.nodes[name]):
            latest = {each: levels[each] - rise(name, each) for each in flow.consumers[name]}
            level = min(latest.values(), default=levels[name])
            if any(levels[each] == level for each in latest):
                levels[name] = level
    return levels


def _may_join(flow: Dataflow, producer: str, consumer: str) -> bool:
    if producer not in flow.fusible or consumer not in flow.fusible:
        return False
    node = flow.nodes[producer]
    is_shared = len(flow.consumers[producer]) > _MOST_USES_OF_A_SCALAR and flow.size(node.ref) == 1
    return not is_shared and node.device == flow.nodes[consumer].device


def _reduces(flow: Dataflow, node: Node) -> bool:
    """Delaying such a node would keep its larger operand in memory."""
    return any(
        flow.size(ref) > flow.size(node.ref) for ref in node.inputs if ref not in flow.literals
    )
