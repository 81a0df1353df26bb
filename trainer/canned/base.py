"""The one `model_fn` behind every canned estimator: networks, whose logits add up, and a head."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.canned import heads, optimizers
from tpu_trainer.canned.heads.base import is_mean
from tpu_trainer.canned.networks import Baseline, Context, Linear, Network
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.modes import ModeKeys

_LEAST_INPUT_SHARD_BYTES = 64 << 20


class Part(NamedTuple):
    """A network and what trains it."""

    network: Network
    optimizer: Any
    learning_rate: float | None  # For an optimizer that is given by name.


class CannedEstimator(Estimator):
    """`v1.py` overrides the class's attributes, and the rest follows from them."""

    _is_v1: ClassVar[bool] = False
    _binary_head: ClassVar[type[heads.BinaryClassHead]] = heads.BinaryClassHead
    _multi_class_head: ClassVar[type[heads.MultiClassHead]] = heads.MultiClassHead
    _regression_head: ClassVar[type[heads.RegressionHead]] = heads.RegressionHead
    _partitioner: Any = None

    def __init__(
        self,
        head: Any,
        parts: Sequence[Part],
        model_dir: Any,
        config: Any,
        warm_start_from: Any = None,
        is_combined: bool = False,
    ) -> None:
        model = _Model(head, parts, is_combined, self._is_v1, self._partitioner)
        super().__init__(model.model_fn, model_dir, config, None, warm_start_from)

    @classmethod
    def _classifier_head(
        cls, n_classes: int, weight_column: Any, vocabulary: Any, loss_reduction: str
    ) -> heads.Head:
        if n_classes == 2:
            return cls._binary_head(weight_column, None, vocabulary, loss_reduction)
        return cls._multi_class_head(n_classes, weight_column, vocabulary, loss_reduction)


class _Model(NamedTuple):
    head: Any
    parts: Sequence[Part]
    is_combined: bool
    is_v1: bool
    partitioner: Any

    def model_fn(self, features: Any, labels: Any, mode: str, config: Any) -> Any:
        built = [self._build(part.network, features, mode, config) for part in self.parts]
        scopes = [scope for _, scope in built]
        logits = sum((each for each, _ in built[1:]), built[0][0])
        with self._head_scope(scopes[0]):
            training = self._training_arguments(scopes) if mode == ModeKeys.TRAIN else {}
            return self.head.create_estimator_spec(
                features=features, mode=mode, logits=logits, labels=labels, **training
            )

    def _build(
        self, network: Network, features: Any, mode: str, config: Any
    ) -> tuple[tf.Tensor, v1.VariableScope]:
        outer = v1.get_variable_scope()
        partitioner, input_partitioner = self._partitioners(network, config)
        with v1.variable_scope(network.scope, partitioner=partitioner, use_resource=True) as scope:
            context = Context(
                self.head.logits_dimension,
                is_training=mode == ModeKeys.TRAIN,
                summary_scope=scope.original_name_scope if self.is_v1 else "",
                input_partitioner=input_partitioner,
                shared_scope=None if self.is_v1 else outer,
            )
            logits = network(features, context)
            if self.is_combined and isinstance(network, Linear):
                context.summarize_activations(logits)
        return logits, scope

    def _partitioners(self, network: Network, config: Any) -> tuple[Any, Any]:
        """Those of the network and of its input layer. They decide the names of v1's slots."""
        if not self.is_v1 or isinstance(network, Baseline) or config.train_distribute:
            return None, None
        servers = config.num_ps_replicas
        for_columns = self.partitioner or v1.min_max_variable_partitioner(
            servers, min_slice_size=_LEAST_INPUT_SHARD_BYTES
        )
        if isinstance(network, Linear):
            return for_columns, None
        return v1.min_max_variable_partitioner(servers), for_columns

    @contextlib.contextmanager
    def _head_scope(self, scope: v1.VariableScope) -> Iterator[None]:
        """A v1 network on its own shares its scope with the optimizer, whose variables it names."""
        if not self.is_v1 or self.is_combined or isinstance(self.parts[0].network, Baseline):
            yield
            return
        with (
            v1.variable_scope(scope, auxiliary_name_scope=False),
            v1.name_scope(scope.original_name_scope),
        ):
            yield

    def _training_arguments(self, scopes: Sequence[v1.VariableScope]) -> dict[str, Any]:
        made = [
            optimizers.for_this_graph(part.optimizer, part.learning_rate, self.is_v1)
            for part in self.parts
        ]
        variables = [v1.trainable_variables(f"{scope.name}/") for scope in scopes]
        updates = v1.get_collection(v1.GraphKeys.UPDATE_OPS)
        global_step = v1.train.get_global_step()
        if not self.is_v1:
            _warn_of_untrained_embeddings(self.parts)
        if len(made) == 1 and hasattr(made[0], "get_updates"):
            made[0].iterations = global_step
            return {
                "optimizer": made[0],
                "trainable_variables": variables[0],
                "update_ops": updates,
            }

        if len(made) == 1 and self.is_v1 and optimizers.is_tf1(made[0]):
            variables = [None]  # All there are, once the head has made any of its own.

        def train_op_fn(loss: tf.Tensor) -> tf.Operation:
            mean = is_mean(getattr(self.head, "loss_reduction", ""))
            # A tf-keras optimizer always counts steps, and the first one counts the global step.
            first_counts = len(made) == 1 or hasattr(made[0], "get_updates")
            counters = [global_step if first_counts else None, None]
            ops = [
                optimizers.minimize(optimizer, loss, own, counter, mean)
                for optimizer, own, counter in zip(made, variables, counters, strict=False)
            ]
            with tf.control_dependencies([tf.group(ops, updates)]):
                return tf.no_op() if first_counts else global_step.assign_add(1).op

        return {"train_op_fn": train_op_fn}


def _warn_of_untrained_embeddings(parts: Sequence[Part]) -> None:
    """The original left them out too, so its checkpoints hold no optimizer state for them."""
    every = (column for part in parts for column in getattr(part.network, "columns", ()))
    creators = {c.name: getattr(c, "shared_embedding_column_creator", None) for c in every}
    if shared := [name for name, creator in creators.items() if creator]:
        logger.warning(
            "TensorFlow 2's canned estimators do not train shared embeddings: %s. Use "
            "embedding_column, or the estimator in tf.compat.v1.estimator.",
            ", ".join(shared),
        )
