"""tf.contrib's optimizers, towers, monitors and predictors, in an Estimator."""

import numpy as np
import tensorflow as tf
from parts import EVAL, PREDICT, X, accuracy, dense, fixed, forever, once, variables
from tensorflow.contrib import crf, learn, mixed_precision, opt, rnn, seq2seq
from tensorflow.contrib.estimator import TowerOptimizer, clip_gradients_by_norm, replicate_model_fn

PARAMS = {"batch_size": 8}


def network(features):
    """Some rows of its table get a gradient in each step, and others none."""
    table = tf.get_variable("table", [9, 2], initializer=fixed(3))
    rows = tf.cast(tf.abs(features[:, 0]) * 4, tf.int32) % 9
    return dense(features, 2, "head", 1) + tf.nn.embedding_lookup(table, rows)


def model(optimizer, network=network, spoil=lambda loss: loss):
    def model_fn(features, labels, mode, params):
        logits = network(features)
        if mode == PREDICT:
            outputs = {
                "serving_default": tf.estimator.export.PredictOutput({"logits": logits}),
                "best": tf.estimator.export.PredictOutput({"class": tf.argmax(logits, 1)}),
            }
            return tf.estimator.EstimatorSpec(mode, logits, export_outputs=outputs)
        loss = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        )
        if mode == EVAL:
            return tf.estimator.EstimatorSpec(
                mode, loss=loss, eval_metric_ops=accuracy(labels, logits)
            )
        step = optimizer().minimize(spoil(loss), tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    return model_fn


def estimator(folder, model_fn, config=None):
    return tf.estimator.Estimator(model_fn, folder, config, PARAMS)


def case_lazy_adam_with_clipping(folder):
    optimizer = lambda: clip_gradients_by_norm(opt.LazyAdamOptimizer(0.1, epsilon=0.01), 0.3)
    return variables(estimator(folder, model(optimizer)).train(forever, steps=5))


def case_optimizers_of_reference_variables(folder):
    results = []
    for optimizer in (opt.LazyAdamOptimizer(0.1), opt.AdamWOptimizer(0.1, 0.1)):
        with tf.Graph().as_default(), tf.Session() as session:
            features = tf.placeholder(tf.float32, [None, 4])
            # It is linear, or its gradient would race with the weights' decay.
            step = optimizer.minimize(tf.reduce_sum(network(features) * features[:, :2]))
            session.run(tf.global_variables_initializer())
            for start in (0, 3, 6):
                session.run(step, {features: X[start : start + 3]})
            results.append(session.run(tf.trainable_variables()))
    return results


def case_decoupled_decay_of_any_optimizer(folder):
    kind = opt.extend_with_decoupled_weight_decay(tf.train.RMSPropOptimizer)

    def linear_model_fn(features, labels, mode, params):
        loss = tf.reduce_sum(network(features) * features[:, :2])
        step = kind(0.1, learning_rate=0.05).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    return variables(estimator(folder, linear_model_fn).train(forever, steps=3))


def case_moving_averages_and_their_saver(folder):
    def model_fn(features, labels, mode, params):
        optimizer = opt.MovingAverageOptimizer(tf.train.MomentumOptimizer(0.1, 0.9), 0.6)
        spec = model(lambda: optimizer)(features, labels, mode, params)
        return spec._replace(scaffold=tf.train.Scaffold(saver=optimizer.swapping_saver()))

    return variables(estimator(folder, model_fn).train(forever, steps=2).train(forever, steps=2))


def case_model_analysis(folder):
    analyzer = tf.contrib.tfprof.model_analyzer
    with tf.Graph().as_default() as graph:
        tf.matmul(tf.zeros([5, 4]), tf.get_variable("kernel", [4, 3]))
        size = analyzer.print_model_analysis(graph)
        work = analyzer.print_model_analysis(graph, tfprof_options=analyzer.FLOAT_OPS_OPTIONS)
    return size.total_parameters, work.total_float_ops


def case_a_librarys_own_head(folder):
    from tensorflow.python.estimator.canned import head

    class Head(head._Head):
        name, logits_dimension, create_loss = None, 2, None

        def _create_tpu_estimator_spec(self, features, mode, logits, labels, *_):
            loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
            optimizer = tf.train.AdagradOptimizer(0.2)
            step = optimizer.minimize(loss, tf.train.get_global_step())
            return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step)

    def model_fn(features, labels, mode, params):
        return Head().create_estimator_spec(features, mode, network(features), labels)

    return variables(estimator(folder, model_fn).train(forever, steps=3))


