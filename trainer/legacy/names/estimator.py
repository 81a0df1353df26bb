"""`tf.estimator`, under each of its public names, and the modules that lay behind it."""

from tpu_trainer.legacy.names.table import PRIVATE, V1, Names, Namespace, refused, taken

_API = "tpu_trainer.api"
_STOPPING = "tpu_trainer.estimator.early_stopping"

_CANNED = "tpu_trainer.canned"
_CANNED_V1 = f"{_CANNED}.v1"
_ESTIMATORS = " ".join(
    family + kind
    for family in ("Baseline", "DNN", "DNNLinearCombined", "Linear")
    for kind in ("Classifier", "Estimator", "Regressor")
)
_HEADS = taken(
    _CANNED,
    """Head BinaryClassHead MultiClassHead MultiHead MultiLabelHead LogisticRegressionHead
    PoissonRegressionHead RegressionHead""",
)
_PARSING = taken(_CANNED, "classifier_parse_example_spec regressor_parse_example_spec")
_LOGIT_FNS = taken(
    f"{_CANNED}.logit_fns", "call_logit_fn dnn_logit_fn_builder linear_logit_fn_builder"
)
_OTHER_MODELS = refused(
    """BoostedTreesClassifier BoostedTreesEstimator BoostedTreesRegressor
    boosted_trees_classifier_train_in_memory boosted_trees_regressor_train_in_memory""",
    "Boosted trees are out of scope: use TensorFlow Decision Forests, or XGBoost.",
) | refused("KMeans", "k-means is out of scope: use scikit-learn.") | refused(
    "LinearSDCA", "SDCA is out of scope: give the linear estimator optimizer='Ftrl'."
) | refused(
    "RNNClassifier RNNEstimator",
    "The RNN estimators are out of scope: give a Keras RNN to model_to_estimator.",
)  # fmt: skip
# `tf.contrib.estimator`'s.
CANNED = (
    taken(_CANNED_V1, f"{_ESTIMATORS} regression_head poisson_regression_head")
    | {
        "binary_classification_head": f"{_CANNED_V1}:BinaryClassHead",
        "logistic_regression_head": f"{_CANNED_V1}:LogisticRegressionHead",
        "multi_class_head": f"{_CANNED_V1}:MultiClassHead",
        "multi_head": f"{_CANNED_V1}:MultiHead",
        "multi_label_head": f"{_CANNED_V1}:MultiLabelHead",
    }
    | _LOGIT_FNS
    | _OTHER_MODELS
)
_EMBEDDINGS = refused(
    "EmbeddingConfigSpec", "TPU embeddings are out of scope: use tf.nn.embedding_lookup."
)
_HELPERS = "tpu_trainer.legacy.estimator_helpers"
_UTIL = f"{_HELPERS}.util"
_VERSIONS = f"{_HELPERS}.export_versions"
_GC = taken(_VERSIONS, "Path") | {
    f"_{name}": target  # It had no other names for them.
    for name, target in taken(
        _VERSIONS,
        """get_paths largest_export_versions mod_export_version negation
        one_of_every_n_export_versions union""",
    ).items()
}

TPU_CONFIG = taken(_API, "InputPipelineConfig RunConfig TPUConfig")
TPU_ESTIMATOR = (
    taken(_API, "TPUEstimator TPUEstimatorSpec")
    | taken(_UTIL, "ExportSavedModelApiVersion")
    | _EMBEDDINGS
)
ASYNC_CHECKPOINT = taken("tpu_trainer.legacy.contrib.tpu", "AsyncCheckpointSaverHook")
EARLY_STOPPING = taken(
    _STOPPING,
    """make_early_stopping_hook stop_if_higher_hook stop_if_lower_hook stop_if_no_decrease_hook
    stop_if_no_increase_hook read_eval_metrics""",
)
EXTENDERS = taken(_API, "add_metrics")
EVALUATING_HOOKS = taken(_API, "InMemoryEvaluatorHook") | taken(
    _UTIL, "make_stop_at_checkpoint_step_hook"
)

