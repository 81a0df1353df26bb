"""Gives a new run the weights of an old one, and says what it loaded."""

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.checkpoints import bundle
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.engine import Session
from tpu_trainer.estimator.graph.model_graph import ModelGraph

_MOST_NAMED = 6
_AVERAGE = "ExponentialMovingAverage"


class InitCheckpoint:
    """Loads the model's variables by name. The optimizer and the global step start afresh."""

    def __init__(self, graph: ModelGraph, checkpoint: str) -> None:
        """Call within `trace.building()`."""
        self._checkpoint = checkpoint
        self._variables = {each.op.name: each for each in _model_variables(graph)}
        self._values = {
            name: v1.placeholder(each.dtype, each.shape) for name, each in self._variables.items()
        }
        self._assignments = {
            name: each.assign(self._values[name], read_value=False)
            for name, each in self._variables.items()
        }

    def load(self, session: Session) -> None:
        """Call after the variables' own initializers."""
        with bundle.readable(self._checkpoint) as source:
            reader = tf.train.load_checkpoint(source)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            missing = [name for name in self._variables if name not in shapes]
            misfits = {
                name: f"{name} ({dtypes[name].name}{shapes[name]} there, "
                f"{variable.dtype.name}{variable.shape.as_list()} here)"
                for name, variable in self._variables.items()
                if name in shapes
                and (variable.shape, variable.dtype) != (shapes[name], dtypes[name])
            }
            loaded = [name for name in self._variables if name in shapes and name not in misfits]
            if not loaded:
                stored = sorted(shapes, key=len)  # An optimizer's names are the longest.
                raise UsageError(
                    f"--init_checkpoint must share a variable, by name and shape, with the model; "
                    f"{self._checkpoint} has {some_of(stored, _MOST_NAMED)}, and the model "
                    f"{some_of([*misfits.values(), *missing], _MOST_NAMED)}. Check the path."
                )
            feeds = {self._values[name]: reader.get_tensor(name) for name in loaded}
        session.run([self._assignments[name] for name in loaded], feeds)
        logger.info(
            "Loaded %s of the model's %s variables from %s: %s. The optimizer and the global step "
            "start afresh.",
            *(f"{len(loaded):,}", f"{len(self._variables):,}", self._checkpoint),
            some_of(loaded, _MOST_NAMED),
        )
        for why, names in (("it lacks them", missing), ("they differ", [*misfits.values()])):
            if names:
                logger.warning(
                    "Not loaded from --init_checkpoint, since %s: %s.",
                    *(why, some_of(names, _MOST_NAMED)),
                )


def _model_variables(graph: ModelGraph) -> list[tf.Variable]:
    """An optimizer makes its variables after the loss, or names them after their weights."""
    ops = graph.trace.graph.get_operations()
    before_the_loss = {op.name for op in ops[: ops.index(graph.spec.loss.op)]}
    variables = {each.op.name: each for each in v1.global_variables()}
    trainable = {each.op.name for each in v1.trainable_variables()}

    def is_of_the_model(name: str) -> bool:
        if name in trainable or name.endswith(_AVERAGE):
            return True
        is_a_slot = name.rpartition("/")[0] in variables
        is_the_optimizers = is_a_slot or name in graph.trace.keras_optimizer_variables
        return name in before_the_loss and not is_the_optimizers

    del variables[graph.global_step.op.name]
    return [variable for name, variable in variables.items() if is_of_the_model(name)]
