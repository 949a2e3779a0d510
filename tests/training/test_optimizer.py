"""AdamW and Muon, against torch's own."""

import copy

import pytest
import torch
from toys import CPU, run_config, started, toy_config, toy_data, toy_recipe, toy_state, trained

import pretrain
from training import recipe
from training.config import Plan
from training.optimizer import OPTIMIZERS
from training.step import optimizer_step


def test_muon_matches_torchs_own():
    state = toy_state(optimizer="muon")
    ours = state.optimizers[0]
    matrices = ours.param_groups[0]["params"]
    assert len(matrices) == 14
    start, copies = copy.deepcopy(matrices), copy.deepcopy(matrices)
    options = {"weight_decay": recipe.WEIGHT_DECAY, "momentum": 0.75}
    theirs = torch.optim.Muon(copies, lr=0.01, adjust_lr_fn="match_rms_adamw", **options)
    ours.param_groups[0]["lr"] = 0.01
    torch.manual_seed(0)
    for _ in range(3):
        for matrix, other in zip(matrices, copies, strict=True):
            other.grad = torch.randn_like(matrix)
            matrix.grad = other.grad.clone()
        ours.step()
        theirs.step()
    for matrix, other, first in zip(matrices, copies, start, strict=True):
        assert (matrix - other).norm() < 0.05 * (other - first).norm()  # torch's iterates in bf16


def test_muon_takes_a_stack_as_its_matrices_and_leaves_a_weight_without_a_gradient():
    torch.manual_seed(0)
    stack, idle = (torch.nn.Parameter(torch.randn(*shape)) for shape in ((3, 8, 16), (8, 16)))
    apart, before = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack], idle.detach().clone()
    stack.grad = torch.randn_like(stack)
    for matrix, gradient in zip(apart, stack.grad, strict=True):
        matrix.grad = gradient.clone()
    weights = {f"model.layers.{index}.mlp.w": weight for index, weight in enumerate([stack, idle, *apart])}
    (muon,) = OPTIMIZERS["muon"](weights, toy_recipe(8, 1, 10, "muon", 0.1), torch.float32)
    optimizer_step([muon], 0.1)
    torch.testing.assert_close(stack, torch.stack(apart))
    assert torch.equal(idle, before)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_weight_decay_shrinks_embeddings_and_matrices_alike_and_spares_norms(optimizer):
    config = toy_config(tie_word_embeddings=False)
    settings = pretrain.Settings(max_seq_len=1024, optimizer=optimizer, weight_decay=0.1)
    chosen = recipe.pretraining_recipe(settings, config, toy_data(1024, rows=1000))
    state = started(run_config(config, chosen), Plan(CPU, torch.float32, 1))
    before = {name: weight.detach().clone() for name, weight in trained(state).items()}
    for weight in trained(state).values():
        weight.grad = torch.zeros_like(weight)
    optimizer_step(state.optimizers, 0.5)
    for name, weight in trained(state).items():
        torch.testing.assert_close(weight.detach(), before[name] * (0.95 if weight.ndim > 1 else 1))
