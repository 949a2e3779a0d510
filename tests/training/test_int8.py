"""--int8. Whether it is faster is for benchmarks/ to say."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import faults
import pytest
import torch
from processes import ranks
from scripts import call
from torchao.prototype.quantized_training import int8_mixed_precision as torchao
from toys import CPU, RandomRows, assert_identical, events, log, one_update, random_model, series, toy_state

from cli import UserError
from runtime.fast_paths import check_fast_paths
from training.devices import autocast
from training.int8 import check_int8_kernel, use_int8
from training.loss import fused_gradient

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture
def products(monkeypatch):
    """The shapes of the int8 products that are made."""
    made, product = [], torchao.scaled_int8_mm
    monkeypatch.setattr(torchao, "scaled_int8_mm", lambda a, *rest: made.append(a.shape) or product(a, *rest))
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_three_products_are_in_int8_and_activations_stay_in_the_runs_precision(dtype, products):
    plain, model, ids, seen = random_model(), random_model(), torch.randint(101, (2, 16)), []
    use_int8(model.model.layers)
    model.autocast_dtype = dtype
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    for one in (plain, model):
        with autocast(one):
            logits = one(ids)
        logits.float().logsumexp(-1).sum().backward()
    assert seen == [dtype] and len(products) == 3 * 7 * 2
    for (name, exact), ours in zip(plain.named_parameters(), model.parameters(), strict=True):
        assert (
            ours.grad.dtype == torch.float32 and (ours.grad - exact.grad).norm() < 0.1 * exact.grad.norm()
        ), name
    assert torch.equal(model.eval()(ids), plain(ids))


@pytest.mark.parametrize("kind, flags", [("pretrain", []), ("sft", ["--recompute", "on", "--batch_size", 3])])
def test_a_run_follows_the_ordinary_one_and_validates_what_it_saves(toy, kind, flags):
    plain, run = toy.train(kind, "plain", *flags, steps=6), toy.train(kind, "run", "--int8", *flags, steps=6)
    assert series(run, "val_loss")[0] == series(plain, "val_loss")[0]
    assert series(plain, "loss") != series(run, "loss") == pytest.approx(series(plain, "loss"), abs=0.02)
    assert json.loads((run / "final/config.json").read_bytes())["model_type"] == "llama"


def test_a_killed_run_resumes_bit_for_bit_or_goes_on_without_it(toy, products):
    command = toy.command("pretrain", "cut", "--int8", "--save_interval", 2, steps=6)
    assert (
        subprocess.run(faults.command({"kill": [4]}, *command), capture_output=True).returncode
        == -signal.SIGKILL
    )
    toy.train("pretrain", shutil.copytree("cut", "without"), steps=6)
    assert events("without", "resume") and Path("without/final").exists() and not products
    call("pretrain", "--resume", "--out_dir", "cut")
    assert_identical("cut", toy.train("pretrain", "whole", "--int8", steps=6))
    assert json.loads(Path("cut/settings.json").read_bytes())["settings"]["int8"] is True


def test_a_wrong_result_stops_the_run_before_it_begins(toy, monkeypatch):
    product = torchao.scaled_int8_mm
    monkeypatch.setattr(torchao, "scaled_int8_mm", lambda *args: product(*args) / 2)
    with pytest.raises(SystemExit, match="--int8 differs from"):
        toy.train("pretrain", "run", "--int8")
    assert not list(Path("run").glob("checkpoints/*"))


@pytest.mark.parametrize("wrong", range(3), ids=["output", "input's gradient", "weight's gradient"])
def test_each_of_the_kernels_three_products_is_checked(wrong, monkeypatch):
    check_int8_kernel(CPU, torch.bfloat16)
    product, factors = torchao.scaled_int8_mm, iter(0.9 if number == wrong else 1 for number in range(3))
    monkeypatch.setattr(torchao, "scaled_int8_mm", lambda *args: product(*args) * next(factors))
    with pytest.raises(UserError, match="--int8 differs from a plain layer, by 10%.*torchao"):
        check_int8_kernel(CPU, torch.bfloat16)


def test_a_model_that_suffers_from_int8_is_told_so_and_trains():
    state, rows = toy_state(int8=True), RandomRows(101, 32)
    state.loss_kernel = fused_gradient
    check_fast_paths(state, rows)
    assert not state.events
    with torch.no_grad():  # one feature dwarfs the rest, as in many trained models
        for name, weight in state.model.model.layers.named_parameters():
            if "layernorm" in name:
                weight[0] = 300
            elif not name.endswith(("o_proj.weight", "down_proj.weight")):
                weight[:, 0] = 0
    check_fast_paths(state, rows)
    ((_, warning),) = state.events
    assert "int8's rounding changes this model's gradients" in warning and "torchao" not in warning
    assert one_update(state, rows, 0, 1e-3).finite


@pytest.mark.parametrize(
    "command, named",
    [
        ("sft --lora_rank 4", "--lora_rank"),
        ("pretrain --fsdp --world_size 2", "--fsdp"),
        ("pretrain --gpu T4", "float16"),
        ("dpo", "DPO"),
    ],
)
def test_what_it_does_not_work_with_is_refused_by_name(command, named):
    with pytest.raises(SystemExit, match=f"--int8 does not work with .*{named}"):
        call(*command.split(), "--int8", "--dry_run", "--preset", "tiny")


def test_a_dry_run_promises_no_gain(capsys):
    said = []
    for flags in ([], ["--int8"]):
        call("pretrain", "--dry_run", "--preset", "tiny", "--gpu", "RTX 3090", *flags)
        said.append(capsys.readouterr().out)
    assert said[0].splitlines()[-1] == said[1].splitlines()[-1] and "warning" not in said[1]


def test_a_layer_compiles_as_one_graph_so_that_quantising_can_be_fused():
    model = random_model()
    use_int8(model.model.layers)
    model.autocast_dtype, ids = torch.bfloat16, torch.randint(101, (2, 16))
    with autocast(model):
        expected = model(ids)
        model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
        assert torch.equal(model(ids), expected)
    torch.compiler.reset()


@pytest.mark.slow
def test_it_compiles(toy):
    run = toy.train("pretrain", "run", "--int8", "--compile", "on", steps=3)
    torch.compiler.reset()
    eager = toy.train("pretrain", "eager", "--int8", steps=3)
    assert not events(run, "compile") and series(run, "loss") == pytest.approx(
        series(eager, "loss"), abs=0.01
    )


@pytest.mark.slow
def test_it_trains_under_ddp(toy):
    flags = ["--int8", "--batch_size", 2]
    assert ranks(toy.command("pretrain", "two", *flags, steps=4))[0] == [0, 0]
    one = toy.train("pretrain", "one", *flags, steps=4)
    assert series("two", "loss") == pytest.approx(series(one, "loss"), abs=0.01) and "int8 products" in log(
        "two"
    )
