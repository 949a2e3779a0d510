import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from faults import inject
from functorch.compile import make_boxed_func
from plain_autograd import ROWS, check_against_plain_autograd
from scripts import call
from toys import AnswerRows, accumulate, assert_same_up_to_rounding, one_update, toy_state, trained

import pretrain
from cli import UserError
from corpus.rows import IGNORE
from runtime.state_dicts import flatten
from training import recipe, step

UNEVEN = AnswerRows([2, 200, 7, 0, 0, 150, 31, 3], length=208)


def plain_mean_loss(model, rows, count):
    inputs, targets = (torch.stack([torch.tensor(rows[i][part]) for i in range(count)]) for part in (0, 1))
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), ignore_index=IGNORE)


def everything(state):
    return copy.deepcopy(
        {
            name: t.detach()
            for name, t in (
                trained(state) | flatten([one.state_dict() for one in state.optimizers])[1]
            ).items()
        }
    )


@pytest.mark.parametrize("batch_size, recompute", [(1, False), (2, True), (3, False), (4, False), (8, False)])
def test_gradient_is_independent_of_micro_batch_size(batch_size, recompute):
    state = toy_state(length=208, batch_size=batch_size, recompute=recompute)
    loss = plain_mean_loss(state.model, UNEVEN, 8)
    expected = torch.autograd.grad(loss, list(trained(state).values()))
    result = accumulate(state, UNEVEN)
    assert (result.loss, result.targets) == (pytest.approx(loss.item(), abs=1e-5), 393)
    torch.testing.assert_close([weight.grad for weight in trained(state).values()], list(expected))


def test_adamw_updates_match_a_plain_loop():
    state, rows = (
        toy_state(batch_size=3, recipe={"grad_clip": 0.5}),
        AnswerRows([5, 32, 1, 9, 9, 2, 20, 3]),
    )
    plain = copy.deepcopy(state.model)
    groups = [
        {"params": [weight], "weight_decay": recipe.WEIGHT_DECAY * (weight.ndim > 1)}
        for weight in plain.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.75, 0.95))
    for _ in range(4):
        result = one_update(state, rows, 0, 1e-3)
        optimizer.zero_grad()
        plain_mean_loss(plain, rows, 8).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        assert 0.5 < result.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(state.model.state_dict(), plain.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", ["nan_output", "nan_gradient"])
def test_a_non_finite_update_changes_nothing(dtype, fault):
    state, rows = toy_state(rows=4, optimizer="muon", dtype=dtype), AnswerRows([9])
    with inject(**{fault: [1]}):
        assert one_update(state, rows, 0, 1e-2).finite
        before, scale = everything(state), state.loss_scale
        result = one_update(state, rows, 4, 1e-2)
    assert not result.finite and math.isfinite(result.loss) == (fault == "nan_gradient")
    torch.testing.assert_close(everything(state), before, rtol=0, atol=0)
    assert state.loss_scale == scale


def test_an_update_without_targets_is_finite_and_changes_nothing():
    state = toy_state()
    before = everything(state)
    result = one_update(state, AnswerRows([0]), 0, 1e-2)
    assert (result.loss, result.grad_norm) == (0, 0)
    torch.testing.assert_close(everything(state), before, rtol=0, atol=0)


def test_fp16_overflow_redoes_the_batch_and_the_scale_grows_back(monkeypatch):
    monkeypatch.setattr(step, "_SCALE_GROWTH_INTERVAL", 2)
    state, rows = toy_state(dtype=torch.float16), AnswerRows([3])
    state.loss_scale = 2.0**28
    result = one_update(state, rows, 0, 1e-4)
    assert result.finite and state.loss_scale == 2.0 ** (28 - len(state.events)) < 2.0**28
    state.loss_scale = 256
    one_update(state, rows, 0, 1e-4)
    assert state.loss_scale == 512


@pytest.mark.slow
def test_compiled_blocks_and_loss_match_eager_and_do_not_recompile():
    rows = AnswerRows([5, 32, 11, 9, 9, 2, 20, 3, 30, 1, 17])
    eager, compiled = toy_state(rows=4, batch_size=2), toy_state(rows=4, batch_size=2, compile=True)
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    for position in range(0, 20, 4):
        with torch.compiler.set_stance("fail_on_recompile" if position else "default"):
            ours, expected = (one_update(one, rows, position, 1e-3) for one in (compiled, eager))
        assert (ours.loss, ours.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-4)
    assert graphs["unique_graphs"] - before == 2  # one for all the blocks, one for the loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_added_terms_gradient_equals_plain_autograds(dtype):
    check_against_plain_autograd(dtype)


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_pass_that_will_not_compile_names_compile_off(failing, monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    def refuse(graph, inputs):
        raise RuntimeError("no kernel for this")

    backend = aot_autograd(**{"fw_compiler": lambda graph, inputs: make_boxed_func(graph), failing: refuse})
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr("training.build._compiler_works", lambda device: True)
    with pytest.raises(UserError, match="torch.compile failed.*no kernel for this.*--compile off"):
        one_update(toy_state(compile=True), ROWS, 0, 1e-2)
    torch.compiler.reset()


def test_a_later_compile_failure_saves_the_run_which_then_goes_on_without_it(toy, no_curves, monkeypatch):
    expected, step_of_the_script = toy.unbroken("pretrain"), pretrain.forward_backward

    def failing(model, *args):
        if model.step == 5:
            raise torch._dynamo.exc.TorchDynamoException("no kernel for this")
        return step_of_the_script(model, *args)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **_: function)
        patch.setattr(pretrain, "forward_backward", failing)
        with pytest.raises(SystemExit, match="--compile off.*saved at step 5.*--resume"):
            toy.train("pretrain", "run", "--compile", "on")
    call("pretrain", "--resume", "--out_dir", "run", "--compile", "off")
    assert_same_up_to_rounding("run", expected)


def test_a_fault_in_the_objective_is_not_blamed_on_the_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    with pytest.raises(ZeroDivisionError):
        one_update(toy_state(compile=True), ROWS, 0, 1e-2, lambda *_: 1 / 0)
