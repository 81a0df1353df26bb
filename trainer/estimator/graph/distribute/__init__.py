"""`tf.distribute` for a `model_fn` that is traced once, and then run by every replica."""

from tpu_trainer.estimator.graph.distribute.strategy import TracingStrategy
from tpu_trainer.estimator.graph.distribute.tpu_replica import as_a_tpu_replica

__all__ = ["TracingStrategy", "as_a_tpu_replica"]
