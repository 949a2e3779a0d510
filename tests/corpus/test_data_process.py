import json
import random
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data_files import CLEAN, PAIRS, RECORDS, lines, parquet, save
from scripts import ROOT, call, spawn
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from toys import pretraining_data

from corpus import filtering, prepare, tokenizer_sample
from corpus.reading import reader
from corpus.sample import prepare_sample
from tokenizer.train import train_tokenizer

TEXTS = [f"第{number}只羊驼：\n\tllama {number} eats  grass。（Ａ１）</s>𠮷" for number in range(600)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.model"
    path.write_bytes(train_tokenizer(TEXTS, 320).model_bytes)
    return path


def corpus(texts, name="texts.jsonl"):
    return save(name, lines({"text": text} for text in texts))


def process(*args, out="out"):
    call("data_process", *args, "--out_dir", out)
    return json.loads(Path(out, "meta.json").read_text())


def decoded(split, out="out"):
    """The documents in a split, read with nothing of ours."""
    processor = SentencePieceProcessor(model_proto=Path(out, "tokenizer.model").read_bytes())
    ids = np.frombuffer(
        b"".join(path.read_bytes() for path in sorted(Path(out).glob(f"{split}_*.bin"))), "<u2"
    )
    *documents, rest = np.split(ids, np.flatnonzero(ids == processor.eos_id()) + 1)
    assert not len(rest)
    return [processor.decode(document.tolist()) for document in documents]


def shard_bytes(out):
    return {path.name: path.read_bytes() for path in Path(out).iterdir() if path.name != "meta.json"}


def test_shards_hold_every_document_exactly_once(capsys):
    meta = process(corpus(TEXTS), "--vocab_size", 320)
    train, held = decoded("train"), decoded("val")
    assert sorted(train + held) == sorted(TEXTS) and 1 <= len(held) <= 15
    assert meta["documents"] == 600
    assert meta["tokens"] == sum(path.stat().st_size for path in Path("out").glob("*.bin")) // 2
    printed = capsys.readouterr().out
    assert f"{meta['tokens']:,}" in printed and printed.endswith("next: python pretrain.py --data_dir out\n")


def test_shards_are_identical_for_any_workers_and_batches(monkeypatch):
    source = corpus(TEXTS + TEXTS[::7])
    process(source, "--dedup", "near", "--workers", 1, out="one")
    monkeypatch.setattr(filtering, "_BATCH_CHARACTERS", 3000)
    process(source, "--dedup", "near", "--workers", 5, out="five")
    assert shard_bytes("one") == shard_bytes("five")
    assert Path("one/meta.json").read_bytes() == Path("five/meta.json").read_bytes()


def test_every_container_gives_the_same_shards(model):
    process(corpus("\n".join(pair) for pair in PAIRS), "--tokenizer", model)
    for name, content in {**CLEAN, "pairs.parquet": parquet(RECORDS)}.items():
        process(save(name, content), "--tokenizer", model, out=f"{name}.out")
        assert shard_bytes(f"{name}.out") == shard_bytes("out"), name


def test_validation_is_chosen_by_content_and_duplicates_never_straddle(model):
    process(corpus(TEXTS), "--tokenizer", model, out="once")
    process(corpus(TEXTS[::-1] + TEXTS), "--tokenizer", model, "--dedup", "none")
    assert sorted(decoded("val")) == sorted(decoded("val", "once") * 2)
    assert not set(decoded("val")) & set(decoded("train"))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_documents_still_train_and_validate(model, count):
    process(corpus(TEXTS[:count] * 2), "--tokenizer", model, "--dedup", "none")
    assert (
        len(decoded("val")) == (2 if count > 1 else 0) and len(decoded("train") + decoded("val")) == 2 * count
    )


@pytest.mark.parametrize("one_percent", [0, 2**64 - 1])
def test_each_of_a_few_pages_is_trained_on(model, monkeypatch, one_percent):
    monkeypatch.setattr(prepare, "_HELD_OUT", one_percent)
    pages = {name: f"# {name}\n\nA page about llamas." for name in ("index", "training", "testing", "dev")}
    for name, text in pages.items():
        save(f"handbook/{name}.md", text)
    process("handbook", "--tokenizer", model)
    assert sorted(decoded("train")) == sorted(pages.values()) and not decoded("val")

    process("handbook", corpus(TEXTS[:8]), "--tokenizer", model, out="more")
    assert set(pages.values()) <= set(decoded("train", "more")) and decoded("val", "more")


@pytest.mark.parametrize("one_percent", [0, 2**63, 2**64 - 1])
def test_a_document_that_is_most_of_the_text_is_never_held_out(model, monkeypatch, one_percent):
    monkeypatch.setattr(prepare, "_HELD_OUT", one_percent)
    for number in range(4):
        texts = [TEXTS[number], TEXTS[number] * 50]
        process(corpus(texts), "--tokenizer", model, out=f"{number}")
        assert [decoded("val", f"{number}"), decoded("train", f"{number}")] == [texts[:1], texts[1:]]


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_validation_files_are_all_that_is_held_out_and_never_leak(model, dedup):
    corpus(TEXTS[:590], "in/train.jsonl")
    flags = ["in", "--tokenizer", model, "--dedup", dedup]
    meta = process(*flags, "--val_data", corpus(TEXTS[580:], "in/mine.jsonl"))
    assert (decoded("train"), decoded("val")) == (TEXTS[:580], TEXTS[580:])
    assert meta["skipped"] == {"also in --val_data": 10}
    with pytest.raises(SystemExit, match="differs in: files, val_data"):
        process(*flags)
    with pytest.raises(SystemExit, match="empty.txt: found 0 tokens"):
        process(*flags, "--val_data", save("empty.txt", ""), out="other")


def test_a_folder_from_before_val_data_is_still_already_made(model, capsys):
    meta = process(corpus(TEXTS), "--tokenizer", model)
    del meta["recipe"]["val_data"], meta["notes"]
    Path("out/meta.json").write_text(json.dumps(meta))
    assert process("texts.jsonl", "--tokenizer", model) == meta and "already made" in capsys.readouterr().err


def test_a_model_named_as_the_tokenizer_is_kept_in_the_next_command(toy, capsys):
    meta = process(corpus(TEXTS), "--tokenizer", toy.base)
    assert capsys.readouterr().out.endswith(f"pretrain.py --data_dir out --init_from {toy.base}\n")
    assert process("texts.jsonl", "--tokenizer", toy.data) == meta
    assert capsys.readouterr().out.endswith("--data_dir out\n")


@pytest.mark.parametrize("flag", ["--vocab_size", "--workers", "--min_chars"])
@pytest.mark.parametrize("value", [-1, 2_000_000_000])
def test_an_absurd_number_is_refused_before_any_file_is_read(flag, value):
    with pytest.raises(SystemExit, match=f"{flag} must be a .*, up to 1,0.*, not {value}"):
        process("missing.txt", flag, value)


def test_unused_fields_are_named_and_no_escape_byte_is_printed(model, capsys):
    process(save("\x1b[2J.jsonl", lines([{"text": "a", "\x1b]0;": "b"}])), "--tokenizer", model)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"\x1b[2J.jsonl" in printed and r"not used: '\x1b]0;' (1)" in printed


def test_a_failed_write_names_the_folder_and_the_cause_and_leaves_nothing(model):
    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    no_bytecode = {"PYTHONDONTWRITEBYTECODE": "1"}  # the cap would cut a .pyc short, and break later imports
    flags = ["--tokenizer", model, "--out_dir", "out"]
    result = spawn("data_process", corpus(TEXTS), *flags, env=no_bytecode, preexec_fn=cap)
    assert result.returncode == 1 and "out could not be written: File too large" in result.stderr
    assert list(Path().iterdir()) == [Path("texts.jsonl")]


@pytest.mark.parametrize("separator", ["\n", ""])
def test_a_single_text_file_both_trains_and_validates(separator):
    text = separator.join(f"line {number} of the only file." for number in range(4000))
    process(save("input.txt", text), "--vocab_size", 320)
    train, held = decoded("train"), decoded("val")
    assert train and held and sum(map(len, train + held)) == len(text)
    assert "▁only" in SentencePieceProcessor(model_file="out/tokenizer.model").encode(" only", out_type=str)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_text_has_one_end_token_wherever_its_pieces_fall(model, monkeypatch, name):
    monkeypatch.setattr(reader, "_MAX_DOCUMENT", 5000)
    monkeypatch.setattr(filtering, "_BATCH_CHARACTERS", 9000)
    monkeypatch.setattr(prepare, "_HELD_OUT", 2**62)  # so that first and last pieces are held out too
    texts = ["\n".join(f"book {book}, line {line}" for line in range(1500)) for book in range(8)]
    process(
        save(name, "<|endoftext|>".join(texts)) if name == "a.txt" else corpus(texts, name),
        "--tokenizer",
        model,
    )
    train, held = decoded("train"), decoded("val")
    for split in (train, held):
        books = [set(re.findall(r"book (\d)", document)) for document in split]
        assert all(len(book) == 1 for book in books) and len(set.union(*books)) == len(books) > 4
    assert sorted("\n".join(train + held).split()) == sorted("\n".join(texts).split())


def test_a_dummy_space_is_not_put_between_the_pieces_of_a_text():
    text = " ".join(f"llama{number}" for number in range(2000))
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    SentencePieceTrainer.train(
        sentence_iterator=iter(text.split()),
        model_prefix="spaced",
        vocab_size=290,
        remove_extra_whitespaces=False,
        **options,
    )
    process(save("a.txt", text), "--val_data", save("b.txt", "llama"), "--tokenizer", "spaced.model")
    assert decoded("train") == [text]


def test_a_downloaded_set_validates_on_its_own_split_and_says_what_it_passed_over(model, capsys):
    for split, texts in {"train": TEXTS[:50], "validation": TEXTS[50:60], "test": TEXTS[60:70]}.items():
        save(f"set/data/{split}-00000-of-00001.parquet", parquet([{"text": text} for text in texts]))
    save("set/README.md", "# A data set")
    process("set", "--tokenizer", model)
    assert (decoded("train"), decoded("val")) == (TEXTS[:50], TEXTS[50:60])
    assert re.search("held out.*validation-0.*\n.*passed over.*README.md.*test-0", capsys.readouterr().out)


def test_the_tokenizer_sample_is_bounded_and_drawn_all_gather_files(monkeypatch):
    samples = []
    monkeypatch.setattr(tokenizer_sample, "_SAMPLE_BYTES", 100_000)
    monkeypatch.setattr(
        prepare, "train_tokenizer", lambda texts, _: samples.append(texts) or train_tokenizer(TEXTS, 320)
    )
    one_line = " ".join(f"word{number}" for number in range(30_000))
    process(corpus([one_line], "a.jsonl"), corpus([f"字{number}" * 10 for number in range(4000)], "b.jsonl"))
    sizes = [
        sum(len(text.encode()) for text in samples[0] if text.isascii() == kind) for kind in (True, False)
    ]
    assert 90_000 < sum(sizes) <= 100_000 and min(sizes) > 25_000


def test_what_is_dropped_is_counted_by_source_and_reason(model, capsys):
    rng = random.Random(0)
    long = ["".join(rng.choices("羊驼吃草山上下大小", k=500)) for _ in range(3)]
    second = save(
        "b.jsonl", lines({"text": text} for text in [long[0] + "\n", long[1] + "！", "短", " "]) + "{\n"
    )
    flags = ["--tokenizer", model, "--dedup", "near", "--min_chars", 2, "--skip_bad_records"]
    meta = process(corpus(long, "a.jsonl"), second, *flags)
    assert sorted(decoded("train") + decoded("val")) == sorted(long)
    reasons = ["duplicate", "near duplicate", "too short", "empty", "bad record: not valid JSON"]
    assert meta["skipped"] == meta["sources"]["b.jsonl"]["skipped"] == dict.fromkeys(reasons, 1)
    assert "near duplicate: 1" in capsys.readouterr().out


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_the_summary_and_min_chars_count_whole_documents(model, dedup):
    rng = random.Random(0)
    book, short = (
        "\n".join("".join(rng.choices("羊驼吃草山上", k=50)) for _ in range(count)) for count in (250, 90)
    )
    texts = {"a.txt": book, "b.txt": book, "c.txt": short, "d.txt": book[:8000] + short}
    paths = [save(name, text) for name, text in texts.items()]
    meta = process(*paths, "--tokenizer", model, "--min_chars", 5000, "--dedup", dedup)
    assert meta["sources"]["a.txt"]["characters"] == len(book)
    assert [(source["documents"], source["skipped"]) for source in meta["sources"].values()] == [
        (1, {}),
        (0, {"duplicate": 1}),
        (0, {"too short": 1}),
        (1, {"shortened by a passage (duplicate)": 1}),
    ]


def test_split_lines_gives_each_distinct_line_an_end_token(model):
    texts = [f"llama {number}" for number in range(4)]
    meta = process(save("a.txt", "\n".join(texts * 3)), "--tokenizer", model, "--split", "lines")
    assert sorted(decoded("train") + decoded("val")) == texts and meta["documents"] == 4
    with pytest.raises(SystemExit, match="differs in: split"):
        process("a.txt", "--tokenizer", model)


def test_notes_are_all_read_but_a_folder_that_an_earlier_release_made_of_them_stays(
    model, monkeypatch, capsys
):
    for page in ("training", "testing", "dev-notes", "index"):
        save(f"notes/{page}.md", f"On {page}.")
    assert process("notes", "--tokenizer", model, out="new")["documents"] == 4

    with monkeypatch.context() as earlier:
        earlier.setattr(prepare, "DATA_VERSION", 2)
        meta = process("notes", "--tokenizer", model)
    del meta["revision"], meta["recipe"]["split"]
    assert meta["documents"] == 3 and meta["recipe"]["encoding"] == "utf-8"
    Path("out/meta.json").write_text(json.dumps(meta))
    assert process("notes", "--tokenizer", model) == meta and "already made" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["splits", "a shell's globs"])
