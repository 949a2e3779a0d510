"""A light tuning of a model that was published in bf16 survives 16 bits."""

from pathlib import Path

import gguf
import pytest
import torch
from chat_models import export, random_model
from safetensors.torch import load_file
from toy_tokenizers import make_tokenizer

from inference.opening import load_model, round_weight
from saved_models.weights import save_model

TUNED = "model.layers.0.mlp.up_proj.weight"
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def every_finite_value(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values[values.isfinite()]


@each_dtype
def test_every_value_of_the_dtype_keeps_its_bits(dtype):
    values = every_finite_value(dtype)
    assert torch.equal(round_weight("w", values.float(), dtype).view(torch.int16), values.view(torch.int16))


def test_an_unchanged_bf16_weight_is_in_f16_what_a_plain_cast_gives():
    values = every_finite_value(torch.bfloat16).float()
    assert torch.equal(round_weight("w", values, torch.float16), values.half())


@each_dtype
@pytest.mark.parametrize("share", [0.125, 0.5, 0.875])
def test_a_value_goes_to_one_of_its_neighbours_with_the_odds_of_its_place(dtype, share, monkeypatch):
    monkeypatch.setattr("inference.opening._CHUNK", 10_000)
    values = every_finite_value(dtype).double().unique()
    normal = torch.minimum(values[:-1].abs(), values[1:].abs()) >= torch.finfo(dtype).tiny
    lower, upper = values[:-1][normal], values[1:][normal]
    rounded = round_weight("w", torch.lerp(lower, upper, share).float(), dtype).double()
    assert ((rounded == lower) | (rounded == upper)).all()
    for side in (lower < 0, lower >= 0):
        assert (rounded == upper)[side].float().mean() == pytest.approx(share, abs=0.01)


def exported(dtype):
    export("--out", "stock", "--dtype", dtype)
    export("--out", "again", "--dtype", dtype)
    assert Path("stock/model.safetensors").read_bytes() == Path("again/model.safetensors").read_bytes()
    return load_file("stock/model.safetensors")


def in_gguf():
    export("--out", "model.gguf")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("model.gguf").tensors}
    return {TUNED: tensors["blk.0.ffn_up.weight"], "model.embed_tokens.weight": tensors["token_embd.weight"]}


def as_on_a_gpu(dtype):
    return dict(load_model(Path("model"), torch.device("cpu"), dtype).named_parameters())


ROUTES = {
    "hf bf16": lambda: exported("bf16"),
    "hf f16": lambda: exported("f16"),
    "gguf f16": in_gguf,
    "chat and eval in bf16": lambda: as_on_a_gpu(torch.bfloat16),
    "chat and eval in f16": lambda: as_on_a_gpu(torch.float16),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_below_half_a_gap_is_kept_and_other_weights_stay(route):
    model = random_model(1000, width=256).half().bfloat16().float()
    base = {name: weight.clone() for name, weight in model.state_dict().items()}
    dtype = torch.bfloat16 if "bf16" in route else torch.float16
    change = base[TUNED] * torch.randn(base[TUNED].shape).sign() * torch.finfo(dtype).eps / 8
    model.get_parameter(TUNED).data += change
    assert torch.equal(model.get_parameter(TUNED).to(dtype).float(), base[TUNED])  # what the nearest gives
    save_model(Path("model"), model, make_tokenizer("ours"))
    weights = ROUTES[route]()
    assert weights[TUNED].dtype == dtype
    kept = ((weights.pop(TUNED).float() - base[TUNED]) * change).sum() / change.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.08)
    assert all(torch.equal(weight.float(), base[name]) for name, weight in weights.items())


def test_quantising_says_that_it_may_not_keep_it(capsys):
    save_model(Path("model"), random_model(1000), make_tokenizer("ours"))
    for dtype in ("f16", "q8_0"):
        export("--out", f"{dtype}.gguf", "--dtype", dtype)
        assert ("light tuning" in capsys.readouterr().err) == (dtype == "q8_0")
