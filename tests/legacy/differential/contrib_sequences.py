"""tf.contrib's CRF, recurrent cells and decoders: their numbers, gradients and variable names."""

import zlib

import numpy as np
import tensorflow as tf
from tensorflow.contrib import crf, rnn, seq2seq

LENGTHS = np.array([4, 2, 1], "int32")
END = 2


def numbers(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).randn(*shape).astype("float32")


def fed(value):
    """Its batch and time sizes are unknown to the graph."""
    value = np.asarray(value, "int32" if np.asarray(value).dtype.kind == "i" else None)
    return tf.placeholder_with_default(value, [None] * min(2, value.ndim) + list(value.shape[2:]))


def digest(array):
    """Large arrays of floats become their shape and two projections, to keep the record small."""
    array = np.asarray(array)
    if array.dtype.kind != "f" or array.size < 7:
        return array
    return [array.shape, np.dot(numbers("digest", 2, array.size), array.ravel()) / array.size**0.5]


def computed(make):
    """Sets each variable from its name. `make` returns a loss, or None, and other tensors."""
    with tf.Graph().as_default(), tf.Session() as session:
        loss, tensors = make()
        variables = {each.op.name: each for each in tf.global_variables()}
        gradients = [] if loss is None else tf.gradients(loss, list(variables.values()))
        gradients = [tf.convert_to_tensor(each) for each in gradients]
        tensors = tf.nest.flatten(tensors)
        for name, variable in variables.items():
            variable.load(0.7 * np.float32(numbers_for(name, variable)), session)
        values, gradients = session.run((tensors, gradients))
        return {
            "variables": {name: each.shape.as_list() for name, each in variables.items()},
            "values": [digest(each) for each in values],
            "gradients": dict(zip(variables, map(digest, gradients))),
        }


def numbers_for(name, variable):
    shape = variable.shape.as_list()
    return numbers(name, int(np.prod(shape))).reshape(shape)


def case_crf(folder):
    def make(steps, lengths):
        scores = tf.get_variable("scores", [4, steps, 3]) + fed(np.zeros([4, steps, 3], "float32"))
        tags = fed(np.random.RandomState(0).randint(3, size=[4, steps]))
        lengths = fed(lengths)
        likelihood, moves = crf.crf_log_likelihood(scores, tags, lengths)
        allowed = tf.cast(tf.add(tf.one_hot(tags, 3), [1, 0, 0]), tf.bool)
        return likelihood, [
            likelihood,
            crf.crf_decode(scores, moves, lengths),
            crf.crf_multitag_sequence_score(scores, allowed, tf.maximum(lengths, 1), moves),
        ]

    return [
        computed(lambda: make(5, [5, 3, 1, 0])),
        computed(lambda: make(1, [1, 1, 0, 1])),
        crf.viterbi_decode(numbers("scores", 6, 4), numbers("moves", 4, 4)),
    ]


def case_fused_lstms(folder):
    def make():
        inputs, lengths = fed(numbers("inputs", 4, 3, 2)), fed([3, 0, 2])
        start = tuple(tf.get_variable(name, [3, 3]) for name in "ch")
        clipped = rnn.LSTMBlockFusedCell(3, 0.5, cell_clip=0.4, use_peephole=True, name="clipped")
        adapted = rnn.FusedRNNCellAdaptor(rnn.GRUCell(2), use_dynamic_rnn=True)
        results = [
            rnn.LSTMBlockFusedCell(3)(inputs, dtype=tf.float32),
            clipped(inputs, initial_state=start, sequence_length=lengths),
        ] + [
            rnn.TimeReversedFusedRNN(cell)(inputs, dtype=tf.float32, sequence_length=lengths)
            for cell in (rnn.LSTMBlockFusedCell(3), adapted)
        ]
        return sum(tf.reduce_sum(each**2) for each in tf.nest.flatten(results)), results

    return computed(make)


def case_cells(folder):
    def make():
        forward = [rnn.LayerNormBasicLSTMCell(3), rnn.LSTMBlockCell(2, use_peephole=True)]
        backward = [rnn.LayerNormBasicLSTMCell(2, layer_norm=False), rnn.LSTMBlockCell(3, 0, 0.3)]
        inputs = tf.contrib.layers.embed_sequence(fed([[1, 2, 0, 1]] * 3), 3, 2)
        inputs += tf.contrib.layers.embed_sequence(
            fed([[0], [1], [2]]), scope="EmbedSequence", reuse=True, unique=True
        )
        results = rnn.stack_bidirectional_dynamic_rnn(
            forward, backward, inputs, dtype=tf.float32, sequence_length=LENGTHS
        )
        return results[0] ** 2, results

    return computed(make)


def case_initial_values(folder):
    with tf.Graph().as_default(), tf.Session() as session:
        memory = tf.ones([1, 2, 4])
        mechanisms = [
            seq2seq.BahdanauMonotonicAttention(4, memory, normalize=True, score_bias_init=-2.0),
            seq2seq.LuongAttention(4, memory, scale=True),
        ]
        cell = rnn.LayerNormBasicLSTMCell(4, norm_gain=2.0, norm_shift=0.5)
        tf.nn.dynamic_rnn(seq2seq.AttentionWrapper(cell, mechanisms), memory, dtype=tf.float32)
        rnn.LSTMBlockFusedCell(1)(memory, dtype=tf.float32)
        session.run(tf.global_variables_initializer())
        values = session.run({each.op.name: each for each in tf.trainable_variables()})
    return {name: each.flat[0] if np.ptp(each) == 0 else "random" for name, each in values.items()}


