"""The tables of corrections and translations, and the decorators that fill them."""

import collections
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import onnxscript
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.translate.operators.allowed import is_allowed

aten: Any = torch.ops.aten
op: Any = onnxscript.opset18

Function = Callable[..., Any]
Condition = Callable[[Any], Any]
_F = TypeVar("_F", bound=Function)


class _Correction(NamedTuple):
    """A rewrite, and the condition on a call under which it applies."""

    when: Condition
    rewrite: Function | None  # None stands for PyTorch's decomposition.


_corrections: dict[Any, list[_Correction]] = collections.defaultdict(list)
_translations: dict[Any, Function] = {}


def corrects(*ops: Any, when: Condition = lambda call: True) -> Callable[[_F], _F]:
    """Register a function that computes the ops from other PyTorch ops, without editing a tensor.

    The function gets all of the schema's arguments by position. `when` gets them as attributes, and also the
    first as `x`, the `op`, `opset` and `in_training`. A function may call its own op, if that fails `when`.
    """

    def register(rewrite: _F) -> _F:
        for target in ops:
            _corrections[target].append(_Correction(when, rewrite))
        return rewrite

    return register


def corrects_each(*ops: Any, when: Condition = lambda call: True) -> Callable[[_F], _F]:
    """Register like `corrects` a function that takes the op, its first argument, and the rest by name."""

    def register(rewrite: _F) -> _F:
        for target in ops:
            corrects(target, when=when)(functools.partial(_with_keywords, rewrite, target))
        return rewrite

    return register


def decomposes(*ops: Any, when: Condition) -> None:
    """Use PyTorch's decomposition for these calls of an op that has a translation."""
    for target in ops:
        _corrections[target].append(_Correction(when, None))


def refuses(*ops: Any, when: Condition, because: str, way_out: str) -> None:
    """Make the export fail for these calls, with this reason and advice."""

    @corrects(*ops, when=when)
    def refuse(*_: Any) -> None:
        raise ExportError(because, way_out=way_out)


def translates(*ops: Any) -> Callable[[_F], _F]:
    """Register a function that builds ONNX nodes. Its first argument is the translation that it replaces."""

    def register(translation: _F) -> _F:
        _translations.update(dict.fromkeys(ops, translation))
        return translation

    return register


def is_same(size: Any, other: Any) -> bool:
    """Whether the sizes are always equal. Unlike `==`, this never narrows a dynamic axis."""
    return bool(statically_known_true(size == other))


def is_same_shape(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(shape) == len(other) and all(map(is_same, shape, other))


class Operators:
    """The translations and decompositions of one export.

    Attributes:
        registry: torch's registry of translations.
        translated: The ops in that registry.
        decompositions: For every other op, and for each with a correction, what rewrites a call of it.
    """

    def __init__(self, opset: int, custom: Mapping[Any, Function], *, in_training: bool = False) -> None:
        self._opset = opset
        self._in_training = in_training
        standard = torch_private.standard_translations(opset)
        ours = {target: _bound(own, standard.get(target)) for target, own in _translations.items()}
        self.registry = torch_private.registry_for(opset, is_allowed, {**ours, **custom})
        self.translated = torch_private.translated_ops(self.registry)
        self._corrections = {target: c for target, c in _corrections.items() if target not in custom}
        self._pytorch = torch_private.pytorch_decompositions()
        self.decompositions = {t: f for t, f in self._pytorch.items() if t not in self.translated}
        self.decompositions |= {t: functools.partial(self._decompose, t) for t in self._corrections}

    def correction(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function | None:
        """Return the rewrite of the first correction that applies to this call, or None.

        It takes the same arguments.
        """
        if target not in self._corrections:
            return None
        named = _bind(target, args, kwargs)
        call = types.SimpleNamespace(op=target, opset=self._opset, in_training=self._in_training)
        vars(call).update(named, x=next(iter(named.values())))
        found = next((c for c in self._corrections[target] if c.when(call)), None)
        if found is None:
            return None
        rewrite = found.rewrite
        if rewrite is None:
            return self._pytorch[target]
        return lambda *args, **kwargs: rewrite(*_bind(target, args, kwargs).values())

    def _decompose(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Rewrite one call, or return NotImplemented, which tells torch to keep it."""
        otherwise = None if target in self.translated else self._pytorch.get(target)
        rewrite = self.correction(target, args, kwargs) or otherwise
        return NotImplemented if rewrite is None else rewrite(*args, **kwargs)


def _bind(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of the op's schema by name, with the defaults."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(torch_private.schema_of(target).arguments)
    }


def _with_keywords(rewrite: Function, target: Any, x: Any, *args: Any) -> Any:
    names = [argument.name for argument in torch_private.schema_of(target).arguments[1:]]
    return rewrite(target, x, **dict(zip(names, args, strict=True)))


def _bound(translation: Function, standard: Function | None) -> Function:
    return lambda *args, **kwargs: translation(standard, *args, **kwargs)
