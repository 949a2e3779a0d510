"""Preparing and opening data: speed and memory at scale, and what --dedup near finds.

Times are CPU seconds (user and system), which another job on the machine disturbs less than the clock.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from sentencepiece import SentencePieceProcessor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from corpus.duplicates import Index, band_keys  # noqa: E402

# A small parent for what is measured, since a child's peak starts at the size of the process that forked it.
PARENT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
LOAD_CHATS = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
from pathlib import Path
from corpus.finetuning import load_finetuning
from tokenizer.load import load_tokenizer
load_finetuning(["chats.jsonl"], load_tokenizer(Path(sys.argv[1])), 512, 0, "utf-8", False).train[0]
"""


def measure(scratch, *arguments):
    """CPU seconds and peak resident MiB of Python with these arguments."""
    command = [sys.executable, "-c", PARENT, sys.executable, *map(str, arguments)]
    return map(float, subprocess.check_output(command, cwd=scratch).split())


def real_texts(corpora):
    paths = sorted([*corpora.glob("zh/*.jsonl"), *corpora.glob("en/*.jsonl")])
    return [json.loads(line)["text"] for path in paths for line in path.read_bytes().splitlines()]


def write_corpus(path, texts, megabytes, array=False):
    """Repeat `texts` up to the size, each copy numbered so that none is dropped as a duplicate."""
    with path.open("wb") as file:
        file.write(b"[" * array)
        for number in count():
            # A stride through the list, so that any size holds the same mixture.
            record = {"text": f"{number} {texts[number * 7919 % len(texts)]}"}
            file.write(json.dumps(record, ensure_ascii=False).encode())
            if file.tell() >= megabytes * 1e6:
                break
            file.write(b"," if array else b"\n")
        file.write(b"]" * array)
    return number + 1


def prepare(options, scratch):
    """data_process.py on corpus.json, start-up included: seconds, MiB and the folder's meta."""
    flags = ["--tokenizer", options.tokenizer, "--workers", 2, "--out_dir", "out"]
    seconds, peak = measure(scratch, ROOT / "data_process.py", "corpus.json", *flags)
    meta = json.loads((scratch / "out/meta.json").read_bytes())
    shutil.rmtree(scratch / "out")
    return seconds, peak, meta


def throughput(options, scratch):
    """Against SentencePiece's bare `encode` of the same text."""
    processor = SentencePieceProcessor(model_file=str(options.tokenizer))
    write_corpus(scratch / "corpus.json", real_texts(options.corpora), options.megabytes)
    texts = [json.loads(line)["text"] for line in (scratch / "corpus.json").read_bytes().splitlines()]
    bare, ours = [], []
    for _ in range(3):
        start = time.process_time()
        batches = (texts[first : first + 2000] for first in range(0, len(texts), 2000))
        tokens = sum(sum(map(len, processor.encode(batch, num_threads=2))) for batch in batches)
        bare.append(time.process_time() - start)
        seconds, _, meta = prepare(options, scratch)
        assert meta["tokens"] == tokens + len(texts), "the two sides did different work"
        ours.append(seconds)
    print(
        f"{options.megabytes} MB, {len(texts):,} documents: {median(ours):.1f} s, "
        f"and {median(bare):.1f} s for the bare encode (medians of 3)"
    )


def scaling(options, scratch):
    """Ten times the text should take ten times as long, and no more memory."""
    texts = real_texts(options.corpora)
    for layout in ("JSON Lines", "one array"):
        for megabytes in (options.megabytes, 10 * options.megabytes):
            documents = write_corpus(scratch / "corpus.json", texts, megabytes, array=layout == "one array")
            seconds, peak, meta = prepare(options, scratch)
            assert meta["documents"] == documents
            print(f"{layout}, {megabytes:,} MB: {seconds:.1f} s, {peak:.0f} MiB", flush=True)


def finetuning(options, scratch):
    """From files to the first packed sequence."""
    files = sorted(options.corpora.glob("sft/alpaca_zh_[0-9]*.json"))
    chats = [chat for path in files for chat in json.loads(path.read_bytes())]
    with (scratch / "chats.jsonl").open("w", encoding="utf-8") as file:
        for number, chat in enumerate(islice(cycle(chats), options.chats)):
            numbered = chat | {"instruction": f"{number}. {chat['instruction']}"}
            file.write(json.dumps(numbered, ensure_ascii=False) + "\n")
    for label in ("tokenized", "from the cache"):
        seconds, peak = measure(scratch, "-c", LOAD_CHATS, options.tokenizer)
        print(f"{options.chats:,} conversations, {label}: {seconds:.1f} s, {peak:.0f} MiB", flush=True)


def grams(text):
    return {text[start : start + 5] for start in range(len(text) - 4)}


def plant(text, rng):
    """A copy with as many characters replaced as leave a Jaccard similarity of 0.9: the hardest case."""
    original, copy = grams(text), text
    while True:
        spot = rng.randrange(len(copy))
        edited = copy[:spot] + rng.choice(text) + copy[spot + 1 :]
        if len(original & grams(edited)) < 0.9 * len(original | grams(edited)):
            return copy
        copy = edited


def duplicates(options, scratch):
    """Documents of 500 characters, with near copies of 2,000 of them."""
    rng, running = random.Random(0), "\n".join(real_texts(options.corpora))
    distinct = list(dict.fromkeys(running[at : at + 500] for at in range(0, len(running) - 500, 500)))
    texts = distinct + [plant(text, rng) for text in rng.sample(distinct, 2000)]
    index, start = Index(), time.process_time()  # in batches of the size that data_process.py uses
    seen = np.concatenate([index.add(band_keys(texts[at : at + 3300])) for at in range(0, len(texts), 3300)])
    print(
        f"--dedup near: {len(texts) / (time.process_time() - start):,.0f} documents a second; found "
        f"{seen[-2000:].mean():.1%} of the copies; removed {seen[:-2000].sum()} of {len(distinct):,} others"
    )


def main():
    benchmarks = {
        benchmark.__name__: benchmark for benchmark in (throughput, scaling, finetuning, duplicates)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="holds zh/, en/, sft/ and tokenizers/chatglm2.model")
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--chats", type=int, default=800_000)
    options = parser.parse_args()
    options.tokenizer = options.corpora.resolve() / "tokenizers/chatglm2.model"
    for name in options.only:
        with TemporaryDirectory() as scratch:
            benchmarks[name](options, Path(scratch))


if __name__ == "__main__":
    main()
