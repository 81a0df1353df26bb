"""Decides which of the machine's devices a command takes, since others may need them too."""

from tpu_trainer.bootstrap import cluster, gpus, loading, runtime
from tpu_trainer.cli.commands import COMMANDS
from tpu_trainer.cli.parser import Invocation
from tpu_trainer.common.errors import TrainerError


def claim_devices(call: Invocation) -> None:
    """TensorFlow takes the machine's TPU, which serves one process, and all of a GPU's memory."""
    if loading.is_loaded():
        return
    computes = call.command.has_workers or call.command is COMMANDS["predict"]
    if not computes:
        gpus.allocate_on_demand()
    if call.config.needs_no_local_tpu or not (computes or call.config.tpu == runtime.LOCAL):
        runtime.leave_chips_alone()


def trainer_needs_gpus(call: Invocation) -> bool:
    """Whether this command only reads a run, whose trainer may be on the same GPUs."""
    from tpu_trainer.checkpoints import claims_on, finished_marker
    from tpu_trainer.common import storage

    command, config = call.command, call.config
    if command.has_workers or config.model_dir is None:
        return False
    if gpus.were_chosen() or cluster.current().is_evaluator:  # `gpus.share` has seen to that one.
        return False
    try:
        is_a_sidecar = command is COMMANDS["eval"] and not (config.eval_once or config.checkpoint)
        if is_a_sidecar:  # It may start before the trainer.
            return finished_marker.final_step(config.model_dir, planned=None) is None
        return bool(claims_on(config.model_dir))
    except (TrainerError, *storage.ERRORS):
        return True  # The command itself says what is wrong with the folder, or waits for it.
