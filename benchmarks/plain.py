"""The trainers we compare with, each as a function that makes one update.

plain: baby-llama2-chinese's recipe (full logits, AdamW), on our network and with fused AdamW.
transformers, litgpt: their models and their own loss, with the same optimizer.
"""

import dataclasses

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


def peer(name, config, device, dtype, compile=False):
    """Returns the model, and `update(inputs, targets, rate)`."""
    model, loss_of = PEERS[name](config)
    model.to(device)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    loss_of = torch.compile(loss_of) if compile else loss_of

    def update(inputs, targets, rate=3e-4):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = loss_of(model, inputs.to(device), targets.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, update


def tensors(rows):
    """Rows as (inputs, targets)."""
    return tuple(torch.stack([torch.from_numpy(row[part]) for row in rows]) for part in (0, 1))
