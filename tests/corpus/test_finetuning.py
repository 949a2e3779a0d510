import copy
import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from data_files import lines, save
from scripts import ROOT, call

import sft
from cli import UserError
from corpus.examples import MAX_SEQ_LEN, Examples
from corpus.finetuning import load_finetuning
from corpus.mixing import places_after
from corpus.packing import pack
from corpus.reading.reader import Reader
from corpus.rows import IGNORE
from corpus.sample import SAMPLE_CHATS, SAMPLE_PAIRS
from corpus.show import show_examples
from tokenizer.chat_format import Message
from tokenizer.load import load_tokenizer
from tokenizer.train import train_tokenizer

WORDS = ["羊驼", "吃草", "山上", " llama", " hill", " eats", "\n", "7"]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(["".join(random.Random(0).choices(WORDS, k=2000))], 300)


def chat(*contents):
    return [Message(("user", "assistant")[turn % 2], content) for turn, content in enumerate(contents)]


def random_chats(count, seed=0):
    rng = random.Random(seed)
    return [
        chat(
            *(
                f"{number}" + "".join(rng.choices(WORDS, k=rng.randrange(8)))
                for _ in range(rng.choice([2, 4]))
            )
        )
        for number in range(count)
    ]


def load(chats, tokenizer, length=64, seed=0):
    records = [{"messages": [message._asdict() for message in messages]} for messages in chats]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return load_finetuning(["chats.jsonl"], tokenizer, length, seed, "utf-8", False)


def unpack(rows):
    """(inputs, targets) of each conversation, split where the positions restart."""
    found = []
    for row in map(rows.__getitem__, range(len(rows))):
        for part in np.split(np.stack(row), np.flatnonzero(row.positions == 0)[1:], axis=1):
            inputs, targets, positions = part.tolist()
            assert positions == list(range(len(positions)))
            if set(targets) != {IGNORE}:
                found.append((tuple(inputs), tuple(targets)))
    return found


def trained(rows):
    return [[token for token in targets if token != IGNORE] for _, targets in unpack(rows)]


@pytest.mark.parametrize("seed", range(10))
def test_packing_places_each_item_once_and_overfills_no_row(seed):
    rng = np.random.default_rng(seed)
    length = int(rng.integers(1, 600))
    sizes = rng.integers(1, length + 1, rng.integers(500))
    rows = pack(sizes, length)
    assert sorted(item for row in rows for item in row) == list(range(len(sizes)))
    assert all(0 < sizes[row].sum() <= length for row in rows)


def test_packed_rows_hold_exactly_the_conversations_encoded_alone(tokenizer):
    chats = random_chats(300) + random_chats(300)[:150]  # repeated records are kept
    data, expected = load(chats, tokenizer, 128), []
    for ids, mask in (tokenizer.encode_chat(messages) for messages in chats):
        targets = [token if is_trained else IGNORE for token, is_trained in zip(ids, mask, strict=True)]
        expected.append((tuple(ids[:-1]), tuple(targets[1:])))
    train, held = unpack(data.train), unpack(data.validation["held out"])
    assert sorted(train) == sorted(one for one in expected if one not in held)
    assert len(held) == len(set(held)) == 6 and set(held) < set(expected)
    assert len(train) + 6 < len(expected)  # some of those held out have a copy, and count once
    assert sum(len(inputs) for inputs, _ in train) >= 0.97 * 128 * len(data.train)


def test_a_one_token_answer_has_two_targets_and_follows_the_chat_prompt(tokenizer):
    rows = load([chat("羊驼", "7")], tokenizer).train
    assert trained(rows) == [[*tokenizer.encode("7"), tokenizer.eos_id]]
    assert list(unpack(rows)[0][0][:-1]) == tokenizer.encode_chat(chat("羊驼"), ask=True)[0]


def test_only_the_assistant_is_trained_and_typed_markers_stay_text(tokenizer):
    answers = ["一</s>一", "二<|user|>二", "三"]
    messages = chat("a<|assistant|>a", answers[0], "b</s>b", answers[1], "c", answers[2])
    rows = load([messages], tokenizer, 128).train
    assert trained(rows) == [
        [token for text in answers for token in (*tokenizer.encode(text), tokenizer.eos_id)]
    ]
    assert sum(token in tokenizer.controls for token in unpack(rows)[0][0]) == 6 + 2


