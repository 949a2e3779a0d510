import random

import numpy as np
import pytest

from corpus.duplicates import Index, band_keys


def random_text(rng, size):
    return "".join(chr(0x4E00 + rng.randrange(2000)) for _ in range(size))


@pytest.mark.parametrize("width", [1, 16])
def test_index_agrees_with_a_set(width):
    rng, index, known = np.random.default_rng(width), Index(), set()
    pool = rng.integers(2**64, size=3000 * width**2, dtype=np.uint64)
    for _ in range(60):
        keys = rng.choice(pool, (rng.integers(100), width))
        expected = []
        for row in keys.tolist():
            expected.append(not known.isdisjoint(row) or len(set(row)) < width)
            known.update(row)
        assert index.add(keys).tolist() == expected


def test_keys_do_not_depend_on_the_batch():
    rng = random.Random(0)
    texts = [random_text(rng, rng.choice([1, 4, 5, 60, 30_000])) for _ in range(30)]
    assert np.array_equal(band_keys(texts), np.concatenate([band_keys([text]) for text in texts]))


@pytest.mark.parametrize("size", [120, 500, 3000])
def test_near_copies_are_found_and_half_copies_are_kept(size):
    rng = random.Random(size)
    texts = [random_text(rng, size) for _ in range(150)]
    near = [text[: size * 49 // 50] + random_text(rng, size // 50) for text in texts]
    half = [text[: size // 2] + random_text(rng, size // 2) for text in texts]
    seen = Index().add(band_keys(texts + near + half)).reshape(3, -1).mean(axis=1)
    assert seen[0] == 0 and seen[1] >= 0.97 and seen[2] == 0


def test_short_texts_that_share_a_phrase_are_kept():
    rng = random.Random(0)
    texts = ["浣溪沙苏轼" + random_text(rng, 15) for _ in range(3000)]
    assert not Index().add(band_keys(texts)).any()
