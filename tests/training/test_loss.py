"""The chunked losses, against the full logits."""

import pytest
import torch
import torch.nn.functional as F
from toys import AnswerRows

import training.loss
from training.batches import MicroBatch, collate
from training.loss import cross_entropy_sum, token_log_probs

ROWS = AnswerRows([5, 32, 1, 0, 9, 2, 20, 3])


@pytest.mark.parametrize("seed", range(8))
def test_chunked_loss_matches_plain_cross_entropy(seed, monkeypatch):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(3, 20, 16, requires_grad=True), torch.randn(53, 16, requires_grad=True)
    where = torch.randperm(60)[: (0, 1, 60, 7, 33, 59, 12, 45)[seed]].sort().values
    targets = torch.randint(53, where.shape)
    plain = F.cross_entropy((hidden @ weight.T).flatten(0, 1)[where], targets, reduction="sum")
    monkeypatch.setattr(
        "training.loss.CHUNKING", {"cpu": [int(torch.randint(1, most, ())) for most in (70, 900)]}
    )
    loss = cross_entropy_sum(MicroBatch(None, None, where, targets))
    ours = loss(hidden, weight)
    torch.testing.assert_close(ours.float(), plain)
    expected = torch.autograd.grad(plain * 0.5, (hidden, weight))
    torch.testing.assert_close(torch.autograd.grad(ours * 0.5, (hidden, weight)), expected)
    with torch.no_grad():
        torch.testing.assert_close(loss(hidden, weight).float(), plain)


@pytest.mark.parametrize("seed", range(4))
def test_token_log_probs_and_their_gradients_match_the_full_logits(seed, monkeypatch):
    monkeypatch.setattr("training.loss.CHUNKING", {"cpu": (6 + 10 * seed, 500)})
    torch.manual_seed(seed)
    batch = collate([ROWS[index] for index in range(3, 4 + 2 * seed)])
    hidden = torch.randn(len(batch.inputs), 32, 16, requires_grad=True)
    weight, upstream = torch.randn(101, 16, requires_grad=True), torch.randn(len(batch.targets))
    plain = (hidden @ weight.T).flatten(0, 1)[batch.where].log_softmax(1).gather(1, batch.targets[:, None])
    ours = token_log_probs(batch)(hidden, weight)
    torch.testing.assert_close(ours, plain[:, 0])
    torch.testing.assert_close(
        *(torch.autograd.grad(side, (hidden, weight), upstream) for side in (ours, plain[:, 0]))
    )


def test_early_gradients_carry_the_fp16_loss_scale():
    """Without it they would be of the order of 1e-9, which is zero in fp16."""
    torch.manual_seed(0)
    hidden, weight, targets = (
        torch.randn(1, 8, 16),
        torch.zeros(2001, 16, requires_grad=True),
        torch.arange(8),
    )
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy_sum(MicroBatch(None, None, targets, targets))(hidden, weight)
    (loss * 2**16 / 1e6).backward()
    expected = hidden[0].sum(0) / 2001 * 2**16 / 1e6
    assert (weight.grad[100] - expected).norm() < 0.01 * expected.norm()


def test_a_sum_of_16_bit_products_keeps_what_16_bits_would_round_away():
    total, ones = torch.full((3, 2), 4096.0), torch.ones(3, 2, dtype=torch.bfloat16)
    training.loss._add_product(total, ones, ones[:2])
    assert (total == 4098).all()
