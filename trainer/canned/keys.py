"""The names under which heads report their metrics and predictions."""

from typing import Final


class MetricKeys:
    """The keys of `evaluate`'s result. A named head adds `/` and its name to each."""

    LOSS: Final = "loss"
    LOSS_MEAN: Final = "average_loss"
    LOSS_REGULARIZATION: Final = "regularization_loss"
    ACCURACY: Final = "accuracy"
    ACCURACY_BASELINE: Final = "accuracy_baseline"
    PRECISION: Final = "precision"
    RECALL: Final = "recall"
    AUC: Final = "auc"
    AUC_PR: Final = "auc_precision_recall"
    LABEL_MEAN: Final = "label/mean"
    PREDICTION_MEAN: Final = "prediction/mean"

    # Formats, for a threshold, a class's index or a class's name.
    ACCURACY_AT_THRESHOLD: Final = "accuracy/positive_threshold_%g"
    PRECISION_AT_THRESHOLD: Final = "precision/positive_threshold_%g"
    RECALL_AT_THRESHOLD: Final = "recall/positive_threshold_%g"
    PRECISION_AT_RECALL: Final = "precision_at_recall_%g"
    RECALL_AT_PRECISION: Final = "recall_at_precision_%g"
    SENSITIVITY_AT_SPECIFICITY: Final = "sensitivity_at_specificity_%g"
    SPECIFICITY_AT_SENSITIVITY: Final = "specificity_at_sensitivity_%g"
    PROBABILITY_MEAN_AT_CLASS: Final = "probability_mean/class%d"
    AUC_AT_CLASS: Final = "auc/class%d"
    AUC_PR_AT_CLASS: Final = "auc_precision_recall/class%d"
    PROBABILITY_MEAN_AT_NAME: Final = "probability_mean/%s"
    AUC_AT_NAME: Final = "auc/%s"
    AUC_PR_AT_NAME: Final = "auc_precision_recall/%s"


class PredictionKeys:
    """The keys of what `predict` yields, and of the `predict` serving signature."""

    LOGITS: Final = "logits"
    LOGISTIC: Final = "logistic"
    PROBABILITIES: Final = "probabilities"
    CLASS_IDS: Final = "class_ids"
    CLASSES: Final = "classes"
    ALL_CLASS_IDS: Final = "all_class_ids"
    ALL_CLASSES: Final = "all_classes"
    PREDICTIONS: Final = "predictions"
    TOP_K: Final = "top_k"