def test_a_long_answer_is_cut_with_no_end_token(tokenizer):
    data = load([chat("7", "7" * 100)], tokenizer, 16)
    assert trained(data.train) == [tokenizer.encode("7") * 14]
    assert "cut at --max_seq_len: 1" in data.summary


def test_an_answer_that_just_fits_keeps_its_end_token(tokenizer):
    data = load([chat("7", "7" * 13)], tokenizer, 16)
    assert trained(data.train) == [tokenizer.encode("7") * 13 + [tokenizer.eos_id]]
    assert not any("cut" in line for line in data.summary)


def test_long_prompts_and_empty_answers_are_dropped_and_counted(tokenizer):
    useless = [chat("7" * 100, "7"), chat("7", ""), chat("7", None)]
    data = load([*useless, chat("7", "7")], tokenizer, 16)
    assert len(unpack(data.train)) == 1
    assert {"dropped: prompt longer than --max_seq_len: 1", "dropped: an empty answer: 2"} <= set(
        data.summary
    )
    with pytest.raises(UserError, match="no conversation is left.*prompt longer than --max_seq_len: 1"):
        load(useless, tokenizer, 16)


def test_nothing_is_held_out_of_under_100_distinct_conversations(tokenizer):
    data = load(random_chats(99) * 2, tokenizer)
    assert not data.validation and any("nothing is held out" in line for line in data.summary)
    assert load(random_chats(100), tokenizer).validation


def test_rows_depend_on_the_seed_and_index_alone(tokenizer):
    chats = random_chats(200)
    rows, again, other = (load(chats, tokenizer, seed=seed).train for seed in (0, 0, 1))
    first = [rows[index].inputs.tolist() for index in range(len(rows))]
    second = [rows[len(rows) + index].inputs.tolist() for index in range(len(rows))]
    assert first[::-1] == [again[index].inputs.tolist() for index in reversed(range(len(rows)))]
    assert first != second and sorted(first) == sorted(second)
    assert first != [other[index].inputs.tolist() for index in range(len(rows))]


def test_a_row_is_traced_to_its_lines(tokenizer):
    chats = random_chats(50)
    rows = load(chats, tokenizer, 128).train
    numbers = re.findall(r"chats.jsonl, line (\d+)", rows.locate(3))
    ids = [token for line in numbers for token in tokenizer.encode_chat(chats[int(line) - 1])[0][:-1]]
    assert ids and rows[3].inputs[: len(ids)].tolist() == ids


def test_the_cache_is_built_once_and_rebuilt_on_any_change(tokenizer, monkeypatch):
    builds, encode = [], Examples.encode
    monkeypatch.setattr(Examples, "encode", lambda *args: builds.append(1) or encode(*args))
    first = load([chat("a", "b")], tokenizer).fingerprint
    assert load([chat("a", "b")], tokenizer, seed=1).fingerprint == first and len(builds) == 1
    changed = [
        load([chat("a", "c")], tokenizer),
        load([chat("a", "b")], tokenizer, length=32),
        load([chat("a", "b")], train_tokenizer(["b a ba ab"], 280)),
    ]
    assert len({first, *(data.fingerprint for data in changed)}) == 4
    assert len(builds) == 3  # another length needs no new tokens


def test_several_ranks_share_one_build(tokenizer):
    expected = load(random_chats(300), tokenizer, 128).summary
    Path("data").rename("earlier")
    with ThreadPoolExecutor(4) as ranks:
        jobs = [
            ranks.submit(load_finetuning, ["chats.jsonl"], tokenizer, 128, 0, "utf-8", False) for _ in "1234"
        ]
    assert [job.result().summary for job in jobs] == [expected] * 4
    assert len(list(Path("data/cache").iterdir())) == 1


def test_a_damaged_cache_is_named(tokenizer):
    load([chat("a", "b")], tokenizer)
    next(Path("data/cache").glob("*/tokens.bin")).write_bytes(b"")
    with pytest.raises(UserError, match="tokens.bin is damaged"):
        load([chat("a", "b")], tokenizer)


