"""An object with `Session.run`'s interface, for hooks, savers and scaffolds."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.fetches import Fetches, convert_feeds
from tpu_trainer.engine.ir import collectives, graph_reader, resource_access
from tpu_trainer.engine.ir.function_writer import Lifted
from tpu_trainer.engine.ir.program import Argument, Program, Ref, VariableSpec
from tpu_trainer.engine.passes import control_deps, runtime_fills
from tpu_trainer.engine.state import State
from tpu_trainer.engine.trace import Trace
from tpu_trainer.engine.workspace import Workspace


@dataclasses.dataclass(frozen=True, eq=False)
class _Run:
    program: Program
    lifted: Lifted
    written: list[VariableSpec]
    questions: dict[Ref, str]  # Each VarIsInitializedOp's output, and the variable it asks about.
    makes_iterator: bool


class Session(tf_internals.SessionInterface):
    """Lifts whatever is fetched and runs it once, on replica 0's variables.

    A variable that the run writes is then copied to the other replicas.
    """

    def __init__(
        self, trace: Trace, workspace: Workspace, share_code_with: "Session | None" = None
    ) -> None:
        """`share_code_with` is a session of the same trace, on the same devices."""
        self.state = State(trace, workspace)
        self.fed_to_iterators: dict[Ref, tf.Tensor] = {}  # The feeds that initialised iterators.
        self._runs: dict[tuple[Any, ...], _Run] = {}
        if share_code_with:
            self._runs = share_code_with._runs  # noqa: SLF001 (it is one of these)
        self._handles: dict[_Run, dict[Ref, tf.Tensor]] = {}

    @property
    def graph(self) -> tf.Graph:
        return self.state.trace.graph

    @property
    def graph_def(self) -> v1.GraphDef:
        return self.graph.as_graph_def()

    @property
    def sess_str(self) -> str:
        return ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._runs, self._handles = {}, {}
        self.fed_to_iterators.clear()
        with tf_internals.eager():
            self.state.close()

    def as_default(self) -> Any:
        """Lets `tensor.eval()` and `op.run()` use this session."""
        return tf_internals.default_session(self)

    def make_callable(self, fetches: Any) -> Callable[[], Any]:
        return functools.partial(self.run, fetches)

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        options: v1.RunOptions | None = None,
        run_metadata: v1.RunMetadata | None = None,
    ) -> Any:
        """As `tf.compat.v1.Session.run`."""
        del options, run_metadata  # They ask for profiles and timeouts, and change no result.
        wanted = Fetches(self.graph, fetches)
        with tf_internals.eager():
            values = self.compute(wanted.tensors, wanted.ops, convert_feeds(self.graph, feed_dict))
            return wanted.rebuild([value.numpy() for value in values])

    def compute(
        self,
        tensors: Sequence[tf.Tensor],
        ops: Sequence[tf.Operation] = (),
        feeds: Mapping[Ref, tf.Tensor] | None = None,
        already_run: Collection[tf.Operation] = (),
    ) -> list[tf.Tensor]:
        """Like `run`, but flat, and with eager tensors in and out."""
        if not tensors and not ops:
            return []
        feeds = feeds or {}
        key = tuple(map(Ref.of, tensors)), tuple(ops), frozenset(feeds), len(already_run)
        with tf_internals.eager():
            if not (ops or feeds or key in self._runs) and (values := self._read(tensors)):
                return values
            with self.state.lock:
                if key not in self._runs:
                    program = graph_reader.read_graph(tensors, ops, feeds, already_run)
                    self._runs[key] = self._prepare(program)
            return self._execute(self._runs[key], feeds)

    def _read(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        """A fast path for plain variable reads: building a function would take longer."""
        state, specs = self.state, graph_reader.variables_read_by(tensors)
        if state.placement.kind != "CPU" or any(s.name not in state.initialized for s in specs):
            return None
        return [state.storage(spec).value() for spec in specs]

    def _prepare(self, program: Program) -> _Run:
        if self.state.placement.replicas == 1:
            collectives.drop_all_reduces(program)
        variables = program.variables()
        # A variable's initial value may be another variable, as a moving average's is.
        initializers = [
            variable.initializer.name
            for key in (v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.LOCAL_VARIABLES)
            for variable in self.graph.get_collection(key)
        ]
        control_deps.order(program, first=initializers)
        runtime_fills.keep(program)
        written = [
            variables[ref] for ref in resource_access.written_resources(program) if ref in variables
        ]
        # Storage is reused and always holds something, so VarIsInitializedOp is answered by us.
        questions = {
            node.ref: variables[node.inputs[0]].name
            for node in program.nodes
            if node.op == "VarIsInitializedOp" and node.inputs[0] in variables
        }
        program.arguments |= dict.fromkeys(questions, Argument(tf.bool))
        makes_iterator = any(node.op == "MakeIterator" for node in program.nodes)
        return _Run(program, self.state.lift(program), written, questions, makes_iterator)

    def _handles_for(self, run: _Run, feeds: Collection[Ref]) -> dict[Ref, tf.Tensor]:
        """The variables and other resources that `run` takes. They never change in a session."""
        if run not in self._handles:
            state = self.state
            state.check_initialized(run.program)
            with state.workspace.making_many():
                handles = {r: state.storage(s).handle for r, s in run.program.variables().items()}
            others = (
                r for r in run.program.arguments if r not in handles and r not in run.questions
            )
            self._handles[run] = handles | {r: state.resource(r) for r in others if r not in feeds}
        return self._handles[run]

    def _execute(self, run: _Run, feeds: Mapping[Ref, tf.Tensor]) -> list[tf.Tensor]:
        state = self.state
        values = {**feeds, **self._handles_for(run, feeds)}
        if run.makes_iterator:
            self.fed_to_iterators |= feeds
        if run.questions:
            ready = state.initialized | {spec.name for spec in run.written}
            values |= {ref: tf.constant(name in ready) for ref, name in run.questions.items()}
        placement = state.placement
        with tf.device(placement.host if placement.is_tpu else placement.devices[0]):
            self.state.workspace.await_remote_writes()
            results = run.lifted.run(values)
        state.note_written(run.written)
        return results
