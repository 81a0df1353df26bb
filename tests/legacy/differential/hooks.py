"""Hooks, listeners, scaffolds, savers and summaries."""

import glob
import logging
import os

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from parts import TRAIN, X, build, classifier, forever, mlp, once, sgd, variables


def summaries(folder, tags):
    found = {tag: [] for tag in tags}
    for path in sorted(glob.glob(folder + "/events.*")):
        for event in tf.train.summary_iterator(path):
            for value in (each for each in event.summary.value if each.tag in tags):
                is_tensor = value.HasField("tensor")
                found[value.tag].append(
                    (event.step, tf.make_ndarray(value.tensor) if is_tensor else value.simple_value)
                )
    return found


def checkpoints(folder):
    return sorted(os.path.basename(path) for path in glob.glob(folder + "/*.index"))


def with_summary(loss, **_):
    tf.summary.scalar("twice", 2 * loss)
    tf.summary.histogram("spread", tf.trainable_variables()[0])
    return {}


def case_feeds_from_hooks(folder):
    def optimize(loss):
        rate = tf.placeholder(tf.float32, [], "rate") * tf.placeholder_with_default(
            1.0, [], "scale"
        )
        return tf.train.GradientDescentOptimizer(rate).minimize(loss, tf.train.get_global_step())

    class Scale(tf.train.SessionRunHook):
        runs = 0

        def before_run(self, context):
            self.runs += 1
            return tf.train.SessionRunArgs(None, {"scale:0": 3.0} if self.runs % 2 else None)

    rates = iter([0.1, 0.2, 0.3, 0.4])
    hooks = [tf.train.FeedFnHook(lambda: {"rate:0": next(rates)}), Scale()]
    return variables(build(folder, classifier(optimize=optimize)).train(forever, hooks, steps=4))


def case_a_hook_that_writes_variables(folder):
    class Clip(tf.train.SessionRunHook):
        def begin(self):
            self.kernel, self.bias = tf.trainable_variables()[:2]
            self.clip = self.kernel.assign(tf.clip_by_value(self.kernel, -0.1, 0.1))

        def after_create_session(self, session, coord):
            self.bias.load([1, 2, 3], session)

        def after_run(self, context, values):
            context.session.run(self.clip)

    return variables(build(folder).train(forever, [Clip()], steps=3))


def case_a_hook_that_fetches_the_batch_and_the_step(folder):
    seen = []

    class Look(tf.train.SessionRunHook):
        def begin(self):
            self.step = tf.train.get_global_step()
            with tf.control_dependencies(tf.get_collection(tf.GraphKeys.TRAIN_OP)):
                self.after = self.step.read_value()

        def before_run(self, context):
            return tf.train.SessionRunArgs([tf.get_collection("batch")[0][0], self.after])

        def after_run(self, context, values):
            seen.append([values.results, context.session.run(self.step)])

    def net(x, mode):
        tf.add_to_collection("batch", [x[0]])
        return mlp(x, mode)

    build(folder, classifier(net)).train(forever, [Look()], steps=3)
    return seen


def case_logging_stopping_and_final_ops_hooks(folder):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    tf.logging.set_verbosity(tf.logging.INFO)
    tf.get_logger().addHandler(handler)
    final = tf.train.FinalOpsHook("head/bias/Initializer/zeros:0")
    log = tf.train.LoggingTensorHook(
        {"l": "the_loss"}, every_n_iter=3, formatter=lambda v: "seen %.4f" % v["l"]
    )
    estimator = build(folder).train(forever, [log, final, tf.train.StopAtStepHook(last_step=8)])
    tf.get_logger().removeHandler(handler)
    tf.logging.set_verbosity(tf.logging.WARN)
    return (
        [line for line in lines if line.startswith("seen")],
        final.final_ops_values,
        variables(estimator),
    )


def case_a_nan_loss(folder):
    def net(x, mode):
        return mlp(x, mode) * tf.sqrt(2.5 - tf.cast(tf.train.get_global_step(), tf.float32))

    try:
        build(folder, classifier(net)).train(forever, steps=9)
    except tf.estimator.NanLossDuringTrainingError:
        return checkpoints(folder)


def case_summaries(folder):
    estimator = build(folder, classifier(extra=with_summary), config={"save_summary_steps": 1})
    estimator.train(forever, steps=8).evaluate(once)
    tf.summary.FileWriterCache.clear()
    return summaries(folder, ["twice", "loss"]), summaries(folder + "/eval", ["accuracy", "loss"])


def case_summary_saver_hook_in_evaluation(folder):
    def extra(loss, **_):
        hook = tf.train.SummarySaverHook(
            1, output_dir=folder + "/own", summary_op=tf.summary.scalar("own", loss)
        )
        return {"evaluation_hooks": [hook]}

    build(folder, classifier(extra=extra)).train(forever, steps=2).evaluate(once, steps=2)
    return summaries(folder + "/own", ["own"])


