"""Near deduplication against a per-document datasketch loop. Target: 8x, 95% found, under 0.1% wrongly."""

import argparse
import random
import sys
import time
import tracemalloc
import zlib
from pathlib import Path
from statistics import median

import numpy as np
from data_support import ROOT, real_texts
from datasketch import MinHash, MinHashLSH

sys.path.insert(0, str(ROOT))
from corpus.duplicates import Index, band_keys  # noqa: E402


def grams(text):
    return {text[start : start + 5] for start in range(len(text) - 4)}


def jaccard(first, second):
    return len(first & second) / len(first | second)


def plant(text, rng):
    """A copy with as many characters replaced as leave a Jaccard similarity of 0.9: the hardest case."""
    original, copy = grams(text), text
    while True:
        spot = rng.randrange(len(copy))
        edited = copy[:spot] + rng.choice(text) + copy[spot + 1 :]
        if jaccard(original, grams(edited)) < 0.9:
            return copy
        copy = edited


def ours(texts):
    index = Index()  # in batches of the size that data_process.py uses
    return np.concatenate([index.add(band_keys(texts[i : i + 3300])) for i in range(0, len(texts), 3300)])


def datasketch_loop(texts):
    # With crc32, since its default of SHA-1 makes it several times slower.
    index, blank, seen = MinHashLSH(num_perm=128, params=(16, 8)), MinHash(128, hashfunc=zlib.crc32), []
    for number, text in enumerate(texts):
        signature = blank.copy()  # spares it drawing the permutations again
        signature.update_batch([gram.encode() for gram in grams(text)])
        seen.append(bool(index.query(signature)))
        if not seen[-1]:
            index.insert(number, signature)
    return np.array(seen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="holds zh/ and en/")
    args = parser.parse_args()
    rng, whole = random.Random(0), real_texts(args.corpora)
    running = "\n".join(whole)
    distinct = list(dict.fromkeys(running[i : i + 500] for i in range(0, len(running) - 500, 500)))
    texts = distinct + [plant(text, rng) for text in rng.sample(distinct, 2000)]
    rates = {ours: [], datasketch_loop: []}
    for _ in range(3):
        for method, measured in rates.items():
            start = time.perf_counter()
            seen = method(texts)
            measured.append(len(texts) / (time.perf_counter() - start))
            print(
                f"{method.__name__}: {measured[-1]:,.0f} a second; found {seen[len(distinct) :].mean():.2%} "
                f"of 2,000 planted; removed {seen[: len(distinct)].sum()} of {len(distinct):,} others"
            )
    print(f"{median(rates[ours]) / median(rates[datasketch_loop]):.1f}x datasketch (medians of 3)")

    # Long texts in one language share many 5-grams, so they are the likeliest to be removed wrongly.
    long = [text for text in whole if len(text) > 5000]
    print(f"whole documents over 5,000 characters: removed {ours(long).sum()} of {len(long):,}")

    tracemalloc.start()
    index, keys, worst = Index(), np.random.default_rng(0), 0
    for batch in range(1, 401):
        tracemalloc.reset_peak()
        index.add(keys.integers(2**64, size=(5000, 1), dtype=np.uint64))
        held, peak = (size / (5000 * batch) for size in tracemalloc.get_traced_memory())
        worst = max(worst, peak * (batch > 100))
    print(
        f"index: {held:.1f} bytes a key, {worst:.1f} while merging; exact has 1 key a document, near 16 more"
    )


if __name__ == "__main__":
    main()
