"""Making PyTorch's `topk` follow an export's TopK at near ties. `measure/verify/rankings.py` says why."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxpass.exporter.verify.eager import as_array
from onnxpass.measure.compare import Array
from onnxpass.measure.verify.rankings import Ranking, count_flips, followed

# So many rows tell which TopK a call stands for. The last ones are no padding.
_TELLING_ROWS = 8


class FollowingTopK(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records the export's rankings. As a context, it makes PyTorch follow them.

    The export runs step by step and PyTorch at once, so rows are paired by their scores.

    Attributes:
        flips: How many of PyTorch's choices it has changed.
    """

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.flips = 0
        self._limit = limit
        self._recorded: dict[tuple[ir.Node, int, int], list[Ranking]] = defaultdict(list)

    def record(self, node: ir.Node, ranking: Ranking) -> None:
        self._recorded[node, *_widths(ranking)].append(ranking)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or not args:
            return result
        scores = args[0]
        axis = args[2] if args[2:] else (kwargs or {}).get("dim", -1)
        if not (scores.is_floating_point() and result.indices.numel() and axis in (-1, scores.ndim - 1)):
            return result
        own = Ranking.of(as_array(scores.double()), as_array(result.indices))
        if (leader := self._leader_of(own)) is None:
            return result
        indices = followed(own, leader, self._limit)
        self.flips += count_flips(indices, own.indices)
        chosen = torch.from_numpy(indices).reshape(result.indices.shape)
        return type(result)((scores.gather(-1, chosen), chosen))

    def _leader_of(self, own: Ranking) -> Ranking | None:
        """Return, for each row, the nearest one of the TopK that is most like this call."""
        alike = (rankings for key, rankings in self._recorded.items() if key[1:] == _widths(own))
        joined = [Ranking(*map(np.concatenate, zip(*rankings, strict=True))) for rankings in alike]
        if not joined:
            return None
        telling = own.scores[-_TELLING_ROWS:]
        leader = min(joined, key=lambda other: float(_distances(telling, other.scores).amin(1).median()))
        nearest = _distances(own.scores, leader.scores).argmin(1).numpy()
        return Ranking(leader.scores[nearest], leader.indices[nearest])


def _widths(ranking: Ranking) -> tuple[int, int]:
    return ranking.scores.shape[1], ranking.indices.shape[1]


def _distances(rows: Array, others: Array) -> torch.Tensor:
    return torch.cdist(torch.from_numpy(rows), torch.from_numpy(others))
