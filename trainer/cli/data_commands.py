"""`data check` and `data convert`."""

from collections.abc import Iterator, Sequence
from typing import Any

from tpu_trainer.cli.parser import Invocation
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import some_of
from tpu_trainer.input import conversion, data_check
from tpu_trainer.input.sources import open_source
from tpu_trainer.input.splits import Splits

_MOST_ROWS = 20


def check(call: Invocation) -> dict[str, Any]:
    config = call.config
    source = open_source(config.data_dir, config.dataset)
    found = data_check.check(source)
    print(f"{source.location}: {len(source.class_names):,} classes")
    for split, findings in found.items():
        print(*_describe(split, findings, source.class_names), sep="\n")
    splits = Splits(source, config.train_split, config.eval_split, config.test_split)
    if config.train_split or config.eval_split or len(source.splits) > 1:
        splits.check()
    return {
        "examples": {split: findings.count for split, findings in found.items()},
        "classes": len(source.class_names),
        "by_class": {
            split: [findings.by_label[label] for label in range(len(source.class_names))]
            for split, findings in found.items()
            if findings.is_labelled
        },
        "bad_files": [name for findings in found.values() for name in findings.bad_files],
        "left_out": source.left_out,
    }


def convert(call: Invocation) -> dict[str, Any]:
    config = call.config
    if config.output_dir is None:
        raise UsageError("data convert needs --output_dir, the folder to write to.")
    for name in ("train_split", "eval_split", "test_split"):
        if name in config.given:
            raise UsageError(f"data convert writes every split whole. Pass --{name} when training.")
    source = open_source(config.data_dir, config.dataset)
    folder, examples = conversion.convert(
        source, config.output_dir, config.image_size, call.flags.shards
    )
    return {"examples": examples, "folder": folder}


def _describe(split: str, found: data_check.Findings, classes: Sequence[str]) -> Iterator[str]:
    sizes = [f"{width}x{height}" for (width, height), _ in found.sizes.most_common()]
    yield f"{split}: {found.count:,} images; sizes {some_of(sizes, 3) or 'none'}"
    if found.is_labelled and found.count:
        labels = sorted(range(len(classes)), key=lambda label: -found.by_label[label])
        rows = [
            f"  {found.by_label[label]:>9,} {found.by_label[label] / found.count:>6.1%}  "
            f"{classes[label]}"
            for label in labels
        ]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [f"  ({len(rows) - _MOST_ROWS:,} between)"]
        yield from rows
    for name, problem in found.bad_files.items():
        yield f"  Cannot be decoded: {name} ({problem})"
