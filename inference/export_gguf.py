"""A GGUF file for llama.cpp, with the model's tokenizer and chat format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cli import UserError, import_extra, notice
from inference.exported_chat import adds_space, answers_are_spaced, exported_format, runtime_adds_bos
from inference.opening import round_weight
from inference.sampling import exported_sampling
from model import Llama, ModelConfig
from tokenizer.base import Tokenizer
from tokenizer.chat_template import write_template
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
# All of llama.cpp's samplers. It would apply the temperature last; chat.py and transformers do before top_p.
_SAMPLERS = "penalties;dry;temperature;top_n_sigma;top_k;typ_p;top_p;min_p;xtc"


def write_gguf(path: Path, model: Llama, tokenizer: Tokenizer, dtype: str) -> None:
    """`dtype` is f32, f16 or q8_0."""
    gguf = import_extra("gguf", "gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(tokenizer.vocab_size)
    _add_shape(writer, model.config)
    _add_vocabulary(writer, tokenizer)
    _add_chat_format(writer, tokenizer)
    _add_sampling(writer, tokenizer, model.config.max_position_embeddings)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = []
    for name, parameter in model.named_parameters():  # a tied output is left out, as llama.cpp expects
        weight = parameter.detach()
        kind = _stored_dtype(weight, dtype)
        if kind == "f16":
            weight = round_weight(name, weight, torch.float16)
        weight = _in_llama_cpp_layout(name, weight, model.config.head_dim, tokenizer.vocab_size)
        stored = gguf.GGMLQuantizationType[kind.upper()]
        data = gguf.quantize(np.ascontiguousarray(weight.numpy()), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
        tensors.append(data)
    if dtype == "q8_0":
        notice("q8_0, like any quantising, may blur a light tuning (a short DPO or LoRA run). f16 keeps it.")
    _write(writer, path, tensors)


def _stored_dtype(weight: torch.Tensor, dtype: str) -> str:
    if weight.ndim == 1:  # llama.cpp takes a norm's weights only so
        return "f32"
    if dtype == "q8_0" and weight.shape[1] % 32:  # q8_0 has blocks of 32
        return "f16"
    return dtype


def _in_llama_cpp_layout(name: str, weight: torch.Tensor, head_dim: int, vocab_size: int) -> torch.Tensor:
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return weight[:vocab_size]  # further rows spell nothing and must not be sampled
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # We rotate feature i with i + head_dim / 2; llama.cpp rotates 2i with 2i + 1.
        halves = weight.unflatten(0, (-1, 2, head_dim // 2))  # (H, 2, D / 2, C)
        return halves.transpose(1, 2).flatten(0, 2)
    return weight


def _write(writer: Any, path: Path, tensors: list[Any]) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:  # the writer would use numpy's tofile, whose errors give no cause
        for data in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))  # zeros, up to the next multiple
            file.write(data)
        file.write(bytes(-file.tell() % writer.data_alignment))


def _add_shape(writer: Any, config: ModelConfig) -> None:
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


def _add_vocabulary(writer: Any, tokenizer: Tokenizer) -> None:
    described = json.loads(tokenizer.files["tokenizer.json"])
    splitting = _splitting(described, tokenizer)
    if splitting not in _SPLITTINGS:
        raise _split_differently(", ".join(splitting))
    bpe = described["model"]
    by_id = {index: text for text, index in bpe["vocab"].items()}
    by_id |= tokenizer.controls | tokenizer.symbols
    tokens = [by_id[index] for index in range(tokenizer.vocab_size)]
    # Older files give a merge as one string, and newer ones as a list.
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in bpe["merges"]]
    token_type = import_extra("gguf", "gguf").TokenType
    special = dict.fromkeys(tokenizer.symbols.values(), token_type.USER_DEFINED)
    special |= dict.fromkeys(tokenizer.controls.values(), token_type.CONTROL)

    if bpe.get("byte_fallback"):  # SentencePiece's way, where a piece's score says when it is merged
        special |= {f"<0x{byte:02X}>": token_type.BYTE for byte in range(256)}
        learnt = [token for token in tokens if token not in special]
        _refuse_unlike_sentencepiece(tokenizer, learnt, merges)
        scores = {"".join(pair): -rank for rank, pair in enumerate(merges)}
        writer.add_token_scores([float(scores.get(token, 0)) for token in tokens])
        writer.add_tokenizer_model("llama")
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_SPLITTINGS[splitting])
    writer.add_token_list(tokens)
    writer.add_token_types([special.get(token, token_type.NORMAL) for token in tokens])
    writer.add_add_space_prefix(adds_space(tokenizer))


def _refuse_unlike_sentencepiece(tokenizer: Tokenizer, learnt: list[str], merges: list[Any]) -> None:
    symbols = list(tokenizer.symbols.values())
    if (symbols and adds_space(tokenizer)) or "▁" in "".join(symbols):
        raise _split_differently(f"spaces beside added tokens such as {symbols[0]!r}")
    if not set(merges).issuperset(all_merges(learnt)):
        raise _split_differently("byte_fallback, with fewer merges than SentencePiece makes")


def _add_chat_format(writer: Any, tokenizer: Tokenizer) -> None:
    chat = exported_format(tokenizer)
    writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_bos_token(runtime_adds_bos(tokenizer))
    writer.add_add_eos_token(False)
    if chat.stop_ids[0] != tokenizer.eos_id:
        writer.add_eot_token_id(chat.stop_ids[0])
    spaced = answers_are_spaced(tokenizer)
    if chat.template and not spaced:  # a published template would keep the space that a client sends back
        writer.add_chat_template(chat.template)
    else:
        writer.add_chat_template(write_template(chat, tokenizer.controls, spaced))


def _add_sampling(writer: Any, tokenizer: Tokenizer, context: int) -> None:
    sampling = exported_sampling(tokenizer)
    writer.add_sampling_sequence(_SAMPLERS)
    writer.add_sampling_temp(sampling["temperature"])
    writer.add_sampling_top_k(sampling["top_k"])
    writer.add_sampling_top_p(sampling["top_p"])
    writer.add_sampling_min_p(sampling["min_p"])
    writer.add_sampling_penalty_repeat(sampling["repetition_penalty"])
    writer.add_sampling_penalty_last_n(context)  # as in chat.py, the penalty is on the whole conversation


def _splitting(described: dict[str, Any], tokenizer: Tokenizer) -> tuple[str, ...]:
    """Each step that a tokenizer.json takes before it merges, with those of its options that are on."""
    model = described["model"]
    if model["type"] != "BPE":
        return (model["type"],)
    found = _steps(described.get("normalizer")) + _steps(described.get("pre_tokenizer"))
    options = ["byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"]
    if tokenizer.vocabulary_file == "tokenizer.model":
        # There Split and ignore_merges only cut out the symbols, which llama.cpp does by itself.
        found = [step for step in found if not step.startswith("Split")]
        options = ["byte_fallback"]
    for token in described["added_tokens"]:
        for option in ("lstrip", "rstrip", "single_word"):
            if not token["special"] and token[option]:
                found.append(f"{token['content']} {option}")
    found += [option for option in options if model.get(option)]
    return tuple(found)


def _steps(step: dict[str, Any] | None) -> list[str]:
    """A normalizer or a pre-tokenizer, in words."""
    if not step:
        return []
    if step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [words for each in inner for words in _steps(each)]
    words = [step["type"]]
    for key, value in step.items():
        if not value or key in ("type", "trim_offsets"):
            continue
        if value is True:
            words.append(key)
        elif key == "pattern":  # {"String": ...} or {"Regex": ...}
            words += map(repr, value.values())
        else:
            words.append(repr(value))
    return [" ".join(words)]


def _split_differently(cause: str) -> UserError:
    return UserError(
        f"llama.cpp would split words differently from this model's tokenizer ({cause}). Export with "
        "--format hf --dtype f16 for transformers, or for convert_hf_to_gguf.py if you accept the difference."
    )