def attending(mechanisms, copies=1, **options):
    """Returns a cell, its first state, the embeddings and the output layer."""
    memory = tf.get_variable("memory", [3, 4, 2]) + fed(np.zeros([3, 4, 2], "float32"))
    memory, lengths, start = seq2seq.tile_batch(
        (memory, fed(LENGTHS), tf.get_variable("start", [3, 3])), copies
    )
    cell = seq2seq.AttentionWrapper(rnn.GRUCell(3), mechanisms(memory, lengths), **options)
    state = cell.zero_state(tf.shape(memory)[0], tf.float32).clone(cell_state=start)
    return cell, state, tf.get_variable("embeddings", [5, 2]), tf.layers.Dense(5, name="logits")


def taught(mechanisms, impute=False, **options):
    def make():
        cell, state, embeddings, logits = attending(mechanisms, **options)
        ids, lengths = fed([[1, 3, 4], [0, 2, 2], [4, 4, 1]]), fed([3, 1, 2])
        helper = seq2seq.TrainingHelper(tf.nn.embedding_lookup(embeddings, ids), lengths)
        decoder = seq2seq.BasicDecoder(cell, helper, state, logits)
        outputs, state, decoded = seq2seq.dynamic_decode(decoder, impute_finished=impute)
        weights = tf.sequence_mask(lengths, dtype=tf.float32)
        loss = seq2seq.sequence_loss(outputs.rnn_output, ids, weights)
        history = tf.nest.map_structure(lambda each: each.stack(), state.alignment_history)
        return loss, [loss, outputs, state._replace(alignment_history=history), decoded]

    return computed(make)


def luong(memory, lengths):
    return seq2seq.LuongAttention(3, memory, lengths, scale=True)


def case_training_with_attention(folder):
    def several(memory, lengths):
        return [
            seq2seq.BahdanauAttention(2, memory, lengths, normalize=True),
            seq2seq.BahdanauAttention(4, memory),
            seq2seq.LuongMonotonicAttention(3, memory, lengths, mode="recursive"),
            seq2seq.BahdanauMonotonicAttention(2, memory, lengths),
        ]

    return [
        taught(luong, output_attention=False),
        taught(several, impute=True, attention_layer_size=[2, 3, 1, 1], alignment_history=True),
    ]


def case_helpers(folder):
    def make():
        cell, state, embeddings, logits = attending(luong, attention_layer_size=3)
        start, inputs = fed([0, 1, 3]), fed(numbers("inputs", 3, 4, 2))
        sharp = lambda ids: tf.nn.embedding_lookup(embeddings, ids) * 3
        helpers = [
            seq2seq.GreedyEmbeddingHelper(embeddings, start, 1),
            seq2seq.SampleEmbeddingHelper(sharp, start, END, softmax_temperature=1e-6),
            seq2seq.ScheduledEmbeddingTrainingHelper(inputs, LENGTHS, embeddings, 0.0),
            seq2seq.InferenceHelper(
                lambda x: x[:, :2], [2], tf.float32, inputs[:, 0], lambda x: x[:, 0] > x[:, 1]
            ),
        ]
        results = []
        for helper in helpers:
            decoder = seq2seq.BasicDecoder(cell, helper, state, logits)
            results.append(seq2seq.dynamic_decode(decoder, True, maximum_iterations=4)[::2])
        # Logits so far apart that a sample is their argmax.
        scheduled = seq2seq.ScheduledEmbeddingTrainingHelper(inputs, LENGTHS, embeddings, 1.0)
        ids = scheduled.sample(0, tf.constant(numbers("logits", 3, 5) * 1e6), ())
        return None, [results, ids, scheduled.next_inputs(0, ids, (), ids * [1, -1, 1] - [0, 1, 0])]

    return computed(make)


def case_beam_search(folder):
    def make(end, steps, **penalties):
        cell, state, embeddings, logits = attending(luong, 3, alignment_history=True)
        decoder = seq2seq.BeamSearchDecoder(
            cell, embeddings, fed([0, 1, 3]), end, state, 3, logits, **penalties
        )
        return None, seq2seq.dynamic_decode(decoder, maximum_iterations=steps)

    return [
        computed(lambda: make(3, 6)),
        # Any later, two beams would tie to within rounding.
        computed(lambda: make(1, 3, length_penalty_weight=1.5)),
        computed(lambda: make(0, 6, length_penalty_weight=0.5, coverage_penalty_weight=0.3)),
    ]


def case_functions(folder):
    def make():
        random = np.random.RandomState(0)
        weights = np.array([[1, 0.5, 0], [2, 0, 0]], "float32")
        arguments = [tf.constant(x) for x in (numbers("x", 2, 3, 4), [[1, 2, 3]] * 2, weights)]
        reductions = [
            [flag == "1" for flag in each] for each in ("0000", "10", "01", "0010", "0001", "0011")
        ]
        ids, parents = (random.randint(size, size=[5, 3, 3]).astype("int32") for size in (5, 3))
        return None, [
            [seq2seq.sequence_loss(*arguments, *flags) for flags in reductions],
            seq2seq.gather_tree(ids, parents, [5, 3, 0], END),
            seq2seq.hardmax(numbers("x", 2, 3)),
            seq2seq.monotonic_attention([[1.0, 0, 1, 1]], [[0.0, 1, 0, 0]], "hard"),
        ]

    return computed(make)
