"""Each call goes through the real `TPUStrategy`, up to the moment when it needs the chips."""

import pytest
import tensorflow as tf

from support import toy
from support.imagined_tpu import CORES, ImaginedTpu, cluster_for_tpu
from tpu_trainer.devices import tpu
from tpu_trainer.engine import loop


def host_call(mode, logits, **_):
    def write(joined):
        assert joined.shape == (16, 2)
        return tf.print(tf.linalg.trace(joined[:2]))

    return {"host_call": (write, [logits])}


CALLS = {
    "train": (lambda e: e.train(toy.forever, steps=2), ["tf.CrossReplicaSum"], ["tf.PrintV2"]),
    "evaluate": (lambda e: e.evaluate(toy.once), [], ["tf.PrintV2", "tf.ArgMax"]),
    "predict": (lambda e: list(e.predict(toy.once)), [], ["tf.ConcatV2"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_loop_passes_the_tpu_clustering_passes(name, folder, monkeypatch):
    call, on_cores, on_host = CALLS[name]
    compiled, compile_loop = [], loop.compile_loop
    monkeypatch.setattr(
        loop, "compile_loop", lambda *a: compiled.append(compile_loop(*a)) or compiled[-1]
    )
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda resolver: None)
    monkeypatch.setattr(tpu, "_connections", {})
    model_fn = toy.classifier(extra=host_call)
    with pytest.raises(tf.errors.OpError, match="TPU"):
        call(toy.estimator(folder, model_fn, shards=CORES, config={"cluster": ImaginedTpu()}))

    module = cluster_for_tpu(compiled[0])
    assert module.count("tf_device.cluster_func") == 1 and "tf_device.replicate" in module
    called = module.partition("tf_device.cluster_func")[2].partition("func = @")[2].split("}")[0]
    body = module.partition(f"private @{called.split(',')[0]}(")[2].partition("\n  }\n")[0]
    assert all(op in body for op in ["tf.Tanh", *on_cores])
    assert all(op in module and op not in body for op in ["tf.IteratorGetNextAsOptional", *on_host])
