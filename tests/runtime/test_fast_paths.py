"""The fast paths compute what the model does, or the run stops; and an edited model says that it is one."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scripts import call
from toys import (
    CPU,
    AnswerRows,
    RandomRows,
    accumulate,
    random_model,
    run_config,
    started,
    toy_config,
    toy_recipe,
    toy_state,
    trained,
)

import model
from cli import UserError
from inference.scoring import summed_loss
from runtime.fast_paths import check_fast_paths
from saved_models.plain_llama import computes_stock, plain_logits
from training import loss
from training.batches import collate
from training.config import Plan
from training.loss import compiled_kernel, cross_entropy_sum, fused_gradient, token_log_probs
from training.shapes import preset_shape

pytestmark = pytest.mark.usefixtures("no_curves")
PACKED = RandomRows(101, 32, packed=True)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_missing_gradient_of_the_output_layer_is_found(tied, dtype, monkeypatch):
    config = run_config(toy_config(tie_word_embeddings=tied), toy_recipe(32, 8, 10, "adamw", 1e-2))
    state, add = started(config, Plan(CPU, dtype, 8)), loss._add_product
    check_fast_paths(state, PACKED)
    monkeypatch.setattr(loss, "_add_product", lambda total, a, b: len(total) == 101 or add(total, a, b))
    with pytest.raises(UserError, match="^the chunked loss differs.* 100% .*(lm_head|embed_tokens)"):
        check_fast_paths(state, PACKED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        "0.input_layernorm",
        "1.post_attention_layernorm",
        "0.self_attn.q_proj",
        "1.self_attn.k_proj",
        "1.mlp.up_proj",
    ],
)
def test_a_compiled_layer_that_loses_one_weights_gradient_is_named(name, dtype):
    state = toy_state(dtype=dtype)
    state.loss_kernel = fused_gradient
    check_fast_paths(state, PACKED)
    weight = state.model.model.layers.get_parameter(f"{name}.weight")
    weight.register_hook(lambda gradient: gradient * (state.loss_kernel is None))
    with pytest.raises(UserError, match=f"^torch.compile differs.* 100% .*{name}.*--compile off"):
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


def test_the_check_allows_for_dropout_and_an_auxiliary_loss_and_changes_nothing(monkeypatch):
    state, untouched = toy_state(), toy_state()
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

    weights, ids = random_model().state_dict(), torch.randint(101, (1, 150))
    theirs = LlamaForCausalLM(LlamaConfig(**dataclasses.asdict(toy_config())))
    theirs.load_state_dict(weights)
    torch.testing.assert_close(
        plain_logits(weights, toy_config(), ids), theirs(ids).logits, rtol=0, atol=1e-4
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
    with pytest.raises(SystemExit, match="saved by code that computes something other"):
        call("chat", "--model", run, "--prompt", "hi")
