import os
import random

import pytest
import tensorflow as tf

from support import toy
from tpu_trainer import checkpoints, checkpoints_iterator
from tpu_trainer.checkpoints import bundle, state_file
from tpu_trainer.common.errors import TrainerError

DATA = "data-00000-of-00001"


def cut(path):
    path.write_bytes(path.read_bytes()[:40])


def flip(path, at=10):
    content = bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)


@pytest.mark.parametrize("part", ["index", DATA])
@pytest.mark.parametrize("damage", [cut, flip, os.remove])
def test_the_newest_good_checkpoint_is_used_and_the_bad_one_kept(folder, logged, damage, part):
    damage(folder / f"model.ckpt-12.{part}")
    before = {path.name: path.read_bytes() for path in folder.glob("model.ckpt-12.*")}
    assert toy.estimator(folder).evaluate(toy.once)["global_step"] == 8
    assert any(
        "model.ckpt-12 is damaged" in line and "model.ckpt-8 instead" in line for line in logged
    )
    assert {path.name: path.read_bytes() for path in folder.glob("damaged/*/*")} == before
    assert tf.train.latest_checkpoint(folder) == str(folder / "model.ckpt-8")


def test_training_continues_from_the_good_one(folder, original):
    flip(folder / f"model.ckpt-12.{DATA}")
    toy.assert_same_weights(
        toy.estimator(folder).train(toy.forever, max_steps=12), toy.estimator(original), 0
    )


def test_any_change_to_a_tensor_or_the_index_is_noticed(folder):
    rng, prefix = random.Random(0), str(folder / "model.ckpt-12")
    for _ in range(60):
        path = folder / f"model.ckpt-12.{rng.choice(['index', DATA])}"
        whole = path.read_bytes()
        at = rng.randrange(len(whole) - 90 * (path.suffix == ".index"))  # Its end is padding.
        flip(path, at) if rng.random() < 0.5 else path.write_bytes(whole[:at])
        assert bundle.damage_of(prefix), (path, at)
        path.write_bytes(whole)
    assert bundle.damage_of(prefix) is None


def test_with_every_checkpoint_damaged_nothing_starts_again_or_moves(folder):
    for path in folder.glob(f"*.{DATA}"):
        cut(path)
    before = sorted(os.listdir(folder))
    with pytest.raises(TrainerError, match=r"Every checkpoint .*/model\.ckpt-12"):
        toy.estimator(folder).train(toy.forever, steps=1)
    assert sorted(os.listdir(folder)) == before


@pytest.mark.parametrize(
    "content", [None, "", "\0\0\0", 'model_checkpoint_path: "{original}/model.ckpt-4"']
)
def test_checkpoints_are_found_without_a_true_list(folder, original, content):
    (folder / "checkpoint").unlink()
    if content is not None:
        (folder / "checkpoint").write_text(content.format(original=original))
    assert toy.estimator(folder).latest_checkpoint() == str(folder / "model.ckpt-12")
    toy.estimator(folder, config={"keep_checkpoint_max": 2}).train(toy.forever, steps=1)
    listed = tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths
    assert listed == [str(folder / "model.ckpt-12"), str(folder / "model.ckpt-13")]
    assert len(list(original.glob("*.index"))) == 4


def test_a_list_edited_to_go_back_is_believed(folder):
    (folder / "checkpoint").write_text('\ufeffmodel_checkpoint_path: "model.ckpt-4"\r\n')
    assert toy.estimator(folder).train(toy.forever, steps=1).get_variable_value("global_step") == 5


def test_any_list_leads_to_a_whole_checkpoint_in_the_folder(folder):
    rng, text = random.Random(0), (folder / "checkpoint").read_bytes()
    for _ in range(200):
        at = rng.randrange(len(text))
        (folder / "checkpoint").write_bytes(
            text[:at] + rng.randbytes(rng.randrange(3)) + text[at + rng.randrange(30) :]
        )
        latest, _ = checkpoints.latest.survey(str(folder))
        assert latest in bundle.numbered_in(str(folder)), state_file.named_in_list(str(folder))


def test_the_iterator_passes_over_a_damaged_checkpoint(folder):
    cut(folder / "model.ckpt-12.index")
    assert list(checkpoints_iterator(folder, timeout=0)) == [str(folder / "model.ckpt-8")]


def test_a_run_that_lost_every_index_is_not_started_again(folder):
    for path in folder.glob("*.index"):
        path.unlink()
    before = sorted(path.name for path in folder.glob("model.ckpt*"))
    with pytest.raises(TrainerError, match="Every checkpoint"):
        toy.estimator(folder).train(toy.forever, steps=2)
    assert sorted(path.name for path in folder.glob("model.ckpt*")) == before


def test_a_first_checkpoint_that_is_still_being_written_is_no_damage(tmp_path):
    (tmp_path / ".saving-model.ckpt-0").touch()
    (tmp_path / "model.ckpt-0.data-00000-of-00001").touch()
    assert toy.estimator(tmp_path).latest_checkpoint() is None