def test_the_work_on_paths_grows_as_the_number_of_files_does(model, monkeypatch, way):
    def work(count):
        train, held = (
            [save(f"{count}/{split}/{number}.txt", f"{split} {number}") for number in range(count)]
            for split in ("train", "val")
        )
        sources = [count] if way == "splits" else [*train, "--val_data", *held]
        calls.clear()
        process(*sources, "--tokenizer", model, "--workers", 1, out=f"out{count}")
        return len(calls)

    calls = []
    for name in ("__eq__", "resolve"):
        original = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *args, f=original, **kw: calls.append(1) or f(*args, **kw))
    assert work(100) < 4.2 * work(25)


def test_a_finished_folder_is_never_overwritten(model):
    source = corpus(TEXTS)
    first = process(source, "--tokenizer", model)
    before = shard_bytes("out")
    assert process(source, "--tokenizer", model, "--workers", 3) == first
    with pytest.raises(SystemExit, match="out holds other data .it differs in: min_chars"):
        process(source, "--tokenizer", model, "--min_chars", 9)
    with pytest.raises(SystemExit, match="differs in: files"):
        process(corpus(TEXTS[1:]), "--tokenizer", model)
    assert shard_bytes("out") == before


def test_a_folder_of_other_files_is_left_alone(model):
    save("out/notes.txt", "mine")
    with pytest.raises(SystemExit, match="out holds other files"):
        process(corpus(TEXTS), "--tokenizer", model)
    assert shard_bytes("out") == {"notes.txt": b"mine"}


