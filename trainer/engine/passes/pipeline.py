"""The order in which the passes run on one replica's step.

`make_plan` calls `rewrite`, checks the result, and then calls `split_into_stages`.
"""

import contextlib
import functools
from collections.abc import Collection

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.devices import Placement
from tpu_trainer.engine import cpu, memory
from tpu_trainer.engine.ir import collectives
from tpu_trainer.engine.ir.function_writer import Lifted
from tpu_trainer.engine.ir.program import Program, Ref, VariableSpec
from tpu_trainer.engine.ir.resource_access import written_resources
from tpu_trainer.engine.passes import (
    control_deps,
    device_placement,
    outside_compilation,
    replica_id,
    split_at_collectives,
    stateless_rng,
    uniformity,
)
from tpu_trainer.engine.passes.split_at_collectives import Schedule
from tpu_trainer.engine.state import State
from tpu_trainer.engine.trace import Trace
from tpu_trainer.engine.workspace import Home


def rewrite(
    model: Program, trace: Trace, placement: Placement, tuning: cpu.Tuning
) -> dict[VariableSpec, stateless_rng.PhiloxState]:
    """Rewrites `model` in place. Returns the RNG variables it now needs, with initial values."""
    # 1. CPU optimizations. They look shapes up in the traced graph, so they must come first.
    tuning.rewrite(model)

    # 2. Move the state of seeded random ops into variables.
    streams = stateless_rng.control_streams(model, per_replica=placement.replicas > 1)
    trace.ordered_variables.update(stream.name for stream in streams)
    stateless_rng.key_keras_seeds(model, trace.keras_seed_variables)

    # 3. Make the replica's number an argument.
    replica_id.pass_replica_id(model, placement.replicas)

    # 4. Order the reads and writes of each variable, including the ones just added.
    order(model, trace)

    # 5. Fit the program to its device.
    if placement.is_tpu or len(placement.devices) > 1:
        device_placement.forget_devices(model, placement)
    if placement.is_tpu:
        device_placement.keep_control_flow_whole(model)
        outside_compilation.mark(model, trace.outside_compilation_ops)
    return streams


def split_into_stages(
    model: Program, state: State, varying: Collection[Ref], tuning: cpu.Tuning
) -> Schedule:
    """Splits a rewritten step into the functions that run between its collectives.

    `varying` are the inputs that differ between replicas.
    """
    placement = state.placement
    if placement.is_tpu:  # XLA runs collectives inside the function.
        with contextlib.suppress(UnsupportedError):  # It knows more constants than we do.
            collectives.read_collectives(model, placement.replicas)
        return split_at_collectives.whole(model, functools.partial(state.lift, on_a_tpu=True))
    if placement.replicas == 1:
        collectives.drop_all_reduces(model)
    found = collectives.read_collectives(model, placement.replicas)

    # 6. Find what the replicas of a device can share.
    variables = model.variables()
    separate = {ref for ref, spec in variables.items() if _is_known_to_vary(state, spec)}
    if placement.replicas_per_device > 1:
        on_host = {ref for ref, spec in variables.items() if state.home_of(spec) is Home.HOST}
        separate |= on_host & written_resources(model)  # Every replica writes the one copy.
        varying = [*varying, replica_id.REPLICA_ID, stateless_rng.POSITION]
        separate = uniformity.mark_uniform(model, found, varying, separate)
    memory.check_step(state, model, [variables[ref] for ref in separate])
    state.keep_separate([spec for ref, spec in variables.items() if ref in separate])

    # 7. Split the step at its collectives, and fuse ops within each piece.
    def lift(stage: Program) -> Lifted:
        return state.lift(tuning.fuse(stage))

    if not found and placement.replicas_per_device == 1:
        return split_at_collectives.whole(model, lift)
    return split_at_collectives.split(model, found, lift)


def _is_known_to_vary(state: State, spec: VariableSpec) -> bool:
    return spec.name in state.separate or spec.name in state.trace.per_replica.slices


def order(program: Program, trace: Trace) -> None:
    """Adds control dependencies. The host's parts of a step get this pass and no other."""
    # A Session starts a read with no dependencies at once, so TF1 code sees the value from before
    # the step, wherever the read was written. Keras 3 expects program order instead.
    variables = program.variables()
    early_reads = [
        node.name
        for node in program.nodes
        if node.op == "ReadVariableOp"
        and not node.after
        and node.inputs[0] in variables
        and variables[node.inputs[0]].name not in trace.ordered_variables
    ]
    control_deps.order(program, first=[*trace.first_ops, *early_reads])
