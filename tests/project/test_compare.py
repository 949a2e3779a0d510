"""compare.py, and benchmarks/sweep.py, which ends in it."""

import csv
import json
import os
import runpy
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from faults import inject
from scripts import ROOT, call
from torch.utils.flop_counter import FlopCounterMode
from toys import log, series
from transformers import AutoModelForCausalLM

import compare

pytestmark = pytest.mark.usefixtures("no_curves")


def test_compare_shows_what_differs_and_warns_of_what_is_not_comparable(toy, capsys):
    with inject(blow_up=[11]):
        run = toy.train("pretrain", "=run", "--optimizer", "adamw")
    capsys.readouterr()
    table = compare.main(compare.Settings((str(toy.base), str(run)), Path("runs.png"), Path("runs.csv")))
    assert list(table.optimizer) == ["muon", "adamw"] and "dim" not in table and not capsys.readouterr().err
    assert list(table.final_val_loss) == [series(toy.base, "val_loss")[20], series(run, "val_loss")[12]]
    assert list(table.tokens) == [20 * 128, 12 * 128] and Path("runs.png").read_bytes().startswith(b"\x89PNG")
    assert list(csv.DictReader(Path("runs.csv").read_text("utf-8-sig").splitlines()))[1]["run"] == "'=run"

    call("compare", toy.base, ROOT / "tests/releases/cd3c9b8/pretraining")
    said = capsys.readouterr()
    assert "not comparable" in said.err and "unfinished" in said.out


def test_compare_shows_values_that_were_decided_and_not_typed(toy):
    runs = [toy.train("pretrain", f"dim{dim}", "--dim", dim, "--n_layers", 1, steps=1) for dim in (16, 32)]
    table = compare.main(compare.Settings(tuple(map(str, runs))))
    assert list(table.tie_word_embeddings) == ["True", "False"] and list(table.adamw_factor) == ["4", "1"]
    assert " tied embeddings" in log(runs[0]) and "untied embeddings" in log(runs[1])


def test_parameters_and_flops_are_what_torch_counts_in_transformers(toy):
    model = AutoModelForCausalLM.from_pretrained(toy.base / "final", attn_implementation="eager")
    ids = torch.zeros(1, 32, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    counts = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    flops = counts["aten.mm"] + counts["aten.bmm"] / 2  # half of the attention's square is masked

    for name, parameters in (("older", None), ("fork", 123)):
        path = shutil.copytree(toy.base, Path(name)) / "settings.json"
        record = json.loads(path.read_bytes())
        del record["parameters"]
        path.write_text(json.dumps(record | {"parameters": parameters} if parameters else record))
    table = compare.main(compare.Settings((str(toy.base), "older", "fork")))
    assert list(table.parameters) == [model.num_parameters(), model.num_parameters(), 123]
    assert list(table.flops) == pytest.approx([20 * 4 * flops] * 3, rel=1e-3)


@pytest.fixture
def sweep(toy, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    main = runpy.run_path(str(ROOT / "benchmarks/sweep.py"))["main"]
    shared = shlex.join(map(str, ["pretrain", *toy.flags["pretrain"], "--max_steps", 2]))
    return lambda *trials: main(shared, trials)


def test_a_sweep_trains_each_trial_under_its_own_flags_and_constants(sweep):
    table = sweep("training.recipe.DECAY_RATIO=0.8", "--learning_rate=4e-3")
    assert list(table.state) == ["finished"] * 2 and list(table.decay_ratio) == ["0.8", "0.5"]
    assert table.learning_rate.iloc[1] == "0.004"


def test_a_sweep_says_which_change_had_no_effect(sweep, capsys):
    sweep("", "training.recipe.PRETRAINING_BETA2=0.5", "model.ModelConfig.rope_theta=2.0")
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "no effect" in line]
    assert "/2 ended" in warning and "/0, so" in warning


def test_a_sweep_names_every_faulty_trial_and_trains_none(sweep):
    causes = {
        "--learning_rat 1": "learning_rat",
        "--learning_rate -1": "must be",
        "--n_heads 5": "does not divide",
        "--data_dir nowhere": "nowhere",
        "training.recipe.DECAY=1": "no constant",
        "trainin.recipe.DECAY_RATIO=1": "no constant",
        "training.recipe.DECAY_RATIO=half": "Python literal",
        "training.recipe.Recipe=None": "TypeError",
    }
    with pytest.raises(SystemExit, match="Nothing was trained") as stop:
        sweep("", *causes)
    _, *reasons = str(stop.value).split("trial ")
    for (change, cause), reason in zip(causes.items(), reasons, strict=True):
        assert cause in reason.removeprefix(repr(change))
    assert not os.listdir()