def test_show_marks_what_is_masked_and_trained(tokenizer):
    Path("pairs.csv").write_text("prompt,answer\nhi,007\nunseen,b\n")
    shown = show_examples(Examples(["pairs.csv"], tokenizer, 64), 1).splitlines()
    assert shown[0].startswith("pairs.csv, line 2")
    assert shown[1:3] == ["  masked   <|user|> 'hi' <|assistant|>", "  trained  '007' </s>"]
    assert "unseen" not in "".join(shown)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_answers_not_marked_are_trained(tokenizer, seed):
    rng = random.Random(seed)
    messages = chat(*(f"{turn}" + "".join(rng.choices(WORDS, k=3)) for turn in range(12)))
    weights = [rng.randrange(2) for _ in range(11)] + [1]
    turns = [
        message._asdict() | {"weight": weight} for message, weight in zip(messages, weights, strict=True)
    ]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    rows = load_finetuning(["a.jsonl"], tokenizer, 256, 0, "utf-8", False).train
    answers = [turn["content"] for turn in turns[1::2] if turn["weight"]]
    assert trained(rows) == [
        [token for text in answers for token in (*tokenizer.encode(text), tokenizer.eos_id)]
    ]
    assert list(unpack(rows)[0][0]) == tokenizer.encode_chat(messages)[0][:-1]


def test_validation_files_are_all_that_is_held_out_and_never_leak(tokenizer):
    def write_table(name, numbers):
        Path(name).write_text("q,a\n" + "".join(f"7,{number}\n" for number in numbers))

    def split(*files):
        return load_finetuning(["*.csv"], tokenizer, 64, 0, "utf-8", False, val_data=files)

    def answers(rows):
        return sorted(int(tokenizer.decode(ids)) for ids in trained(rows))

    write_table("train.csv", range(200))
    write_table("val.csv", range(198, 203))
    data = split("val.csv")
    assert answers(data.train) == list(range(198)) and answers(data.validation["held out"]) == [
        *range(198, 203)
    ]
    assert "dropped: also in --val_data: 2" in data.summary
    with pytest.raises(UserError, match="none is left to train on"):
        split("*.csv")


def test_edited_files_are_told_from_files_read_differently(tokenizer):
    def read(text, **fields):
        Path("a.csv").write_text(text)
        return load_finetuning(["a.csv"], tokenizer, 64, 0, "utf-8", False, **fields)

    first, other_way, edited = read("q,a,b\n1,2,3"), read("q,a,b\n1,2,3", answer_field="b"), read("q,a\n1,4")
    assert first.files_fingerprint == other_way.files_fingerprint != edited.files_fingerprint
    assert first.fingerprint != other_way.fingerprint and "fields not used: 'b' (1)" in first.summary


def test_cutting_much_of_the_data_names_a_length_that_holds_it(tokenizer):
    chats = [chat("7", "7" * size) for size in range(1, 201, 4)]
    (length,) = re.findall(
        r"68% of the conversations are cut.*--max_seq_len (\d+)", load(chats, tokenizer).summary[-1]
    )
    summary = load(chats, tokenizer, int(length)).summary
    assert length == "192" and summary[-1] == "cut at --max_seq_len: 2"


def test_no_advice_names_a_length_over_the_limit(tokenizer):
    sft.Settings(max_seq_len=MAX_SEQ_LEN)
    assert f"--max_seq_len {MAX_SEQ_LEN} would" in load([chat("7", "7" * 131_069)], tokenizer).summary[-1]
    advice = "Split or shorten them: --max_seq_len is at most 131,072"
    assert advice in load([chat("7", "7" * 131_070)], tokenizer).summary[-1]
    with pytest.raises(UserError, match=advice):
        load([chat("7" * 131_070, "7")], tokenizer)


def test_a_longer_sequence_is_advised_only_where_it_helps(tokenizer):
    with pytest.raises(UserError, match="--max_seq_len 128 would hold"):
        load([chat("7" * 100, "7")], tokenizer)
    assert load([chat("7" * 100, "7")], tokenizer, 128).train
    with pytest.raises(UserError, match="an empty answer: 1.. Bring prompts with their answers.$"):
        load([chat("7", "")], tokenizer)
    turns = [Message("customer", "7"), Message("agent", "8")]
    with pytest.raises(UserError, match="'customer'.*Name the speakers user and assistant.$"):
        load([turns], tokenizer)


READ = {"documents": Reader.documents, "conversations": Reader.conversations}
READ["pairs"] = lambda reader, path: reader.conversations(path, pairs=True)


