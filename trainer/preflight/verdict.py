"""The result of a preflight, as text and as JSON."""

import dataclasses
from typing import Any

from tpu_trainer.preflight.accelerators import Accelerator
from tpu_trainer.preflight.compiler import Compiled


@dataclasses.dataclass
class Verdict:
    accelerator: Accelerator
    mode: str
    batch_size: int
    compiled: Compiled | None = None
    # If it cannot compile: why, which op, and the user's line.
    problem: str | None = None
    op: str | None = None
    place: str | None = None
    # If no problem was found but the compiler was not run: why, and whether XLA lowered the step.
    not_checked: str | None = None
    lowered: bool = False
    largest_batch: int | None = None
    advice: list[str] = dataclasses.field(default_factory=list)

    @property
    def fits(self) -> bool | None:
        """Whether the step compiles and fits in memory, or None if that was not checked."""
        if self.not_checked:
            return None
        return self.compiled is not None and self.compiled.usable_bytes is None

    @property
    def least_step_secs(self) -> float | None:
        found = self.compiled
        if found is None or found.flops is None or found.bytes_moved is None:
            return None
        return self.accelerator.least_step_secs(found.flops, found.bytes_moved)

    def as_json(self) -> dict[str, Any]:
        figures = ("hbm_bytes", "flops", "bytes_moved")
        return {
            "fits": self.fits,
            "accelerator": self.accelerator.name,
            "mode": self.mode,
            "batch_size": self.batch_size,
            **{name: getattr(self.compiled, name, None) for name in figures},
            "hbm_capacity_bytes": self.accelerator.memory_bytes,
            "least_step_secs": self.least_step_secs,
            "largest_batch": self.largest_batch,
            "problem": self.problem and " ".join(filter(None, [self.op, self.problem])),
            "not_checked": self.not_checked,
            "advice": self.advice,
        }

    def as_text(self) -> str:
        tpu = self.accelerator
        outcome = "fits" if self.fits else "does not fit" if self.compiled else "does not compile"
        if self.not_checked:
            outcome = "may or may not fit"
        hosts = f" on {tpu.hosts} hosts" if tpu.hosts > 1 else ""
        cores = "1 core" if tpu.cores == 1 else f"{tpu.cores} cores"
        rows = [
            ("Op", self.op),
            ("Problem", self.problem),
            ("Made at", self.place),
            *self._figures(),
            *(("Advice", each) for each in self.advice),
        ]
        return "\n".join(
            [
                f"The {self.mode} step at batch {self.batch_size:,} {outcome} on {tpu.name} "
                f"({cores}{hosts}).",
                *(f"  {label + ':':<15}{text}" for label, text in rows if text),
            ]
        )

    def _figures(self) -> list[tuple[str, str]]:
        found, rows = self.compiled, []
        if self.not_checked:
            lowers = ", and XLA lowers the step" if self.lowered else ""
            return [
                ("Checked", f"No op, input or shape is one that a TPU is known to refuse{lowers}."),
                (
                    "Not checked",
                    "Memory, the largest batch, and what the TPU compiler would say.",
                ),
                ("Because", self.not_checked),
            ]
        if found is None:
            return []
        has = _size(found.usable_bytes or self.accelerator.memory_bytes)
        memory = f"about {_size(found.hbm_bytes)} of a core's {has}"
        if found.resident_bytes is not None:
            memory += f", {_size(found.resident_bytes)} of it variables and the batch"
        rows.append(("Memory", memory))
        if found.flops is not None and found.bytes_moved is not None:
            work = f"{found.flops / 1e9:,.2f} GFLOP and {_size(found.bytes_moved)} moved, per core"
            time = f"at least {(self.least_step_secs or 0) * 1000:,.3g} ms"
            rows += [("Work", work), ("Step time", f"{time} (an estimate, from published peaks)")]
        if self.largest_batch is not None:
            rows.append(("Largest batch", f"{self.largest_batch or 'none'}"))
        elif not self.fits:
            rows.append(("Remedy", "Lower the batch size; --largest_batch finds one that fits."))
        return rows


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
