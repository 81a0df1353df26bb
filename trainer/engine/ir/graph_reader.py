"""Reads part of a `tf.Graph`, and the functions that it calls, into a `Program`."""

import weakref
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.engine.ir.functionalize import functionalize
from tpu_trainer.engine.ir.program import (
    INPUT_HOST_JOB,
    Argument,
    AttrValue,
    Node,
    Program,
    Ref,
    VariableSpec,
    attr_value,
    output_slots,
)

PASS_HANDLES_ON = ("Identity", "Switch", "Enter", "TPUReplicatedInput")

# Attributes used only while building a graph. They hold per-process counters, which would make
# equal programs differ, or name nodes that a pass may remove.
_BUILD_TIME_ATTRS = (
    "_class",
    "_gradient_op_type",
    "forward_function_name",
    "backward_function_name",
)

# Reading an op's attributes is slow, and each call asks about every variable several times.
_specs: weakref.WeakKeyDictionary[tf.Operation, VariableSpec] = weakref.WeakKeyDictionary()


def is_resource_source(op: tf.Operation) -> bool:
    """Whether `op` names state that outlives a run: a variable, a table, an iterator, a queue."""
    if op.inputs:
        return bool(op.type == "MutableDenseHashTableV2")
    return len(op.outputs) == 1 and op.outputs[0].dtype is tf.resource


def source_of(handle: tf.Tensor) -> tf.Operation:
    """The op that created a resource, looking through those that only pass it on."""
    while handle.op.type in PASS_HANDLES_ON:
        handle = handle.op.inputs[0]
    return handle.op


def variable_spec(handle_op: tf.Operation) -> VariableSpec:
    if handle_op not in _specs:
        attrs = handle_op.node_def.attr
        name, shape = attrs["shared_name"].s.decode(), tf.TensorShape(attrs["shape"].shape)
        dims = None if shape.rank is None else tuple(shape.as_list())
        dtype = tf.as_dtype(attrs["dtype"].type)
        _specs[handle_op] = VariableSpec(name or handle_op.name, dtype, dims)
    return _specs[handle_op]


def variable_name(handle_op: tf.Operation) -> str:
    return variable_spec(handle_op).name


def variables_read_by(tensors: Iterable[tf.Tensor]) -> tuple[VariableSpec, ...]:
    """The variable behind each tensor. Empty unless all are plain reads with no control input."""
    specs = []
    for tensor in tensors:
        op = tensor.op
        while op.type in ("Identity", "ReadVariableOp") and not op.control_inputs:
            op = op.inputs[0].op
        if op.type != "VarHandleOp" or tensor.dtype == tf.resource:
            return ()
        specs.append(variable_spec(op))
    return tuple(specs)


def needed_ops(
    wanted: Iterable[tf.Tensor | tf.Operation],
    fed: Collection[Ref] = (),
    already_run: Collection[tf.Operation] = (),
) -> list[tf.Operation]:
    """The ops that must run to compute `wanted`, in creation order."""
    needed: set[tf.Operation] = set()
    pending, partly_fed = list(wanted), {ref.node for ref in fed}
    while pending:
        item = pending.pop()
        op = item if isinstance(item, tf.Operation) else item.op
        if op in needed or (item is op and op in already_run) or is_resource_source(op):
            continue
        if op.name in partly_fed:
            tensors = op.outputs if item is op else [item]
            if all(Ref.of(tensor) in fed for tensor in tensors):
                continue
        needed.add(op)
        pending += [*op.inputs, *op.control_inputs]
    return sorted(needed, key=tf_internals.creation_index)


def read_graph(
    results: Sequence[tf.Tensor],
    effects: Sequence[tf.Operation] = (),
    fed: Collection[Ref] = (),
    already_run: Collection[tf.Operation] = (),
) -> Program:
    """Reads what `results` and `effects` need. Resources and fed tensors become arguments.

    A control dependency on an op that has `already_run` is taken as met.
    """
    ops = needed_ops([*results, *effects], fed, already_run)
    names = {op.name for op in ops}
    arguments = {}
    for tensor in [*(tensor for op in ops for tensor in op.inputs), *results]:
        ref = Ref.of(tensor)
        if ref not in arguments and (ref in fed or ref.node not in names):
            is_variable = tensor.op.type == "VarHandleOp"
            arguments[ref] = Argument(
                tensor.dtype, variable_spec(tensor.op) if is_variable else None
            )
    nodes = [read_op(op, names) for op in ops]
    kept_effects = [op.name for op in effects if op.name in names]
    program = Program(arguments, nodes, [Ref.of(tensor) for tensor in results], kept_effects)
    functionalize(program, lambda ref: shape_in(ops[0].graph, ref))
    return program


