load("@tpu_trainer//:defs.bzl", "tpu_trainer_recipe")

py_library(
    name = "network",
    srcs = ["network.py"],
    deps = ["@tpu_trainer"],
)

# //curve:recipe.train, .eval, .train_and_eval, .predict, .export, .report and .preflight
tpu_trainer_recipe(
    name = "recipe",
    srcs = ["recipe.py"],
    data = ["points.csv"],
    flags = ["--save_checkpoints_steps=100"],
    visibility = ["//visibility:public"],
    deps = [":network"],
)

py_binary(
    name = "sweep",
    srcs = ["sweep.py"],
    deps = [
        ":recipe",
        "@tpu_trainer",
    ],
)

py_test(
    name = "recipe_test",
    size = "medium",
    srcs = ["recipe_test.py"],
    deps = [
        ":recipe",
        "@tpu_trainer",
    ],
)
