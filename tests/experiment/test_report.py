import re
import shutil

import pytest
import tensorflow as tf
from tensorboard.plugins.hparams import metadata

from tpu_trainer import Experiment, UsageError
from tpu_trainer.experiment.report.records import Records


def page(*folders, **settings):
    with open(Experiment().report(*folders, **settings)["report"], encoding="utf-8") as file:
        return file.read()


def titles(text):
    return re.findall(r"<h3>([^<]*)", text)


def test_a_recipes_report_has_its_own_metrics_and_hyperparameters(run):
    text = page(run)
    assert {"Loss", "Learning rate", "Examples a second", "mae", "row"} <= set(titles(text))
    assert "<th>eval_rows</th><td>23</td>" in text


def test_tensorboard_gets_the_hyperparameters(finished):
    events = tf.data.TFRecordDataset(list(map(str, finished.glob("*tfevents*"))))
    values = (
        v for each in events for v in tf.compat.v1.Event.FromString(each.numpy()).summary.value
    )
    (start,) = (v for v in values if v.tag == metadata.SESSION_START_INFO_TAG)
    found = metadata.parse_session_start_info_plugin_data(
        start.metadata.plugin_data.content
    ).hparams
    assert (found["learning_rate"].number_value, found["train_batch_size"].number_value) == (0.1, 8)


def test_any_folder_is_drawn_from_its_event_files(folder):
    writer = tf.summary.create_file_writer(str(folder / "eval_dev"))
    with writer.as_default():
        for step, value in [(4, 0.25), (8, float("nan")), (12, 0.75)]:
            tf.summary.scalar("<b>f1", value, step)
            tf.summary.text("note", "no number", step)
    writer.close()
    with open(next((folder / "eval_dev").iterdir()), "ab") as file:
        file.write(b"\x20\0\0")  # Its writer was killed.
    assert Records(str(folder)).curves["<b>f1"] == {"eval_dev": {4: 0.25, 12: 0.75}}
    text = page(folder)
    assert titles(text) == ["Loss", "&lt;b&gt;f1"]
    assert "<b>0.7500</b>evaluation &lt;b&gt;f1" in text


def test_several_runs_are_compared_on_one_page(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    Experiment(model_dir=other).train_and_eval(train_steps=16, learning_rate=0.05)
    text = page(run, other, output=tmp_path / "both.html")
    assert "<th>learning_rate</th><td>0.1</td><td>0.05</td>" in text
    assert "<th>steps</th><td>12</td><td>16</td>" in text
    assert text.split("Loss, evaluation")[1].split("</svg>")[0].count("<polyline") == 2
    assert "<h1>2 runs</h1>" in page(tmp_path)  # Their parent.


def test_a_folder_with_nothing_to_draw_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has neither"):
        page(tmp_path / "absent")
    assert not any(tmp_path.iterdir())