@pytest.mark.parametrize(
    ("script", "method"), [("data_process", "documents"), ("sft", "conversations"), ("dpo", "pairs")]
)
def test_advice_names_only_flags_that_the_script_has(script, method, capsys):
    with pytest.raises(SystemExit):
        call(script, "--help")
    offered = set(re.findall(r"--\w+", capsys.readouterr().out))
    files = {
        "a.jsonl": '{"ask": "q", "good": "a", "bad": "r"}',
        "b.jsonl": '{"ask": "q", "chosen": "a", "rejected": "r"}',
        "c.jsonl": '{"ask": "q", "rejected_response": "r"}',
        "d.csv": "ask,good,bad\n1,2,3",
    }
    for name, content in files.items():
        Path(name).write_text(content)
        for reader in (Reader(), Reader(text_field="typo", prompt_field="typo")):
            with pytest.raises(UserError, match="This layout is always read") as refusal:
                list(READ[method](reader, Path(name)))
            assert set(re.findall(r"--\w+", str(refusal.value))) <= offered


def summaries(tokenizer, answers, prompt="7"):
    """What sft.py and dpo.py say of these answers, when training and with --show."""
    records = ({"prompt": prompt, "chosen": answer, "rejected": f"no, {answer}"} for answer in answers)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return [
        "\n".join(load_finetuning(["a.jsonl"], tokenizer, 128, 0, "utf-8", False).summary),
        "\n".join(load_finetuning(["a.jsonl"], tokenizer, 128, pairs=True).summary),
        show_examples(Examples(["a.jsonl"], tokenizer, 128), 999),
        show_examples(Examples(["a.jsonl"], tokenizer, 128, pairs=True), 999),
    ]


def test_markers_at_an_edge_are_removed_and_counted_in_every_summary(tokenizer):
    for said in summaries(tokenizer, ["a</s>", "b <|im_end|>\n", "c"]):
        assert "markers such as </s> removed: 2" in said


def test_show_tells_a_typed_marker_from_a_control_token(tokenizer):
    for shown in summaries(tokenizer, ["a</s>b</s>"], prompt="7<|user|>7")[2:]:
        assert "  masked   <|user|> '7<|user|>7' <|assistant|>\n  trained  'a</s>b' </s>\n" in shown
        assert "inside a turn, kept as text: 1" in shown


def write(name, numbers, answer="7"):
    """Pairs, which are conversations too."""
    records = ({"prompt": f"{number}", "chosen": answer, "rejected": "no"} for number in numbers)
    return str(save(name, lines(records)))


def load_either(kind, files, tokenizer, length=32, val_files=(), **options):
    return load_finetuning(files, tokenizer, length, val_data=val_files, pairs=kind == "pairs", **options)


def prompts(rows):
    """By the files' own lines."""
    places = (place for index in range(len(rows)) for place in rows.locate(index).split("; "))
    found = (place.split(", line ") for place in places)
    return sorted(
        int(json.loads(Path(name).read_text().split("\n")[int(line) - 1])["prompt"]) for name, line in found
    )


either = pytest.mark.parametrize("kind", ["conversations", "pairs"])


@either
def test_entries_are_mixed_at_their_weights_and_a_small_one_is_spared(tokenizer, kind):
    files = [write("big.jsonl", range(400)), write("own.jsonl", [*range(1000, 1099)] * 2)]
    data = load_either(kind, files, tokenizer, data_weights=[1, 3])
    read = Counter(data.train.locate(index).split(",")[0] for index in range(200))
    assert read == {"big.jsonl": 50, "own.jsonl": 150}
    big, own = data.train.sources.values()
    assert data.train.repeats(200) == {"big.jsonl": 50 / len(big), "own.jsonl": 150 / len(own)}
    assert prompts(own) == sorted([*range(1000, 1099)] * 2) and list(data.validation) == ["big.jsonl"]
    assert sorted(prompts(big) + prompts(data.validation["big.jsonl"])) == list(range(400))
    assert any(line.startswith(f"own.jsonl, training: 198 {kind}") for line in data.summary)
    unweighted = load_either(kind, files, tokenizer).train
    assert unweighted.repeats(len(unweighted)) == {"big.jsonl": 1, "own.jsonl": 1}


@either
def test_an_entry_keeps_its_place_when_another_joins_it(tokenizer, kind):
    first = load_either(kind, [write("a.jsonl", range(200))], tokenizer).train
    mix = load_either(
        kind, [write("b.jsonl", range(500, 520)), "a.jsonl"], tokenizer, data_weights=[1, 1]
    ).train
    mix.go_on_from(places_after(first.places, 7))
    read = [mix.locate(index) for index in range(20)]
    assert [place for place in read if place.startswith("a")] == [first.locate(7 + at) for at in range(10)]


