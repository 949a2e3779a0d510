"""data_process.py, start-up included, against bare SentencePiece on the same text. Target: 75%."""

import argparse
import json
import shutil
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from data_support import real_texts, run, write_corpus
from sentencepiece import SentencePieceProcessor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="holds zh/, en/ and tokenizers/chatglm2.model")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = args.corpora.resolve() / "tokenizers/chatglm2.model"
    processor = SentencePieceProcessor(model_file=str(model))
    bare, ours = [], []
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "corpus.jsonl")
        write_corpus(path, real_texts(args.corpora), args.megabytes)
        texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
        for _ in range(args.rounds):
            start = time.perf_counter()
            batches = (texts[first : first + 2000] for first in range(0, len(texts), 2000))
            tokens = sum(sum(map(len, processor.encode(batch, num_threads=2))) for batch in batches)
            bare.append(time.perf_counter() - start)
            ours.append(run("data_process.py", path, "--tokenizer", model, "--workers", 2, cwd=scratch)[0])
            meta = json.loads(Path(scratch, "data/pretrain/meta.json").read_bytes())
            assert meta["tokens"] == tokens + len(texts), "the two sides did different work"
            shutil.rmtree(Path(scratch, "data"))
            print(f"bare {bare[-1]:.2f} s, data_process.py {ours[-1]:.2f} s", flush=True)
    print(
        f"{args.megabytes} MB, {len(texts):,} documents: {args.megabytes / median(ours):.1f} MB/s, "
        f"{median(bare) / median(ours):.0%} of bare encode (medians of {args.rounds})"
    )


if __name__ == "__main__":
    main()
