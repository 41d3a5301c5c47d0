"""Code that exports as given nodes: `symbolic` methods, and plugins whose body cannot be traced.

Capture sees one placeholder op with results of the right shapes. It is expanded after translation.

    Quantize.apply(x)   ->   StandIn<key=0>(x)   ->   the nodes that `Quantize.symbolic(g, x)` builds
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.shape_probing import probe
from onnxpass.exporter.functions.markers import DOMAIN, Arguments
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.messages import export_error
from onnxpass.exporter.translate.symbolic_methods import ScriptGraph, ScriptValue, replace_nodes
from onnxpass.graph.names import Names
from onnxpass.graph.walking import nested_graphs

_PLACEHOLDER = "StandIn"
# The whole body of a plugin's function, where the module's own cannot be exported.
OPAQUE = ("onnxpass.opaque", "Opaque")

Expansion = Callable[[ScriptGraph, Sequence[ir.Value], int], Sequence[ir.Value]]


class Placeholders:
    """The placeholder ops of one capture, and how to expand each into ONNX nodes."""

    def __init__(self) -> None:
        self._expansions: list[Expansion] = []

    @contextlib.contextmanager
    def for_symbolic_functions(self) -> Iterator[None]:
        """Inside the block, capture each autograd Function that has a `symbolic` method as a placeholder.

        This patches `forward`, since users often bind `apply` to a name of their own when they import.
        """
        classes = [kind for kind in _subclasses(torch.autograd.Function) if _has_users_symbolic(kind)]
        originals = [(kind, vars(kind).get("forward"), kind.forward) for kind in classes]
        try:
            for kind, _, forward in originals:
                kind.forward = staticmethod(self._symbolic_forward(kind, forward))
            yield
        finally:
            for kind, own, _ in originals:
                if own is None:
                    del kind.forward
                else:
                    kind.forward = own

    def make_opaque(self, module: torch.nn.Module) -> None:
        """Replace the module's `forward` by one that captures as a placeholder. `preserved` undoes it."""
        original = module.forward
        arguments = Arguments(module)
        stores = [
            (store, dict(store)) for inner in module.modules() for store in torch_private.weight_stores(inner)
        ]

        def on_real_weights(*args: Any, **kwargs: Any) -> Any:
            """Run the original `forward`. Return its result, and the arguments that it edited, by index."""
            fakes = [(store, dict(store)) for store, _ in stores]
            try:
                for store, real in stores:
                    store.update(real)
                result = original(*args, **kwargs)
                passed = arguments.tensors(args, kwargs)
                return result, {
                    i: leaf.value for i, leaf in enumerate(passed) if torch_private.edit_count(leaf.value)
                }
            finally:
                for store, fake in fakes:
                    store.update(fake)

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            passed = arguments.tensors(args, kwargs)
            if any(leaf.is_state for leaf in passed):
                raise ExportError("a plugin without an exportable body takes tensors, and no cache object")
            inputs = [*(leaf.value for leaf in passed), *module.parameters(), *module.buffers()]
            like = probe(type(module).__name__, on_real_weights, args, kwargs)
            result, edited = self._placeholder(inputs, like, _opaque_node)
            for place, value in edited.items():
                passed[place].value.copy_(value)
            return result

        module.forward = forward

    def expand(self, model: ir.Model) -> None:
        """Replace each placeholder of the translated model by its nodes."""

        def build(builder: ScriptGraph, node: ir.Node) -> Sequence[ir.Value] | None:
            if (node.domain, node.op_type) != (DOMAIN, _PLACEHOLDER):
                return None
            inputs = [value for value in node.inputs if value is not None]
            return self._expansions[node.attributes["key"].as_int()](builder, inputs, len(node.outputs))

        if self._expansions:
            names = Names.of_values(model)
            for graph in list(nested_graphs(model.graph)):
                replace_nodes(graph, lambda: ScriptGraph(model, model.opset_imports[""], names), build)

    def _symbolic_forward(self, kind: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an autograd Function's `forward` so that capture records a placeholder for it."""
        skipped = 1 if kind.setup_context is torch.autograd.Function.setup_context else 0  # The context.

        @functools.wraps(forward)
        def with_placeholder(*all_args: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                raise ExportError(
                    "a symbolic method cannot be used under strict capture or inside torch.cond"
                )
            args = all_args[skipped:]
            run = functools.partial(forward, *all_args[:skipped])
            passed = [
                leaf for leaf in trees.leaves(args) if isinstance(leaf.value, torch.Tensor | torch.SymInt)
            ]
            if not torch_private.is_capturing():
                return run(*args)
            like, edited = _run_untraced(run, args)
            if like is None or _symbols(like) - _symbols(args):  # The tracer cannot compute such a size.
                like = probe(kind.__name__, run, args, {})

            def expansion(builder: ScriptGraph, values: Sequence[ir.Value], count: int) -> Sequence[ir.Value]:
                given = trees.rebuild(
                    args, {leaf.path: ScriptValue(v) for leaf, v in zip(passed, values, strict=True)}
                )
                try:
                    return builder.run(kind.symbolic, given, count)
                except Exception as error:
                    raise export_error(
                        error, kind.__name__, "built by its symbolic", "fix that method"
                    ) from error

            inputs = [leaf.value for leaf in passed]
            inputs = [
                v if isinstance(v, torch.Tensor) else torch.scalar_tensor(v, dtype=torch.int64)
                for v in inputs
            ]
            result = self._placeholder(inputs, like, expansion)
            if skipped and getattr(all_args[0], "dirty_tensors", None):  # It has marked the copies.
                all_args[0].mark_dirty(*edited.values())
            news = (leaf for leaf in trees.tensors(result) if leaf.path in edited)
            return trees.rebuild(result, {new.path: edited[new.path].copy_(new.value) for new in news})

        return with_placeholder

    def _placeholder(self, inputs: Sequence[torch.Tensor], like: Any, expansion: Expansion) -> Any:
        """Add a placeholder to the captured graph, and return its results, shaped and nested `like` these."""
        results = trees.tensors(like)
        self._expansions.append(expansion)
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{_PLACEHOLDER}",
            inputs,
            {"key": len(self._expansions) - 1},
            dtypes=[leaf.value.dtype for leaf in results],
            shapes=[leaf.value.shape for leaf in results],
        )
        pairs = zip(results, outputs, strict=True)
        return trees.rebuild(like, {leaf.path: _on(output, leaf.value.device) for leaf, output in pairs})


def _opaque_node(builder: ScriptGraph, inputs: Sequence[ir.Value], count: int) -> Sequence[ir.Value]:
    return builder.node(*OPAQUE, inputs, [], count)


def _run_untraced(run: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, dict[trees.Path, torch.Tensor]]:
    """Run on fake copies. Return the result, or None on failure, and the arguments edited and returned.

    Those are keyed by their paths in the result.
    """
    leaves = trees.tensors(args)
    try:
        with torch_private.untraced():
            copies = {leaf.path: leaf.value.clone() for leaf in leaves}
            like = run(*trees.rebuild(args, copies))
    except Exception:  # The user's code may need real tensors, and fail on fake ones in any way.
        return None, {}
    return like, {
        result.path: leaf.value
        for result in trees.tensors(like)
        for leaf in leaves
        if result.value is copies[leaf.path] and torch_private.edit_count(result.value)
    }


def _on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _symbols(tree: Any) -> set[Any]:
    """Return the sympy symbols in the sizes of a tree's tensors and numbers."""
    sizes = [size for leaf in trees.leaves(tree) for size in getattr(leaf.value, "shape", [leaf.value])]
    return {
        s
        for size in sizes
        if isinstance(size, torch.SymInt)
        for s in torch_private.expression(size).free_symbols
    }


def _subclasses(kind: Any) -> list[Any]:
    return list(dict.fromkeys(c for child in kind.__subclasses__() for c in (child, *_subclasses(child))))


def _has_users_symbolic(kind: type) -> bool:
    return callable(getattr(kind, "symbolic", None)) and not kind.__module__.startswith("torch.")
