"""A user's module gets every command. NumPy says what the numbers must be."""

import csv
import functools
import json
import logging
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from simulators import devices
from support import line_recipe
from support.line_oracle import scored_by_numpy, some, trained_by_numpy, weights
from tpu_trainer import CrossShardOptimizer, Experiment, Recipe, TPUEstimatorSpec, UsageError
from tpu_trainer.cli import main
from tpu_trainer.estimator.running.events import read_scalars
from tpu_trainer.experiment import metrics_log


def test_input_goes_on_through_evaluations_and_when_the_run_is_extended(run, capsys):
    assert weights(run) == trained_by_numpy(12)
    assert Experiment(model_dir=run).train(train_steps=19, num_shards=2)["global_step"] == 19
    assert weights(run) == trained_by_numpy(19)
    said = capsys.readouterr().err
    assert f"Continuing the run in {run} from step 12." in said
    assert "train_steps from 12 to 19" in said
    history = json.loads((run / "run.json").read_text())["history"]
    assert [each["step"] for each in history] == [0, 12]
    assert history[1]["changes"]["train_steps"] == [12, 19]


def test_a_cached_input_is_not_read_again_after_each_evaluation(recipe_file, tmp_path, capsys):
    experiment = Experiment(recipe_file, model_dir=tmp_path / "run", params={"cached": True})
    experiment.train_and_eval(epochs=1.5, steps_per_eval=3, batch_size=8, report=False)
    assert weights(tmp_path / "run") == trained_by_numpy(12)
    assert "skipped" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shards", "batch", "count"), [(1, 8, 23), (2, 14, 27), (4, 8, 1), (2, 24, 47), (2, 8, 16)]
)
def test_a_short_last_batch_counts_once_on_any_replicas(run, shards, batch, count):
    if shards != 2 and devices.KIND == "TPU":
        pytest.skip("The simulated TPU has two cores.")
    scores = Experiment(model_dir=run, checkpoint="latest", params=f"eval_rows={count}").eval(
        num_shards=shards, eval_batch_size=batch
    )
    assert some(scores) == scored_by_numpy(run, count)


def test_a_plain_estimator_spec_is_scored_exactly_on_one_replica(run, capsys):
    scores = Experiment(model_dir=run, params="plain_spec=true").eval(checkpoint=12, num_shards=2)
    assert some(scores) == scored_by_numpy(run, 23)
    assert "Running evaluation on one replica" in capsys.readouterr().err


def test_another_evaluation_leaves_the_runs_own_alone(run):
    before = (run / "eval" / "results.jsonl").read_bytes()
    other = Experiment(model_dir=run).eval(eval_once=True, params={"eval_rows": 5})
    assert (other["rows"], other["eval_dir"] == str(run / "eval")) == (5, False)
    assert some(Experiment(model_dir=run).eval(eval_once=True)) == scored_by_numpy(run, 23)
    assert (run / "eval" / "results.jsonl").read_bytes() == before


def test_logged_scalars_are_means_over_steps_and_replicas(tmp_path):
    Experiment(line_recipe, model_dir=tmp_path, num_shards=2, iterations_per_loop=3).train(
        train_steps=6, train_batch_size=8
    )
    lines, last = metrics_log.read(str(tmp_path)), 0
    for line in lines:
        step = line["global_step"]
        assert line["row"] == pytest.approx(np.arange(8 * last, 8 * step).mean())
        assert line["learning_rate"] == pytest.approx(0.1 / (1 + 0.01 * step), 1e-5)
        last = step
    assert last == 6
    shown = read_scalars(str(tmp_path / "*tfevents*"))[3]
    assert (shown["row"], shown["learning_rate"]) == pytest.approx((11.5, 0.1 / 1.03))


def test_predictions_are_csv_or_json_lines_and_text_stays_text(run, tmp_path):
    (tmp_path / "in.txt").write_text('=1+1\né,"x"\n-\n', "utf-8")
    slope, bias = weights(run)
    experiment = Experiment(model_dir=run, num_shards=2, eval_batch_size=2)
    written = experiment.predict(tmp_path / "in.txt")
    with open(written["output"], encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'=1+1", 'é,"x"', "'-"]
    assert [float(row["pair_1"]) for row in rows] == pytest.approx(
        [slope * length + bias for length in (4, 6, 1)], 1e-5
    )
    assert experiment.predict(output=tmp_path / "out.jsonl")["examples"] == 23
    last = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[-1])
    assert last["pair"] == pytest.approx([2 * slope + bias] * 2, 1e-5)


def test_an_export_serves_the_checkpoint(run):
    served = tf.saved_model.load(Experiment(model_dir=run).export()["export_dir"])
    slope, bias = weights(run)
    found = served.signatures["serving_default"](x=tf.constant([2.0]))["y"]
    assert found.numpy() == pytest.approx([2 * slope + bias], 1e-5)


