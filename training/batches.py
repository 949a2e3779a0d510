"""An update's rows as micro-batches: a pure function of the position in the data."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corpus.rows import IGNORE, Row, Rows
from training.distributed import rank, world_size


class MicroBatch(NamedTuple):
    inputs: Tensor  # (B, T)
    positions: Tensor | None  # (B, T), for packed rows
    where: Tensor  # (N,) the flat positions that have a target: found here, so the step need not sync
    targets: Tensor  # (N,)


def stack_rows(rows: Sequence[Row], pin: bool = False) -> MicroBatch:
    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory() if pin else torch.from_numpy(array)

    targets = np.concatenate([row.targets for row in rows])
    where = np.flatnonzero(targets != IGNORE)
    positions = [row.positions for row in rows if row.positions is not None]
    inputs = tensor(np.stack([row.inputs for row in rows]))
    return MicroBatch(
        inputs, tensor(np.stack(positions)) if positions else None, tensor(where), tensor(targets[where])
    )


def micro_batches(rows: Rows, indices: range, size: int, pin: bool = False) -> list[MicroBatch]:
    """This rank's share of the rows at `indices`, `size` at a time."""
    mine = [rows[index] for index in indices[rank() :: world_size()]]
    groups = [mine[start : start + size] for start in range(0, len(mine), size)]
    if len(groups) * size * world_size() < len(indices):
        # Another rank has one more pass to make, and would wait for ever. Join it, with nothing to learn.
        filler = rows[indices[0]]
        groups.append([filler._replace(targets=np.full_like(filler.targets, IGNORE))])
    return [stack_rows(group, pin) for group in groups]


class Loader:
    """Prepares the next update's micro-batches while the device works on this one's."""

    def __init__(self, rows: Rows, total_batch_size: int, device: torch.device) -> None:
        self._rows, self._total, self._pin = rows, total_batch_size, device.type == "cuda"
        self._worker = ThreadPoolExecutor(1)
        if self._pin:  # the thread would otherwise open a context on card 0 to pin memory
            self._worker.submit(torch.cuda.set_device, device)
        self._ahead: dict[tuple[int, int], Future[list[MicroBatch]]] = {}

    def _prepare(self, position: int, size: int) -> Future[list[MicroBatch]]:
        indices = range(position, position + self._total)
        return self._worker.submit(micro_batches, self._rows, indices, size, self._pin)

    def get(self, position: int, size: int) -> list[MicroBatch]:
        wanted = self._ahead.get((position, size)) or self._prepare(position, size)
        self._ahead = {(position + self._total, size): self._prepare(position + self._total, size)}
        return wanted.result()
