"""A ResNet in Hugging Face's format, such as `microsoft/resnet-50`, with no need of PyTorch."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1
from numpy.typing import NDArray

from tpu_trainer import UsageError
from tpu_trainer.common.hugging_face import ModelFiles
from tpu_trainer.models.backbones.base import Backbone, Description

# What a configuration leaves out is ResNet-50's, so that one needs no download to be described.
_RESNET_50_NAME = "microsoft/resnet-50"
_RESNET_50 = {
    "depths": [3, 4, 6, 3],
    "hidden_sizes": [256, 512, 1024, 2048],
    "embedding_size": 64,
    "layer_type": "bottleneck",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "crop_pct": 0.875,
}
_EPSILON = 1e-5


def describe(source: str) -> Description:
    given: dict[str, Any] = {}
    if source != _RESNET_50_NAME:
        given = _files(source).read_json("config.json")
        found = given.get("model_type"), given.get("hidden_act", "relu")
        if found != ("resnet", "relu"):
            raise UsageError(
                f"A Hugging Face backbone must be a ResNet for transformers, such as "
                f"{_RESNET_50_NAME}; the model_type of {source} is {found[0]!r}. Choose another."
            )
        given |= _files(source).read_json("preprocessor_config.json")
    settings = {key: given.get(key, default) for key, default in _RESNET_50.items()}
    return {"kind": "hugging_face", "source": source, "crop": settings.pop("crop_pct"), **settings}


class _Convolution:
    """With its batch norm, whose fixed statistics are folded into the kernel and a bias."""

    def __init__(self, name: str, shape: tuple[int, int, int, int], stride: int, trainable: bool):
        self.name, self._stride = name, stride
        self.variables = {
            part: v1.get_variable(
                f"resnet.{name}.{part}".replace(".", "/"),
                shape if part == "convolution.weight" else shape[-1:],
                initializer=v1.zeros_initializer(),
                trainable=trainable and "running" not in part,
            )
            for part in (
                "convolution.weight",
                *(f"normalization.{p}" for p in ("weight", "bias", "running_mean", "running_var")),
            )
        }

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        kernel, gain, shift, mean, variance = self.variables.values()
        scale = gain * tf.math.rsqrt(variance + _EPSILON)
        margin = [kernel.shape[0] // 2] * 2  # PyTorch pads both sides, whatever the stride.
        padding = "SAME" if self._stride == 1 else [[0, 0], margin, margin, [0, 0]]
        outputs = tf.nn.conv2d(inputs, tf.cast(kernel * scale, inputs.dtype), self._stride, padding)
        return tf.nn.bias_add(outputs, tf.cast(shift - mean * scale, inputs.dtype))


class ResNet(Backbone):
    def __init__(self, description: Description, trainable: bool) -> None:
        self._description = description
        self._trainable = trainable
        self._convolutions: list[_Convolution] = []
        width = description["embedding_size"]
        self._stem = self._convolution("embedder.embedder", 7, 3, width, 2)
        self._blocks = []
        sizes = zip(description["depths"], description["hidden_sizes"], strict=True)
        for stage, (depth, filters) in enumerate(sizes):
            for index in range(depth):
                halves = index == 0 and (stage > 0 or description["downsample_in_first_stage"])
                name = f"encoder.stages.{stage}.layers.{index}"
                self._blocks.append(self._block(name, width, filters, 2 if halves else 1))
                width = filters

    def __call__(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        mean, deviation = self._description["image_mean"], self._description["image_std"]
        x = (tf.cast(images, tf.float32) / 255 - mean) / deviation
        x = tf.nn.relu(self._stem(tf.cast(x, keras.config.dtype_policy().compute_dtype)))
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")
        for (*inner, last), shortcut in self._blocks:
            y = x
            for convolution in inner:
                y = tf.nn.relu(convolution(y))
            x = tf.nn.relu(last(y) + (shortcut(x) if shortcut else x))
        return tf.reduce_mean(tf.cast(x, tf.float32), [1, 2])

    def pretrained(self) -> Iterator[tuple[tf.Variable, NDArray[Any]]]:
        import safetensors.numpy

        path = _files(self._description["source"]).path("model.safetensors")
        try:
            stored = safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, TypeError) as error:
            raise UsageError(f"{path} cannot be read ({error}). Download it again.") from None
        for convolution in self._convolutions:
            for part, variable in convolution.variables.items():
                key = f"{convolution.name}.{part}"
                value = stored.get(f"resnet.{key}", stored.get(key))
                if value is not None and value.ndim == 4:
                    value = value.transpose(2, 3, 1, 0)
                if value is None or value.shape != tuple(variable.shape):
                    raise UsageError(
                        f"{path} must have the weights that its config.json describes; it has no "
                        f"{key} of {variable.shape.num_elements()} values. Download both again."
                    )
                yield variable, value

    def _block(
        self, name: str, inputs: int, outputs: int, stride: int
    ) -> tuple[list[_Convolution], _Convolution | None]:
        plan = [(3, inputs, outputs, stride), (3, outputs, outputs, 1)]
        if self._description["layer_type"] == "bottleneck":
            narrow = outputs // 4
            first, second = (
                (stride, 1) if self._description["downsample_in_bottleneck"] else (1, stride)
            )
            plan = [
                (1, inputs, narrow, first),
                (3, narrow, narrow, second),
                (1, narrow, outputs, 1),
            ]
        path = [self._convolution(f"{name}.layer.{n}", *each) for n, each in enumerate(plan)]
        if inputs == outputs and stride == 1:
            return path, None
        return path, self._convolution(f"{name}.shortcut", 1, inputs, outputs, stride)

    def _convolution(
        self, name: str, size: int, inputs: int, outputs: int, stride: int
    ) -> _Convolution:
        made = _Convolution(name, (size, size, inputs, outputs), stride, self._trainable)
        self._convolutions.append(made)
        return made


def _files(source: str) -> ModelFiles:
    return ModelFiles(source, "--backbone")
