"""Finding a tokenizer, and reading the files that people and transformers put beside it."""

import ast
import graphlib
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import jinja2
import pytest
from huggingface_hub.utils import filter_repo_objects
from scripts import ROOT
from toy_tokenizers import TEMPLATES, TURNS, make_tokenizer, random_texts, template_ids
from transformers import AutoTokenizer

from cli import UserError
from saved_models.locate import find_model, find_tokenizer
from tokenizer.chat_format import Message
from tokenizer.load import load_tokenizer

RELEASED = ROOT / "tests/releases/cd3c9b8"


def brought(config, model_bytes=None):
    Path("brought").mkdir()
    Path("brought/tokenizer.model").write_bytes(model_bytes or make_tokenizer("brought").model_bytes)
    Path("brought/tokenizer_config.json").write_text(json.dumps(config))
    return Path("brought")


@pytest.mark.parametrize(
    "name",
    [
        "tokens",
        "tokens/tokenizer.model",
        "pretraining",
        "lora",
        "lora/checkpoints/step_000003",
        "lora/checkpoints/step_000003/tokenizer.json",
    ],
)
def test_every_name_of_a_model_names_its_tokenizer(name):
    found, expected = (
        load_tokenizer(find_tokenizer(str(RELEASED / name))),
        load_tokenizer(RELEASED / "tokens"),
    )
    assert found.encode_chat(TURNS) == expected.encode_chat(TURNS)


def test_the_hub_gives_one_copy_of_the_weights_and_none_for_a_tokenizer(monkeypatch):
    small = ["config.json", "tokenizer.model", "chat_template.jinja", "model.safetensors.index.json"]
    weights = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    others = ["checkpoint-500/model.safetensors", "checkpoint-500/config.json", "consolidated.safetensors"]
    taken = []

    def download(name, revision, **patterns):
        taken.append(list(filter_repo_objects([*small, *weights, *others, "code.py"], **patterns)))
        return "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert find_tokenizer("some/model") == find_model("some/model") == Path("cache")
    assert taken == [small, small + weights]
    with pytest.raises(UserError, match="no such"):
        find_tokenizer("tokenizer.modle")


@pytest.mark.parametrize(
    ("config", "add_bos"),
    [
        ({"tokenizer_class": "ChatGLMTokenizer", "auto_map": {"AutoTokenizer": ["code.Class", None]}}, False),
        ({"tokenizer_class": "LlamaTokenizer"}, True),
        ({"add_bos_token": False, "chat_template": TEMPLATES["zephyr"]}, False),
    ],
)
def test_a_folder_and_the_file_in_it_agree(config, add_bos):
    folder = brought(config)
    whole, file = load_tokenizer(folder), load_tokenizer(folder / "tokenizer.model")
    assert whole.chat == file.chat and whole.add_bos == file.add_bos == add_bos
    assert whole.encode_chat(TURNS) == file.encode_chat(TURNS)


@pytest.mark.real_data
def test_baby_llamas_folder_gives_the_format_of_its_data(real_data):
    model_bytes = (real_data / "tokenizers/chatglm2.model").read_bytes()
    tokenizer = load_tokenizer(brought({"tokenizer_class": "ChatGLMTokenizer"}, model_bytes))
    question, answer = (tokenizer.encode(turn.content) for turn in TURNS[1:3])
    assert tokenizer.encode_chat(TURNS[1:3])[0] == [*question, 1, *answer, 2] and not tokenizer.add_bos


def test_a_file_whose_folder_adds_tokens_opens_from_a_folder_of_its_own():
    folder = brought({"added_tokens_decoder": {"9999": {"content": "<new>"}}})
    for path in (folder, folder / "tokenizer.model"):
        with pytest.raises(UserError, match="lacks tokens.*a folder of its own"):
            load_tokenizer(path)
    assert load_tokenizer((folder / "tokenizer.model").rename("tokenizer.model")).chat.stop_ids == [2]


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/**/chat_format.json"))[::3])
def test_a_released_folder_has_the_format_that_it_stored(stored):
    chat, record = asdict(load_tokenizer(stored.parent).chat), json.loads(stored.read_bytes())
    assert all(chat[key] == record[key] for key in chat if key != "template")


