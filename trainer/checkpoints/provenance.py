"""Tells a run's own checkpoints from others in its folder, such as pretrained ones or copies.

A run may resume from a checkpoint that its state file lists, or that it wrote. It may delete one
only if it also has the receipt (see `common/ownership.py`).
"""

import math
import os
import re

from tpu_trainer.checkpoints import bundle, finished_marker, resume_state, state_file
from tpu_trainer.common import ownership, storage

# An empty receipt. Once a folder has it, a checkpoint that arrives there without one is not ours.
_BEGUN = "receipts"
_GRAPH = "graph.pbtxt"


def checkpoints_of_run(folder: str) -> list[str]:
    """The run's own checkpoints in order of step, listed or not. Some may be damaged."""
    present = bundle.numbered_in(folder)
    recorded = ownership.recorded_in(folder) if present else set()
    own = {path for path in present if os.path.basename(path) in recorded}
    if len(own) < len(present):
        own |= {*state_file.listed_here(folder)}
    if doubtful := [path for path in present if path not in own and bundle.has_usual_name(path)]:
        finished, steps = finished_marker.finished_step(folder), resume_state.steps_in(folder)
        noted = steps if finished is None else {*steps, finished}
        if _BEGUN not in recorded and _was_trained_in(folder):
            last = math.inf if finished is None else max(noted)
            own |= {path for path in doubtful if (bundle.step_in_name(path) or 0) <= last}
        else:  # A program's own saver writes no receipts, but we record its steps.
            unclaimed = noted - {*map(bundle.step_in_name, own)}
            own |= {path for path in doubtful if bundle.step_in_name(path) in unclaimed}
    return [path for path in present if path in own]


def candidates(folder: str) -> list[str]:
    """The checkpoints that could be resumed from, oldest first. Some may be damaged or gone.

    A state file written for this folder is trusted, since people edit it to roll back. Without one,
    the run's own files are used.
    """
    named = state_file.named_in_list(folder)
    inside = [path for path in named if state_file.is_inside(path, folder)]
    if inside[-1:] == named[-1:] and any(map(bundle.is_visible, inside)):
        return inside
    listed = state_file.listed_here(folder)
    own = [path for path in checkpoints_of_run(folder) if path in listed or not _is_replaced(path)]
    # Failing all else, a list may point at a checkpoint elsewhere on purpose.
    return own or [*filter(bundle.is_visible, listed)] or [*filter(bundle.is_visible, named)]


def take_over(model_dir: str) -> None:
    """Brings the folder's receipts up to date before a trainer starts. Needs the lease.

    Earlier releases and TensorFlow's Estimator wrote no receipts. The first time, their state file
    is used instead: it lists the checkpoints that they would have gone on to delete.
    """
    recorded, names = ownership.recorded_in(model_dir), storage.names_in(model_dir)
    present = bundle.numbered_in(model_dir)
    has_list = bool(state_file.named_in_list(model_dir))
    for path in (os.path.join(model_dir, name) for name in sorted(recorded)):
        if bundle.has_usual_name(path) and (
            path not in present or (not has_list and _is_replaced(path))
        ):
            ownership.forget(path)
    if _BEGUN not in recorded and _was_trained_in(model_dir):
        marked = [path for _, path in bundle.marked_in(model_dir)]
        for path in {*state_file.listed_here(model_dir), *marked}.intersection(present):
            if bundle.has_usual_name(path) and os.path.basename(path) not in recorded:
                bundle.adopt(path)
        if _GRAPH in names:
            ownership.record(graph := os.path.join(model_dir, _GRAPH), {_GRAPH: graph})


def require_receipts(model_dir: str) -> None:
    """Completes `take_over`: from now on, a checkpoint with no receipt is not ours."""
    if _BEGUN not in ownership.recorded_in(model_dir):
        ownership.record(os.path.join(model_dir, _BEGUN), {})


def _was_trained_in(folder: str) -> bool:
    """A pretrained checkpoint may come with a state file, but not with a trainer's logs."""
    names = storage.names_in(folder)
    has_events = any(re.match(r"events\.out\.tfevents\.", name) for name in names)
    return (
        (has_events and _GRAPH in names)
        or finished_marker.finished_step(folder) is not None
        or resume_state.has_any(folder)
    )


def _is_replaced(checkpoint: str) -> bool:
    """Whether someone has put a different, intact checkpoint in place of ours."""
    return (
        ownership.has_receipt(checkpoint)
        and not ownership.is_unchanged(checkpoint)
        and bundle.damage_of(checkpoint) is None
    )
