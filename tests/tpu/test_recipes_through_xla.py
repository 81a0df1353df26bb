"""Each recipe's step, as a TPU core would get it, compiled by XLA for the CPU and run.

That is the front end that a TPU uses. The oracle is the ordinary step, on TensorFlow's kernels.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as v1

from support import toy
from tpu_trainer import ProgressHook, RunConfig, TPUConfig, TPUEstimator
from tpu_trainer.bootstrap import options, runtime
from tpu_trainer.engine import Workspace
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.passes import stateless_rng
from tpu_trainer.engine.state import State
from tpu_trainer.estimator import dry_run
from tpu_trainer.models import backbones
from tpu_trainer.models.backbones import hugging_face, keras_application
from tpu_trainer.models.catalog import RECIPES
from tpu_trainer.models.revnet import network
from tpu_trainer.preflight import checks, lowering
from tpu_trainer.preflight.accelerators import Accelerator

pytestmark = pytest.mark.skipif(
    bool(runtime.version_of("tensorflow-tpu")), reason="That wheel lacks XLA's CPU backend."
)

STEPS, BATCH = 2, 8
_random = np.random.default_rng(0)
IMAGES = _random.integers(0, 256, (BATCH, 12, 12, 3), "uint8")
LABELS = _random.integers(0, 3, BATCH, "int32")


@pytest.fixture(autouse=True)
def tiny_networks(monkeypatch):
    def xception(**_):
        """Has each kind of layer that Keras's has."""
        layers, images = keras.layers, keras.Input([None, None, 3])
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, use_bias=False)(images)))
        y = layers.BatchNormalization()(layers.SeparableConv2D(8, 3, 1, "same", use_bias=False)(x))
        y = layers.MaxPooling2D(3, 2, "same")(y) + layers.Conv2D(8, 1, 2)(x)
        return keras.Model(images, layers.GlobalAveragePooling2D()(y))

    def random_weights(resnet):
        rng = np.random.default_rng(1)
        for convolution in resnet._convolutions:
            for part, variable in convolution.variables.items():
                mean = float(part in ("normalization.weight", "normalization.running_var"))
                yield variable, rng.normal(mean, 0.2, variable.shape).astype("float32")

    for name, whole in list(network.ARCHITECTURES.items()):
        small = network.Architecture((32, 32, 48), 1 + (name == "revnet-38"), whole.bottleneck)
        monkeypatch.setitem(network.ARCHITECTURES, name, small)
    normalize = keras_application._ARCHITECTURES["xception"][1]
    monkeypatch.setitem(keras_application._ARCHITECTURES, "xception", (xception, normalize))
    monkeypatch.setattr(hugging_face.ResNet, "pretrained", random_weights)


@pytest.fixture(autouse=True)
def fixed_dropout(monkeypatch):
    """XLA draws other random numbers from a seed than the CPU's kernel does."""
    drop = tf.nn.experimental.stateless_dropout

    def drop_the_same(x, rate, **options):
        kept = np.random.default_rng(2).random(x.shape) >= rate
        return x * kept / (1 - rate) + 0 * drop(x, rate, **options)  # Which is still compiled.

    monkeypatch.setattr(tf.nn.experimental, "stateless_dropout", drop_the_same)


def backbone_of(recipe):
    if recipe.images.architecture == "resnet50":
        sizes = {"depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 4}
        return backbones.describe(recipe.params["backbone"], "resnet50") | sizes
    return recipe.params.get("backbone") and backbones.describe("none", recipe.images.architecture)


def input_fn(params):
    return tf.data.Dataset.from_tensors(({"image": IMAGES}, LABELS)).repeat()


class Traced(BaseException):
    pass


def traced_for_a_tpu(estimator):
    def examine(call):
        raise Traced(call.trace(BATCH))

    core = checks.imagine(Accelerator.named("v5e-1"))
    with (
        pytest.raises(Traced) as end,
        options.using(dry_run=dry_run.DryRun(lambda _: core, examine)),
    ):
        estimator.train(input_fn)
    return end.value.args[0]


def trained_by_xla(graph, start):
    """Returns the last loss, and the variables."""
    state = State(graph.trace, Workspace(graph.replication.placement))
    program = lowering.core_program(state, graph.step)
    step, inputs = lowering.xla_function(program, state)
    variables = {spec.name: state.variable(spec).primary for spec in program.variables().values()}
    for name, variable in variables.items():
        variable.assign(start[name])
    for number in range(STEPS):
        batch = {tf.uint8: IMAGES, tf.int32: LABELS}
        position = stateless_rng.position(
            tf.constant(number, tf.int64), tf.constant(0, tf.int64), 0, 1
        )
        given = [
            position if ref == stateless_rng.POSITION else batch[inputs[ref].dtype]
            for ref in inputs
        ]
        results = dict(zip(program.results, step(*given), strict=True))
    (loss,) = (results[Ref.of(sent)] for _, sent in graph.step.host_inputs)
    return loss.numpy().item(), {name: each.numpy() for name, each in variables.items()}


@pytest.mark.parametrize(
    ("name", "fine_tune"), [*((name, False) for name in RECIPES), ("resnet50-transfer", True)]
)
def test_xla_gives_the_ordinary_steps_loss_and_variables(tmp_path, name, fine_tune):
    recipe, start, losses = RECIPES[name].load(), {}, []
    params = {"config": name, "classes": 3, "learning_rate": recipe.params["learning_rate"]}
    params |= {"train_steps": 2, "fine_tune": fine_tune, "backbone": backbone_of(recipe)}

    def estimator(folder):
        config = RunConfig(TPUConfig(1, 1), model_dir=tmp_path / folder, tf_random_seed=0)
        return TPUEstimator(recipe.model_fn, None, config, params, train_batch_size=BATCH)

    class Note(ProgressHook):
        def after_create_session(self, session, coord):
            variables = v1.global_variables() + v1.local_variables()
            start.update(session.run({each.op.name: each for each in variables}))

        def after_steps(self, progress):
            losses.append(progress.loss)

    ordinary = toy.saved(estimator("cpu").train(input_fn, [Note()], max_steps=STEPS))
    loss, compiled = trained_by_xla(traced_for_a_tpu(estimator("tpu")), start)

    assert loss == pytest.approx(losses[-1], rel=1e-4)
    updated = [key for key in ordinary if not np.array_equal(ordinary[key], start[key])]
    assert len(updated) > 4
    for key in updated:
        error = np.linalg.norm(compiled[key] - ordinary[key])
        assert error <= 1e-3 * np.linalg.norm(ordinary[key] - start[key]), key
