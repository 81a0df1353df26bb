"""Times training: ours, TensorFlow 2.15.1's TPUEstimator, PyTorch and Keras. It prints Markdown.

    speed.py --tf215=.venv-tf215/bin/python --torch=.venv-torch/bin/python
    speed.py --tf215=.venv-tf215/bin/python --rounds=1 bert-base       # A quick look at one model.
    speed.py cifar-cnn revnet-38                                       # Recipes, against Keras.

Run it on an idle Linux machine. Every turn is a new process.
"""

import argparse
import os
import statistics
import sys
import time

import recipe_models
import turns
import workloads


def commands_for(name, given):
    keras = {"Keras fit": [sys.executable, turns.HERE / "keras_models.py", name]}
    if name in recipe_models.WORKLOADS:
        return {"ours": [sys.executable, turns.HERE / "recipe_models.py", name]} | keras
    program = [turns.HERE / "legacy_models.py", name]
    commands = {"ours": [*turns.OURS, *program]}
    if given.tf215:
        commands["2.15.1"] = [given.tf215, *program]
    ways = ("eager", "compiled") if given.compiled else ("eager",)
    for how in ways if given.torch else ():
        commands[f"PyTorch, {how}"] = [given.torch, turns.HERE / "torch_models.py", name, how]
    return commands | (keras if given.keras and name in workloads.SMALL else {})


def matmul_flops_per_sec(side=2048):
    """The FLOP/s of a large matmul at its best, as a practical peak for this machine."""
    import tensorflow as tf

    square, secs = tf.ones([side, side]), []
    for _ in range(30):
        start = time.perf_counter()
        square @ square
        secs.append(time.perf_counter() - start)
    return 2 * side**3 / min(secs)


def flops_of(name):
    """Of a step's matmuls and convolutions as the program wrote them. None if not static."""
    import tensorflow.compat.v1 as tf
    import tf1_networks

    from tpu_trainer.engine import needed_ops
    from tpu_trainer.engine.cpu import cost

    if name not in workloads.WORKLOADS or name in ("lstm-tagger", "wide-and-deep"):
        return None
    (net, _), workload = tf1_networks.NETWORKS[name], workloads.WORKLOADS[name]
    features, _ = workload.examples()
    with tf.Graph().as_default():
        logits = net({key: tf.constant(each[: workload.batch]) for key, each in features.items()})
        gradients = tf.gradients(tf.reduce_sum(logits), tf.trainable_variables())
        ops = needed_ops(map(tf.convert_to_tensor, gradients))
        return cost.cost_of(op for op in ops if "MatMul" in op.type or "Conv2D" in op.type).flops


def measure(name, given):
    """Prints the workload's rows. Returns our speed as a multiple of each other contender's."""
    figures = turns.take_turns(commands_for(name, given), given.rounds)
    flops, peak_rate, speedups = flops_of(name), matmul_flops_per_sec(), {}
    for contender, own in figures.items():
        ratios = turns.ratios(figures["ours"]["steps_per_sec"], own["steps_per_sec"])
        speedups[contender] = statistics.median(ratios)
        rate = statistics.median(own["steps_per_sec"]) * (flops or 0)
        turns.print_row(
            *(name, contender, turns.spread(own["steps_per_sec"])),
            "" if contender == "ours" else turns.spread(ratios),
            f"{statistics.median(own['first_step_secs']):.1f}",
            f"{statistics.median(own['peak_mebibytes']):,.0f}",
            f"{rate / peak_rate:.0%} of {peak_rate / 1e9:.0f}" if flops else "",
        )
    del speedups["ours"]
    return speedups


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [*workloads.WORKLOADS, *recipe_models.WORKLOADS]
    parser.add_argument("workloads", nargs="*", help=f"of {known}; by default the first eight")
    parser.add_argument("--tf215", help="a Python that has tensorflow-cpu==2.15.1")
    parser.add_argument("--torch", help="a Python that has torch and numpy")
    parser.add_argument("--compiled", action="store_true", help="add torch.compile, which is slow")
    parser.add_argument("--keras", action="store_true", help="add Keras, for the small networks")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(known):
        parser.error(f"a workload must be one of {known}; received {sorted(unknown)}")
    if given.compiled and not given.torch:
        parser.error("--compiled needs --torch")
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    print(turns.machine(), end="\n\n")
    columns = "Steps a second", "Ours / this", "First step, s", "Peak MiB", "Share of GFLOP/s"
    turns.print_row("Network", "Run by", *columns, is_header=True)
    speedups = {name: measure(name, given) for name in given.workloads or workloads.WORKLOADS}
    for title, group in (("small", workloads.SMALL), ("real", workloads.REAL)):
        if group.keys() <= speedups.keys():
            print(f"\nThe geometric mean of ours / this, on the {title} shapes:")
            for contender in speedups[next(iter(group))]:
                mean = statistics.geometric_mean(speedups[name][contender] for name in group)
                print(f"- {contender}: {mean:.2f}")


if __name__ == "__main__":
    main()
