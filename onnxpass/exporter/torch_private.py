"""Every use of PyTorch's private API, so that a new release should break only this file.

pyproject.toml admits no release newer than the tested ones. If one is installed anyway, it gets neither the
shortcuts that lean on torch's internals nor the workarounds for older releases.
"""

import contextlib
import copy
import functools
import itertools
import logging
import operator
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript
import sympy
import torch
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
_OLDEST_TESTED, _NEWEST_TESTED = (2, 13), (2, 14)

_WARNINGS_ABOUT_TORCH_ITSELF = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"The tensor attributes \S*_flat_weights",
    r"The \.grad attribute of a Tensor that is not a leaf",
)
_SYMBOLIC_FILES = {module.__file__ for module in (torch, recording, sym_node, symbolic_shapes)}

_COMPARISONS = {f"__{name.lower()}__": getattr(sympy, name) for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")}
# The tests of sizes that `_noting_branches` saw, by shape environment.
_branches: "weakref.WeakKeyDictionary[Any, dict[tuple[Any, str, int], None]]" = weakref.WeakKeyDictionary()

# Held while anything global is patched, by us or by torch, so that exports in two threads take turns.
patching = threading.RLock()

assume: Callable[[Any], None] = torch._check
is_fake: Callable[[Any], bool] = fake_tensor.is_fake
onnx_dtype: Callable[[torch.dtype], ir.DataType] = _core.torch_dtype_to_onnx_dtype
onnx_tensor: Callable[[torch.Tensor], ir.TensorProtocol] = _core.TorchTensor
without_modes: Any = torch._C.DisableTorchFunction
no_torch_function: Any = torch._C._disabled_torch_function_impl


def _release() -> tuple[int, ...]:
    return tuple(map(int, str(torch.__version__).split(".")[:2]))


def is_tested_release() -> bool:
    """Whether the shortcuts that only save time, such as copying blocks, are known to work on this torch."""
    return _OLDEST_TESTED <= _release() <= _NEWEST_TESTED


def _is_old_release() -> bool:
    """Whether this torch may have the faults of 2.9 that need a workaround."""
    return _release() < _OLDEST_TESTED


def torch_dtype(dtype: ir.DataType) -> torch.dtype:
    return next(theirs for theirs, ours in _core._TORCH_DTYPE_TO_ONNX.items() if ours == dtype)


def without_memory(kind: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """Create an instance of a Tensor subclass that has no storage, and only a `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device="cpu")


def capture(module: torch.nn.Module, args: tuple[Any, ...], shapes: Any, *, strict: bool) -> Any:
    """Run `torch.export.export`, with the settings and patches of torch's own ONNX exporter."""
    strategies = _capture_strategies
    strategy = strategies.TorchExportStrictStrategy if strict else strategies.TorchExportNonStrictStrategy
    masks_as_given = mock.patch.object(
        torch.nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal
    )
    branches_noted = contextlib.nullcontext() if strict else _noting_branches()
    with _exporting(), without_fast_attention(), masks_as_given, branches_noted:
        return strategy()._capture(module, args, {}, shapes)


def user_inputs(program: Any) -> list[Any]:
    """Return the fake tensor, symbolic size or constant for each leaf of the program's arguments."""
    return [node.meta.get("val") for node in user_input_nodes(program)]


def user_input_nodes(program: Any) -> list[torch.fx.Node]:
    """Return the placeholders that are the user's inputs, and not weights or constants."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [node for spec, node in pairs if spec.kind.name == "USER_INPUT"]


def standard_translations(opset: int) -> dict[Any, Callable[..., Any]]:
    """Return onnxscript's or torch's translation of each op, for tensors that are not complex."""
    options = (option for options in _standard_registry(opset).functions.values() for option in options[::-1])
    return {option.fx_target: option.onnx_function for option in options if not option.is_complex}


@functools.cache
def standard_translation(op: Any) -> Callable[..., Any]:
    """Return the standard translation of one op, in the opset that onnxscript's library is written for."""
    return standard_translations(_constants.TORCHLIB_OPSET)[op]


def registry_for(
    opset: int, keeps: Callable[[Any], bool], translations: Mapping[Any, Callable[..., Any]]
) -> Any:
    """Build a registry of the given translations, and of the standard ones whose op `keeps` accepts."""
    registry = copy.copy(_standard_registry(opset))
    registry.functions = {
        name: list(options)
        for name, options in registry.functions.items()
        if keeps(options[0].fx_target) or options[0].fx_target in translations
    }
    with patching, _quiet_registration():
        for op, translation in translations.items():
            registry.register_op(op, translation)
            if isinstance(translation, onnxscript.OnnxFunction):
                count_outputs(translation)
    for options in registry.functions.values():
        # Among several, torch 2.9 would choose by the arguments' types, and could pass over a correction.
        options[:] = {option.is_complex: option for option in options[::-1]}.values()
    return registry


def translated_ops(registry: Any) -> set[Any]:
    return set(_decomp.get_onnx_implemented_overloads(registry))


def pytorch_decompositions() -> Mapping[Any, Callable[..., Any]]:
    return _decomp.create_onnx_friendly_decomposition_table(set())  # type: ignore[no-any-return]


def decompose(program: Any, table: Mapping[Any, Callable[..., Any]]) -> Any:
    """Return the program decomposed by `table`, with explicit type promotion and without assertions."""
    # Otherwise an LSTM is unrolled to find its shapes, which fixes its length. torch 2.9 has no other way.
    loops = getattr(_capture_strategies, "_patch_dynamic_shape_rnn_decompositions", contextlib.nullcontext)
    # torch 2.9 cannot trace the checks of the inputs that it would put into the module.
    unchecked = mock.patch.object(program, "module", functools.partial(program.module, check_guards=False))
    with (
        _exporting(),
        torch.fx.experimental._config.patch(backed_size_oblivious=True),
        loops(program.range_constraints),
        unchecked if _is_old_release() else contextlib.nullcontext(),
    ):
        program = program.run_decompositions(dict(table))
        for module in program.graph_module.modules():
            _promote_types(module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
    return program


def _promote_types(module: torch.fx.GraphModule) -> None:
    """Insert the casts that PyTorch's type promotion implies.

    torch would run every node again for a fake result that it already holds, which is slow and adds guards.
    So only the nodes that have a promotion rule are run.
    """
    promotion = type_promotion.InsertTypePromotion(module)
    promoter = promotion.interpreter
    run_node = promoter.run_node

    def run_if_promoted(node: torch.fx.Node) -> Any:
        is_known = node.op == "call_function" and "val" in node.meta
        if is_known and not type_promotion.get_type_promotion_rule(node, promoter.type_promotion_table):
            return node.meta["val"]
        return run_node(node)

    promoter.run_node = run_if_promoted if is_tested_release() else run_node
    promotion.run()


def translate(program: Any, registry: Any) -> ir.Model:
    """Translate a decomposed program to ONNX with the registry's translations."""
    with _exporting():
        model: ir.Model = _core._exported_program_to_onnx_program(program, registry=registry).model
    for weight in model.graph.initializers.values():
        # torch 2.9 declares a complex weight as pairs of floats, but leaves its tensor complex.
        if isinstance(tensor := weight.const_value, _core.TorchTensor) and tensor.raw.is_complex():
            weight.const_value = onnx_tensor(torch.view_as_real(tensor.raw.resolve_conj()))
    return model


def count_outputs(function: Any) -> None:
    """Tell torch how many outputs an onnxscript function has. It finds none without a return annotation."""
    names = function.opset.domain, function.name
    version = function.opset.version
    if hasattr(_schemas, "op_signature_from_function"):
        signature = _schemas.op_signature_from_function(function, *names, since_version=version)
    else:
        signature = _schemas.OpSignature.from_function(function, *names, opset_version=version)
    signature.outputs = [None] * len(function.to_function_proto().output)
    function._pt_onnx_signature = signature


def emit(node: ir.Node) -> Sequence[ir.Value]:
    """Add a node to the graph that a translation is building, and return its outputs."""
    _core.current_tracer.nodes.append(node)
    return node.outputs


def overload_of(op: Any) -> Any:
    """Return the OpOverload of a `torch.library.custom_op`, of a packet, or of an overload."""
    op = getattr(op, "_opoverload", op)
    return op.default if isinstance(op, torch._ops.OpOverloadPacket) else op


def schema_of(op: Any) -> Any:
    """Return an OpOverload's schema, or None for any other callable."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def edited_arguments(op: Any) -> list[str]:
    """Return the names of the arguments that the op writes to."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def has_fake_kernel(op: Any) -> bool:
    if (definition := torch._library.custom_ops._maybe_get_opdef(op)) is not None:
        return definition._abstract_fn is not None
    return bool(torch._library.utils.has_fake_kernel(op))


def expression(size: Any) -> Any:
    """Return a symbolic size as a sympy expression."""
    return size.node.expr


def size_with(size: Any, example_size: Callable[[int, int], int]) -> Any:
    """Evaluate a symbolic size, with `example_size(hint, index of the symbol)` for each symbol."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    hints = _hints(size.node.shape_env)
    values = {symbol: example_size(int(hint), rank) for rank, (symbol, hint) in enumerate(hints.items())}
    unknown = {symbol: example_size(2, len(values)) for symbol in size.node.expr.free_symbols}
    return size.node.pytype(size.node.expr.subs(unknown | values))


def _hints(environment: Any) -> Any:
    """Return the example's size for each symbol. torch 2.9 has them under another name."""
    is_renamed = hasattr(environment, "backed_var_to_val")
    return environment.backed_var_to_val if is_renamed else environment.var_to_val


def fresh_size() -> Any:
    """Create a symbolic size that depends on data. Only valid during capture."""
    size = torch._guards.detect_fake_mode().shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return size


def bounds(size: Any) -> tuple[int, int | None]:
    """Return the lower and the upper bound of a symbolic size. None means unbounded."""
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return int(max(known.lower, 0)), int(known.upper) if known.upper.is_Integer else None


def assumptions(size: Any) -> list[tuple[Any, str, int]]:
    """Return capture's guards, ranges and runtime asserts, as sympy conditions with their file and line.

    `size` is any symbolic size of that capture.
    """
    environment = size.node.shape_env
    found = [(guard.expr, guard.sloc.framework_loc) for guard in environment.guards]
    found += _range_conditions(environment)
    for check in itertools.chain.from_iterable(environment.deferred_runtime_asserts.values()):
        callers = (
            frame for frame in reversed(check.stack.summary()) if frame.filename not in _SYMBOLIC_FILES
        )
        found.append((check.expr, next(callers, None)))
    return [
        (environment.replace(c), getattr(at, "filename", ""), getattr(at, "lineno", 0)) for c, at in found
    ]


def _range_conditions(environment: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each finite bound of an input's size as a condition, with the frame that set it."""
    for symbol, known in environment.var_to_range.items():
        places = environment.var_to_range_sloc.get(symbol)
        if places is None or symbol not in _hints(environment):
            continue
        if known.lower.is_Integer:
            yield symbol >= known.lower, places.lower.framework_loc
        if known.upper.is_Integer:
            yield symbol <= known.upper, places.upper.framework_loc


def own_expression(size: Any) -> Any:
    """Return a symbolic size's original expression, from before capture found it to equal another."""
    return size.node._expr


def branches(size: Any) -> list[tuple[Any, str, int]]:
    """Return each test of sizes that Python made, as the condition that held, with its file and line.

    Unlike the guards, these include tests that a declared range settled, and those that tied two sizes.
    Strict capture runs no Python, so for it these are the guards.
    """
    environment = size.node.shape_env
    if environment in _branches:
        return list(_branches[environment])
    return [(guard.expr, *_line_of(guard.sloc)) for guard in environment.guards]


def _line_of(place: Any) -> tuple[str, int]:
    """Return the file and line of a guard. Of a line that dynamo traced, torch keeps only text."""
    if found := re.search(r"# ([^#]+):(\d+) in \S+$", place.maybe_user_loc or ""):
        return found[1], int(found[2])
    return getattr(place.framework_loc, "filename", ""), getattr(place.framework_loc, "lineno", 0)


@contextlib.contextmanager
def _noting_branches() -> Iterator[None]:
    """Inside the block, record in `_branches` each test of a symbolic size that Python evaluates."""
    decide = torch.SymBool.__bool__

    def note(environment: Any, condition: Any, outcome: bool) -> None:
        frame = sys._getframe(2)
        while frame.f_back is not None and frame.f_code.co_filename in _SYMBOLIC_FILES:
            frame = frame.f_back
        if not outcome:
            condition = condition.negated if condition.is_Relational else ~condition
        _branches.setdefault(environment, {})[condition, frame.f_code.co_filename, frame.f_lineno] = None

    def deciding(test: Any) -> bool:
        condition = test.node.expr
        outcome: bool = decide(test)
        if condition.free_symbols:
            note(test.node.shape_env, condition, outcome)
        return outcome

    def comparing(compare: Any, relation: Any) -> Any:
        """Wrap a comparison to record tests against 0 and 1, which sympy settles as sizes are positive."""

        def method(size: Any, other: Any) -> Any:
            result = compare(size, other)
            if type(other) is int and other in (0, 1) and expression(size).free_symbols:
                outcome = expression(result) if isinstance(result, torch.SymBool) else sympy.sympify(result)
                if outcome in (sympy.true, sympy.false):
                    note(
                        size.node.shape_env, relation(expression(size), other, evaluate=False), bool(outcome)
                    )
            return result

        return method

    methods = {name: comparing(getattr(torch.SymInt, name), kind) for name, kind in _COMPARISONS.items()}
    with mock.patch.object(torch.SymBool, "__bool__", deciding), mock.patch.multiple(torch.SymInt, **methods):
        yield


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """During capture, compute on fake tensors without recording nodes or assumptions."""
    environment = torch._guards.detect_fake_mode().shape_env
    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        environment.suppress_guards(),
        environment.ignore_fresh_unbacked_symbols(),
    ):
        yield


def edit_count(tensor: torch.Tensor) -> int:
    """Return how often the tensor has been edited in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_capturing() -> bool:
    """Whether this thread is being traced."""
    return proxy_tensor.get_proxy_mode() is not None


class Tracer:
    """The tracer of the running capture: its graph, its module stack, and its map from tensors to nodes."""

    def __init__(self) -> None:
        self._tracer = proxy_tensor.get_proxy_mode().tracer
        self.graph: torch.fx.Graph = self._tracer.graph

    def modules(self) -> Any:
        """Return the stack of the modules being called: a dict whose values are a path and a class."""
        return self._tracer.module_stack

    def module(self) -> tuple[str, type]:
        """Return the path and the class of the innermost module being called."""
        return next(reversed(self._tracer.module_stack.values()))  # type: ignore[no-any-return]

    def source_lines(self) -> str | None:
        """Return the stack trace of the latest node."""
        return next(iter(reversed(self.graph.nodes))).meta.get("stack_trace")  # type: ignore[no-any-return]

    def bind(self, stand_in: torch.Tensor, traced: torch.Tensor) -> None:
        """Trace every later op on `stand_in` as an op on `traced`."""
        if (slot := proxy_tensor.get_proxy_slot(traced, self._tracer, None)) is not None:
            proxy_tensor.set_proxy_slot(stand_in, self._tracer, slot)

    def call(self, op: Any, args: tuple[Any, ...], results: Mapping[Any, torch.Tensor]) -> None:
        """Add a node for an op without running it.

        `results` maps each stand-in to a traced tensor like it.
        """
        tracer = self._tracer

        def node_of(x: Any) -> Any:
            return proxy_tensor.get_proxy_slot(x, tracer).proxy.node if isinstance(x, torch.Tensor) else x

        node = tracer.create_node("call_function", op, torch.fx.node.map_aggregate(args, node_of), {})
        node.meta["val"] = [node_of(like).meta["val"] for like in results.values()]
        for index, stand_in in enumerate(results):
            item = tracer.create_node("call_function", operator.getitem, (node, index), {})
            item.meta["val"] = node.meta["val"][index]
            proxy_tensor.set_proxy_slot(stand_in, tracer, proxy_tensor._ProxyTensor(tracer.proxy(item), None))

    @contextlib.contextmanager
    def placed(self, modules: Any, source_lines: str | None) -> Iterator[None]:
        """Attribute the nodes made inside the block to these modules and source lines."""
        last = next(iter(reversed(self.graph.nodes)))
        stack = self._tracer.module_stack
        self._tracer.module_stack = modules
        try:
            yield
        finally:
            self._tracer.module_stack = stack
        for node in itertools.takewhile(lambda node: node is not last, reversed(self.graph.nodes)):
            node.meta["stack_trace"] = source_lines


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a dense fake tensor with no size that depends on data."""
    if type(tensor) is not fake_tensor.FakeTensor:
        return False
    with without_modes():
        return tensor.layout == torch.strided and not symbolic_shapes.free_unbacked_symbols(tensor.shape)


def fake_like(tensor: Any) -> torch.Tensor:
    """Return a new fake tensor with the same metadata. Unlike `detach`, it costs no symbolic arithmetic."""
    with without_modes(), fake_tensor.in_kernel_invocation_manager(tensor.fake_mode):
        return fake_tensor.FakeTensor(tensor.fake_mode, tensor, tensor.fake_device, requires_grad=False)


def memory_of(tensor: torch.Tensor) -> int:
    """Return an id of the tensor's storage, which its views share."""
    with without_modes():
        return int(tensor.untyped_storage()._cdata)


def has_offset(tensor: torch.Tensor) -> bool:
    """Whether the tensor may start later than its storage does."""
    with without_modes():
        return not symbolic_shapes.statically_known_true(tensor.storage_offset() == 0)


def changes_layout(method: str) -> bool:
    """Whether an in-place method changes the shape or the strides, as `unsqueeze_` does."""
    packet = getattr(torch.ops.aten, method, None) if not method.startswith("_") else None
    overloads = (getattr(packet, name) for name in packet.overloads()) if packet else ()
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def weight_stores(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the dicts of a module's own parameters and buffers, in which capture puts fake ones."""
    return [module._parameters, module._buffers]


def script_constant(value: Any) -> Any:
    """Return the Python value of a TorchScript constant, or a list's items as TorchScript values."""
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
    # With symbolic sizes, filling the cache of fake results costs more than its few hits save.
    speedups = {"fake_tensor_cache_enabled": False} if is_tested_release() else {}
    with (
        patching,
        torch._dynamo.config.patch(speedups),
        mock.patch.object(_flags, "_is_onnx_exporting", True),
        mock.patch.object(symbolic_shapes.ShapeEnv, "cleanup", lambda _: None),
        _with_corrected_lstm() if _is_old_release() else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        for text in _WARNINGS_ABOUT_TORCH_ITSELF:
            warnings.filterwarnings("ignore", text)
        yield


def _with_corrected_lstm() -> Any:
    """Return a patch for torch 2.9, whose decomposition of an LSTM gives the states an axis too many."""
    decompositions = torch._decomp.decompositions
    layer = decompositions.one_layer_lstm

    def corrected(*args: Any, **kwargs: Any) -> Any:
        result, states = layer(*args, **kwargs)
        return result, tuple(state.squeeze(0) if state.ndim == 3 else state for state in states)

    return mock.patch.object(decompositions, "one_layer_lstm", corrected)


@contextlib.contextmanager
def without_fast_attention() -> Iterator[None]:
    """Turn off nn.TransformerEncoder's fused path, which has no translation and zeroes the padding."""
    with patching:
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(before)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Replace nn.Transformer's guess of `is_causal`, a mere speed hint that reads the mask's values."""
    return is_causal is True


@functools.cache
def _standard_registry(opset: int) -> Any:
    with patching, _quiet_registration():
        return _registration.ONNXRegistry.from_torchlib(max(opset, _constants.TORCHLIB_OPSET))


@contextlib.contextmanager
def _quiet_registration() -> Iterator[None]:
    """Silence torch's logs of skipped torchvision ops, ops registered again and missing annotations."""
    with (
        mock.patch.object(logging.getLogger(_registration.__name__), "disabled", True),
        mock.patch.object(logging.getLogger(_schemas.__name__), "disabled", True),
    ):
        yield
