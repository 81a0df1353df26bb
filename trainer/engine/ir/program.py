"""A computation as plain data. Unlike a `tf.Graph`, it can be cut up and rewritten."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tpu_trainer.common import tf_internals

AttrValue: TypeAlias = tf.compat.v1.AttrValue
Shape = tuple[int, ...]

LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
# Ops whose bodies run as part of the step, unlike a dataset's `map` function.
CONTROL_FLOW = LOOPS | BRANCHES | CALLS
MATMULS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"})
# A placeholder job name. In a traced graph, its task N stands for a pod's host N.
INPUT_HOST_JOB = "input_host"


class Ref(NamedTuple):
    """Names a tensor: one output of a node, or an argument."""

    node: str
    output: int = 0

    @classmethod
    def of(cls, tensor: tf.Tensor) -> "Ref":
        return cls(tensor.op.name, tensor.value_index)

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


@dataclasses.dataclass(frozen=True)
class VariableSpec:
    name: str
    dtype: tf.DType
    shape: tuple[int | None, ...] | None


@dataclasses.dataclass(frozen=True)
class Argument:
    dtype: tf.DType
    variable: VariableSpec | None = None  # Set when the argument is that variable's handle.


@dataclasses.dataclass
class Node:
    name: str
    op: str
    inputs: list[Ref]
    outputs: list[tf.DType]
    attrs: dict[str, AttrValue]
    after: list[str] = dataclasses.field(default_factory=list)  # Control inputs.
    bodies: dict[str, list["Program"]] = dataclasses.field(default_factory=dict)  # By attribute.
    device: str = ""
    runs_once: bool = False  # Whether one run serves all the replicas of a device.

    @property
    def ref(self) -> Ref:
        return Ref(self.name)

    @property
    def is_stateful(self) -> bool:
        return bool(definition_of(self.op).is_stateful)

    def all_bodies(self) -> list["Program"]:
        return [body for key in sorted(self.bodies) for body in self.bodies[key]]

    def pass_into_bodies(self, operands: Mapping[Ref, tf.DType], shape: Shape | None = ()) -> None:
        """Passes more tensors to a control-flow node, and to its bodies under the same names."""
        for body in self.all_bodies():
            body.arguments |= {ref: Argument(dtype) for ref, dtype in operands.items()}
            if body.header is not None:
                body.header.attr.pop("_input_shapes", None)
        key = "T" if self.op in LOOPS else "Tin"
        types = [*map(tf.as_dtype, self.attrs[key].list.type), *operands.values()]
        self.inputs = [*self.inputs, *operands]
        self.attrs = {**self.attrs, key: attr_value(types)}
        if self.op in LOOPS:
            self.bodies["body"][0].results += operands
            self.outputs = types
            shapes = AttrValue()
            shapes.CopyFrom(self.attrs.get("output_shapes", shapes))
            if shapes.list.shape:
                shapes.list.shape.extend(tf.TensorShape(shape).as_proto() for _ in operands)
                self.attrs["output_shapes"] = shapes


@dataclasses.dataclass
class Program:
    """A function, as data. An argument shadows the node output of the same name, like a feed."""

    arguments: dict[Ref, Argument]
    nodes: list[Node]
    results: list[Ref]
    effects: list[str]  # Nodes that must run although no result needs them.
    header: tf_internals.FunctionDef | None = None  # Attributes, if it was read from a function.

    def dtypes(self) -> dict[Ref, tf.DType]:
        found = {
            Ref(node.name, index): dtype
            for node in self.nodes
            for index, dtype in enumerate(node.outputs)
        }
        return found | {ref: argument.dtype for ref, argument in self.arguments.items()}

    def predecessors(self, node: Node) -> list[str]:
        return [ref.node for ref in node.inputs if ref not in self.arguments] + node.after

    def sort(self, first: Iterable[str] = ()) -> None:
        """Sorts topologically, otherwise keeping the order. `first` go as early as they can."""
        # Creation order is not enough: building a loop's gradient gives the loop newer inputs.
        nodes = {node.name: node for node in self.nodes}
        entered: set[str] = set()
        ordered: dict[str, Node] = {}
        pending = [(name, False) for name in reversed([*first, *nodes]) if name in nodes]
        while pending:
            name, predecessors_done = pending.pop()
            if predecessors_done:
                ordered[name] = nodes[name]
            elif name not in entered:
                entered.add(name)
                pending.append((name, True))
                pending += [(each, False) for each in reversed(self.predecessors(nodes[name]))]
        self.nodes = list(ordered.values())

    def walk(self) -> Iterator[Node]:
        """Yields every node, those in bodies included."""
        for node in self.nodes:
            yield node
            for body in node.all_bodies():
                yield from body.walk()

    def replace_nodes(self, names: Container[str], make: Callable[[Node], list[Node]]) -> None:
        """Puts `make(node)` in the place of each named node. Bodies are left alone."""
        self.nodes = [
            new for node in self.nodes for new in (make(node) if node.name in names else [node])
        ]

    def variables(self) -> dict[Ref, VariableSpec]:
        return {ref: arg.variable for ref, arg in self.arguments.items() if arg.variable}


def definition_of(op: str) -> tf_internals.OpDef:
    definition = tf_internals.op_def(op)
    if definition is None:
        raise LookupError(f"TensorFlow has no op named {op}.")
    return definition


def output_slots(op: str, attrs: Mapping[str, AttrValue]) -> list[tuple[str, tf.DType]]:
    """Each output's dtype, and its name within a function, such as "output:1"."""
    definition = definition_of(op)

    def attr(name: str) -> AttrValue:
        if name in attrs:
            return attrs[name]
        return next(known.default_value for known in definition.attr if known.name == name)

    slots = []
    for output in definition.output_arg:
        if output.type_list_attr:
            types = list(attr(output.type_list_attr).list.type)
        else:
            types = [attr(output.type_attr).type if output.type_attr else output.type]
            types *= attr(output.number_attr).i if output.number_attr else 1
        slots += [(f"{output.name}:{i}", tf.as_dtype(dtype)) for i, dtype in enumerate(types)]
    return slots


def attr_value(value: Any) -> AttrValue:
    if isinstance(value, tf.compat.v1.AttrValue):
        return value
    if isinstance(value, tf.DType):
        return AttrValue(type=value.as_datatype_enum)
    if isinstance(value, int):
        return AttrValue(i=value)
    return AttrValue(list=AttrValue.ListValue(type=[dtype.as_datatype_enum for dtype in value]))


def make_node(name: str, op: str, inputs: Iterable[Ref] = (), **attrs: Any) -> Node:
    """Makes a node from attributes that are dtypes, lists of dtypes, integers or `AttrValue`s."""
    values = {key: attr_value(value) for key, value in attrs.items()}
    return Node(name, op, list(inputs), [dtype for _, dtype in output_slots(op, values)], values)


def make_constant(name: str, value: Any, dtype: tf.DType) -> Node:
    tensor = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
    return make_node(name, "Const", dtype=dtype, value=tensor)
