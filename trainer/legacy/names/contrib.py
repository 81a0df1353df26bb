"""`tf.contrib`. Every one of its modules can be imported; a name that we lack fails when used."""

from tpu_trainer.legacy.names import estimator
from tpu_trainer.legacy.names.table import PRIVATE, V1, Names, Namespace, refused, taken

_OURS = "tpu_trainer.legacy.contrib"
_REVNET = "tpu_trainer.models.revnet.example_2018"

_CROSS_SHARD = taken("tpu_trainer.api", "CrossShardOptimizer")
_DEVICE_ASSIGNMENT = taken(PRIVATE + "device_assignment", "DeviceAssignment device_assignment")
_TPU_OPS = taken(
    f"{V1}.tpu",
    """batch_parallel bfloat16_scope core cross_replica_sum initialize_system outside_compilation
    replicate rewrite shard shutdown_system""",
)
_TPU = Namespace(
    estimator.TPU_CONFIG | estimator.TPU_ESTIMATOR | estimator.ASYNC_CHECKPOINT
    | _CROSS_SHARD | _DEVICE_ASSIGNMENT | _TPU_OPS
    | taken(f"{V1}.tpu.experimental", "Topology")
    | taken(PRIVATE + "training_loop", "repeat while_loop")
    | refused("keras_to_tpu_model TPUDistributionStrategy", "Use Keras under TPUStrategy."),
    sources=(PRIVATE + "tpu_ops",),
)  # fmt: skip

_HPARAMS = taken(f"{_OURS}.hparams", "HParams")
_EVALUATION = Namespace(
    taken("tpu_trainer.api", "checkpoints_iterator"), sources=("tf_slim.training.evaluation",)
)
_TRAINING = Namespace(
    _HPARAMS | dict(_EVALUATION.names), sources=("tf_slim.training.training", *_EVALUATION.sources)
)

_SUMMARY = Namespace(
    taken(
        PRIVATE + "summary_ops_v2",
        """SummaryWriter always_record_summaries audio create_file_writer create_summary_file_writer
        eval_dir generic histogram image import_event initialize never_record_summaries
        record_summaries_every_n_global_steps scalar should_record_summaries
        summary_writer_initializer_op""",
    )
    | {
        "all_summary_ops": f"{V1}.summary.all_v2_summary_ops",
        "flush": PRIVATE + "summary_ops_v2.legacy_raw_flush",
        "graph": PRIVATE + "summary_ops_v2.graph_v1",
    },
    remedy="Use tf.compat.v2.summary.",
)

_DATA = Namespace(
    taken(
        f"{_OURS}.data",
        "batch_and_drop_remainder padded_batch_and_drop_remainder sloppy_interleave",
    )
    | refused("CheckpointInputPipelineHook", "Remove it: a restart continues the input by itself."),
    sources=(f"{V1}.data.experimental",),
    remedy="Use the method of tf.data.Dataset that replaced it.",
)

_FRAMEWORK = Namespace(
    taken(f"{V1}.train", "init_from_checkpoint list_variables load_checkpoint load_variable")
    | taken(V1, "TensorSpec argsort convert_to_tensor_or_sparse_tensor is_tensor sort")
    | taken(PRIVATE, "nest")
    | {
        "get_name_scope": "tensorflow:get_current_name_scope",
        "smart_cond": "tensorflow:__internal__.smart_cond.smart_cond",
    },
    sources=("tf_slim.ops.arg_scope", "tf_slim.ops.variables"),
)

_LOOKUP = Namespace(
    taken(f"{_OURS}.lookup", "index_table_from_tensor index_to_string_table_from_tensor")
    | {"HashTable": f"{V1}.lookup.StaticHashTable"},
    sources=(PRIVATE + "lookup_ops",),
)

