"""What a `Predictor` is made of: a graph that is traced once, and each checkpoint's weights."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf

from tpu_trainer.checkpoints import bundle
from tpu_trainer.devices import Placement
from tpu_trainer.engine import Fetches, Session, Trace, Workspace
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.receiver_graph import trace_with_receiver
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.hooks import Hooks
from tpu_trainer.estimator.running.prediction import select
from tpu_trainer.estimator.running.request_inputs import RequestInputs
from tpu_trainer.estimator.running.session_init import SessionInit


class Weights:
    """One checkpoint, loaded. Its session closes when the last call that uses it has returned."""

    def __init__(self, session: Session, checkpoint: str | None) -> None:
        self.session, self.checkpoint = session, checkpoint
        self.version = bundle.version_of(checkpoint) if checkpoint else None
        weakref.finalize(self, session.close).atexit = False


class ServingGraph:
    """A model traced on a receiver's placeholders, into which checkpoints can be loaded."""

    def __init__(
        self,
        model: Model,
        extra_params: Mapping[str, Any],
        receiver_fn: Callable[[], Any],
        keys: Collection[str] | None,
        placement: Placement,
        checkpoint: str | None,
    ) -> None:
        """With no `checkpoint`, the first weights are the model's initial ones."""
        self._placement, self.first_checkpoint = placement, checkpoint
        self.trace = Trace(model.config.tf_random_seed)
        with self.trace.building():
            receiver, spec = trace_with_receiver(model, extra_params, ModeKeys.PREDICT, receiver_fn)
            self.fetches = Fetches(self.trace.graph, select(spec.predictions, keys))
            self._session_init = SessionInit(
                self.trace, model, spec.scaffold, checkpoint, ModeKeys.PREDICT
            )
            self._hooks = Hooks(spec.prediction_hooks)
            self._hooks.begin()
            self._session_init.finalize()
        self.inputs = RequestInputs(receiver.receiver_tensors, self.fetches.tensors)

    def load(self, checkpoint: str | None, earlier: Weights | None) -> Weights:
        shared = earlier.session if earlier else None
        weights = Weights(Session(self.trace, Workspace(self._placement), shared), checkpoint)
        with self.trace.graph.as_default():
            self._session_init.run(weights.session, checkpoint)
            self._hooks.after_create_session(weights.session, tf.train.Coordinator())
        return weights
