"""Kills a trainer again and again, with a sidecar running, and checks that nothing was lost.

    python benchmarks/soak.py --kills=100 --seed=0

The trainer is `cifar-cnn`, with dropout and augmentation, saving every third step. The seed
decides the data, the signals and the delays; where each one lands also depends on the machine.
"""

import argparse
import collections
import json
import multiprocessing
import os
import pathlib
import random
import re
import signal
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf
from PIL import Image

from tpu_trainer import checkpoints, cli
from tpu_trainer.common import ownership

ENDLESS = 10**9
PATIENCE_SECS = 300
# Forked from a process that has imported TensorFlow, a trainer is up in a fraction of the time.
PROCESSES = multiprocessing.get_context("forkserver")


def run_command(log, arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(cli.main(arguments))


def start(log, *arguments):
    log.touch()
    process = PROCESSES.Process(target=run_command, args=(log, arguments), daemon=True)
    process.start()
    return process


def require(holds, problem, log=None):
    if not holds:
        sys.exit(f"{log.read_text()[-3000:] if log else ''}\nFAILED: {problem}")


def expect_status(process, allowed, log):
    process.join(PATIENCE_SECS)
    require(process.exitcode in allowed, f"exit status {process.exitcode}, not {allowed}", log)


def write_images(folder, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 25, 10, 10, 3), "uint8")
    for label, images in enumerate(pixels):
        (folder / str(label)).mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(folder / str(label) / f"{index}.png")


def kill_once(rng, log, flags):
    """Returns the signal's name, and when it came."""
    log.write_text("")
    trainer = start(log, "train", *flags, f"--train_steps={ENDLESS}")
    moment = rng.choices(["starting", "training"], [1, 3])[0]
    deadline = time.monotonic() + PATIENCE_SECS
    while moment == "training" and not re.search(r"Saved .*-[1-9]", log.read_text()):
        require(trainer.is_alive() and time.monotonic() < deadline, "it did not train", log)
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.3 if moment == "training" else 3))
    number = rng.choices([signal.SIGKILL, signal.SIGTERM, signal.SIGINT], [4, 1, 1])[0]
    os.kill(trainer.pid, number)
    # Python itself may get the signal before our handler is in place.
    early = [-number, 1] if moment == "starting" and "Training" not in log.read_text() else []
    expect_status(trainer, [-number] if number == signal.SIGKILL else [128 + number, *early], log)
    require("damaged" not in log.read_text(), "a damaged checkpoint was left", log)
    return f"{number.name} while {moment}"


def weights(folder):
    reader = tf.train.load_checkpoint(checkpoints.latest_checkpoint(str(folder)))
    return {name: reader.get_tensor(name).tobytes() for name in reader.get_variable_to_shape_map()}


def soak(folder, kills, seed):
    write_images(folder / "images", seed)
    recipe = [f"--data_dir={folder / 'images'}", "--config=cifar-cnn", "--augment_data"]
    recipe += ["--image_size=10", "--train_batch_size=8", f"--seed={seed}"]
    flags = [*recipe, f"--model_dir={folder / 'killed'}", "--save_checkpoints_steps=3"]
    log, sidecar_log = folder / "trainer.log", folder / "sidecar.log"
    sidecar = start(sidecar_log, "eval", f"--model_dir={folder / 'killed'}")
    rng = random.Random(seed)
    blows = collections.Counter(kill_once(rng, log, flags) for _ in range(kills))

    last = checkpoints.latest_global_step(str(folder / "killed")) + 10
    expect_status(start(log, "train", *flags, f"--train_steps={last}"), [0], log)
    whole = start(log, "train", *recipe, f"--model_dir={folder / 'whole'}", f"--train_steps={last}")
    expect_status(whole, [0], log)
    expect_status(sidecar, [0], sidecar_log)
    require(weights(folder / "killed") == weights(folder / "whole"), "the weights differ")

    lines = (folder / "killed" / "eval" / "results.jsonl").read_text().splitlines()
    scored = [json.loads(line)["global_step"] for line in lines]
    evaluated = [int(step) for step in re.findall(r"Evaluated step (\d+)", sidecar_log.read_text())]
    require(scored == evaluated == sorted(set(scored)), f"scored {evaluated}, recorded {scored}")
    require(scored[-1] == last, "the last checkpoint was not scored")
    names = set(os.listdir(folder / "killed")) - {ownership.RECEIPTS}
    litter = [name for name in names if re.search(r"^\.|temp|partial", name)]
    require(not litter, f"litter remains: {litter}")
    print(json.dumps({"kills": blows, "steps": last, "checkpoints_scored": len(scored)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # As the command line would, before the import.
    PROCESSES.set_forkserver_preload(["tpu_trainer.experiment.training"])
    with tempfile.TemporaryDirectory() as folder:
        soak(pathlib.Path(folder), arguments.kills, arguments.seed)


if __name__ == "__main__":
    main()
