"""Compiles groups of elementwise ops with XLA. Unfused, each op is a separate pass over memory.

TensorFlow's auto-clustering compiles every cluster separately, which takes longer than a short run
of BERT gains. Ours are functions named by their content, so a layer or an optimizer's update is
compiled once for each shape, however often the model repeats it.

Matmuls and convolutions stay outside, because on a CPU XLA's are slower than oneDNN's.
"""

from tpu_trainer.engine.cpu.fusion.outline import fuse

__all__ = ["fuse"]
