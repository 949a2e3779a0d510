"""Models and data small enough to train in moments, and ways to read what a run left."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from scripts import ROOT, call

import sft
from corpus.pretraining import load_pretraining, shared_tokenizer
from corpus.rows import DATA_VERSION, IGNORE, Row, assumed_data, made_up_row
from model import Llama, ModelConfig
from runtime.run_config import RunConfig
from training import step
from training.batches import Loader
from training.build import build_model, empty_model, train_state
from training.config import Objective, Plan
from training.optimizer import OPTIMIZERS, build_optimizers, trained_weights
from training.recipe import tuning_recipe
from training.step import accumulate_gradients

CPU = torch.device("cpu")
SHAPE = ["--dim", 32, "--n_layers", 2, "--n_heads", 4, "--n_kv_heads", 2, "--max_seq_len", 32]
OBJECTIVE = Objective(sft.forward_backward)
COMMON = ["--total_batch_size", 4, "--log_interval", 1, "--device", "cpu"]


def make_toys(folder):
    data, base, sample = folder / "data", folder / "base", ROOT / "data" / "sample"
    call("data_process", sample / "text.jsonl", "--out_dir", data, "--vocab_size", 1024, "--workers", 1)
    flags = {"pretrain": ["--data_dir", data, *SHAPE, *COMMON]}
    call("pretrain", *flags["pretrain"], "--max_steps", 20, "--out_dir", base)
    flags["sft"] = ["--init_from", base, "--data", sample / "chats.jsonl", "--max_seq_len", 96, *COMMON]
    flags["lora"] = [*flags["sft"], "--lora_rank", 4]
    flags["dpo"] = ["--init_from", base, "--data", sample / "pairs.jsonl", "--max_seq_len", 64, *COMMON]

    def command(kind, out, *more, steps=12):
        script = "sft" if kind == "lora" else kind
        return [script, *flags[kind], "--max_steps", steps, "--out_dir", out, *more]

    def train(kind, out, *more, **options):
        call(*command(kind, out, *more, **options))
        return Path(out)

    @functools.cache
    def unbroken(kind):
        """The plain run to compare with, made once. Ask for it only while training is not patched."""
        return train(kind, folder / f"unbroken_{kind}")

    return SimpleNamespace(data=data, base=base, flags=flags, command=command, train=train, unbroken=unbroken)


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def metrics(run):
    lines = (Path(run) / "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line, parse_constant=_refuse) for line in lines]


def log(run):
    return Path(run, "train.log").read_text("utf-8")


def recorded(run):
    return json.loads(Path(run, "settings.json").read_bytes())["settings"]


def series(run, key):
    return {record["step"]: record[key] for record in metrics(run) if key in record}


def events(run, kind):
    return [record for record in metrics(run) if record.get("event") == kind]


def checkpoints(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step_*"))


def final_weights(run):
    return load_file(Path(run) / "final" / "model.safetensors")


def assert_identical(run, other):
    torch.testing.assert_close(final_weights(run), final_weights(other), rtol=0, atol=0)


def assert_same_up_to_rounding(run, other):
    weights = [final_weights(folder) for folder in (run, other)]
    if recorded(run)["embedding_factor"]:
        for tensors in weights:  # the same tolerance for their size: they start at 2, and the rest at 0.02
            tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] / 100
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    for key in ("loss", "grad_norm", "val_loss"):
        torch.testing.assert_close(series(run, key), series(other, key), rtol=1e-4, atol=1e-4)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def toy_config(**changes):
    shape = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    return ModelConfig(**shape | {"max_position_embeddings": 512, "tie_word_embeddings": True} | changes)


def toy_recipe(length, rows, steps, optimizer, learning_rate, **changes):
    """With plain starting weights, and one learning rate."""
    flags = {"max_seq_len": length, "total_batch_size": rows, "max_steps": steps, "optimizer": optimizer}
    settings = sft.Settings(learning_rate=learning_rate, **flags)
    return replace(tuning_recipe(settings, toy_config(), toy_data(length)), **changes)


def random_model(seed=0, **changes):
    """With weights large enough for positions and masks to matter."""
    torch.manual_seed(seed)
    model = Llama(toy_config(**changes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.15)
    return model


def toy_data(length=32, packed=False, rows=1):
    """For a plan or a recipe."""
    return assumed_data(made_up_row(length, packed), rows)


def run_config(shape, recipe, source=None, tokenizer=None, **flags):
    return RunConfig(sft.Settings(**flags), shape, recipe, tokenizer, source)


def trained(state):
    return trained_weights(state.model)


def started(config, plan, objective=OBJECTIVE):
    model = (
        empty_model(config, plan).to(plan.device) if plan.device.type == "meta" else build_model(config, plan)
    )
    return train_state(config, plan, objective, model, build_optimizers(model, config.recipe))


def toy_state(
    rows=8, length=32, optimizer="adamw", batch_size=8, dtype=torch.float32, device=CPU, recipe=None, **plan
):
    config = run_config(toy_config(), toy_recipe(length, rows, 10, optimizer, 1e-2, **recipe or {}))
    return started(config, Plan(device, dtype, batch_size, **plan))


def accumulate(state, rows, position=0, forward_backward=sft.forward_backward):
    """Leave one update's gradients on the weights, without a run folder."""
    loader = Loader(rows, state.plan.device)
    return accumulate_gradients(
        SimpleNamespace(state=state, loader=loader, position=position), forward_backward
    )


