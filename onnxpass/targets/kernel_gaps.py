"""The ops that onnxruntime runs in older opsets, and for whose newer version it has no kernel.

The table covers the opsets that a pass raises a model to unasked. A test holds it to onnxruntime.
"""

import onnx_ir as ir

from onnxpass.graph.walking import nested_nodes, root_graphs

FIRST_OPSET_WITHOUT_KERNEL = dict.fromkeys(
    """Bernoulli GlobalLpPool MaxRoiPool Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike RoiAlign""".split(),
    22,
)


def kernels_at_risk(model: ir.Model) -> dict[str, int]:
    """The model's ops that have a kernel now and would lose it, each with the opset at which they would."""
    return {
        node.op_type: first
        for root in root_graphs(model)
        for node in nested_nodes(root)
        if not node.domain
        and root.opset_imports.get("", 0) < (first := FIRST_OPSET_WITHOUT_KERNEL.get(node.op_type, 0))
    }
