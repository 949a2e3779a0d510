"""dpo.py, against trl and against itself however it is split or interrupted."""

import json
import math
import shutil
import signal
import subprocess
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from faults import inject
from processes import ranks
from scripts import ROOT, call
from toys import assert_identical, assert_same_up_to_rounding, events, series

import dpo
from corpus.finetuning import load_finetuning
from corpus.packing import pack_pairs
from corpus.rows import IGNORE
from tokenizer.load import load_tokenizer

pytestmark = pytest.mark.usefixtures("no_curves")
SAMPLE = ROOT / "data/sample/pairs.jsonl"
PAIRS = [json.loads(line) for line in SAMPLE.read_text("utf-8").splitlines()]
LORA = ["--lora_rank", 4]


def command(toy, out, *more, steps=8):
    return toy.command("dpo", out, *more, steps=steps)


def train(toy, out, *more, steps=8):
    return toy.train("dpo", out, *more, steps=steps)


@pytest.fixture(scope="module")
def whole(toy, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("dpo"))
        patch.setattr("runtime.logger.draw_curves", lambda folder: None)
        return train(toy, folder / "whole")


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def load(toy, records, length=64):
    files = [write("pairs.jsonl", records)]
    return load_finetuning(files, load_tokenizer(toy.base / "final"), length, pairs=True)


def turn(role, content):
    return {"role": role, "content": content}


def as_messages(pair):
    answers = {side: [turn("assistant", pair[side])] for side in ("chosen", "rejected")}
    return {"prompt": [turn("user", pair["prompt"])], **answers}


