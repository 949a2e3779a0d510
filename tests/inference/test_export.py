import json
import os
import shutil
import signal
from pathlib import Path

import gguf
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from chat_models import export, random_model, save_random_model
from peft import LoraConfig, get_peft_model
from scripts import ROOT, call
from tokenizers import normalizers, pre_tokenizers
from toy_tokenizers import THINKS, byte_level_tokenizer, make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from inference.opening import open_model
from saved_models.locate import find_model
from saved_models.tensors import write_tensors
from saved_models.weights import save_model, weights_fingerprint, write_lora_base
from tokenizer.chat_format import Message
from training.lora import add_lora


def test_widths_that_q8_0_cannot_hold_stay_in_f16():
    save_model(Path("model"), random_model(1004, width=48), make_tokenizer("ours"))
    export("--out", "model.gguf", "--dtype", "q8_0")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("model.gguf").tensors}
    kinds = [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("ffn_down", "ffn_up", "ffn_norm")]
    assert kinds == ["Q8_0", "F16", "F32"]
    assert tensors["token_embd.weight"].shape.tolist() == [48, 1000] and "output.weight" not in tensors


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: make_tokenizer("symbols"), "spaces beside added tokens"),
        (lambda: make_tokenizer("llama2"), "Metaspace '▁' 'first'"),
        (lambda: byte_level_tokenizer(pre_tokenizers.ByteLevel()), "ByteLevel add_prefix_space"),
        (lambda: byte_level_tokenizer(normalizer=normalizers.NFKC()), "NFKC"),
        (lambda: byte_level_tokenizer(ignore_merges=True), "ignore_merges"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_read_differently_is_refused_by_name(make, cause):
    save_model(Path("model"), random_model(1000), make())
    before = os.listdir()
    with pytest.raises(SystemExit, match=f"split words differently.*{cause}"):
        export("--out", "model.gguf")
    assert os.listdir() == before


def test_sampling_values_pass_through_tuning_and_export(toy, no_curves):
    shutil.copytree(find_model(str(toy.base)), "model", ignore=shutil.ignore_patterns("checksums.json"))
    values = {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
    GenerationConfig(**values, max_new_tokens=99).save_pretrained("model")
    run = toy.train("sft", "run", "--init_from", "model", steps=1)
    export("--out", "stock", model=run)
    found = GenerationConfig.from_pretrained("stock").to_dict()
    assert found.items() >= (values | {"max_new_tokens": 99, "eos_token_id": [2]}).items()
    export("--out", "model.gguf", model=run)
    assert gguf.GGUFReader("model.gguf").fields["general.sampling.temp"].contents() == 0.5
    lines = Path("model.Modelfile").read_text().splitlines()
    assert "PARAMETER repeat_penalty 1.25" in lines and "PARAMETER temperature 0.5" in lines


def test_an_adapter_beside_the_weights_is_refused_and_the_advice_works():
    save_random_model()
    adapters = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("model"), adapters)
    adapted.save_pretrained("model")
    with pytest.raises(SystemExit, match="peft adapter.*merge_and_unload"):
        export("--out", "stock")
    adapted.merge_and_unload().save_pretrained("merged")
    AutoTokenizer.from_pretrained("model").save_pretrained("merged")
    ids = torch.randint(1000, (1, 32))
    theirs = AutoModelForCausalLM.from_pretrained("model")(ids).logits
    torch.testing.assert_close(open_model("merged", "cpu")[0](ids), theirs, atol=1e-4, rtol=0)


def test_tuning_refuses_answers_that_the_template_writes_otherwise():
    save_random_model()
    Path("model/chat_template.jinja").write_text(THINKS)
    answers = ["Two.", "<think>Count on.</think>Two."]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"prompt": "1+1", "answer": a}) for a in answers))
    with pytest.raises(SystemExit, match="chats.jsonl, line 2: the model's chat template"):
        call("sft", "--init_from", "model", "--data", "chats.jsonl", "--show", 2)


def test_an_export_of_a_pretrained_model_still_cannot_chat(toy):
    export("--out", "stock", model=toy.base)
    export("--out", "again", model="stock")
    assert not open_model("again", "cpu")[1].can_chat


