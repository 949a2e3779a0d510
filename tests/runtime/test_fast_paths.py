"""The fast paths compute what the model does, or the run stops; and an edited model says that it is one."""

import dataclasses
import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scripts import call
from toys import (
    AnswerRows,
    RandomRows,
    accumulate,
    one_update,
    random_model,
    toy_config,
    toy_state,
    trained,
)

import model
from cli import UserError
from inference.scoring import summed_loss
from runtime.fast_paths import check_fast_paths
from saved_models.plain_llama import computes_stock, plain_logits
from training.batches import collate
from training.loss import compiled_kernel, cross_entropy_sum, fused_gradient, token_log_probs
from training.shapes import preset_shape

pytestmark = pytest.mark.usefixtures("no_curves")
PACKED = RandomRows(101, 32, packed=True)


def plain_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **causal):
    """By torch's contract: (tokens, heads, head size), int32 bounds from 0 to all tokens, and the longest."""
    assert causal in ({"window_size": (-1, 0)}, {"is_causal": True}) and torch.equal(cu_seq_q, cu_seq_k)
    assert query.shape == key.shape == value.shape and query.dtype == key.dtype == value.dtype
    bounds, parts = cu_seq_q.tolist(), []
    assert cu_seq_q.dtype == torch.int32 and (bounds[0], bounds[-1]) == (0, len(query))
    for start, end in pairwise(bounds):
        assert 0 < end - start <= min(max_q, max_k)
        q, k, v = (x[start:end].transpose(0, 1) for x in (query, key, value))
        scores = q @ k.mT / q.shape[-1] ** 0.5 + torch.full((end - start,) * 2, -torch.inf).triu(1)
        parts.append((scores.softmax(-1) @ v).transpose(0, 1))
    return torch.cat(parts)


