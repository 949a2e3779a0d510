"""The check at start-up that every path that training takes computes plain `model(x)`.

A path that does not gives way to a plainer one. Where there is none, the run stops and says what to edit.
"""

from dataclasses import replace

import torch

from cli import UserError, notice
from corpus.rows import Row, Rows
from model import ModelConfig
from runtime.gradient_check import GradientCheck, Paths
from runtime.packing import choose_varlen, mask_fault
from saved_models.miniature import agree, miniatures, random_tokens, seeded
from saved_models.tensors import stored_buffers
from training.distributed import rank
from training.int8 import check_int8_kernel
from training.state import TrainState

_PLAIN = Paths()
_CHUNKED = Paths(chunked=True)
_EAGER = Paths(chunked=True, packed=True)  # training's, but for torch.compile and --int8
_MOST_LOSS_ERROR = 0.02
_NOTABLE_INT8_ERROR = 0.2  # a new model's gradients differ by a few percent

_MEND_THE_LOGITS = "Training never calls lm_head: move any change to the logits into make_logits, in model.py"
_MEND_PACKING = (
    "In model.py, Attention.attend must keep to `mask`, and be causal without one. Whatever else looks at a "
    "token's place or at its neighbours must go by `positions`, which restarts at each conversation: "
    "hand it down from Decoder.forward"
)
_MEND_SAVING = (
    "A constructor in model.py draws a random value that is not saved. "
    "Make it an nn.Parameter or a persistent buffer, and keep modules in an nn.ModuleList"
)


def check_fast_paths(state: TrainState, rows: Rows) -> None:
    """It leaves the model as it was, and its findings in `state.events`."""
    model = state.model
    row = rows[0]
    buffers = {name: buffer.clone() for name, buffer in stored_buffers(model).items()}

    if not _is_saved_whole(model.config):
        _stop_a_new_run(state, f"the model differs once it is saved and loaded. {_MEND_SAVING}.")
    if row.positions is not None:
        if fault := choose_varlen(state.config, state.plan, model):
            _give_up_varlen(state, fault)
        elif not state.plan.varlen:
            _check_mask(state)
    check = _check_eager(state, row)
    if state.plan.int8:
        _check_int8(state, check)
    if state.loss_kernel:
        _check_compiled(state, check)

    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


@torch.no_grad()
def _is_saved_whole(config: ModelConfig) -> bool:
    """Whether a model gives the same logits once its tensors, by name, are in one that was built anew."""
    length = min(16, config.max_position_embeddings)
    tokens = random_tokens(length)
    copies = [model for seed in (0, 1) for model, _ in miniatures(config, length, seed=seed)]
    if len(copies) != 2:  # this code has no miniature
        return True
    saved, loaded = copies
    loaded.load_state_dict(saved.state_dict())
    with seeded(0):
        expected = saved(tokens)
    with seeded(0):
        return agree(loaded(tokens), expected)


def _stop_a_new_run(state: TrainState, message: str) -> None:
    """One that is half done has trained this way so far, and is only warned."""
    if state.model.step == state.config.first_step:
        raise UserError(message)
    state.events.append(("fast_path", f"warning: {message}"))


def _give_up_varlen(state: TrainState, fault: str) -> None:
    state.model.model.varlen = False
    state.plan = replace(state.plan, varlen=False)
    state.events.append(("fast_path", f"varlen_attn {fault}, so packing uses a mask, which is slower"))
    _check_mask(state)


def _check_mask(state: TrainState) -> None:
    if fault := mask_fault(state.model.config, state.recipe.max_seq_len):
        _stop_a_new_run(state, f"packing {fault}. {_MEND_PACKING}.")


def _check_eager(state: TrainState, row: Row) -> GradientCheck:
    """Returns the check, whose gradients serve again."""
    check = GradientCheck(state, row)
    if (error := check.loss_error(_CHUNKED, _PLAIN)) > _MOST_LOSS_ERROR:
        raise UserError(f"the chunked loss differs from model(x) by {error:.0%}. {_MEND_THE_LOGITS}.")
    fault = check.fault(_EAGER, _PLAIN)
    if not fault:
        return check
    if loss_fault := check.fault(_CHUNKED, _PLAIN):
        raise UserError(
            f"the chunked loss {loss_fault}. {_MEND_THE_LOGITS}. If you have made none, torch's kernels are "
            "at fault: pass --dtype float32, or install another version of torch."
        )
    if state.model.model.varlen:
        _give_up_varlen(state, fault)
        return _check_eager(state, row)
    _stop_a_new_run(state, f"packing {fault}. {_MEND_PACKING}.")
    return check


def _check_int8(state: TrainState, check: GradientCheck) -> None:
    """Only a wrong kernel stops a run. How much a model suffers from int8 is for its owner to weigh."""
    check_int8_kernel(state.plan.device, state.plan.dtype)
    error = check.typical_error(replace(_EAGER, int8=True), _EAGER)
    if error > _NOTABLE_INT8_ERROR:
        warning = (
            f"warning: int8's rounding changes this model's gradients by {error:.0%}, so it may learn less "
            "well. To go on without it, give the run's first command again, less --int8"
        )
        state.events.append(("fast_path", warning))


def _check_compiled(state: TrainState, check: GradientCheck) -> None:
    if rank() == 0:
        notice("compiling the model, which can take a few minutes; --compile off starts at once")
    eager = replace(_EAGER, int8=state.plan.int8)
    whole_batch = replace(eager, whole_batch=True)
    compiled = replace(whole_batch, compiled=True)
    # Compiled code runs on a whole micro-batch, and the cheap eager pass on a few tokens. That alone can make
    # them differ, since int8's scales depend on the batch. So a difference is confirmed on the whole batch.
    if check.fault(compiled, eager) and (fault := check.fault(compiled, whole_batch)):
        raise UserError(f"torch.compile {fault}. Add --compile off.")