def test_a_failed_or_killed_job_leaves_no_folder_and_blocks_no_later_one(model, monkeypatch):
    monkeypatch.setattr(filtering, "_BATCH_CHARACTERS", 3000)
    source = corpus(TEXTS)
    with pytest.raises(SystemExit, match="broken.jsonl, line 1"):
        process(source, save("broken.jsonl", '{"text'), "--tokenizer", model)
    assert not Path("out").exists()
    save(".out.partial/train_00000.bin", "left by a kill")
    process(source, "--tokenizer", model)
    assert sorted(decoded("train") + decoded("val")) == sorted(TEXTS)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_an_empty_file_says_what_was_found_and_is_needed(name, model):
    for flags in ([], ["--tokenizer", model]):
        with pytest.raises(SystemExit, match=f"{name}: found 0 tokens. At least 2 are needed"):
            process(save(name, ""), *flags)


def test_the_sample_is_made_once_in_a_folder_of_its_own():
    with ThreadPoolExecutor(3) as ranks:
        (folder,) = set(ranks.map(lambda _: prepare_sample(), range(3)))
    assert list(Path("data").iterdir()) == [folder] != [Path("data/pretrain")]
    assert pretraining_data(folder, length=128).validation
    before = shard_bytes(folder)
    call("data_process")
    assert shard_bytes(folder) == before


