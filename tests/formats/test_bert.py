"""`convert_bert`, on a BERT with two layers of width 8 and random weights.

transformers 5.27 wrote the model in `tiny_bert/`, and `other_heads.safetensors` for it.
`recorded.safetensors` has what PyTorch 2.13 computed with them, and `google_variables.json` the
variables that the scripts of google-research/bert make for that configuration.
"""

import dataclasses
import functools
import hashlib
import http.server
import json
import pathlib
import shutil
import threading

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file, save_file

from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.formats import convert_bert
from tpu_trainer.formats.bert import checkpoint, reference, variables
from tpu_trainer.formats.bert.config import BertConfig

TINY = pathlib.Path(__file__).with_name("tiny_bert")
WEIGHTS = load_file(TINY / "model.safetensors")
HEADS = load_file(TINY / "other_heads.safetensors")
RECORDED = load_file(TINY / "recorded.safetensors")
BATCH = reference.Batch(
    RECORDED["input_ids"], RECORDED["token_type_ids"], RECORDED["attention_mask"] == 1
)
VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat ##s on mat .".replace(" ", "\n") + "\n"
FILES = ["bert_config.json", "bert_model.ckpt.data-00000-of-00001", "bert_model.ckpt.index"]


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(TINY, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def store(source, tensors):
    save_file(tensors, source / "model.safetensors")


def without(prefixes, tensors=WEIGHTS):
    return {name: value for name, value in tensors.items() if not name.startswith(prefixes)}


def values_of(made):
    reader = tf.train.load_checkpoint(made.init_checkpoint)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def config_of(made):
    return BertConfig(**json.loads(pathlib.Path(made.bert_config_file).read_text()))


@pytest.mark.parametrize("activation", ["gelu_new", "relu"])
def test_every_output_is_pytorchs(source, out, activation):
    edit(source / "config.json", hidden_act=activation)
    store(source, WEIGHTS | HEADS)
    made = convert_bert(source, out)
    found = checkpoint.outputs(made.init_checkpoint, config_of(made), made.parts, BATCH)
    assert len(found) == 6
    for part, value in found.items():
        np.testing.assert_allclose(value, RECORDED[f"{activation}/{part}"], atol=2e-5)
    assert 0 < made.largest_difference < 2e-5
    assert made.gelu_difference is None


def test_the_variables_are_those_of_googles_scripts(source, out):
    store(source, WEIGHTS | HEADS)
    made = convert_bert(source, out)
    expected = json.loads((TINY / "google_variables.json").read_text())
    assert dict(tf.train.list_variables(made.init_checkpoint)) == expected
    assert sorted(path.name for path in out.iterdir()) == [*FILES, "vocab.txt"]
    assert (out / "vocab.txt").read_text() == VOCABULARY
    assert (made.labels, made.do_lower_case) == (["no", "maybe", "yes"], True)


def test_it_measures_what_googles_gelu_changes(source, out, logged):
    made = convert_bert(source, out)
    bare = {name.removeprefix("bert."): value for name, value in WEIGHTS.items()}
    exact = reference.outputs(bare, config_of(made), made.parts, BATCH, reference.EXACT_GELU)
    for part, value in exact.items():
        np.testing.assert_allclose(value, RECORDED[f"gelu/{part}"], atol=1e-5)
    assert 10 * made.largest_difference < made.gelu_difference < 1e-2
    assert logged[-1].endswith(f"--vocab_file={out}/vocab.txt --do_lower_case=True")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_of_half_precision_with_old_names(source, out, dtype):
    def old(name):
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma")
        return name.replace("LayerNorm.bias", "LayerNorm.beta").removeprefix("bert.")

    tensors = {old(name): value.astype(dtype) for name, value in WEIGHTS.items()}
    tensors["embeddings.position_ids"] = np.arange(16)[None]
    shards = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: v for n, v in tensors.items() if shards[n] == shard}, source / shard)
    (source / "model.safetensors").unlink()
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    whole = values_of(convert_bert(TINY, out / "whole"))
    found = values_of(convert_bert(source, out))
    np.testing.assert_equal(found, {n: v.astype(dtype).astype("float32") for n, v in whole.items()})
    assert {value.dtype for value in found.values()} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("config", "keep"),
    [
        ({}, False),
        ({"architectures": ["BertForTokenClassification"]}, True),
        ({"problem_type": "multi_label_classification"}, True),
        ({"id2label": {"0": "score"}}, True),
    ],
)
def test_a_classifier_that_is_not_googles_is_left_out(source, out, logged, config, keep):
    edit(source / "config.json", **config)
    made = convert_bert(source, out, keep_classifier=keep)
    assert all(name.startswith("bert/") for name in values_of(made))
    assert "Left out of the checkpoint: classifier.bias, classifier.weight." in logged


def test_an_untied_decoder_is_left_out_and_a_missing_pooler_is_named(source, out, logged):
    edit(source / "config.json", architectures=["BertForMaskedLM"])
    tensors = without(("bert.pooler", "classifier", "cls.seq", "qa_"), WEIGHTS | HEADS)
    store(source, tensors)
    assert convert_bert(source, out / "tied").parts == ["encoder", "masked_lm"]
    assert any("no pooler" in line for line in logged)
    store(source, tensors | {"cls.predictions.decoder.weight": np.ones((14, 8), "float32")})
    assert convert_bert(source, out / "untied").parts == ["encoder"]


