# The Python that creates .venv: the newest supported one that runs. A pyenv shim on PATH fails
# unless its version is selected, so pyenv's own installations are tried too.
PYTHON ?= $(shell for v in 3.13 3.12 3.11; do \
	for p in python$$v "$$(pyenv root 2>/dev/null)"/versions/$$v.*/bin/python; do \
		"$$p" -c "import ensurepip" 2>/dev/null && echo "$$p" && exit; \
	done; done; echo python3)
BIN := .venv/bin

# JAX's build for an accelerator: cuda, cuda13 or tpu. Unless EXTRAS is given, `make train` takes
# the one for this machine, and `make train EXTRAS=` the CPU's. TPUs are known by their PCI ids.
ifneq ($(filter train,$(MAKECMDGOALS)),)
ifeq ($(origin EXTRAS),undefined)
EXTRAS := $(shell if nvidia-smi -L 2>/dev/null | grep -q "^GPU"; then echo cuda; \
	elif grep -qsE "^PCI_ID=1AE0:00(27|56|5E|62|63|6F|76|7C|83)" /sys/bus/pci/devices/*/uevent; \
	then echo tpu; fi)
endif
endif

.PHONY: install train test test-all test-newest lint docs site lock

install: .venv/installed-dev$(EXTRAS)

train: .venv/installed-$(EXTRAS)
	$(BIN)/purejaxppo train cartpole --seeds 8 --report

# Known answers and kernels are compiled as users' programs are, and the rest for a quick start.
test: install
	$(BIN)/pytest -n 2 -rs -m "not slow and not known_answer"
	$(BIN)/pytest -n 2 -rs -m "not slow and known_answer" --as-users

test-all: test
	$(BIN)/pytest -n 2 -rs -m "slow and not known_answer"
	$(BIN)/pytest -n 2 -rs -m "slow and known_answer" --as-users

# gymnax caps jax, so the newest is installed over it.
test-newest:
	"$(PYTHON)" -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet -e . pytest pytest-xdist distrax
	.venv-newest/bin/python -m pip install --quiet --upgrade --no-warn-conflicts jax flax optax chex
	.venv-newest/bin/pytest -n 2 -m "not slow" --as-users tests/core tests/kernels

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m experiments.manual.reference
	$(BIN)/python -m experiments.manual.walkthrough
	$(BIN)/python -m experiments.manual
	$(MAKE) site

# Builds site/ from the pages as they are, and changes no tracked file.
site: install
	$(BIN)/mkdocs build --strict

# Needs uv. One file serves Python 3.11 to 3.13.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.txt

# pip comes last, so a .venv that was left half made is made again.
$(BIN)/pip:
	"$(PYTHON)" -m venv .venv

.venv/installed-$(EXTRAS): pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.txt -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch $@

.venv/installed-dev$(EXTRAS): .venv/installed-$(EXTRAS)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
	@touch $@
