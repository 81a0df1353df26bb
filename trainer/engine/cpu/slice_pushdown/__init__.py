"""Pushes a slice down into the ops that feed it, so that unused positions are never computed.

A classifier on BERT reads only `x[:, 0]`. Most of the last layer's work at the other positions is
then wasted, and most of that layer's backward pass multiplies zeros.
"""

from tpu_trainer.engine.cpu.slice_pushdown.rewrite import narrow

__all__ = ["narrow"]
