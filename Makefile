PYTHON ?= python

.PHONY: demo test lint bench gpu-check

demo:  # from the sample's text to an answer
	$(PYTHON) data_process.py
	$(PYTHON) pretrain.py --data_dir data/sample_tokens --epochs 12 --out_dir out/demo/pretrain
	$(PYTHON) sft.py --init_from out/demo/pretrain --batch_size 8 --out_dir out/demo/sft
	$(PYTHON) chat.py --model out/demo/sft --temperature 0 --prompt "What is a cria?"

test:
	$(PYTHON) -m pytest -q -n 2

lint:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench:  # CHATS=files adds the SFT comparison on your conversations instead of the sample's
	$(PYTHON) benchmarks/speed.py pretraining sft generation $(if $(CHATS),--chats $(CHATS))
	$(PYTHON) benchmarks/speed.py pretraining --compile

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py
