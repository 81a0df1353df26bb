"""An image recipe's `Inputs`: the splits of `--data_dir`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpu_trainer import checkpoints
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.estimator.sidecar.results import Line, Results
from tpu_trainer.experiment import schedule
from tpu_trainer.experiment.images.feeding import Feeding
from tpu_trainer.experiment.images.image_set import ImageSet
from tpu_trainer.experiment.images.outcome import Outcome
from tpu_trainer.experiment.inputs import Inputs, OwnInputs, Predictions
from tpu_trainer.experiment.run import Run
from tpu_trainer.input import batches, decoding, serving, streaming, tables
from tpu_trainer.input.examples import Example, Examples, Pixels, labels_of, reading_order, take
from tpu_trainer.input.fingerprints import fingerprint
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources import find_source, unlabelled
from tpu_trainer.input.splits import Splits

Classified = Iterator[tuple[Example, NDArray[Any]]]  # With each class's probability.

_SPLITS = ("train_split", "eval_split", "test_split")
_PICTURE = Framing(160)


def inputs_of(run: Run, checkpoint: str | None = None) -> Inputs:
    """For any recipe. `checkpoint` is the one that the command is about, if not the latest."""
    return ImageInputs(run, run.images, checkpoint) if run.images else OwnInputs(run)


class ImageInputs(Inputs):
    tflite_signature = serving.PIXELS_SIGNATURE

    def __init__(self, run: Run, images: ImageSet, checkpoint: str | None) -> None:
        self._run, self._config, self._images = run, run.config, images
        self._feeding = Feeding(run, images, checkpoint)

    def for_training(self) -> batches.InputFn:
        run, config, images = self._run, self._config, self._images
        examples = images.splits.training
        logger.info(
            "Training %s to step %s at batch %d, on %s images of %d classes from %s.",
            *(run.settings.source.short_name, f"{run.train_steps:,}", run.batch_sizes.train),
            *(f"{len(examples):,}", len(images.classes), images.splits.source.location),
        )
        changes = None
        if config.augment_data:
            changes = run.settings.needed("augmentation", "--augment_data")(run.estimator.params)
        table = self._feeding.table(examples, as_features=not changes, is_urgent=True)
        if table is None:
            return streaming.training_input_fn(examples, images.frame, changes, config.seed)
        if lost := np.setdiff1d(labels_of(examples), table.labels).tolist():
            names = some_of([repr(images.classes[label]) for label in lost], 10)
            logger.warning("No training image can be decoded in these classes: %s", names)
        return batches.training_input_fn(table, changes, config.seed)

    def check_evaluation(self) -> None:
        self._images.splits.check()

    def for_evaluation(self) -> batches.InputFn:
        examples = self._evaluation_examples
        is_restart = self._run.trains and self._run.settings.earlier
        has_features = self._feeding.has_features(len(examples))
        if is_restart and streaming.can_stream(examples) and not has_features:
            # The first step does not wait for these, which the first start has checked.
            return lambda params: self._evaluation_input_fn(params)
        return self._evaluation_input_fn

    def for_the_test(self, split: str | None = None) -> batches.InputFn | None:
        splits = self._images.splits
        examples = Splits(splits.source, test_split=split).test if split else splits.test
        if not examples:
            return None
        examples = self._for_a_smoke_test(examples)
        return self._feeding.scoring_input_fn(examples, self._feeding.table(examples))

    @property
    def evaluation_fingerprint(self) -> str:
        return self._fingerprint

    def evaluation_name(self) -> str | None:
        name, splits = self._fingerprint[:8], self._images.splits
        if self._is_the_runs_own():
            return None
        if splits.is_held_out:
            logger.warning(
                "Scoring only the part of %s that training would hold out. --eval_split=train "
                "scores all of it.",
                splits.source.location,
            )
        return name

    def predict(self, paths: Sequence[str], checkpoint: str) -> Predictions:
        examples = unlabelled.examples_at(paths) if paths else self._test_images()
        rows = (self._row(*each) for each in self._classify(examples, checkpoint))
        headings = [f"probability_{name}" for name in self._images.classes]
        return Predictions(rows, len(examples), {"probabilities": headings})

    def receiver_fn(self) -> Callable[[], Any]:
        return serving.encoded_images_receiver_fn(self._images.frame, self._images.classes)

    def assets(self) -> dict[str, str]:
        return {"labels.txt": "".join(f"{name}\n" for name in self._images.classes)}

    def outcome(self, checkpoint: str | None) -> Outcome | None:
        config = self._config
        is_inherited = config.data_dir and "data_dir" not in config.given
        if is_inherited and not storage.exists(str(config.data_dir)):
            logger.warning("%s is not here, so the page lacks the mistakes.", config.data_dir)
            return None
        rows = [(e, p.argmax(), p.max(), p[e.label]) for e, p in self._classify_eval(checkpoint)]
        examples, predicted, confidence, of_the_label = zip(*rows, strict=True)

        def picture_of(index: int) -> Pixels | None:
            (image,) = decoding.decode_all([examples[index]], _PICTURE)
            return None if isinstance(image, Exception) else image

        return Outcome(
            checkpoints.global_step_of(checkpoint),
            ", ".join(filter(None, [self._images.splits.source.location, config.eval_split])),
            [each.id or each.name for each in examples],
            np.array([each.label for each in examples]),
            np.array(predicted),
            np.array(confidence),
            np.array(of_the_label),
            picture_of,
        )

    # Which evaluation this is.

    @functools.cached_property
    def _fingerprint(self) -> str:
        now = self._fingerprint_of(self._evaluation_examples)
        self._warn_if_held_out_anew(now)
        return now

    def _fingerprint_of(self, examples: Examples) -> str:
        """Of all that decides a score, but for the weights and the device's rounding."""
        settings = [labels_of(examples).tolist(), repr(self._images.frame), self._config.precision]
        return fingerprint(examples, settings)[:16]

    def _warn_if_held_out_anew(self, now: str) -> None:
        is_a_slice = self._images.splits.is_held_out or "[" in (self._config.eval_split or "")
        if not is_a_slice or self._run.settings.changes_to_scoring():
            return
        if any(line.get("input", now) != now for line in self._stored_scores()[-1:]):
            logger.warning(
                "The images have changed, and with them the part that is held out. It may now "
                "have some that were trained on, which makes scores too good. Give the data a "
                "validation folder, or use a new --model_dir."
            )

    def _is_the_runs_own(self) -> bool:
        changed, earlier = self._run.settings.changes_to_scoring(), self._run.settings.earlier_flags
        if not changed:
            return True
        lines = self._stored_scores()
        if lines and "input" in lines[-1]:
            return bool(lines[-1]["input"] == self._fingerprint)
        data_dir, images = earlier.get("data_dir"), self._images
        if not data_dir or changed - {"data_dir", "dataset", *_SPLITS}:
            return False
        if not storage.exists(data_dir):  # It has moved, or this machine mounts it elsewhere.
            return changed == {"data_dir"} and not lines
        try:
            source = find_source(
                data_dir, earlier.get("dataset"), images.record_index, images.rules
            )
            own = Splits(source, *map(earlier.get, _SPLITS)).evaluation if source else None
        except UsageError:
            return False
        return own is not None and self._fingerprint_of(own) == self._fingerprint

    def _stored_scores(self) -> list[Line]:
        return Results(self._run.estimator.eval_dir()).lines()

    # Scoring and classifying.

    @functools.cached_property
    def _evaluation_examples(self) -> Examples:
        return self._for_a_smoke_test(self._images.splits.evaluation)

    @functools.cached_property
    def _evaluation_table(self) -> tables.Table | None:
        return self._feeding.table(self._evaluation_examples)

    @functools.cached_property
    def _evaluation_input_fn(self) -> batches.InputFn:
        return self._feeding.scoring_input_fn(self._evaluation_examples, self._evaluation_table)

    def _for_a_smoke_test(self, examples: Examples) -> Examples:
        most = schedule.SMOKE_TEST_STEPS * self._run.batch_sizes.eval
        if self._config.smoke_test and len(examples) > most:
            return take(examples, np.arange(most) * len(examples) // most)
        return examples

    def _test_images(self) -> Examples:
        config, images = self._config, self._images
        if config.given & {"test_split", "eval_split"}:
            return images.splits.test or images.splits.evaluation
        if config.data_dir and "data_dir" in config.given:
            # Other data need not have the run's classes, or any.
            source = find_source(config.data_dir, config.dataset, images.record_index)
            if source and source.unlabelled:
                return source.unlabelled()
            if source is None or not (config.test_split or source.splits.keys() - {"train"}):
                return unlabelled.examples_at([config.data_dir])
        if images.splits.source.unlabelled:
            return images.splits.source.unlabelled()
        return images.splits.test or images.splits.evaluation

    def _row(self, example: Example, probabilities: NDArray[Any]) -> dict[str, Any]:
        label = int(probabilities.argmax())
        name = self._images.classes[label]
        row: dict[str, Any] = {
            "image_id": example.id or example.name,
            "label": name if self._images.labels_are_names else label,
        }
        if self._config.class_names:
            row["class_name"] = name
        if self._config.probabilities:
            row["probabilities"] = [float(f"{each:.7g}") for each in probabilities]
        return row

    def _classify(self, examples: Examples, checkpoint: str | None) -> Classified:
        """In order, less those that cannot be decoded."""
        given: list[int] = []
        input_fn = batches.prediction_input_fn(examples, self._images.frame, given.append)
        for index, probabilities in enumerate(self._probabilities(input_fn, checkpoint)):
            yield examples[given[index]], probabilities

    def _classify_eval(self, checkpoint: str | None) -> Classified:
        table = self._evaluation_table
        if not isinstance(table, tables.InMemory):
            examples = self._evaluation_examples
            return self._classify(take(examples, reading_order(examples)), checkpoint)
        padded = list(self._probabilities(batches.evaluation_input_fn(table), checkpoint))
        return zip(table.examples, padded, strict=False)

    def _probabilities(self, input_fn: batches.InputFn, checkpoint: str | None) -> Iterator[Any]:
        predictions = self._run.estimator.predict(input_fn, ["probabilities"], None, checkpoint)
        return (np.asarray(each["probabilities"]) for each in predictions)
