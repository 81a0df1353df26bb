"""`tf.contrib.predictor`: a model that stays loaded."""

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError


class Predictor:
    """Call it with a dictionary of arrays, to get another."""

    def __init__(self, session: v1.Session, signature: Any) -> None:
        self.session, self.graph = session, session.graph
        self.feed_tensors, self.fetch_tensors = (
            {key: self.graph.get_tensor_by_name(info.name) for key, info in side.items()}
            for side in (signature.inputs, signature.outputs)
        )

    def __call__(self, input_dict: Mapping[str, Any]) -> dict[str, Any]:
        if not input_dict.keys() <= self.feed_tensors.keys():
            raise UsageError(
                f"The model takes {sorted(self.feed_tensors)}; received {sorted(input_dict)}."
            )
        feeds = {self.feed_tensors[key]: value for key, value in input_dict.items()}
        return dict(self.session.run(self.fetch_tensors, feeds))


def from_saved_model(
    export_dir: str | bytes,
    signature_def_key: str | None = None,
    *,
    tags: str | None = None,
    graph: tf.Graph | None = None,
    config: v1.ConfigProto | None = None,
) -> Predictor:
    session = v1.Session(graph=graph or tf.Graph(), config=config)
    with session.graph.as_default():
        loaded = v1.saved_model.load(session, (tags or "serve").split(","), os.fsdecode(export_dir))
    key = signature_def_key or tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    if key not in loaded.signature_def:
        raise UsageError(
            f"signature_def_key must be one of {sorted(loaded.signature_def)}; received {key!r}."
        )
    return Predictor(session, loaded.signature_def[key])


def from_estimator(
    estimator: Any,
    serving_input_receiver_fn: Callable[[], Any],
    output_key: str | None = None,
    graph: tf.Graph | None = None,
    config: v1.ConfigProto | None = None,
) -> Predictor:
    """Serves the latest checkpoint. `output_key` is one of the model's `export_outputs`."""
    with tempfile.TemporaryDirectory(prefix="tpu-trainer-") as folder:
        export = estimator.export_saved_model(folder, serving_input_receiver_fn)
        return from_saved_model(export, output_key, graph=graph, config=config)