@pytest.mark.parametrize(
    ("kv_heads", "tied", "dtype"), [(4, True, "float32"), (2, False, "bfloat16"), (1, True, "float16")]
)
def test_transformers_opens_the_folder_in_the_chosen_dtype(kv_heads, tied, dtype):
    model = random_model(1000, kv_heads=kv_heads, tied=tied)
    save_model(Path("model"), model, make_tokenizer("ours"))
    export("--format", "hf", "--out", "new/stock", "--dtype", dtype)
    reference = AutoModelForCausalLM.from_pretrained("new/stock", dtype="auto")
    assert reference.dtype == getattr(torch, dtype)
    ids = torch.randint(1000, (1, 128))
    limits = torch.finfo(reference.dtype)
    rounded = {name: weight.float() for name, weight in reference.state_dict().items()}
    torch.testing.assert_close(rounded, model.state_dict(), rtol=limits.eps, atol=limits.tiny * limits.eps)
    model.load_state_dict(rounded)
    reference = AutoModelForCausalLM.from_pretrained("new/stock", dtype=torch.float32)
    torch.testing.assert_close(reference(ids).logits, model(ids), atol=1e-4, rtol=0)


def test_a_lora_checkpoint_is_exported_merged():
    model, ours = save_random_model()
    add_lora(model, 2, torch.float32)
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in adapters.values():
        torch.nn.init.normal_(weight, 0, 0.1)
    shutil.copytree("model", "lora", ignore=shutil.ignore_patterns("*.safetensors"))
    write_tensors(Path("lora"), "adapter", adapters.items())
    write_lora_base(Path("lora"), Path("model"), weights_fingerprint(Path("model")))
    export("--out", "stock", model="lora")
    shutil.rmtree("model")
    ids = torch.randint(ours.vocab_size, (1, 128))
    logits = AutoModelForCausalLM.from_pretrained("stock")(ids).logits
    torch.testing.assert_close(logits, model(ids), atol=1e-4, rtol=0)


def assert_peft_gives_our_logits(model, capsys):
    ids = torch.randint(300, (1, 32))
    theirs = eval(capsys.readouterr().out.split("Next: ")[-1], {"peft": peft, "transformers": transformers})
    torch.testing.assert_close(theirs(ids).logits, open_model(model, "cpu")[0](ids), atol=1e-5, rtol=0)
    with theirs.disable_adapter():
        assert (theirs(ids).logits - open_model(model, "cpu")[0](ids)).abs().max() > 1e-3


@pytest.mark.parametrize("base_is_here", [True, False])
def test_peft_gives_the_logits_of_a_lora_run_by_the_printed_line(base_is_here, toy, no_curves, capsys):
    base = shutil.copytree(toy.base, "out/base") if base_is_here else toy.base
    export(
        "--format", "peft", "--out", "adapter", model=toy.train("lora", "run", "--init_from", base, steps=5)
    )
    assert_peft_gives_our_logits("run/final", capsys)
    named = json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == ("out/base/final" if base_is_here else "final")
    with pytest.raises(SystemExit, match="no LoRA checkpoint"):
        export("--format", "peft", "--out", "other", model=toy.base)


