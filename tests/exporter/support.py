"""Small modules, and onnxruntime as the judge of what was exported."""

import numpy as np
import onnx
import onnxruntime
from torch import nn
from torch.utils._pytree import tree_leaves

import onnxpass


class Net(nn.Module):
    """Runs `body(self, ...)`. The keywords are its members."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def export(module, *args, **options):
    """The exported model, which has passed the ONNX checker."""
    proto = onnxpass.export(module, args, **options).model_proto
    onnx.checker.check_model(proto, full_check=True)
    return proto


def run(proto, *tensors):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, tensors), strict=True)))


def assert_gives(proto, expected, *tensors):
    for actual, eager in zip(run(proto, *tensors), tree_leaves(expected), strict=True):
        np.testing.assert_allclose(actual, eager.detach().numpy(), atol=1e-4, rtol=1e-4, strict=True)


def assert_agrees(proto, module, *tensors):
    assert_gives(proto, module.eval()(*(tensor.clone() for tensor in tensors)), *tensors)


def shapes(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def calls(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


def function_names(proto):
    return sorted(function.name for function in proto.functions)


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def producers(graph, node):
    """For each input of the node, the op that makes it, or its name if none does."""
    made = {output: producer.op_type for producer in graph.node for output in producer.output}
    return [made.get(name, name) for name in node.input]
