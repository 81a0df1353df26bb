import random

import pytest

from support.processes import run_python
from tpu_trainer.bootstrap.options import parse_step_range
from tpu_trainer.cli import main, parser
from tpu_trainer.cli.commands import COMMANDS
from tpu_trainer.cli.flags import FLAGS
from tpu_trainer.common.errors import UsageError


def test_the_2018_scripts_flags_keep_their_names():
    given = {
        "tpu": "name", "tpu_zone": "zone", "gcp_project": "project", "data_dir": "a-b",
        "model_dir": "c", "dataset": "cifar-100", "config": "revnet-110", "use_tpu": False,
        "num_shards": 8, "iterations_per_loop": 7, "mode": "eval", "eval_timeout": 3,
        "steps_per_eval": 4,
    }  # fmt: skip
    for spell in (str, lambda name: name.replace("_", "-")):
        call = parser.parse([f"--{spell(name)}={value}" for name, value in given.items()])
        assert call.command is COMMANDS["eval"]
        assert call.config.given_values() | {"mode": call.flags.mode} == given
    assert parser.parse(["--no-use-tpu"])[0] is COMMANDS["train_and_eval"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --train_step=3", "no flag --train_step. Did you mean --train_steps?"),
        ("trian", "no command 'trian'. Did you mean train?"),
        ("--train_steps=0", "--train_steps=0"),
        ("--learning_rate=nan", "must be a positive number"),
        ("--config=resnet", "revnet-38|revnet-110"),
        ("train --mode=eval", "received train and --mode=eval"),
        ("--epochs=1 --train_steps=2", "Only one of --train_steps and --epochs"),
        ("demo --data_dir=x", "demo has no flag --data_dir"),
        ("--use_tpu False", "--use_tpu=False"),
        ("--model_dir=", "is empty"),
        ("train --profile_steps=9,3", "FIRST,LAST"),
        ("-n 2 --use_tpu=false", "one replica"),
        ("run --preflight=v5e-7 x.py", "comes in the sizes 1, 4, 8"),
    ],
)
def test_a_wrong_command_line_gets_one_line_and_status_2(capsys, arguments, message):
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)


def test_ray_sgds_flags_and_predicts_paths():
    flags = parser.parse(
        ["-n", "2", "--batch-size", "64", "--smoke-test", "--augment-data", "--use-gpu"]
    ).config
    assert (flags.num_replicas, flags.train_batch_size, flags.smoke_test) == (2, 64, True)
    assert parser.split_off_program(["run", "-n", "2", "x.py", "-n"])[1] == ["x.py", "-n"]
    assert parser.parse(["predict", "a", "--model_dir=m", "train"]).paths == ["a", "train"]
    assert parser.parse(["--mode=predict", "a"]).paths == ["a"]


def test_any_step_range_is_parsed_or_refused():
    rng = random.Random(0)
    for _ in range(300):
        first, last = rng.randrange(1, 50), rng.randrange(1, 50)
        text = f"{first}{rng.choice([',', ', ', '-', ':'])}{last}"
        if first <= last:
            assert parse_step_range(text) == range(first - 1, last)
        with pytest.raises(UsageError):
            parse_step_range(text + rng.choice([",", "x", ",1", ".5"]) * (first <= last))


def test_any_command_line_is_parsed_or_refused():
    rng, names = random.Random(0), list(FLAGS)
    values = ["", "0", "-1", "7", "1e3", "true", "inf", "é", "a b", "9" * 30, "--", "train"]
    words = [*" ".join(COMMANDS).split(), "-", "--", "--=", "-x"]
    outcomes = set()
    for _ in range(300):
        arguments = [f"--{rng.choice(names)}{rng.choice(['=', ''])}{rng.choice(values)}"]
        arguments += rng.sample(words, rng.randint(0, 2))
        try:
            outcomes.add(
                parser.parse(rng.sample(arguments, len(arguments)))[0] in COMMANDS.values()
            )
        except UsageError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_help_loads_no_tensorflow_and_defines_no_global_flags():
    done = run_python("""
        import sys
        from absl import flags
        from tpu_trainer.cli import main
        assert main(["--help"]) == 0
        assert "tensorflow" not in sys.modules and "model_dir" not in flags.FLAGS
    """)
    assert all(f"--{name}" in done.stdout for name in FLAGS)
