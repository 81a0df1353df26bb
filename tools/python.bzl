"""Runs this repository's package on a virtual environment. Needs no external repository."""

# The folder of the runfiles that holds the package. Under WORKSPACE, Python rules make a package
# named tpu_trainer out of this repository's own folder, so none of our Python files may be there.
SITE = "tpu_trainer_site"

def _installed_package(ctx):
    prefix = "../%s/" % ctx.label.workspace_name
    links = {
        SITE + "/tpu_trainer/" + file.short_path.removeprefix(prefix).removeprefix("trainer/"): file
        for file in ctx.files.srcs
    }
    return DefaultInfo(runfiles = ctx.runfiles(root_symlinks = links))

installed_package = rule(
    _installed_package,
    doc = "Lays trainer/, input/ and models/ out in the runfiles as a wheel installs them.",
    attrs = {"srcs": attr.label_list(allow_files = True)},
)

def _quote(word):
    return "'%s'" % word.replace("'", "'\\''")

def in_runfiles(path):
    """A word of shell for a path that is relative to the root of the runfiles."""
    return '"$runfiles"/' + _quote(path)

def write_launcher(ctx, command, python_path):
    """Writes the script that starts Python.

    Args:
      ctx: The context of a rule that has LAUNCHER_ATTRS.
      command: Words of shell, in which "$python" is the interpreter.
      python_path: Folders to import from, relative to the root of the runfiles.

    Returns:
      The script.
    """
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.expand_template(
        template = ctx.file._launcher,
        output = script,
        substitutions = {
            "%SITE%": SITE,
            "%PYTHON_PATH%": ":".join([in_runfiles(folder) for folder in python_path]),
            "%COMMAND%": " ".join(command),
        },
        is_executable = True,
    )
    return script

LAUNCHER_ATTRS = {
    "_launcher": attr.label(default = "//tools:launcher.sh.tpl", allow_single_file = True),
}

def _run_module(ctx):
    script = write_launcher(ctx, ['"$python"', "-m"] + ctx.attr.command, [SITE])
    package = ctx.attr.package[DefaultInfo].default_runfiles
    return DefaultInfo(executable = script, runfiles = ctx.runfiles(ctx.files.data).merge(package))

_ATTRS = LAUNCHER_ATTRS | {
    "command": attr.string_list(mandatory = True, doc = "A module, and its first arguments."),
    "package": attr.label(mandatory = True),
    "data": attr.label_list(allow_files = True),
}

python_binary = rule(_run_module, attrs = _ATTRS, executable = True)
python_test = rule(_run_module, attrs = _ATTRS, test = True)
