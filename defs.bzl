"""tpu-trainer's public macro. See docs/bazel.md."""

load("//tools:recipe.bzl", "recipe_main", "venv_binary")

# Only these are given `flags`. The others would refuse some, or override the run's own run.json.
_TRAINING_COMMANDS = ["train", "train_and_eval"]
_OTHER_COMMANDS = ["eval", "predict", "export", "report", "preflight"]

def tpu_trainer_recipe(
        name,
        srcs,
        main = None,
        deps = [],
        data = [],
        imports = [],
        flags = [],
        binary_rule = None,
        **kwargs):
    """Gives a recipe module a target for each command: NAME.train, NAME.eval, NAME.export, ...

    The others are NAME.train_and_eval, NAME.predict, NAME.report and NAME.preflight. NAME itself
    is a py_library of the module.

        tpu_trainer_recipe(
            name = "reviews",
            srcs = ["reviews.py"],
            data = ["vocabulary.txt"],
            flags = ["--save_checkpoints_steps=500"],
            deps = ["//text:tokenizer"],
        )

    Args:
      name: The library's name, and the first part of each command's.
      srcs: The recipe module, and any other Python files of its own.
      main: The one of `srcs` that defines `model_fn`. By default the only one, else NAME.py.
      deps: The Python libraries that it imports, other than tpu_trainer.
      data: The files that it reads.
      imports: Folders to import from, as for a py_library.
      flags: Flags for train and train_and_eval, which the command line overrides.
        `$(location LABEL)` is the absolute path of one of `data`.
      binary_rule: The rule that builds each command. The default runs on a virtual environment.
        Pass rules_python's `py_binary` to run on its toolchain, with TensorFlow from `deps`.
      **kwargs: Common attributes, such as `visibility` and `tags`, for every target.
    """
    if main == None:
        main = srcs[0] if len(srcs) == 1 else name + ".py"
    if native.package_relative_label(main) not in [native.package_relative_label(s) for s in srcs]:
        fail("The recipe module must be one of srcs; received %r. Name it with `main`." % main)

    # buildifier: disable=native-py
    native.py_library(
        name = name,
        srcs = srcs,
        deps = deps + [Label("//tools/library")],  # Not its alias, which `deps` may have too.
        data = data,
        imports = imports,
        **kwargs
    )
    for command in _TRAINING_COMMANDS + _OTHER_COMMANDS:
        program = "%s_%s_main.py" % (name, command)
        recipe_main(
            name = "%s.%s.main" % (name, command),
            command = command,
            recipe = main,
            flags = flags if command in _TRAINING_COMMANDS else [],
            data = data,
            out = program,
            **kwargs
        )
        (binary_rule or venv_binary)(
            name = "%s.%s" % (name, command),
            srcs = [program],
            main = program,
            deps = [name],
            **kwargs
        )
