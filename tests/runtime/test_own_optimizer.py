"""A researcher's own optimizer, state and objective: planned for, resumed and rolled back exactly."""

import copy
import json
import math
import random
import re
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from faults import inject
from own_optimizers import OWN, add_optimizers
from processes import two_ranks_print
from scripts import call
from toys import CPU, assert_identical, events, final_weights, series

import pretrain
from cli import UserError, flag
from corpus import pretraining
from runtime.state_dicts import flatten, read_state
from saved_models.tensors import write_tensors
from storage import write_json
from training.optimizer import OPTIMIZERS

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture(autouse=True)
def own(monkeypatch):
    add_optimizers(monkeypatch)


def flags_of(name):
    return ["--optimizer", name, "--learning_rate", 0.01]


def stop(toy, out, *flags, at=4, **options):
    with inject(sigterm=[at]), pytest.raises(SystemExit):
        toy.train("pretrain", out, *flags, **options)


@pytest.mark.parametrize("name", OWN)
def test_it_resumes_and_continues_bit_for_bit(toy, name):
    whole = toy.train("pretrain", "whole", *flags_of(name), steps=8)
    stop(toy, "cut", *flags_of(name), steps=8)
    call("pretrain", "--continue_from", "cut", "--out_dir", "continued")
    call("pretrain", "--resume", "--out_dir", "cut")
    assert_identical(whole, "cut")
    assert_identical(whole, "continued")


@pytest.mark.parametrize("name", ["awkward", "lookahead"])
def test_a_run_is_a_plain_loop_with_that_optimizer_also_after_a_rollback(toy, name, monkeypatch):
    seen, step = {}, pretrain.optimizer_step

    def watched(run):
        seen["plain"] = [weight.detach().clone() for weight in run.model.parameters()]
        seen["run"], seen["updates"] = run, []
        train(run)

    def recorded(optimizers, rate):
        del seen["updates"][seen["run"].step :]  # what a rollback has undone
        seen["updates"].append((rate, [weight.grad.clone() for weight in seen["run"].model.parameters()]))
        step(optimizers, rate)

    train = pretrain.train
    monkeypatch.setattr(pretrain, "train", watched)
    with inject(nan_output=range(2, 6)):
        monkeypatch.setattr(pretrain, "optimizer_step", recorded)
        run = toy.train("pretrain", "run", *flags_of(name), steps=8)
    assert events(run, "rollback")[0]["to_step"] == 0
    optimizer = OWN[name](seen["plain"])
    for optimizer.param_groups[0]["lr"], gradients in seen["updates"]:
        for weight, gradient in zip(seen["plain"], gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
    torch.testing.assert_close(seen["plain"], list(seen["run"].model.parameters()), rtol=0, atol=0)


def test_lazy_state_is_in_the_memory_plan(capsys):
    def planned(name):
        call("pretrain", "--dry_run", "--preset", "mini", "--total_batch_size", 1, *flags_of(name))
        return [
            float(size) for size in re.findall(r"(?:weights|state) ([\d.]+) GiB", capsys.readouterr().out)
        ]

    weights, state = planned("lookahead")
    assert state == pytest.approx(2 * weights, rel=0.02) and planned("sgd")[1] == 0


def test_its_groups_keep_their_ratio_of_learning_rates(toy, monkeypatch):
    def two_groups(weights, recipe, dtype):
        table = weights.pop("model.embed_tokens.weight")
        return [torch.optim.SGD([{"params": list(weights.values())}, {"params": [table], "lr": 5.0}], lr=0.5)]

    monkeypatch.setitem(OPTIMIZERS, "sgd", two_groups)
    said = (toy.train("pretrain", "run", *flags_of("sgd"), steps=1) / "train.log").read_text("utf-8")
    assert "SGD at 10x the learning rate, weight decay 0: embed_tokens" in said


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--optimizer sgd", "no default learning rate"),
        ("--optimizer sgd --learning_rate 1 --fsdp --world_size 2", "DDP works with any optimizer"),
    ],
)
def test_what_it_cannot_do_is_said_before_training(flags, message):
    with pytest.raises(SystemExit, match=message):
        call("pretrain", "--dry_run", "--preset", "tiny", *flags.split())


