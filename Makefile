# TORCH is handed to pip when an environment is first made: make demo TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
OLDEST_TORCH = $(shell sed -n 's/^torch>=\([0-9.]*\).*/torch==\1/p' requirements.txt)

.PHONY: demo test test-slow test-oldest lint bench gpu-check

demo: .venv/demo.ready  # from the sample's text to an answer
	.venv/bin/python data_process.py
	.venv/bin/python pretrain.py --data_dir data/sample_tokens --epochs 12 --out_dir out/demo/pretrain
	.venv/bin/python sft.py --init_from out/demo/pretrain --batch_size 8 --out_dir out/demo/sft
	.venv/bin/python chat.py --model out/demo/sft --temperature 0 --prompt "What is a cria?"

test: .venv/test.ready
	.venv/bin/python -m pytest -q -n 2 -m "not slow"

test-slow: .venv/test.ready  # the rest
	.venv/bin/python -m pytest -q -n 2 -m slow

test-oldest: .venv-oldest/oldest.ready  # what depends most on torch's version, under the oldest that we allow
	.venv-oldest/bin/python -m pytest -q tests/training/test_precision.py tests/training/test_gpu_path.py \
		tests/training/test_init.py tests/runtime/test_fast_paths.py -k "not transformers" \
		tests/project/test_one_model.py::test_the_probe_is_what_stored_forks_hold \
		tests/runtime/test_memory.py::test_base_at_batch_32_fits_and_a_dry_run_writes_nothing

lint: .venv/test.ready
	.venv/bin/python -m ruff check .
	.venv/bin/python -m ruff format --check .
	.venv/bin/python -m mypy

bench: .venv-bench/bench.ready  # apart, since litgpt holds back packages that the tests need newer
	.venv-bench/bin/python benchmarks/speed.py pretraining sft generation $(if $(CHATS),--chats $(CHATS)) $(if $(TOKENIZER),--tokenizer $(TOKENIZER))
	.venv-bench/bin/python benchmarks/speed.py pretraining --compile

gpu-check:  # installs nothing, so that it needs no network; see docs/gpu.md
	$(if $(wildcard .venv/test.ready),.venv/bin/python,$(PYTHON)) benchmarks/gpu_check.py $(PARTS) $(if $(NANOCHAT),--nanochat $(NANOCHAT))

.venv/demo.ready: PACKAGES = -r requirements.txt
.venv/test.ready: PACKAGES = ".[test]"
.venv-oldest/oldest.ready: override TORCH = $(OLDEST_TORCH)
.venv-oldest/oldest.ready: PACKAGES = -r requirements.txt pytest
.venv-bench/bench.ready: PACKAGES = ".[bench]"
%.ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q $(TORCH)
	$(@D)/bin/python -m pip install -q $(PACKAGES)
	$(@D)/bin/python -m pip uninstall -qq -y crialm  # the checkout is what runs
	touch $@
