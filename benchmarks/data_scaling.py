"""data_process.py on a corpus and on ten times as much. Target: at most 11x the time, memory level."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from data_support import real_texts, run, write_corpus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="holds zh/, en/ and tokenizers/chatglm2.model")
    parser.add_argument("--megabytes", type=int, default=100, help="the smaller size")
    parser.add_argument("--layouts", nargs="+", choices=["lines", "array"], default=["lines", "array"])
    args = parser.parse_args()
    flags = ["--tokenizer", args.corpora.resolve() / "tokenizers/chatglm2.model", "--workers", 2]
    texts = real_texts(args.corpora)
    for layout in args.layouts:
        times = []
        for megabytes in (args.megabytes, 10 * args.megabytes):
            with TemporaryDirectory() as scratch:
                path = Path(scratch, "corpus.json")
                documents = write_corpus(path, texts, megabytes, array=layout == "array")
                seconds, peak, _ = run("data_process.py", path, *flags, cwd=scratch)
                meta = json.loads(Path(scratch, "data/pretrain/meta.json").read_bytes())
                assert meta["documents"] == documents
            times.append(seconds)
            print(
                f"{layout}, {megabytes} MB, {documents:,} documents: {seconds:.1f} s, {peak:.0f} MiB",
                flush=True,
            )
        print(f"{layout}: {times[1] / times[0]:.2f}x the time", flush=True)


if __name__ == "__main__":
    main()
