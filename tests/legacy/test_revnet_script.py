"""TensorFlow's 2018 RevNet script. It is not ours to ship, so this needs a copy of it."""

import json
import os
import pathlib

import pytest
import tensorflow as tf

from support import processes
from support.images import write_folders
from tpu_trainer.input import conversion
from tpu_trainer.input.sources import open_source

_BESIDE_THE_CHECKOUT = (
    pathlib.Path(__file__).resolve().parents[3] / "shared/legacy/main_estimator_tpu.py"
)
SCRIPT = pathlib.Path(os.environ.get("REVNET_SCRIPT", _BESIDE_THE_CHECKOUT))


@pytest.mark.skipif(
    not SCRIPT.exists(), reason="Set REVNET_SCRIPT to main_estimator_tpu.py's path."
)
def test_it_trains_and_evaluates_unedited(tmp_path):
    folder, _ = conversion.convert(
        open_source(str(write_folders(tmp_path / "colors")), None), str(tmp_path / "data"), 32
    )
    os.rename(folder, tmp_path / "data" / "cifar-10")
    settings = {"max_train_iter": 2, "tpu_batch_size": 4, "tpu_eval_batch_size": 2}
    flags = [f"--data_dir={tmp_path / 'data'}", f"--model_dir={tmp_path / 'run'}", "--num_shards=2"]
    done = processes.run(
        [*processes.TPU_TRAINER, "run", SCRIPT, *flags],
        env={"TPU_TRAINER_REVNET_CONFIG": json.dumps(settings)},
    )
    assert "Evaluated step 2: accuracy" in done.stderr
    assert tf.train.load_variable(str(tmp_path / "run"), "revnet/final_norm/moving_mean").any()
