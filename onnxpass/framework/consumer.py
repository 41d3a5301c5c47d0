"""The base class of a target: all that is known of one program that loads models."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import onnx_ir as ir

from onnxpass.framework.export_folder import ExportFolder
from onnxpass.graph.calls import bodiless_ops
from onnxpass.graph.walking import all_nodes, describe, qualified_op

# Features of an `OpForm`.
IN_SUBGRAPH = "a place in a Loop, Scan or If"
BIAS_ON_ONE_AXIS = "a bias, in a convolution along one axis"
IN_INTEGER_ENCODER = "a place between integer products, in a model without state"
SOFT_CAP = "a soft cap"
UNEQUAL_BRANCHES = "branches of unequal shapes"

_T = ir.DataType
_FLOAT8 = (_T.FLOAT8E4M3FN, _T.FLOAT8E5M2)


class OpForm(NamedTuple):
    """An op that a pass is about to make, as it is put to `Consumer.objection`.

    Attributes:
        op_type: Such as "Attention", or with its domain "com.microsoft.MatMulNBits".
        dtype: The type that it will compute in, if that is known.
        head_sizes: For attention, the sizes of a query's head and of a value's. None is a dynamic size.
        features: What is unusual about it, such as "a soft cap".
    """

    op_type: str
    dtype: ir.DataType | None = None
    head_sizes: tuple[int | None, ...] = ()
    features: Collection[str] = ()


class Faults(NamedTuple):
    """What is wrong with a model for a consumer, one line for each fault.

    Attributes:
        misread: What it would get wrong without an error. The `target` pass refuses the model.
        rejected: What it would itself reject. The pass warns of that.
    """

    misread: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A program that loads models, and that `--target` can name. Subclass it to add one.

    The defaults describe a consumer that runs all of standard ONNX and nothing else. Passes read the
    attributes and call the methods, and never look at the name.

    Attributes:
        name: What `--target` calls it. By default the class's name in lower case.
        default_version: The version to write for if the user gives none. None if no fact depends on one.
        oldest_version: The oldest that the facts cover. An older one is refused.
        version: That of this instance, as (major, minor).
        rejected_ops: The ops that it lacks: "Erf", "com.microsoft.MoE".
        domains: The custom domains whose ops it runs.
        opset_gaps: For ops that it runs only in older opsets, the first opset in which it does not.
        folder: Lays out and completes the folder that `export` writes.
        extra_fusions: What `fuse` does beyond the standard ops. `OnnxRuntime` lists the choices.
        shares_cache: It keeps past and present keys and values in one buffer.
        merges_heads: Its Attention and RotaryEmbedding take `[batch, positions, heads * size]` too.
        zeroes_hidden_rows: Its Attention gives zeros for a row that the mask hides wholly.
        attention_takes_cache: Its Attention can extend the cache.
        takes_data_dependent_shapes: Otherwise an export runs every expert of a mixture on every token.
        int4_blocks: The sizes of a block of int4 weights that it takes, the best first.
        needs_whole_blocks: A quantized axis must be a multiple of the block size.
        code_dtypes: The dtypes of weights that its DequantizeLinear runs well.
        takes_zero_points: Its DequantizeLinear takes zero points other than 0.
        folds_cast_codes: It computes `Cast(codes) * scales` once, on loading, also from float8.
        activation_types: The values of `--activations` that it can run.
        tries_dynamic_activations: Unless the user says otherwise, an int8 model without state gets dynamic
            activations, if a trial shows that they keep it close.
        fuses_quantizers: It makes integer kernels of signed QuantizeLinear and DequantizeLinear on the
            operands of products and convolutions. Otherwise it gets unsigned activations, MatMulInteger, and
            a quantizer on each convolution's result too.
        saturates_pairs: Its integer kernels may add two products in 16 bits, as on x86 without VNNI.
        dequantizes_on_each_run: Unless it fuses a weight's DequantizeLinear with a MatMul.
        table_note: What to tell a user whose embedding table was quantized.
        fuses_float16_wrongly: It has onnxruntime's optimizer, which breaks some products in float16.
        prefers_scan: `roll` may make a Scan, and not only a Loop.
        needs_fixed_loops: The sizes inside a loop must not depend on the iteration.
        flattens_references: After `adapt`, no function hands an attribute on to another.

    Example:
        class Pocket(Consumer):
            rejected_ops = {"Erf", "Gelu"}

        onnxpass.Pipeline("fuse,target{pocket}")(model)
    """

    name: ClassVar[str] = "standard ONNX"
    default_version: ClassVar[tuple[int, int] | None] = None
    oldest_version: ClassVar[tuple[int, int]] = (0, 0)
    version: tuple[int, int] = (0, 0)

    rejected_ops: ClassVar[Collection[str]] = ()
    domains: ClassVar[Collection[str]] = ()
    opset_gaps: ClassVar[Mapping[str, int]] = {}
    folder: ClassVar[type[ExportFolder]] = ExportFolder

    extra_fusions: ClassVar[Collection[str]] = ()
    shares_cache: ClassVar[bool] = False
    merges_heads: ClassVar[bool] = True
    zeroes_hidden_rows: ClassVar[bool] = True
    attention_takes_cache: ClassVar[bool] = True
    takes_data_dependent_shapes: ClassVar[bool] = True

    int4_blocks: ClassVar[Sequence[int]] = (32,)
    needs_whole_blocks: ClassVar[bool] = False
    code_dtypes: ClassVar[Collection[ir.DataType]] = (_T.INT4, _T.INT8, _T.FLOAT4E2M1, *_FLOAT8)
    takes_zero_points: ClassVar[bool] = True
    folds_cast_codes: ClassVar[bool] = False
    activation_types: ClassVar[Collection[str]] = ("int8", "fp8", "dynamic")
    tries_dynamic_activations: ClassVar[bool] = False
    fuses_quantizers: ClassVar[bool] = False
    saturates_pairs: ClassVar[bool] = True
    dequantizes_on_each_run: ClassVar[bool] = False
    table_note: ClassVar[str | None] = None
    fuses_float16_wrongly: ClassVar[bool] = False

    prefers_scan: ClassVar[bool] = True
    needs_fixed_loops: ClassVar[bool] = False

    flattens_references: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def objection(self, form: OpForm) -> str | None:
        """Return why a pass should not make this op, or None if it may."""
        domain = form.op_type.rpartition(".")[0]
        if form.op_type in self.rejected_ops or (domain and domain not in self.domains):
            return f"{self.name} has no {form.op_type}"
        return None

    def takes(self, op_type: str) -> bool:
        """Whether a pass may make this op in its usual form."""
        return self.objection(OpForm(op_type)) is None

    def expands_int8(self, model: ir.Model) -> bool:
        """Whether it is to cast this model's int8 weights to floats on loading, with one scale a row."""
        return False

    def adapt(self, model: ir.Model) -> Iterable[str]:
        """Rename, split or inline functions, and give a line for each change.

        This runs under the proof, so it may move nodes but not change them.
        """
        return ()

    def rules(self) -> Sequence[Any]:
        """Return the rules, made with `rewrite.rule`, that replace what it would reject or misread."""
        return ()

    def faults(self, model: ir.Model) -> Faults:
        """Return what is still wrong with the model after `adapt` and the rules."""
        return Faults(rejected=tuple(self._missing_ops(model)))

    def notes(self, model: ir.Model) -> Iterable[str]:
        """Return what the user should know of how it runs the finished model."""
        return ()

    def function_warnings(self, function: ir.Function, model: ir.Model) -> Iterable[str]:
        """Return warnings about a function that `to-functions` has just made."""
        return ()

    def _missing_ops(self, model: ir.Model) -> Iterator[str]:
        first_nodes: dict[str, ir.Node] = {}
        for node in all_nodes(model) if self.rejected_ops else ():
            first_nodes.setdefault(qualified_op(node), node)
        for op_type, node in first_nodes.items():
            if op_type in self.rejected_ops:
                yield f"{self.name} rejects {op_type}: {describe(node)}"
        for domain, op_type in bodiless_ops(model):
            if domain not in self.domains:
                yield f"{domain}.{op_type} has no body, so {self.name} needs a custom op or extension for it"
