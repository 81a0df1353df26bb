"""Refuses to save variables that hold NaN or Inf."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.common.log import some_of
from tpu_trainer.engine import Session

_MOST_NAMED = 3
_REMEDY = "Lower the learning rate, or look for NaN in the input. No checkpoint holds these values."


class NanError(TrainerError, tf_internals.NanLossDuringTrainingError):
    def __str__(self) -> str:
        return str(self.args[0])


class NanCheck:
    """Trainable variables must be finite. Others may be Inf, or NaN if they started as NaN."""

    def __init__(self, session: Session) -> None:
        self._session = session
        graph = session.graph
        self._trainable = {
            each.name for each in graph.get_collection(v1.GraphKeys.TRAINABLE_VARIABLES)
        }
        self._variables = [
            each
            for each in graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
            if each.dtype.is_floating and each.op.name in session.state.initialized
        ]
        others = [each for each in self._variables if each.name not in self._trainable]
        self._exempt = set(self._unhealthy(others))

    def check_weights(self, step: int) -> None:
        if named := self._name_unhealthy():
            raise NanError(f"NaN or infinity is in {named} at step {step}. {_REMEDY}")

    def loss_error(self, step: int) -> NanError:
        named = self._name_unhealthy()
        also = (
            f", and NaN or infinity is in {named}" if named else ", though every variable is finite"
        )
        return NanError(f"The loss is NaN at step {step}{also}. {_REMEDY}")

    def _name_unhealthy(self) -> str:
        names = [name for name in self._unhealthy(self._variables) if name not in self._exempt]
        return some_of(names, _MOST_NAMED)

    def _unhealthy(self, variables: Sequence[tf.Variable]) -> list[str]:
        values = self._session.compute(
            [self._session.graph.as_graph_element(each) for each in variables]
        )
        return [
            variable.op.name
            for variable, value in zip(variables, map(np.asarray, values), strict=True)
            if not np.isfinite(value).all()
            and (variable.name in self._trainable or np.isnan(value).any())
        ]
