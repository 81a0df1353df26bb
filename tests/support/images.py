"""Small image data sets on disk."""

import io

import numpy as np
from PIL import Image

COLORS = {"blue": (20, 20, 220), "red": (220, 20, 20)}


def write_folders(root, counts=(("train", 10), ("test", 3)), size=12):
    """Noisy squares of one colour, as `<split>/<colour>/<n>.png`."""
    random = np.random.default_rng(0)
    for split, count in counts:
        for name, color in COLORS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = (color + random.integers(0, 30, (size, size, 3))).astype("uint8")
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root


def encoded(pixels, kind="JPEG", **options):
    written = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(written, kind, **options)
    return written.getvalue()


def noise(seed, height=12, width=12):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")


def write_records(path, rows, compression=""):
    """Each row maps a feature's name to its bytes or its integer."""
    import tensorflow as tf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for key, value in row.items():
                feature = example.features.feature[key]
                (
                    feature.bytes_list if isinstance(value, bytes) else feature.int64_list
                ).value.append(value)
            writer.write(example.SerializeToString())


def write_kaggle_records(root, files=5, each=4):
    """As the cassava competition has them. Image n has label n % 2."""
    for number in range(files):
        rows = [
            {"image": encoded(noise(n)), "target": n % 2, "image_name": b"%d.jpg" % n}
            for n in range(number * each, (number + 1) * each)
        ]
        write_records(root / "train_tfrecords" / f"ld_train{number:02}-{each}.tfrec", rows)
    rows = [{"image": encoded(noise(n)), "image_name": b"%d.jpg" % n} for n in (902, 900, 901)]
    write_records(root / "test_tfrecords" / "ld_test00-3.tfrec", rows)
    return root
