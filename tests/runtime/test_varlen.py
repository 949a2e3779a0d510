"""torch's own varlen_attn, over CPU kernels: it is used where it computes the model, and only there."""

import subprocess
import sys

import cpu_flash as kernels
import edits
import pytest
import torch
from cpu_flash import cpu_flash
from scripts import ROOT
from toys import (
    RandomRows,
    assert_identical,
    assert_same_up_to_rounding,
    events,
    one_update,
    random_model,
    toy_state,
)

from runtime.fast_paths import check_fast_paths
from runtime.packing import choose_varlen
from training.batches import collate

pytestmark = pytest.mark.usefixtures("no_curves")
PACKED = RandomRows(101, 32, packed=True)


@pytest.mark.parametrize("seed", range(5))
def test_varlen_attn_gives_the_masks_logits_and_gradients(seed):
    network, results = random_model(seed), []
    batch = collate([PACKED[3 * seed + index] for index in range(3)])
    positions = batch.positions + 2 * (seed == 4) * (torch.arange(32) < 5)  # a sequence need not start at 0
    with cpu_flash() as calls:
        for network.model.varlen in (False, True):
            logits = network(batch.inputs, positions)
            results.append((logits, torch.autograd.grad(logits.square().mean(), list(network.parameters()))))
    assert len(calls) == 2
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_run_through_it_ends_as_one_with_the_mask_does(toy, kind):
    expected = toy.train(kind, "mask", steps=3)
    with cpu_flash() as calls:
        run = toy.train(kind, "run", steps=3)
    assert len(calls) > 3 * 2 and not events(run, "fast_path")
    assert_same_up_to_rounding(run, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_compiles_once_for_any_number_of_conversations_and_the_check_adds_nothing(
    dtype, monkeypatch, capsys
):
    compile = torch.compile
    monkeypatch.setattr("training.build._compiler_works", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda *args, **more: compile(*args, **more | options))
    options = {"backend": "aot_eager", "fullgraph": True}
    with cpu_flash():
        state = toy_state(rows=2, batch_size=2, dtype=dtype, compile=True, varlen=True)
        check_fast_paths(state, PACKED)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert all(one_update(state, PACKED, position, 1e-3).finite for position in range(0, 12, 2))
    torch.compiler.reset()
    assert state.loss_kernel and state.model.model.varlen and not state.events
    assert "compiling the model" in capsys.readouterr().err


def across_conversations(q, k, v, bounds, _, max_q, max_k, *rest, **options):
    return kernels.forward(q, k, v, bounds[[0, -1]], bounds[[0, -1]], len(q), len(q), *rest, **options)


def no_gradient_for_queries(*arguments, **options):
    q, k, v = kernels.backward(*arguments, **options)
    return 0 * q, k, v


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"forward": across_conversations}, "varlen_attn differs"),
        ({"backward": no_gradient_for_queries}, "varlen_attn differs"),
        ({"forward": lambda q, k, v: None}, "varlen_attn raises TypeError"),
    ],
)
def test_a_kernel_that_differs_or_raises_gives_way_to_the_mask(fault, message):
    state = toy_state(varlen=True)
    with cpu_flash(**fault):
        check_fast_paths(state, PACKED)
    ((_, line),) = state.events
    assert line.startswith(message) and not state.plan.varlen
    assert one_update(state, PACKED, 0, 1e-3) == one_update(toy_state(), PACKED, 0, 1e-3)


@pytest.mark.parametrize(
    "edit, keeps_it",
    [
        (edits.window(1024, layers="self.layer == 1"), False),
        (edits.window(2047), False),
        (edits.by_hand("50 * torch.tanh(scores / 50)"), False),
        (edits.ALIBI, False),
        (edits.by_hand("scores"), True),
        (edits.MLP_DROPOUT, True),
        (edits.PARTIAL_ROPE, True),
    ],
    ids=["one layer's window", "long window", "soft-cap", "ALiBi", "the same by hand", "dropout", "RoPE"],
)
def test_a_fork_keeps_it_only_if_its_attention_is_stock(edit, keeps_it):
    state = toy_state(length=2304, varlen=True)
    with cpu_flash(), edits.edited(edit):
        choose_varlen(state.config, state.plan, state.model)
    assert state.model.model.varlen == keeps_it


@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize(
    "edit", [edits.ATTENTION_DROPOUT, edits.in_sdpa("scale=0.2")], ids=["dropout", "scale"]
)
def test_an_option_of_the_sdpa_call_holds_in_a_packed_run(toy, edit, kind):
    with edits.edited(edit):
        base = toy.train("pretrain", "base", steps=2)
        expected = toy.train(kind, "mask", "--init_from", base, steps=2)
        with cpu_flash():
            run = toy.train(kind, "run", "--init_from", base, steps=2)
    (event,) = events(run, "fast_path")
    assert event["message"].startswith("varlen_attn does not compute this model's attention")
    assert_identical(run, expected)


def test_chatting_imports_neither_it_nor_the_compiler(toy):
    program = f"""if True:
        import sys, chat
        chat.main(chat.Settings(model={str(toy.base)!r}, prompt="hi", max_new_tokens=2, device="cpu"))
        sys.exit(" ".join(sys.modules.keys() & {{"torch.nn.attention.varlen", "torch._dynamo"}}) or 0)"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
