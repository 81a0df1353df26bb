"""Tells a misspelt name from one that we lack."""

from collections.abc import Iterable


def explain(full_name: str, known: Iterable[str]) -> str | None:
    """A message, if the last part of `full_name` is one slip of the hand from one of `known`."""
    name = full_name.rpartition(".")[2]
    meant = next((each for each in sorted(known) if _is_one_slip(name, each)), None)
    return meant and f"There is no {full_name}. Did you mean {meant}?"


def _is_one_slip(typed: str, meant: str) -> bool:
    """The wrong case, or one character wrong, added, dropped or swapped with the next."""
    if typed == meant or min(len(typed), len(meant)) < 3:
        return False
    same = next(i for i in range(len(typed) + 1) if typed[i : i + 1] != meant[i : i + 1])
    left, right = typed[same:], meant[same:]
    is_swap = left[:2] == right[:2][::-1] and left[2:] == right[2:]
    is_edit = left[1:] in (right, right[1:]) or left == right[1:]
    return is_edit or is_swap or typed.lower() == meant.lower()
