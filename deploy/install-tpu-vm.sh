#!/usr/bin/env bash
# Installs this checkout on a TPU VM, with tensorflow-tpu and a libtpu that works with it.
#
#   deploy/install-tpu-vm.sh [FOLDER [REQUIREMENTS]]
#
# FOLDER is ~/tpu-trainer-env by default. REQUIREMENTS is a requirements.txt of your own code's.
# It needs python3 with pip, of any version: uv fetches Python 3.11 if the machine lacks it.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
environment="${1:-$HOME/tpu-trainer-env}"
requirements="${2:-}"
tensorflow_tpu=2.20.0
libtpu=0.0.21

scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
python3 -m pip install --quiet --disable-pip-version-check --target "$scratch" \
  "uv==$(sed -n 's/^UV_VERSION := //p' "$checkout/Makefile")"
uv="$scratch/bin/uv"

# We and tf-keras require `tensorflow`, whose files tensorflow-tpu provides.
echo tensorflow > "$scratch/excludes.txt"
"$uv" venv --quiet --allow-existing --python 3.11 "$environment"
"$uv" pip install --quiet --python "$environment" --reinstall-package tpu-trainer \
  --excludes "$scratch/excludes.txt" --constraints "$checkout/requirements/tf220.lock" \
  ${requirements:+--requirements "$requirements"} \
  "$checkout" pip "tensorflow-tpu==$tensorflow_tpu" "libtpu==$libtpu"

# TensorFlow sizes its Cloud Storage cache as it is imported, which a program may do before us.
packages="$("$environment/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
echo 'import tpu_trainer.bootstrap.read_cache as cache; cache.turn_off()' > "$packages/tpu-trainer.pth"

"$environment/bin/tpu-trainer" doctor
echo "Installed. Next: $environment/bin/tpu-trainer doctor --selftest" >&2