_OTHER_CELLS = "Use a cell of tf.compat.v1.nn.rnn_cell, or a Keras layer."
_RNN = Namespace(
    taken(f"{V1}.nn", "static_bidirectional_rnn static_rnn static_state_saving_rnn")
    | taken(
        f"{_OURS}.rnn",
        """FusedRNNCell FusedRNNCellAdaptor LSTMBlockCell LSTMBlockFusedCell LayerNormBasicLSTMCell
        TimeReversedFusedRNN stack_bidirectional_dynamic_rnn""",
    )
    | taken(f"{_OURS}.seq2seq.decoder", "transpose_batch_time")
    | {"LayerRNNCell": f"{V1}.nn.rnn_cell.LSTMCell.__base__"}
    | refused("GLSTMCell SRUCell", _OTHER_CELLS),  # Or they would pass for typos.
    sources=(f"{V1}.nn.rnn_cell",),
    remedy=_OTHER_CELLS,
)

_CRF = Namespace(
    taken(
        f"{_OURS}.crf",
        """crf_binary_score crf_decode crf_log_likelihood crf_log_norm crf_multitag_sequence_score
        crf_sequence_score crf_unary_score viterbi_decode""",
    ),
    remedy="Use crf_log_likelihood and crf_decode.",
)

_SEQ2SEQ = Namespace(
    taken(
        f"{_OURS}.seq2seq.attention",
        """AttentionMechanism BahdanauAttention BahdanauMonotonicAttention LuongAttention
        LuongMonotonicAttention hardmax monotonic_attention safe_cumprod""",
    )
    | taken(f"{_OURS}.seq2seq.attention_wrapper", "AttentionWrapper AttentionWrapperState")
    | taken(
        f"{_OURS}.seq2seq.beam_search",
        """BeamSearchDecoder BeamSearchDecoderOutput BeamSearchDecoderState
        FinalBeamSearchDecoderOutput gather_tree tile_batch""",
    )
    | taken(f"{_OURS}.seq2seq.decoder", "BasicDecoder BasicDecoderOutput Decoder dynamic_decode")
    | taken(
        f"{_OURS}.seq2seq.helpers",
        """CustomHelper GreedyEmbeddingHelper Helper InferenceHelper SampleEmbeddingHelper
        ScheduledEmbeddingTrainingHelper TrainingHelper""",
    )
    | taken(f"{_OURS}.seq2seq.loss", "sequence_loss"),
    remedy="Write it in your program, as a subclass of Helper, Decoder or AttentionMechanism.",
)

_MONITORS = Namespace(
    taken(f"{_OURS}.learn", "ValidationMonitor replace_monitors_with_hooks"),
    remedy="Use a tf.train.SessionRunHook.",
)
_LEARN = Namespace(
    taken(f"{_OURS}.learn", "ModeKeys RunConfig"),
    remedy="Use tf.estimator, and tf.keras.utils.get_file for downloads.",
)
_MIXED_PRECISION = Namespace(
    taken(
        f"{_OURS}.mixed_precision",
        """ExponentialUpdateLossScaleManager FixedLossScaleManager LossScaleManager
        LossScaleOptimizer""",
    ),
    remedy="Use tf.compat.v1.mixed_precision.",
)
_OPT = Namespace(
    taken(
        f"{_OURS}.optimizers",
        """AdamWOptimizer LARSOptimizer LazyAdamOptimizer MomentumWOptimizer MovingAverageOptimizer
        extend_with_decoupled_weight_decay""",
    ),
    remedy="Use an optimizer of tf.compat.v1.train or of Keras 3.",
)
_TOWERS = taken(f"{_OURS}.towers", "TowerOptimizer replicate_model_fn")

_STATELESS: Names = {
    "stateless_multinomial": f"{V1}.random.stateless_multinomial",
    "stateless_random_normal": f"{V1}.random.stateless_normal",
    "stateless_random_uniform": f"{V1}.random.stateless_uniform",
    "stateless_truncated_normal": f"{V1}.random.stateless_truncated_normal",
}

_EAGER = Namespace(
    taken(V1, "GradientTape TensorSpec custom_gradient enable_eager_execution executing_eagerly")
    | taken("tensorflow", "Variable function")
    | {
        "Checkpoint": f"{V1}.train.Checkpoint",
        "defun": "tensorflow:function",
        "in_eager_mode": "tensorflow:executing_eagerly",
        "py_func": "tensorflow:py_function",
    }
    | refused("metrics", "Use tf.keras.metrics, whose arguments and results differ."),
)

