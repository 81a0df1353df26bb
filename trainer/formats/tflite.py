"""`convert_to_tflite`."""

import contextlib
import dataclasses
import os
import pathlib
import re
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from tpu_trainer.bootstrap.held_stderr import held_back
from tpu_trainer.checkpoints import Scratch
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import TrainerError, UnsupportedError, UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.formats import comparison, new_files
from tpu_trainer.formats.comparison import Array

_MOST_REASON_CHARACTERS = 300


@dataclasses.dataclass(frozen=True)
class TFLiteFile:
    """What `convert_to_tflite` wrote.

    Attributes:
        path: The file.
        largest_difference: Between its outputs and the SavedModel's, on sample inputs.
    """

    path: str
    largest_difference: float


def convert_to_tflite(
    saved_model: str | bytes | os.PathLike[str],
    path: str | os.PathLike[str],
    signature: str = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY,
) -> TFLiteFile:
    """Writes one signature of a SavedModel as a TFLite model with builtin ops alone.

    Example:
        export = estimator.export_saved_model("export", serving_input_receiver_fn)
        convert_to_tflite(export, "model.tflite")

    Args:
        saved_model: Its folder.
        path: The file to write, which must not exist.
        signature: Which signature to convert. It keeps its name, and its inputs' and outputs'.

    Raises:
        UnsupportedError: If TFLite cannot run the signature.
        TrainerError: If the outputs differ on sample inputs. Nothing is written then.
    """
    source, path = os.fsdecode(saved_model), os.fspath(path)
    folder, name = os.path.split(path)
    with (
        new_files.drafting(folder, [name]) as draft,
        _local_copy(source) as local,
        tf_internals.eager(),
        tf.device("CPU:0"),
        held_back(),  # The converter prints a line for each op that it cannot convert.
    ):
        loaded = tf.compat.v1.saved_model.load_v2(local)
        if signature not in loaded.signatures:
            raise UsageError(
                f"The signature to convert must be one of {sorted(loaded.signatures)}; received "
                f"{signature!r}. Check the export_outputs of model_fn."
            )
        content = _convert(local, signature)
        inputs, expected = _run_original(loaded.signatures[signature], signature)
        found = _run_converted(content, inputs)
        difference = comparison.check_outputs(found, expected, "The TFLite model")
        pathlib.Path(draft, name).write_bytes(content)
    logger.info("Wrote %s. Its outputs are within %.1e of the SavedModel's.", path, difference)
    return TFLiteFile(path, difference)


@contextlib.contextmanager
def _local_copy(folder: str) -> Iterator[str]:
    """A SavedModel is read twice, and TensorFlow's reader is slow on a bucket."""
    if storage.is_local(folder):
        yield folder
        return
    with contextlib.closing(Scratch()) as scratch:
        for path in storage.files_under(folder):
            copy = os.path.join(scratch.folder, path.removeprefix(folder).lstrip("/"))
            storage.make_folder(os.path.dirname(copy))
            storage.copy(path, copy)
        yield scratch.folder


def _convert(saved_model: str, signature: str) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(saved_model, signature_keys=[signature])
    try:
        return bytes(converter.convert())
    except Exception as error:  # The converter's own class is private, and not its only one.
        raise UnsupportedError(
            f"A .tflite file can hold only TFLite's builtin ops, and the signature {signature!r} "
            f"{_explain(str(error))}"
        ) from None


def _explain(report: str) -> str:
    """The gist of the converter's report, which may be pages of stack traces, and a remedy."""
    lists = re.findall(r"^(?:TF Select|Custom) ops: (.+)", report, re.MULTILINE)
    if ops := [op for each in lists for op in each.split(", ")]:
        problem = f"needs {some_of(ops, 8)}"
    else:
        first = re.search(r"error: (?:loc\(.*?\): )?(.+)", report)
        reason = first[1] if first else report.strip().partition("\n")[0]
        problem = f"cannot be converted ({reason[:_MOST_REASON_CHARACTERS]})"
    if "bf16" in report:
        return f"{problem} in bfloat16. Export it in float32, as with --precision=float32."
    if "element_shape to be static" in report:
        return f"{problem}. For a loop, such as an LSTM's, fix every length, the batch's too."
    return (
        f"{problem}. Give it numeric tensors as inputs, and leave parsing, decoding and work on "
        "strings to the application."
    )


def _run_original(
    function: tf.types.experimental.ConcreteFunction, signature: str
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Sample inputs, and the outputs for them."""
    generator = np.random.default_rng(0)
    _, specs = function.structured_input_signature
    inputs = {name: comparison.sample(spec, generator) for name, spec in sorted(specs.items())}
    try:
        outputs = function(**{name: tf.constant(value) for name, value in inputs.items()})
    except tf.errors.OpError as error:
        shapes = {name: value.shape for name, value in inputs.items()}
        raise UnsupportedError(
            f"A TFLite model is checked on random inputs, and the signature {signature!r} fails on "
            f"those of shapes {shapes}. Give its placeholders a length in every dimension but the "
            "batch's."
        ) from error
    return inputs, {name: np.asarray(value) for name, value in outputs.items()}


def _run_converted(content: bytes, inputs: Mapping[str, Array]) -> dict[str, Array]:
    try:
        with warnings.catch_warnings():
            # It advises a separate package, with the same interpreter.
            warnings.filterwarnings("ignore", r"\s*Warning: tf\.lite\.Interpreter")
            interpreter = tf.lite.Interpreter(model_content=content)
        return dict(interpreter.get_signature_runner()(**inputs))
    except (RuntimeError, ValueError) as error:
        raise TrainerError(
            f"TFLite's interpreter must be able to run the converted model; it cannot "
            f"({storage.reason(error)}), so nothing was written. Give the signature's placeholders "
            "fixed shapes, or serve the SavedModel."
        ) from None
