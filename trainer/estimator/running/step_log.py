"""The summaries and log lines of a training run."""

import time
from collections.abc import Callable

import tensorflow as tf

from tpu_trainer.bootstrap import options
from tpu_trainer.common.log import step_logger
from tpu_trainer.estimator.graph.scalars import ScalarReader
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.running.events import EventWriter


class StepLog:
    """Reports after the first step, then at the config's intervals."""

    def __init__(
        self,
        config: BaseRunConfig,
        events: EventWriter,
        step: int,
        global_batch_size: int | None,
        new_reader: Callable[[], ScalarReader],
    ) -> None:
        self._for_summaries, self._for_the_log = new_reader(), new_reader()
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
            tags = {value.tag for value in merged.value}
            for tag, value in {"loss": loss, **self._for_summaries.read()}.items():
                if tag not in tags:
                    merged.value.add(tag=tag, simple_value=value)
            self._events.write_serialized(step, merged.SerializeToString())
        if self._log_steps and self.next_log_step is not None and step >= self.next_log_step:
            self.next_log_step = step + self._log_steps
            self._log(step, loss)

    def discount(self, secs: float) -> None:
        """Leaves a pause out of the next speed."""
        if self._last_log is not None:
            self._last_log = self._last_log[0], self._last_log[1] + secs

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
        scalars = self._for_the_log.read()
        training = {f"training_{name}": value for name, value in {"loss": loss, **scalars}.items()}
        options.current().metrics_listener({"global_step": step, **training, **rates})
        shown = "".join(f", {name} = {value:.4g}" for name, value in (scalars | rates).items())
        step_logger.info("loss = %.7g, step = %d%s", loss, step, shown)
