"""Export the core of attention as a TensorRT plugin, and run the contract without a GPU.

The exported model has one bodiless `PagedAttention` node for each layer. onnxruntime runs it here with a
Python op that sees what a plugin would: `q`, `k` and `v` in that order, and that layer's `params`.

Needs torch, onnxruntime and onnxruntime-extensions.
"""

import numpy as np
import onnxruntime
import onnxruntime_extensions as extensions
import torch
from torch import nn

import onnxpass

WIDTH, HEADS = 32, 4


class PagedAttention(nn.Module):
    """The weightless part that the server implements."""

    params: str

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.scale = 0.5 / (1 + layer)
        self.params = f"layer={layer};scale={self.scale}"

    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, scale=self.scale)


class Layer(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.qkv, self.core, self.out = (
            nn.Linear(WIDTH, 3 * WIDTH),
            PagedAttention(layer),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return x + self.out(self.core(q, k, v).transpose(1, 2).flatten(2))


FLOAT = extensions.PyCustomOpDef.dt_float


@extensions.onnx_op(op_type="PagedAttention", inputs=[FLOAT] * 3, outputs=[FLOAT], attrs=["params"])
def paged_attention(q, k, v, params):
    """Stands where the plugin would."""
    fields = dict(field.split("=") for field in params.split(";"))
    scores = q @ k.swapaxes(-1, -2) * float(fields["scale"])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(Layer(0), Layer(1))
    # TensorRT ignores the domain; onnxruntime-extensions looks for its ops in this one.
    plugin = (
        "as-plugin{select=PagedAttention,namespace=serve,version=1,keep_body=false,domain=ai.onnx.contrib}"
    )
    program = onnxpass.export(
        model,
        (torch.randn(2, 5, WIDTH),),
        "model.onnx",
        input_names=["x"],
        dynamic_axes={"x": {0: "batch", 1: "tokens"}},
        export_modules_as_functions={PagedAttention},
        passes=plugin,
    )
    for node in program.model.graph:
        if node.op_type == "PagedAttention":
            print(node.op_type, {name: attribute.value for name, attribute in node.attributes.items()})

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    x = torch.randn(3, 9, WIDTH)
    (result,) = onnxruntime.InferenceSession("model.onnx", options).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(result, model(x).detach().numpy(), atol=1e-5)
    print("With the stand-in for the plugin, the model gives PyTorch's results.")


if __name__ == "__main__":
    main()
