"""Time to the first update on large data: sft.py on 800,000 pairs, pretrain.py on 60 billion tokens."""

import argparse
import json
import re
import zlib
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from data_support import run

UPDATE = re.compile(r"^step [\d,]+/")


def finetuning(corpora, scratch):
    """Targets: 180 s, 15 s when cached, and under 2 GiB for the data."""
    files = sorted(corpora.glob("sft/alpaca_zh_[0-9]*.json"))
    pairs = [pair for path in files for pair in json.loads(path.read_bytes())]
    for name, count in (("few.jsonl", 1000), ("many.jsonl", 800_000)):
        with (scratch / name).open("w", encoding="utf-8") as file:
            for number, pair in enumerate(islice(cycle(pairs), count)):
                numbered = pair | {"instruction": f"{number}. {pair['instruction']}"}
                file.write(json.dumps(numbered, ensure_ascii=False) + "\n")
    model = ["--preset", "tiny", "--max_seq_len", 512, "--total_batch_size", 1, "--max_steps", 1]
    tokenizer = corpora / "tokenizers/chatglm2.model"
    run("data_process.py", corpora / "zh/wiki_cmrc2018.jsonl", "--tokenizer", tokenizer, cwd=scratch)
    run("pretrain.py", *model, cwd=scratch)
    # The small set shows what the model and torch take without the data.
    for label, name in (("1,000 pairs", "few"), ("800,000 pairs", "many"), ("the same, cached", "many")):
        flags = ["--data", f"{name}.jsonl", "--total_batch_size", 8]
        seconds, peak, output = run("sft.py", *flags, cwd=scratch, stop_at=UPDATE)
        packed = re.search(r"training: .* full", output).group()
        print(
            f"{label}: first update after {seconds:.1f} s, whole process {peak:.0f} MiB; {packed}", flush=True
        )


def pretraining(corpora, scratch):
    """Target: 15 s, also for a resume near the end."""
    run("data_process.py", "--out_dir", "huge", cwd=scratch)
    meta = json.loads((scratch / "huge/meta.json").read_bytes())
    for number, first in enumerate(range(0, 60 * 10**9, 2**28)):  # shards of the real size, but sparse
        name, tokens = f"train_{number:05}.bin", min(2**28, 60 * 10**9 - first)
        with (scratch / "huge" / name).open("ab") as file:
            file.truncate(2 * tokens)
        meta["shards"][name] = tokens
    (scratch / "huge/meta.json").write_text(json.dumps(meta | {"tokens": sum(meta["shards"].values())}))
    flags = [
        "--data_dir",
        "huge",
        "--preset",
        "tiny",
        "--total_batch_size",
        8,
        "--epochs",
        1,
        "--out_dir",
        "run",
    ]
    seconds, peak, output = run("pretrain.py", *flags, cwd=scratch, stop_at=UPDATE)
    print(f"60 billion tokens: first update after {seconds:.1f} s, {peak:.0f} MiB", flush=True)

    # Nobody can wait for the run to get there, so its checkpoint is moved to near the end.
    step = int(re.search(r"^step 1/([\d,]+)", output, re.MULTILINE).group(1).replace(",", "")) - 1000
    checkpoint = max((scratch / "run/checkpoints").glob("step_*"))
    state = json.loads((checkpoint / "training.json").read_bytes())
    state["progress"] |= {"step": step, "position": 8 * step}
    (checkpoint / "training.json").write_text(json.dumps(state))
    checksums = json.loads((checkpoint / "checksums.json").read_bytes())
    checksums["training.json"] = zlib.crc32((checkpoint / "training.json").read_bytes())
    (checkpoint / "checksums.json").write_text(json.dumps(checksums))
    checkpoint.rename(checkpoint.with_name(f"step_{step:06}"))
    seconds, peak, output = run("pretrain.py", *flags, cwd=scratch, stop_at=UPDATE)
    assert f"step {step + 1}/" in output.replace(",", ""), output
    print(f"resumed at step {step:,}: first update after {seconds:.1f} s, {peak:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="holds zh/, sft/ and tokenizers/chatglm2.model")
    parser.add_argument("--only", choices=["finetuning", "pretraining"])
    args = parser.parse_args()
    for benchmark in (finetuning, pretraining):
        if args.only in (None, benchmark.__name__):
            with TemporaryDirectory() as scratch:
                benchmark(args.corpora.resolve(), Path(scratch))


if __name__ == "__main__":
    main()
