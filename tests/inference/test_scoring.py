"""The losses under eval.py's figures. test_eval.py sets them against lm-eval and transformers."""

import pytest
import torch
from chat_models import random_model

from inference.scoring import summed_loss


def test_what_a_fork_does_in_the_models_own_forward_is_scored():
    model = random_model(30)
    forward = model.forward
    model.forward = lambda tokens, **options: forward(tokens.flip(1), **options)
    ids = torch.arange(9)
    expected = torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="sum")
    assert summed_loss(model, ids.tolist(), [True] * 9) == pytest.approx(expected.item(), rel=1e-5)
