"""Runs a step's stages on GPUs or CPUs, with all of this process's replicas in lockstep."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir.function_writer import Lifted
from tpu_trainer.engine.ir.program import CALLS, LOOPS, Ref
from tpu_trainer.engine.loops.exchange import Exchange, Values, gather_from_workers
from tpu_trainer.engine.passes.split_at_collectives import Block, Schedule, Stage

_ByReplica = list[list[tf.Tensor]]


class Lockstep:
    """Adds stages to the `tf.function` being traced.

    The replicas of one device take turns, so only one's temporary tensors are alive at a time.
    """

    def __init__(
        self, placement: Placement, after: Sequence[Any], shapes: Mapping[Ref, tf.TensorSpec]
    ) -> None:
        self._placement, self._shapes = placement, shapes
        # For each device, what its next piece of work must wait for.
        self.ends: list[list[Any]] = [list(after) for _ in placement.devices]

    @property
    def all_ends(self) -> list[Any]:
        return [end for ends in self.ends for end in ends]

    def run(self, schedule: Schedule, replicas: Sequence[Values]) -> None:
        """Adds what each replica computes to its `Values`."""
        for stage in schedule.stages:
            self._run_stage(stage, replicas)
            for block in stage.blocks:
                operands = [[values[ref] for ref in block.inputs] for values in replicas]
                for values, outputs in zip(replicas, self._run_block(block, operands), strict=True):
                    for index, output in enumerate(outputs):
                        values.setdefault(Ref(block.name, index), output)

    def _run_stage(self, stage: Stage, replicas: Sequence[Values]) -> None:
        placement = self._placement
        exchange, count = Exchange(placement, stage.collectives), placement.replicas_per_device
        for device, name in enumerate(placement.devices):
            own = replicas[device * count : (device + 1) * count]
            with tf.device(name):
                if stage.once:
                    self._call(device, stage.once, own[0])
                    for values in own[1:]:
                        values.update({ref: own[0][ref] for ref in stage.once.outputs})
                for values in own:
                    if stage.each:
                        self._call(device, stage.each, values)
                    self.ends[device] += exchange.collect(device, values)
        if placement.workers.count > 1:  # Workers match their traffic by its order.
            with tf.control_dependencies(self.all_ends):
                delivered = exchange.deliver(replicas)
            self.ends = [[*ends, *delivered] for ends in self.ends]
        else:
            exchange.deliver(replicas)

    def _call(self, device: int, function: Lifted, values: Values) -> None:
        with tf.control_dependencies(self.ends[device]):
            self.ends[device] = [function.add_call(values)]
        restore_shapes(values, function.outputs, self._shapes)

    def _run_block(self, block: Block, operands: _ByReplica) -> _ByReplica:
        if block.op in CALLS:
            outputs, token = self._run_body(block.bodies[0], operands, self.all_ends)
        elif block.op in LOOPS:
            outputs, token = self._run_loop(block, operands)
        else:
            outputs, token = self._run_branch(block, operands)
        self.ends = [[token] for _ in self.ends]
        return outputs

    def _run_body(
        self, body: Schedule, operands: _ByReplica, after: Sequence[Any] = ()
    ) -> tuple[_ByReplica, tf.Tensor]:
        """Returns the results, and a tensor that is ready once all of the body has run."""
        inner = Lockstep(self._placement, after, shapes={})
        replicas = [dict(zip(body.arguments, own, strict=True)) for own in operands]
        inner.run(body, replicas)
        results = [[values[ref] for ref in body.results] for values in replicas]
        return self._on_devices(results), self._token(inner.all_ends)

    def _run_branch(self, block: Block, operands: _ByReplica) -> tuple[_ByReplica, tf.Tensor]:
        is_case = "Case" in block.op
        choices = [own[0] if is_case else _truth(own[0]) for own in operands]
        index = self._agreed(block, choices, self.all_ends)
        passed = [own[1:] for own in operands]
        branches = [lambda body=body: self._run_body(body, passed) for body in block.bodies]
        if is_case:
            outputs, token = tf.switch_case(index, branches)
        else:
            outputs, token = tf.cond(tf.equal(index, 1), *branches[::-1])
        return outputs, token

    def _run_loop(self, block: Block, operands: _ByReplica) -> tuple[_ByReplica, tf.Tensor]:
        body, condition = block.bodies
        # A loop cannot change a resource's handle, so only the other operands are carried.
        carried = [i for i, dtype in enumerate(block.output_dtypes) if dtype != tf.resource]

        def pack(whole: _ByReplica) -> _ByReplica:
            return [[own[index] for index in carried] for own in whole]

        def unpack(packed: _ByReplica) -> _ByReplica:
            changed = (dict(zip(carried, own, strict=True)) for own in packed)
            return [
                [new.get(index, first) for index, first in enumerate(own)]
                for own, new in zip(operands, changed, strict=True)
            ]

        def test(whole: _ByReplica, after: Sequence[Any]) -> tuple[tf.Tensor, _ByReplica]:
            answers, token = self._run_body(condition, whole, after)
            return self._agreed(block, [_truth(each) for (each,) in answers], [token]), pack(whole)

        def iterate(goes_on: tf.Tensor, packed: _ByReplica) -> tuple[tf.Tensor, _ByReplica]:
            results, token = self._run_body(body, unpack(packed), [goes_on])
            return test(unpack(pack(results)), [token])

        start = test(self._on_devices(operands), self.all_ends)
        shapes = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
        token, end = tf.while_loop(
            lambda goes_on, _: tf.reshape(tf.equal(goes_on, 1), []),
            iterate,
            start,
            shapes,
            parallel_iterations=1,
        )
        return unpack(end), token

    def _agreed(self, block: Block, choices: list[tf.Tensor], after: Sequence[Any]) -> tf.Tensor:
        """The int32 that every replica chose. If they differed, some would wait for ever."""
        with tf.device(self._placement.host):
            (chosen,) = gather_from_workers(self._placement, [choices], after)
            rule = (
                f"Every replica must take the same path through {block.name}, which holds "
                f"{block.first_collective}. Compute its predicate from an all-reduce. They chose:"
            )
            stacked = tf.stack(chosen)
            check = tf.raw_ops.Assert(
                condition=tf.reduce_all(tf.equal(stacked, stacked[0])),
                data=[rule, stacked],
                summarize=len(chosen),
            )
            with tf.control_dependencies([check, *after]):
                return tf.reshape(chosen[0], [])

    def _token(self, after: Sequence[Any]) -> tf.Tensor:
        with tf.device(self._placement.host):
            zero = tf.constant(0)
            with tf.control_dependencies(after):
                return tf.identity(zero)

    def _on_devices(self, by_replica: _ByReplica) -> _ByReplica:
        """Keeps each replica's tensors on its device as they enter or leave control flow."""
        return [
            [on_device(self._placement, replica, tensor) for tensor in own]
            for replica, own in enumerate(by_replica)
        ]


def on_device(placement: Placement, replica: int, tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.resource:
        return tensor
    place = placement.host_of if tensor.dtype in (tf.string, tf.variant) else placement.device_of
    with tf.device(place(replica)):
        return tf.identity(tensor)


def restore_shapes(
    values: Values, refs: Sequence[Ref], shapes: Mapping[Ref, tf.TensorSpec]
) -> None:
    """Sets the static shapes that a function call loses. XLA and NCCL both need them."""
    for ref in refs:
        if ref in shapes:
            values[ref].set_shape(shapes[ref].shape)


def _truth(predicate: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.raw_ops.ToBool(input=predicate), tf.int32)
