"""Updates too large to hold."""

import pytest
from toys import CPU, AnswerRows, assert_identical

from training import batches

pytestmark = pytest.mark.usefixtures("no_curves")


def test_a_huge_update_is_read_as_it_is_used_and_the_flag_is_questioned(toy, capsys):
    read, rows = [], AnswerRows([9])
    counting = type("Rows", (), {"__getitem__": lambda self, index: read.append(index) or rows[index]})()
    share = batches.Loader(counting, CPU).get(range(2**19), 8)
    assert len(share) == 2**16 and len(next(iter(share)).inputs) == len(read) == 8
    toy.train("pretrain", "run", "--total_batch_size", 2**19, "--dry_run")
    assert "If you meant 524,288 tokens, pass --total_batch_size 16384" in capsys.readouterr().err


def test_a_streamed_update_gives_the_same_result(toy, monkeypatch):
    held = toy.train("sft", "held", "--batch_size", 3, steps=2)
    monkeypatch.setattr(batches, "_MOST_HELD", 2)
    assert_identical(held, toy.train("sft", "streamed", "--batch_size", 3, steps=2))
