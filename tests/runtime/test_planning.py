"""A dry run is the real plan, and the recipe at real size is in the range of tuned published runs."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from faults import inject
from scripts import call
from toys import checkpoints, toy_data

import pretrain
from corpus.rows import Data, assumed_data, made_up_row
from runtime import hardware
from runtime.hardware import find_gpu
from runtime.intervals import Intervals, choose_intervals
from training.recipe import dpo_learning_rate, layer_parameters, pretraining_recipe

pytestmark = pytest.mark.usefixtures("no_curves")


def shape_of(preset):
    return pretrain.choose_shape(pretrain.Settings(preset=preset), None)


def recipe_of(preset, tokens=None, **flags):
    """By default at 20 tokens a parameter."""
    shape = shape_of(preset)
    tokens = tokens or 20 * (layer_parameters(shape) + 64_000 * shape.hidden_size)
    rows = int(tokens) // min(2048, shape.max_position_embeddings)
    return pretraining_recipe(pretrain.Settings(**flags), shape, toy_data(rows=rows))


@pytest.mark.parametrize(
    "name, known",
    [
        ("NVIDIA GeForce RTX 3090", "RTX 3090"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("rtx4060ti", "RTX 4060 Ti"),
        ("5090", "RTX 5090"),
        ("Tesla T4", "T4"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("RTX 4090 Mobile", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA T400", None),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name_or_as_typed(name, known):
    assert getattr(find_gpu(name), "name", None) == known


@pytest.mark.parametrize(
    "name, gib",
    [("RTX 4060 Ti", 16), ("RTX 4060 Ti 8GB", 8), ("A100-80G", 80), ("a100 80 GB", 80), ("3080 12g", 12)],
)
def test_a_typed_size_is_planned_for(name, gib, capsys):
    call("pretrain", "--dry_run", "--preset", "tiny", "--gpu", name)
    assert float(re.search(r"of ([\d.]+) GiB usable", capsys.readouterr().out)[1]) == pytest.approx(
        gib * 5 / 6, abs=0.05
    )


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_a_dry_run_of_a_preset_plans_the_model_that_pretraining_makes(script, capsys):
    for name in ("pretrain", script):
        call(name, "--dry_run", "--preset", "base", "--gpu", "4090")
    first, second = re.findall(r"(model: .*)\nplan: .* sequences of (\d+)", capsys.readouterr().out)
    assert first == second and "untied" in first[0] and first[1] == "1024"


@pytest.mark.parametrize(
    "flags, message", [("--gpu 1080 --dry_run", "Use one of RTX 2080 Ti"), ("--gpu T4", "--dry_run")]
)
def test_a_gpu_that_cannot_be_planned_for_is_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        call("pretrain", *flags.split())


@pytest.mark.parametrize(
    "gpu, flops, said",
    [
        ("RTX 3090", 0.55 * 71e12, "bfloat16.*of 20.0 GiB.*RTX 3090 at 55%"),
        ("T4", 0.4 * 65e12, " float16.*of 12.5 GiB"),
    ],
)
def test_the_time_is_that_of_the_named_gpu(gpu, flops, said, capsys):
    call("pretrain", "--preset", "base", "--dry_run", "--gpu", gpu)
    out = capsys.readouterr().out
    tokens = int(re.search(r"updates, ([\d,]+) tokens", out)[1].replace(",", ""))
    days, hours = map(int, re.search(r"time: (\d+) days?, (\d+):.*an estimate", out).groups())
    by_hand = tokens * (6 * (151.8e6 + 32.8e6) + 6 * 12 * 1024 * 1024) / flops / 3600
    assert 24 * days + hours == pytest.approx(by_hand, rel=0.025) and re.search(said, out, re.S)


class Decided(Exception):
    pass


@pytest.fixture
def plenty(toy, monkeypatch):
    """A corpus that seems to have 40B tokens of a vocabulary of 32,000."""
    tokenizer = SimpleNamespace(vocab_size=32_000, fingerprint="")

    def load(folders, weights, named, length, seed, version):
        rows = assumed_data(made_up_row(length, packed=False), 4 * 10**10 // length).train
        return Data(rows, {"held out": replace(rows, count=1000)}, "", [])

    monkeypatch.setattr(pretrain, "count_tokens", lambda folders: 4 * 10**10)
    monkeypatch.setattr(pretrain, "shared_tokenizer", lambda *_: tokenizer)
    monkeypatch.setattr(pretrain, "load_pretraining", load)

    def decide(**flags):
        def stop(*args):
            raise Decided(*(one for one in args if type(one).__name__ in ("RunConfig", "Plan")))

        with monkeypatch.context() as patch, pytest.raises(Decided) as decided:
            patch.setattr(pretrain, "build_model", stop)
            patch.setattr(pretrain, "print_plan", stop)
            pretrain.main(pretrain.Settings(data_dir=toy.data, **flags))
        return decided.value.args

    return decide


@pytest.mark.parametrize("gpu", ["RTX 3060", "RTX 4090", "T4"])
def test_a_dry_run_and_the_real_start_choose_the_same_run(gpu, plenty, monkeypatch):
    spec, sizes = find_gpu(gpu), []
    dry = {hours: plenty(hours=hours, dry_run=True, gpu=gpu) for hours in (0.5, 8, 48, 168)}

    monkeypatch.setattr(hardware, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr("runtime.plan.free_memory", lambda device: spec.memory_gib * 2**30)
    monkeypatch.setattr("runtime.plan.allocated_memory", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"NVIDIA {gpu}")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8 if spec.has_bf16 else 7, 5))
    for hours, (config, plan) in dry.items():
        real, real_plan = plenty(hours=hours)
        assert (real.shape, real.recipe, real_plan) == (config.shape, config.recipe, plan)
        assert config.recipe.max_steps * config.recipe.update_tokens > 9.5 * layer_parameters(config.shape)
        sizes.append(config.shape.hidden_size)
    assert sizes == sorted(sizes) and sizes[0] < 1024 < sizes[-1]


def test_the_size_stops_at_what_fits(plenty):
    assert plenty(hours=10**4, dry_run=True, gpu="RTX 4060")[0].shape == shape_of("big")


@pytest.mark.parametrize("gpu", ["RTX 3060", "RTX 4090", "H100"])
def test_a_long_run_on_a_gpu_stops_no_more_often_than_every_five_minutes(gpu, plenty):
    config, _ = plenty(preset="small", dry_run=True, gpu=gpu)
    update = config.recipe.update_tokens / hardware.tokens_per_second(config.settings, config.shape, 1024)
    intervals = choose_intervals(config, toy_data(1024))
    assert intervals.eval_interval == intervals.save_interval >= max(250, 280 / update)


def test_intervals_are_recorded_and_outlive_a_change_of_machine(toy, monkeypatch):
    with monkeypatch.context() as patch, inject(sigterm=[0]), pytest.raises(SystemExit):
        patch.setattr("runtime.run.choose_intervals", lambda *_: Intervals(eval_interval=10, save_interval=5))
        toy.train("pretrain", "run")
    assert checkpoints(toy.train("pretrain", "run"))[-2:] == [10, 12] and Path("run/final").exists()


@pytest.mark.parametrize("preset", ["small", "base", "large"])
@pytest.mark.parametrize("batch", [None, 16, 128, 1024])
def test_muons_step_and_the_decay_over_a_run_are_in_the_published_range(preset, batch):
    recipe = recipe_of(preset, total_batch_size=batch)
    assert 0.0078 <= recipe.learning_rate * 0.2 * shape_of(preset).hidden_size ** 0.5 <= 0.025
    assert 4.1 <= recipe.learning_rate * recipe.weight_decay * recipe.max_steps <= 15.9
    assert 2.4e-3 / 2 <= recipe.learning_rate * recipe.adamw_factor <= 8e-3 * 2
    assert batch or 2**17 <= recipe.total_batch_size * recipe.max_seq_len <= 2**19


def test_the_recipe_changes_smoothly_with_the_length_of_the_run():
    recipes = [recipe_of("small", 1e6 * 1.2**power, total_batch_size=32) for power in range(50)]
    for one, other in zip(recipes, recipes[1:], strict=False):
        assert 0.8 < other.learning_rate / one.learning_rate < 1.2
        assert 0.75 < other.weight_decay / one.weight_decay < 1.25


def test_dpos_rate_is_the_published_one_and_falls_with_the_hidden_size(capsys):
    smol = replace(shape_of("small"), hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    assert (dpo_learning_rate(smol, False), dpo_learning_rate(shape_of("7b"), True)) == pytest.approx(
        (1e-6, 5e-6)
    )
    rates = [dpo_learning_rate(shape_of(name), False) for name in ("tiny", "mini", "small", "base", "7b")]
    assert rates == sorted(set(rates), reverse=True)
    call("dpo", "--dry_run", "--preset", "base", "--gpu", "RTX 3090")
    assert "peak learning rate 8.2e-07" in capsys.readouterr().out


def test_dpos_time_includes_scoring_the_reference(capsys):
    times = []
    for epochs in (1, 2):
        call("dpo", "--dry_run", "--preset", "mini", "--gpu", "RTX 3060", "--epochs", epochs)
        hours, minutes = re.search(r"time: (\d+):(\d+):", capsys.readouterr().out).groups()
        times.append(60 * int(hours) + int(minutes))
    assert times[1] / times[0] == pytest.approx(2.5 / 1.5, rel=0.06)  # it costs half a pass


@pytest.mark.parametrize(
    "name, gpu, gib",
    [
        ("Tesla V100-SXM2-32GB", "V100", 32),
        ("Tesla V100-PCIE-16GB", "V100 PCIe", 16),
        ("v100", "V100", 16),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX 2080 Ti", 11),
        ("2080ti 22g", "RTX 2080 Ti", 22),
    ],
)
def test_gpus_from_before_bf16_are_planned_for_in_fp16(name, gpu, gib, plenty):
    assert (find_gpu(name).name, find_gpu(name).memory_gib) == (gpu, gib)
    assert plenty(preset="small", dry_run=True, gpu=name)[1].dtype == torch.float16


@pytest.mark.parametrize(
    "flags, compiles",
    [
        ({"preset": "tiny", "max_steps": 200, "total_batch_size": 8}, False),
        ({"preset": "tiny", "max_steps": 200, "total_batch_size": 8, "compile": "on"}, True),
        ({"preset": "tiny", "max_steps": 10**5, "total_batch_size": 1}, True),
        ({"preset": "base", "max_steps": 3}, False),
        ({"preset": "base", "max_steps": 300}, True),
        ({"preset": "base", "compile": "off"}, False),
        ({"hours": 0.02}, False),
        ({"hours": 0.1}, True),
    ],
)
def test_compiling_is_left_out_of_a_run_that_would_be_over_in_two_minutes(flags, compiles, plenty):
    assert plenty(dry_run=True, gpu="RTX 3090", **flags)[1].compile == compiles
