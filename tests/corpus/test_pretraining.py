import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toys import pretraining_data as load

from cli import UserError
from corpus import shards
from corpus.mixing import shuffled
from corpus.prepare import ShardSettings, prepare
from corpus.pretraining import count_tokens, shared_tokenizer
from corpus.rows import IGNORE
from tokenizer.train import train_tokenizer

TEXTS = {
    "zh": [f"第{number}只羊驼在山上吃草。" for number in range(400)],
    "en": [f"Llama number {number} eats grass on the hill." for number in range(400)],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.model"
    path.write_bytes(train_tokenizer(TEXTS["zh"] + TEXTS["en"], 320).model_bytes)
    return path


def make(folder, languages, model):
    files = [Path(f"{language}.json") for language in languages]
    for path in files:
        path.write_text(json.dumps(TEXTS[path.stem]))
    prepare(files, Path(folder), ShardSettings(tokenizer=model, workers=1))
    return Path(folder)


def stream(folder, split):
    return np.concatenate([np.fromfile(path, "<u2") for path in sorted(folder.glob(f"{split}_*.bin"))])


def inputs(rows, indices):
    return [rows[index].inputs.tolist() for index in indices]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 64, 1000, 1025])
def test_each_epoch_is_a_permutation(size):
    for epoch in range(3):
        assert sorted(shuffled(epoch * size + index, size, "key") for index in range(size)) == list(
            range(size)
        )


def test_the_shuffle_is_even_at_any_size_and_never_changes():
    size = 10**12
    order = np.array([shuffled(index, size, "0") for index in range(2000)]) / size
    assert np.histogram(order, 10, (0, 1))[0].min() > 150
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.08
    # Unfinished runs resume by this order.
    assert [shuffled(index, 1000, "0 0") for index in (0, 1, 2, 1000)] == [962, 837, 768, 283]


