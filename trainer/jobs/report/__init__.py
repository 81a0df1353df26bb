"""One self-contained HTML page about a run."""

from tpu_trainer.jobs.report.page import write_report
from tpu_trainer.jobs.report.scoring import Outcome

__all__ = ["Outcome", "write_report"]
