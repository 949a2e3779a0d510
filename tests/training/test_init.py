"""What a fork does in a constructor works as in plain PyTorch."""

import pytest
import torch
from faults import inject
from toys import CPU, assert_identical, final_weights, log, toy_config, toy_state

import model
from cli import UserError
from inference.opening import load_model
from training.init import starting_values

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture
def constructed(monkeypatch):
    """A feed-forward layer with all that a constructor may do."""
    build, forward = model.SwiGLU.__init__, model.SwiGLU.forward

    def __init__(self, config):
        build(self, config)
        self.gain = torch.nn.Parameter(torch.full((config.hidden_size,), 0.25))
        self.frozen = torch.nn.Parameter(torch.randn(config.hidden_size), requires_grad=False)
        self.blank = torch.nn.Parameter(torch.empty(config.hidden_size))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("ramp", torch.linspace(0, 1, config.hidden_size), persistent=False)
        self.gate_proj.weight.data[3] = 0.5
        self.up_proj.weight = self.gate_proj.weight
        torch.nn.init.constant_(self.down_proj.weight, 0.01)

    def changed(self, x):
        self.calls += self.training
        return (
            forward(self, x) * (self.gain + self.ramp + self.frozen / 10) * self.blank / (1 + self.calls / 99)
        )

    stock = starting_values(toy_config(), 0)
    monkeypatch.setattr(model.SwiGLU, "__init__", __init__)
    monkeypatch.setattr(model.SwiGLU, "forward", changed)
    return stock


def test_a_constructors_values_are_kept(constructed):
    mlp = toy_state().model.model.layers[1].mlp
    assert mlp.gain.unique().tolist() == [0.25] and mlp.blank.unique().tolist() == [1] and mlp.calls == 0
    assert torch.equal(mlp.ramp, torch.linspace(0, 1, 32)) and mlp.up_proj.weight is mlp.gate_proj.weight
    assert mlp.gate_proj.weight[3].unique().tolist() == [0.5]
    assert mlp.gate_proj.weight[4:].std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.1)  # PyTorch's
    untouched = toy_state().model.model.layers[1].self_attn.q_proj.weight
    assert torch.equal(untouched, constructed["model.layers.1.self_attn.q_proj.weight"])
    assert mlp.down_proj.weight.unique().tolist() == [pytest.approx(0.01)]


def test_a_forks_layers_start_like_ours_unless_it_says_otherwise(monkeypatch):
    build = model.SwiGLU.__init__

    class Small(torch.nn.Linear):
        def reset_parameters(self):
            torch.nn.init.normal_(self.weight, std=1e-3)

    def __init__(self, config):
        build(self, config)
        self.plain = torch.nn.Linear(64, 64)
        self.small = Small(64, 64, bias=False)
        wide = torch.nn.Linear(64, 64)
        torch.nn.init.normal_(wide.weight, std=0.5)  # before it belongs to the model
        self.wide = torch.nn.Sequential(wide)

    monkeypatch.setattr(model.SwiGLU, "__init__", __init__)
    values = starting_values(toy_config(), 0)
    stds = [values[f"model.layers.1.mlp.{name}.weight"].std().item() for name in ("plain", "small", "wide.0")]
    assert stds == pytest.approx([0.02, 1e-3, 0.5], rel=0.05)
    assert not values["model.layers.1.mlp.plain.bias"].any()


@pytest.mark.parametrize("choice, std", [("plain", 0.02), ("tuned", 2.0)])
def test_starting_weights_are_a_named_choice(choice, std):
    values = starting_values(toy_config(tie_word_embeddings=False), 0, choice)
    assert values["model.embed_tokens.weight"].std().item() == pytest.approx(std, rel=0.05)
    assert values["lm_head.weight"].std().item() == pytest.approx(0.02, rel=0.05)


def test_buffers_and_frozen_weights_are_saved_resumed_and_opened(toy, constructed):
    whole = toy.train("pretrain", "whole")
    with inject(sigterm=[4]), pytest.raises(SystemExit):
        toy.train("pretrain", "cut")
    assert_identical(whole, toy.train("pretrain", "cut"))
    mlp = load_model(whole / "final", CPU, torch.float32).model.layers[0].mlp
    assert mlp.calls == 12 and torch.equal(mlp.ramp, torch.linspace(0, 1, 32))
    assert torch.equal(mlp.frozen, final_weights(whole)["model.layers.0.mlp.frozen"])
    assert "mlp.gain" in next(line for line in log(whole).splitlines() if "input_layernorm" in line)


def test_a_buffer_without_a_value_fails_loudly(monkeypatch):
    build = model.SwiGLU.__init__
    unset = lambda self, config: (build(self, config), self.register_buffer("table", torch.empty(5)))[0]  # noqa: E731
    monkeypatch.setattr(model.SwiGLU, "__init__", unset)
    with pytest.raises(UserError, match="mlp.table starts with no value"):
        toy_state()
