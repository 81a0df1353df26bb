"""`best/`, which a sidecar, a trainer and the user may all write to."""

import concurrent.futures
import os
import signal

import pytest
import tensorflow.compat.v1 as tf

from support import foreign, toy, trainers
from support.bucket_programs import receiver_fn
from support.foreign import checkpoints_in, copy_checkpoint, put, state_of
from support.forking import Child
from tpu_trainer import checkpoints, evaluate_checkpoints
from tpu_trainer.estimator.sidecar.best_checkpoint import BestCheckpoint
from tpu_trainer.estimator.sidecar.results import Results


def keeper(folder):
    return BestCheckpoint(str(folder / "best"), "loss", higher_is_better=False)


def offer(folder, step, loss, earlier=()):
    with (best := keeper(folder)).staging(str(folder / f"model.ckpt-{step}")) as staged:
        best.offer(staged, {"global_step": step, "loss": loss}, earlier)


def best_step(folder):
    return tf.train.load_variable(tf.train.latest_checkpoint(str(folder / "best")), "global_step")


@pytest.mark.parametrize(("slow_loss", "winner"), [(1.0, 4), (3.0, 8)])
@pytest.mark.parametrize("slow_step", [4, 8])
def test_one_keeper_finishes_while_the_other_still_scores(folder, slow_step, slow_loss, winner):
    with (slow := keeper(folder)).staging(str(folder / f"model.ckpt-{slow_step}")) as staged:
        offer(folder, 8, 2.0)
        slow.offer(staged, {"global_step": slow_step, "loss": slow_loss}, [])
    assert best_step(folder) == max(winner, slow_step)
    assert len(checkpoints_in(folder / "best")) == 1


def test_keepers_that_offer_at_once_leave_the_best(folder):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for lowest in range(0, -40, -4):
            steps = [(lowest + 4 * each) % 16 for each in range(4)]
            list(pool.map(offer, [folder] * 4, steps, range(lowest, lowest + 4)))
            assert best_step(folder) == steps[0]
            assert len(checkpoints_in(folder / "best")) == 1


def test_a_step_that_is_reached_again_is_scored_and_kept_with_its_new_weights(folder):
    offer(folder, 8, 2.0)
    copy_checkpoint(folder / "model.ckpt-12", folder / "again" / "model.ckpt-8")
    with (best := keeper(folder)).staging(str(folder / "again" / "model.ckpt-8")) as staged:
        assert checkpoints.global_step_of(staged) == 12
        best.offer(staged, {"global_step": 8, "loss": 1.0}, [])
    assert (best_step(folder), len(checkpoints_in(folder / "best"))) == (12, 1)


def test_the_copy_of_a_killed_keeper_is_cleared_by_the_next(folder, tmp_path):
    before = set(os.listdir(folder))
    assert Child(tmp_path / "log", trainers.die_while_scoring, folder).status() == -signal.SIGKILL
    assert set(os.listdir(folder)) > before
    offer(folder, 8, 1.0)
    assert set(os.listdir(folder)) == before | {"best"}


def test_users_files_stay_in_best_and_beside_its_export(folder):
    names = (
        "best/notes-4.txt",
        "export/best/1/a",
        "export/best/1000000000/a",
        "export/best/temp-2",
    )
    mine = [put(folder, name) for name in names]
    for name in ("model.ckpt-8", "model.ckpt-3", "mine-8"):
        mine += copy_checkpoint(folder / "model.ckpt-0", folder / "best" / name)
    before = state_of(mine)
    evaluate_checkpoints(toy.estimator(folder), toy.once, serving_input_receiver_fn=receiver_fn)
    scored = Results(str(folder / "eval")).by_step()
    assert best_step(folder) == min(scored, key=lambda step: scored[step]["loss"]) == 8
    assert state_of(mine) == before
    assert len(checkpoints_in(folder / "best")) == 4
    assert len(list(folder.glob("export/best/*/saved_model.pb"))) == 1


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_best_folder_with_the_users_own_list_is_left_alone(folder, logged, is_relative):
    copy_checkpoint(folder / "model.ckpt-4", path := folder / "best" / "model.ckpt-5")
    name = path.name if is_relative else str(path)
    tf.train.update_checkpoint_state(str(path.parent), name, [name])
    before = state_of(path.parent.iterdir())
    evaluate_checkpoints(toy.estimator(folder), toy.once, serving_input_receiver_fn=receiver_fn)
    assert state_of(path.parent.iterdir()) == before
    assert sum("no best checkpoint is kept" in line for line in logged) == 1
    assert not (folder / "export").exists()


def test_a_best_checkpoint_without_a_receipt_is_outdone_but_stays(folder):
    def sidecar():
        evaluate_checkpoints(toy.estimator(folder), toy.once, serving_input_receiver_fn=receiver_fn)

    sidecar()
    earlier = checkpoints_in(folder / "best")
    foreign.without_receipts(folder)
    toy.estimator(folder).train(toy.forever, max_steps=40)
    sidecar()
    assert checkpoints_in(folder / "best") == {*earlier, "model.ckpt-40"}
    assert best_step(folder) == 40
    assert len(list(folder.glob("export/best/[0-9]*"))) == 1


def test_going_back_to_the_best_does_not_take_a_namesake_for_it(folder):
    offer(folder, 4, 1.0)
    for part in folder.glob("model.ckpt-4.*"):
        part.unlink()
    before = state_of(mine := copy_checkpoint(folder / "model.ckpt-8", folder / "model.ckpt-4"))
    checkpoints.make_latest(str(folder), keeper(folder).path)
    assert (checkpoints.latest_global_step(str(folder)), state_of(mine)) == (4, before)
