"""The body of `Estimator.predict`."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import Trace, Workspace
from tpu_trainer.engine.read_ahead import read_only_on_demand
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.graph.replication import Replication
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.backlog import backlog_if_safe
from tpu_trainer.estimator.running.runner import Runner
from tpu_trainer.estimator.specs import Hook


def predict_batches(
    model: Model,
    input_fn: Callable[..., Any],
    replication: Replication,
    workspace: Workspace,
    hooks: Sequence[Hook],
    checkpoint: str | None,
    keys: Collection[str] | None,
) -> Generator[Any, None, None]:
    trace = Trace(model.config.tf_random_seed)
    with trace.building():
        graph = ModelGraph(trace, model, input_fn, replication, ModeKeys.PREDICT)
        predictions = complete_step(graph, keys)
        graph.feed.initializers += read_only_on_demand(trace.graph)
        hooks = [*hooks, *graph.spec.prediction_hooks]
        # A hook may keep the session, and change a variable between two predictions.
        backlog = None if hooks else backlog_if_safe(graph, predictions)
        runner = Runner(graph, hooks, checkpoint)

    with runner.running(workspace):
        yield from backlog.batches(runner) if backlog else _on_demand(runner, predictions)


def _on_demand(runner: Runner, predictions: Any) -> Iterator[Any]:
    while not runner.should_stop:
        done = runner.run_round(predictions, most=1, fetch=predictions)
        if done.iterations:
            yield done.fetched


def complete_step(graph: ModelGraph, keys: Collection[str] | None) -> Any:
    """Sends the selected predictions to the host, and returns the host's tensors."""
    predictions = select(graph.spec.predictions, keys)
    if not graph.step.is_unreplicated:
        predictions = tf.nest.map_structure(lambda each: _real_rows(graph, each), predictions)
        graph.step.reports = tf.nest.flatten(predictions)
    return predictions


def single_examples(batch: Any) -> Iterator[Any]:
    if not isinstance(batch, Mapping):
        yield from batch
        return
    sizes = {key: value.shape[0] if value.shape else None for key, value in batch.items()}
    if None in sizes.values() or len(set(sizes.values())) > 1:
        raise UsageError(
            f"All predictions must have the batch as their first dimension; received {sizes}. "
            "Use yield_single_examples=False or predict_keys."
        )
    for row in zip(*batch.values(), strict=True):
        yield dict(zip(batch, row, strict=True))


def select(predictions: Any, keys: Collection[str] | None) -> Any:
    if not keys:
        return predictions
    if not isinstance(predictions, Mapping):
        raise UsageError(f"predict_keys needs a dictionary of predictions; received {predictions}.")
    selected = {key: value for key, value in predictions.items() if key in keys}
    if not selected:
        raise UsageError(f"predict_keys must name one of {sorted(predictions)}; received {keys}.")
    return selected


def _real_rows(graph: ModelGraph, prediction: tf.Tensor) -> tf.Tensor:
    """Drops the predictions for rows that only padded the batch."""
    joined = graph.send_to_host(prediction)
    placeholder, _ = graph.feed.replica_inputs[0]
    rows = placeholder.shape.as_list()[(graph.replication.batch_axis or [0])[0]]
    if not prediction.shape[:1].is_compatible_with([rows]):
        raise UsageError(
            f"With use_tpu=True a prediction must have one row for each of a replica's {rows} "
            f"examples; {prediction.name} has shape {prediction.shape}."
        )
    return joined[: graph.feed.real_rows]
