"""The modes in which a `model_fn` is called."""

from typing import Final


class ModeKeys:
    """The values of a `model_fn`'s `mode` argument.

    Attributes:
        TRAIN: "train". The spec needs `loss` and `train_op`.
        EVAL: "eval". The spec needs `loss`.
        PREDICT: "infer", for `predict` and for exports. The spec needs `predictions`.
    """

    TRAIN: Final = "train"
    EVAL: Final = "eval"
    PREDICT: Final = "infer"
