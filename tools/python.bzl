"""Runs `python -m` on this repository's package. Needs no external repository.

The interpreter is the active virtual environment's, else the one that `make install` made.
"""

_LAUNCHER = """#!/bin/sh
set -eu
site="$(cd "${{TEST_SRCDIR:-$0.runfiles}}/site" && pwd)"
source="$(readlink -f "$site/tpu_trainer/__init__.py")"
python="${{VIRTUAL_ENV:-${{source%/trainer/*}}/.venv}}/bin/python"
if [ ! -x "$python" ]; then
  echo "$python does not exist. Run 'make install' first." >&2
  exit 2
fi
export PYTHONPATH="$site${{PYTHONPATH:+:$PYTHONPATH}}"
cd "${{BUILD_WORKING_DIRECTORY:-.}}"  # Paths in flags are the caller's.
exec "$python" -m {command} "$@"
"""

def _launcher(ctx):
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(script, _LAUNCHER.format(command = " ".join(ctx.attr.command)), True)
    installed = {
        "site/tpu_trainer/" + file.short_path.removeprefix("trainer/"): file
        for file in ctx.files.package
    }
    runfiles = ctx.runfiles(files = ctx.files.data, root_symlinks = installed)
    return DefaultInfo(executable = script, runfiles = runfiles)

_ATTRS = {
    "command": attr.string_list(mandatory = True, doc = "A module, and its first arguments."),
    "package": attr.label(mandatory = True),
    "data": attr.label_list(allow_files = True),
}

python_binary = rule(_launcher, attrs = _ATTRS, executable = True)
python_test = rule(_launcher, attrs = _ATTRS, test = True)
