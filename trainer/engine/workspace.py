"""The variables and compiled code that one session leaves for the next."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir import function_writer
from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import Argument, Program, Ref, VariableSpec

T = TypeVar("T")
Zeros = Callable[[tuple[int, ...], tf.DType], tf.Tensor]

# A mirrored variable promises XLA that its copies are equal, and batch norm's statistics are not.
_NOT_MIRRORED = {
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.ONLY_FIRST_REPLICA,
}


class Home(enum.Enum):
    """Where a variable's copies are."""

    DEVICES = enum.auto()  # On each device.
    OFFLOADED = enum.auto()  # On the host, as many as there would be on the devices.
    HOST = enum.auto()  # A single one, on the host.


class CheckpointStamp(NamedTuple):
    """Identifies a restore. Two restores with equal stamps set the variables to the same values."""

    files: Hashable  # The checkpoint's `bundle.version_of`.
    entries: tuple[bytes, ...]  # The names and slices that the saver reads.
    variables: tuple[tuple[VariableSpec, Home], ...]  # Where each entry goes.


class RestoreCache:
    """Tracks whether the variables still equal the last checkpoint, so that a restore is skipped.

    A save has two parts, a snapshot and a background write. The variables equal the checkpoint
    only if nothing changed them from the snapshot on.
    """

    def __init__(self) -> None:
        self._equals_snapshot = False
        self._stamp: CheckpointStamp | None = None

    def invalidate(self) -> None:
        """Call whenever any variable may be written."""
        self._equals_snapshot, self._stamp = False, None

    def note_snapshot(self) -> None:
        self._equals_snapshot, self._stamp = True, None

    def note_saved(self, stamp: Callable[[], CheckpointStamp]) -> None:
        """Records that the last snapshot is now a checkpoint. `stamp` is called only if needed."""
        if self._equals_snapshot:
            self._stamp = stamp()

    def is_loaded(self, stamp: Callable[[], CheckpointStamp]) -> bool:
        """Whether the variables equal that checkpoint. `stamp` is called only if needed."""
        return self._stamp is not None and self._stamp == stamp()


