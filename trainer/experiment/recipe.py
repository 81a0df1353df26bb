"""`Recipe`: a model, its input and its default settings."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from tpu_trainer.common.errors import UsageError
from tpu_trainer.models.defaults import Defaults, Images

Function = Callable[..., Any]

# Every image recipe has these, since the code that they share reads them.
_IMAGE_PARAMS = {"learning_rate": 1e-3, "precision": "float32"}
_OPTIONAL_FUNCTIONS = (
    "train_input_fn",
    "eval_input_fn",
    "predict_input_fn",
    "serving_input_receiver_fn",
    "augmentation",
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a recipe's module defines. Make one by hand where there is no module, as in a notebook.

    Args:
        model_fn: As for `TPUEstimator`. Its `params` also has `batch_size`, `data_dir` and
            `train_steps`, as that of each input function does.
        train_input_fn: Takes `params`, and returns a `tf.data.Dataset` of batches.
        eval_input_fn: The same, for `eval` and `train_and_eval`. Its last batch may be short.
        predict_input_fn: The same, for `predict`. If it takes `paths`, it gets the command's.
        serving_input_receiver_fn: For `export`. It may take `params`.
        params: The recipe's own settings, and their defaults, which give their types.
        train_examples: How many there are, or a function of `params` that says. For `--epochs`.
        defaults: Its batch size, length and so on, as `tpu_trainer.models.defaults.Defaults`.
        images: An `Images`, from the same module, in place of all the input functions.
        augmentation: For an image recipe: takes `params`, and returns an `Augmentation`.

    Example:
        recipe = Recipe(model_fn, train_input_fn, eval_input_fn, params={"rate": 0.1})
        Experiment(recipe, model_dir="runs/a").train_and_eval(train_steps=500)
    """

    model_fn: Function
    train_input_fn: Function | None = None
    eval_input_fn: Function | None = None
    predict_input_fn: Function | None = None
    serving_input_receiver_fn: Function | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    train_examples: int | Function | None = None
    defaults: Defaults = dataclasses.field(default_factory=Defaults)
    images: Images | None = None
    augmentation: Function | None = None

    def __post_init__(self) -> None:
        for name in ("model_fn", *_OPTIONAL_FUNCTIONS):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "model_fn"):
                raise UsageError(f"A recipe's {name} must be a function; received {value!r}.")
        if not isinstance(self.params, Mapping) or not all(type(k) is str for k in self.params):
            raise UsageError(
                f"A recipe's params must be a dictionary of names and defaults; received "
                f"{self.params!r}. Rename it if it is something else."
            )

    @classmethod
    def of_module(cls, module: Any, name: str) -> Self:
        """Returns the recipe that a module defines.

        Args:
            module: The module. Its `defaults` and `images` are ignored unless they have our types.
            name: What to call it in error messages.

        Raises:
            UsageError: If it has no `model_fn`.
        """
        if not hasattr(module, "model_fn"):
            raise UsageError(
                f"A recipe must define model_fn; {name} does not. For a program that makes its "
                "own estimator, use `tpu-trainer run`."
            )
        names = ("model_fn", *_OPTIONAL_FUNCTIONS, "params", "train_examples")
        found = {each: getattr(module, each) for each in names if hasattr(module, each)}
        for each, kind in (("defaults", Defaults), ("images", Images)):
            if isinstance(getattr(module, each, None), kind):
                found[each] = getattr(module, each)
        if "train_input_fn" in found and "images" not in found:
            found.pop("augmentation", None)
        elif "augmentation" in found:  # Our recipes once declared no more than that.
            found.setdefault("images", Images())
        return cls(**found)

    @property
    def default_params(self) -> dict[str, Any]:
        """`params`, together with those that every image recipe has."""
        return {**(_IMAGE_PARAMS if self.images else {}), **self.params}