_ESTIMATOR = taken(_API, "Estimator WarmStartSettings") | taken(f"{V1}.train", "VocabInfo")
_MODEL_FN = taken(_API, "EstimatorSpec ModeKeys")
_RUN_CONFIG: Names = {"RunConfig": f"{_API}:BaseRunConfig"}
_TRAINING = taken(_API, "EvalSpec TrainSpec train_and_evaluate")
_EXPORTERS = taken(_API, "BestExporter Exporter FinalExporter LatestExporter")
_HOOKS = taken(
    f"{V1}.train",
    """CheckpointSaverHook CheckpointSaverListener FeedFnHook FinalOpsHook GlobalStepWaiterHook
    LoggingTensorHook NanLossDuringTrainingError NanTensorHook ProfilerHook SecondOrStepTimer
    SessionRunArgs SessionRunContext SessionRunHook SessionRunValues StepCounterHook
    StopAtStepHook SummarySaverHook""",
)
_RECEIVERS = "tpu_trainer.estimator.export"
_EXPORT = Namespace(sources=(_RECEIVERS,))
_EXPORT_LIB = Namespace(sources=(_RECEIVERS, PRIVATE + "export_output", PRIVATE + "export_utils"))
_SUPERVISED_EXPORT = taken(_RECEIVERS, "build_raw_supervised_input_receiver_fn")
_INPUTS = Namespace(taken("tpu_trainer.estimator.array_input", "numpy_input_fn pandas_input_fn"))
_COMMON = (
    _ESTIMATOR | _MODEL_FN | _RUN_CONFIG | _TRAINING | _EXPORTERS | _HOOKS | EXTENDERS
    | _HEADS | _PARSING | _OTHER_MODELS | taken(_API, "TPUEstimatorSpec")
)  # fmt: skip
_EVERYTHING = Namespace(_COMMON | taken(_CANNED, _ESTIMATORS))
_EVERYTHING_V1 = Namespace(_COMMON | taken(_CANNED_V1, _ESTIMATORS))

_PUBLIC = {
    ".experimental": Namespace(
        EARLY_STOPPING | EVALUATING_HOOKS | _LOGIT_FNS | _OTHER_MODELS | _SUPERVISED_EXPORT
    ),
    ".export": _EXPORT,
    ".inputs": _INPUTS,
    ".tpu": Namespace(TPU_CONFIG | TPU_ESTIMATOR),
    ".tpu.experimental": Namespace(_EMBEDDINGS),
}

# In the original's own modules a plain name is TensorFlow 1's form.
_BOTH_FORMS = taken(_CANNED_V1, _ESTIMATORS) | {
    f"{name}V2": target for name, target in taken(_CANNED, _ESTIMATORS).items()
}
_CANNED_MODULES = {
    ".canned": Namespace(remedy="Only the linear, DNN and baseline estimators are supported."),
    **{
        f".canned.{module}": Namespace(_BOTH_FORMS | _LOGIT_FNS | _OTHER_MODELS)
        for module in ("baseline", "dnn", "dnn_linear_combined", "linear")
    },
    # Programs had no other way to make a head for TensorFlow 1's DNNEstimator.
    ".canned.head": Namespace(
        {
            "_binary_logistic_head_with_sigmoid_cross_entropy_loss": (
                f"{_CANNED_V1}:summing_binary_head"
            ),
            "_multi_class_head_with_softmax_cross_entropy_loss": (
                f"{_CANNED_V1}:summing_multi_class_head"
            ),
            "_regression_head": f"{_CANNED_V1}:summing_regression_head",
            "_Head": "tpu_trainer.legacy.estimator_helpers.head:HeadV1",
        },
        remedy="Use the heads of tf.estimator.",
    ),
    ".canned.metric_keys": Namespace(taken(_CANNED, "MetricKeys")),
    ".canned.optimizers": Namespace(
        taken(f"{_HELPERS}.optimizers", "get_optimizer_instance get_optimizer_instance_v2")
    ),
    ".canned.parsing_utils": Namespace(
        _PARSING | {f"{name}_v2": target for name, target in _PARSING.items()}
    ),
    ".canned.prediction_keys": Namespace(taken(_CANNED, "PredictionKeys")),
    **{
        f".head.{module}_head": Namespace(_HEADS, remedy="Use the head's public methods.")
        for module in ("base", "binary_class", "multi", "multi_class", "multi_label", "regression")
    },
    ".keras_lib": Namespace(
        taken(_CANNED, "model_to_estimator")
        | {"FormattedKeyError": f"{_CANNED}.from_keras:MissingKeyError"}
    ),
}

