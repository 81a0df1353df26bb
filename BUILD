load("//tools:python.bzl", "installed_package", "python_binary", "python_test")

installed_package(
    name = "package",
    srcs = glob(
        [
            "input/**",
            "models/**",
            "trainer/**",
        ],
        # The last two are links, which give the package its installed shape.
        exclude = [
            "**/__pycache__/**",
            "trainer/input/**",
            "trainer/models/**",
        ],
    ),
    visibility = ["//tools/library:__pkg__"],
)

# The library. It is defined in another package, so that this one loads with no Python rules.
alias(
    name = "tpu_trainer",
    actual = "//tools/library",
    visibility = ["//visibility:public"],
)

[
    python_binary(
        name = name,
        command = ["tpu_trainer"] + verb,
        package = ":package",
        visibility = ["//visibility:public"],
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
        command = [
            "pytest",
            "tests/" + suite,
        ],
        data = glob(
            [
                "deploy/**",
                "docs/*.md",
                "examples/**",
                "tests/**",
            ],
            exclude = ["**/__pycache__/**"],
        ) + ["pyproject.toml"],
        package = ":package",
        tags = ["external"],  # The virtual environment is no tracked input, so never cache.
    )
    for suite in {path.split("/")[1]: None for path in glob(["tests/*/test_*.py"])}
]
