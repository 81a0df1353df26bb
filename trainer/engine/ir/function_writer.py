"""Lifts a `Program`: registers it as a runtime function, to call eagerly or in a `tf.function`.

The `FunctionDef` is written directly. Importing the nodes into a `tf.function` would create a
Python object per node per replica, and leave their order to automatic control dependencies.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Mapping

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.ir.program import Argument, AttrValue, Node, Program, Ref, output_slots


class RuntimeFunction:
    """Keeps a function registered for as long as something refers to it."""

    def __init__(self, definition: tf_internals.FunctionDef, callees: list["RuntimeFunction"]):
        self.name: str = definition.signature.name
        self._callees = callees
        tf_internals.add_function(definition)
        weakref.finalize(self, tf_internals.remove_function, self.name).atexit = False


# A function's name is a hash of its content, so an equal program reuses its compiled code.
_registered: weakref.WeakValueDictionary[str, RuntimeFunction] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Lifted:
    """A callable program. Two of them are equal when they compute the same thing."""

    function: RuntimeFunction
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    output_dtypes: tuple[tf.DType, ...]

    def run(self, values: Mapping[Ref, tf.Tensor]) -> list[tf.Tensor]:
        """Calls the function eagerly."""
        inputs = [values[ref] for ref in self.inputs]
        return tf_internals.call_function(self.function.name, inputs, len(self.outputs))

    def add_call(self, values: dict[Ref, tf.Tensor]) -> tf.Operation:
        """Adds a call to the `tf.function` being traced, and its outputs to `values`.

        The call is always stateful. TensorFlow then takes every resource that it is given to be
        written, so it neither drops the call nor moves it past another use of that resource.
        """
        called = tf.raw_ops.StatefulPartitionedCall(
            args=[values[ref] for ref in self.inputs],
            Tout=self.output_dtypes,
            f=tf.compat.v1.NameAttrList(name=self.function.name),
        )
        if isinstance(called, tf.Operation):
            return called
        values.update(zip(self.outputs, called, strict=True))
        return called[0].op


def lift(program: Program, salt: str = "") -> Lifted:
    """Registers `program`. A new `salt` forces new kernels, for ops that keep state in them."""
    dtypes = program.dtypes()
    return Lifted(
        _register(program, salt),
        tuple(program.arguments),
        tuple(program.results),
        tuple(dtypes[ref] for ref in program.results),
    )


def evaluate(node: Node, inputs: Mapping[Ref, tf.Tensor]) -> list[tf.Tensor]:
    """Runs one node eagerly."""
    arguments = {ref: Argument(value.dtype) for ref, value in inputs.items()}
    outputs = [Ref(node.name, index) for index in range(len(node.outputs))]
    alone = dataclasses.replace(node, after=[], device="")
    return lift(Program(arguments, [alone], outputs, [])).run(inputs)


def _register(program: Program, salt: str) -> RuntimeFunction:
    definition = tf_internals.FunctionDef()
    if program.header is not None:
        definition.CopyFrom(program.header)
    callees = _write(program, definition, salt)
    content = definition.SerializeToString(deterministic=True) + salt.encode()
    name = "lifted_" + hashlib.sha256(content).hexdigest()[:24]
    function = _registered.get(name)
    if function is None:
        definition.signature.name = name
        function = _registered[name] = RuntimeFunction(definition, callees)
    return function


def _write(
    program: Program, definition: tf_internals.FunctionDef, salt: str
) -> list[RuntimeFunction]:
    """Fills in `definition`, and returns the functions that it calls."""
    signature = definition.signature
    spelling = {
        Ref(node.name, index): f"{node.name}:{slot}"
        for node in program.nodes
        for index, (slot, _) in enumerate(output_slots(node.op, node.attrs))
    }
    for index, (ref, argument) in enumerate(program.arguments.items()):
        spelling[ref] = f"lifted_argument_{index}"
        added = signature.input_arg.add(name=spelling[ref], type=argument.dtype.as_datatype_enum)
        if argument.variable:
            dtype = argument.variable.dtype.as_datatype_enum
            shape = tf.TensorShape(argument.variable.shape).as_proto()
            added.handle_data.add(dtype=dtype, shape=shape)
            attrs = definition.arg_attr[index].attr
            attrs["_handle_dtypes"].list.type.append(dtype)
            attrs["_handle_shapes"].list.shape.append(shape)

    callees = []
    for node in program.nodes:
        inputs = [spelling[ref] for ref in node.inputs] + ["^" + name for name in node.after]
        node_def = definition.node_def.add(name=node.name, op=node.op, input=inputs)
        node_def.device = node.device
        callees += _write_attrs(node, node_def.attr, salt)

    dtypes = program.dtypes()
    for index, ref in enumerate(program.results):
        name = f"lifted_result_{index}"
        signature.output_arg.add(name=name, type=dtypes[ref].as_datatype_enum)
        definition.ret[name] = spelling[ref]
    for name in dict.fromkeys(program.effects):
        signature.control_output.append(name)
        definition.control_ret[name] = name
    signature.is_stateful = any(node.is_stateful for node in program.nodes)
    return callees


def _write_attrs(node: Node, attrs: Mapping[str, AttrValue], salt: str) -> list[RuntimeFunction]:
    for key, value in node.attrs.items():
        attrs[key].CopyFrom(value)
    callees = []
    for key, bodies in node.bodies.items():
        slots = [attrs[key].func] if attrs[key].HasField("func") else attrs[key].list.func
        for slot, body in zip(slots, bodies, strict=True):
            callees.append(_register(body, salt))
            slot.name = callees[-1].name
    return callees
