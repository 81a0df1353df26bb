# Needs only Python 3.11+ and make. Everything is installed inside the checkout.
PYTHON ?= python3
UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv

.PHONY: install demo test test-quick test-examples test-distributed test-storage test-accelerators test-extras test-tf220 lint lock reference

install: .venv/installed

demo: .venv/installed
	.venv/bin/tpu-trainer demo

# Three at a time on two cores, since many tests wait for a signal, a lease or a slow bucket.
test: .venv/installed
	.venv/bin/pytest -n 3 --dist loadfile --ignore=tests/storage --ignore=tests/examples \
		--ignore=tests/distributed

# What to run between edits: a minute of tests that cross every layer.
test-quick: .venv/installed
	.venv/bin/pytest -n 2 --dist loadfile $(QUICK)

QUICK := tests/experiment tests/cli/test_parsing.py tests/estimator/test_training.py \
	tests/estimator/test_inference.py tests/engine/test_loop.py tests/engine/test_session.py

# The examples, and the tutorial's commands as they are printed.
test-examples: .venv/installed
	.venv/bin/pytest -n 2 tests/examples

# Several workers, as real processes on loopback.
test-distributed: .venv/installed
	.venv/bin/pytest tests/distributed

# Against a simulated Cloud Storage bucket.
test-storage: .venv/installed
	.venv/bin/pytest -n 3 --dist loadfile tests/storage

# On simulated devices, which g++ compiles against each wheel's headers. See tests/simulators/.
ON_ANY_DEVICE := tests/accelerators tests/engine/test_replicas.py tests/engine/test_loop.py \
	tests/engine/test_randomness.py tests/engine/test_keras.py tests/estimator \
	tests/engine/test_collectives.py tests/engine/test_model_parallelism.py \
	tests/reliability/test_signals.py
SIMULATED := PYTHONPATH=tests TF_CPP_MIN_LOG_LEVEL=3

test-accelerators: .venv-tpu/installed .venv/installed
	$(SIMULATED) .venv-tpu/bin/python -m simulators.devices tpu \
		.venv-tpu/bin/pytest -n 2 --dist loadfile $(ON_ANY_DEVICE) \
		tests/engine/test_tf1_control_flow.py tests/experiment/test_own_recipe.py
	$(SIMULATED) .venv-tpu/bin/python -m simulators.devices tpu:4 \
		.venv-tpu/bin/pytest tests/engine/test_replicas.py tests/engine/test_randomness.py \
		tests/engine/test_model_parallelism.py \
		tests/engine/test_collectives.py::test_random_collectives_and_their_gradients
	TPU_LOAD_LIBRARY=0 .venv-tpu/bin/pytest tests/tpu/test_preflight.py
	$(SIMULATED) .venv/bin/python -m simulators.devices gpu \
		.venv/bin/pytest -n 2 --dist loadfile tests/legacy/test_differential.py $(ON_ANY_DEVICE)

# The TPU compiler and Ray are large, and slow every import of TensorFlow beside them.
# WITHOUT_LIBTPU=1 leaves the compiler out, and its tests then skip.
test-extras: .venv-extras/installed
	.venv-extras/bin/pytest tests/tpu/test_preflight.py tests/distributed/test_ray.py

# TPUs stop at TensorFlow 2.20, so the engine must pass there too.
test-tf220: .venv-tf220/installed
	.venv-tf220/bin/pytest -n 2 --dist loadfile tests/engine tests/estimator

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo

# docs/reference.md, from the docstrings.
reference: .venv/installed
	.venv/bin/python tools/api_reference.py

COMPILE := $(UV) pip compile pyproject.toml --group dev --universal --python-version 3.11 \
	--no-header --no-annotate --quiet

# TensorFlow 2.20 cannot write a graph as text with protobuf 7, as a CheckpointSaverHook does.
lock: $(UV)
	$(COMPILE) --extra preflight --extra ray -o requirements/extras.lock
	$(COMPILE) -o requirements/default.lock
	printf '%s\n' 'tensorflow==2.20.*' 'protobuf<7' | $(COMPILE) -c - -o requirements/tf220.lock

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv==$(UV_VERSION)

# Takes a sed script that edits the lock on its way in.
define install_from_lock
	$(UV) venv --quiet --allow-existing --python .tools/uv/bin/python $(@D)
	sed -e '$(1)' $< | $(UV) pip sync --quiet --compile-bytecode --python $(@D) -
	$(UV) pip install --quiet --python $(@D) --no-deps --no-build-isolation --editable .
	touch $@
endef

.venv/installed: requirements/default.lock pyproject.toml | $(UV)
	$(install_from_lock)

.venv-extras/installed: requirements/extras.lock pyproject.toml | $(UV)
	$(call install_from_lock,$(if $(WITHOUT_LIBTPU),/^libtpu==/d))

.venv-tf220/installed: requirements/tf220.lock pyproject.toml | $(UV)
	$(install_from_lock)

# The TPU's wheel in place of the plain one. The simulator stands in for its libtpu.
.venv-tpu/installed: requirements/tf220.lock pyproject.toml | $(UV)
	$(call install_from_lock,s/^tensorflow==/tensorflow-tpu==/)
