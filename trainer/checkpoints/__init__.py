"""Saves, verifies, chooses, keeps and polls checkpoints, in TensorFlow 1's name-based format.

Other packages import only the names below. The modules among them each read and write one kind
of file in a `model_dir`, and are used by name: `bundle.copy`, `resume_state.read`.
"""

from tpu_trainer.checkpoints import (
    bundle,
    exports,
    finished_marker,
    resume_state,
    run_file,
    state_file,
)
from tpu_trainer.checkpoints.directory import CheckpointDirectory, make_latest, recover
from tpu_trainer.checkpoints.latest import (
    check_model_dir,
    checkpoints_iterator,
    global_step_of,
    latest_checkpoint,
    latest_global_step,
    wait_between_polls,
)
from tpu_trainer.checkpoints.lease import FolderInUseError, Lease, claims_on
from tpu_trainer.checkpoints.provenance import checkpoints_of_run
from tpu_trainer.checkpoints.scratch import Scratch
from tpu_trainer.checkpoints.snapshot import Snapshot, check_shapes

__all__ = [
    "CheckpointDirectory",
    "FolderInUseError",
    "Lease",
    "Scratch",
    "Snapshot",
    "bundle",
    "check_model_dir",
    "check_shapes",
    "checkpoints_iterator",
    "checkpoints_of_run",
    "claims_on",
    "exports",
    "finished_marker",
    "global_step_of",
    "latest_checkpoint",
    "latest_global_step",
    "make_latest",
    "recover",
    "resume_state",
    "run_file",
    "state_file",
    "wait_between_polls",
]
