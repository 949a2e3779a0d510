"""What only a GPU would show, on stand-ins for one."""

import pytest
import torch
import torch.nn.functional as F
from stand_in import DEVICE, stand_in
from toys import RandomRows, one_update, random_model, run_config, started, toy_config, toy_recipe

import model
import pretrain
import sft
from inference.generation import Generator, Sampling
from inference.scoring import summed_loss
from training import loss
from training.batches import collate
from training.config import Plan

KINDS = {"pretraining": (False, None), "packed SFT": (True, None), "LoRA": (True, 4)}


def noted_update(kind, major=8, dtype=torch.bfloat16, compile=True, **plan):
    """The notes of one update of two micro-batches, by the script's own step."""
    packed, lora_rank = KINDS[kind]
    with stand_in(major) as gpu:
        config = run_config(toy_config(), toy_recipe(32, 4, 10, "muon", 1e-2), lora_rank=lora_rank)
        state = started(config, Plan(DEVICE, dtype, 2, compile=compile, **plan))
        gpu.operations, gpu.syncs = [], []
        one_update(
            state, RandomRows(101, 32, packed), 0, 1e-2, (sft if packed else pretrain).forward_backward
        )
    assert any(operation.optimizer for operation in gpu.operations)
    return gpu


@pytest.mark.parametrize("options", [{}, {"compile": False, "recompute": True}], ids=["default", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_update_stays_on_the_gpu_and_waits_for_it_once(kind, options):
    assert noted_update(kind, **options).syncs == ["a copy to the CPU"]


def test_an_update_through_varlen_attn_waits_once_too(monkeypatch):
    monkeypatch.setattr(
        model, "varlen_attention", lambda q, k, v, bounds: (q + k + v + bounds[0]).to(v.dtype)
    )
    assert noted_update("packed SFT", varlen=True).syncs == ["a copy to the CPU"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_stand_in_notices_a_tensor_left_on_the_cpu(kind, monkeypatch):
    angles = model._rotary_angles
    monkeypatch.setattr(model, "_rotary_angles", lambda config, _: angles(config, torch.arange(32)))
    with pytest.raises(RuntimeError, match="still on the CPU"):
        noted_update(kind)


@pytest.mark.parametrize(
    "kind, wait",
    [
        ("pretraining", lambda loss: loss.item()),
        ("packed SFT", lambda loss: bool(loss.isnan())),
        ("LoRA", lambda loss: torch.tensor([1.0], device=loss.device)),
    ],
)
def test_the_stand_in_notices_a_second_host_sync(kind, wait, monkeypatch):
    script = pretrain if kind == "pretraining" else sft
    step = script.forward_backward

    def waiting(*args):
        wait((terms := step(*args))["loss"])
        return terms

    monkeypatch.setattr(script, "forward_backward", waiting)
    assert len(noted_update(kind).syncs) == 3


@pytest.mark.parametrize(
    "kind, major, dtype, kernel, copied",
    [
        ("pretraining", 8, torch.bfloat16, "flash", False),
        ("pretraining", 8, torch.float32, "efficient", True),
        ("pretraining", 7, torch.float16, "efficient", True),
        ("packed SFT", 8, torch.bfloat16, "efficient", True),
    ],
)
def test_keys_and_values_are_copied_only_where_flash_cannot_take_groups(kind, major, dtype, kernel, copied):
    config = toy_config(num_hidden_layers=1)
    with stand_in(major) as gpu, torch.autocast("meta", dtype, enabled=dtype != torch.float32):
        ids = torch.zeros(2, 16, dtype=torch.long, device=DEVICE)
        model.Llama(config).to(DEVICE)(ids, ids if KINDS[kind][0] else None)
    (attention,) = (operation for operation in gpu.operations if "attention" in operation.name)
    heads = config.num_attention_heads if copied else config.num_key_value_heads
    assert kernel in attention.name
    assert list(attention.reads.values())[1:3] == [2 * heads * 16 * config.head_dim * dtype.itemsize] * 2


@pytest.mark.parametrize("old_torch", [False, True])
def test_the_heads_gradient_is_summed_in_fp32_without_a_full_size_temporary(old_torch, monkeypatch):
    if old_torch:  # whose addmm wants a 16-bit addend
        monkeypatch.setattr(torch, "addmm", lambda *args, **options: torch.ones(2) @ torch.ones(3))
    vocab, width = 9001, 24
    with stand_in() as gpu, torch.autocast("meta", torch.bfloat16):
        batch = collate([RandomRows(vocab, 3 * loss.CHUNKING["cuda"][0])[0]])
        batch = batch._replace(targets=batch.targets.to(DEVICE))
        hidden = torch.empty(*batch.inputs.shape, width, device=DEVICE, requires_grad=True)
        weight = torch.empty(vocab, width, device=DEVICE, requires_grad=True)
        loss.cross_entropy_sum(batch)(hidden, weight).backward()
    made = [output for operation in gpu.operations for output in operation.outputs]
    full = [dtype for shape, dtype in made if shape == weight.shape]
    assert full == [torch.float32, torch.bfloat16]  # for all three chunks: the sum, and the weight in 16 bits
    assert sum(operation.flops for operation in gpu.operations) == pytest.approx(
        6 * hidden.numel() * vocab, rel=0.01
    )


def test_generation_and_scoring_do_not_use_cudnn_attention(monkeypatch):
    network, attend, allowed = random_model(), F.scaled_dot_product_attention, []

    def spy(*args, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr("inference.generation.cache_agrees", lambda *_: True)  # in fp32, which cuDNN refuses
    for _ in Generator(network, 101, Sampling(temperature=0)).generate([1, 2, 3], 2, []):
        assert torch.backends.cuda.cudnn_sdp_enabled()  # the caller's own code is left alone
    summed_loss(network, [1, 2, 3], [False, True, True])
    assert allowed == [False] * 3 * network.config.num_hidden_layers
