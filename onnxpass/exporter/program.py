"""`ONNXProgram`, the result of `onnxpass.export`."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import onnx
import onnx_ir as ir
import torch

from onnxpass import passes, storage
from onnxpass.errors import InputError
from onnxpass.exporter.blocks.unrolling import unroll_program
from onnxpass.exporter.capture.flat_module import as_tensor
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import Example, name_arguments
from onnxpass.exporter.inputs.request import TracedModel
from onnxpass.lazy import require_package
from onnxpass.storage.options import output_file
from onnxpass.tensors.files import FileTensor

Destination = str | os.PathLike[str] | IO[bytes]


class ONNXProgram(torch.onnx.ONNXProgram):  # type: ignore[misc]
    """torch's ONNXProgram, with an `optimize` and a `save` that keep functions.

    Attributes:
        model: The `onnx_ir.Model`.
        capture: How the module was captured: "non-strict", "strict", "torchscript" or "exported-program".
    """

    model: ir.Model

    def __init__(self, traced: TracedModel, example: Example) -> None:
        super().__init__(traced.model, traced.exported_program)
        self.capture = traced.capture
        self._signature = example.signature
        self._paths = [leaf.path for leaf in traced.inputs]
        scalars = (leaf for leaf in example.inputs if isinstance(leaf.value, int | float | str))
        self._constants = {leaf.path: leaf.value for leaf in scalars if leaf not in traced.inputs}

    @property
    def exported_program(self) -> Any:
        """The decomposed ExportedProgram. Copied blocks are expanded on first use, since that is slow."""
        return self._program and unroll_program(self._program)

    @exported_program.setter
    def exported_program(self, program: Any) -> None:
        self._program = program

    @property
    def model_proto(self) -> onnx.ModelProto:
        """The model as a proto with every weight in it, since a proto cannot point at a checkpoint."""
        in_files = {
            v: t for v in self.model.graph.initializers.values() if isinstance(t := v.const_value, FileTensor)
        }
        try:
            for value, tensor in in_files.items():
                value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype)
            return ir.to_proto(self.model)
        finally:
            for value, tensor in in_files.items():
                value.const_value = tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Run the model in onnxruntime, on arguments like the module's."""
        require_package("onnxruntime", extra="verify", purpose="running a model")
        results: Sequence[torch.Tensor] = super().__call__(*self._flatten(args, kwargs))
        return results

    def call_reference(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Run the model in ONNX's reference evaluator, on arguments like the module's."""
        results: Sequence[torch.Tensor] = super().call_reference(*self._flatten(args, kwargs))
        return results

    def optimize(self) -> None:
        """Run onnxpass's optimizer."""
        passes.Optimize()(self.model)
        self.release()

    def save(
        self,
        destination: Destination,
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
        **options: Any,
    ) -> None:
        """Write the model with `onnxpass.save`, which takes the further `options`.

        Weights that are left out become inputs. They go to a file of their own if `external_data` is true, or
        if it is None and one file cannot hold them.
        """
        check_destination(destination, external_data)
        if external_data is not None:
            options["external_data" if external_data else "embed_data"] = True
        with _weights(self.model.graph, included=include_initializers, as_inputs=keep_initializers_as_inputs):
            if isinstance(destination, str | os.PathLike):
                storage.save(self.model, destination, **options)
            else:
                with tempfile.TemporaryDirectory() as folder:
                    options["embed_data"] = True
                    storage.save(self.model, Path(folder, "model.onnx"), **options)
                    destination.write(Path(folder, "model.onnx").read_bytes())

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Turn arguments like the module's into the model's inputs, in order."""
        values = {
            leaf.path: leaf.value for leaf in trees.leaves(name_arguments(self._signature, args, kwargs)[0])
        }
        if missing := [path for path in self._paths if values.get(path) is None]:
            raise InputError(f"the model needs {trees.path_name(missing[0])!r}; pass what the example passed")
        for path, constant in self._constants.items():
            if values.get(path, constant) != constant:
                raise InputError(
                    f"the model has {trees.path_name(path)!r} fixed at {constant!r}; export it again with "
                    "the other value, or give a number a name in input_names"
                )
        return [as_tensor(values[path]) for path in self._paths]


def check_destination(destination: object, external_data: bool | None) -> None:
    """Raise `InputError` unless a model can be saved to this path or file object."""
    if isinstance(destination, str | os.PathLike):
        output_file(destination)
    elif not hasattr(destination, "write") or isinstance(destination, io.TextIOBase):
        raise InputError(f"a model is saved to a path or a file opened with 'wb', not to {destination!r}")
    elif external_data:
        raise InputError("external_data=True needs a path to save to, and not a file object")


@contextlib.contextmanager
def _weights(graph: ir.Graph, *, included: bool, as_inputs: bool) -> Iterator[None]:
    """Inside the block, list the initializers as inputs too, or instead if they are not `included`."""
    inputs = list(graph.inputs)
    weights = list(graph.initializers.values())
    if included and not as_inputs:
        yield
        return
    try:
        graph.inputs.extend([value for value in weights if not value.is_graph_input()])
        if not included:
            graph.initializers.clear()
        yield
    finally:
        graph.inputs.clear()
        graph.inputs.extend(inputs)
        for value in weights:
            graph.initializers.add(value)
