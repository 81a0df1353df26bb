"""`tf.contrib.tfprof.model_analyzer`, over the profiler that it became."""

from typing import Any

import tensorflow.compat.v1 as v1

_Options = v1.profiler.ProfileOptionBuilder

TRAINABLE_VARS_PARAMS_STAT_OPTIONS = _Options.trainable_variables_parameter()
FLOAT_OPS_OPTIONS = _Options.float_operation()
PRINT_ALL_TIMING_MEMORY = _Options.time_and_memory()


def print_model_analysis(
    graph: Any,
    run_meta: Any = None,
    op_log: Any = None,
    tfprof_cmd: str = "scope",
    tfprof_options: dict[str, Any] | None = None,
) -> Any:
    options = tfprof_options or _Options.trainable_variables_parameter()
    return v1.profiler.profile(graph, run_meta, op_log, tfprof_cmd, options)
