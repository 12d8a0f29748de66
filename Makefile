# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# Drivers before 580 run only CUDA 12.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
CUDA := $(if $(DRIVER),$(shell test $(DRIVER) -ge 580 && echo cuda || echo cuda12))

.PHONY: demo test lint thorough fuzz sanitize opinfo architectures pretrained performance installs oldest

demo: .venv-demo/ready
	.venv-demo/bin/fusewright demo

# The workers fill every core, so a thread that spins while it waits takes time from another test.
# Several tests start Python, which must not compile PyTorch's source each time.
test: lint
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive .venv/bin/pytest -n auto --dist worksteal --examples 16

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

thorough: lint
	OMP_WAIT_POLICY=passive .venv/bin/pytest -n auto --dist worksteal --thorough

# Long sweeps of random programs and of random schedules; choose others with SEED=n.
SEED ?= 1
fuzz: .venv/ready
	.venv/bin/pytest -n auto tests/fusion/test_fuzz.py tests/api/test_numpy_programs.py tests/torch/test_fuzz.py tests/torch/test_decode_regions.py tests/torch/test_recomputing.py tests/api/test_residuals.py -k programs --thorough --examples 1000 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_matmul_fuzz.py --thorough --examples 2400 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_gemv_fuzz.py --thorough --examples 1200 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_grouped.py -k fuzz --thorough --examples 2400 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_contractions.py --thorough --examples 800 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_sort.py -k random --thorough --examples 2400 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/ops/test_grouping.py -k random --thorough --examples 4000 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_attention_fuzz.py --thorough --examples 1500 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/templates/test_scan.py -k random --thorough --examples 1000 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/cudnn/test_fuzz.py --thorough --examples 240 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/cudnn/test_saved.py tests/cutlass/test_fuzz.py --thorough --examples 1000 --fuzz-seed $(SEED)
	.venv/bin/pytest -n auto tests/plan/test_saving.py tests/system/test_faults.py -k "damaged or smaller or interrupt" --thorough --examples 400 --fuzz-seed $(SEED)
	.venv/bin/python -m tests.schedule.random_schedules emulator cpu --accepted 5000 --seed $(SEED)
	$(if $(CUDA),.venv/bin/python -m tests.schedule.random_schedules cuda --accepted 1000 --seed $(SEED))

# The torch.compile back end against eager. Stop the first at any time, and it goes on from there.
DEVICE ?= cpu
opinfo: .venv/ready
	.venv/bin/python -m tests.torch.opinfo .opinfo-$(DEVICE).jsonl --device $(DEVICE)

# Tiny configurations of 40 architectures against eager. The 13 from timm run if timm is installed.
architectures: .venv/ready
	OMP_WAIT_POLICY=passive .venv/bin/pytest -n auto --dist worksteal --thorough tests/torch/test_architectures.py

pretrained: .venv/ready
	.venv/bin/pytest -s tests/torch/test_models.py --pretrained --thorough
	.venv/bin/pytest -s tests/torch/test_generate.py -k "smollm2 or float64 or chat" --pretrained --thorough

# Clean installs of the last commit, from a wheel and from git, with and without the extras.
installs:
	$(PYTHON) tests/installs.py

# The tests, with each dependency at the least version that pyproject.toml allows.
oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable '.[test-unpinned]' $$($(PYTHON) tests/installs.py --floors)
	OMP_WAIT_POLICY=passive .venv-oldest/bin/pytest -n auto --dist worksteal --examples 8

# Measures the kernels, and rewrites their tables and chart in docs/.
performance: .venv/ready
	.venv/bin/python benchmarks/report.py

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
sanitize: .venv/ready
	PYTHON=.venv/bin/python tests/sanitize.sh

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --editable '.[test]'
	touch $@
