"""The trainers we compare with, each as a function that makes one update.

plain: baby-llama2-chinese's recipe (full logits, AdamW), on our network and with fused AdamW.
transformers, litgpt: their models and their own loss, with the same optimizer.
nanochat: the model and optimizer of a checkout that the user brings.
"""

import contextlib
import dataclasses
import io
import itertools
import math
import sys

import torch
import torch.nn.functional as F

from corpus.rows import IGNORE
from model import Llama


def _plain(config):
    model = Llama(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            depth = (
                2 * config.num_hidden_layers if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            )
            torch.nn.init.normal_(weight, std=0.02 / depth**0.5)
    return model, lambda model, x, y: F.cross_entropy(
        model(x).flatten(0, 1), y.flatten(), ignore_index=IGNORE
    )


def _transformers(config):
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss(model, x, y):
        labels = y.masked_fill(y == IGNORE, -100)
        return model(x, labels=labels, shift_labels=labels, use_cache=False).loss

    return LlamaForCausalLM(LlamaConfig(**dataclasses.asdict(config), attn_implementation="sdpa")), loss


def _litgpt(config):
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    model = GPT(
        Config(
            block_size=config.max_position_embeddings,
            vocab_size=config.vocab_size,
            padding_multiple=64,
            n_layer=config.num_hidden_layers,
            n_head=config.num_attention_heads,
            n_query_groups=config.num_key_value_heads,
            n_embd=config.hidden_size,
            intermediate_size=config.intermediate_size,
            rotary_percentage=1.0,
            parallel_residual=False,
            bias=False,
            norm_class_name="RMSNorm",
            mlp_class_name="LLaMAMLP",
        )
    )
    model.apply(model._init_weights)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.transformer.wte.weight
    return model, lambda model, x, y: chunked_cross_entropy(model(x), y, ignore_index=IGNORE)


PEERS = {"plain": _plain, "transformers": _transformers, "litgpt": _litgpt}


def _accumulate(forward, inputs, targets, passes):
    total = 0
    for part in zip(inputs.chunk(passes), targets.chunk(passes), strict=True):
        loss = forward(*part) * (len(part[0]) / len(inputs))
        loss.backward()
        total += loss.detach()
    return total


def peer(name, config, device, dtype, compile=False):
    """Returns the model, and `update(inputs, targets, passes)`."""
    model, loss_of = PEERS[name](config)
    model.to(device)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-4, betas=(0.9, 0.95), fused=True)
    loss_of = torch.compile(loss_of) if compile else loss_of

    def forward(inputs, targets):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return loss_of(model, inputs, targets)

    def update(inputs, targets, passes=1):
        loss = _accumulate(forward, inputs.to(device), targets.to(device), passes)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, update


def nanochat(checkout, config, device, compile=False, steps=10_000, scale=1.0):
    """As `peer`, at our hidden size, depth and vocabulary, with full attention. It chooses its own precision.

    The learning rates (times `scale`) and the schedules over `steps` updates are those of its 92d63d4.
    """
    sys.path.append(str(checkout))
    from nanochat.gpt import GPT, GPTConfig

    shape = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers, "window_pattern": "L"}
    shape |= {"n_head": config.num_attention_heads, "n_kv_head": config.num_key_value_heads}
    lrs = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
    with contextlib.redirect_stdout(io.StringIO()):
        model = GPT(GPTConfig(config.max_position_embeddings, config.vocab_size, **shape)).to(device)
        model.init_weights()
        optimizer = model.setup_optimizer(**{name: lr * scale for name, lr in lrs.items()})
    forward, counter = torch.compile(model, dynamic=False) if compile else model, itertools.count()

    def update(inputs, targets, passes=1):
        index = next(counter)
        warm_up, decay = (index + 1) / min(40, steps / 10), max(0, 1 - (1 - index / steps) / 0.65)
        muon = {
            "momentum": min(0.85 + 0.0003 * index, 0.97 - 0.07 * decay),
            "weight_decay": 0.28 * math.cos(math.pi / 2 * index / steps) ** 2,
        }
        for group in optimizer.param_groups:
            group.update(muon if group["kind"] == "muon" else {})
            group["lr"] = group["initial_lr"] * min(warm_up, 1 - 0.95 * decay)
        with torch.compiler.set_stance("default" if compile else "force_eager"):  # its optimizer compiles
            loss = _accumulate(forward, inputs.to(device), targets.to(device), passes)
            optimizer.step()
        model.zero_grad()
        return loss.item()

    return model, update


def tensors(rows):
    """Rows as (inputs, targets)."""
    return tuple(torch.stack([torch.from_numpy(row[part]) for row in rows]) for part in (0, 1))