_SLIM = Namespace(
    {"variables": "tf_slim.ops.variables"},
    sources=("tf_slim",),
    remedy="tf-slim, which stands in for it, lacks it.",
)
_LAYERS = Namespace(
    taken(f"{_OURS}.layers", "embed_sequence"),
    sources=("tf_slim.layers", "tf_slim"),
    remedy="tf-slim, which stands in for it, lacks it. Use tf.layers or tf.feature_column.",
)
_METRICS = Namespace(
    sources=("tf_slim.metrics.metric_ops", "tf_slim.metrics.classification", "tf_slim.metrics"),
    remedy="Use tf.compat.v1.metrics.",
)
_CLOUD = Namespace(
    taken(f"{_OURS}.cloud", "BigtableClient"), remedy="Export the data as TFRecords."
)
_CLUSTER_RESOLVER = Namespace(sources=("tensorflow:distribute.cluster_resolver",))
_IMAGE = Namespace(
    taken(
        f"{_OURS}.image",
        """angles_to_projective_transforms compose_transforms flat_transforms_to_matrices
        matrices_to_flat_transforms rotate transform translate
        translations_to_projective_transforms""",
    ),
    remedy="Use tf.image or keras.ops.image.",
)

_PROFILER = "Use tf.compat.v1.profiler."

# What took each module's place.
_GONE = {
    "bayesflow distributions": "Use TensorFlow Probability.",
    "legacy_seq2seq": "Use tf.contrib.seq2seq.",
    "sparsemax": "Copy it into your program from TensorFlow Addons.",
    "cudnn_rnn": "Use tf.keras.layers.LSTM or GRU, which use cuDNN on a GPU.",
    "factorization linear_optimizer tensor_forest timeseries": (
        "Use tf.estimator.Estimator with a model_fn, and tf.keras.utils.get_file for downloads."
    ),
    "model_pruning quantize quantization": "Use the tensorflow-model-optimization package.",
    "tensorrt": "Convert the exported SavedModel with NVIDIA's own tools.",
    "compiler ffmpeg graph_editor nn resampler": Namespace.remedy,
}


def _modules(package: str, namespace: Namespace, folder: str, files: str) -> dict[str, Namespace]:
    """A package, and the files behind it, from which programs also import its names."""
    return dict.fromkeys(
        [package, *(f"{package}.{folder}.{file}" for file in files.split())], namespace
    )


