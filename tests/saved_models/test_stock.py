"""export.py on a fork's model, with and without --drop."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from chat_models import export, save_random_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from model import Llama, ModelConfig


@dataclass(frozen=True)
class ForkConfig(ModelConfig):
    dropout: float = 0.1
    future_tokens: int = 2
    doubled: bool = True


@pytest.fixture
def fork(monkeypatch):
    """Saves a model with a multi-token head and dropout. Its other parts are used if named."""
    build, forward = Llama.__init__, Llama.forward

    def save(*used):
        def build_fork(self, config):
            build(self, config)
            self.heads = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(config.future_tokens))
            self.model.register_buffer("updates", torch.tensor(7))
            for layer in self.model.layers:
                layer.gain = torch.nn.Parameter(torch.ones(1))

        def forward_fork(self, tokens):
            logits = torch.nn.functional.dropout(forward(self, tokens), self.config.dropout, self.training)
            if "updates" in used and self.model.updates > 1000:
                logits = 2 * logits
            if "gain" in used:
                logits = logits * self.model.layers[1].gain
            return logits * 2 if "doubled" in used and self.config.doubled else logits

        monkeypatch.setattr(Llama, "__init__", build_fork)
        monkeypatch.setattr(Llama, "forward", forward_fork)
        for module in ("chat_models", "saved_models.config_json", "saved_models.miniature"):
            monkeypatch.setattr(f"{module}.ModelConfig", ForkConfig)
        return save_random_model()[0]

    return save


ADDED = ["dropout", "future_tokens", "doubled", "heads", "gain", "model.updates"]


def test_without_its_training_parts_a_fork_is_a_stock_llama(fork):
    model = fork()
    export("--out", "small", "--dtype", "bf16", "--drop", *ADDED)
    export("--out", "stock", "--drop", *ADDED)
    assert load_file("small/model.safetensors").keys() == load_file("stock/model.safetensors").keys()
    config = json.loads(Path("stock/config.json").read_bytes())
    assert config["model_type"] == "llama" and not config.keys() & {*ADDED, "fork_fields"}
    reference, loading = AutoModelForCausalLM.from_pretrained("stock", output_loading_info=True)
    assert not any(loading.values())
    ids = torch.randint(1000, (1, 128))
    torch.testing.assert_close(reference(ids).logits, model(ids), atol=1e-4, rtol=0)


def test_its_gguf_is_that_of_the_stock_folder(fork, monkeypatch):
    fork()
    export("--out", "fork.gguf", "--drop", *ADDED)
    export("--out", "stock", "--drop", *ADDED)
    folder = Path.cwd()
    monkeypatch.undo()
    monkeypatch.chdir(folder)
    export("--out", "stock.gguf", model="stock")
    assert Path("fork.gguf").read_bytes() == Path("stock.gguf").read_bytes()


@pytest.mark.parametrize(
    ("used", "flags", "message"),
    [
        ([], [], "dropout, future_tokens, doubled and 7 more, which a stock LLaMA lacks.*--drop NAME"),
        ([], ["--format", "gguf"], "a stock LLaMA lacks.*--drop NAME"),
        ([], ["--drop", *ADDED[:4], "updates", "layers.0.gain"], "has model.layers.1.gain, which"),
        ([], ["--drop", *ADDED, "head"], "--drop head matches no weight.*adds dropout"),
        ([], ["--drop", *ADDED, "lm_head"], "--drop lm_head matches no weight"),
        ([], ["--drop", *ADDED, "mlp"], "--drop mlp matches no weight"),
        ([], ["--drop", *ADDED, "rope_theta"], "--drop rope_theta matches no weight"),
        ([], ["--format", "peft", "--drop", "heads"], "--drop is for a whole model"),
        (["gain"], ["--drop", *ADDED], "changes the model's output"),
        (["doubled"], ["--drop", *ADDED], "changes the model's output"),
    ],
)
def test_what_would_not_be_the_same_stock_model_is_refused(fork, used, flags, message):
    fork(*used)
    with pytest.raises(SystemExit, match=message):
        export("--out", "stock", *flags)
    assert os.listdir() == ["model"]


def test_a_buffer_that_acts_only_at_its_trained_value_cannot_be_dropped(fork):
    fork("updates")
    weights = {name: weight.clone() for name, weight in load_file("model/model.safetensors").items()}
    save_file(weights | {"model.updates": torch.tensor(2000)}, "model/model.safetensors")
    with pytest.raises(SystemExit, match="changes the model's output"):
        export("--out", "stock", "--drop", *ADDED)
