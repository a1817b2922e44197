# DEVICE=cuda|rocm|cpu chooses the builds, and is detected by default. VLLM_DEVICE does so for vLLM alone.
BIN := .venv/bin
PYTHON ?= $(if $(realpath $(BIN)/python),$(BIN)/python,python3)
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
INSTALL := $(PYTHON) scripts/install.py
VLLM_RECIPE := scripts/install_vllm_cpu.sh runner/engines/builds.py
# These, and all that they import, may run in a container's Python 3.10.
WORKERS := $(wildcard runner/engines/worker*.py runner/engines/*/worker*.py) runner/launch/rank.py runner/launch/node.py
# A file stays in one process, so that its fixtures are made once. Each process has a Slurm cluster of its own.
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: quick serving-accuracy traces profile-accuracy alarms run test setup engines lint slurm faults benchmarks refit report-speed installs docs snapshot
.PHONY: each-engine transformer-engine always
.NOTPARALLEL: # two pips cannot share an environment

run: .venv/.ready ## measure the small Qwen2-VL at sp=2
	$(BIN)/python -m runner arch=qwen2vl sp=2

# The tests run on CPUs, so beside a GPU build of vLLM they need a CPU build.
test: engines lint ## everything that CI checks
	@grep -qx cpu .venv-vllm/.build || $(MAKE) --no-print-directory .venv-vllm-cpu/.ready
	tests/install_system_packages.sh
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest $(SIDE_BY_SIDE) --durations=20

quick: lint ## the linters, and the tests that start no engine; it needs no root and no network
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest $(SIDE_BY_SIDE) --quick --quiet

setup: .venv/.ready ## .venv, with the AutoSP extra and the development tools

# Each of these files names a build, and changes only when another is chosen.
.venv/.build .venv-vllm/.build: always
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Give Python 3.11 or later, as in PYTHON=python3.12." or 0)'
	@$(INSTALL) choose $(@D)
.venv-vllm/.build: .venv/.build

.venv/.ready: .venv/.build pyproject.toml constraints.txt
	$(INSTALL) torch .venv
	$(BIN)/python $(PIP_INSTALL) --editable '.[autosp,dev]'
	touch $@

engines: ## Megatron and vLLM; if one fails to install, the others still are
	@$(MAKE) --no-print-directory --keep-going each-engine

each-engine: .venv/.megatron .venv/verl/.ready .venv-vllm/.ready transformer-engine

# Only its config files are read, by the tests of the RLHF export.
.venv/verl/.ready: .venv/.ready
	$(BIN)/python $(PIP_INSTALL) --no-deps --upgrade --target .venv/verl verl==0.9.1
	touch $@

# megatron-core declares Python 3.12, and ships a wheel for 3.11 too. All that it needs is in .venv already.
.venv/.megatron: .venv/.ready
	$(BIN)/python $(PIP_INSTALL) --ignore-requires-python --no-deps megatron-core
	touch $@

transformer-engine: .venv/.megatron
	@$(INSTALL) transformer-engine .venv

.venv-vllm/.ready: .venv-vllm/.build $(VLLM_RECIPE)
	$(INSTALL) vllm .venv-vllm
	touch $@

.venv-vllm-cpu/.ready: $(VLLM_RECIPE)
	$(PYTHON) -m venv .venv-vllm-cpu
	$(INSTALL) vllm .venv-vllm-cpu
	touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.10 $(WORKERS)
	$(BIN)/lint-imports --no-logo

slurm: setup ## a shell inside the two-node Slurm cluster that the tests use
	tests/install_system_packages.sh
	$(BIN)/python tests/slurm_cluster.py

faults: setup ## fifty seeded kills and a full disk
	tests/install_system_packages.sh
	FAULT_SEEDS=50 $(BIN)/python -m pytest tests/launch/test_faults.py

alarms: setup ## false alarms and power of `compare`, on 160 real runs; it resumes
	$(BIN)/python benchmarks/compare_alarms.py

report-speed: setup ## what the HTML report costs, up to 10,000 points
	tests/install_system_packages.sh
	$(BIN)/python benchmarks/report_speed.py

profile-accuracy: engines ## predictions after `profile` against real CPU runs; needs an idle machine
	$(BIN)/python benchmarks/profile_accuracy.py

serving-accuracy: engines ## the predicted highest rate against real vLLM on the CPU; needs an idle machine
	$(BIN)/python benchmarks/serve_on_cpu.py

traces: engines ## rehearsals against real CPU runs, and the estimator's memory against rehearsals
	$(BIN)/python benchmarks/trace_against_cpu.py
	$(BIN)/python benchmarks/memory_against_trace.py

refit: setup ## fit the estimator to the published runs, score it, and rewrite its shipped constants
	$(BIN)/python benchmarks/estimator_refit.py --write

installs: setup ## the installed package, on each supported Python
	INSTALL_PYTHONS="$${INSTALL_PYTHONS:-python3.11 python3.12 python3.13}" $(BIN)/python -m pytest tests/test_installed.py

snapshot: setup ## rewrite the pinned predictions, after a change that is meant to move them
	$(BIN)/python tests/snapshot/test_snapshot.py

docs: setup ## rewrite docs/reference.md
	$(BIN)/python scripts/reference.py

benchmarks: engines ## the figures that need only this checkout; each exits 1 on a missed target
	for name in against_release verb_speed sweep_cost plan_speed explain_speed dataset_plan_speed rehearse_speed rlhf_published hf_families autosp_vit autosp_activations autosp_step_time; do \
		$(BIN)/python benchmarks/$$name.py || exit; done
