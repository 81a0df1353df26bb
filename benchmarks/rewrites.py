"""Times each CPU optimization with and without, on the networks that it changes.

rewrites.py [--rounds=3] [WORKLOAD ...]
"""

import argparse
import sys
from unittest import mock

import turns


def nothing(*_):
    return set()


# What to patch, under `tpu_trainer.engine.cpu`, to turn each off.
SWITCHES = {
    "fusion": ("fusion.fuse", lambda program, *_: program),
    "slice pushdown": ("slice_pushdown.narrow", nothing),
    "barriers": ("barriers.insert", nothing),
    "batched weight gradients": ("recurrence.batch_weight_gradients", nothing),
    "transposed weights": ("recurrence.transpose_weights", nothing),
    "one thread per op": ("tuning._UNTHREADED_FLOPS", ()),
}
APPLIED = {
    "bert-base": ("fusion", "slice pushdown", "barriers"),
    "lstm-tagger": ("barriers", "batched weight gradients", "transposed weights"),
    "wide-and-deep": ("barriers",),
    "mlp": ("one thread per op",),
}


def turn(name, switch):
    import legacy_models

    target, replacement = SWITCHES[switch]
    with mock.patch(f"tpu_trainer.engine.cpu.{target}", replacement):
        legacy_models.main(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"of {list(APPLIED)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(APPLIED):
        parser.error(f"a workload must be one of {list(APPLIED)}; received {sorted(unknown)}")
    print(turns.machine(), end="\n\n")
    turns.print_row("Network", "Optimization", "Speed with it / without", is_header=True)
    for name in given.workloads or APPLIED:
        commands = {"all": [*turns.OURS, turns.HERE / "legacy_models.py", name]}
        commands |= {each: [*turns.OURS, __file__, "turn", name, each] for each in APPLIED[name]}
        figures = turns.take_turns(commands, given.rounds)
        for each in APPLIED[name]:
            ratios = turns.ratios(figures["all"]["steps_per_sec"], figures[each]["steps_per_sec"])
            turns.print_row(name, each, turns.spread(ratios))


if __name__ == "__main__":
    if sys.argv[1:2] == ["turn"]:
        turn(*sys.argv[2:])
    else:
        main()
