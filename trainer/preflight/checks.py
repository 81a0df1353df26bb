"""Traces, lowers and compiles a call that a dry run intercepted, and returns the verdict."""

import dataclasses
import functools
import inspect

import tensorflow as tf

from tpu_trainer.common import storage
from tpu_trainer.common.errors import TpuRuleError
from tpu_trainer.common.log import logger
from tpu_trainer.devices import Placement, topology
from tpu_trainer.engine.source_lines import shown, users_line
from tpu_trainer.estimator.dry_run import Call
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.preflight import advice, batch_search, compiler, lowering
from tpu_trainer.preflight.accelerators import Accelerator
from tpu_trainer.preflight.obstacles import ObstacleError
from tpu_trainer.preflight.verdict import Verdict


@dataclasses.dataclass(frozen=True)
class _Imagined(Placement):
    """Lists a TPU's cores and hosts for tracing, but keeps one copy of each variable on the CPU."""

    cores: tuple[str, ...] = ()

    @property
    def devices(self) -> tuple[str, ...]:
        return self.cores


def imagine(accelerator: Accelerator, cores_per_replica: int = 1) -> Placement:
    grid = topology.plausible(accelerator.cores, accelerator.hosts)
    assignment = topology.assign(grid, cores_per_replica)
    first_cores = tuple(
        f"/job:localhost/replica:0{assignment.tpu_device(replica)}"
        for replica in range(assignment.num_replicas)
    )
    return _Imagined(
        tf.distribute.OneDeviceStrategy("/device:CPU:0"),
        cores_per_replica=cores_per_replica,
        tpu_topology=grid,
        cores=first_cores,
    )


def examine(call: Call, accelerator: Accelerator, find_largest_batch: bool) -> Verdict:
    verdict = Verdict(accelerator, call.mode, call.batch_size)
    try:
        graph = call.trace(call.batch_size)
        verdict.advice = list(advice.advise(graph))
        if compiler.is_installed():
            verdict.compiled = _compile(graph, accelerator)
        else:
            lowering.lower(graph.trace, graph.step, graph.replication.placement)
            verdict.lowered, verdict.not_checked = True, compiler.NOT_INSTALLED
    except lowering.CannotLowerError as error:
        verdict.not_checked = str(error)
    except TpuRuleError as error:
        is_about_input = "input_fn" in str(error)
        verdict.problem = str(error)
        verdict.place = _defined_at(call.input_fn if is_about_input else call.model.model_fn)
    except ObstacleError as error:
        verdict.problem = str(error)
        if error.op is not None:
            verdict.op = f"{error.op.name} ({error.op.type})"
            verdict.place = shown(users_line(error.op))
    except compiler.RejectedError as error:
        verdict.problem = storage.reason(error)
    if find_largest_batch and verdict.compiled:
        per_core = graph.replication.model_params["batch_size"]
        cores, first = call.batch_size // per_core, verdict.compiled

        def compile_at(other: int) -> compiler.Compiled:
            return first if other == per_core else _compile(call.trace(other * cores), accelerator)

        largest = batch_search.largest_per_core_batch(
            compile_at, per_core, accelerator.memory_bytes
        )
        verdict.largest_batch = largest * cores
    return verdict


def _compile(graph: ModelGraph, accelerator: Accelerator) -> compiler.Compiled:
    logger.info("Compiling batch %d for %s.", graph.replication.global_batch_size, accelerator.name)
    placement = graph.replication.placement
    module = lowering.lower(graph.trace, graph.step, placement)
    return compiler.compile_for(accelerator, module, placement.cores_per_replica)


def _defined_at(function: object) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    return shown(code and (code.co_filename, code.co_firstlineno))