def case_v2_summaries_in_a_host_call(folder):
    def on_host(step, loss):
        with tf2.summary.create_file_writer(folder + "/host", max_queue=1).as_default():
            tf2.summary.write("host_loss", loss[0], step=step[0])
        return tf.summary.all_v2_summary_ops()

    def extra(loss, **_):
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.TRAIN_OP)):
            step = tf.train.get_global_step().read_value()
        return {"host_call": (on_host, [step[None], loss[None]])}

    build(folder, classifier(extra=extra)).train(forever, steps=5)
    return summaries(folder + "/host", ["host_loss"])["host_loss"][:3]


def case_the_programs_own_checkpoint_hook(folder):
    events = []

    class Listener(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            events.append(step)

    hook = tf.train.CheckpointSaverHook(folder, save_steps=4, checkpoint_basename="mine")
    estimator = build(folder).train(forever, [hook], steps=9, saving_listeners=[Listener()])
    return events, checkpoints(folder), estimator.evaluate(once)


def case_listener_order_and_stopping(folder):
    events = []

    class Listener(tf.train.CheckpointSaverListener):
        def begin(self):
            events.append("begin")

        def before_save(self, session, step):
            events.append(("before", step))

        def after_save(self, session, step):
            events.append(("after", step))
            return step >= 6

        def end(self, session, step):
            events.append(("end", step))

    estimator = build(folder, config={"save_checkpoints_steps": 4}).train(forever, steps=2)
    estimator.train(forever, steps=100, saving_listeners=[Listener()])
    return events, checkpoints(folder)


def case_scaffold_with_everything(folder):
    calls = []

    def scaffold_fn():
        kernel, bias = tf.trainable_variables()[:2]
        start = tf.placeholder(tf.float32, [3])
        with tf.control_dependencies([tf.global_variables_initializer()]):
            init_op = bias.assign(start)

        def init_fn(scaffold, session):
            calls.append(session.run(bias))
            kernel.load(X[:4, :3], session)

        saver = tf.train.Saver(max_to_keep=2, sharded=True)
        return tf.train.Scaffold(init_op, {start: [1, 2, 3]}, init_fn, saver=saver)

    model_fn = classifier(extra=lambda **_: {"scaffold_fn": scaffold_fn})
    estimator = build(folder, model_fn, config={"save_checkpoints_steps": 2})
    estimator.train(forever, steps=1).train(forever, steps=6)
    return calls, checkpoints(folder), variables(estimator)


def case_a_saver_in_the_collection_with_other_names(folder):
    def optimize(loss):
        train_op = sgd(loss)
        names = {v.op.name.replace("body", "trunk"): v for v in tf.global_variables()}
        tf.add_to_collection(tf.GraphKeys.SAVERS, tf.train.Saver(names))
        return train_op

    estimator = build(folder, classifier(optimize=optimize))
    return variables(estimator.train(forever, steps=2).train(forever, steps=2))


def case_init_from_checkpoint_in_model_fn(folder):
    source = build(folder + "/source").train(forever, steps=5).model_dir

    def net(x, mode):
        with tf.variable_scope("new"):
            logits = mlp(x, mode)
        tf.train.init_from_checkpoint(
            source, {"body/kernel": "new/body/kernel", "head/": "new/head/"}
        )
        return logits

    estimator = build(folder + "/target", classifier(net))
    return estimator.evaluate(once), variables(estimator.train(forever, steps=1))


def case_hooks_in_evaluation_and_prediction(folder):
    events = []

    class Count(tf.train.SessionRunHook):
        def after_run(self, context, values):
            events.append("run")
            if len(events) == 3:
                context.request_stop()

        def end(self, session):
            events.append("end")

    estimator = build(folder).train(forever, steps=2)
    return (
        estimator.evaluate(once, hooks=[Count()]),
        len(list(estimator.predict(once, hooks=[Count()]))),
        events,
    )


def case_in_memory_evaluator(folder):
    def model_fn(features, labels, mode):
        return classifier()(features, labels, mode, {}).as_estimator_spec()

    estimator = tf.estimator.Estimator(model_fn, folder)
    hook = tf.estimator.experimental.InMemoryEvaluatorHook(
        estimator, lambda: once({"batch_size": 25}), every_n_iter=3
    )
    estimator.train(lambda: forever({"batch_size": 8}), [hook], steps=4)
    return summaries(folder + "/eval", ["loss"]), checkpoints(folder)


def case_chief_hooks_and_profiler(folder):
    order = []

    class Named(tf.train.SessionRunHook):
        def __init__(self, name):
            self.begin = lambda: order.append(name)

    def model_fn(features, labels, mode):
        spec = classifier()(features, labels, TRAIN, {}).as_estimator_spec()
        return spec._replace(training_hooks=[Named("spec")], training_chief_hooks=[Named("chief")])

    with tf.Graph().as_default():  # The profiler's FileWriter cannot be made eagerly.
        profiler = tf.train.ProfilerHook(2, output_dir=folder)
    hooks = [Named("call"), profiler, tf.train.StepCounterHook(2, None, folder)]
    estimator = tf.estimator.Estimator(model_fn, folder).train(
        lambda: forever({"batch_size": 8}), hooks, 5
    )
    return order, np.int64(estimator.get_variable_value("global_step"))
