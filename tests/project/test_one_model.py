"""An edit to model.py holds in training, SFT, chat.py, eval.py and export.py, or is refused by name."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import edits
import pytest
import torch
import torch.nn.functional as F
from edits import edited
from faults import interrupt
from scripts import call
from toys import CPU, assert_identical, events, random_model, series, toy_config

import model
import sft
from cli import UserError
from inference.generation import Generator, Sampling
from inference.opening import load_model
from saved_models import miniature, probe
from saved_models.config_json import read_tokenizer
from saved_models.plain_llama import computes_stock
from training.cache_check import cache_agrees

pytestmark = pytest.mark.usefixtures("no_curves")
TEXT = "The llama is a relative of the camel, and its young is called a cria."
GAVE_WAY = "The KV cache differs from model(x)"


def model_type(run):
    return json.loads((run / "final/config.json").read_bytes())["model_type"]


@torch.no_grad()
def plain_greedy(network, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(network(torch.tensor([ids]))[0, -1].argmax()))
    return ids[-count:]


def generated(network, ids, count):
    return list(Generator(network, 101, Sampling(temperature=0)).generate(list(ids), count, []))


def scored(run, capsys):
    """eval.py's loss on TEXT, after a check against plain model(x)."""
    Path("text.jsonl").write_text(json.dumps({"text": TEXT[:30]}))
    capsys.readouterr()
    call("eval", "--model", run, "--data", "text.jsonl", "--json")
    (loss,) = set(losses_in(json.loads(capsys.readouterr().out)))
    network = load_model(run / "final", CPU, torch.float32)
    tokenizer = read_tokenizer(run / "final", network.config)
    ids = torch.tensor([tokenizer.start_id, *tokenizer.encode(TEXT[:30])])
    assert loss == pytest.approx(F.cross_entropy(network(ids[None, :-1])[0], ids[1:]).item(), abs=1e-4)
    return loss


def losses_in(result):
    if isinstance(result, dict) and "loss" in result:
        yield result["loss"]
    elif isinstance(result, dict | list):
        for part in result.values() if isinstance(result, dict) else result:
            yield from losses_in(part)


# Each with whether it can be packed, and whether it can use the KV cache.
EDITS = {
    "a window in attend": (edits.window(8), True, True),
    "a window in the plain branch": (edits.window_in_the_plain_branch(8), False, False),
    "shared layers": (edits.SHARED_LAYERS, True, False),
    "looped layers": (edits.LOOPED_LAYERS, True, False),
    "no positions": (edits.NO_POSITIONS, True, True),
    "a scale": (edits.in_sdpa("scale=0.2"), True, True),
    "ALiBi": (edits.ALIBI, True, True),
    "sinks": (edits.SINKS, False, True),
    "a token shift": (edits.TOKEN_SHIFT, False, False),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_holds_in_every_script_or_is_refused_by_name(toy, name, capsys):
    edit, packs, caches = EDITS[name]
    with edited(edit):
        run = toy.train("pretrain", "run", steps=1)
        assert model_type(run) == "crialm_fork"
        if packs:
            assert model_type(toy.train("sft", "sft", "--init_from", run, steps=1)) == "crialm_fork"
        else:
            with pytest.raises(SystemExit, match="packing differs.*Attention.attend.*Decoder.forward"):
                toy.train("sft", "sft", "--init_from", run)
        capsys.readouterr()
        call("chat", "--model", run, "--prompt", TEXT[:20], "--max_new_tokens", 3)
        assert capsys.readouterr().err.count(GAVE_WAY) == (not caches)
        network = random_model().eval()  # whose choices, unlike a new model's, depend on its attention
        assert generated(network, range(20), 20) == plain_greedy(network, range(20), 20)
        scored(run, capsys)
        with pytest.raises(SystemExit, match="does not compute a stock LLaMA"):
            call("export", "--model", run, "--out", "run.gguf")
    with pytest.raises(SystemExit, match="saved by code that computes something other"):
        call("chat", "--model", run, "--prompt", "hi")


def test_a_window_of_1024_in_a_context_of_2048_is_no_stock_llama(toy, capsys):
    flags = ["--max_seq_len", 2048, "--total_batch_size", 1]
    with edited(edits.window_in_the_plain_branch(1024)):
        run = toy.train("pretrain", "run", *flags, steps=1)
        assert model_type(run) == "crialm_fork"
        with pytest.raises(SystemExit, match="does not compute a stock LLaMA"):
            call("export", "--model", run, "--out", "exported")
        with pytest.raises(SystemExit, match="packing differs"):
            toy.train("sft", "sft", "--init_from", run, *flags)
        scored(run, capsys)

        network = random_model(max_position_embeddings=2048).eval()
        generator = Generator(network, 101, Sampling(temperature=0))
        list(generator.generate([1, 2, 3], 2, []))
        assert GAVE_WAY not in capsys.readouterr().err  # so far the cache is right
        prompt = torch.randint(101, (1500,)).tolist()
        assert list(generator.generate(list(prompt), 4, [])) == plain_greedy(network, prompt, 4)
        assert GAVE_WAY in capsys.readouterr().err
    with edited(edits.window(1536)), pytest.raises(SystemExit, match="computes something other"):
        scored(run, capsys)
    with edited(edits.window(1024)):  # the same model, written so that it holds on every path
        scored(run, capsys)


@pytest.fixture
def uncommitted(monkeypatch):
    """Runs record a change to model.py, as they would in a checkout that has one."""
    subprocess.run(["git", "init", "-q", "code"], check=True)
    author = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *author, "commit", "-qm", "empty", "--allow-empty"], cwd="code", check=True)
    Path("code/model.py").write_text("edited")
    monkeypatch.setattr("runtime.launches._SOURCE_TREE", Path("code").resolve())
    monkeypatch.setattr("runtime.launches._imported_files", lambda: [Path("code/model.py").resolve()])


