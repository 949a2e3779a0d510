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
        self.gate_proj.weight.data.mul_(0.5)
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
    assert torch.equal(mlp.gate_proj.weight, constructed["model.layers.1.mlp.gate_proj.weight"] / 2)
    assert mlp.down_proj.weight.unique().tolist() == [pytest.approx(0.01)]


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
