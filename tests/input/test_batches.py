import numpy as np
import pytest

from tpu_trainer.input.augmentation import PadCropFlip, ShiftFlip
from tpu_trainer.input.batches import TrainingStream
from tpu_trainer.input.examples import Split

SPLIT = Split(np.random.default_rng(0).integers(1, 256, (11, 10, 10, 3), "uint8"), np.arange(11))


def stream(size, count, seed=0):
    source = TrainingStream(SPLIT, PadCropFlip(2), seed)
    images, labels, _ = zip(*(source.batch(n, size) for n in range(count // size)), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def test_each_epoch_has_every_example_once_in_a_new_order():
    epochs = stream(4, 44)[1].reshape(4, 11)
    assert (np.sort(epochs) == np.arange(11)).all()
    assert len(np.unique(epochs, axis=0)) == 4


@pytest.mark.parametrize("size", [1, 6, 30])
def test_the_stream_depends_on_the_seed_and_not_on_the_batch_size(size):
    np.testing.assert_array_equal(stream(size, 60)[0], stream(5, 60)[0])
    assert (stream(size, 60)[1] != stream(size, 60, seed=1)[1]).any()


@pytest.mark.parametrize(
    ("augment", "reach", "mode"), [(PadCropFlip(2), 2, "constant"), (ShiftFlip(0.1), 1, "edge")]
)
def test_augmentation_gives_every_shift_and_flip_and_nothing_else(augment, reach, mode):
    image = SPLIT.images[0]
    padded, shifts = np.pad(image, [(reach, reach)] * 2 + [(0, 0)], mode), range(2 * reach + 1)
    expected = {
        padded[y : y + 10, x : x + 10][:, ::way].tobytes()
        for y in shifts
        for x in shifts
        for way in (1, -1)
    }
    draws = np.random.default_rng(0).random((1000, 3), np.float32)
    assert {each.tobytes() for each in augment(np.stack([image] * 1000), draws)} == expected
