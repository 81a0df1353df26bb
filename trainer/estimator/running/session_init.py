"""Gives a session's variables and tables their first values."""

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.engine import Session, Trace, written_variables
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.initial_weights import InitialWeights
from tpu_trainer.estimator.running.savers import GraphSaver


class SessionInit:
    """Follows a `Scaffold`: restore or initialise, then set up what no checkpoint holds."""

    def __init__(
        self,
        trace: Trace,
        model: Model,
        scaffold: v1.train.Scaffold,
        checkpoint: str | None,
        mode: str,
    ) -> None:
        """Call within `trace.building()`, before the hooks begin."""
        self._trace = trace
        self._scaffold = scaffold
        self._mode = mode
        if checkpoint is None:
            if model.warm_start:
                v1.train.warm_start(*model.warm_start)
            self._initial_weights = InitialWeights(trace, model, scaffold)
        if scaffold.saver is None and not v1.get_collection(v1.GraphKeys.SAVERS):
            saver = v1.train.Saver(
                max_to_keep=model.config.keep_checkpoint_max,
                keep_checkpoint_every_n_hours=model.config.keep_checkpoint_every_n_hours,
                defer_build=True,
                save_relative_paths=True,
            )
            v1.add_to_collection(v1.GraphKeys.SAVERS, saver)

    def finalize(self) -> None:
        """Call within `trace.building()`, after the hooks begin. No ops can be added afterwards."""
        # Metrics and Keras's own local variables need setting up, whatever the scaffold does.
        self._local_init_ops = [v1.local_variables_initializer()]
        if self._mode == ModeKeys.EVAL:
            self._local_init_ops.append(v1.tables_initializer())
        self._writer_init_ops = tf_internals.summary_writer_initializers()
        # The session knows what is initialised. The default check has several ops a variable.
        for key in (v1.GraphKeys.READY_OP, v1.GraphKeys.READY_FOR_LOCAL_INIT_OP):
            if not v1.get_collection(key):
                v1.add_to_collection(key, tf.constant([], tf.string, name=key))
        self._scaffold.finalize()

    def run(self, session: Session, checkpoint: str | None) -> GraphSaver:
        """`checkpoint` may be None only if it was when the graph was built."""
        scaffold, graph = self._scaffold, session.graph
        saver = GraphSaver(scaffold.saver, session)
        local = {
            variable.handle.op.name
            for variable in graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES)
        }
        local_setup = [op for op in self._trace.keras_setup_ops if written_variables([op]) <= local]
        if checkpoint is None:
            self._initial_weights.report(self._mode)
            session.run(scaffold.init_op, scaffold.init_feed_dict)
            session.run([op for op in self._trace.keras_setup_ops if op not in local_setup])
            if scaffold.init_fn:
                scaffold.init_fn(session)
        else:
            saver.restore(checkpoint)
        session.run([*self._local_init_ops, scaffold.local_init_op], scaffold.local_init_feed_dict)
        session.run([*local_setup, *self._writer_init_ops])
        return saver
