"""Every use of PyTorch's private API, so that a new release should break only this file."""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor, recording, sym_node, symbolic_shapes
from torch.onnx._internal.exporter import (
    _capture_strategies,
    _constants,
    _core,
    _decomp,
    _flags,
    _fx_passes,
    _registration,
    _schemas,
)
from torch.onnx._internal.fx.passes import type_promotion

DEFAULT_OPSET: int = torch.onnx._constants.ONNX_DEFAULT_OPSET

_WARNINGS_ABOUT_TORCH_ITSELF = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"The tensor attributes \S*_flat_weights",
    r"The \.grad attribute of a Tensor that is not a leaf",
)
_SYMBOLIC_FILES = {module.__file__ for module in (torch, recording, sym_node, symbolic_shapes)}

assume: Callable[[Any], None] = torch._check
is_fake: Callable[[Any], bool] = fake_tensor.is_fake
onnx_dtype: Callable[[torch.dtype], ir.DataType] = _core.torch_dtype_to_onnx_dtype
onnx_tensor: Callable[[torch.Tensor], ir.TensorProtocol] = _core.TorchTensor


def capture(module: torch.nn.Module, args: tuple[Any, ...], shapes: Any, *, strict: bool) -> Any:
    """`torch.export.export`, with the settings and patches of torch's own ONNX exporter."""
    strategies = _capture_strategies
    strategy = strategies.TorchExportStrictStrategy if strict else strategies.TorchExportNonStrictStrategy
    masks_as_given = mock.patch.object(
        torch.nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal
    )
    with _exporting(), without_fast_attention(), masks_as_given:
        return strategy()._capture(module, args, {}, shapes)


def user_inputs(program: Any) -> list[Any]:
    """The fake tensor, symbolic size or constant for each leaf of the program's arguments."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [node.meta.get("val") for spec, node in pairs if spec.kind.name == "USER_INPUT"]


def standard_translations(opset: int) -> dict[Any, Callable[..., Any]]:
    """onnxscript's and torch's translation of each op, for real tensors."""
    options = (option for options in _standard_registry(opset).functions.values() for option in options[::-1])
    return {option.fx_target: option.onnx_function for option in options if not option.is_complex}


def registry_for(
    opset: int, keeps: Callable[[Any], bool], translations: Mapping[Any, Callable[..., Any]]
) -> Any:
    """The standard translations of the ops that `keeps` accepts, with the given ones in front."""
    registry = copy.copy(_standard_registry(opset))
    registry.functions = {
        name: list(options)
        for name, options in registry.functions.items()
        if keeps(options[0].fx_target) or options[0].fx_target in translations
    }
    with _quiet_registration():
        for op, translation in translations.items():
            registry.register_op(op, translation)
            if isinstance(translation, onnxscript.OnnxFunction):
                count_outputs(translation)
    return registry


def translated_ops(registry: Any) -> set[Any]:
    return set(_decomp.get_onnx_implemented_overloads(registry))


def pytorch_decompositions() -> Mapping[Any, Callable[..., Any]]:
    return _decomp.create_onnx_friendly_decomposition_table(set())  # type: ignore[no-any-return]


def decompose(program: Any, registry: Any, decompose_with: Callable[[Any], Any]) -> Any:
    """The program as `decompose_with` rewrites it, with explicit type promotion and without assertions."""
    promoter = type_promotion._TypePromotionInterpreter
    run_node = promoter.run_node

    def run_if_promoted(self: Any, node: torch.fx.Node) -> Any:
        """torch runs every node once more, only to get fake results that the nodes already hold."""
        is_known = node.op == "call_function" and "val" in node.meta
        if is_known and not type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
            return node.meta["val"]
        return run_node(self, node)

    with (
        _exporting(),
        mock.patch.object(promoter, "run_node", run_if_promoted),
        mock.patch.object(_fx_passes, "decompose_with_registry", lambda given, _: decompose_with(given)),
        # Otherwise an LSTM is unrolled to find its shapes, which fixes its length.
        _capture_strategies._patch_dynamic_shape_rnn_decompositions(program.range_constraints),
    ):
        return _core._prepare_exported_program_for_export(program, registry=registry)


def without_fake_cache() -> Any:
    """With symbolic sizes, filling the cache of fake results costs more than its few hits save."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


def trace_on_fakes(call: Callable[..., Any], operands: Sequence[Any], result: Any, table: Any) -> Any:
    """The fx graph of what `call` does to fake operands, decomposed by `table`."""
    with torch._guards.detect_fake_mode([operands, result]), enable_python_dispatcher():
        # Each operand needs an identity of its own, and nodes may share their fake results.
        operands = [value.detach() if isinstance(value, torch.Tensor) else value for value in operands]
        return proxy_tensor.make_fx(call, table)(*operands).graph


def translate(program: Any, registry: Any) -> ir.Model:
    with _exporting():
        model: ir.Model = _core._exported_program_to_onnx_program(program, registry=registry).model
    return model


