"""A GGUF file for llama.cpp, with the model's tokenizer and chat format, and a Modelfile for Ollama."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cli import UserError, import_extra, notice
from inference.opening import round_weight
from model import Llama
from tokenizer.base import Tokenizer
from tokenizer.chat_format import ChatFormat, Parts
from tokenizer.chat_template import spell, write_template
from tokenizer.pieces import all_merges

# llama.cpp splits words only in ways that it knows by name. The keys are what `_splitting` gives.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS = {
    ("Replace ' ' '▁'", "byte_fallback"): "default",
    ("Prepend '▁'", "Replace ' ' '▁'", "byte_fallback"): "default",
    ("Replace ' ' '▁'", "Prepend '▁'", "byte_fallback"): "default",
    ("ByteLevel use_regex",): "gpt-2",
    ("Digits individual_digits", "ByteLevel use_regex"): "smollm",
    (f"Split {_WORDS!r} 'Isolated'", "ByteLevel"): "smaug-bpe",
    (f"Split {_WORDS!r} 'Isolated'", "ByteLevel", "ignore_merges"): "llama-bpe",
}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}  # GGUF's names
_SAMPLING |= {"repetition_penalty": "penalty_repeat"}


def write_gguf(path: Path, model: Llama, tokenizer: Tokenizer, dtype: str) -> None:
    """`dtype` is f32, f16 or q8_0."""
    gguf = import_extra("gguf", "gguf")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(tokenizer.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer)
    for name, value in _sampling(tokenizer).items():
        getattr(writer, f"add_sampling_{_SAMPLING[name]}")(value)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = []
    for name, parameter in model.named_parameters():  # a tied output is left out, as llama.cpp expects
        weight = parameter.detach()
        kind = "f32" if weight.ndim == 1 else dtype
        if kind == "q8_0" and weight.shape[1] % 32:
            kind = "f16"  # q8_0 has blocks of 32
        if kind == "f16":
            weight = round_weight(name, weight, torch.float16)
        if re.search("embed_tokens|lm_head", name):
            weight = weight[: tokenizer.vocab_size]  # further rows spell nothing and must not be sampled
        elif re.search("[qk]_proj", name):
            # We rotate feature i with i + head_dim / 2; llama.cpp rotates 2i with 2i + 1.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind.upper()]
        data = gguf.quantize(np.ascontiguousarray(weight.numpy()), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
        tensors.append(data)
    if dtype == "q8_0":
        notice("q8_0, like any quantising, may blur a light tuning (a short DPO or LoRA run). f16 keeps it.")
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:  # the writer would use numpy's tofile, whose errors give no cause
        for data in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.write(data)
        file.write(bytes(-file.tell() % writer.data_alignment))


def _add_tokenizer(writer: Any, tokenizer: Tokenizer) -> None:
    described = json.loads(tokenizer.files["tokenizer.json"])
    splitting = _splitting(described, tokenizer)
    if splitting not in _SPLITTINGS:
        raise _split_differently(", ".join(splitting))
    model, spaced = described["model"], _adds_space(tokenizer)
    tokens = {index: text for text, index in model["vocab"].items()} | tokenizer.controls | tokenizer.symbols
    symbols = list(tokenizer.symbols.values())
    texts = [tokens[index] for index in range(tokenizer.vocab_size)]
    kind = import_extra("gguf", "gguf").TokenType
    kinds = dict.fromkeys(symbols, kind.USER_DEFINED)
    kinds |= dict.fromkeys(tokenizer.controls.values(), kind.CONTROL)
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
    if model.get("byte_fallback"):  # SentencePiece's way, where a piece's score says when it is merged
        kinds |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
        if (spaced and symbols) or "▁" in "".join(symbols):
            raise _split_differently(f"spaces beside added tokens such as {symbols[0]!r}")
        if not set(merges).issuperset(all_merges([text for text in texts if text not in kinds])):
            raise _split_differently("byte_fallback, with fewer merges than SentencePiece makes")
        scores = {"".join(pair): -rank for rank, pair in enumerate(merges)}
        writer.add_token_scores([float(scores.get(text, 0)) for text in texts])
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_tokenizer_model("llama" if model.get("byte_fallback") else "gpt2")
    writer.add_tokenizer_pre(_SPLITTINGS[splitting])
    writer.add_token_list(texts)
    writer.add_token_types([kinds.get(text, kind.NORMAL) for text in texts])
    writer.add_add_space_prefix(spaced)
    chat = _format(tokenizer)
    writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_bos_token(_runtime_adds_bos(tokenizer))
    writer.add_add_eos_token(False)
    if chat.stop_ids[0] != tokenizer.eos_id:
        writer.add_eot_token_id(chat.stop_ids[0])
    ours = write_template(chat, tokenizer.controls, _answers_are_spaced(tokenizer))
    writer.add_chat_template(ours if _answers_are_spaced(tokenizer) else chat.template or ours)


def _splitting(described: dict[str, Any], tokenizer: Tokenizer) -> tuple[str, ...]:
    """Each step that a tokenizer.json takes before it merges, with those of its options that are on."""

    def steps(step: dict[str, Any] | None) -> list[str]:
        if not step or step["type"] == "Sequence":
            inner = step and (step.get("normalizers") or step.get("pretokenizers"))
            return [name for each in inner or [] for name in steps(each)]
        words = [step["type"]]
        for key, value in step.items():
            if value and key not in ("type", "trim_offsets"):
                words.append(key if value is True else repr(*value.values() if key == "pattern" else [value]))
        return [" ".join(words)]

    model = described["model"]
    found = steps(described.get("normalizer")) + steps(described.get("pre_tokenizer"))
    options = ["byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"]
    if tokenizer.vocabulary_file == "tokenizer.model":  # those two only cut out symbols, as llama.cpp does
        found, options = [step for step in found if not step.startswith("Split")], options[:1]
    for token in (token for token in described["added_tokens"] if not token["special"]):
        found += [f"{token['content']} {key}" for key in ("lstrip", "rstrip", "single_word") if token[key]]
    return (*found, *filter(model.get, options)) if model["type"] == "BPE" else (model["type"],)


def _split_differently(cause: str) -> UserError:
    return UserError(
        f"llama.cpp would split words differently from this model's tokenizer ({cause}). Export with "
        "--format hf --dtype f16 for transformers, or for convert_hf_to_gguf.py if you accept the difference."
    )


def _format(tokenizer: Tokenizer) -> ChatFormat:
    """For a model that is only pretrained, the messages are one text to continue."""
    if tokenizer.can_chat:
        return tokenizer.chat
    bare: dict[str, Parts] = {"system": [], "user": [], "assistant": []}
    return ChatFormat(bare | {"system": tokenizer.bos}, bare, [tokenizer.eos_id], tokenizer.bos)


def _adds_space(tokenizer: Tokenizer) -> bool:
    """Whether a text gets SentencePiece's dummy space."""
    return tokenizer.decode(tokenizer.encode("a") * 2) == "a a"