@pytest.mark.parametrize(
    "flags, plain",
    [
        ("", False),
        ("--weight_init plain", True),
        ("--optimizer adamw", False),
        ("--optimizer adamw --weight_init plain", True),
        ("--optimizer sgd", True),
    ],
)
def test_plain_starting_weights_come_with_one_learning_rate(toy, flags, plain):
    run = toy.train("pretrain", "run", *flags.split(), "--learning_rate", 1e-6, steps=1)
    assert final_weights(run)["model.embed_tokens.weight"].std() == pytest.approx(
        0.02 if plain else 2, rel=0.05
    )
    factors = set(re.findall(r"at (\S+)x the learning rate", (run / "train.log").read_text("utf-8")))
    assert (factors == {"1"}) == plain


def random_state(generator, depth=0):
    kinds = ["tensor", "number", "text", "none"] + ["dict", "list", "tuple", "deque"] * (depth < 3)
    kind = generator.choice(kinds) if depth else "dict"
    if kind == "tensor":
        dtype = generator.choice([torch.float32, torch.bfloat16, torch.int8, torch.float64])
        shape = [generator.randint(1, 3) for _ in range(generator.randint(0, 3))]
        order = generator.sample(range(len(shape)), len(shape))
        return (9 * torch.randn(shape)).to(dtype).permute(order)
    if kind in ("number", "text", "none"):
        return {"number": generator.choice([3, 0.1, math.inf, True]), "text": "a:b", "none": None}[kind]
    items = [random_state(generator, depth + 1) for _ in range(4)]
    if kind == "dict":
        return dict(zip([1, "1", "1:1", (2, 3)], items, strict=True))
    return {"list": list, "tuple": tuple, "deque": lambda items: deque(items, 5)}[kind](items)


@pytest.mark.parametrize("seed", range(20))
def test_any_nested_state_comes_back_as_it_was(seed):
    state = random_state(random.Random(seed))
    outline, tensors = flatten(state)
    write_tensors(Path(), "state", tensors.items())
    write_json(Path("state.json"), {"state": outline})
    assert repr(read_state(Path(), "state", {}, CPU)) == repr(state)


def test_state_that_would_need_a_pickle_is_refused_by_name():
    with pytest.raises(UserError, match="the state a:0 is a Random"):
        flatten({"a": [random.Random()]})


class Average:
    def __init__(self, model):
        self.weights, self.count = copy.deepcopy(model.state_dict()), 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def test_registered_state_is_resumed_continued_and_rolled_back(toy, monkeypatch):
    train, kept = pretrain.train, {}

    def with_average(run):
        average, log_step = Average(run.model), run.log_step
        run.register_state("average", average)

        def update_and_log(update):
            average.count += 1
            for name, weight in run.model.state_dict().items():
                average.weights[name].lerp_(weight, 0.1)
            log_step(update)

        run.log_step, kept[run.folder.name] = update_and_log, average
        train(run)

    monkeypatch.setattr(pretrain, "train", with_average)
    toy.train("pretrain", "whole", steps=8)
    stop(toy, "cut", steps=8)
    call("pretrain", "--continue_from", "cut", "--out_dir", "continued")
    call("pretrain", "--resume", "--out_dir", "cut")
    for name in ("cut", "continued"):
        torch.testing.assert_close(vars(kept[name]), vars(kept["whole"]), rtol=0, atol=0)

    with inject(nan_output=range(3, 7)):  # back to step 0, in one launch and across two
        toy.train("pretrain", "back", steps=8)
    stop(toy, "cut_back", at=1, steps=8)
    with inject(nan_output=range(3, 7)):
        call("pretrain", "--resume", "--out_dir", "cut_back")
    assert events("cut_back", "rollback")[0]["to_step"] == 0 and kept["back"].count == 8
    torch.testing.assert_close(vars(kept["cut_back"]), vars(kept["back"]), rtol=0, atol=0)


def test_an_objective_knows_the_step_and_whether_it_is_rehearsing(toy, monkeypatch):
    step, calls = pretrain.forward_backward, []

    def warming_up(model, batch, scale):  # its loss rises with the step, which is no divergence
        calls.append((model.step, model.rehearsal))
        keep = len(batch.targets) * (1 + model.step) // 6
        return step(model, batch._replace(where=batch.where[:keep], targets=batch.targets[:keep]), scale)

    monkeypatch.setattr(pretrain, "forward_backward", warming_up)
    run = toy.train("pretrain", "run", steps=6)
    assert [number for number, rehearsal in calls if not rehearsal] == list(range(6))
    assert {step for step, rehearsal in calls if rehearsal} == {0} and not events(run, "rollback")


