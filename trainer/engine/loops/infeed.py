"""The infeed: reads the next step's batches on the hosts while the devices run the current step.

It is a separate function on its own thread, because an error cancels everything in its function,
and a corrupt record must not leave a step half done. It reads only on request, and the loop
requests only batches that it will use, so between calls nothing is prefetched.
"""

import uuid
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.loops import host
from tpu_trainer.engine.loops.exchange import Values
from tpu_trainer.engine.loops.interface import calling_thread
from tpu_trainer.engine.plan import Plan


class Delivery(NamedTuple):
    """The input for one step. If `has_batch` is false, its tensors are dummies."""

    has_batch: tf.Tensor
    replicas: list[Values]  # Keyed by the model's placeholders.
    for_host: Values  # What the host's part of the step needs of the input.


class _Slot(NamedTuple):
    """One tensor of a delivery."""

    replica: int | None  # None if it is for the host.
    name: Ref  # Its name in the model, or in the host's part of the step.
    source: Ref  # Its name in the input pipeline.
    dtype: tf.DType


class Infeed:
    def __init__(self, placement: Placement, plan: Plan) -> None:
        self._placement, self._plan = placement, plan
        self._slots = _slots_by_host(placement, plan)
        self._requests = _Queue(placement.host, [tf.bool])
        self._deliveries = {
            device: _Queue(device, [tf.bool, *(slot.dtype for slot in slots)])
            for device, slots in self._slots.items()
        }
        serve = tf.function(self._serve, autograph=False)
        self._function = serve.get_concrete_function(*host.signature(plan))
        self._thread = calling_thread("infeed", placement)
        weakref.finalize(self, self._thread.close)

    def start(self, externals: Sequence[tf.Tensor]) -> Future[None]:
        """Serves requests until `stop`. After an error it delivers "no batch"."""

        def serve() -> None:
            with tf_internals.eager(), tf.device(self._placement.host):
                try:
                    self._function(*externals)
                except BaseException:
                    self.deliver_nothing()
                    # Consume the coming `stop`, or it would end the next call.
                    self._requests.get()
                    raise

        return self._thread.submit(serve)

    # Eagerly, or in the loop's function.

    def stop(self) -> None:
        self._requests.put([tf.constant(False)])

    def deliver_nothing(self) -> None:
        for device, queue in self._deliveries.items():
            with tf.device(device):
                queue.put([tf.constant(False), *self._blanks(device)])

    # In the loop's function.

    def fetch(self) -> Delivery:
        self._requests.put([tf.constant(True)])
        return self._assemble({device: queue.get() for device, queue in self._deliveries.items()})

    def nothing(self) -> Delivery:
        return self._assemble(
            {device: [tf.constant(False), *self._blanks(device)] for device in self._slots}
        )

    def _assemble(self, by_host: dict[str, list[tf.Tensor]]) -> Delivery:
        with tf.device(self._placement.host):
            has_batch = tf.reduce_all([tf.reshape(each[0], []) for each in by_host.values()])
        delivery = Delivery(has_batch, [{} for _ in range(self._placement.local_replicas)], {})
        for device, (_, *tensors) in by_host.items():
            for slot, tensor in zip(self._slots[device], tensors, strict=True):
                is_for_host = slot.replica is None
                values = delivery.for_host if is_for_host else delivery.replicas[slot.replica or 0]
                values[slot.name] = tensor
        return delivery

    def _blanks(self, device: str) -> list[tf.Tensor]:
        with tf.device(device):
            return [host.blank(slot.dtype) for slot in self._slots[device]]

    # In the infeed's own function.

    def _serve(self, *externals: tf.Tensor) -> None:
        placement, plan = self._placement, self._plan

        def next_request() -> list[tf.Tensor]:
            with tf.device(placement.host):
                return [tf.reshape(self._requests.get()[0], [])]

        def answer(request: tf.Tensor) -> list[tf.Tensor]:
            values = host.bind(plan, externals)
            batch = host.NextBatch(placement, plan, values, after=request)

            def deliver() -> None:
                batch.unpack(values)
                host.prepare_batches(placement, plan, values)
                for device, queue in self._deliveries.items():
                    queue.put([tf.constant(True), *(values[s.source] for s in self._slots[device])])

            tf.cond(batch.are_there, deliver, self.deliver_nothing)
            return next_request()

        tf.while_loop(lambda request: request, answer, next_request(), parallel_iterations=1)


class _Queue:
    """A FIFO queue of tensor tuples of any shape, in a host's memory."""

    def __init__(self, device: str, dtypes: list[tf.DType]) -> None:
        self._device, self._dtypes = device, dtypes
        with tf.device(device):
            self._handle = tf.raw_ops.FIFOQueueV2(
                component_types=dtypes, shared_name=f"infeed_{uuid.uuid4().hex}"
            )
        weakref.finalize(self, tf_internals.destroy_resource, self._handle).atexit = False

    def put(self, row: list[tf.Tensor]) -> None:
        with tf.device(self._device):
            tf.raw_ops.QueueEnqueueV2(handle=self._handle, components=row)

    def get(self) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.QueueDequeueV2(handle=self._handle, component_types=self._dtypes)


def _slots_by_host(placement: Placement, plan: Plan) -> dict[str, list[_Slot]]:
    dtypes = {ref: spec.dtype for source in plan.sources for ref, spec in source.outputs}
    if plan.input:
        dtypes = dict(zip(plan.input.outputs, plan.input.output_dtypes, strict=True))
    slots: dict[str, list[_Slot]] = {device: [] for device in placement.hosts}
    for name, sources in plan.scattered:
        for replica, source in enumerate(sources):
            slots[placement.host_of(replica)].append(_Slot(replica, name, source, dtypes[source]))
    for ref in plan.host.inputs if plan.host else ():
        if ref in dtypes:
            slots[placement.host].append(_Slot(None, ref, ref, dtypes[ref]))
    return slots
