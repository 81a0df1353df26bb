"""Measures the memory that a step of RevNet-110 takes, reversible against stored. Linux only.

    python benchmarks/activation_memory.py

Each figure is from a process of its own that trains through `TPUEstimator`: how far its resident
memory rises during the second step, when the weights and the compiled code are already there.
"""

import ctypes
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

BATCH = 64
TARGET_RATIO = 1 / 3
# Freed tensors must go back to the system at once, and not into a pool.
SETTINGS = {"MALLOC_MMAP_THRESHOLD_": "65536", "TF_ENABLE_ONEDNN_OPTS": "0"}


def resident_mebibytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) / 1024


def step_mebibytes(reversible):
    import numpy as np
    import tensorflow as tf

    from tpu_trainer import ProgressHook, RunConfig, TPUConfig, TPUEstimator
    from tpu_trainer.models.revnet import recipe

    class Meter(ProgressHook):
        def after_steps(self, progress):
            if progress.global_step == 1:
                ctypes.CDLL(None).malloc_trim(0)
                pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
                self.before = resident_mebibytes("VmRSS")
            self.rise = resident_mebibytes("VmHWM") - self.before

    def input_fn(params):
        batch = {"image": np.ones([BATCH, 32, 32, 3], "uint8")}, np.zeros(BATCH, "int32")
        return tf.data.Dataset.from_tensors(batch).repeat()

    params = {"config": "revnet-110", "classes": 10, "learning_rate": 0.01, "train_steps": 2}
    params["reversible"] = reversible
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        config = RunConfig(
            TPUConfig(1), model_dir=folder, save_checkpoints_secs=None, save_summary_steps=None
        )
        estimator = TPUEstimator(recipe.model_fn, None, config, params, train_batch_size=BATCH)
        estimator.train(input_fn, [meter], steps=2)
    return meter.rise


def main():
    mebibytes = {}
    for kind in ("reversible", "stored"):
        command, environment = [sys.executable, __file__, kind], os.environ | SETTINGS
        mebibytes[kind] = round(float(subprocess.check_output(command, env=environment)))
    ratio = mebibytes["reversible"] / mebibytes["stored"]
    print(json.dumps({"batch": BATCH, "mebibytes": mebibytes, "ratio": round(ratio, 3)}))
    return int(ratio > TARGET_RATIO)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    print(step_mebibytes(sys.argv[1] == "reversible"))