def test_peft_takes_a_released_checkpoint_and_names_its_base(capsys):
    shutil.copytree(ROOT / "tests/releases/cd3c9b8", "old")
    export("--format", "peft", "--out", "adapter", model="old/lora/checkpoints/step_000003")
    assert_peft_gives_our_logits("old/lora", capsys)
    assert not any(os.getcwd().encode() in path.read_bytes() for path in Path("adapter").iterdir())
    record = Path("old/lora/checkpoints/step_000003/lora.json")
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"hub_name": "some/base", "revision": "abc"})
    )
    record.with_name("checksums.json").unlink()
    export("--format", "peft", "--out", "named", model=record.parent)
    config = json.loads(Path("named/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/base", "abc")


def test_peft_refuses_a_forks_adapters_over_a_stock_base():
    checkpoint = (
        shutil.copytree(ROOT / "tests/releases/cd3c9b8", Path("old")) / "lora/checkpoints/step_000003"
    )
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"crialm_fork"'))
    (checkpoint / "checksums.json").unlink()
    with pytest.raises(SystemExit, match="edited model.py"):
        export("--format", "peft", "--out", "adapter", model=checkpoint)


def test_peft_refuses_a_damaged_adapter():
    shutil.copytree(ROOT / "tests/releases/cd3c9b8", "old")
    with open("old/lora/checkpoints/step_000003/adapter.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2")
    with pytest.raises(SystemExit, match="adapter.safetensors is damaged"):
        export("--format", "peft", "--out", "adapter", model="old/lora/checkpoints/step_000003")
    assert os.listdir() == ["old"]


@pytest.mark.parametrize("out", ["model.gguf", "stock"])
def test_a_write_that_fails_gives_the_path_and_the_cause(out, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # the limit would cut a .pyc short
    resource = pytest.importorskip("resource")
    save_random_model()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # midway through the weights
    try:
        with pytest.raises(SystemExit, match=f"{out} was not written: .*File too large"):
            export("--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["model"]


def test_sigterm_leaves_nothing_behind(monkeypatch):
    save_random_model()
    monkeypatch.setattr("saved_models.weights.write_config", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        export("--out", "stock")
    assert os.listdir() == ["model"]


def test_a_killed_exports_draft_is_cleared_and_a_live_ones_is_kept(monkeypatch):
    def save_while_another_export_runs(draft, *rest):
        monkeypatch.setattr("export.save_model", save_model)
        save_model(draft, *rest)
        shutil.copytree(draft.parent, ".export-a1b2c3d4")  # what a kill leaves: the files, and no lock held
        export("--out", "stock")

    save_random_model()
    Path(".export-settings").mkdir()  # not ours
    monkeypatch.setattr("export.save_model", save_while_another_export_runs)
    export("--out", "slow")
    assert sorted(os.listdir()) == [".export-settings", "model", "slow", "stock"]
    assert sorted(os.listdir("slow")) == sorted(os.listdir("stock"))


def test_a_deleted_gguf_is_made_again_beside_its_modelfile():
    save_random_model()
    for _ in range(2):
        export("--out", "v1.5.gguf")
        Path("v1.5.gguf").unlink()
    assert Path("v1.5.Modelfile").read_text().startswith('FROM "./v1.5.gguf"\n')


@pytest.mark.parametrize("out", ["taken.gguf", "edited.gguf", "model", "link"])
def test_nothing_is_overwritten(out):
    save_random_model()
    Path("taken.gguf").write_text("mine")
    Path("edited.Modelfile").write_text("mine")
    Path("link").symlink_to("nowhere")
    with pytest.raises(SystemExit, match="exists"):
        export("--out", out)
    assert Path("taken.gguf").read_text() == Path("edited.Modelfile").read_text() == "mine"
    assert not Path("nowhere").exists()


@pytest.mark.parametrize("out", ["model.gguf", "stock"])
def test_weights_that_overflow_f16_leave_nothing_behind(out):
    model = random_model(1000)
    model.lm_head.weight.data[0, 0] = 1e6
    save_model(Path("model"), model, make_tokenizer("ours"))
    with pytest.raises(SystemExit, match="embed_tokens.*--dtype f32"):
        export("--out", out, "--dtype", "f16")
    assert os.listdir() == ["model"]


def baby_state(kv_width=32):
    torch.manual_seed(0)
    shapes = {"attention.wq": (32, 32), "attention.wk": (kv_width, 32), "attention.wv": (kv_width, 32)}
    shapes |= {"attention.wo": (32, 32), "attention_norm": (32,), "ffn_norm": (32,)}
    shapes |= {"feed_forward.w1": (96, 32), "feed_forward.w2": (32, 96), "feed_forward.w3": (96, 32)}
    shapes = {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    shapes |= {"tok_embeddings": (400, 32), "norm": (32,)}
    state = {f"{name}.weight": torch.randn(shape) / 4 + (len(shape) == 1) for name, shape in shapes.items()}
    return state | {"output.weight": state["tok_embeddings.weight"]}


def baby_logits(state, ids, head_dim=8):
    """LLaMA as Meta wrote it, where adjacent features rotate as one complex number."""
    weight = lambda name: state[f"{name}.weight"]  # noqa: E731
    norm = lambda x, name: x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight(name)  # noqa: E731
    count = len(ids)
    turns = torch.exp(
        1j * torch.arange(count)[:, None, None] / 10_000 ** (torch.arange(0, head_dim, 2) / head_dim)
    )
    x = weight("tok_embeddings")[ids]
    for at in ("layers.0.", "layers.1."):
        h = norm(x, at + "attention_norm")
        q, k, v = (F.linear(h, weight(f"{at}attention.w{n}")).view(count, -1, head_dim) for n in "qkv")
        q, k = (
            torch.view_as_real(torch.complex(t[..., ::2], t[..., 1::2]) * turns).flatten(2) for t in (q, k)
        )
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) / head_dim**0.5 + torch.full((count, count), -1e9).triu(1)
        x = x + F.linear(
            torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1), weight(at + "attention.wo")
        )
        gate, up = (F.linear(norm(x, at + "ffn_norm"), weight(f"{at}feed_forward.w{n}")) for n in "13")
        x = x + F.linear(F.silu(gate) * up, weight(at + "feed_forward.w2"))
    return F.linear(norm(x, "norm"), weight("output"))


def convert(state, heads=4):
    torch.save(state, "old.pth")
    Path("old.model").write_bytes(make_tokenizer("brought").model_bytes)
    export(
        "--format", "hf", "--out", "stock", "--tokenizer", "old.model", "--n_heads", heads, model="old.pth"
    )


@pytest.mark.parametrize(("prefix", "kv_width"), [("", 32), ("_orig_mod.", 16), ("module._orig_mod.", 32)])
def test_a_pth_keeps_its_logits_and_its_chat_format(prefix, kv_width):
    state = baby_state(kv_width)
    convert({prefix + name: weight for name, weight in state.items()})
    ids = torch.randint(400, (128,))
    model, ours = open_model("stock", "cpu")
    for logits in (model(ids[None]), AutoModelForCausalLM.from_pretrained("stock")(ids[None]).logits):
        torch.testing.assert_close(logits[0], baby_logits(state, ids), atol=1e-4, rtol=0)
    turns = [Message("user", "你好"), Message("assistant", "hello")]
    expected = [*ours.encode("你好"), 1, *ours.encode("hello"), 2]
    theirs = AutoTokenizer.from_pretrained("stock").apply_chat_template(
        [turn._asdict() for turn in turns], return_dict=True
    )
    assert ours.encode_chat(turns)[0] == theirs["input_ids"] == expected


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("change", "heads", "message"),
    [
        ({"norm.weight": MakesAFolder()}, 4, "more than tensors"),
        ({"iter_num": 3}, 4, "not a bare state dict"),
        ({"norm.weight": torch.full((32,), torch.nan)}, 4, "NaN"),
        ({"layers.0.attention.wq.bias": torch.ones(32)}, 4, "does not implement"),
        ({"layers.1.attention.wq.weight": torch.ones(3, 5)}, 4, "q_proj"),
        ({"tok_embeddings.weight": torch.ones(3)}, 4, "not a baby-llama2-chinese"),
        ({}, 5, "--n_heads 5"),
        ({}, 0, "--n_heads must be a positive"),
    ],
)
def test_a_wrong_pth_is_refused_and_never_run(change, heads, message):
    with pytest.raises(SystemExit, match=message):
        convert(baby_state() | change, heads)
    assert sorted(os.listdir()) == ["old.model", "old.pth"]


def test_a_pth_needs_its_head_count():
    with pytest.raises(SystemExit, match="--n_heads 8"):
        export("--out", "stock", "--tokenizer", "old.model", model="old.pth")


@pytest.mark.parametrize("name", ["stock", "model.gguf"])
def test_an_export_is_on_the_disk_before_it_has_its_name(name, monkeypatch):
    save_model(Path("model"), random_model(1004), make_tokenizer("ours"))
    early = set()
    monkeypatch.setattr(os, "fsync", lambda file: Path(name).exists() or early.add(os.fstat(file).st_ino))
    export("--out", name)
    assert {path.stat().st_ino for path in (Path(name), *Path(name).glob("*"))} <= early
