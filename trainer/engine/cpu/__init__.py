"""Optimizations for a step that runs on the CPU.

The rest of the engine uses only `choose_tuning`, which picks them, and the `Tuning` that it
returns, which applies them.
"""

from tpu_trainer.engine.cpu.tuning import Tuning, choose_tuning

__all__ = ["Tuning", "choose_tuning"]