def test_a_chinese_path_works_in_the_c_locale():
    corpus(TEXTS, "数据 集,v1/文本.jsonl")
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = spawn("data_process", "数据 集,v1/", "--out_dir", "输出 1", env=environment)
    assert result.returncode == 0, result.stderr
    assert sorted(decoded("train", "输出 1") + decoded("val", "输出 1")) == sorted(TEXTS)


def test_json_lines_need_no_heavy_library(model):
    code = (
        "import sys, data_process as d; d.main(d.Settings((sys.argv[1],), d.Path(sys.argv[2])));"
        "assert not {'torch', 'pandas', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, corpus(TEXTS).resolve(), Path("out").resolve()], cwd=ROOT, check=True
    )


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.jsonl", '{"text": "', "a", "limit of 16,000,000"),
        ("a.json", '[{"text": "', "a", "limit of 16,000,000"),
        ("a.csv", 'text\n"', "a" * 99 + "\n", "limit of 16,000,000"),
        ("a.json", "[", "[", "limit of 100 levels"),
    ],
)
def test_an_endless_record_is_refused_under_a_cap_on_memory_and_time(name, start, filler, message, model):
    path = save(name + ".gz", start)
    block = save("block.gz", filler * (10**7 // len(filler))).read_bytes()
    path.write_bytes(path.read_bytes() + block * 500)  # 5 GB once unpacked

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    result = spawn("data_process", path, "--tokenizer", model, preexec_fn=cap)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
