"""Advice on what would make a step faster or safer on a TPU."""

from collections.abc import Iterator

import tensorflow as tf

from tpu_trainer.common import storage
from tpu_trainer.engine import is_collective, needed_ops
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.modes import ModeKeys

TILE_ROWS = 8  # A TPU stores arrays in tiles of 8 by 128, and pads them to fill those.
_HEAVY = ("MatMul", "BatchMatMul", "Conv2D", "Conv3D", "DepthwiseConv2d", "Einsum")


def advise(graph: ModelGraph) -> Iterator[str]:
    replication, step, config = graph.replication, graph.step, graph.model.config
    per_core = replication.model_params["batch_size"]
    if padding := -per_core % TILE_ROWS:
        padded = per_core + padding
        better = (replication.global_batch_size or per_core) // per_core * padded
        yield (
            f"A core's batch of {per_core} is padded to at least {padded}, so "
            f"{padding / padded:.0%} of that work is wasted. A global batch of {better} "
            "would cost about the same."
        )

    ops = needed_ops([*step.replica_ops, *(tensor for _, tensor in step.host_inputs)])
    heavy = {op.outputs[0].dtype for op in ops if op.type.startswith(_HEAVY)}
    if tf.float32 in heavy and tf.bfloat16 not in heavy:
        yield (
            "Activations are float32, where bfloat16 would halve their memory and traffic. Use "
            "--precision=bfloat16 for a recipe, else Keras's mixed_bfloat16 or tf.tpu's "
            "bfloat16_scope."
        )
    if graph.mode == ModeKeys.TRAIN and not any(map(is_collective, needed_ops(step.replica_ops))):
        yield (
            "The step has no all-reduce, so a TPU with several cores would refuse it. Wrap the "
            "optimizer in CrossShardOptimizer."
        )
    cluster = getattr(config, "cluster", None)
    name = getattr(cluster, "unresolved_name", cluster) or config.master
    is_remote = len(replication.placement.hosts) > 1 or name not in ("", "local")
    if is_remote and config.model_dir and storage.is_local(config.model_dir):
        yield (
            f"model_dir ({config.model_dir}) is on this machine, where a named TPU or a pod cannot "
            "read its checkpoints. Use a gs:// folder."
        )
