"""What `tf.distribute.get_replica_context()` gives under `use_tpu=True`.

`TPUEstimator` has no strategy: programs all-reduce their own gradients, and an optimizer must not
do so again. So this context is that of a lone replica, as the original's was, with two exceptions:
it all-gathers, and it all-reduces for `BatchNormalization(synchronized=True)`.
"""

import contextlib
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import all_gather, keras_callers

_LIBRARIES = ("tensorflow.", "keras.", "tf_keras.")


class _TpuReplicaContext(tf.distribute.ReplicaContext):
    def __init__(self, replicas: int) -> None:
        super().__init__(tf.distribute.get_strategy(), 0)
        self._everyone = np.arange(replicas, dtype=np.int32)[None]
        self._has_gathered = False
        self._asked_for: str | None = None  # What the program was told of a lone replica.

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        if any(getattr(caller, "synchronized", False) for caller in keras_callers()):
            return tf_internals.tpu_ops.cross_replica_sum(value, self._everyone)
        self._note_question("all_reduce")
        return super().all_reduce(reduce_op, value, options)

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        self._has_gathered = True
        self._check_answers_agree()
        return tf.nest.map_structure(lambda each: all_gather(each, axis, self._everyone), value)

    @property
    def replica_id_in_sync_group(self) -> int:
        self._note_question("replica_id_in_sync_group")
        return 0

    @property
    def num_replicas_in_sync(self) -> int:
        self._note_question("num_replicas_in_sync")
        return 1

    def _note_question(self, name: str) -> None:
        asker = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001 (it is documented)
        if not asker.startswith(_LIBRARIES):
            self._asked_for = name
            self._check_answers_agree()

    def _check_answers_agree(self) -> None:
        if self._has_gathered and self._asked_for:
            raise UsageError(
                f"With use_tpu=True the replica context gathers from all {self._everyone.size} "
                f"replicas, but its {self._asked_for} is that of a lone replica, so a model_fn may "
                "not use both. Use xla.replica_id(), params['context'].num_replicas and "
                "tf.tpu.cross_replica_sum."
            )


def as_a_tpu_replica(replicas: int) -> contextlib.AbstractContextManager[None]:
    return tf_internals.default_replica_context(_TpuReplicaContext(replicas))
