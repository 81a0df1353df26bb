"""Heads on fixed logits: their losses, metrics, predictions, signatures and summaries."""

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
from tensorflow_estimator.python.estimator.canned import head as v1_heads

heads = tf.estimator
LOGITS = np.random.RandomState(0).randn(6, 4).astype("float32") * 2
LOGITS[0] = 0  # On the threshold of 0.5.
FEATURES = {"w": np.float32([1, 2, 0, 0.5, 3, 1]), "each": np.abs(LOGITS[:, 2:])}
BITS, IDS = np.int32([1, 0, 1, 1, 0, 1]), np.int64([[2], [0], [1], [1], [2], [0]])
NAMES = ["ant", "bee", "cow"]


def described(output):
    parts = {name: getattr(output, name, None) for name in ("scores", "classes", "value")}
    named = {name: part for name, part in parts.items() if part is not None}
    return {type(output).__name__: named or sorted(output.outputs)}


def observe(head, labels, logits=None, features=FEATURES, penalties=None):
    """What the head's spec gives in each mode."""
    logits = LOGITS[:, : head.logits_dimension] if logits is None else logits
    with tf.Graph().as_default(), v1.Session() as session:
        serving, scoring, training = (
            head.create_estimator_spec(
                features=features,
                mode=mode,
                logits=tf.nest.map_structure(tf.constant, logits),
                labels=labels() if callable(labels) else tf.nest.map_structure(tf.constant, labels),
                train_op_fn=tf.identity,
                regularization_losses=penalties and [tf.constant(each) for each in penalties],
            )
            for mode in ("infer", "eval", "train")
        )
        session.run([v1.local_variables_initializer(), v1.tables_initializer()])
        session.run([update for _, update in scoring.eval_metric_ops.values()])
        signatures = {name: described(each) for name, each in serving.export_outputs.items()}
        summary = v1.Summary.FromString(session.run(v1.summary.merge_all()))
        return {
            "losses": session.run([scoring.loss, training.loss]),
            "metrics": session.run({k: pair[0] for k, pair in scoring.eval_metric_ops.items()}),
            "predictions": {
                k: [v.dtype.name, v.eval()[:2]] for k, v in serving.predictions.items()
            },
            "signatures": tf.nest.map_structure(
                lambda each: each.eval()[1] if tf.is_tensor(each) else each, signatures
            ),
            "summaries": {each.tag: each.simple_value for each in summary.value},
        }


def case_binary(folder):
    halved = tf.feature_column.numeric_column("w", normalizer_fn=lambda w: w / 2)
    return [
        observe(heads.BinaryClassHead("w", [0.3, 0.5], name="a"), BITS, penalties=[0.5, 1.0]),
        observe(
            heads.BinaryClassHead(halved, None, None, "sum"), np.float32([0.2, 0, 1, 0.9, 0.5, 1])
        ),
    ]


def case_multi_class(folder):
    def hinge(labels, logits, features):
        return tf.nn.relu(1 - tf.gather(logits, labels, batch_dims=1)) + features["each"][:, :1]

    sequences = LOGITS[:, :3].reshape(2, 3, 3), {"w": FEATURES["w"].reshape(2, 3)}
    return [
        observe(heads.MultiClassHead(3, "w", NAMES), np.array(NAMES)[IDS]),
        observe(heads.MultiClassHead(3, loss_fn=hinge), IDS),
        observe(heads.MultiClassHead(3, "w"), IDS.reshape(2, 3), *sequences),
    ]


def case_multi_label(folder):
    def names():
        return tf.SparseTensor([[0, 0], [0, 1], [2, 0], [5, 0]], [*NAMES, "ant"], [6, 2])

    return [
        observe(heads.MultiLabelHead(3, "w", [0.5], NAMES, "sum", None, ["bee"]), names),
        observe(heads.MultiLabelHead(2, classes_for_class_based_metrics=[0]), IDS % [2, 3] % 2),
    ]


def case_regression(folder):
    return [
        observe(heads.RegressionHead(2, "each"), LOGITS[:, 2:]),
        observe(heads.RegressionHead(2, "w", inverse_link_fn=tf.exp), LOGITS[:, 2:]),
        observe(heads.PoissonRegressionHead(1, "w"), np.float32(IDS * 2)),
        observe(heads.LogisticRegressionHead("w"), np.float32(IDS / 2)),
    ]


def case_multi_head(folder):
    parts = [heads.MultiClassHead(3, "w", name="kind"), heads.RegressionHead(name="size")]
    labels = {"kind": IDS, "size": LOGITS[:, 0]}
    return [
        observe(heads.MultiHead(parts, [1.0, 0.25]), labels, penalties=[2.0]),
        observe(heads.MultiHead(parts[::-1]), labels, {"kind": LOGITS[:, 1:], "size": IDS / 2}),
    ]


def case_v1_heads(folder):
    binary = v1_heads._binary_logistic_head_with_sigmoid_cross_entropy_loss
    multi_class = v1_heads._multi_class_head_with_softmax_cross_entropy_loss
    reductions = v1.losses.Reduction
    return [
        observe(binary("w", [0.5], name="a"), BITS, penalties=[0.5]),
        observe(multi_class(3, "w", None, reductions.SUM_BY_NONZERO_WEIGHTS), IDS),
        observe(v1_heads._regression_head("w", 2, reductions.MEAN), LOGITS[:, 2:]),
    ]


def case_eager_metrics_add_up_over_batches(folder):
    head = heads.BinaryClassHead("w")
    metrics = head.metrics()
    for rows in (slice(0, 2), slice(2, 6)):
        head.update_metrics(metrics, {"w": FEATURES["w"][rows]}, LOGITS[rows, :1], BITS[rows])
    return {name: metric.result().numpy() for name, metric in metrics.items()}


def case_bad_input(folder):
    def outcome(head, labels, features=FEATURES):
        """The shapes are unknown, so that only the running graph can object."""
        with tf.Graph().as_default(), v1.Session() as session:
            logits, labels = (
                v1.placeholder_with_default(each, None)
                for each in (LOGITS[:, : head.logits_dimension], labels)
            )
            try:
                loss = head.loss(labels, logits, features)
                session.run(v1.tables_initializer())
                return session.run(loss)
            except (ValueError, tf.errors.OpError):
                return "refused"

    return [
        outcome(heads.BinaryClassHead(), BITS[:, None]),
        outcome(heads.BinaryClassHead(), BITS[:, None] * 2),
        outcome(heads.BinaryClassHead(), BITS[:1, None]),
        outcome(heads.BinaryClassHead(), np.array(NAMES)[IDS]),
        outcome(heads.BinaryClassHead(label_vocabulary=NAMES[:2]), np.array(NAMES)[IDS]),
        outcome(heads.BinaryClassHead("absent"), BITS[:, None]),
        outcome(heads.BinaryClassHead("each"), BITS[:, None]),
        outcome(heads.MultiClassHead(3), IDS - 1),
        outcome(heads.MultiClassHead(3), np.float32(IDS)),
        outcome(heads.MultiLabelHead(2), IDS * [1, 1]),
        outcome(heads.RegressionHead(2), LOGITS[:, :1]),
        outcome(heads.LogisticRegressionHead(), np.float32(IDS)),
    ]
