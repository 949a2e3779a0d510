"""What --dry_run prints."""

import re
from pathlib import Path

import pytest
from faults import interrupt
from scripts import call

pytestmark = pytest.mark.usefixtures("no_curves")


def test_a_dry_run_tells_the_whole_plan_and_reads_the_data(toy, capsys):
    toy.train("sft", "run", "--dry_run", "--learning_rate", 0.003)
    said = capsys.readouterr().out
    assert "12 updates, 4,608 tokens, peak learning rate 0.003" in said and "conversations in" in said
    assert re.search(r"^disk: .* a checkpoint.*\ntime: .*an estimate for 1 x cpu", said, re.M)
    assert not Path("run").exists()
    with pytest.raises(SystemExit, match="absent.json"):
        call("sft", "--dry_run", "--preset", "tiny", "--data", "absent.json")


@pytest.mark.parametrize("tie", ["on", "off"])
def test_a_dry_run_without_data_assumes_twenty_tokens_a_parameter(tie, capsys):
    call("pretrain", "--dry_run", "--preset", "tiny", "--tie_embeddings", tie)
    said = capsys.readouterr().out
    tokens, parameters = re.search(r"assumes (\d+) .*\nmodel: (\d+)", said.replace(",", "")).groups()
    assert int(tokens) / int(parameters) == pytest.approx(20, rel=0.02)


def test_with_hours_it_assumes_any_amount_of_text_even_for_the_smallest_model(capsys):
    call("pretrain", "--dry_run", "--preset", "tiny", "--hours", 1)
    assert re.search(r"^time: (0:59|1:00):", capsys.readouterr().out, re.M)


def test_a_dry_run_of_a_resume_has_the_plan_of_that_resume(toy, capsys):
    interrupt(toy, "pretrain", "run", "--batch_size", 2)
    capsys.readouterr()
    for flags in (["--dry_run"], []):
        call("pretrain", "--resume", "--out_dir", "run", *flags)
        assert "per update, --batch_size 2 " in capsys.readouterr().out


def test_a_dry_run_says_that_the_real_run_cuts_a_large_micro_batch(toy, capsys):
    toy.train("sft", "run", "--batch_size", 9, "--dry_run")
    assert "a real run cuts it to 4," in capsys.readouterr().out
    toy.train("sft", "run", "--batch_size", 9, steps=1)
    assert "--batch_size is cut to 4," in capsys.readouterr().out