def test_an_epoch_covers_the_stream_across_shards(model, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_TOKENS", 777)
    folder = make("both", ["zh", "en"], model)
    data, ids = load(folder), stream(folder, "train")
    assert len(list(folder.glob("train_*"))) > 3 and count_tokens([folder]) == len(ids)
    expected = sorted(ids[start : start + 17].tolist() for start in range(0, len(ids) - 16, 16))
    rows = [data.train[index] for index in range(len(data.train))]
    assert sorted([*row.inputs.tolist(), row.targets[-1]] for row in rows) == expected
    assert all(np.array_equal(row.inputs[1:], row.targets[:-1]) for row in rows)


def test_both_languages_come_early_and_each_epoch_has_a_new_order(model):
    folder = make("both", ["zh", "en"], model)
    data, tokenizer = load(folder), shared_tokenizer([folder])
    first = inputs(data.train, range(20))
    assert {tokenizer.decode(ids).isascii() for ids in first} == {True, False}
    assert first == inputs(load(folder).train, range(20))
    assert first != inputs(load(folder, seed=1).train, range(20))
    assert first != inputs(data.train, range(len(data.train), len(data.train) + 20))


def test_validation_scores_each_token_once_whatever_the_seed(model):
    folder = make("both", ["zh", "en"], model)
    rows, again = (load(folder, seed=seed).validation["both"] for seed in (0, 1))
    targets = np.concatenate([rows[index].targets for index in range(len(rows))])
    assert sorted(targets[targets != IGNORE]) == sorted(stream(folder, "val")[1:])
    assert inputs(rows, range(len(rows))) == inputs(again, range(len(rows)))


@pytest.mark.parametrize("weights", [(3, 1, 1), (0.001, 0.7, 0.299), (1, 1, 1)])
def test_mixed_shares_follow_the_weights(model, weights):
    folders = [make("zh", ["zh"], model), make("en", ["en"], model), make("both", ["zh", "en"], model)]
    data = load(*folders, weights=weights)
    places = [data.train.locate(index) for index in range(3000)]
    counts, passes = Counter(place.split("/")[0] for place in places), data.train.repeats(3000)
    for folder, weight in zip(folders, weights, strict=True):
        size = len(load(folder).train)
        assert abs(counts[folder.name] - 3000 * weight / sum(weights)) <= 2
        assert passes[folder.name] == counts[folder.name] / size
        own = [place for place in places if place.startswith(folder.name)][:size]
        assert len(set(own)) == len(own)  # no row comes twice before all came once
    assert list(data.validation) == ["zh", "en", "both"]
    assert inputs(load(*folders, weights=weights).train, [9999, 5]) == inputs(data.train, [9999, 5])


def test_an_unweighted_epoch_is_one_pass_over_each_source(model):
    rows = load(make("zh", ["zh"], model), make("both", ["zh", "en"], model)).train
    assert rows.repeats(len(rows)) == {"zh": 1, "both": 1}


@pytest.mark.parametrize("weights", [(1,), (1, 0), (1, -1), (1, float("nan"))])
def test_unusable_weights_are_refused(model, weights):
    folders = make("a", ["zh"], model), make("b", ["en"], model)
    with pytest.raises(UserError, match="--data_weights needs 2 numbers above 0"):
        load(*folders, weights=weights)


def test_another_tokenizer_of_the_same_size_is_refused(model):
    other = Path("other.model")
    other.write_bytes(train_tokenizer([text[::-1] for text in TEXTS["zh"] + TEXTS["en"]], 320).model_bytes)
    ours, theirs = make("ours", ["zh"], model), make("theirs", ["en"], other)
    with pytest.raises(UserError, match="theirs was made with another tokenizer than ours"):
        load(ours, theirs)
    shutil.copy(other, ours / "tokenizer.model")
    with pytest.raises(UserError, match="ours/tokenizer.model is not the tokenizer"):
        load(ours)


def test_damaged_shards_are_refused_by_name(model):
    folder = make("zh", ["zh"], model)
    shard, before = folder / "train_00000.bin", load(folder)
    content = shard.read_bytes()
    shard.write_bytes(content[:100] + (319).to_bytes(2, "little") + content[102:])
    assert load(folder).fingerprint != before.fingerprint
    shard.write_bytes(content[:100] + (320).to_bytes(2, "little") + content[102:])
    for read in (lambda: load(folder), lambda: inputs(before.train, range(len(before.train)))):
        with pytest.raises(UserError, match="train_00000.bin, token 50: id 320 is beyond"):
            read()
    shard.write_bytes(content[:10])
    with pytest.raises(UserError, match="train_00000.bin has 10 bytes"):
        load(folder)
    with pytest.raises(UserError, match="train_00000.bin has become shorter"):
        before.train[0]


def test_a_moved_folder_is_the_same_data(model):
    before = load(make("zh", ["zh"], model)).fingerprint
    assert load(Path("zh").rename("moved")).fingerprint == before


def test_a_newer_or_damaged_meta_is_refused(model):
    path = make("zh", ["zh"], model) / "meta.json"
    meta = json.loads(path.read_text())
    for content, message in ((json.dumps(meta | {"format_version": 2}), "Upgrade"), ("{", "damaged")):
        path.write_text(content)
        with pytest.raises(UserError, match=f"meta.json .*{message}"):
            load(path.parent)


def test_too_little_data_says_how_much_was_found_and_is_needed(model):
    folder = make("zh", ["zh"], model)
    with pytest.raises(UserError, match=f"found {count_tokens([folder]):,} training tokens.* needs 50,001"):
        load(folder, length=50_000)
    with pytest.raises(UserError, match="absent does not exist.*data_process.py"):
        load(Path("absent"))


def test_bare_files_train_as_they_lie_with_a_part_held_out(model):
    folder = Path("bare")
    folder.mkdir()
    for name, token in (("baike.bin", 10), ("wiki.bin", 20)):
        np.array([token] * 9900 + [token + 1] * 100, "<u2").tofile(folder / name)
    with pytest.raises(UserError, match="--tokenizer"):
        load(folder)
    data = load(folder, tokenizer=model)
    held = data.validation["bare"]
    assert set(np.ravel(inputs(data.train, range(len(data.train))))) == {10, 20}
    assert {token for index in range(len(held)) for token in held[index].targets} == {11, 21, IGNORE}
    assert sorted(path.name for path in folder.iterdir()) == ["baike.bin", "wiki.bin"]
    (folder / "wiki.bin").write_bytes(b"abc")
    with pytest.raises(UserError, match="wiki.bin ends in the middle"):
        load(folder, tokenizer=model)


def test_of_bare_splits_val_is_held_out_and_test_is_not_read(model):
    folder = Path("nano")
    folder.mkdir()
    for name, token, count in (("train.bin", 10, 5000), ("val.bin", 20, 700), ("test.bin", 30, 300)):
        np.full(count, token, "<u2").tofile(folder / name)
    data = load(folder, tokenizer=model)
    assert data.summary[0] == "nano: 5,000 tokens for training, 700 for validation"
    assert "test.bin" in data.summary[-1] and count_tokens([folder]) == 5000
    assert set(np.ravel(inputs(data.train, range(len(data.train))))) == {10}
    assert set(data.validation["nano"][0].targets) <= {20, IGNORE}
    begun = load(folder, tokenizer=model, version=1)
    assert begun.summary == ["nano: 5,940 tokens for training, 60 for validation"]


def test_reading_through_a_large_file_leaves_none_of_it_mapped(model):
    path = Path("large.bin").resolve()
    with path.open("wb") as file:
        file.truncate(120 * 10**9)  # sparse
    rows = load(path, tokenizer=model, length=512).train
    kept = [rows[len(rows) - index] for index in range(200)]
    assert len(rows) > 10**8 and not any(row.inputs.any() for row in kept)
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(("vocab_size", "width"), [(65_536, 2), (65_537, 4)])
def test_the_highest_id_survives_a_shard(vocab_size, width):
    path = Path("train_00000.bin")
    tokenizer = SimpleNamespace(vocab_size=vocab_size, eos_id=1, bos=[])
    writer = shards.ShardWriter(Path(), "train", tokenizer)
    writer.add("a document", [vocab_size - 1])
    assert writer.finish() == {path.name: 2} and path.stat().st_size == 2 * width
    found = shards.TokenStream([shards.Span(path, 0, 2)], vocab_size).read(0, 2)
    assert found.tolist() == [vocab_size - 1, 1]


def test_a_model_that_expects_bos_gets_it_before_each_document(model):
    Path("published").mkdir()
    shutil.copy(model, "published")
    Path("published/tokenizer_config.json").write_text('{"add_bos_token": true}')
    folder = make("zh", ["zh"], Path("published"))
    ids, tokenizer = stream(folder, "train"), shared_tokenizer([folder])
    starts = [0, *(np.flatnonzero(ids == tokenizer.eos_id)[:-1] + 1)]
    assert tokenizer.add_bos and np.flatnonzero(ids == tokenizer.bos_id).tolist() == starts
