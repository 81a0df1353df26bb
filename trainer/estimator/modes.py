"""The modes in which a `model_fn` is called."""

from typing import Final


class ModeKeys:
    TRAIN: Final = "train"
    EVAL: Final = "eval"
    PREDICT: Final = "infer"
