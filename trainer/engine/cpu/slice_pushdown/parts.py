"""Identifies one position along a tensor's axis, in a form that survives reshapes."""

import math
from typing import NamedTuple

from tpu_trainer.engine.ir.program import Shape


class Part(NamedTuple):
    """The elements that `x.reshape(-1, length, inner)[:, position]` selects."""

    length: int
    inner: int
    position: int

    def axis_in(self, shape: Shape) -> int | None:
        """The axis of `shape` that this part slices, or None if it spans several."""
        for axis, size in enumerate(shape):
            step = stride(shape, axis)
            if self.inner % step == 0 and (size * step) % (self.length * self.inner) == 0:
                return axis
        return None

    def shape_in(self, shape: Shape) -> Shape:
        """The shape of this part of a tensor of `shape`."""
        along = self.axis_in(shape)
        assert along is not None
        return (*shape[:along], shape[along] // self.length, *shape[along + 1 :])


class Cut(NamedTuple):
    """The parts that an op consumes and produces instead of whole tensors. None means whole."""

    operands: tuple[Part | None, ...]
    result: Part | None

    def operand(self, number: int) -> Part | None:
        return self.operands[number] if number < len(self.operands) else None


def stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])
