PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-gpu lint pretrained results

demo: .venv/.installed
	$(BIN)/emospike train demo-faces

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2

# Every step runs even if an earlier one fails, and gpu-report.zip gets all their output.
REPORT := runs/gpu-report
test-gpu: SHELL := bash
test-gpu: .venv/.installed-dev
	@$(BIN)/python -c "import sys; from emospike.utils.devices import gpu_count; gpu_count() or sys.exit('No CUDA GPU was found.')"
	rm -rf $(REPORT) gpu-report.zip
	mkdir -p $(REPORT)
	@set -o pipefail; status=0; \
	$(BIN)/python -m torch.utils.collect_env > $(REPORT)/environment.txt 2>&1; \
	$(BIN)/pytest -k gpu --junitxml $(REPORT)/tests.xml 2>&1 | tee $(REPORT)/tests.log || status=1; \
	$(BIN)/emospike bench --device cuda --peers --threads 0 --runs 1 --out $(REPORT) 2>&1 | tee $(REPORT)/bench.log || status=1; \
	$(BIN)/python -m zipfile --create gpu-report.zip $(REPORT) || exit 1; \
	echo "gpu-report.zip holds the test results, timings, hardware and versions."; \
	exit $$status

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	PYTHONHASHSEED=0 $(BIN)/mypy  # its inference can depend on the order of a set

# DATA is a directory with cremad.zip, emodb/, ravdess/, fer2013.zip and ferplus_votes.csv.
# The model records its corpus's path, so it is trained in that directory. 192 channels keep it under 2 MB.
pretrained: .venv/.installed-dev
	cd $(DATA) && $(abspath $(BIN))/emospike train cremad.zip --model lif --holdout 0.1 --set channels=32,64,128,192 \
		--set epochs=36 --set noisy_copies=2 --set teacher=openai/whisper-base --out $(abspath runs/pretrained-speech) --resume
	cd $(DATA) && $(abspath $(BIN))/python $(abspath scripts/fit_pretrained_readout.py runs/pretrained-speech)

results: .venv/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" bash scripts/measure_results.sh $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# BindsNET is plain Python and runs on 3.14, but its metadata stops at 3.13.
.venv/.bindsnet: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python 'bindsnet>=0.3.4,<0.3.5'
	touch $@

.venv/.installed: pyproject.toml .venv/.bindsnet
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml .venv/.bindsnet
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
