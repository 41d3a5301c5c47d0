"""Letting a causal language model write its own calibration text, by sampling token after token."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.measure.compare import Array
from onnxpass.measure.inputs.data import Data
from onnxpass.measure.inputs.implied import implied_inputs, token_input
from onnxpass.measure.inputs.usage import InputKind, position_counts, usages
from onnxpass.measure.judging import is_logits
from onnxpass.measure.run.pieces import weight_bytes
from onnxpass.measure.run.runtime import Runtime, RuntimeFailure, Session
from onnxpass.measure.settings import Feeds

# Each step copies the whole cache several times, so many short texts are far quicker than a few long ones.
_TEXTS = 48
_TOKENS = 128
# Without a cache, each step runs the whole text again.
_TOKENS_WITHOUT_CACHE = 64
# A model that fails sooner has not just run out of positions.
_FEWEST_TOKENS = 8
# The results of a batch may take this much, or an eighth of the weights' size. A step holds two caches.
_BATCH_BYTES = 96 << 20


class NotCausal(Exception):
    """The model does not predict each token from those before it."""


class TextSampler:
    """Samples text from a model without functions.

    Raises:
        NotCausal: It takes more than tokens and a state, or its first result is no logits.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._usages = usages(model)
        self._state = {u.port.name: u.state.output or "" for u in self._usages if u.state}
        tokens = token_input(self._usages)
        results = [value for value in model.graph.outputs if value.name not in self._state.values()]
        if tokens is None or not results:
            raise NotCausal
        self._tokens = tokens
        self._logits = results[0].name or ""
        sizes = [size if isinstance(size, int) else 0 for size in results[0].shape or ()]
        if not is_logits(self._logits, sizes, [tokens.rows]):
            raise NotCausal

    def sample(
        self,
        runtime: Runtime,
        prompts: Sequence[Sequence[int]],
        seed: int,
        progress: Callable[[float], None],
    ) -> Data:
        """Return texts as samples of token ids. They start with the prompts in turn, and else at random.

        Raises:
            NotCausal: It has no cache, and its logits depend on later tokens.
            RuntimeFailure: It does not run.
        """
        rng = np.random.default_rng(seed)
        length = self._length()
        batches = np.array_split(np.arange(_TEXTS), -(-_TEXTS // self._batch_size(length)))
        texts: list[Array] = []
        with runtime.load(self._model) as session:
            if not self._state and not self._looks_only_back(session):
                raise NotCausal
            for done, rows in enumerate(batches):
                starts = [prompts[row % len(prompts)] if prompts else () for row in rows]
                for batch in self._growing_texts(session, starts, length, rng):
                    progress((done + batch.shape[1] / length) / len(batches))
                texts += list(batch)
        name = self._tokens.port.name
        return Data("the sampled text", ((f"sampled text {n}", {name: t[None]}) for n, t in enumerate(texts)))

    def _length(self) -> int:
        tables = (usage.rows for usage in self._usages if usage.kind is InputKind.POSITIONS and usage.rows)
        return min(
            [_TOKENS if self._state else _TOKENS_WITHOUT_CACHE, *tables, *position_counts(self._model)]
        )

    def _batch_size(self, length: int) -> int:
        if isinstance((self._tokens.port.shape or (1,))[0], int):
            return 1
        size = 4 * (self._tokens.rows or 1) * (1 if self._state else length)
        for usage in self._usages:
            if usage.state:
                sizes = [n if isinstance(n, int) else length for n in (usage.port.shape or ())[1:]]
                size += math.prod(sizes) * int(usage.dtype.itemsize)
        return max(1, max(_BATCH_BYTES, weight_bytes(self._model) // 8) // size)

    def _run(self, session: Session, tokens: Array, state: Feeds, past: int) -> dict[str, Array]:
        feeds = {self._tokens.port.name: tokens.astype(self._tokens.dtype.numpy()), **state}
        return session.run(feeds | implied_inputs(self._usages, feeds, past))

    def _looks_only_back(self, session: Session) -> bool:
        """Whether there are logits for each token, which another last token leaves as they are."""
        texts = np.array([[[4, 5, 6]], [[4, 5, 7]]]) % (self._tokens.rows or 1)
        first, second = (self._run(session, text, {}, 0)[self._logits] for text in texts)
        return first.shape[:-1] == (1, 3) and np.allclose(first[:, :2], second[:, :2], 1e-5, 1e-6)

    def _growing_texts(
        self, session: Session, starts: Sequence[Sequence[int]], length: int, rng: np.random.Generator
    ) -> Iterator[Array]:
        """Yield a batch of texts after each new token."""
        vocabulary = self._tokens.rows or 1
        texts = np.zeros((len(starts), length), np.int64)
        drawn = rng.integers(vocabulary, size=len(starts))
        state: dict[str, Array] = {}
        for position in range(length):
            pairs = zip(starts, drawn, strict=True)
            texts[:, position] = [
                start[position] if position < len(start) else token for start, token in pairs
            ]
            past = position if self._state else 0
            try:
                results = self._run(session, texts[:, past : position + 1], state, past)
            except RuntimeFailure:
                if position < _FEWEST_TOKENS:
                    raise
                return
            yield texts[:, : position + 1]
            state = {name: results[output] for name, output in self._state.items()}
            logits = results[self._logits]
            last = logits.reshape(len(starts), -1, logits.shape[-1])[:, -1, :vocabulary]
            drawn = _drawn(last.astype(np.float32), rng)


def _drawn(logits: Array, rng: np.random.Generator) -> Array:
    """Draw a token from each row's distribution."""
    sums = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1, dtype=np.float64)
    return np.asarray((sums < rng.random((len(sums), 1)) * sums[:, -1:]).sum(1))
