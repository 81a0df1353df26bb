"""`tf.estimator`, under each of its public names, and the modules that lay behind it."""

from tpu_trainer.legacy.names.table import PRIVATE, V1, Names, Namespace, refused, taken

_API = "tpu_trainer.api"
_STOPPING = "tpu_trainer.estimator.early_stopping"

CANNED = refused(
    """BaselineClassifier BaselineEstimator BaselineRegressor BoostedTreesClassifier
    BoostedTreesEstimator BoostedTreesRegressor DNNClassifier DNNEstimator DNNRegressor
    DNNLinearCombinedClassifier DNNLinearCombinedEstimator DNNLinearCombinedRegressor KMeans
    LinearClassifier LinearEstimator LinearRegressor LinearSDCA RNNClassifier RNNEstimator
    classifier_parse_example_spec regressor_parse_example_spec dnn_logit_fn_builder
    linear_logit_fn_builder call_logit_fn""",
    "Canned estimators are out of scope: write a model_fn, or use Keras.",
) | refused(
    """Head BinaryClassHead MultiClassHead MultiHead MultiLabelHead LogisticRegressionHead
    PoissonRegressionHead RegressionHead""",
    "Heads belong to the canned estimators: compute the loss and metrics in model_fn.",
)
_EMBEDDINGS = refused(
    "EmbeddingConfigSpec", "TPU embeddings are out of scope: use tf.nn.embedding_lookup."
)
_SUPERVISED_EXPORT = refused(
    "EvalOutput SupervisedInputReceiver build_raw_supervised_input_receiver_fn",
    "Only prediction can be exported: use export_saved_model with a ServingInputReceiver.",
)

TPU_CONFIG = taken(_API, "InputPipelineConfig RunConfig TPUConfig")
TPU_ESTIMATOR = taken(_API, "TPUEstimator TPUEstimatorSpec") | _EMBEDDINGS
ASYNC_CHECKPOINT = taken("tpu_trainer.legacy.contrib.tpu", "AsyncCheckpointSaverHook")
EARLY_STOPPING = taken(
    _STOPPING,
    """make_early_stopping_hook stop_if_higher_hook stop_if_lower_hook stop_if_no_decrease_hook
    stop_if_no_increase_hook read_eval_metrics""",
)
EXTENDERS = taken(_API, "add_metrics")
EVALUATING_HOOKS = taken(_API, "InMemoryEvaluatorHook")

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
_EXPORT = Namespace(_SUPERVISED_EXPORT, sources=("tpu_trainer.estimator.export",))
_INPUTS = Namespace(taken("tpu_trainer.estimator.array_input", "numpy_input_fn pandas_input_fn"))
_EVERYTHING = Namespace(
    _ESTIMATOR | _MODEL_FN | _RUN_CONFIG | _TRAINING | _EXPORTERS | _HOOKS | EXTENDERS | CANNED
    | taken(_API, "TPUEstimatorSpec")
)  # fmt: skip

_PUBLIC = {
    "": _EVERYTHING,
    ".experimental": Namespace(EARLY_STOPPING | EVALUATING_HOOKS | CANNED | _SUPERVISED_EXPORT),
    ".export": _EXPORT,
    ".inputs": _INPUTS,
    ".tpu": Namespace(TPU_CONFIG | TPU_ESTIMATOR),
    ".tpu.experimental": Namespace(_EMBEDDINGS),
}

_TPU_MODULES = {
    ".tpu.tpu_config": Namespace(TPU_CONFIG),
    ".tpu.tpu_context": Namespace(taken("tpu_trainer.estimator.graph.context", "TPUContext")),
    ".tpu.tpu_estimator": Namespace(TPU_ESTIMATOR | TPU_CONFIG),
}

_INTERNAL = _TPU_MODULES | {
    ".canned": Namespace(remedy="Canned estimators are out of scope: write a model_fn."),
    ".early_stopping": Namespace(EARLY_STOPPING),
    ".estimator": Namespace(
        _ESTIMATOR
        | _MODEL_FN
        | {
            "EstimatorV2": f"{_API}:Estimator",
            "_load_global_step_from_checkpoint_dir": "tpu_trainer.checkpoints:latest_global_step",
        }
    ),
    ".estimator_lib": _EVERYTHING,
    ".export": _EXPORT,
    ".export.export": _EXPORT,
    ".export.export_lib": _EXPORT,
    ".export.export_output": Namespace(sources=(PRIVATE + "export_output",)),
    ".exporter": Namespace(_EXPORTERS),
    ".extenders": Namespace(EXTENDERS),
    ".hooks.hooks": Namespace(EVALUATING_HOOKS),
    ".inputs.numpy_io": _INPUTS,
    ".inputs.pandas_io": _INPUTS,
    ".keras_lib": Namespace(remedy="Call the Keras model in a model_fn, or use its own fit."),
    ".mode_keys": Namespace(_MODEL_FN),
    ".model_fn": Namespace(_MODEL_FN | {"_TPUEstimatorSpec": f"{_API}:TPUEstimatorSpec"}),
    ".run_config": Namespace(_RUN_CONFIG),
    ".training": Namespace(_TRAINING),
}

PUBLIC_ROOTS = (
    "tensorflow.estimator",
    "tensorflow.compat.v1.estimator",
    "tensorflow.compat.v2.estimator",
    "tensorflow_estimator.estimator",
)
_INTERNAL_ROOTS = ("tensorflow.python.estimator", "tensorflow_estimator.python.estimator")

NAMESPACES = (
    {root + path: each for root in PUBLIC_ROOTS for path, each in _PUBLIC.items()}
    | {root + path: each for root in _INTERNAL_ROOTS for path, each in _INTERNAL.items()}
    | {"tensorflow.python" + path: each for path, each in _TPU_MODULES.items()}
    | {"tensorflow.python.tpu.async_checkpoint": Namespace(ASYNC_CHECKPOINT)}
)
