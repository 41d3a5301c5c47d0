"""onnxruntime as a target. The facts are those of its CPU provider."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer, Faults, OpForm
from onnxpass.graph.walking import all_nodes, describe
from onnxpass.ops.faulty_kernels import FAULTY_KERNELS, FaultyKernel, faulty_kernel
from onnxpass.targets.function_fixes import give_unique_names, separate_outputs

# The version that the tests run on. A change here may change the file that a command writes.
DEFAULT_VERSION = (1, 32)
# The ops that lose their kernel at opset 22. This covers the opsets that a pass raises a model to unasked.
_WITHOUT_KERNEL_AT_22 = """Bernoulli GlobalLpPool MaxRoiPool Multinomial RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike RoiAlign""".split()
_RECENT_KERNELS = [
    f"com.microsoft.{op}"
    for op in ("CausalConvWithState", "LinearAttention", "LinearAttentionGate", "MoE", "QMoE")
]
_FIRST_TESTED_WITH_THEM = (1, 32)


class OnnxRuntime(Consumer):
    """The target `onnxruntime`. Subclass it for a program that is built on onnxruntime."""

    default_version = DEFAULT_VERSION
    oldest_version = (1, 23)
    domains: ClassVar[Collection[str]] = ("", "com.microsoft")
    opset_gaps = dict.fromkeys(_WITHOUT_KERNEL_AT_22, 22)
    # "grouped-query-attention" and "masked-grouped-query-attention" narrow the inputs that a model accepts.
    extra_fusions: ClassVar[Collection[str]] = (
        "skip-kept-apart",
        "rotary-in-attention",
        "packed-projections",
        "skip-norm",
        "linear-attention",
        "causal-convolution",
        "plain-softplus",
        "linear-attention-gates",
    )
    fuses_float16_wrongly = True
    # It has no kernel for float4, and dequantizes float8 on each run, in 20 times the product's time.
    code_dtypes = (ir.DataType.INT4, ir.DataType.INT8)
    folds_cast_codes = True
    dequantizes_on_each_run = True

    def objection(self, form: OpForm) -> str | None:
        for kernel in self._faulty_kernels():
            if kernel.op_type == form.op_type and kernel.feature in (None, *form.features):
                return f"it needs onnxruntime {kernel.release}, and the target's version is older"
        if form.op_type in _RECENT_KERNELS and self.version < _FIRST_TESTED_WITH_THEM:
            return "its kernel is tested from onnxruntime 1.32 on, and the target's is older"
        return super().objection(form)

    def adapt(self, model: ir.Model) -> Iterator[str]:
        yield from give_unique_names(model, avoid_standard_ops=False)
        yield from separate_outputs(model)

    def rules(self) -> Sequence[Any]:
        """Decompose the ops whose kernel this version gets wrong."""
        from onnxpass.targets.decomposing import Decomposing  # Every pass imports this module.

        faulty = self._faulty_kernels()
        op_types = [kernel.op_type for kernel in faulty]
        return [Decomposing(op_types, lambda node: faulty_kernel(node) in faulty)] if faulty else []

    def faults(self, model: ir.Model) -> Faults:
        faulty = self._faulty_kernels()
        misread: dict[FaultyKernel, str] = {}
        for node in all_nodes(model) if faulty else ():
            kernel = faulty_kernel(node)
            if kernel is not None and kernel in faulty:
                line = f"onnxruntime before {kernel.release} gets {kernel.label} wrong: {describe(node)}"
                misread.setdefault(kernel, line)
        return super().faults(model)._replace(misread=tuple(misread.values()))

    def _faulty_kernels(self) -> list[FaultyKernel]:
        return [kernel for kernel in FAULTY_KERNELS if self.version < kernel.fixed_in]