def count_outputs(function: Any) -> None:
    """torch takes an onnxscript function without a return annotation to have no outputs, and drops them."""
    signature = _schemas.op_signature_from_function(
        function, function.function_ir.domain, function.name, since_version=function.opset.version
    )
    signature.outputs = [None] * len(function.function_ir.outputs)
    function._pt_onnx_signature = signature


def emit(node: ir.Node) -> Sequence[ir.Value]:
    """From a translation: add a node to the graph being built."""
    _core.current_tracer.nodes.append(node)
    return node.outputs


def overload_of(op: Any) -> Any:
    """The OpOverload of a `torch.library.custom_op`, of a packet, or of an overload."""
    op = getattr(op, "_opoverload", op)
    return op.default if isinstance(op, torch._ops.OpOverloadPacket) else op


def schema_of(op: Any) -> Any:
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def has_fake_kernel(op: Any) -> bool:
    if (definition := torch._library.custom_ops._maybe_get_opdef(op)) is not None:
        return definition._abstract_fn is not None
    return bool(torch._library.utils.has_fake_kernel(op))


def expression(size: Any) -> Any:
    """A symbolic size as a sympy expression."""
    return size.node.expr


def size_with(size: Any, example_size: Callable[[int, int], int]) -> Any:
    """Evaluate a symbolic size, with `example_size(hint, index of the symbol)` for each symbol."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    hints = size.node.shape_env.backed_var_to_val
    values = {symbol: example_size(int(hint), rank) for rank, (symbol, hint) in enumerate(hints.items())}
    unknown = {symbol: example_size(2, len(values)) for symbol in size.node.expr.free_symbols}
    return size.node.pytype(size.node.expr.subs(unknown | values))


def fresh_size() -> Any:
    """During capture: a size that depends on data."""
    size = torch._guards.detect_fake_mode().shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return size


def bounds(size: Any) -> tuple[int, int | None]:
    """The lower and upper bound of a symbolic size."""
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return int(max(known.lower, 0)), int(known.upper) if known.upper.is_Integer else None


def assumptions(size: Any) -> list[tuple[Any, str, int]]:
    """Capture's guards, ranges and runtime asserts, as sympy conditions with their file and line."""
    environment = size.node.shape_env
    found = [(guard.expr, guard.sloc.framework_loc) for guard in environment.guards]
    for symbol, known in environment.var_to_range.items():
        places = environment.var_to_range_sloc.get(symbol)
        if places is not None and symbol in environment.backed_var_to_val:
            found += [(symbol >= known.lower, places.lower.framework_loc)] if known.lower.is_Integer else []
            found += [(symbol <= known.upper, places.upper.framework_loc)] if known.upper.is_Integer else []
    for check in (check for checks in environment.deferred_runtime_asserts.values() for check in checks):
        callers = (
            frame for frame in reversed(check.stack.summary()) if frame.filename not in _SYMBOLIC_FILES
        )
        found.append((check.expr, next(callers, None)))
    return [
        (environment.replace(c), getattr(at, "filename", ""), getattr(at, "lineno", 0)) for c, at in found
    ]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """During capture: compute on fake tensors without recording nodes or assumptions."""
    environment = torch._guards.detect_fake_mode().shape_env
    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        environment.suppress_guards(),
        environment.ignore_fresh_unbacked_symbols(),
    ):
        yield


def edit_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_capturing() -> bool:
    """Whether this thread is being traced."""
    return proxy_tensor.get_proxy_mode() is not None


def weight_stores(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which capture swaps the module's own weights for fake ones."""
    return [module._parameters, module._buffers]


def script_constant(value: Any) -> Any:
    """The Python value of a TorchScript constant, and a list's items as TorchScript values."""
    helper = torch.onnx.symbolic_helper
    if helper._is_none(value):
        return None
    if helper._is_packed_list(value):
        return helper._unpack_list(value)
    constant = helper._maybe_get_const(value, "t") if value.node().kind() == "onnx::Constant" else value
    if isinstance(constant, torch.Tensor):
        return constant.tolist()
    return value.toIValue() if value.node().kind() == "prim::Constant" else constant


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Set `torch.onnx.is_in_onnx_export`, and keep the stacks that say where each assumption was made."""
    with (
        mock.patch.object(_flags, "_is_onnx_exporting", True),
        mock.patch.object(symbolic_shapes.ShapeEnv, "cleanup", lambda _: None),
        warnings.catch_warnings(),
    ):
        for text in _WARNINGS_ABOUT_TORCH_ITSELF:
            warnings.filterwarnings("ignore", text)
        yield


def without_fast_attention() -> Any:
    """The fused path of nn.TransformerEncoder has no translation, and it zeroes the padded positions."""
    return mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """nn.Transformer would read its mask's values to guess `is_causal`, which is only a hint for speed."""
    return is_causal is True


@functools.cache
def _standard_registry(opset: int) -> Any:
    with _quiet_registration():
        return _registration.ONNXRegistry.from_torchlib(max(opset, _constants.TORCHLIB_OPSET))


def _quiet_registration() -> Any:
    """It warns of every torchvision op that it skips, and of every op that is registered again."""
    return mock.patch.object(logging.getLogger(_registration.__name__), "disabled", True)
