"""The summaries and log lines of a training run."""

import time

import tensorflow as tf

from tpu_trainer.common.announcing import announce
from tpu_trainer.common.log import step_logger
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.running.events import EventWriter


class Reporter:
    """Reports after the first step, then at the config's intervals."""

    def __init__(
        self, config: BaseRunConfig, events: EventWriter, step: int, global_batch_size: int | None
    ) -> None:
        self._events = events
        self._global_batch_size = global_batch_size
        self._summary_steps = config.save_summary_steps
        self._log_steps = config.log_step_count_steps
        self.next_summary_step = step + 1 if self._summary_steps else None
        self.next_log_step = step + 1 if self._log_steps else None
        self._last_log: tuple[int, float] | None = None

    def summary_is_due(self, step: int) -> bool:
        return self.next_summary_step is not None and step >= self.next_summary_step

    def after_round(self, step: int, loss: float, summary: bytes | None) -> None:
        if self._summary_steps and self.summary_is_due(step):
            self.next_summary_step = step + self._summary_steps
            merged = tf.compat.v1.Summary.FromString(summary or b"")
            if not any(value.tag == "loss" for value in merged.value):
                merged.value.add(tag="loss", simple_value=loss)
            self._events.write_serialized(step, merged.SerializeToString())
        if self._log_steps and self.next_log_step is not None and step >= self.next_log_step:
            self.next_log_step = step + self._log_steps
            self._log(step, loss)

    def _log(self, step: int, loss: float) -> None:
        now, rates = time.perf_counter(), {}
        if self._last_log is not None:
            last_step, then = self._last_log
            rates["global_step/sec"] = (step - last_step) / (now - then)
            if self._global_batch_size:
                rates["examples/sec"] = rates["global_step/sec"] * self._global_batch_size
            if self._summary_steps:
                self._events.write(step, rates)
        self._last_log = step, now
        announce({"global_step": step, "training_loss": loss, **rates})
        shown = "".join(f", {name} = {rate:.4g}" for name, rate in rates.items())
        step_logger.info("loss = %.7g, step = %d%s", loss, step, shown)