def case_loss_scaling(folder):
    overflows = [0, 0, 0, 1, 0, 1, 1, 1, 0, 0, 1]
    seen = []

    def batches(params):
        rows = tf.data.Dataset.zip((forever(params), tf.data.Dataset.from_tensor_slices(overflows)))
        return rows.map(lambda batch, bad: ({"x": batch[0], "bad": bad}, batch[1]))

    def model_fn(features, labels, mode, params):
        manager = mixed_precision.ExponentialUpdateLossScaleManager(8, 2, decr_ratio=0.2)
        optimizer = mixed_precision.LossScaleOptimizer(
            tf.train.MomentumOptimizer(0.1, 0.9), manager
        )
        factor = tf.where(features["bad"] > 0, np.inf, 1.0)
        spec = model(lambda: optimizer, spoil=lambda loss: loss * factor)
        return spec(features["x"], labels, mode, params)

    class Watch(tf.train.SessionRunHook):
        def begin(self):
            self.watched = [each for each in tf.global_variables() if not each.shape.ndims]

        def after_run(self, context, values):
            seen.append(context.session.run(self.watched))

    def fixed_scale():
        manager = mixed_precision.FixedLossScaleManager(128)
        return mixed_precision.LossScaleOptimizer(tf.train.GradientDescentOptimizer(0.1), manager)

    return [
        variables(estimator(folder + "/a", model_fn).train(batches, [Watch()])),
        seen,
        variables(estimator(folder + "/b", model(fixed_scale)).train(forever, steps=2)),
    ]


def case_towers(folder):
    def centred(features):
        """Each tower has its own mean, so its result is not that of the whole batch."""
        return network(features - tf.reduce_mean(features, 0))

    results = []
    for index, (net, reduction, towers) in enumerate(
        [
            (centred, tf.losses.Reduction.MEAN, 2),
            (network, tf.losses.Reduction.SUM, 2),
            (network, tf.losses.Reduction.MEAN, 1),
        ]
    ):
        model_fn = model(lambda: TowerOptimizer(opt.LazyAdamOptimizer(0.1, epsilon=0.1)), net)
        replicated = replicate_model_fn(model_fn, reduction, ["/cpu:0"] * towers)
        trained = estimator("%s/%d" % (folder, index), replicated).train(forever, steps=3)
        scores = trained.evaluate(once)
        results.append([variables(trained), scores if net is network else scores["loss"]])
    return results


def case_validation_monitor(folder):
    config = learn.RunConfig(master="", model_dir=folder, save_checkpoints_steps=2, num_cores=3)
    climbing = model(lambda: tf.train.GradientDescentOptimizer(-0.1))
    trained = estimator(folder, climbing, config)
    monitor = learn.monitors.ValidationMonitor(
        input_fn=once, every_n_steps=4, early_stopping_rounds=6, check_interval_secs=0
    )
    trained.train(forever, learn.monitors.replace_monitors_with_hooks([monitor], trained), 30)
    return [
        [monitor.early_stopped, monitor.best_step, monitor.best_metrics],
        trained.get_variable_value("global_step"),
        [config.save_checkpoints_secs, learn.RunConfig().save_checkpoints_secs, config.is_chief],
        [config.tf_config.intra_op_parallelism_threads, learn.ModeKeys.INFER == PREDICT],
    ]


def case_predictor_from_estimator(folder):
    trained = estimator(folder, model(lambda: tf.train.GradientDescentOptimizer(0.1)))
    trained.train(forever, steps=2)

    def receiver():
        x = tf.placeholder(tf.float32, [None, 4])
        return tf.estimator.export.TensorServingInputReceiver(x, {"x": x})

    return [
        tf.contrib.predictor.from_estimator(trained, receiver, key)({"x": X[:3]})
        for key in (None, "best")
    ]


def case_sequence_models_in_an_estimator(folder):
    def model_fn(features, labels, mode, params):
        ids = tf.cast(tf.abs(features) * 3, tf.int32) % 3
        lengths = ids[:, 0] + 2
        with tf.variable_scope("model", initializer=fixed(0)):
            table = tf.get_variable("table", [3, 3])
            inputs = tf.transpose(tf.nn.embedding_lookup(table, ids), [1, 0, 2])
            memory, _ = rnn.LSTMBlockFusedCell(3)(inputs, dtype=tf.float32, sequence_length=lengths)
            memory, moves = tf.transpose(memory, [1, 0, 2]), tf.get_variable("moves", [3, 3])
            beams = 2 if mode == PREDICT else 1
            attention = seq2seq.BahdanauAttention(2, *seq2seq.tile_batch((memory, lengths), beams))
            cell = seq2seq.AttentionWrapper(rnn.LSTMBlockCell(2), attention, 3)
            state = cell.zero_state(tf.size(lengths) * beams, tf.float32)
            if mode == PREDICT:
                decoder = seq2seq.BeamSearchDecoder(cell, table, ids[:, 0], 2, state, beams)
            else:
                helper = seq2seq.TrainingHelper(inputs, lengths, time_major=True)
                decoder = seq2seq.BasicDecoder(cell, helper, state)
            outputs, _, _ = seq2seq.dynamic_decode(decoder, maximum_iterations=4)
        if mode == PREDICT:
            tags, _ = crf.crf_decode(memory, moves, lengths)
            return tf.estimator.EstimatorSpec(mode, {"tags": tags, "ids": outputs.predicted_ids})
        likelihood, _ = crf.crf_log_likelihood(memory, ids, lengths, moves)
        loss = tf.reduce_sum((outputs.rnn_output - 1) ** 2) / 8 - tf.reduce_mean(likelihood)
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    trained = estimator(folder, model_fn).train(forever, steps=3)
    return variables(trained), list(trained.predict(lambda: tf.data.Dataset.from_tensors(X[:3])))