class Workspace:
    """Keeps variable storage and compiled code between sessions, and serves one at a time.

    Each session must still initialise or restore every variable that it reads, unless
    `restore_cache` says that the variables already have those values.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.restore_cache = RestoreCache()
        self._zeros: Zeros = tf.zeros
        self._in_use: dict[Hashable, Any] = {}
        self._left_over: dict[Hashable, Any] = {}

    def reuse(self, key: Hashable, make: Callable[[], T]) -> T:
        """The object that this session or the last one stored under `key`, or else `make()`."""
        if key not in self._in_use:
            self._in_use[key] = self._left_over.pop(key) if key in self._left_over else make()
        return cast(T, self._in_use[key])

    def end_session(self) -> None:
        """Frees whatever the session that has just ended did not use."""
        self._left_over, self._in_use = self._in_use, {}

    def variable(self, spec: VariableSpec, home: Home) -> "ReplicatedVariable":
        make = functools.partial(ReplicatedVariable, spec, self.placement, home, self._zeros)
        return self.reuse((spec, home), make)

    @contextlib.contextmanager
    def making_many(self) -> Iterator[None]:
        """New variables of one shape share their zeros, since a gigabyte of them takes a second."""
        self._zeros = functools.cache(tf.zeros)
        try:
            yield
        finally:
            self._zeros = tf.zeros

    def await_remote_writes(self) -> None:
        """Call before a function that uses variables, which a pod runs ahead of single ops.

        Otherwise a new variable's blank value could arrive after its real one, and replace it.
        """
        if self.placement.is_remote:
            tf_internals.drain_the_remote_stream()

    def broadcast(
        self, whole: Sequence["ReplicatedVariable"], sliced: Sequence["ReplicatedVariable"] = ()
    ) -> None:
        """Copies what was written to its other copies, in one call for each host.

        Replica 0's value of a `whole` variable goes to every replica. A `sliced` one differs by
        replica, and each one's value goes only to its own other cores.
        """
        transfers = [each for variable in whole for each in variable.transfers(is_sliced=False)]
        transfers += [each for variable in sliced for each in variable.transfers(is_sliced=True)]
        self.await_remote_writes()
        for host in dict.fromkeys(each.host for each in transfers):
            function, handles = self.reuse(
                (tuple(whole), tuple(sliced), len(transfers), host),
                functools.partial(_broadcaster, [each for each in transfers if each.host == host]),
            )
            with tf.device(host):
                function.run(handles)


class _Transfer(NamedTuple):
    spec: VariableSpec
    source: tf.Variable
    targets: list[tf.Variable]
    host: str  # Of the targets.


class ReplicatedVariable:
    """One of the traced graph's variables.

    It starts with one copy for each device, which that device's replicas share. `separate` gives
    each replica its own.
    """

    def __init__(self, spec: VariableSpec, placement: Placement, home: Home, zeros: Zeros) -> None:
        self.spec, self._placement, self._home = spec, placement, home
        self._distributed: tf.Variable | None = None
        # For each TPU replica of several cores, the copies on those after its first.
        self._on_other_cores: list[list[tf.Variable]] = [[] for _ in placement.devices]
        # `copies[n]` has the copy on each device that is for its replica number n.
        self.copies = [self._make_copies(zeros)]

    @property
    def primary(self) -> tf.Variable:
        """Replica 0's copy. Where copies differ, as batch norm's do, this is the one saved."""
        return self.copies[0][0]

    @property
    def handle_on_a_tpu(self) -> tf.Tensor:
        """Within `TPUStrategy.run`, the handle of the replica's copy."""
        return (self.primary if self._distributed is None else self._distributed).handle

    def copy_for(self, replica: int, *, is_separate: bool) -> tf.Variable:
        if self._home is Home.HOST:
            return self.primary
        device, position = divmod(replica, self._placement.replicas_per_device)
        return self.copies[position if is_separate else 0][device]

    def separate(self) -> None:
        """The new copies are blank until the next broadcast."""
        while (
            self._home is not Home.HOST and len(self.copies) < self._placement.replicas_per_device
        ):
            self.copies.append(self._make_copies())

    def transfers(self, *, is_sliced: bool) -> list[_Transfer]:
        """What `Workspace.broadcast` must copy."""
        placement = self._placement
        targets: dict[tuple[int, str], list[tf.Variable]] = {}  # By the source's device, and host.
        for device, own in enumerate(zip(*self.copies, strict=True)):
            stale = [] if is_sliced else [copy for copy in own if copy is not self.primary]
            if stale := stale + self._on_other_cores[device]:
                host = placement.host_of(device * placement.replicas_per_device)
                targets.setdefault((device if is_sliced else 0, host), []).extend(stale)
        return [
            _Transfer(self.spec, self.copies[0][source], stale, host)
            for (source, host), stale in targets.items()
        ]

    def read_count(self) -> int:
        """The value of an integer scalar. `tf.Variable`'s own methods take three times as long."""
        primary = self.primary
        return int(tf.raw_ops.ReadVariableOp(resource=primary.handle, dtype=primary.dtype).numpy())

    def _make_copies(self, zeros: Zeros = tf.zeros) -> list[tf.Variable]:
        spec, placement = self.spec, self._placement
        # Empty, where the shape allows, until a session gives the variable its value.
        dims = [0] if spec.shape is None else [size or 0 for size in spec.shape]
        with tf.device(placement.host):
            blank = zeros(tuple(dims), spec.dtype)
            make = functools.partial(tf.Variable, blank, False, shape=tf.TensorShape(spec.shape))
            if self._home is not Home.DEVICES:
                return [
                    make() for _ in range(1 if self._home is Home.HOST else len(placement.devices))
                ]
        with placement.strategy.scope():
            self._distributed = make(**(_NOT_MIRRORED if placement.is_tpu else {}))
        copies = list(placement.strategy.experimental_local_results(self._distributed))
        if (
            isinstance(placement.strategy, tf.distribute.TPUStrategy)
            and placement.cores_per_replica > 1
        ):
            self._on_other_cores = [each.variables[1:] for each in copies]
            return [each.variables[0] for each in copies]
        return copies


def _broadcaster(
    transfers: Sequence[_Transfer],
) -> tuple[function_writer.Lifted, dict[Ref, tf.Tensor]]:
    """A function that makes the transfers, and its arguments."""
    nodes, arguments = Builder("broadcast"), {}
    handles: dict[Ref, tf.Tensor] = {}

    def handle_of(copy: tf.Variable, spec: VariableSpec) -> Ref:
        ref = Ref(f"<{len(handles)}>")
        arguments[ref] = Argument(tf.resource, spec)
        handles[ref] = copy.handle
        return ref

    for spec, source, targets, host in transfers:
        value = nodes.add("ReadVariableOp", handle_of(source, spec), dtype=spec.dtype)
        value = nodes.add("Identity", value, T=spec.dtype)
        nodes.made[-1].device = host  # So that it crosses the network once, not once a core.
        for copy in targets:
            nodes.add("AssignVariableOp", handle_of(copy, spec), value, dtype=spec.dtype)
    writes = [node.name for node in nodes.made if node.op == "AssignVariableOp"]
    return function_writer.lift(Program(arguments, nodes.made, [], writes)), handles
