load("//tools:python.bzl", "python_binary", "python_test")

filegroup(
    name = "package",
    srcs = glob(
        ["trainer/**", "input/**", "models/**"],
        # The last two are links, which give the package its installed shape.
        exclude = ["**/__pycache__/**", "trainer/input/**", "trainer/models/**"],
    ),
)

[
    python_binary(
        name = name,
        package = ":package",
        command = ["tpu_trainer"] + verb,
    )
    for name, verb in {
        "tpu-trainer": [],
        "demo": ["demo"],
        "train": ["train"],
        "eval": ["eval"],
    }.items()
]

[
    python_test(
        name = suite + "_test",
        size = "large",
        package = ":package",
        command = ["pytest", "tests/" + suite],
        data = glob(["tests/**"], exclude = ["**/__pycache__/**"]) + ["pyproject.toml"],
        tags = ["external"],  # The virtual environment is no tracked input, so never cache.
    )
    for suite in {path.split("/")[1]: None for path in glob(["tests/*/test_*.py"])}
]
