"""Times what each call into TensorFlow costs, on the mlp, whose step is the shortest.

latency.py --tf215=.venv-tf215/bin/python
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time

import turns

COUNT = 2000


def milliseconds(call, count=1):
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000 / count


def measure(folder):
    import tensorflow.compat.v1 as tf
    import tf1_networks

    class EveryStep(tf.train.SessionRunHook):
        def begin(self):
            self.loss, self.ends = tf.losses.get_losses()[0], []

        def before_run(self, run_context):
            return tf.train.SessionRunArgs(self.loss)

        def after_run(self, run_context, run_values):
            self.ends.append(time.perf_counter() * 1000)

    def receiver_fn():
        image = {"image": tf.placeholder(tf.float32, [1, 28, 28, 1])}
        return tf.estimator.export.ServingInputReceiver(image, image)

    def one_example(params):
        return tf.data.Dataset.from_tensors(example)

    (estimator, input_fn), hook = tf1_networks.estimator_for("mlp", folder), EveryStep()
    example = {"image": tf1_networks.workloads.SMALL["mlp"].examples()[0]["image"][:1]}
    estimator.train(input_fn, [hook], steps=COUNT + 100)
    estimator.train(input_fn, steps=2)
    figures = {
        "A step with a hook that fetches the loss": (hook.ends[-1] - hook.ends[-1 - COUNT]) / COUNT,
        "A `train` call of two steps": milliseconds(lambda: estimator.train(input_fn, steps=2)),
    }
    batches = estimator.predict(input_fn, yield_single_examples=False)
    next(batches)
    figures["A batch of `predict`"] = milliseconds(
        lambda: list(itertools.islice(batches, COUNT)), COUNT
    )
    batches.close()
    figures["One example, by a new `predict`"] = statistics.median(
        milliseconds(lambda: list(estimator.predict(one_example))) for _ in range(5)
    )
    if hasattr(estimator, "predictor"):
        predictor = estimator.predictor(receiver_fn)
        figures["One example, by a warm `predictor`"] = statistics.median(
            milliseconds(lambda: predictor(example)) for _ in range(COUNT)
        )
    print(json.dumps(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tf215", required=True, help="a Python that has tensorflow-cpu==2.15.1")
    parser.add_argument("--rounds", type=int, default=5)
    given, program = parser.parse_args(), [__file__, "turn"]
    commands = {"2.15.1": [given.tf215, *program], "Ours": [*turns.OURS, *program]}
    figures = turns.take_turns(commands, given.rounds)
    print(turns.machine(), end="\n\n")
    turns.print_row("In ms", *commands, is_header=True)
    for name in figures["Ours"]:
        cells = (turns.spread(own[name]) if name in own else "" for own in figures.values())
        turns.print_row(name, *cells)


if __name__ == "__main__":
    if sys.argv[1:] == ["turn"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(scratch)
    else:
        main()