_TPU_MODULES = {
    ".tpu.tpu_config": Namespace(TPU_CONFIG),
    ".tpu.tpu_context": Namespace(taken("tpu_trainer.estimator.graph.context", "TPUContext")),
    ".tpu.tpu_estimator": Namespace(TPU_ESTIMATOR | TPU_CONFIG),
}

_INTERNAL = _TPU_MODULES | {
    **_CANNED_MODULES,
    ".early_stopping": Namespace(EARLY_STOPPING),
    ".estimator": Namespace(
        _ESTIMATOR
        | _MODEL_FN
        | {
            "EstimatorV2": f"{_API}:Estimator",
            "_load_global_step_from_checkpoint_dir": "tpu_trainer.checkpoints:latest_global_step",
        }
    ),
    ".estimator_lib": _EVERYTHING_V1,
    ".export": _EXPORT,
    ".export.export": _EXPORT_LIB,
    ".export.export_lib": _EXPORT_LIB,
    ".export.export_output": Namespace(sources=(PRIVATE + "export_output",)),
    ".exporter": Namespace(_EXPORTERS),
    ".extenders": Namespace(EXTENDERS),
    ".gc": Namespace(_GC),
    ".hooks.basic_session_run_hooks": Namespace(_HOOKS),
    ".hooks.session_run_hook": Namespace(_HOOKS),
    ".hooks.hooks": Namespace(EVALUATING_HOOKS),
    ".inputs.numpy_io": _INPUTS,
    ".inputs.pandas_io": _INPUTS,
    ".mode_keys": Namespace(_MODEL_FN),
    ".model_fn": Namespace(
        _MODEL_FN
        | _LOGIT_FNS
        | taken(_UTIL, "AVERAGE_LOSS_METRIC_KEY LOSS_METRIC_KEY")
        | {"_TPUEstimatorSpec": f"{_API}:TPUEstimatorSpec"}
    ),
    ".run_config": Namespace(_RUN_CONFIG | taken("tpu_trainer.bootstrap.cluster", "TaskType")),
    ".tpu.util": Namespace(
        taken(
            _UTIL,
            """IterationsPerLoopCounter MultiHostDatasetInitializerHook check_positive_integer
            parse_iterations_per_loop""",
        )
    ),
    ".training": Namespace(_TRAINING),
    ".util": Namespace(
        taken(_UTIL, "MultiHostDatasetInitializerHook parse_input_fn_result parse_iterator_result")
        | taken(PRIVATE, "fn_args")
    ),
}

PUBLIC_ROOTS = {
    "tensorflow.estimator": _EVERYTHING,
    "tensorflow.compat.v1.estimator": _EVERYTHING_V1,
    "tensorflow.compat.v2.estimator": _EVERYTHING,
    "tensorflow_estimator.estimator": _EVERYTHING_V1,
}
_INTERNAL_ROOTS = ("tensorflow.python.estimator", "tensorflow_estimator.python.estimator")

NAMESPACES = (
    PUBLIC_ROOTS
    | {root + path: each for root in PUBLIC_ROOTS for path, each in _PUBLIC.items()}
    | {root + path: each for root in _INTERNAL_ROOTS for path, each in _INTERNAL.items()}
    | {"tensorflow.python" + path: each for path, each in _TPU_MODULES.items()}
    | {"tensorflow.python.tpu.async_checkpoint": Namespace(ASYNC_CHECKPOINT)}
)