def test_pretraining_honours_positions(toy, monkeypatch):
    stock, read = toy.train("pretrain", "stock", steps=2), pretraining._Windows.__getitem__
    restarts = torch.arange(32).numpy() % 8
    monkeypatch.setattr(
        pretraining._Windows, "__getitem__", lambda *args: read(*args)._replace(positions=restarts)
    )
    assert series(toy.train("pretrain", "masked", steps=2), "loss")[1] != series(stock, "loss")[1]


@pytest.mark.parametrize("origin", ["init_from", "continue_from"])
def test_a_shape_flag_of_ones_own_is_refused_on_a_saved_model(toy, origin):
    @dataclass(frozen=True)
    class Settings(pretrain.Settings):
        theta: float = flag("shape", 1e4)

    with pytest.raises(UserError, match="--theta"):
        pretrain.main(Settings(data_dir=toy.data, theta=5e5, max_steps=30, **{origin: toy.base}))
    assert not Path("out").exists()


def test_compare_groups_seeds_and_tells_code_apart(toy, capsys):
    import shutil

    import compare

    losses = {"a": [5.0, 5.2, 5.4], "b": [4.9, 5.0, 5.1]}
    for code, values in losses.items():
        for seed, loss in enumerate(values):
            run = Path(shutil.copytree(toy.base, f"{code}{seed}"))
            record = json.loads((run / "settings.json").read_bytes())
            record["settings"]["seed"], record["launches"][0]["code"] = seed, code
            write_json(run / "settings.json", record)
            (run / "metrics.jsonl").write_text(json.dumps({"step": 20, "val_loss": loss}))
    table = compare.main(compare.Settings(("a?", "b?"), csv=Path("runs.csv")))
    first, second = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert first[:5] == ["code", "a", "3", "5.2000", "0.2000"]
    assert second == ["code", "b", "3", "5.0000", "0.1000", "3", "-0.2000", "0.1000"]
    assert list(table.code) == list("aaabbb") and len(Path("runs.csv").read_text().splitlines()) == 7


def test_a_run_stores_a_diff_that_gives_the_code_that_it_imported_and_no_other(toy, monkeypatch):
    import subprocess

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", "-C", "fork", *identity, *words], check=True, capture_output=True)

    def launch(out):
        return json.loads((toy.train("pretrain", out, steps=1) / "settings.json").read_bytes())["launches"][0]

    Path("fork").mkdir()
    Path("fork/model.py").write_text("stock\n")
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(*words)
    monkeypatch.setattr("runtime.launches._SOURCE_TREE", Path("fork").resolve())
    for name in ("model", "soap"):  # as if the run had imported them
        monkeypatch.setitem(
            sys.modules, f"fork_{name}", SimpleNamespace(__file__=f"{Path.cwd()}/fork/{name}.py")
        )
    stock = launch("stock")
    Path("fork/keys.py").write_text("SECRET = 1\n")
    assert launch("unrelated")["code"] == stock["code"] and not list(Path("unrelated").glob("*.diff"))
    edits = {"model.py": "edited\n", "soap.py": "new\n"}
    for name, text in edits.items():
        Path("fork", name).write_text(text)
    edited = launch("edited")
    assert stock["code"] != edited["code"] and not list(Path("stock").glob("*.diff"))
    git("stash", "--include-untracked")
    git("apply", f"../edited/code_{edited['code']}.diff")
    assert {path.name: path.read_text() for path in Path("fork").glob("*.py")} == edits


UNDER_DDP = """
import shutil, pytest, torch.distributed as dist
from scripts import call
from own_optimizers import add_optimizers
add_optimizers(patch := pytest.MonkeyPatch())
patch.setattr("runtime.logger.draw_curves", lambda folder: None)
dist.init_process_group("gloo")  # once, for all three launches
patch.setattr(dist, "init_process_group", lambda backend: None)
patch.setattr(dist, "destroy_process_group", lambda: None)
call(*{whole})
if dist.get_rank() == 0:
    shutil.copytree("whole", "cut", ignore=shutil.ignore_patterns("final", "step_000006"))
dist.barrier()
call("pretrain", "--resume", "--out_dir", "cut")
call("pretrain", "--continue_from", "whole", "--out_dir", "continued")
"""


@pytest.mark.slow
def test_it_resumes_and_continues_bit_for_bit_under_ddp(toy):
    whole = [str(word) for word in toy.command("pretrain", "whole", *flags_of("awkward"), steps=6)]
    assert b"2 x cpu, DDP" in two_ranks_print(UNDER_DDP.format(whole=whole))[0]
    assert events("cut", "resume")[0]["step"] == 3
    assert_identical("whole", "cut")
    assert_identical("whole", "continued")
