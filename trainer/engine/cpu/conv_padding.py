"""Works around convolution gradients for which oneDNN has no fast kernel.

oneDNN's fallback is 10 to 200 times slower than TensorFlow's own kernel. Making the padding
explicit avoids it: TensorFlow does not hand a 2-D gradient with explicit padding to oneDNN, and
oneDNN is fast on a 3-D input that is already padded.
"""

import dataclasses
from collections.abc import Iterable

import tensorflow as tf

from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import AttrValue, Node, Program

Padding = tuple[tuple[int, int], ...]  # Before and after, for each axis.

_OF_INPUT = "Conv2DBackpropInput"
_OF_FILTER = "Conv2DBackpropFilter"
_OF_DEPTHWISE_FILTER = "DepthwiseConv2dNativeBackpropFilter"
_OF_3D_FILTER = "Conv3DBackpropFilterV2"
_WIDE_FILTER = 14
_FEW_CHANNELS = 4


def padding_to_spell_out(op: tf.Operation) -> Padding | None:
    """The explicit padding that would speed `op` up, or None if it is fast or cannot be helped."""
    if op.type not in (_OF_INPUT, _OF_FILTER, _OF_DEPTHWISE_FILTER, _OF_3D_FILTER):
        return None
    result = op.outputs[0]
    images, filters = (result, op.inputs[1]) if op.type == _OF_INPUT else (op.inputs[0], result)
    is_plain = (  # TensorFlow's own kernels support only these cases.
        result.dtype == tf.float32
        and op.get_attr("padding") != b"EXPLICIT"
        and op.get_attr("data_format").endswith(b"C")
        and set(op.get_attr("dilations")) == {1}
        and filters.shape.is_fully_defined()
        and images.shape.rank is not None
        and images.shape.as_list()[-1] == filters.shape.as_list()[-2]
    )
    if not (is_plain and _is_slow(op, images.shape.as_list(), filters.shape.as_list())):
        return None
    sizes, spans = images.shape.as_list()[1:-1], filters.shape.as_list()[:-2]
    padding = []
    for size, span, stride in zip(sizes, spans, op.get_attr("strides")[1:-1], strict=True):
        if op.get_attr("padding") == b"VALID":
            total = 0
        elif size is None and stride > 1:
            return None
        else:
            total = max(span - ((size or 0) % stride or stride), 0)
        padding.append((total // 2, total - total // 2))
    return ((0, 0), *padding, (0, 0))


def _is_slow(op: tf.Operation, images: list[int | None], filters: list[int]) -> bool:
    if op.type == _OF_3D_FILTER:
        return bool(op.get_attr("padding") == b"SAME")
    height, width, channels, outputs = filters
    if op.type == _OF_INPUT:
        return width >= _WIDE_FILTER and channels <= _FEW_CHANNELS
    multiplies_channels = op.type == _OF_DEPTHWISE_FILTER and outputs > 1
    return width >= _WIDE_FILTER or height > (images[1] or height) or multiplies_channels


def spell_out(program: Program, ops: Iterable[tf.Operation]) -> None:
    """Gives explicit padding to the slow ones among `ops`, from which `program` was read."""
    paddings = {op.name: padding for op in ops if (padding := padding_to_spell_out(op))}

    def spelt_out(node: Node) -> list[Node]:
        padding = paddings[node.name]
        if node.op == "IdentityN":  # An op that was moved into an `If` leaves this under its name.
            return [node]
        if node.op == _OF_3D_FILTER:
            return _on_padded_input(node, padding)
        return [_with_explicit(node, padding)]

    program.replace_nodes(paddings, spelt_out)


def _with_explicit(node: Node, padding: Padding) -> Node:
    amounts = AttrValue(list=AttrValue.ListValue(i=[each for axis in padding for each in axis]))
    spelt = {"padding": AttrValue(s=b"EXPLICIT"), "explicit_paddings": amounts}
    return dataclasses.replace(node, attrs=node.attrs | spelt)


def _on_padded_input(node: Node, padding: Padding) -> list[Node]:
    nodes = Builder(f"{node.name}/padded")
    amounts = nodes.constant(padding, tf.int32)
    padded = nodes.add("Pad", node.inputs[0], amounts, T=tf.float32, Tpaddings=tf.int32)
    attrs = node.attrs | {"padding": AttrValue(s=b"VALID")}
    return [*nodes.made, dataclasses.replace(node, inputs=[padded, *node.inputs[1:]], attrs=attrs)]
