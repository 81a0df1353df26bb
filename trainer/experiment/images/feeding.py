"""Decides how each split reaches the model: from memory, as cached features, or streamed."""

import functools

from tpu_trainer.common.log import logger
from tpu_trainer.experiment.images.image_set import ImageSet
from tpu_trainer.experiment.run import Run
from tpu_trainer.input import batches, streaming, tables
from tpu_trainer.input.examples import Examples
from tpu_trainer.models.backbones import embeddings


class Feeding:
    def __init__(self, run: Run, images: ImageSet, checkpoint: str | None) -> None:
        """A run that trains needs the trainer's lease. `checkpoint` gives the features."""
        self._run, self._frame, self._checkpoint = run, images.frame, checkpoint
        gigabytes = run.config.memory_gb
        self._budget = gigabytes * 1e9 if gigabytes else tables.usual_memory_budget()

    def table(
        self, examples: Examples, as_features: bool = True, is_urgent: bool = False
    ) -> tables.Table | None:
        """None for records that TensorFlow is to read itself. `is_urgent` if every start waits."""
        run = self._run
        if run.placement.is_remote and streaming.can_stream(examples):
            return None
        if as_features and self.has_features(len(examples)):
            features = self._features
            if run.workers.count > 1:  # The others then find them in the folder.
                run.workers.broadcast_from_chief(lambda: bool(features.table(examples)))
            return features.table(examples)
        if is_urgent and not run.config.memory_gb and streaming.is_better_streamed(examples):
            logger.info("Streaming these records, which are slow to load. --memory_gb holds them.")
            return None
        if len(examples) * 3 * self._frame.size**2 <= self._budget:
            return tables.load(examples, self._frame)
        logger.info("Streaming %s images, which --memory_gb does not hold.", f"{len(examples):,}")
        return None if streaming.can_stream(examples) else tables.OnDemand(examples, self._frame)

    def scoring_input_fn(self, examples: Examples, table: tables.Table | None) -> batches.InputFn:
        if table is None:
            return streaming.evaluation_input_fn(examples, self._frame)
        return batches.evaluation_input_fn(table)

    def has_features(self, count: int) -> bool:
        run, fits = self._run, count * embeddings.USUAL_BYTES <= self._budget
        return run.settings.is_frozen and fits and not run.placement.is_remote

    @functools.cached_property
    def _features(self) -> embeddings.EmbeddingCache:
        run = self._run
        if run.trains:
            embeddings.save_backbone(run.estimator, self._frame, [run.summary])
        estimator = run.variant(model_fn=embeddings.model_fn)
        may_write = run.trains and run.workers.is_chief
        return embeddings.EmbeddingCache(estimator, self._frame, may_write, self._checkpoint)