def test_loss_rewards_and_gradients_match_trl(toy, monkeypatch):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    source, seen = toy.base / "final", {}
    pairs = [as_messages(pair) for pair in PAIRS[:12]]
    for pair in pairs[::3]:
        pair["prompt"][:0] = [turn("user", "Hello!"), turn("assistant", "你好！")]
    policy, reference = (AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    torch.manual_seed(0)
    for weight in policy.parameters():
        weight.data += 0.02 * torch.randn_like(weight)

    def one_update(run, beta, nat):
        run.model.load_state_dict(policy.state_dict())
        update = dpo.accumulate_gradients(run, run.state.objective.forward_backward)
        seen.update(update=update, gradients={n: w.grad.clone() for n, w in run.model.named_parameters()})
        raise SystemExit

    monkeypatch.setattr(dpo, "train", one_update)
    flags = ["--data", write("some.jsonl", pairs), "--max_seq_len", 128, "--beta", 0.3, "--batch_size", 2]
    with pytest.raises(SystemExit):
        train(toy, "run", *flags, "--total_batch_size", len(load(toy, pairs, 128).train))

    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.eos_token
    config = DPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    trl = DPOTrainer(
        policy, reference, config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    loss = trl.compute_loss(policy.train(), trl.data_collator(list(trl.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.01
    assert seen["update"].loss == pytest.approx(loss.item(), abs=1e-5)
    for ours, theirs in (("accuracy", "accuracies"), ("margin", "margins"), ("chosen", "chosen")):
        expected = trl._metrics["train"][f"rewards/{theirs}"][0]
        assert seen["update"].terms[f"reward_{ours}"] == pytest.approx(expected, abs=1e-5)
    expected = {name: weight.grad for name, weight in policy.named_parameters()}
    torch.testing.assert_close(seen["gradients"], expected, rtol=1e-4, atol=1e-5)


def test_it_starts_at_its_reference_and_learns_a_plain_preference(toy):
    pairs = [
        pair | {"chosen": "Yes. " + pair["chosen"], "rejected": "No. " + pair["chosen"]} for pair in PAIRS
    ]
    files = ["--data", write("a.jsonl", pairs[:30]), "--val_data", write("b.jsonl", pairs[30:])]
    run = train(toy, "run", *files, steps=20)
    assert [series(run, "loss")[1], series(run, "val_loss")[0]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert series(run, "val_reward_accuracy")[0] == 0 and series(run, "val_reward_accuracy")[20] > 0.8
    assert series(run, "val_reward_margin")[20] > 0 and not events(run, "rollback")


def test_the_micro_batch_and_gradient_checkpointing_change_nothing(toy, whole):
    assert_same_up_to_rounding(whole, train(toy, "run", "--batch_size", 3, "--recompute", "on"))
    assert series("run", "reward_accuracy") == series(whole, "reward_accuracy")


@pytest.mark.slow
def test_two_ranks_give_one_processes_result(toy):
    uneven = ["--total_batch_size", 3, "--batch_size", 1]  # one rank joins in with no pair
    assert ranks(command(toy, "two", *uneven, "--fsdp", steps=2))[0] == [0, 0]
    assert_same_up_to_rounding(train(toy, "one", *uneven, steps=2), "two")


@pytest.mark.slow
def test_a_killed_run_resumes_exactly_with_its_starting_model_gone(toy, whole):
    shutil.copytree(toy.base / "final", "source")
    killed = faults.command(
        {"kill": [5]}, *command(toy, "cut", "--init_from", "source", "--save_interval", 3)
    )
    assert subprocess.run(killed, capture_output=True).returncode == -signal.SIGKILL
    shutil.rmtree("source")
    call("dpo", "--resume", "--out_dir", "cut")
    assert_identical(whole, "cut")


def test_a_stopped_lora_run_resumes_exactly_and_scores_no_reference_again(toy, monkeypatch):
    whole = train(toy, "whole", *LORA, steps=4)
    with inject(sigterm=[1]), pytest.raises(SystemExit):
        train(toy, "cut", *LORA, steps=4)
    monkeypatch.setattr("runtime.reference._score_source", lambda *_: pytest.fail("scored again"))
    call("dpo", "--resume", "--out_dir", "cut")
    assert_identical(whole, "cut")


def test_a_damaged_reference_is_made_again_from_the_starting_model_alone(toy, whole):
    shutil.copytree(toy.base / "final", "source")
    with inject(sigterm=[3]), pytest.raises(SystemExit):
        train(toy, "cut", "--init_from", "source")
    path = Path("cut/reference/reference.safetensors")
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    Path("source").rename("moved")
    with pytest.raises(SystemExit, match="source is gone.*--init_from"):
        call("dpo", "--resume", "--out_dir", "cut")
    call("dpo", "--resume", "--out_dir", "cut", "--init_from", "moved")
    assert_identical(whole, "cut")


def test_a_continued_run_keeps_the_first_reference(whole):
    call("dpo", "--continue_from", whole, "--max_steps", 8, "--out_dir", "more")
    assert_identical(whole, "more")
    with pytest.raises(SystemExit, match="becomes the new reference"):
        call("dpo", "--continue_from", whole, "--data", write("other.jsonl", PAIRS[:9]), "--out_dir", "other")
    assert not Path("other").exists()


def test_the_guard_skips_nan_and_rolls_back_a_ruined_model(toy):
    with inject(nan_gradient=[1], blow_up=[6]):
        run = train(toy, "run", "--save_interval", 2)
    assert len(events(run, "skip")) >= 1 and len(events(run, "rollback")) == 1
    assert Path("run/nonfinite.json").exists() and series(run, "loss")[8] < 0.75


def test_by_default_it_tunes_the_newest_chat_model_on_the_sample(toy, capsys):
    with pytest.raises(SystemExit, match="sft.py first"):
        call("dpo")
    toy.train("sft", "out/chat", steps=2)
    call("dpo", "--max_steps", 1)
    (run,) = Path("out/dpo").iterdir()
    assert (run / "final").exists() and series(run, "reward_accuracy")
    call("dpo", "--show", 1)
    assert "trained  'Ice is warm wool." in capsys.readouterr().out


def test_every_common_shape_gives_the_same_rows(toy):
    def whole_conversations(pair):
        prompt = turn("user", pair["prompt"])
        return {side: [prompt, turn("assistant", pair[side])] for side in ("chosen", "rejected")}

    def sharegpt(pair):
        answers = {side: {"from": "gpt", "value": pair[side]} for side in ("chosen", "rejected")}
        return {"conversations": [{"from": "human", "value": pair["prompt"]}], **answers}

    shapes = (dict, as_messages, whole_conversations, sharegpt)
    found = {load(toy, map(shape, PAIRS[::order])).fingerprint for shape in shapes for order in (1, -1)}
    assert len(found) == 1


def test_each_pair_is_in_one_row_with_its_sides_told_apart_and_its_prompt_on_one_side_of_the_split(toy):
    pairs = [pair | {"rejected": text} for pair in PAIRS for text in (pair["rejected"], "Never.", "No.")]
    data, tokenizer, splits = load(toy, pairs, 96), load_tokenizer(toy.base / "final"), []
    for rows in (data.train, *data.validation.values()):
        splits.append([])
        for row in (rows[index] for index in range(len(rows))):
            answers = [
                row.targets[(row.answers == n) & (row.targets != IGNORE)] for n in range(2 * len(row.numbers))
            ]
            texts = [tokenizer.decode(answer.tolist()).strip() for answer in answers]
            splits[-1] += zip(texts[::2], texts[1::2], strict=True)
    assert sorted(splits[0] + splits[1]) == sorted((pair["chosen"], pair["rejected"]) for pair in pairs)
    assert len(splits[1]) == 6 and len({chosen for chosen, _ in splits[1]}) == 2


@pytest.mark.parametrize("seed", range(5))
def test_packing_takes_each_pair_once_and_wastes_little(seed):
    sizes = np.random.default_rng(seed).integers(1, 65, (500, 2))
    rows = pack_pairs(sizes, 128)
    assert sorted(item for row in rows for item in row) == list(range(500))
    assert all(sizes[row].sum() <= 256 for row in rows) and sizes.sum() > 0.95 * 256 * len(rows)


def test_long_pairs_are_cut_or_dropped_and_counted_once(toy):
    long = "A llama hums. " * 30
    changes = [{"prompt": long}, {"chosen": long + "a", "rejected": long + "b"}, {"chosen": long}]
    changes += [{"chosen": long, "rejected": "No. " + long}, {}]
    summary = "\n".join(load(toy, [PAIRS[0] | change for change in changes]).summary)
    for count in ("3 pairs", "than --max_seq_len: 1", "within --max_seq_len: 1", "cut at --max_seq_len: 2"):
        assert count in summary


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--beta", 0], "--beta must be a positive number"),
        (["--data", ROOT / "data/sample/chats.jsonl"], "line 1: not a preference pair"),
        (["--max_seq_len", 2], "no pair is left"),
        (["--val_data", "copy.jsonl"], "every pair is also in --val_data"),
    ],
)
def test_refusals(toy, flags, message):
    write("copy.jsonl", PAIRS)
    with pytest.raises(SystemExit, match=message):
        train(toy, "run", *flags)
    assert not Path("run").exists()


def test_a_dry_run_plans_the_step_with_no_model_or_data(capsys):
    call("dpo", "--dry_run", "--preset", "tiny", "--memory_gb", 24, "--total_batch_size", 4)
    printed = capsys.readouterr().out
    assert "2 x 4 sequences" in printed and "peak memory" in printed and "warning" not in printed


def test_scoring_with_the_reference_prints_lines_where_there_is_no_terminal(toy, capsys, monkeypatch):
    monkeypatch.setattr("cli._LINE_SECONDS", 1e-9)
    toy.train("dpo", "run", steps=1)
    lines = capsys.readouterr().err.split("\n")
    assert sum(line.startswith("scoring with the reference model") for line in lines) > 1
