"""Rewrites TensorFlow's runtime errors to lead with the cause and point at the user's code."""

import linecache
import os
import re
import time
from collections.abc import Iterator

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.input_state.pipelines import pipelines_of
from tpu_trainer.engine.source_lines import users_line

_NOISE = re.compile(
    r"\s|Graph execution error|Detected at node|Traceback \(most|\d+ root error"
    r"|\d+ successful|\d+ derived|=== Source Location|external/|tensorflow/core/"
)
_MOST_SEARCH_SECS = 60


def explained(error: tf.errors.OpError, graph: tf.Graph) -> tf.errors.OpError:
    """`error` with a clearer message. The class is kept, since programs catch errors by class."""
    cause = cause_in(error.message)
    if isinstance(error, tf.errors.DataLossError) and (
        damage := _find_damaged_records(graph, cause)
    ):
        return type(error)(None, None, damage)
    op = failed_op(error.message, graph)
    lines = [cause]
    if op is not None and (place := users_line(op)):
        path, line = place
        lines += [f'  File "{path}", line {line}, made the op that failed, {op.name}:']
        lines += [f"    {linecache.getline(path, line).strip()}", cause]
    elif "Traceback (most recent call last)" in error.message:  # From a generator or a py_func.
        lines += [
            error.message[error.message.rindex("Traceback (most") :].partition("[[")[0].rstrip()
        ]
    return type(error)(None, None, "\n".join(lines))


def cause_in(message: str) -> str:
    """`message` without its stack traces, node names and repeated lines."""
    text = re.sub(
        r"\{\{function_node \S+\}\} ?|\[Op:\S+\]|^ +\(\d+\) [A-Z_]+: +", "", message, flags=re.M
    )
    lines = [line.strip() for line in text.splitlines() if line and not _NOISE.match(line)]
    return " ".join(dict.fromkeys(lines)) or message


def failed_op(message: str, graph: tf.Graph) -> tf.Operation | None:
    """The op that `message` names. The runtime prefixes it with enclosing function names."""
    ops = {op.name: op for op in graph.get_operations()}
    for name in re.findall(r"\{\{node ([^}]+)\}\}", message):
        parts = name.split("/")
        spans = ((start, end) for end in range(len(parts), 0, -1) for start in range(end))
        matches = [each for start, end in spans if (each := "/".join(parts[start:end])) in ops]
        if matches:
            return ops[max(matches, key=len)]
    return None


def _find_damaged_records(graph: tf.Graph, cause: str) -> str | None:
    """Scans the input's TFRecord files for the corrupt one, which TensorFlow does not name."""
    hint = re.search(r"record at (\d+)", cause)
    expected = int(hint[1]) if hint else None
    deadline = time.monotonic() + _MOST_SEARCH_SECS
    for path, compression in _record_files(graph):
        offset = 0
        try:
            for record in tf_internals.read_records(path, compression):
                offset += len(record) + 16  # A length, and a checksum each for it and the record.
                if expected is not None and offset > expected:
                    break
        except tf.errors.DataLossError:
            if expected in (None, offset, offset + 12):  # The record's start, or its content's.
                return _describe_damage(path, compression, offset)
        if time.monotonic() > deadline:
            break
    return None


def _record_files(graph: tf.Graph) -> Iterator[tuple[str, str]]:
    for pipeline in pipelines_of(graph):
        texts = [
            os.fsdecode(text)
            for node in pipeline.program.walk()
            if node.op == "Const" and node.outputs == [tf.string]
            for text in node.attrs["value"].tensor.string_val
            if 0 < len(text) < 4096 and b"\0" not in text
        ]
        compression = next((text for text in texts if text in ("GZIP", "ZLIB")), "")
        for text in dict.fromkeys(texts) if pipeline.has_op("TFRecordDataset") else ():
            try:
                paths = [text] if tf.io.gfile.exists(text) else sorted(tf.io.gfile.glob(text))
            except (tf.errors.OpError, UnicodeError):
                continue
            yield from ((path, compression) for path in paths if not tf.io.gfile.isdir(path))


def _describe_damage(path: str, compression: str, offset: int) -> str:
    with tf.io.gfile.GFile(path, "rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    if not offset and is_gzip != (compression == "GZIP"):
        wanted = "'GZIP'" if is_gzip else "None"
        return (
            f"{path} cannot be read at offset 0: it is {'' if is_gzip else 'not '}compressed with "
            f"gzip. Pass compression_type={wanted} to TFRecordDataset."
        )
    where = f"offset {offset} of its uncompressed contents" if compression else f"offset {offset}"
    return f"{path} is corrupt or cut short at {where}. Copy or write that TFRecord file again."
