"""Destroys a session's iterators without blocking on `tf.data`'s autotuner or a stuck generator.

The autotuner sleeps for up to a minute at a time and often misses the signal to stop. Destroying
its iterator then blocks until it wakes.
"""

import threading

import tensorflow as tf

from tpu_trainer.common.log import logger
from tpu_trainer.engine import python_calls
from tpu_trainer.engine.ir.program import Program

MOST_PYTHON_SECS = 5.0

# Ops that run the user's Python or write files. They must have stopped before the call returns.
_ACT_OUTSIDE = ("PyFunc", "EagerPyFunc", "Snapshot", "SaveDataset", "DataService", "CacheDataset")


def acts_outside(program: Program) -> bool:
    """Whether a pipeline has side effects: it calls Python or writes files."""
    empty_strings = {
        node.ref
        for node in program.nodes
        if node.op == "Const" and not any(node.attrs["value"].tensor.string_val)
    }
    for node in program.nodes:
        caches_in_memory = node.op.startswith("CacheDataset") and node.inputs[1] in empty_strings
        if node.op.startswith(_ACT_OUTSIDE) and not caches_in_memory:
            return True
    return any(acts_outside(body) for node in program.nodes for body in node.all_bodies())


def release_later(handles: list[tf.Tensor]) -> None:
    """Destroys the iterators on a thread. `handles` must hold the last reference to each."""
    if handles:
        # Not a daemon: TensorFlow must not be unloaded while it runs.
        threading.Thread(target=handles.clear, name="release input", daemon=False).start()


def release_now(handles: list[tf.Tensor]) -> None:
    """Like `release_later`, but waits, unless a prefetching generator or py_func is stuck."""
    thread = threading.Thread(target=handles.clear, name="release input now", daemon=True)
    thread.start()
    while thread.is_alive():
        calls = python_calls.running()
        thread.join(MOST_PYTHON_SECS)
        if thread.is_alive() and calls & python_calls.running():
            logger.warning(
                "input_fn's generator or py_func was asked for data ahead of time, and has not "
                "returned. It is left running, and what it gives will be dropped."
            )
            return
