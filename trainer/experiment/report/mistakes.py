"""The report's part on a classifier's mistakes."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tpu_trainer.experiment.images.outcome import Outcome

_MOST_IN_A_TABLE = 20  # With more classes, the confusion matrix is a picture.
_MOST_IN_A_PICTURE = 1024
_MOST_MISTAKES = 12
_MOST_SCORES = 200


def details(outcome: Outcome, classes: Sequence[str]) -> dict[str, Any]:
    """The values that `mistakes.html` needs."""
    pairs = outcome.confusions()
    present = sorted({label for pair in pairs for label in pair})
    place = {label: index for index, label in enumerate(present[:_MOST_IN_A_PICTURE])}
    counts = np.zeros([len(place)] * 2, int)
    for (actual, predicted), count in pairs.items():
        if actual in place and predicted in place:
            counts[place[actual], place[predicted]] = count
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shaded = (255 - shares[..., None] * [218, 156, 20]).astype(np.uint8)
    scores = outcome.class_scores()
    return {
        "classes": classes,
        "present": list(place),
        "counts": counts.tolist() if len(place) <= _MOST_IN_A_TABLE else None,
        "shares": shares,
        "heat_map": _embedded(shaded, "PNG"),
        "confusions": [(*pair, n) for pair, n in pairs.most_common() if pair[0] != pair[1]][:10],
        "class_scores": scores[:_MOST_SCORES],
        "scores_left_out": max(0, len(scores) - _MOST_SCORES),
        "mistakes": [
            (index, _embedded(picture, "JPEG"))
            for index in outcome.worst_mistakes(_MOST_MISTAKES)
            if (picture := outcome.picture_of(index)) is not None
        ],
    }


def _embedded(pixels: NDArray[np.uint8], kind: str) -> str:
    written = io.BytesIO()
    Image.fromarray(pixels).save(written, kind, quality=85)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(written.getvalue()).decode()}"