def _answers_are_spaced(tokenizer: Tokenizer) -> bool:
    """Whether llama.cpp shows a space before each answer, which a client then sends back."""
    return tokenizer.can_chat and (tokenizer.chat.lead == " " or _adds_space(tokenizer))


def _runtime_adds_bos(tokenizer: Tokenizer) -> bool:
    """llama.cpp would add it to chats too, so it must not where the chat format opens without one."""
    chat = _format(tokenizer)
    return tokenizer.add_bos and (chat.start + chat.prefix["user"])[:1] == [tokenizer.bos_id]


def _sampling(tokenizer: Tokenizer) -> dict[str, Any]:
    given = tokenizer.generation
    return {name: given[name] for name in _SAMPLING if type(given.get(name)) in (int, float)}


def modelfile(gguf_name: str, tokenizer: Tokenizer, context: int) -> str:
    # A Modelfile has no escapes, and Ollama drops what is not printable. The GGUF holds the stop ids too.
    if not gguf_name.isprintable():
        raise UserError(f"Ollama cannot read the name {gguf_name!r}. Choose another --out.")
    stops = [tokenizer.controls[token] for token in _format(tokenizer).stop_ids]
    sampling = {"repetition_penalty": 1} | _sampling(tokenizer)  # Ollama's own changes even greedy answers
    lines = [
        f"FROM {_quote('./' + gguf_name)}",
        f"TEMPLATE {_quote(_go_template(tokenizer))}",
        *(f"PARAMETER stop {_quote(stop)}" for stop in stops if stop.isprintable()),
        f"PARAMETER num_ctx {context}",
        *(f"PARAMETER {name.replace('repetition', 'repeat')} {value}" for name, value in sampling.items()),
    ]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Tokenizer) -> str:
    """Ollama before 0.30 ignores the GGUF's Jinja, and needs a template in Go's language."""
    chat = _format(tokenizer)

    def emit(parts: Parts) -> str:
        return "{{ " + _go_string(text) + " }}" if (text := spell(parts, tokenizer.controls)) else ""

    turns = []
    for role, prefix in chat.prefix.items():
        first = prefix if role == "system" else chat.start + prefix
        if _runtime_adds_bos(tokenizer) and first[:1] == [tokenizer.bos_id]:
            first = first[1:]
        before = emit(prefix)
        content = "{{ .Content }}"
        if first != prefix:
            before = "{{ if $index }}" + before + "{{ else }}" + emit(first) + "{{ end }}"
        if role == "assistant":
            before += emit([chat.lead])
            if _answers_are_spaced(tokenizer):
                content = '{{ if eq (printf "%.1s" .Content) " " }}{{ slice .Content 1 }}{{ else }}'
                content += "{{ .Content }}{{ end }}"
        turns.append("if eq .Role " + _go_string(role) + " }}" + before + content + emit(chat.suffix[role]))
    refuse = '{{ else }}{{ index .Role "This model has no such role" }}{{ end }}'  # fails, and shows the text
    loop = "{{ range $index, $_ := .Messages }}{{ " + "{{ else ".join(turns) + refuse + "{{ end }}"
    return loop + emit(chat.prefix["assistant"])


def _go_string(text: str) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\x%02x" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _quote(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'
