"""The program that runs libtpu's compiler. It imports JAX, and neither TensorFlow nor us.

compiler_process.py STEP.mlir GENERATION TOPOLOGY CORES CORES_PER_REPLICA RESULT.json
"""

import json
import math
import pathlib
import sys
from typing import Any


def compile_step(
    module: str, generation: str, topology: str, cores: int, cores_per_replica: int
) -> dict[str, Any]:
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir
    from jax.experimental import topologies

    shape = [*map(int, topology.split("x")), 1]
    options: dict[str, Any] = {}
    if generation in ("v4", "v5p"):
        options["chip_config_name"] = "megacore"
    if math.prod(shape) == 1:  # A host usually has four chips.
        options["chips_per_host_bounds"] = [1, 1, 1]
    devices = topologies.get_topology_desc(f"{generation}:{topology}", "tpu", **options).devices
    if len(devices) != cores:
        raise RuntimeError(f"libtpu gives this TPU {len(devices)} devices, not {cores}")
    assignment = np.reshape([device.id for device in devices], (-1, cores_per_replica))
    try:
        with mlir.make_ir_context():
            executable = devices[0].client.compile(
                ir.Module.parse(module),
                xla_client.DeviceList(tuple(devices)),
                compiler.get_compile_options(*assignment.shape, assignment),
            )
    except Exception as error:  # The parser and the compiler each have classes of their own.
        return {"error": str(error)}
    memory, costs = executable.get_compiled_memory_stats(), executable.cost_analysis() or {}
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "resident_bytes": memory.argument_size_in_bytes + results,
        "temporary_bytes": memory.temp_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
        "flops": costs.get("flops", 0),
        "bytes_moved": costs.get("bytes accessed", 0),
    }


if __name__ == "__main__":
    step, generation, topology, *counts, result = sys.argv[1:]
    found = compile_step(pathlib.Path(step).read_text(), generation, topology, *map(int, counts))
    pathlib.Path(result).write_text(json.dumps(found))
