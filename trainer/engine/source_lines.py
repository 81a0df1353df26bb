"""Finds the line of the user's code that made an op."""

import linecache
import os
import sysconfig

import tensorflow as tf

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)), "<")


def users_line(op: tf.Operation) -> tuple[str, int] | None:
    """The file and line of the user's code that created `op`, skipping library frames."""
    frames = [each for each in op.traceback or () if _is_the_users(each.filename)]
    return (frames[-1].filename, frames[-1].lineno) if frames else None


def shown(place: tuple[str, int] | None) -> str | None:
    """A file and line as a traceback would show them."""
    return place and f'File "{place[0]}", line {place[1]}: {linecache.getline(*place).strip()}'


def _is_the_users(path: str) -> bool:
    is_generated = os.path.basename(path).startswith("__autograph")
    return not (is_generated or path.startswith(_NOT_THE_USERS) or "-packages" in path)
