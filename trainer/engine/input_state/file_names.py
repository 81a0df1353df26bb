"""Finds the files that a pipeline reads, by running the part of it that produces their names."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tpu_trainer.engine.input_state.probe import CannotProbeError, Probe, free_inputs, needed
from tpu_trainer.engine.ir.program import (
    AttrValue,
    Node,
    Program,
    Ref,
    definition_of,
    make_node,
)

_LISTINGS = ("MatchingFiles", "MatchingFilesDataset", "ExperimentalMatchingFilesDataset")
_PATH_ARGUMENTS = ("filename", "filenames", "path", "data_source_name")
# Datasets that call a function `f` on each element of their first input.
_MAPS = ("MapDataset", "MapAndBatchDataset", "InterleaveDataset")
# Limits on the elements read from a dataset of file names, which may be infinite.
_MOST_STREAMED, _MOST_READ_WHOLE = 4096, 512
_REPEATS_TO_END = 16


@dataclasses.dataclass
class FileNames:
    """A pipeline's files. A file is `streamed` if the iterator keeps an offset into it."""

    every: set[str] = dataclasses.field(default_factory=set)
    streamed: set[str] = dataclasses.field(default_factory=set)
    # Streamed files with no checksums, in which a stale offset silently reads garbage.
    unchecked: set[str] = dataclasses.field(default_factory=set)
    has_all_streamed: bool = True


def find(program: Program, probe: Probe) -> FileNames:
    found = FileNames()
    for route in _routes(program):
        op = route[-1].op
        is_streamed = op != "ReadFile" and op not in _LISTINGS
        try:
            most = _MOST_STREAMED if is_streamed else _MOST_READ_WHOLE
            names, is_whole = _names(program, probe, route, most)
        except CannotProbeError:
            names, is_whole = set(), False
        found.every |= names
        if is_streamed:
            found.streamed |= names
            if not op.startswith("TFRecord"):
                found.unchecked |= names
            found.has_all_streamed &= is_whole
        if op not in _LISTINGS and any(map(_is_a_pipe, names)):  # Probing would consume its data.
            found.has_all_streamed = False
            break
    return found


def _routes(program: Program) -> Iterator[list[Node]]:
    """For each op that lists or reads files, yields its enclosing nodes and then the op."""
    for node in program.nodes:
        if node.op in _LISTINGS or _path_input(node):
            yield [node]
        for body in node.all_bodies():
            yield from ([node, *route] for route in _routes(body))


def _path_input(node: Node) -> Ref | None:
    arguments = definition_of(node.op).input_arg
    is_a_source = node.outputs == [tf.variant] and all(
        each.name != "input_dataset" for each in arguments
    )
    if not (is_a_source or node.op == "ReadFile"):
        return None
    named = zip(arguments, node.inputs, strict=False)
    paths = (ref for arg, ref in named if arg.name in _PATH_ARGUMENTS and arg.type == tf.string)
    return next(paths, None)


def _names(
    program: Program, probe: Probe, route: Sequence[Node], most: int
) -> tuple[set[str], bool]:
    """The file names that reach the end of `route`, and whether the list is complete."""
    if len(route) == 1 and not route[0].op.endswith("MatchingFilesDataset"):
        return set(_decoded(probe.value(_path_input(route[0]) or route[0].ref))), True
    nodes, ref = _names_dataset(program, route)
    names: set[str] = set()
    seen = 0
    with probe.dataset(nodes, ref, tf.TensorSpec(None, tf.string)) as dataset:
        for index, element in enumerate(dataset):
            more = _decoded(element.numpy())
            names.update(more)
            seen += len(more) or 1
            if seen > 2 * len(names) + _REPEATS_TO_END:  # The dataset is repeating.
                break
            if index == most:
                return names, False
    return names, True


def _names_dataset(program: Program, route: Sequence[Node]) -> tuple[list[Node], Ref]:
    """`program`'s nodes, and a dataset of the names that arrive at the end of `route`."""
    node, *rest = route
    name, any_shape = f"{node.name}/file_names", AttrValue()
    any_shape.list.shape.add(unknown_rank=True)
    if node.op.endswith("MatchingFilesDataset"):
        return program.nodes, node.ref
    if not rest:
        names = _path_input(node) or node.ref
        last = make_node(
            name, "TensorDataset", [names], Toutput_types=[tf.string], output_shapes=any_shape
        )
    elif "f" in node.bodies and any(each in node.op for each in _MAPS):
        (body,) = node.bodies["f"]
        nodes, result = _names_dataset(body, rest)
        body = needed(Program(body.arguments, nodes, [result], []))
        # Drop the captures that the names do not depend on: a probe may be unable to compute them.
        count = len(node.attrs["Targuments"].list.type)
        parameters, used = list(body.arguments)[len(body.arguments) - count :], free_inputs(body)
        captures = {
            p: ref for p, ref in zip(parameters, node.inputs[1:], strict=False) if p in used
        }
        for unused in set(parameters) - set(captures):
            del body.arguments[unused]
        last = make_node(
            name,
            "FlatMapDataset",
            [node.inputs[0], *captures.values()],
            f=node.attrs["f"],
            Targuments=[body.arguments[each].dtype for each in captures],
            output_types=[tf.string],
            output_shapes=any_shape,
        )
        last.bodies = {"f": [body]}
    else:
        raise CannotProbeError
    return [*program.nodes, last], last.ref


def _decoded(names: object) -> list[str]:
    return [os.fsdecode(name) for name in np.asarray(names, object).flat]


def _is_a_pipe(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
