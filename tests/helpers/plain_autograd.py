"""An update, checked against plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from toys import AnswerRows, accumulate, toy_config, toy_state, trained

import model
from corpus.rows import IGNORE
from training.distributed import full_tensor
from training.loss import cross_entropy_sum
from training.step import autocast

ROWS = AnswerRows([5, 32, 1, 0, 9, 2, 20, 3])


def with_a_term(network, batch, scale):
    """The term is added to the very value that `Llama.forward` returns."""
    terms = {}

    def loss(hidden, weight):
        terms["activity"] = hidden.float()[..., :3].square().sum()
        return cross_entropy_sum(batch)(hidden, weight) + terms["activity"]

    with autocast(network):
        total = network(batch.inputs, batch.positions, loss=loss)
    (total * scale).backward()
    return {"loss": total - terms["activity"], **terms}


def check_against_plain_autograd(dtype, **plan):
    """Also run on two ranks, by test_ranks.py."""
    state = toy_state(batch_size=3, dtype=dtype, **plan)
    plain = model.Llama(toy_config())
    plain.load_state_dict({name: full_tensor(weight) for name, weight in state.model.state_dict().items()})
    inputs, targets = (torch.stack([torch.tensor(ROWS[i][part]) for i in range(8)]) for part in (0, 1))
    hidden, count = plain.model(inputs), (targets != IGNORE).sum()
    loss = F.cross_entropy(plain.lm_head(hidden).flatten(0, 1), targets.flatten(), ignore_index=IGNORE)
    activity = hidden[..., :3].square().sum() / count
    (loss + activity).backward()

    update, tolerance = accumulate(state, ROWS, 0, with_a_term), 1e-5 if dtype == torch.float32 else 5e-3
    assert (update.loss, update.terms["activity"]) == pytest.approx((loss.item(), activity.item()), tolerance)
    for name, weight in plain.named_parameters():
        ours = full_tensor(trained(state)[name].grad)
        assert ours.dtype == torch.float32 and (ours - weight.grad).norm() < tolerance * weight.grad.norm(), (
            name
        )
    return state
