"""`tf.contrib.cloud`. The TPU reference models import it for an input that few of them use."""

from typing import Any

from tpu_trainer.common.errors import UnsupportedError


class BigtableClient:
    refusal = (  # `run --check` reports this too.
        "tf.contrib.cloud.BigtableClient is not supported. TensorFlow has no kernels for it. "
        "Export the data as TFRecords."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(self.refusal)
