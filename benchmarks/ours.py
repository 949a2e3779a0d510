"""Our trainer for the benchmarks: a script's own loop and default recipe, with no folder, log or guard."""

from dataclasses import replace

import numpy as np

import pretrain
import sft
from corpus.rows import IGNORE, Data, Row
from runtime.plan import choose_plan
from runtime.run_config import RunConfig
from training.batches import Loader
from training.build import build_model, train_state
from training.config import Objective
from training.optimizer import build_optimizers
from training.recipe import pretraining_recipe


def default_config(preset, vocab_size, length=512, **flags):
    settings = pretrain.Settings(
        preset=preset, max_seq_len=length, vocab_size=vocab_size, dry_run=True, **flags
    )
    return pretrain.choose_shape(settings, None)


class RandomRows:
    """If `packed`, conversations of 50 to 400 tokens, of which the first third is the prompt."""

    def __init__(self, vocab, length=512, packed=False):
        self.vocab, self.length, self.packed = vocab, length, packed

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        random = np.random.default_rng(index)
        ids = random.integers(0, self.vocab, self.length + 1)
        if not self.packed:
            return Row(ids[:-1], ids[1:], None)
        size = min(random.integers(50, 401), self.length // 2)
        positions = np.arange(self.length) % size
        return Row(ids[:-1], np.where(positions < size // 3, IGNORE, ids[1:]), positions)


class _Paused(Exception):
    pass


class Ours:
    """Stands in for a Run of a new model. A call makes the next update. `plan` overrides the default one."""

    lr_cut = 1.0

    def __init__(self, shape, rows, plan=None, **flags):
        self.script = pretrain if rows[0].positions is None else sft
        settings = pretrain.Settings(max_seq_len=len(rows[0].inputs), **flags)
        data = Data(rows, {}, "", [])
        self.recipe = pretraining_recipe(settings, shape, data)
        config = RunConfig(settings, shape, self.recipe)
        plan = replace(choose_plan(config, data), **plan or {})
        self.model = build_model(config, plan)
        self.optimizers = build_optimizers(self.model, self.recipe)
        self.state = train_state(
            config, plan, Objective(self.script.forward_backward), self.model, self.optimizers
        )
        self.loader, self.step, self.position = Loader(rows, plan.device), 0, 0

    def log_step(self, update):
        self.step, self.position = self.step + 1, self.position + self.recipe.total_batch_size
        raise _Paused(update)

    def __call__(self):
        try:
            self.script.train(self)
        except _Paused as paused:
            return paused.args[0]
