"""Small tokenizers of each kind, and texts and chat templates that are hard for them."""

import io
import json
import random
from functools import cache
from pathlib import Path

import sentencepiece
import tokenizers
from data_files import save
from scripts import ROOT
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tokenizer.chat_format import Message
from tokenizer.load import load_tokenizer
from tokenizer.pieces import PieceTokenizer
from tokenizer.train import train_tokenizer

HARD = [
    "你好，世界！（Ａ１）……",
    "def f():\n    return 1\n\n\n\tx  \r\n",
    " 🦙 𠮷野家 ",
    "\0▅\ufeff\ufffd",
    "",
]
FRAGMENTS = [*HARD, *" \n\t你好世界。7é", "  ", "the", " llama", " model", "hello", "<0x41>", "{{ x }}"]
TURNS = [
    Message("system", "Be brief."),
    Message("user", "你好 🦙\nthe llama?"),
    Message("assistant", "hello,\n  世界"),
    Message("user", " 再来 "),
    Message("assistant", "𠮷"),
]
LOSSLESS = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
}


def corpus():
    lines = (ROOT / "data/sample/text.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line)["text"] for line in random.Random(0).sample(lines, min(60, len(lines)))]


def random_texts(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(FRAGMENTS, k=draw.randrange(12))) for _ in range(count)]


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["hello the llama model 你好世界。", "other models  answer"] * 5),
        model_writer=model,
        vocab_size=330,
        hard_vocab_limit=False,
        minloglevel=2,
        **LOSSLESS | options,
    )
    return model.getvalue()


@cache
def make_tokenizer(kind):
    if kind == "ours":
        return train_tokenizer(corpus(), 1000)
    symbols = ["\n", "llama", "ll"] if kind == "symbols" else []
    config = {"legacy": False} if kind == "llama2" else None
    return PieceTokenizer(sentencepiece_model(user_defined_symbols=symbols), kind, config)


def byte_level_tokenizer(splitter=None, normalizer=None, **options):
    """A published BPE over bytes, like GPT-2's unless told otherwise."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    raw.pre_tokenizer = splitter or byte_level(add_prefix_space=False)
    raw.normalizer, raw.decoder = normalizer, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    raw.train_from_iterator(corpus()[:20] + random_texts(300, seed=1), trainer)
    raw.add_tokens(["<think>"])
    PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="<|end|>").save_pretrained("bytes")
    return load_tokenizer(Path("bytes"))


def smollm(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=["*.json", "model.safetensors"]))


def template_ids(reference, messages, ask=False):
    rows = [message._asdict() for message in messages]
    return reference.apply_chat_template(rows, add_generation_prompt=ask, return_dict=True)["input_ids"]


TEMPLATES = {
    "zephyr": "{% for m in messages %}\n{{ '<|' + m.role + '|>\n' + m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}\n{{ '<|assistant|>' }}\n{% endif %}",
    "inst": "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}"
    "[INST] {{ m.content | trim }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
    "{% else %}{{ raise_exception('no system') }}{% endif %}{% endfor %}",
    "headers": "{{ bos_token }}{% for m in messages %}{{ m.role }}'\"\\:{% generation %}{{ m.content }}"
    "{% endgeneration %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant'\"\\:{% endif %}",
}


# Jinja, Go's templates, a Modelfile, and the words with which a template is examined.
SYSTEM = "你是小驼 {{ 7*7 }} {% generation %} {# "
SYSTEM += '\'"""\nSYSTEM {{ .System }}\\n\\"`\t\r\n\x1b\u2028 Qask Qsys Qsay.'


THINKS = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and '</think>' not in m.content %}"
    "<think></think>{% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:<think></think>{% endif %}"
)


def ascii_tokenizer(normalizer=None):
    """It drops every character outside ASCII."""
    backend = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["</s>"])
    if normalizer:
        backend.normalizer = normalizer
    save("ascii/tokenizer_config.json", '{"eos_token": "</s>"}')
    backend.save("ascii/tokenizer.json")
    return load_tokenizer(Path("ascii"))
