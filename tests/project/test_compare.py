"""compare.py."""

import csv
from pathlib import Path

import pytest
from faults import inject
from scripts import ROOT, call
from toys import log, series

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
