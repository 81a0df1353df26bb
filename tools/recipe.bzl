"""The rules behind `tpu_trainer_recipe`."""

load(":python.bzl", "LAUNCHER_ATTRS", "in_runfiles", "write_launcher")

def _runfiles_path(ctx, file):
    if file.short_path.startswith("../"):
        return file.short_path.removeprefix("../")
    return ctx.workspace_name + "/" + file.short_path

def _with_absolute_locations(ctx, flag):
    """The command runs in the caller's folder, where a path within the runfiles would not do."""
    for name in ("location", "rootpath"):
        flag = flag.replace("$(%s " % name, "%RUNFILES%/$(rlocationpath ")
    return ctx.expand_location(flag, ctx.attr.data)

def _recipe_main(ctx):
    # By its path, since a module's name could also be found in the caller's folder, or be an alias.
    config = "--config=%RUNFILES%/" + _runfiles_path(ctx, ctx.file.recipe)
    flags = [_with_absolute_locations(ctx, flag) for flag in ctx.attr.flags]
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = ctx.outputs.out,
        substitutions = {
            "%DEPTH%": str(_runfiles_path(ctx, ctx.outputs.out).count("/")),
            "%ARGUMENTS%": json.encode([ctx.attr.command, config] + flags),
        },
    )

recipe_main = rule(
    _recipe_main,
    doc = "Writes a Python program that runs one command on one recipe.",
    attrs = {
        "command": attr.string(mandatory = True),
        "recipe": attr.label(mandatory = True, allow_single_file = [".py"]),
        "flags": attr.string_list(),
        "data": attr.label_list(allow_files = True, doc = "What `flags` may name."),
        "out": attr.output(mandatory = True),
        "_template": attr.label(default = "//tools:recipe_main.py.tpl", allow_single_file = True),
    },
)

def _venv_binary(ctx):
    # buildifier: disable=native-py
    infos = [dep[PyInfo] for dep in ctx.attr.deps]
    sources = depset(ctx.files.srcs, transitive = [info.transitive_sources for info in infos])
    runfiles = ctx.runfiles(transitive_files = sources).merge_all(
        [dep[DefaultInfo].default_runfiles for dep in ctx.attr.deps],
    )

    # As in a py_binary: each library's `imports`, then each repository that has a source.
    imports = depset(transitive = [info.imports for info in infos]).to_list()
    repositories = {_runfiles_path(ctx, file).partition("/")[0]: None for file in sources.to_list()}
    main = in_runfiles(_runfiles_path(ctx, ctx.file.main))

    # The caller's folder must not be importable: its sources would hide those in the runfiles.
    command = ["env", "PYTHONSAFEPATH=1", '"$python"', main]
    script = write_launcher(ctx, command, imports + repositories.keys())
    return DefaultInfo(executable = script, runfiles = runfiles)

venv_binary = rule(
    _venv_binary,
    doc = "A py_binary that runs on a virtual environment, and so needs no toolchain.",
    attrs = LAUNCHER_ATTRS | {
        "srcs": attr.label_list(allow_files = [".py"]),
        "main": attr.label(mandatory = True, allow_single_file = [".py"]),
        # buildifier: disable=native-py
        "deps": attr.label_list(providers = [PyInfo]),
    },
    executable = True,
)
