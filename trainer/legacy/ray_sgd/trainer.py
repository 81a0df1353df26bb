"""`ray.util.sgd.tf.TFTrainer`: ours, with the old names in place on Ray's workers too."""

import functools
from collections.abc import Callable
from typing import Any

from tpu_trainer.launch import tf_trainer
from tpu_trainer.legacy.installer import install_for


class TFTrainer(tf_trainer.TFTrainer):
    """See `tpu_trainer.TFTrainer`."""

    def __init__(
        self,
        model_creator: Callable[[Any], Any],
        data_creator: Callable[[Any], Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            functools.partial(_with_old_names, model_creator),
            functools.partial(_with_old_names, data_creator),
            *args,
            **kwargs,
        )


def _with_old_names(creator: Callable[[Any], Any], config: Any) -> Any:
    install_for(None, None)  # It does nothing in the program's own process.
    return creator(config)