def test_early_stopping_goes_by_any_metric(recipe_file, tmp_path):
    experiment = Experiment(recipe_file, model_dir=tmp_path / "run", learning_rate=0.02)
    settings = {"train_steps": 60, "steps_per_eval": 2, "stop_patience": 2, "report": False}
    with pytest.raises(UsageError, match="--higher_is_better=true or"):
        experiment.train_and_eval(best_metric="closeness", **settings)
    scores = experiment.train_and_eval(best_metric="closeness", higher_is_better=True, **settings)
    lines = (tmp_path / "run/eval/results.jsonl").read_text().splitlines()
    lines = [json.loads(line) for line in lines]
    best = max(lines, key=lambda line: line["closeness"])
    assert (scores["stopped_early"], scores["global_step"]) == (True, best["global_step"])
    assert lines[-1]["global_step"] == best["global_step"] + 4
    assert lines[-1]["loss"] < best["loss"]  # So the loss would have gone on.


def test_init_checkpoint_loads_weights_but_no_optimizer_or_step(finished, tmp_path, capsys):
    def start(name, **settings):
        Experiment(line_recipe, model_dir=tmp_path / name, init_checkpoint=finished).train(
            train_steps=2, train_batch_size=8, report=False, **settings
        )
        return capsys.readouterr().err

    assert "Loaded 2 of the model's 2 variables" in start("same")
    assert weights(tmp_path / "same") == trained_by_numpy(2, start=weights(finished))
    assert "is not read" in start("same")
    said = start("wider", params="head=2")
    assert "Loaded 1 of the model's 2" in said
    assert "bias (float32[1] there, float32[2] here)" in said


def test_init_checkpoint_with_nothing_in_common_is_refused(original, tmp_path):
    experiment = Experiment(line_recipe, model_dir=tmp_path)
    with pytest.raises(UsageError, match="must share a variable"):
        experiment.train(init_checkpoint=original)
    with pytest.raises(UsageError, match="is neither"):
        experiment.train(init_checkpoint=tmp_path / "nowhere")
    assert tf.train.latest_checkpoint(tmp_path) is None


def test_a_run_keeps_its_params_when_the_file_changes_or_moves(recipe_file, tmp_path, capsys):
    experiment = Experiment(model_dir=tmp_path / "run", report=False)
    experiment.train(config=recipe_file, train_steps=1)
    recipe_file.write_text(recipe_file.read_text().replace('"eval_rows": 23', '"eval_rows": 24'))
    assert experiment.eval(checkpoint=1)["rows"] == 23
    assert "now has eval_rows=24, but this run keeps its 23" in capsys.readouterr().err
    (tmp_path / "moved").mkdir()
    moved = recipe_file.rename(tmp_path / "moved" / "line.py")
    with pytest.raises(UsageError, match="Pass --config"):
        experiment.eval(checkpoint=1)
    assert experiment.eval(checkpoint=1, config=moved)["rows"] == 23
    with pytest.raises(UsageError, match="holds a run with --config"):
        experiment.train(config="small-cnn", data_dir=tmp_path)


def test_a_dotted_name_is_found_again_from_another_folder(recipe_file, tmp_path, monkeypatch):
    (tmp_path / "work" / "shapes").mkdir(parents=True)
    recipe_file.rename(tmp_path / "work" / "shapes" / "line.py")
    monkeypatch.chdir(tmp_path / "work")
    Experiment("shapes.line", model_dir=tmp_path / "run").train(train_steps=1, report=False)
    monkeypatch.chdir(tmp_path)
    assert Experiment(model_dir="run").eval(checkpoint=1)["rows"] == 23
    assert "shapes" not in sys.modules


