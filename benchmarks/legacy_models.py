"""Trains one workload, and prints its timings. It runs under 2.15.1 and under `tpu-trainer run`.

    legacy_models.py WORKLOAD

The steps note their own end times in a variable, since a hook that did so would change the loop.
"""

import sys
import tempfile
import time

import tensorflow.compat.v1 as tf
import tf1_networks
import workloads


class Clock(tf.train.SessionRunHook):
    def __init__(self, steps):
        self._steps = steps

    def after(self, train_op):
        local = {"trainable": False, "collections": [tf.GraphKeys.LOCAL_VARIABLES]}
        self._ends = tf.Variable(tf.zeros([self._steps], tf.float64), **local)
        last = tf.Variable(-1, **local)
        with tf.control_dependencies([train_op]):
            return tf.scatter_update(self._ends, last.assign_add(1), tf.timestamp()).op

    def end(self, session):
        self.ends = session.run(self._ends)


def main(name):
    workload = workloads.WORKLOADS[name]
    clock = Clock(workload.steps)
    with tempfile.TemporaryDirectory() as folder:
        estimator, input_fn = tf1_networks.estimator_for(name, folder, around_step=clock.after)
        started = time.time()
        estimator.train(input_fn, [clock], steps=workload.steps)
    workloads.report(started, clock.ends)


if __name__ == "__main__":
    main(sys.argv[1])