def shape_in(graph: tf.Graph, ref: Ref) -> tf.TensorShape:
    try:
        return graph.get_tensor_by_name(str(ref)).shape
    except KeyError:  # Functionalizing control flow created it.
        return tf.TensorShape(None)


def read_op(op: tf.Operation, present: Collection[str] = ()) -> Node:
    """Reads one op, with those of its control inputs that are `present`."""
    if op.type == "Placeholder":
        raise UsageError(
            f"Placeholder {op.name!r} is needed, but nothing feeds it. Feed it from a hook's "
            "before_run. A host_call or metric_fn must get the model's tensors as arguments."
        )
    outputs = [tensor.dtype for tensor in op.outputs]
    if any(dtype != dtype.base_dtype for dtype in outputs):
        raise UnsupportedError(
            f"{op.name!r} is a {op.type}, which holds state by reference. "
            "Make it with tf.get_variable or tf.Variable, not from a GraphDef or a raw op."
        )
    node = _read_node_def(op.graph, op.node_def)
    node.inputs = [Ref.of(tensor) for tensor in op.inputs]
    # TensorFlow keeps these in a set, whose order would make equal programs look different.
    node.after = sorted(before.name for before in op.control_inputs if before.name in present)
    node.outputs = outputs
    return node


def read_ops(ops: Iterable[tf.Operation]) -> Program:
    """Reads ops to look at, and not to run. Placeholders and control inputs are left out."""
    return Program({}, [read_op(op) for op in ops if op.type != "Placeholder"], [], [])


def read_function(graph: tf.Graph, name: str) -> Program:
    definition = tf_internals.function_def(graph, name)
    refs = {arg.name: Ref(f"<{arg.name}>") for arg in definition.signature.input_arg}
    arguments = {
        refs[arg.name]: Argument(tf.as_dtype(arg.type)) for arg in definition.signature.input_arg
    }
    nodes = [_read_node_def(graph, node_def) for node_def in definition.node_def]
    for node, node_def in zip(nodes, definition.node_def, strict=True):
        slots = output_slots(node.op, node.attrs)
        node.outputs = [dtype for _, dtype in slots]
        slot_names = [slot for slot, _ in slots]
        if node.op != node_def.op:
            called = tf_internals.function_def(graph, node_def.op).signature
            slot_names = [f"{output.name}:0" for output in called.output_arg]
        refs |= {f"{node.name}:{slot}": Ref(node.name, i) for i, slot in enumerate(slot_names)}
    names = {node.name for node in nodes}
    for node, node_def in zip(nodes, definition.node_def, strict=True):
        node.inputs = [refs[text] for text in node_def.input if not text.startswith("^")]
        node.after = sorted({text[1:] for text in node_def.input if text[0] == "^"} & names)
    results = [refs[definition.ret[output.name]] for output in definition.signature.output_arg]
    header = tf_internals.FunctionDef(attr=definition.attr, arg_attr=definition.arg_attr)
    for key in _BUILD_TIME_ATTRS:
        header.attr.pop(key, None)
    return Program(arguments, nodes, results, sorted(definition.control_ret.values()), header)


def _read_node_def(graph: tf.Graph, node_def: tf.compat.v1.NodeDef) -> Node:
    """Reads all but a node's edges and outputs, which graphs and functions spell differently."""
    node = Node(node_def.name, node_def.op, [], [], {}, device=_without_job(node_def.device))
    for key, value in node_def.attr.items():
        if key in _BUILD_TIME_ATTRS:
            continue
        node.attrs[key] = value
        functions = [value.func] if value.HasField("func") else value.list.func
        if functions:
            node.bodies[key] = [read_function(graph, function.name) for function in functions]
    if tf_internals.op_def(node.op) is None:
        _make_call_explicit(graph, node)
    return node


def _make_call_explicit(graph: tf.Graph, node: Node) -> None:
    """Converts a `Defun` call, whose op type is the function's name, to a call op."""
    body = read_function(graph, node.op)
    dtypes = body.dtypes()
    node.attrs = {
        "Tin": attr_value([argument.dtype for argument in body.arguments.values()]),
        "Tout": attr_value([dtypes[ref] for ref in body.results]),
        "f": AttrValue(func=tf.compat.v1.NameAttrList(name=node.op)),
    }
    node.op, node.bodies = "StatefulPartitionedCall", {"f": [body]}


def _without_job(device: str) -> str:
    if not device:
        return device
    spec = tf.DeviceSpec.from_string(device)
    if spec.job == INPUT_HOST_JOB:
        return device
    return str(spec.replace(job=None, replica=None, task=None).to_string())
