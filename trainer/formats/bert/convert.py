"""`convert_bert`."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Mapping

import numpy as np

from tpu_trainer.common import hugging_face
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.formats import new_files
from tpu_trainer.formats.bert import checkpoint, reference, variables, vocabulary, weights
from tpu_trainer.formats.bert.config import BertConfig, has_exact_gelu

_CHECKPOINT, _CONFIG, _VOCABULARY = "bert_model.ckpt", "bert_config.json", "vocab.txt"
_FILES = (_CONFIG, _VOCABULARY, f"{_CHECKPOINT}.data-00000-of-00001", f"{_CHECKPOINT}.index")
# Of an output's largest value. Rounding gives about 1e-6, and a misplaced weight about 1.
_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class BertConversion:
    """What `convert_bert` wrote. The first four fields are flags of Google's scripts.

    Attributes:
        init_checkpoint: The checkpoint's prefix.
        bert_config_file: The path of `bert_config.json`.
        vocab_file: The path of `vocab.txt`.
        do_lower_case: Whether the model was trained on lower-case text.
        parts: What the checkpoint has: `encoder`, and any of `pooler`, `classifier`, `masked_lm`,
            `next_sentence` and `squad`.
        labels: The classifier's, in the order of its outputs. Empty if there is none.
        largest_difference: Between any output of the checkpoint and of the source's weights, on
            sample inputs, with the same activation on both sides.
        gelu_difference: The same, with the exact GELU on the source's side. Google's code
            approximates it. None if the source does not ask for it.
    """

    init_checkpoint: str
    bert_config_file: str
    vocab_file: str
    do_lower_case: bool
    parts: list[str]
    labels: list[str]
    largest_difference: float
    gelu_difference: float | None


def convert_bert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    keep_classifier: bool = True,
) -> BertConversion:
    """Writes a Hugging Face BERT as the files that the scripts of google-research/bert load.

    Example:
        made = convert_bert("google-bert/bert-base-uncased", "bert")
        print(made.init_checkpoint, made.do_lower_case)

    Args:
        source: A local folder with safetensors weights, or `owner/name` on the hub.
        destination: A folder, which may be in a bucket. It must not have any of the files yet.
        keep_classifier: Whether to keep a fine-tuned classifier. With it, run_classifier.py loads
            the checkpoint only for a task with as many labels.

    Raises:
        UsageError: If Google's code cannot run the model as it was trained, or a name is taken.
    """
    files, folder = _files_of(os.fspath(source)), os.fspath(destination)
    new_files.check_free(folder, _FILES)  # Before any download.
    given = files.read_json("config.json")
    config = BertConfig.from_hugging_face(given, files.source)
    words = vocabulary.read(files, config.vocab_size)
    original = weights.read(files)
    labels = variables.classifier_labels(given) if keep_classifier else []
    converted = variables.rename(original, config, labels, files.source)

    batch = reference.Batch.sample(config, first_token=words.tokens.index("[CLS]"))
    with new_files.drafting(folder, _FILES) as draft:
        entries = json.dumps(dataclasses.asdict(config), indent=2, sort_keys=True)
        pathlib.Path(draft, _CONFIG).write_bytes(f"{entries}\n".encode())
        pathlib.Path(draft, _VOCABULARY).write_bytes(words.text().encode())
        checkpoint.write(os.path.join(draft, _CHECKPOINT), converted.values)
        found = checkpoint.outputs(os.path.join(draft, _CHECKPOINT), config, converted.parts, batch)
        expected = reference.outputs(original, config, converted.parts, batch, config.hidden_act)
        _check_outputs(found, expected, files.source)

    gelu_difference = None
    if has_exact_gelu(given):
        exact = reference.outputs(original, config, converted.parts, batch, reference.EXACT_GELU)
        gelu_difference = max(_differences(found, exact).values())
    conversion = BertConversion(
        init_checkpoint=os.path.join(folder, _CHECKPOINT),
        bert_config_file=os.path.join(folder, _CONFIG),
        vocab_file=os.path.join(folder, _VOCABULARY),
        do_lower_case=words.do_lower_case,
        parts=converted.parts,
        labels=labels,
        largest_difference=max(_differences(found, expected).values()),
        gelu_difference=gelu_difference,
    )
    _explain(conversion, converted.left_out)
    return conversion


def _files_of(source: str) -> hugging_face.ModelFiles:
    if os.path.isdir(source):
        return hugging_face.ModelFiles(os.path.abspath(source), "the source")
    if hugging_face.is_hub_name(source):
        return hugging_face.ModelFiles(source, "the source")
    raise UsageError(
        "The source must be a local folder that holds a Hugging Face model, or owner/name on the "
        f"hub, such as google-bert/bert-base-uncased; received {source!r}. Check the path."
    )


def _differences(
    found: Mapping[str, reference.Array], expected: Mapping[str, reference.Array]
) -> dict[str, float]:
    return {part: float(np.abs(found[part] - expected[part]).max()) for part in expected}


def _check_outputs(
    found: Mapping[str, reference.Array], expected: Mapping[str, reference.Array], source: str
) -> None:
    for part, difference in _differences(found, expected).items():
        if not difference <= _TOLERANCE * max(1, np.abs(expected[part]).max()):
            raise TrainerError(
                f"The checkpoint must give the outputs that {source} does; those of its {part} "
                f"differ by {difference:.2g}, so nothing was written. Please report this."
            )


def _explain(conversion: BertConversion, left_out: list[str]) -> None:
    logger.info(
        "Wrote %s, with: %s. Its outputs are within %.1e of the source's.",
        conversion.init_checkpoint,
        ", ".join(conversion.parts),
        conversion.largest_difference,
    )
    if conversion.gelu_difference is not None:
        logger.info(
            "Google's code approximates the source's GELU, which moves them by up to %.1e.",
            conversion.gelu_difference,
        )
    if left_out:
        logger.warning("Left out of the checkpoint: %s.", some_of(left_out, 6))
    if variables.POOLER not in conversion.parts:
        logger.warning("The source has no pooler, so run_classifier.py starts with a random one.")
    if conversion.labels:
        logger.info(
            "The classifier is for a task with these %d labels, in this order: %s. For another "
            "task, convert with --keep_classifier=false.",
            len(conversion.labels),
            some_of(conversion.labels, 20),
        )
    logger.info(
        "Give Google's scripts: --init_checkpoint=%s --bert_config_file=%s --vocab_file=%s "
        "--do_lower_case=%s",
        conversion.init_checkpoint,
        conversion.bert_config_file,
        conversion.vocab_file,
        conversion.do_lower_case,
    )