@pytest.mark.parametrize(
    ("settings", "word", "expected"),
    [({"do_lower_case": False}, "cat", False), ({}, "cat", True), ({}, "Cat", False)],
)
def test_vocab_txt_and_its_case(source, out, settings, word, expected):
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    content = (VOCABULARY.replace("cat", word) + "\u2028\n").encode()
    (source / "vocab.txt").write_bytes(content)
    assert convert_bert(source, out).do_lower_case is expected
    assert (out / "vocab.txt").read_bytes() == content


def test_tokens_keep_their_ids_around_a_gap_and_added_ones_are_named(source, out, logged):
    vocab = {"[UNK]": 1, "[CLS]": 2, "cat": 5, "[SEP]": 3}
    added = [{"id": 6, "content": "<gene>"}]
    edit(source / "tokenizer.json", model={"type": "WordPiece", "vocab": vocab}, added_tokens=added)
    lines = pathlib.Path(convert_bert(source, out).vocab_file).read_text().splitlines()
    assert {token: lines.index(token) for token in vocab} == vocab
    assert any("split <gene>" in line for line in logged)


def wordpiece(*tokens):
    return {"model": {"type": "WordPiece", "vocab": {t: n for n, t in enumerate(tokens)}}}


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("config", {"model_type": "roberta"}, "original BERT.*'roberta'"),
        ("config", {"position_embedding_type": "relative_key"}, "'absolute'.*'relative_key'"),
        ("config", {"layer_norm_eps": 1e-5}, "layer_norm_eps is 1e-12.*1e-05"),
        ("config", {"is_decoder": True}, "is_decoder"),
        ("config", {"hidden_act": "silu"}, "'silu'"),
        ("config", {"hidden_size": "8"}, "positive integer.*'8'"),
        ("config", {"num_attention_heads": 3}, "multiple.*8 and 3"),
        ("config", {"num_hidden_layers": 1}, "also has encoder.layer.1"),
        ("config", {"num_hidden_layers": 3}, "encoder.layer.2.*has none"),
        ("config", {"intermediate_size": 9}, r"\(9, 8\).*\(12, 8\)"),
        ("config", {"vocab_size": 12}, "13 tokens"),
        ("tokenizer", {"model": {"type": "Unigram"}}, "WordPiece.*Unigram"),
        ("tokenizer", {"model": 3}, "cannot be read"),
        ("tokenizer", wordpiece("[UNK]", "[SEP]"), r"lacks \[CLS\]"),
        ("tokenizer", wordpiece("[UNK]", "[SEP]", "[CLS]", "a\nb"), "line break"),
        ("tokenizer_config", {"strip_accents": False}, "has strip_accents=False"),
    ],
)
def test_what_googles_code_cannot_run_is_refused(source, out, name, entries, message):
    edit(source / f"{name}.json", **entries)
    with pytest.raises(UsageError, match=message):
        convert_bert(source, out)
    assert not out.exists()


def test_weights_that_cannot_be_used(source, out):
    for value, message in [(np.int8(1), "is I8"), (np.float32("nan"), "NaN")]:
        store(source, WEIGHTS | {"classifier.bias": np.full(3, value)})
        with pytest.raises(UsageError, match=f"classifier.bias.*{message}"):
            convert_bert(source, out)
    (source / "model.safetensors").write_bytes((TINY / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UsageError, match="cannot be read"):
        convert_bert(source, out)
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"pytorch_model\.bin.*save_pretrained"):
        convert_bert(source, out)
    with pytest.raises(UsageError, match="must be a local folder"):
        convert_bert(source / "nothing", out)


@pytest.mark.parametrize("name", [*FILES, "vocab.txt"])
def test_it_overwrites_nothing(out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(UsageError, match=f"already has {name}"):
        convert_bert(TINY, out)
    with pytest.raises(UsageError, match="must be a folder"):
        convert_bert(TINY, out / name)
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "mine"}


def test_the_check_finds_a_kernel_that_is_the_wrong_way_round(out, monkeypatch):
    value_of = variables._value

    def mistaken(weights, entry, source):
        if entry.variable.endswith("layer_1/attention/self/key/kernel"):
            entry = dataclasses.replace(entry, is_transposed=False)
        return value_of(weights, entry, source)

    monkeypatch.setattr(variables, "_value", mistaken)
    with pytest.raises(TrainerError, match="encoder differ by"):
        convert_bert(TINY, out)
    assert not list(out.iterdir())


class Mirror(http.server.SimpleHTTPRequestHandler):
    """Serves a folder as every model on the hub."""

    def translate_path(self, path):
        return super().translate_path("/" + path.rpartition("/")[2])

    def end_headers(self):
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        super().end_headers()

    def log_message(self, *_):
        pass


def test_a_name_on_the_hub(source, out, tmp_path, monkeypatch):
    (source / "tokenizer.json").unlink()  # The mirror's 404 only means that there is none.
    (source / "vocab.txt").write_text(VOCABULARY)
    handler = functools.partial(Mirror, directory=source)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            token=False,
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        # With this, it asks no other host.
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        made = convert_bert("owner/tiny", out)
        server.shutdown()
    np.testing.assert_equal(values_of(made), values_of(convert_bert(TINY, out / "local")))
