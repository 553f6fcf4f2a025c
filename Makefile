PYTHON ?= python3
VENV ?= .venv
MMCV ?= .venv-mmcv
OLDEST ?= .venv-oldest
NEWEST ?= .venv-newest
WORKERS ?= 2
PYTHONS ?= 3.10 3.11 3.12 3.13 3.14 3.15
# CI sets this to --few-cases, which leaves out four in five cases of the tests that have many.
CASES ?=
BIN := $(VENV)/bin
# What a change in torch is likeliest to break. These need no package but pytest. The test that is left out takes
# features away by itself, so one torch is enough for it.
CORE := $(CASES) -m "not libraries" --deselect tests/torch_api/test_lost_features.py::test_no_verdict_is_wrong \
	tests/torch_api tests/confine/test_writers.py tests/cli/test_shards.py tests/passes/test_batch_norm.py \
	$(addprefix tests/engine/test_,$(addsuffix .py,api backend lending process_state stored tools)) \
	$(foreach seed,1 2 3,"tests/script/test_generated.py::test_a_dry_run_meets_the_real_runs_first_failure[$(seed)]") \
	tests/engine/test_world.py tests/script/test_hangs.py::test_uneven_shards \
	"tests/script/test_ranks.py::test_a_healthy_loop_ends[join]" "tests/script/test_no_gpu.py::test_a_script_that_names_cuda_runs[moves]" \
	"tests/script/test_delivery.py::test_the_repairs_reach[a compiled step]"

.PHONY: demo test test-slow lint gate test-libraries test-oldest test-newest test-gpu-path test-mmcv test-package test-pythons
.PHONY: test-cuda fuzz fuzz-scripts texts reports benchmark benchmark-libraries docs

# The dry run finds a fault, so its exit status is 1. That script is known to be harmless, so it needs no Landlock.
demo: $(VENV)/.ready
	$(BIN)/fxguard dry-run --unconfined examples/train.py; test $$? -eq 1
	$(BIN)/python examples/model.py

test: $(VENV)/.ready
	$(BIN)/pytest -n $(WORKERS) -m "not slow and not libraries and not packaging and not zoo_on_gpu"

test-slow: $(VENV)/.ready
	$(BIN)/pytest -n $(WORKERS) -m "slow and not libraries and not zoo_on_gpu" $(CASES)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gate: $(VENV)/.ready
	$(BIN)/fxguard check

# The libraries are installed in the recipe: after a prerequisite, a parallel make would start this longest job last.
test-libraries: $(VENV)/.ready
	$(MAKE) $(VENV)/.models
	$(BIN)/pytest -m libraries tests/integration tests/cli tests/confine tests/cuda
	$(BIN)/pytest tests/passes -k divisor_cliff

# The core tests on the oldest torch and Python, from conda-forge. Needs micromamba.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -c "import torch; assert torch.__version__.startswith('2.6.'), 'installing replaced torch'"
	micromamba run -p $(abspath $(OLDEST)) $(OLDEST)/bin/python -m pytest -q $(CORE)

test-newest: $(NEWEST)/.ready
	$(NEWEST)/bin/pip freeze | grep -x -f tests/requirements-newest.txt
	$(NEWEST)/bin/python -m pytest -q $(CORE)

# The command of docs/cuda.md, with only the packages that it names. With no GPU it runs on the imitated one.
test-gpu-path: $(NEWEST)/.ready
	$(NEWEST)/bin/python -m pytest -q tests/cuda --disable-plugin-autoload $(CASES)

# Real mmcv, and with it torch 2.10, from conda-forge. Needs micromamba.
test-mmcv: $(MMCV)/.ready
	$(MMCV)/bin/python -c "import mmcv.ops"
	micromamba run -p $(abspath $(MMCV)) $(MMCV)/bin/python -m pytest -q tests/integration/test_libraries.py -k mmcv

# The code that edits bytecode or monitors calls, on each supported Python from conda-forge. Needs micromamba, but no torch.
test-pythons: $(PYTHONS:%=.venv-%/.bare)
	set -e; for version in $(PYTHONS); do .venv-$$version/bin/python -m pytest -q --noconftest tests/engine/test_calls.py tests/script/test_functions.py; done

test-package: $(VENV)/.ready
	$(BIN)/pytest -m packaging

test-cuda: $(VENV)/.models
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA GPU'"
	$(BIN)/pytest tests/cuda -m cuda
	$(BIN)/python benchmarks/gpu.py

fuzz: $(VENV)/.ready
	cd tests && $(abspath $(BIN))/python -m fuzz 2000

fuzz-scripts: $(VENV)/.ready
	cd tests && $(abspath $(BIN))/python -m fuzz_scripts 300

# Writes the texts in tests/texts anew, which the tests hold.
texts: $(VENV)/.models
	cd tests && $(abspath $(BIN))/python -m texts

# Writes the reports in tests/recorded anew. `git diff` then shows what a change to the engine does to them.
reports: $(VENV)/.ready
	cd tests && printf 'fuzz\nzoo\n' | xargs -P $(WORKERS) -n 1 $(abspath $(BIN))/python -m recorded

benchmark: $(VENV)/.models
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/detectors.py
	$(BIN)/python benchmarks/axes.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/batch_norm.py
	$(BIN)/python benchmarks/other_tools.py
	$(BIN)/python benchmarks/whole_scripts.py
	$(BIN)/python benchmarks/dry_run.py
	$(BIN)/python benchmarks/ranks.py

# Hours on one core. It goes on where it stopped.
benchmark-libraries: $(VENV)/.models
	$(BIN)/python benchmarks/library_faults.py
	$(BIN)/python benchmarks/architectures.py
	$(BIN)/python benchmarks/architectures.py --second-axis

docs: $(VENV)/.ready
	$(BIN)/python docs/make_rules.py > docs/rules.md

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@

$(VENV)/.models: $(VENV)/.ready
	$(BIN)/pip install --quiet --editable ".[models]"
	touch $@

.venv-%/.bare: pyproject.toml
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python=$* pip
	$(@D)/bin/pip install --quiet pytest bytecode
	touch $@

$(OLDEST)/.torch:
	micromamba create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.10 pip 'pytorch=2.6.0=cpu*'
	touch $@

$(NEWEST)/.torch: tests/requirements-newest.txt
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --requirement $<
	touch $@

$(MMCV)/.torch:
	micromamba create --yes --quiet --prefix $(abspath $(MMCV)) --channel conda-forge python=3.11 pip 'mmcv=2.2.0=cpu*' 'pytorch=2.10'
	$(MMCV)/bin/pip install --quiet opencv-python-headless
	touch $@

$(addsuffix /.ready,$(OLDEST) $(NEWEST) $(MMCV)): %/.ready: %/.torch pyproject.toml
	$*/bin/pip install --quiet pytest --editable .
	touch $@