_MODULES = {
    **{name: Namespace(remedy=remedy) for names, remedy in _GONE.items() for name in names.split()},
    "checkpoint": Namespace(
        taken(f"{V1}.train", "CheckpointManager") | {"List": "builtins:list"},
        remedy="Plain lists and dictionaries on a tf.Module are tracked.",
    ),
    "bigtable": _CLOUD,
    "cloud": _CLOUD,
    "cluster_resolver": _CLUSTER_RESOLVER,
    "cluster_resolver.python.training": _CLUSTER_RESOLVER,
    "cluster_resolver.python.training.tpu_cluster_resolver": _CLUSTER_RESOLVER,
    **_modules("crf", _CRF, "python.ops", "crf"),
    "data": _DATA,
    "data.python.ops.batching": _DATA,
    "data.python.ops.interleave_ops": _DATA,
    "distribute": Namespace(
        taken(f"{_OURS}.distribute", "AllReduceCrossDeviceOps MirroredStrategy")
        | taken(f"{V1}.distribute", "OneDeviceStrategy"),
        remedy="Use MirroredStrategy, or TPUEstimator with use_tpu=True.",
    ),
    "eager": _EAGER,
    "eager.python.tfe": _EAGER,
    "eager.python.examples.revnet.cifar_input": Namespace(sources=(f"{_REVNET}.cifar_input",)),
    "eager.python.examples.revnet.main": Namespace(sources=(f"{_REVNET}.config",)),
    "eager.python.examples.revnet.revnet": Namespace(sources=(f"{_REVNET}.model",)),
    "estimator": Namespace(
        estimator.EARLY_STOPPING
        | estimator.EXTENDERS
        | estimator.EVALUATING_HOOKS
        | estimator.CANNED
        | _TOWERS
        | taken(f"{_OURS}.optimizers", "clip_gradients_by_norm"),
        remedy="Do it in model_fn.",
    ),
    "estimator.python.estimator.replicate_model_fn": Namespace(_TOWERS),
    "framework": _FRAMEWORK,
    "framework.python.ops": _FRAMEWORK,
    "framework.python.ops.variables": _FRAMEWORK,
    "image": _IMAGE,
    "image.python.ops.image_ops": _IMAGE,
    "keras": Namespace(sources=(f"{V1}.keras",)),
    "layers": _LAYERS,
    "layers.python.layers": _LAYERS,
    **_modules("learn", _LEARN, "python.learn.estimators", "model_fn run_config"),
    "learn.monitors": _MONITORS,
    "learn.python.learn": _LEARN,
    "learn.python.learn.monitors": _MONITORS,
    "lookup": _LOOKUP,
    "losses": Namespace(sources=("tf_slim.losses",), remedy="Use tf.compat.v1.losses."),
    "metrics": _METRICS,
    **_modules(
        "mixed_precision", _MIXED_PRECISION, "python", "loss_scale_manager loss_scale_optimizer"
    ),
    **_modules(
        "opt",
        _OPT,
        "python.training",
        "lars_optimizer lazy_adam_optimizer moving_average_optimizer weight_decay_optimizers",
    ),
    "predictor": Namespace(
        taken(f"{_OURS}.predictor", "from_estimator from_saved_model"),
        remedy="Use from_estimator or from_saved_model.",
    ),
    **_modules("rnn", _RNN, "python.ops", "core_rnn_cell fused_rnn_cell lstm_ops rnn rnn_cell"),
    **_modules(
        "seq2seq",
        _SEQ2SEQ,
        "python.ops",
        "attention_wrapper basic_decoder beam_search_decoder beam_search_ops decoder helper loss",
    ),
    "signal": Namespace(sources=(f"{V1}.signal",)),
    "slim": _SLIM,
    "slim.python.slim": _SLIM,
    "stateless": Namespace(_STATELESS),
    "summary": _SUMMARY,
    "tensorboard.plugins.projector": Namespace(sources=("tensorboard.plugins.projector",)),
    "tfprof": Namespace(remedy=_PROFILER),
    "tfprof.model_analyzer": Namespace(sources=(f"{_OURS}.tfprof",), remedy=_PROFILER),
    "tpu": _TPU,
    "tpu.python.ops.tpu_ops": Namespace(_TPU_OPS, _TPU.sources),
    "tpu.python.tpu.async_checkpoint": Namespace(estimator.ASYNC_CHECKPOINT),
    "tpu.python.tpu.bfloat16": Namespace(_TPU_OPS),
    "tpu.python.tpu.device_assignment": Namespace(_DEVICE_ASSIGNMENT),
    "tpu.python.tpu.tpu": Namespace(_TPU_OPS),
    "tpu.python.tpu.tpu_config": Namespace(estimator.TPU_CONFIG),
    "tpu.python.tpu.tpu_estimator": Namespace(estimator.TPU_ESTIMATOR),
    "tpu.python.tpu.tpu_function": Namespace(sources=(PRIVATE + "tpu_function",)),
    "tpu.python.tpu.tpu_optimizer": Namespace(_CROSS_SHARD),
    "training": _TRAINING,
    "training.python.training.evaluation": _EVALUATION,
    "training.python.training.hparam": Namespace(_HPARAMS),
    "training.python.training.training": _TRAINING,
    "util": Namespace(
        taken(V1, "make_ndarray make_tensor_proto") | {"constant_value": f"{V1}.get_static_value"}
    ),
}

NAMESPACES = {f"tensorflow.contrib.{name}": each for name, each in _MODULES.items()}
