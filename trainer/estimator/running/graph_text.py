"""Formats a graph as `graph.pbtxt`.

Protobuf takes 0.15 s for each megabyte of a constant, and programs put whole datasets in constants.
So large ones are escaped here, to the same text.
"""

import re
import uuid

import numpy as np
import tensorflow.compat.v1 as v1
from google.protobuf import text_encoding

_LEAST_BYTES = 2**12
# Each byte's spelling, padded with zeros.
_SPELLINGS = np.array([text_encoding.CEscape(bytes([byte]), False) for byte in range(256)], "S4")


def as_text(graph_def: v1.GraphDef) -> bytes:
    """Takes the large constants out of `graph_def` as it goes."""
    marker, contents = uuid.uuid4().hex.encode(), []
    for node in graph_def.node:
        tensor = node.attr["value"].tensor if node.op == "Const" else None
        if tensor is not None and len(content := tensor.tensor_content) >= _LEAST_BYTES:
            contents.append(content)
            tensor.tensor_content = marker
    escaped = map(_escaped, contents)
    return re.sub(marker, lambda _: next(escaped), str(graph_def).encode())


def _escaped(content: bytes) -> bytes:
    return _SPELLINGS[np.frombuffer(content, np.uint8)].tobytes().translate(None, b"\0")