@either
def test_what_one_entry_trains_on_is_not_held_out_of_another(tokenizer, kind):
    held = prompts(load_either(kind, [write("big.jsonl", range(400))], tokenizer).validation["held out"])
    data = load_either(kind, ["big.jsonl", write("own.jsonl", held[:3])], tokenizer)
    assert (
        prompts(data.validation["big.jsonl"]) == held[3:]
        and prompts(data.train.sources["own.jsonl"]) == held[:3]
    )


def test_every_pair_has_one_reference_score_whatever_the_weights(tokenizer):
    files = [write("a.jsonl", range(30)), write("b.jsonl", range(30, 50), answer="77")]
    mix = load_either("pairs", files, tokenizer, data_weights=[1, 9]).train
    for source in mix.sources.values():
        for row in map(source.__getitem__, range(len(source))):
            source.reference[row.numbers] += row.inputs.sum()
    scores = np.concatenate([source.reference for source in mix.sources.values()])
    assert scores.shape == (50, 2) and scores.all()
    assert all((mix[index].reference == mix[index].inputs.sum()).all() for index in range(60))


@either
def test_entries_that_cannot_be_mixed_are_refused(tokenizer, kind):
    write("d/a.jsonl", range(9))
    for files in (["d/a.jsonl", "./d/a.jsonl"], ["d", "d"], ["d", "d/a.jsonl"]):
        with pytest.raises(UserError, match="a.jsonl twice.*--data_weights"):
            load_either(kind, files, tokenizer)
    with pytest.raises(UserError, match="--data_weights needs 1 numbers above 0"):
        load_either(kind, ["d"], tokenizer, data_weights=[1, 2])
    with pytest.raises(UserError, match="empty.jsonl: no .* is left"):
        load_either(kind, ["d", write("empty.jsonl", [])], tokenizer, data_weights=[1, 1])
    with pytest.raises(UserError, match="empty.jsonl: no .* is left"):
        load_either(kind, [write("big.jsonl", range(100)), "empty.jsonl"], tokenizer)


@either
def test_the_files_of_a_shells_glob_are_what_their_folder_is(tokenizer, kind):
    files = [write(f"chats/{number}.jsonl", [number]) for number in range(150)]
    files.append(write("chats/empty.jsonl", []))
    folder, glob = (load_either(kind, entries, tokenizer) for entries in (["chats"], files))
    assert glob.fingerprint == folder.fingerprint and glob.summary == folder.summary
    assert prompts(glob.validation["held out"]) == prompts(folder.validation["held out"]) != []
    assert [glob.train.locate(at) for at in range(9)] == [folder.train.locate(at) for at in range(9)]


@either
def test_small_entries_count_as_one_unless_they_have_weights_or_the_run_is_older(tokenizer, kind):
    files = [write("a.jsonl", range(5)), write("big.jsonl", range(100, 200)), write("b.jsonl", range(5, 9))]
    sources = load_either(kind, files, tokenizer).train.sources
    assert list(sources) == ["a.jsonl and 1 more", "big.jsonl"]
    assert prompts(sources["a.jsonl and 1 more"]) == list(range(9))
    for options in ({"data_weights": [1, 1, 1]}, {"version": 2}):
        assert list(load_either(kind, files, tokenizer, **options).train.sources) == files


def test_show_has_something_of_each_entry(tokenizer):
    files = [write(f"{name}.jsonl", range(9)) for name in "abc"]
    for count, expected in ((1, "abc"), (4, "aabc"), (6, "aabbcc")):
        shown = show_examples(Examples(files, tokenizer, 64), count)
        assert "".join(re.findall(r"(\w).jsonl, line", shown)) == expected


def test_an_older_run_reads_what_a_new_one_refuses_or_takes_in(tokenizer):
    replies = [{"role": "assistant", "content": text} for text in "12"]
    save("odd.jsonl", lines([{"q": "7", "a": replies}, *[{"q": "7", "a": "{{name}}"}] * 2]))
    assert len(unpack(load_either("conversations", ["odd.jsonl"], tokenizer, version=2).train)) == 3
    save("mixed.jsonl", lines([{"ask": "1", "a": "7"}, {"q": "2", "a": "7"}]))
    options = {"prompt_field": "ask", "skip_bad_records": True}
    for version, count in ((2, 1), (3, 2)):
        data = load_either("conversations", ["mixed.jsonl"], tokenizer, version=version, **options)
        assert len(unpack(data.train)) == count


