"""The two functions of `tf.contrib.lookup` whose first argument has since been renamed."""

from typing import Any

from tpu_trainer.common.tf_internals import lookup_ops


def index_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return lookup_ops.index_table_from_tensor(mapping, *args, **kwargs)


def index_to_string_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return lookup_ops.index_to_string_table_from_tensor(mapping, *args, **kwargs)
