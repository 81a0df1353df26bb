"""Runs a CPU's matmuls and convolutions in bfloat16, as a TPU does, if the user asks for it."""

import tensorflow as tf

from tpu_trainer.bootstrap import kernels, options
from tpu_trainer.common.log import logger


def use_bfloat16_if_wanted() -> None:
    """Turns on oneDNN's automatic mixed precision. Variables stay in float32."""
    if not options.current().bfloat16_products:
        return
    if kernels.have_bfloat16():
        tf.config.optimizer.set_experimental_options({"auto_mixed_precision_onednn_bfloat16": True})
    else:
        logger.warning(
            "bfloat16 needs oneDNN, and a processor with AVX512-BF16 or AMX. "
            "Without both, matmuls stay in float32."
        )