def test_two_ablations_are_each_scored_by_their_own_code_alone(toy, uncommitted, capsys):
    with edited(edits.NO_POSITIONS):
        first = toy.train("pretrain", "first", steps=2)
        half_done = interrupt(toy, "pretrain", "half", batch=1)
    (diff,) = first.glob("code_*.diff")
    with edited(edits.PARTIAL_ROPE):
        second = toy.train("pretrain", "second", steps=2)
        scored(second, capsys)
        for command in (
            ["eval", "--model", first, second, "--data", toy.data],
            ["chat", "--model", first, "--prompt", "hi"],
            ["export", "--model", first, "--out", "exported"],
            toy.command("sft", "sft", "--init_from", first),
            ["pretrain", "--resume", "--out_dir", half_done],
        ):
            with pytest.raises(SystemExit, match=f"computes something other.*{diff.name}"):
                call(*command)
    with edited(edits.NO_POSITIONS):
        scored(first, capsys)
        call("pretrain", "--resume", "--out_dir", half_done)
        assert_identical(half_done, toy.train("pretrain", "whole"))


def test_a_model_is_trained_on_with_other_code_only_once_its_probe_is_deleted(toy):
    base = toy.train("pretrain", "base", steps=1)
    half_done = interrupt(toy, "pretrain", "half", batch=1)
    with edited(edits.window(8)):
        with pytest.raises(SystemExit, match="is a stock LLaMA.*delete base.final.probe.json"):
            toy.train("sft", "sft", "--init_from", base)
        for path in Path().glob("*/**/probe.json"):
            path.unlink()
        assert model_type(toy.train("sft", "sft", "--init_from", base, steps=1)) == "crialm_fork"
        with pytest.raises(SystemExit, match="is a stock LLaMA"):  # as for any model from elsewhere
            call("chat", "--model", base, "--prompt", "hi")
        call("pretrain", "--resume", "--out_dir", half_done)
    assert events(half_done, "resume")[0]["step"] == 2


def test_a_half_done_run_whose_packing_leaks_is_warned_and_goes_on(toy):
    run = interrupt(toy, "sft", "run", batch=1, steps=4)
    with edited([("mask = _packing_mask(on_device)", "pass")]):
        call("sft", "--resume", "--out_dir", run)
    assert events(run, "fast_path")[0]["message"].startswith("warning: packing differs")
    assert list(series(run, "loss")) == [1, 2, 3, 4]


def test_a_random_value_that_is_not_saved_stops_the_run(toy):
    edit = [
        ("        self.eps = eps\n", "        self.eps = eps\n        self.mix = torch.rand(size)\n"),
        ("normalised.to(x.dtype) * self.weight", "normalised.to(x.dtype) * self.weight * self.mix"),
    ]
    with edited(edit), pytest.raises(SystemExit, match="once it is saved and loaded.*persistent buffer"):
        toy.train("pretrain", "run")


@pytest.mark.parametrize(
    "edit",
    [edits.in_sdpa("dropout_p=0.1"), [(edits.MLP, f"{edits.MLP} * torch.linspace(0.5, 1, 32)")]],
    ids=["dropout that is always on", "a size in the code"],
)
def test_a_model_that_is_hard_to_probe_is_not_turned_away(toy, edit):
    with edited(edit):
        run = toy.train("sft", "sft", "--init_from", toy.train("pretrain", "run", steps=1), steps=1)
        call("chat", "--model", run, "--prompt", "hi", "--max_new_tokens", 2)
    assert model_type(run) == "crialm_fork"


