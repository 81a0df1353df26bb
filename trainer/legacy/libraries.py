"""Changes to TensorFlow's companions, each made when the program imports that library."""

import functools
import inspect
import types
from typing import Any

from tpu_trainer.legacy.modules import MissingName

_HUB_FOR_TF1 = """LatestModuleExporter Module ModuleSpec add_signature attach_message
    create_module_spec create_module_spec_from_saved_model eval_function_for_module
    get_expected_image_size get_num_image_channels image_embedding_column load_module_spec
    register_module_for_export sparse_text_embedding_column text_embedding_column"""
_OLD_OPTIMIZERS = ("Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "Nadam", "RMSprop", "SGD")


def explain_new_hub(hub: types.ModuleType) -> None:
    """tensorflow-hub 0.16 dropped its API for TensorFlow 1."""

    def missing(name: str) -> Any:
        if name in _HUB_FOR_TF1.split():
            raise MissingName(
                f"hub.{name} is not in tensorflow-hub {hub.__version__}. Install the last release "
                "that has it: pip install 'tensorflow-hub==0.15.0'."
            )
        raise AttributeError(f"module {hub.__name__!r} has no attribute {name!r}")

    vars(hub).setdefault("__getattr__", missing)


def mend_tf_keras(tf_keras: types.ModuleType) -> None:
    # The base of tf.keras's batch normalization and of tf.layers'.
    normalization = tf_keras.layers.BatchNormalization.__base__
    normalization.__init_subclass__ = classmethod(_let_moments_take_a_mask)
    optimizers = tf_keras.optimizers
    for name in _OLD_OPTIMIZERS:
        current, old = getattr(optimizers.experimental, name), getattr(optimizers.legacy, name)
        _accept_old_arguments(current, old)


def _let_moments_take_a_mask(layer_class: type, /, **options: Any) -> None:
    """Cross-replica batch normalization overrides `_moments`, which is now also given a mask."""
    moments = vars(layer_class).get("_moments")
    if moments is None or _takes(moments, "mask"):
        return

    def without_mask(self: Any, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        return moments(self, *args, **kwargs)

    layer_class._moments = without_mask  # type: ignore[attr-defined]  # noqa: SLF001


def _takes(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


def _accept_old_arguments(current: Any, old: Any) -> None:
    """Today's class refuses `decay`, and trains at its default rate whatever `lr` says.

    A call with either was written for the old class, and gets it, unless it needs today's too.
    """
    initialize = current.__init__
    only_today = inspect.signature(initialize).parameters.keys() - {
        *inspect.signature(old.__init__).parameters, "clipnorm", "clipvalue", "global_clipnorm",
    }  # fmt: skip

    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is current and kwargs.keys() & {"lr", "decay"} and only_today.isdisjoint(kwargs):
            return old(*args, **kwargs)
        return object.__new__(cls)

    @functools.wraps(initialize)
    def initialize_with_lr(self: Any, *args: Any, **kwargs: Any) -> None:
        if "lr" in kwargs:
            kwargs["learning_rate"] = kwargs.pop("lr")
        initialize(self, *args, **kwargs)

    create.__signature__ = inspect.signature(initialize)  # type: ignore[attr-defined]
    current.__new__, current.__init__ = staticmethod(create), initialize_with_lr


AFTER_IMPORT = {"tensorflow_hub": explain_new_hub, "tf_keras": mend_tf_keras}
