import json
import random

import pytest
import yaml

from tpu_trainer import UsageError
from tpu_trainer.experiment import params

DEFAULTS = {
    "rate": 0.1,
    "layers": 2,
    "shuffle": True,
    "name": "a",
    "widths": (8, 8),
    "extra": None,
    "optimizer": {"kind": "adam", "beta": 0.9},
}


def read(given):
    return params.typed(params.read(given), DEFAULTS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rate=1,layers=1e3, shuffle=no,", {"rate": 1.0, "layers": 1000, "shuffle": False}),
        ("name=007,extra=007", {"name": "007", "extra": "007"}),
        ("name=a,b.csv,extra=[1]", {"name": "a,b.csv", "extra": [1]}),
        ("name='x,rate=1',extra=none", {"name": "x,rate=1", "extra": None}),
        ("widths=[1, 2,3],layers=9007199254740993", {"widths": (1, 2, 3), "layers": 2**53 + 1}),
        ("widths=4,5,name=vocab.json", {"widths": (4, 5), "name": "vocab.json"}),
        ("optimizer={beta: 1e-2}", {"optimizer": {"kind": "adam", "beta": 0.01}}),
        ('{"rate": 2, "name": "no", "extra": "1"}', {"rate": 2.0, "name": "no", "extra": "1"}),
    ],
)
def test_each_value_gets_its_defaults_type(text, expected):
    assert repr(read(text)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate=fast", "rate must be a finite number"),
        ("rate=nan", "rate must be a finite number"),
        ("rate=0,2", "rate must be a finite number"),
        ("layers=2.5", "layers must be an integer"),
        ("shuffle=maybe", "shuffle must be true or false"),
        ("widths=[1,x]", r"widths\[1\] must be an integer"),
        ("optimizer={beat: 1}", "Did you mean optimizer.beta"),
        ("rate=1,rate=2", "only once"),
        ("{rate: 1, rate: 2}", "there twice"),
        ("{name: null}", "name must be text"),
        ("=1", "must be like"),
    ],
)
def test_a_wrong_value_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_random_params_read_back_from_text_json_and_yaml(tmp_path):
    rng = random.Random(0)
    for _ in range(60):
        values = {
            "rate": rng.choice([1e-7, 3.0, -2.5e20, rng.random()]),
            "layers": rng.randrange(-5, 10**20),
            "shuffle": rng.random() < 0.5,
            "name": "".join(rng.choices("no1.,=[é #:", k=rng.randrange(6))),
            "widths": [rng.randrange(9) for _ in range(rng.randrange(4))],
        }
        expected = values | {"widths": tuple(values["widths"])}
        pairs = (f'{k}="{v}"' if k == "name" else f"{k}={v}" for k, v in values.items())
        assert read(",".join(pairs)) == expected
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        texts = {"p.json": json.dumps(values, indent="\t"), "p.yaml": yaml.safe_dump(values)}
        for name, text in texts.items():
            (tmp_path / name).write_text(text, encoding, newline=rng.choice(["\n", "\r\n"]))
            assert read(str(tmp_path / name)) == expected


def test_any_text_is_read_or_refused():
    rng, outcomes = random.Random(0), set()
    pieces = [*DEFAULTS, *"==,,[]{}:'\" 1.-*&!\t\0", "true"]
    for _ in range(2000):
        try:
            start = f"{rng.choice([*DEFAULTS])}="
            outcomes.add(type(read(start + "".join(rng.choices(pieces, k=rng.randrange(6))))))
        except UsageError:
            outcomes.add(UsageError)
    assert outcomes == {dict, UsageError}