@pytest.fixture
def varlen(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", plain_varlen)


@pytest.mark.parametrize("seed", range(5))
def test_varlen_attn_gives_the_masks_logits_and_gradients(varlen, seed):
    network, results = random_model(seed), []
    batch = collate([PACKED[3 * seed + index] for index in range(3)])
    positions = batch.positions + 2 * (seed == 4) * (torch.arange(32) < 5)  # a sequence need not start at 0
    for network.model.varlen in (False, True):
        logits = network(batch.inputs, positions)
        results.append((logits, torch.autograd.grad(logits.square().mean(), list(network.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_varlen_attn_compiles_once_for_any_number_of_conversations_and_the_check_adds_nothing(monkeypatch):
    def traceable(query, key, value, bounds, *_, **__):
        own = (torch.arange(len(query))[:, None] >= bounds).sum(1)
        mask = (own[:, None] == own).tril()
        return F.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in (query, key, value)), mask
        ).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", traceable)
    monkeypatch.setattr("training.build._compiler_works", lambda device: True)
    monkeypatch.setattr(
        torch, "compile", lambda *args, compile=torch.compile, **more: compile(*args, backend="eager", **more)
    )
    with torch._dynamo.config.patch(suppress_errors=False):
        state = toy_state(rows=2, batch_size=2, compile=True, varlen=True)
        check_fast_paths(state, PACKED)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert all(one_update(state, PACKED, position, 1e-3).finite for position in range(0, 12, 2))
    torch.compiler.reset()
    assert state.loss_kernel and not state.events


def test_a_wrong_attention_kernel_is_named(monkeypatch):
    def across_conversations(query, key, value, bounds, _, *most, **causal):
        whole = bounds[[0, -1]]
        return plain_varlen(query, key, value, whole, whole, len(query), len(query), **causal)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", plain_varlen)
    check_fast_paths(state := toy_state(varlen=True), PACKED)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", across_conversations)
    with pytest.raises(UserError, match="^varlen_attn differs"):
        check_fast_paths(state, PACKED)


def test_a_wrong_compiled_loss_is_named():
    state = toy_state()
    state.loss_kernel = lambda logits, targets, vocab, scale: fused_gradient(
        logits, targets, vocab, scale / 2
    )
    with pytest.raises(UserError, match="^torch.compile differs.*--compile off"):
        check_fast_paths(state, AnswerRows([9]))


def soft_cap(products):
    return 2 * torch.tanh(products / 2)


@pytest.fixture
def capped(monkeypatch):
    monkeypatch.setattr(model.make_logits, "__code__", soft_cap.__code__)


def test_every_path_makes_its_logits_in_one_place(capped):
    network, batch = random_model(), collate([RandomRows(101, 32)[0]])
    logits = network(batch.inputs)[0]
    expected = F.cross_entropy(logits, batch.targets, reduction="sum")
    assert logits.abs().max() < 2
    with compiled_kernel(fused_gradient):
        chunked = network(batch.inputs, loss=cross_entropy_sum(batch))
    for found in (chunked, -network(batch.inputs, loss=token_log_probs(batch)).sum()):
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(
                torch.autograd.grad(one, network.lm_head.weight, retain_graph=True)
                for one in (found, expected)
            )
        )
    ids = [*batch.inputs[0].tolist(), batch.targets[-1].item()]
    with torch.no_grad():
        validated = network(batch.inputs, loss=cross_entropy_sum(batch)).item()
    assert [validated, summed_loss(network, ids, [False] + [True] * 32)] == pytest.approx(
        [expected.item()] * 2
    )


@pytest.mark.parametrize("edit", ["a soft-cap of 30", "a bias"])
def test_a_change_to_the_logits_elsewhere_stops_the_run(toy, edit, monkeypatch):
    forward, build = model.Llama.forward, model.Llama.__init__

    def with_cap(self, *args, loss=None, **options):
        return (
            forward(self, *args, loss=loss, **options)
            if loss
            else 30 * torch.tanh(forward(self, *args, **options) / 30)
        )

    def with_bias(self, config):
        build(self, config)
        self.lm_head.bias = torch.nn.Parameter(torch.zeros(config.vocab_size))

    monkeypatch.setattr(model.Llama, *(("forward", with_cap) if "cap" in edit else ("__init__", with_bias)))
    with pytest.raises(SystemExit, match="the chunked loss differs.*make_logits"):
        toy.train("pretrain", "run")
    assert not list(Path("run").glob("checkpoints/*"))


def test_the_check_allows_for_dropout_and_an_auxiliary_loss_and_changes_nothing(varlen, monkeypatch):
    state, untouched = toy_state(varlen=True), toy_state(varlen=True)
    mlp, forward = model.SwiGLU.forward, model.Llama.forward
    monkeypatch.setattr(model.SwiGLU, "forward", lambda self, x: F.dropout(mlp(self, x), 0.5, self.training))
    monkeypatch.setattr(
        model.Llama, "forward", lambda *args, loss=None: forward(*args, loss=loss) + 99 * bool(loss)
    )
    check_fast_paths(state, PACKED)
    assert accumulate(state, PACKED) == accumulate(untouched, PACKED)
    torch.testing.assert_close(trained(state), trained(untouched), rtol=0, atol=0)


def test_the_plain_llama_is_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    weights, ids = random_model().state_dict(), torch.randint(101, (150,))
    theirs = LlamaForCausalLM(LlamaConfig(**dataclasses.asdict(toy_config())))
    theirs.load_state_dict(weights)
    torch.testing.assert_close(
        plain_logits(weights, toy_config(), ids), theirs(ids[None]).logits[0], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("preset", model.PRESETS)
def test_every_preset_is_stock(preset):
    assert computes_stock(preset_shape(preset, 32_000))


@pytest.mark.parametrize("edit", ["squared ReLU", "scaled embeddings", "a soft-cap"])
def test_changed_arithmetic_is_saved_as_a_fork_that_only_its_own_code_opens(toy, edit, monkeypatch):
    def squared_relu(self, x):
        return self.down_proj(F.relu(self.gate_proj(x)).square() * self.up_proj(x))

    edits = {
        "squared ReLU": (model.SwiGLU, "forward", squared_relu),
        "scaled embeddings": (torch.nn.Embedding, "forward", lambda self, ids: 2 * self.weight[ids]),
        "a soft-cap": (model.make_logits, "__code__", soft_cap.__code__),
    }
    with monkeypatch.context() as patch:
        patch.setattr(*edits[edit])
        run = toy.train("pretrain", "run", steps=2)
        assert json.loads((run / "final/config.json").read_bytes())["model_type"] == "crialm_fork"
        call("chat", "--model", run, "--prompt", "hi", "--max_new_tokens", 1)
        with pytest.raises(SystemExit, match="does not compute a stock LLaMA"):
            call("export", "--model", run, "--out", "exported")
        with pytest.raises(SystemExit, match="is a stock LLaMA, and this model.py has been edited"):
            call("eval", "--model", toy.base, "--data", toy.data)
    with pytest.raises(SystemExit, match="does not implement the changes to LLaMA's arithmetic"):
        call("chat", "--model", run, "--prompt", "hi")
