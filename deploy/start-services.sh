#!/usr/bin/env bash
# Installs this checkout on a TPU VM, once, and starts training. A start-up script calls it as root,
# at every boot and on every host.
#
#   MODEL_DIR=gs://... FLAGS='--config=... --data_dir=gs://...' deploy/start-services.sh
#   SCRIPT=main.py FLAGS='...' [EVAL_FLAGS='...'] CODE_DIR=/opt/code deploy/start-services.sh
#
# docs/cloud-tpu.md has every variable.
#
# The services are started from here, and never enabled: at a boot they would otherwise run beside
# an unfinished install, or with the flags of the boot before.
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
root="${DESTDIR:-}"
environment="$root/opt/tpu-trainer"
units="$root/etc/systemd/system"
export HOME="${HOME:-/root}"  # A start-up script has none.

refuse() { echo "start-services.sh: $*" >&2; exit 2; }
if [ -z "${SCRIPT:-}" ]; then
  : "${MODEL_DIR:?must name the folder of the run, such as gs://BUCKET/runs/a, unless SCRIPT is set}"
elif [ -n "${MODEL_DIR:-}" ]; then
  refuse "MODEL_DIR is for a recipe; received it with SCRIPT=$SCRIPT. Name the folder in FLAGS."
fi
code="${CODE_DIR:-/}"
[[ $code == /* && -d $code ]] || refuse "CODE_DIR must be a folder's absolute path; received $code."
requirements=
if [ -n "${CODE_DIR:-}" ] && [ -f "$code/requirements.txt" ]; then
  requirements="$code/requirements.txt"
fi

# The mark is a copy of the requirements, so a change to them installs again.
if ! cmp --silent "${requirements:-/dev/null}" "$environment/installed"; then
  rm -f "$environment/installed"
  (cd "$code" && "$here/install-tpu-vm.sh" "$environment" ${requirements:+"$requirements"})
  sync  # The mark must not reach the disk before the files do.
  cat "${requirements:-/dev/null}" > "$environment/installed"
fi

{
  for name in MODEL_DIR SCRIPT FLAGS EVAL_FLAGS; do
    [ ! -v "$name" ] || echo "$name=${!name//$'\n'/ }"
  done
  [ -z "${TPU_NAME:-}" ] || printf '%s\n' "TPU_NAME=$TPU_NAME" TPU_LOAD_LIBRARY=0
} > "$root/etc/tpu-trainer.env"

cp "$here"/*.service "$units/"
for unit in tpu-trainer tpu-trainer-eval; do
  mkdir -p "$units/$unit.service.d"
  {
    printf '[Service]\nWorkingDirectory=%s\n' "${code//%/%%}"
    [ -z "${SCRIPT:-}" ] || cat "$here/$unit.script.conf"
  } > "$units/$unit.service.d/start-services.conf"
done
systemctl daemon-reload

if [ -n "${TPU_NAME:-}" ]; then
  systemctl start tpu-trainer-worker
  worker="$(curl --fail --silent --show-error --retry 10 --retry-connrefused \
    --header 'Metadata-Flavor: Google' \
    http://metadata.google.internal/computeMetadata/v1/instance/attributes/agent-worker-number)"
  [ "$worker" = 0 ] || exit 0  # A pod has one coordinator.
fi
if [ -n "${SCRIPT:-}" ] && [ -z "${EVAL_FLAGS+set}" ]; then
  systemctl start tpu-trainer  # Only its author knows how to make a script evaluate.
else
  systemctl start tpu-trainer tpu-trainer-eval
fi
