"""Optimizers that a fork might bring."""

import math

import torch

from training.optimizer import OPTIMIZERS


class Awkward(torch.optim.Optimizer):
    """With every kind of state: lazy, not zero at first, transposed, in int8, and in its groups."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1.0, "calls": 0})

    @torch.no_grad()
    def step(self):
        self.state["total"] = self.state.get("total", 0.0) + 0.25
        for group in self.param_groups:
            group["calls"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(
                        step=0, start=weight.clone(), past=[], more={"basis": torch.eye(len(weight)).T}
                    )
                state["step"] += 1
                state["past"] = [*state["past"][-1:], weight.grad.sign().to(torch.int8)]
                assert state["past"][0].dtype == torch.int8
                direction = state["more"]["basis"].mul_(0.99) @ sum(state["past"]).float()
                size = group["lr"] / math.sqrt(state["step"] + group["calls"] + self.state["total"])
                weight.sub_(size * direction).lerp_(state["start"], 0.01)


class Lookahead(torch.optim.SGD):
    """Takes a copy of the weights in its constructor, and saves it by methods of its own."""

    def __init__(self, weights):
        super().__init__(weights := list(weights), lr=1.0, momentum=0.5)
        self.slow = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def step(self):
        super().step()
        for weight, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            weight.lerp_(slow.lerp_(weight, 0.5), 0.5)

    def state_dict(self):
        return super().state_dict() | {"slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        super().load_state_dict(state)


OWN = {"awkward": Awkward, "lookahead": Lookahead, "sgd": torch.optim.SGD, "adafactor": torch.optim.Adafactor}


def add_optimizers(patch):
    for name, kind in OWN.items():
        patch.setitem(
            OPTIMIZERS, name, lambda weights, recipe, dtype, kind=kind: [kind(list(weights.values()))]
        )
