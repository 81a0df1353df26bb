"""Adds checkpoints to a folder and deletes old ones, so that a crash at any point loses nothing.

While a checkpoint is being written or deleted, a marker file names it. The next trainer can then
tell a crash's leftovers, which it removes, from a corrupted checkpoint, which it keeps.

Only checkpoints in the state file expire, and they are deleted only if unchanged since we wrote
them.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future

from tpu_trainer.checkpoints import bundle, latest, provenance, resume_state, state_file
from tpu_trainer.checkpoints.snapshot import Snapshot
from tpu_trainer.common import background, ownership, storage
from tpu_trainer.common.bucket_errors import BucketError
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.common.log import logger


class CheckpointWriteError(TrainerError):
    pass


def recover(model_dir: str) -> str | None:
    """Cleans up after the last trainer, and returns the checkpoint to resume from.

    The caller must hold the folder's lease.
    """
    ownership.delete_drafts(model_dir)
    provenance.take_over(model_dir)
    for doing, checkpoint in bundle.marked_in(model_dir):
        _settle(model_dir, doing, checkpoint)
        _unmark(bundle.marker(doing, checkpoint))
    newest = latest.repair(model_dir)
    provenance.require_receipts(model_dir)
    return newest


def _settle(model_dir: str, doing: str, checkpoint: str) -> None:
    """Completes or undoes an interrupted save or deletion, unless later saves overtook it."""
    newest = next(reversed(state_file.listed_here(model_dir)), "")
    if doing == "deleting":
        if checkpoint != newest:
            ownership.delete(checkpoint)
    elif (bundle.step_in_name(checkpoint) or 0) >= (bundle.step_in_name(newest) or 0):
        if bundle.damage_of(checkpoint) is not None:
            ownership.delete(checkpoint)
        elif ownership.is_unchanged(checkpoint):
            state_file.put_last(model_dir, checkpoint)


def _unmark(marker: str) -> None:
    ownership.delete(marker, ownership.is_empty)


def make_latest(model_dir: str, checkpoint: str) -> None:
    """Rolls back to a checkpoint kept elsewhere, leaving later ones in place. Needs the lease."""
    state_file.put_last(model_dir, bundle.copy(checkpoint, model_dir))


class CheckpointDirectory:
    """Saves checkpoints and prunes old ones.

    Create it after `recover`, hold the folder's lease while using it, and call `wait` before
    releasing the lease.
    """

    def __init__(
        self, model_dir: str, keep_max: int | None, keep_every_hours: float | None
    ) -> None:
        self._model_dir = model_dir
        self._keep_max = keep_max
        self._keep_every_secs = keep_every_hours * 3600 if keep_every_hours else float("inf")
        self._last_kept_for_good = time.time()
        present = set(storage.names_in(model_dir))
        own = [
            path
            for path in state_file.listed_here(model_dir)
            # One in a subfolder is not ours to prune.
            if path == os.path.join(model_dir, os.path.basename(path))
            and os.path.basename(path) + ".index" in present
        ]
        times = storage.for_each(lambda path: storage.stat(path + ".index")[1] / 1e9, own)
        self._written_at = dict(zip(own, times, strict=True))
        self._pruners: list[tuple[Future[None], Sequence[str]]] = []  # With what each deletes.

    def save(
        self,
        snapshot: Snapshot,
        meta_graph: bytes,
        step: int,
        position: resume_state.Position | None,
    ) -> str:
        """Returns the prefix once it is complete and listed. Pruning a bucket is asynchronous."""
        prefix = os.path.join(self._model_dir, f"model.ckpt-{step}")
        if any(step in map(bundle.step_in_name, expired) for _, expired in self._pruners):
            self.wait()
        bundle.drop_local_copy()  # The new one needs the disk space.
        try:
            prefix = bundle.make_way(prefix)
            storage.write(bundle.marker("saving", prefix), "")
            resume_state.write(self._model_dir, step, position)
            uploaded_from = snapshot.write(prefix, meta_graph)
            expired = self._add_to_list(prefix)
            if uploaded_from:
                self._tidy_in_background(prefix, expired)
                bundle.keep_local_copy(prefix, uploaded_from)
            else:
                self._tidy(prefix, expired)
                resume_state.prune(self._model_dir)
        except BucketError as error:  # Clearing up would fail too. The next trainer does it.
            raise type(error)(f"Could not write the checkpoint {prefix}. {error}") from None
        except storage.ERRORS as error:
            with contextlib.suppress(TrainerError, *storage.ERRORS):
                self.wait()
                recover(self._model_dir)
            raise CheckpointWriteError(
                f"Could not write the checkpoint {prefix}: {storage.reason(error)}. Earlier "
                "checkpoints are intact: make room or restore access, and run this again."
            ) from None
        return prefix

    def wait(self) -> None:
        """Returns once expired checkpoints have been deleted."""
        while self._pruners:
            self._pruners.pop()[0].result()

    def _add_to_list(self, newest: str) -> list[str]:
        """Returns the checkpoints that have expired, marked for deletion."""
        self._written_at.pop(newest, None)
        self._written_at[newest] = time.time()
        surplus = list(self._written_at)[: -self._keep_max] if self._keep_max else []
        expired = [path for path in surplus if not self._keep_for_good(self._written_at.pop(path))]
        expired = [*filter(bundle.has_usual_name, expired)]
        storage.for_each(lambda path: storage.write(bundle.marker("deleting", path), ""), expired)
        # Update the state file first, so that it never names a deleted checkpoint.
        state_file.write_list(self._model_dir, list(self._written_at))
        return expired

    def _tidy(self, newest: str, expired: Sequence[str]) -> None:
        for path in expired:
            step = bundle.step_in_name(path)
            if not ownership.delete(path):
                logger.info("Keeping %s, which is not as tpu-trainer wrote it.", path)
            elif step is not None and step != bundle.step_in_name(newest):
                resume_state.write(self._model_dir, step, None)
        markers = [bundle.marker("deleting", path) for path in expired]
        storage.for_each(_unmark, [*markers, bundle.marker("saving", newest)])

    def _tidy_in_background(self, newest: str, expired: Sequence[str]) -> None:
        def tidy() -> None:
            try:
                self._tidy(newest, expired)
            except storage.ERRORS as error:
                logger.warning("The next run will have to clear up after %s: %s", newest, error)

        self._pruners = [(future, paths) for future, paths in self._pruners if not future.done()]
        self._pruners.append((background.start("checkpoint pruner", tidy), expired))

    def _keep_for_good(self, written_at: float) -> bool:
        if written_at - self._last_kept_for_good < self._keep_every_secs:
            return False
        self._last_kept_for_good = written_at
        return True