def one_update(state, rows, position, learning_rate, forward_backward=sft.forward_backward):
    """As in the scripts' loop."""
    update = accumulate(state, rows, position, forward_backward)
    if update.finite:
        step.clip_gradients(state.model, state.config.recipe.grad_clip, update.grad_norm)
        step.optimizer_step(state.optimizers, learning_rate)
    return update


class RandomMatrices:
    """Two matrices at zero under Muon, with gradients of this size."""

    def __init__(self, dtype, size):
        torch.manual_seed(0)
        self.weights = {f"model.layers.{n}.w": torch.nn.Parameter(torch.zeros(48, 96)) for n in range(2)}
        for weight in self.weights.values():
            weight.grad = size * torch.randn_like(weight)
        (self.muon,) = OPTIMIZERS["muon"](self.weights, toy_recipe(8, 1, 10, "muon", 0.1), dtype)

    def change(self):
        self.muon.param_groups[0]["lr"] = 0.1
        self.muon.step()
        return torch.stack(list(self.weights.values())).detach()


class AnswerRows:
    """Rows whose last `answers[index]` positions have targets."""

    def __init__(self, answers, length=32):
        self.answers, self.length = answers, length

    def __len__(self):
        return len(self.answers)

    def __getitem__(self, index):
        ids = np.random.default_rng(index % len(self)).integers(0, 101, self.length + 1)
        positions = np.arange(self.length)
        trained = positions >= self.length - self.answers[index % len(self)]
        return Row(ids[:-1], np.where(trained, ids[1:], IGNORE), positions)


class RandomRows:
    """If `packed`, conversations of 5 to 20 tokens, each with a prompt of 2."""

    def __init__(self, vocab, length, packed=False):
        self.vocab, self.length, self.packed = vocab, length, packed

    def __getitem__(self, index):
        random = np.random.default_rng(index)
        ids = random.integers(0, self.vocab, self.length + 1)
        if not self.packed:
            return Row(ids[:-1], ids[1:], None)
        positions = np.arange(self.length) % random.integers(5, 21)
        return Row(ids[:-1], np.where(positions < 2, IGNORE, ids[1:]), positions)


def pretraining_data(*folders, weights=(), tokenizer=None, length=16, seed=0, version=DATA_VERSION):
    tokenizer = shared_tokenizer(folders, [tokenizer] if tokenizer else [])
    return load_pretraining(list(folders), weights, tokenizer, length, seed, version)