def test_a_template_replaced_through_transformers_is_the_one_that_counts():
    make_tokenizer("ours").save(Path("final"))
    reference = AutoTokenizer.from_pretrained("final")
    reference.chat_template = TEMPLATES["zephyr"]
    reference.save_pretrained("final")
    tokenizer = load_tokenizer(Path("final"))
    assert tokenizer.fingerprint == make_tokenizer("ours").fingerprint
    assert tokenizer.encode_chat(TURNS)[0] == template_ids(reference, TURNS)
    tokenizer.save(Path("tuned"))
    assert Path("tuned/chat_template.jinja").read_text() == TEMPLATES["zephyr"]


def test_a_tokenizer_model_beside_a_tokenizer_json_is_handed_on():
    make_tokenizer("brought").save(Path("llama2"))
    Path("llama2/chat_format.json").unlink()
    tokenizer = load_tokenizer(Path("llama2"))
    tokenizer.save(Path("tuned"))
    assert Path("tuned/tokenizer.model").read_bytes() == make_tokenizer("brought").model_bytes
    assert load_tokenizer(Path("tuned")).fingerprint == tokenizer.fingerprint


def test_a_gated_repository_keeps_the_hubs_advice(monkeypatch):
    def download(name, revision, **patterns):
        raise OSError("Cannot access gated repo. Please log in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match="some/model.*Please log in"):
        find_model("some/model")


@pytest.mark.parametrize("place", ["final", "checkpoints/step_000003"])
@pytest.mark.parametrize("kind", ["pretrain", "sft"])
@pytest.mark.parametrize("stored", [True, False, None])
def test_only_a_folder_that_does_not_say_whether_it_can_chat_goes_by_its_run(place, kind, stored):
    make_tokenizer("ours").save(Path("run", place))
    Path("run/settings.json").write_text(json.dumps({"kind": kind}))
    path = Path("run", place, "chat_format.json")
    record = json.loads(path.read_text()) | {"can_chat": stored}
    path.write_text(json.dumps({key: value for key, value in record.items() if value is not None}))
    assert load_tokenizer(path.parent).can_chat == (kind == "sft" if stored is None else stored)


def test_the_stage_is_known_from_a_run_and_travels_without_it():
    for run, can_chat in [("pretraining", False), ("lora", True)]:
        tokenizer = load_tokenizer(find_model(str(RELEASED / run)))
        tokenizer.save(Path(run))
        assert tokenizer.can_chat == load_tokenizer(Path(run)).can_chat == can_chat
    tokenizer = load_tokenizer(Path("pretraining"))
    tokenizer.can_chat = True
    tokenizer.save(Path("tuned"))
    assert load_tokenizer(Path("tuned")).can_chat


@pytest.mark.parametrize("kind", ["ours", "brought"])
def test_a_copy_that_transformers_saved_gives_our_ids(kind):
    tokenizer = make_tokenizer(kind)
    tokenizer.save(Path("final"))
    AutoTokenizer.from_pretrained("final").save_pretrained("copy")
    again = load_tokenizer(Path("copy"))
    assert again.encode_chat(TURNS) == tokenizer.encode_chat(TURNS) and not again.add_bos
    assert again.encode_batch(random_texts(50)) == tokenizer.encode_batch(random_texts(50))


@pytest.mark.parametrize("special", [False, True])
def test_tokens_added_through_transformers_are_honoured(special):
    make_tokenizer("ours").save(Path("final"))
    reference = AutoTokenizer.from_pretrained("final")
    reference.add_tokens(["<new>"], special_tokens=special)
    if special:
        reference.chat_template = reference.chat_template.replace("<|user|>", "<new>")
    reference.save_pretrained("final")
    tokenizer, turns = load_tokenizer(Path("final")), [Message("user", "a" if special else "a<new>")]
    ids = tokenizer.encode_chat(turns)[0]
    assert tokenizer.vocab_size == 1001 and 1000 in ids and ids == template_ids(reference, turns)
    tokenizer.save(Path("tuned"))
    assert load_tokenizer(Path("tuned")).encode_chat(turns)[0] == ids


def test_added_tokens_with_no_tokenizer_json_are_refused():
    folder = brought({"tokenizer_class": "LlamaTokenizer"})
    (folder / "added_tokens.json").write_text('{"<new>": 400}')
    with pytest.raises(UserError, match="lacks tokens"):
        load_tokenizer(folder)


@pytest.mark.parametrize("kept", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("name", ["<|user|>", {"content": "<|user|>", "lstrip": False}])
def test_an_eos_named_only_in_the_special_tokens_map_is_found(kept, name):
    make_tokenizer("ours").save(Path("whole"))
    Path("whole", kept).rename(kept)
    Path("special_tokens_map.json").write_text(json.dumps({"eos_token": name}))
    tokenizer = load_tokenizer(Path())
    assert (
        tokenizer.chat.stop_ids == [tokenizer.eos_id] and tokenizer.controls[tokenizer.eos_id] == "<|user|>"
    )


def test_the_template_renders_parts_and_drops_nothing():
    make_tokenizer("ours").save(Path())
    reference = AutoTokenizer.from_pretrained(".")

    def render(role, content):
        return reference.apply_chat_template([{"role": role, "content": content}], tokenize=False)

    assert render("user", [{"type": "text", "text": text} for text in "ab"]) == "<|user|>a\nb"
    with pytest.raises(jinja2.TemplateError, match="no role tool"):
        render("tool", "7")
    with pytest.raises(jinja2.TemplateError, match="only text"):
        render("user", [{"type": "image"}])


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_format.json", "generation_config.json"])
def test_any_value_in_a_settings_file_works_or_gives_one_message(file):
    make_tokenizer("brought").save(Path())
    Path("generation_config.json").write_text('{"eos_token_id": 2}')
    if file != "chat_format.json":
        Path("chat_format.json").unlink()
        Path("chat_template.jinja").unlink()
    clean, refused = json.loads(Path(file).read_text()), set()
    roles = ["user", "assistant"]
    values = [None, True, 1.5, -7, "x", [], [[]], [-7], [{}], {}, {"x": 1}, dict.fromkeys(roles, [9999])]
    for key in [*clean, "chat_template", "added_tokens_decoder"]:
        for value in values:
            Path(file).write_text(json.dumps(clean | {key: value}))
            try:
                tokenizer = load_tokenizer(Path())
            except UserError:
                refused.add(key)
                continue
            tokenizer.save(Path("saved"))
            assert all(0 <= index < tokenizer.vocab_size for index in tokenizer.encode_chat(TURNS[1:])[0])
    assert ("eos_token" in refused) == (file == "tokenizer_config.json")


def test_imports_point_one_way_and_never_to_torch():
    imports = {
        f"tokenizer.{path.stem}": [
            node.module for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
        ]
        for path in (ROOT / "tokenizer").glob("*.py")
    }
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle
    code = "import sys, tokenizer.load, saved_models.locate; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_an_added_token_has_the_id_that_transformers_gives_it_whatever_the_file_says():
    make_tokenizer("ours").save(Path())
    described = json.loads(Path("tokenizer.json").read_bytes())
    described["added_tokens"].append(described["added_tokens"][0] | {"id": 1500, "content": "<new>"})
    Path("tokenizer.json").write_text(json.dumps(described))
    index = AutoTokenizer.from_pretrained(".").convert_tokens_to_ids("<new>")
    assert load_tokenizer(Path()).controls[index] == "<new>"
