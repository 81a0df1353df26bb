"""Runs the gRPC worker through which a pod's coordinator reaches this host's chips.

    python -m tpu_trainer.bootstrap.pod_worker

The worker is tensorflow-tpu's own, and asks the metadata server for its place in the pod. This sets
the variables that it needs and does not set itself.
"""

import os
import sys
import sysconfig

from tpu_trainer.bootstrap import read_cache, runtime
from tpu_trainer.common.errors import UsageError


def start() -> None:
    """Becomes the worker."""
    found = runtime.chips_to_use()
    if found is None:
        raise UsageError(
            "A pod's worker needs this machine's TPU chips; there are none, or TPU_LOAD_LIBRARY "
            "is 0. That variable is for the coordinator alone."
        )
    if found.generation == "v6e":
        raise UsageError(
            f"The worker of tensorflow-tpu {runtime.TENSORFLOW_TPU} knows the pods of v2 to v5p; "
            f"this machine has {found}. Use one host, or a v5e or v5p pod."
        )
    read_cache.turn_off()  # It is the workers that read the data and the checkpoints.
    runtime.load_as_plugin_if_needed(found)
    if problem := runtime.problem_with(found):
        raise UsageError(problem)
    program = os.path.join(sysconfig.get_path("scripts"), "start_grpc_tpu_worker")
    os.execv(program, [program])


if __name__ == "__main__":
    try:
        start()
    except UsageError as error:
        print(f"tpu-trainer: error: {error}", file=sys.stderr)
        sys.exit(2)