def test_a_recipe_needs_no_module_and_names_what_it_lacks():
    recipe = Recipe(line_recipe.model_fn, line_recipe.train_input_fn, params=line_recipe.params)
    experiment = Experiment(recipe, train_batch_size=8)
    experiment.train(train_steps=3)
    assert weights(experiment.model_dir) == trained_by_numpy(3)
    for call, name in [
        (experiment.train_and_eval, "eval_input_fn"),
        (experiment.predict, "predict_input_fn"),
        (experiment.export, "serving_input_receiver_fn"),
        (lambda: experiment.train(epochs=2), "train_examples"),
    ]:
        with pytest.raises(UsageError, match=name):
            call()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--params=learnig_rate=1", "no param 'learnig_rate'. Did you mean learning_rate?"),
        ("--params=head=1.5", "head must be an integer"),
        ("--params=absent.yaml", "or a JSON or YAML file"),
        ("--fine_tune", "--fine_tune is for recipes such as resnet50-transfer"),
        ("--image_size=8", "--image_size is for image recipes"),
    ],
)
def test_a_wrong_setting_exits_2_and_writes_nothing(recipe_file, tmp_path, capsys, flag, message):
    assert main(["train", f"--config={recipe_file}", f"--model_dir={tmp_path}/run", flag]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_two_commands_in_one_process_do_not_affect_each_other(tmp_path, monkeypatch):
    def state():
        logger = logging.getLogger("tensorflow.tpu_trainer")
        return dict(os.environ), sys.path[:], logger.level, logger.handlers[:], logger.propagate

    monkeypatch.setenv("TF_CONFIG", "{}")
    before = state()
    for name, rate in (("a", 0.1), ("b", 0.05)):  # The modules of both have the same names.
        (tmp_path / name).mkdir()
        (tmp_path / name / "rates.py").write_text(f"RATE = {rate}")
        (tmp_path / name / "model.py").write_text(
            "import rates\nfrom support.line_recipe import *\n"
            "params = params | {'learning_rate': rates.RATE}"
        )
        flags = [f"--config={tmp_path / name}/model.py", f"--model_dir={tmp_path / name}/run"]
        more = ["--stall_timeout=99", "--profile_steps=1,2"] if name == "a" else []
        assert main(["train", *flags, "--train_steps=2", "--batch_size=8", *more]) == 0
        assert main(["eval", *flags, "--checkpoint=2"]) == 0
        assert weights(tmp_path / name / "run") == trained_by_numpy(2, rate=rate)
        assert (tmp_path / name / "run" / "plugins").exists() == (name == "a")
        assert state() == before


def test_a_preflight_traces_the_recipes_own_input_and_model(recipe_file):
    as_text = "tf.strings.to_number(tf.as_string(labels))"
    recipe_file.write_text(
        recipe_file.read_text().replace("guesses - labels", f"guesses - {as_text}")
    )
    verdict = Experiment(recipe_file).preflight(accelerator="v5e-8", train_batch_size=16)
    assert verdict["fits"] is False
    assert "AsString" in json.dumps(verdict)


def test_frozen_keras_layers_stay_as_they_are(tmp_path):
    def model_fn(features, mode, params):
        dense = functools.partial(keras.layers.Dense, 1, kernel_initializer="ones")
        layers = [dense(name="born", trainable=False), dense(name="later"), dense(name="head")]
        loss = tf.reduce_mean(keras.Sequential(layers, name="net")(features["x"][:, None]) ** 2)
        layers[1].trainable = False
        step = CrossShardOptimizer(keras.optimizers.SGD(0.1)).minimize(loss)
        return TPUEstimatorSpec(mode, loss=loss, train_op=step)

    def input_fn(params):
        return line_recipe.train_input_fn({**params, "cached": False}).map(lambda x, _: x)

    Experiment(Recipe(model_fn, input_fn), model_dir=tmp_path).train(train_steps=1, report=False)
    kernel = lambda name: tf.train.load_variable(str(tmp_path), f"net/{name}/kernel").item()  # noqa: E731
    assert [kernel(name) == 1 for name in ("born", "later", "head")] == [True, True, False]


def test_a_layer_made_outside_the_functions_is_explained(recipe_file):
    source = recipe_file.read_text().replace("slope * features", "OUTSIDE * slope * features")
    recipe_file.write_text(f"{source}\nOUTSIDE = tf.constant([1.0])")
    with pytest.raises(UsageError, match=rf"inside its functions.*{recipe_file.name}:\d+"):
        Experiment(recipe_file).train()


def test_a_data_dir_that_is_no_path_is_kept_as_it_was_typed(run):
    Experiment(model_dir=run).train(train_steps=13, data_dir="imdb_reviews", report=False)
    assert json.loads((run / "run.json").read_text())["flags"]["data_dir"] == "imdb_reviews"


def test_a_square_metric_tensor_is_not_taken_to_have_the_batch_first(run):
    def model_fn(features, labels, mode, params):
        spec = line_recipe.model_fn(features, labels, mode, params)
        time_major = tf.stack([labels] * 4)
        return spec._replace(
            eval_metrics=(lambda x: {"m": tf.compat.v1.metrics.mean(x)}, [time_major])
        )

    recipe = Recipe(model_fn, None, line_recipe.eval_input_fn, params=line_recipe.params)
    scores = Experiment(recipe, model_dir=run).eval(checkpoint=12, num_shards=2, eval_batch_size=8)
    assert scores["m"] == pytest.approx(line_recipe.rows(23)[1].mean(), 1e-5)


def test_a_recipe_may_be_named_like_its_package(recipe_file, tmp_path, monkeypatch):
    (tmp_path / "fitting").mkdir()
    recipe_file.rename(tmp_path / "fitting" / "parts.py")
    (tmp_path / "fitting" / "fitting.py").write_text("from fitting.parts import *")
    monkeypatch.syspath_prepend(tmp_path)
    experiment = Experiment(tmp_path / "fitting" / "fitting.py", report=False)
    assert experiment.train(train_steps=1)["global_step"] == 1
