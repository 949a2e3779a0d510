"""What depends on the device. These run on a card if there is one, and on the CPU otherwise."""

import pytest
import torch
from faults import inject
from toys import AnswerRows, accumulate, final_weights, one_update, random_model, series, toy_state, trained

from training import devices

DEVICE = devices.pick_device()
ROWS = AnswerRows([5, 32, 1, 9, 9, 2, 20, 3])


def flat_gradient(state):
    loss = accumulate(state, ROWS).loss
    return loss, torch.cat([weight.grad.flatten() for weight in trained(state).values()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_dtype_is_really_used_and_agrees_with_fp32(dtype):
    expected_loss, expected = flat_gradient(toy_state(device=DEVICE))
    state, seen = toy_state(device=DEVICE, dtype=dtype), []
    state.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    loss, gradient = flat_gradient(state)
    assert seen == [dtype] and (state.loss_scale > 1) == (dtype == torch.float16)
    assert loss == pytest.approx(expected_loss, abs=0.01)
    assert (gradient - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_packed_conversations_do_not_see_each_other(dtype, tolerance):
    torch.set_float32_matmul_precision("highest")
    model = random_model(hidden_size=64, num_attention_heads=2, num_key_value_heads=1).to(DEVICE)
    a, other_a, b = (torch.randint(101, (1, length), device=DEVICE) for length in (23, 23, 41))
    positions = torch.cat((torch.arange(23), torch.arange(41)))[None].to(DEVICE)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        first, second = (model(torch.cat((before, b), 1), positions)[:, 23:] for before in (a, other_a))
        alone = model(b)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, alone, rtol=0, atol=tolerance)


def test_running_out_of_memory_shrinks_the_micro_batch_and_gives_the_same_update():
    count = 4096 if DEVICE.type == "cuda" else 128
    roomy, tight = (toy_state(rows=count, batch_size=size, device=DEVICE) for size in (count // 8, count))
    expected = one_update(roomy, ROWS, 0, 1e-3)
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        cap = torch.cuda.memory_reserved() + 2**28
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        try:
            result = one_update(tight, ROWS, 0, 1e-3)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        with inject(oom_backward=[0, 0]):  # a CPU does not run out of memory as a GPU does
            result = one_update(tight, ROWS, 0, 1e-3)
    assert tight.events and tight.plan.batch_size < count
    assert (result.loss, result.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-3)


def test_a_resumed_run_follows_the_uninterrupted_one(toy, no_curves):
    flags = ["--device", DEVICE.type, "--compile", "off"]
    whole = toy.train("pretrain", "whole", *flags)
    with inject(sigterm=[5]), pytest.raises(SystemExit):
        toy.train("pretrain", "cut", *flags)
    cut = toy.train("pretrain", "cut", *flags)
    assert series(cut, "loss") == pytest.approx(series(whole, "loss"), abs=0.01)
    torch.testing.assert_close(final_weights(cut), final_weights(whole), rtol=0, atol=0.01)
