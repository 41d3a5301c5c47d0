"""Three ways to write a pass. Use them with `onnxpass run model.onnx --load examples/my_pass.py -p NAME`."""

from typing import Annotated

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter

import onnxpass
from onnxpass import passes


class ClampOutputs(passes.Pass):
    """Clamp the MatMul results of some modules, to keep them within float16's range."""

    suffix: Annotated[str, "the end of the modules' paths"]
    limit: Annotated[float, "the largest magnitude"] = 65504.0

    def call(self, model):
        modules = [m for m in onnxpass.module_tree(model).walk() if m.path.endswith(self.suffix)]
        # A node of a shared body belongs to every layer, and needs clamping once.
        matmuls = dict.fromkeys(node for m in modules for node in m.nodes if node.op_type == "MatMul")
        for node in matmuls:
            bounds = [ir.node("Constant", [], {"value_float": b}) for b in (-self.limit, self.limit)]
            clip = ir.node("Clip", [None, *(bound.outputs[0] for bound in bounds)])
            ir.convenience.replace_all_uses_with(node.outputs, clip.outputs, replace_graph_outputs=True)
            clip.replace_input_with(0, node.outputs[0])
            node.append([*bounds, clip])
        return ir.passes.PassResult(model, modified=bool(matmuls))


@passes.as_pass
def soften_masks(model, floor: float = -1e4):
    """Raise the huge negative scalars that attention masks use."""
    changed = False
    for value in model.graph.initializers.values():
        tensor = onnxpass.constant_value(value)
        if (
            tensor is not None
            and tensor.size == 1
            and tensor.dtype == ir.DataType.FLOAT
            and tensor.numpy() < floor
        ):
            value.const_value = ir.tensor(np.full_like(tensor.numpy(), floor))
            changed = True
    return changed


square_by_mul = rewriter.RewriteRule(lambda op, x: op.Pow(x, 2.0), lambda op, x: op.Mul(x, x))