@either
def test_a_downloaded_set_validates_on_its_own_split_and_never_reads_its_test(tokenizer, kind):
    write("set/train.jsonl", range(150))
    write("set/validation.jsonl", range(149, 155))
    write("set/test.jsonl", range(155, 160))
    data = load_either(kind, ["set"], tokenizer)
    assert prompts(data.train) == list(range(149)) and prompts(data.validation["held out"]) == [
        *range(149, 155)
    ]
    assert any("passed over" in line and "test.jsonl" in line for line in data.summary)
    data = load_either(kind, ["set"], tokenizer, val_files=["set/test.jsonl"])
    assert prompts(data.train) == list(range(150)) and prompts(data.validation["held out"]) == [
        *range(155, 160)
    ]


@either
def test_a_length_that_was_not_typed_holds_95_percent(tokenizer, kind):
    def length(sizes, default=32, **options):
        records = ({"prompt": "7", "chosen": "7" * size, "rejected": "no"} for size in sizes)
        data = load_either(kind, [str(save("a.jsonl", lines(records)))], tokenizer, default, **options)
        assert data.train[0].inputs.shape[-1] == data.length
        return data.length

    sizes = [*range(100, 197), 900, 901, 902]
    assert [length(sizes), length(sizes, lengthen=True), length(sizes, 300, lengthen=True)] == [32, 256, 300]
    assert [length([5000], lengthen=True), length([9], 40, lengthen=True)] == [4096, 40]


def test_a_chosen_length_gives_the_data_that_typing_it_does(tokenizer):
    files = [write("a.jsonl", range(120), answer="7" * 50)]
    chosen = load_either("conversations", files, tokenizer, lengthen=True)
    assert chosen.fingerprint == load_either("conversations", files, tokenizer, chosen.length).fingerprint


def test_another_chat_format_is_other_data(tokenizer):
    other = copy.copy(tokenizer)
    other.chat = replace(tokenizer.chat, start=[*tokenizer.chat.prefix["system"], "羊驼"])
    first, second = (load([chat("7", "7")], one) for one in (tokenizer, other))
    assert first.fingerprint != second.fingerprint and "羊驼" in other.decode(second.train[0].inputs)


def test_fingerprints_stay_those_that_stored_runs_hold():
    """The values are those of releases. A run whose data has another fingerprint does not resume."""
    tokenizer = load_tokenizer(ROOT / "tests/releases/cd3c9b8/tokens")
    chats, pairs = [str(SAMPLE_CHATS)], [str(SAMPLE_PAIRS)]
    write("set/train.jsonl", [*range(120)] * 2, answer="a</s>")
    write("set/test.jsonl", range(120, 130))
    found = [
        load_either("conversations", chats, tokenizer, 96, version=1),
        load_either("conversations", chats, tokenizer, 96, pairs, version=1),
        load_either("pairs", pairs, tokenizer, 96, version=1),
        load_either("conversations", ["set", *pairs, *pairs], tokenizer, 96, version=1),
        load_either("pairs", ["set", *pairs, *pairs], tokenizer, 96, version=1),
    ]
    assert [data.fingerprint[:8] for data in found] == [
        "5461256a",
        "62833020",
        "5ecb56cd",
        "63cda537",
        "96538dda",
    ]


@pytest.mark.real_data
def test_real_chinese_pairs_fill_97_percent_of_rows_of_512(real_data):
    tokenizer = load_tokenizer(real_data / "tokenizers/chatglm2.model")
    files = [str(real_data / "sft" / name) for name in ("alpaca_zh*", "belle_2M*")]
    rows = load_finetuning(files, tokenizer, 512, 0, "utf-8", False).train
    found = unpack(rows)
    assert len(found) > 10_900 and sum(len(inputs) for inputs, _ in found) >= 0.97 * 512 * len(rows)


def test_show_names_the_splits_that_are_not_trained_on(tokenizer):
    for split in ("train", "validation", "test"):
        write(f"set/{split}.jsonl", range(3))
    shown = show_examples(Examples(["set"], tokenizer, 64), 9)
    assert "set/test.jsonl, line" not in shown and "passed over: set/test.jsonl" in shown
