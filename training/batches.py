"""An update's sequences as micro-batches: a pure function of the position in the data.

Shapes: B sequences of T tokens, N of which have a target.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corpus.rows import IGNORE, Row, Rows
from training.devices import widest_float
from training.distributed import rank, world_size

_MOST_HELD = 2048  # sequences that a rank holds at once; a larger update is read as it is used


class MicroBatch(NamedTuple):
    inputs: Tensor  # (B, T)
    positions: Tensor | None  # (B, T), for packed sequences; these stay on the CPU
    where: Tensor  # (N,) the flat positions that have a target: found here, so the step need not sync
    targets: Tensor  # (N,)

    @property
    def denominator(self) -> int:
        """What the loss is a sum over."""
        return len(self.targets)


def collate(rows: Sequence[Row]) -> MicroBatch:
    """A data source with batches of another kind has a `collate` method of its own."""
    inputs = torch.from_numpy(np.vstack([row.inputs for row in rows]))
    packed = [row.positions for row in rows if row.positions is not None]
    positions = torch.from_numpy(np.vstack(packed)) if packed else None
    targets = np.concatenate([row.targets.ravel() for row in rows])
    where = np.flatnonzero(targets != IGNORE)
    return MicroBatch(inputs, positions, torch.from_numpy(where), torch.from_numpy(targets[where]))


def map_tensors(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return batch._make(None if part is None else function(part) for part in batch)


def to_device(batch: Any, device: torch.device) -> Any:
    def move(part: Tensor) -> Tensor:
        if part.dtype == torch.float64:
            part = part.to(widest_float(device))
        return part.to(device, non_blocking=device.type != "mps")  # MPS may read it after it has been freed

    moved = map_tensors(batch, move)
    return moved._replace(positions=batch.positions) if "positions" in batch._fields else moved


class MicroBatches:
    """This rank's share of the sequences at `indices`, `size` at a time. Each is read when asked for."""

    def __init__(self, rows: Rows, indices: range, size: int, pin: bool = False) -> None:
        self.rows = rows
        self.indices = indices
        self.size = size
        self.pin = pin

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / (self.size * world_size()))

    def __iter__(self) -> Iterator[Any]:
        share = self.indices[rank() :: world_size()]
        for start in range(0, len(self) * self.size, self.size):
            group = [self.rows[index] for index in share[start : start + self.size]]
            if not group:
                # Another rank has one more pass to make, and would wait for ever. Join it, with no targets.
                filler = self.rows[self.indices[0]]
                group = [filler._replace(targets=np.full_like(filler.targets, IGNORE))]
            batch = getattr(self.rows, "collate", collate)(group)
            yield map_tensors(batch, Tensor.pin_memory) if self.pin else batch


class Loader:
    """Prepares the next update's micro-batches while the device works on this one's."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self._rows = rows
        self._pin = device.type == "cuda"
        self._ahead: dict[tuple[range, int], Future[list[Any]]] = {}
        self._worker = ThreadPoolExecutor(1)
        if self._pin:  # the thread would otherwise open a context on GPU 0 to pin memory
            self._worker.submit(torch.cuda.set_device, device)

    def get(self, indices: range, size: int) -> list[Any] | MicroBatches:
        if len(indices) > _MOST_HELD * world_size():
            return MicroBatches(self._rows, indices, size, self._pin)
        wanted = self._ahead.get((indices, size)) or self._prefetch(indices, size)
        following = range(indices.stop, indices.stop + len(indices))
        self._ahead = {(following, size): self._prefetch(following, size)}
        return wanted.result()

    def _prefetch(self, indices: range, size: int) -> Future[list[Any]]:
        return self._worker.submit(list, MicroBatches(self._rows, indices, size, self._pin))
