"""Every module that we put back, by its old name. Reading these tables imports nothing."""

from tpu_trainer.legacy.names import contrib, estimator, keras, ray
from tpu_trainer.legacy.names.table import with_parents

NAMESPACES = with_parents(
    estimator.NAMESPACES | contrib.NAMESPACES | keras.NAMESPACES | ray.NAMESPACES
)
