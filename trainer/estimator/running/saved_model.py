"""Writes an estimator's graphs and a checkpoint as a SavedModel."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.checkpoints import Scratch
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.engine import (
    Session,
    Trace,
    Workspace,
    needed_ops,
    refuse_in_an_export,
    written_variables,
)
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.receiver_graph import trace_with_receiver
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.savers import GraphSaver

_TRAIN_OP_COLLECTION = "saved_model_train_op"
_utils = tf_internals.export_utils


class Request(NamedTuple):
    folder: str
    receiver_fns: Mapping[str, Callable[[], Any]]  # By mode. The first one's variables are saved.
    assets_extra: Mapping[str, str]
    as_text: bool
    checkpoint: str | None  # Without one, the initial weights are exported.


def export(
    model: Model, extra_params: Mapping[str, Any], request: Request, workspace: Workspace
) -> bytes:
    """Writes a SavedModel to a new timestamped folder, which appears only when complete."""
    with contextlib.ExitStack() as cleanup:
        builder, saved = None, set[bytes]()
        for mode, receiver_fn in request.receiver_fns.items():
            trace = Trace(model.config.tf_random_seed)
            with trace.building():
                scaffold, graph = _build(trace, model, extra_params, mode, receiver_fn)
                with Session(trace, workspace) as session:
                    saver = GraphSaver(graph["saver"], session)
                    if request.checkpoint is None:
                        _initialize(trace, scaffold, session)
                    else:
                        _restore(saver, request.checkpoint, mode)
                    if builder is None:
                        draft = _new_draft(request.folder, cleanup)
                        builder, saved = v1.saved_model.Builder(draft), set(saver.names)
                        builder.add_meta_graph_and_variables(session, **graph)
                    else:
                        _warn_of_unsaved(mode, set(saver.names) - saved)
                        builder.add_meta_graph(**graph)
        assert builder is not None
        builder.save(request.as_text)
        for name, source in request.assets_extra.items():
            destination = os.path.join(draft, "assets.extra", os.fsdecode(name))
            storage.make_folder(os.path.dirname(destination))
            storage.copy(os.fsdecode(source), destination)
        folder: bytes = _utils.get_timestamped_export_dir(request.folder)
        _publish(draft, os.fsdecode(folder))
    logger.info("Exported %s to %s", request.checkpoint or "initial weights", os.fsdecode(folder))
    return folder


def _build(
    trace: Trace,
    model: Model,
    extra_params: Mapping[str, Any],
    mode: str,
    receiver_fn: Callable[[], Any],
) -> tuple[v1.train.Scaffold, dict[str, Any]]:
    """Traces one mode. Returns its scaffold, and the arguments of `Builder.add_meta_graph`."""
    receiver, spec = trace_with_receiver(model, extra_params, mode, receiver_fn)
    is_serving = mode == ModeKeys.PREDICT
    if not is_serving:
        _check_needs_no_engine(trace, mode)
    outputs = _utils.export_outputs_for_mode(
        mode, spec.export_outputs, spec.predictions, spec.loss, spec.eval_metric_ops
    )
    alternatives = getattr(receiver, "receiver_tensors_alternatives", None)
    signatures = _utils.build_all_signature_defs(
        receiver.receiver_tensors, outputs, alternatives, serving_only=is_serving
    )
    names = {each.name for signature in signatures.values() for each in signature.outputs.values()}
    refuse_in_an_export(needed_ops(trace.graph.as_graph_element(name) for name in names if name))
    if spec.train_op is not None:
        is_variable = isinstance(spec.train_op, tf.Variable)
        v1.add_to_collection(
            _TRAIN_OP_COLLECTION, spec.train_op.op if is_variable else spec.train_op
        )
    local_init_op, saver = spec.scaffold.local_init_op, spec.scaffold.saver
    if local_init_op is None:
        local_init_op = v1.train.Scaffold.default_local_init_op()
    if isinstance(saver, tf.train.Checkpoint):
        saver = v1.train.Saver(tf_internals.object_saveables(saver))
    return spec.scaffold, {
        "tags": _utils.EXPORT_TAG_MAP[mode],
        "signature_def_map": signatures,
        "assets_collection": v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
        "main_op": local_init_op,
        "saver": saver or v1.train.Saver(),
        "clear_devices": True,
        "strip_default_attrs": True,
    }


def _check_needs_no_engine(trace: Trace, mode: str) -> None:
    """Keras 3's writes hang from no op and have no order. A `Session` would silently skip them."""
    if names := sorted(written_variables(trace.take_keras_updates())):
        raise UnsupportedError(
            f"A graph that is exported for mode {mode!r} may not update Keras 3's variables; this "
            f"one updates {some_of(names, 3)}. Use tf-keras's or tf.compat.v1's optimizers, "
            "metrics and layers, or export only ModeKeys.PREDICT."
        )


def _initialize(trace: Trace, scaffold: v1.train.Scaffold, session: Session) -> None:
    session.run(v1.global_variables_initializer())
    session.run(trace.keras_setup_ops)
    if scaffold.init_fn:
        scaffold.init_fn(session)


def _restore(saver: GraphSaver, checkpoint: str, mode: str) -> None:
    try:
        saver.restore(checkpoint)
    except tf.errors.NotFoundError as error:
        raise UsageError(
            f"The checkpoint must have every variable that model_fn makes in mode {mode!r}; "
            f"{checkpoint} does not. Export the model that wrote it."
        ) from error


def _warn_of_unsaved(mode: str, names: set[bytes]) -> None:
    if names:
        logger.warning(
            "The export's graph for mode %r cannot be loaded, since the first graph, whose "
            "variables are the ones saved, lacks %s. Export this mode by itself.",
            *(mode, some_of(sorted(map(bytes.decode, names)), 3)),
        )


def _new_draft(folder: str, cleanup: contextlib.ExitStack) -> str:
    # A local draft is on the export's own disk, so that it can be renamed.
    scratch = Scratch(folder if storage.is_local(folder) else None)
    return cleanup.enter_context(contextlib.closing(scratch)).path_for("export")


def _publish(draft: str, folder: str) -> None:
    if storage.is_local(folder):
        tf.io.gfile.rename(draft, folder)
        return
    # A bucket has no atomic rename. Upload the graph last, since that is what marks a SavedModel.
    sources = {folder + path.removeprefix(draft): path for path in storage.files_under(draft)}

    def upload(path: str) -> None:
        storage.make_folder(os.path.dirname(path))
        storage.copy(sources[path], path)

    graphs = [path for path in sources if path.startswith(f"{folder}/saved_model.pb")]
    storage.for_each(upload, [path for path in sources if path not in graphs])
    storage.for_each(upload, graphs)