def test_a_model_that_has_no_miniature_is_a_fork_without_the_cache(toy, monkeypatch):
    monkeypatch.setattr(miniature, "_first_that_runs", lambda *_: None)  # as with a CUDA kernel
    run = toy.train("sft", "sft", "--init_from", toy.train("pretrain", "run", steps=1), steps=1)
    call("chat", "--model", run, "--prompt", "hi", "--max_new_tokens", 2)
    assert model_type(run) == "crialm_fork" and not cache_agrees(toy_config(), 32)


@pytest.mark.parametrize(
    "edit, is_stock",
    [
        ([], True),
        (edits.window(1100, layers="self.layer == 4 and k.shape[2] > 1100"), False),
        (edits.by_hand("50 * torch.tanh(scores / 50)"), False),
        ([("positions[..., None].float()", "positions[..., None].clamp(max=8000).float()")], False),
        ([("partners = x.roll", "x = x * (torch.arange(x.shape[-1]) < 48)\n    partners = x.roll")], False),
    ],
    ids=["none", "one layer's long window", "a cap on scores", "far positions", "wide heads"],
)
def test_stock_is_judged_over_a_long_context_and_the_real_head_size(edit, is_stock, monkeypatch):
    monkeypatch.setattr(miniature, "LONGEST_MASKED", 512)  # the same steps, at less cost
    config = toy_config(
        hidden_size=1024, num_attention_heads=16, num_hidden_layers=6, max_position_embeddings=2**13
    )
    with edited(edit):
        assert computes_stock(config) == is_stock


@pytest.mark.parametrize(("heads", "groups"), [(4, 2), (9, 3), (32, 4)])
def test_queries_that_are_paired_with_other_keys_are_not_stock(heads, groups):
    config = toy_config(hidden_size=64 * heads, num_attention_heads=heads, num_key_value_heads=groups)
    tiled = "        k, v = (x.repeat(1, self.group, 1, 1) for x in (k, v))\n"
    assert computes_stock(config)
    with edited(
        [(edits.FIRST_LINE, tiled + edits.FIRST_LINE), ("if self.group > 1 and not has", "if 0 and has")]
    ):
        assert not computes_stock(config)


def test_a_layer_that_changes_over_time_is_opened_as_it_was_saved(toy, capsys):
    line = "hidden = self.model(tokens, positions, cache)"
    with edited([(line, f"{line} * (1 + self.step / 4)")]):
        run = toy.train("pretrain", "run", steps=2)
        network = load_model(run / "final", CPU, torch.float32)
        assert model_type(run) == "crialm_fork" and network.step == 2
        scored(run, capsys)
        with pytest.raises(SystemExit, match="does not compute a stock LLaMA"):
            call("export", "--model", run, "--out", "exported")
    with pytest.raises(SystemExit, match="saved by code that computes something other"):
        call("chat", "--model", run, "--prompt", "hi")


def test_a_flag_that_cannot_reach_a_saved_models_field_is_refused(toy):
    @dataclass(frozen=True, kw_only=True)
    class Settings(sft.Settings):
        rope_theta: float = 10_000.0

    with pytest.raises(
        UserError, match="brings its own rope_theta, which is 10000.0. Leave out --rope_theta"
    ):
        sft.main(Settings(init_from=toy.base, rope_theta=500.0))


def test_stock_attention_written_another_way_is_still_stock():
    with edited(edits.by_hand("scores")):
        assert computes_stock(toy_config()) and cache_agrees(toy_config(), 512)


def test_a_cache_that_raises_only_in_the_real_model_gives_way_too(capsys, monkeypatch):
    network, extend = random_model().eval().bfloat16(), model.KVCache.extend
    monkeypatch.setattr(model.KVCache, "extend", lambda *args: [x.float() for x in extend(*args)])
    assert generated(network, range(9), 5) == plain_greedy(network, range(9), 5)
    assert capsys.readouterr().err.count("The KV cache raises RuntimeError") == 1


def test_the_probe_is_what_stored_forks_hold():
    """If these numbers change, or differ between versions of torch, every saved fork is refused."""
    probe.write_probe(Path(), toy_config(), step=0, is_stock=False)
    logits = torch.tensor(json.loads(Path("probe.json").read_bytes())["logits"])
    assert logits.shape == (2, 32, 8)
    expected = [-2.9826, -1.6954, -1.2054, 3.9061, 0.8479, 9.3585, -0.2098, -1.1307]
    assert logits[:, [0, 15, 16, 31], 0].flatten().tolist() == pytest.approx(expected, abs=2e-4)
