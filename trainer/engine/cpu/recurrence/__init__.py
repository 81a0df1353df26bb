"""Moves work on a recurrent layer's weights out of its loops over time.

At each time step a few rows meet a large matrix. A matmul then spends more time on reading or
writing the matrix than on arithmetic.
"""

from tpu_trainer.engine.cpu.recurrence.weight_gradients import batch_weight_gradients
from tpu_trainer.engine.cpu.recurrence.weight_layout import transpose_weights

__all__ = ["batch_weight_gradients", "transpose_weights"]
