"""`--bfloat16_products`. Only what the processor says of itself is stood in for."""

import platform

import pytest

from support import processes, toy
from tpu_trainer.bootstrap import kernels

COMPARE = """
    from tpu_trainer.bootstrap import kernels
    from support import toy

    kernels.have_bfloat16 = lambda: True
    exact = toy.train_in_a_session(toy.classifier(), 6)["hidden"]
    rounded = toy.saved(toy.estimator({folder!r}).train(toy.forever, steps=6))["hidden"]
    print([float(abs(rounded - exact).max()), rounded.itemsize])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It needs oneDNN.")
def test_products_are_rounded_and_weights_are_not(tmp_path):
    asked = {"TPU_TRAINER_BFLOAT16_PRODUCTS": "1", "TF_ENABLE_ONEDNN_OPTS": "1"}
    done = processes.run_python(COMPARE.format(folder=str(tmp_path)), env=asked)
    difference, bytes_a_weight = processes.last_line(done.stdout)
    assert 1e-5 < difference < 1e-2
    assert bytes_a_weight == 4


def test_another_processor_stays_in_float32_and_says_so(tmp_path, monkeypatch, logged):
    monkeypatch.setenv("TPU_TRAINER_BFLOAT16_PRODUCTS", "1")
    monkeypatch.setattr(kernels, "have_bfloat16", lambda: False)
    trained = toy.estimator(tmp_path).train(toy.forever, steps=6)
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(), 6))
    assert any("matmuls stay in float32" in message for message in logged)


def test_it_is_refused_with_deterministic():
    flags = ["run", "--bfloat16_products", "--deterministic", "absent.py"]
    assert "Drop one" in processes.run([*processes.TPU_TRAINER, *flags], status=2).stderr
