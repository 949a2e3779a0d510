"""No file of any export holds the name of a file or a folder of its maker's."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from chat_models import export, random_model
from scripts import ROOT, call
from toy_tokenizers import LOSSLESS, byte_level_tokenizer, corpus, random_texts

from saved_models.weights import save_model
from tokenizer.load import load_tokenizer

pytestmark = pytest.mark.usefixtures("no_curves")
SECRET = "zq7secret"


def tokenizer_made_in(folder, kind):
    """As SentencePiece's own trainer and transformers leave one."""
    text = folder / f"{SECRET}.txt"
    text.write_text("\n".join(corpus()[:20]), "utf-8")
    sentencepiece.SentencePieceTrainer.train(
        input=str(text),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=600,
        minloglevel=2,
        **LOSSLESS | {"character_coverage": 0.98},
    )
    assert SECRET.encode() in (folder / "tokenizer.model").read_bytes()
    if kind == "tokenizer.json":
        byte_level_tokenizer().save(folder)
        path = folder / "tokenizer_config.json"
        paths = dict.fromkeys(["name_or_path", "special_tokens_map_file", "cache_dir"], str(folder))
        path.write_text(json.dumps(json.loads(path.read_text()) | paths))
    return load_tokenizer(folder)


@pytest.mark.parametrize("kind", ["tokenizer.model", "tokenizer.json"])
def test_no_file_of_any_format_holds_a_private_name(kind, toy, tmp_path, monkeypatch):
    private = tmp_path / f"{SECRET}_home" / f"{SECRET}_client"
    private.mkdir(parents=True)
    tokenizer = tokenizer_made_in(private, kind)
    save_model(private / "base", random_model(tokenizer.vocab_size), tokenizer)
    chats = shutil.copy(ROOT / "data/sample/chats.jsonl", private / f"{SECRET}_patient.jsonl")
    Path(f"{SECRET}_project").mkdir()
    monkeypatch.chdir(f"{SECRET}_project")
    run = toy.train("lora", f"{SECRET}_run", "--init_from", private / "base", "--data", chats, steps=1)
    for out, kind_of_export in [("hf", "hf"), ("peft", "peft"), ("model.gguf", "gguf")]:
        export("--format", kind_of_export, "--out", Path("shared", out), model=run)
    files = [path for path in Path("shared").rglob("*") if path.is_file()]
    assert len(files) > 15
    for path in files:
        assert SECRET.encode() not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes(), (
            path
        )
    assert (
        json.loads(Path("shared/peft/adapter_config.json").read_text())["base_model_name_or_path"] == "base"
    )


def test_a_tokenizer_without_its_paths_gives_the_same_ids_and_matches_its_data(tmp_path):
    tokenizer = tokenizer_made_in(tmp_path, "tokenizer.model")
    save_model(Path("model"), random_model(tokenizer.vocab_size), tokenizer)
    export("--out", "stock")
    export("--out", "again", model="stock")
    texts = random_texts(50)
    assert load_tokenizer(Path("again")).encode_batch(texts) == tokenizer.encode_batch(texts)
    Path("val.txt").write_text("hello the llama")
    for made_with, scored in [("model", "again"), ("again", "model")]:
        flags = ["--val_data", "val.txt", "--tokenizer", made_with, "--out_dir", f"data_{made_with}"]
        call("data_process", f"{SECRET}.txt", *flags)
        call("eval", "--model", scored, "--data", f"data_{made_with}")
    shutil.copy(ROOT / "tests/releases/cd3c9b8/tokens/tokenizer.model", "again")
    assert load_tokenizer(Path("again")).fingerprint != tokenizer.fingerprint
