#!/bin/sh
# Starts Python on a target's runfiles. Written by tools/python.bzl.
set -eu

# A target that is another's `data` has no runfiles of its own.
runfiles="$0.runfiles"
[ -d "$runfiles" ] || runfiles="${RUNFILES_DIR:-${0%.runfiles/*}.runfiles}"
runfiles="$(CDPATH='' cd "$runfiles" && pwd)"

source="$(readlink -f "$runfiles/%SITE%/tpu_trainer/__init__.py")"
checkout="${source%/trainer/*}"
if [ -n "${VIRTUAL_ENV:-}" ]; then
  python="$VIRTUAL_ENV/bin/python"
elif [ -d "$checkout/.venv" ]; then
  python="$checkout/.venv/bin/python"
else
  python=python3
fi
if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("tensorflow"))'; then
  echo "tpu-trainer needs a Python that has TensorFlow, and $python does not. Activate a" \
    "virtual environment and run 'pip install $checkout', or run 'make install' there." >&2
  exit 2
fi

export RUNFILES_DIR="$runfiles"
export PYTHONPATH=%PYTHON_PATH%"${PYTHONPATH:+:$PYTHONPATH}"
cd "${BUILD_WORKING_DIRECTORY:-.}"  # Paths in flags are the caller's.
exec %COMMAND% "$@"
