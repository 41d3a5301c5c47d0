"""A model under verification. It is never changed, and a file is held in memory only while it is needed."""

import contextlib
import gc
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxpass import storage
from onnxpass.errors import InputError, one_line
from onnxpass.graph.purity import is_random
from onnxpass.graph.scopes import PATHS, scope_of
from onnxpass.graph.stacked_ports import StackedPorts, unstack_ports
from onnxpass.graph.validity import objection_to
from onnxpass.graph.walking import all_nodes
from onnxpass.lazy import is_older
from onnxpass.measure.compare import default_rtol
from onnxpass.measure.interface import Interface
from onnxpass.measure.run.amplifiers import is_amplifier
from onnxpass.measure.run.flattening import flattened
from onnxpass.measure.run.rounding import has_halves, round_each_op
from onnxpass.measure.run.runtime import ModelOrPath, Runtime, Session
from onnxpass.measure.settings import FilePath
from onnxpass.ops.faulty_kernels import faulty_kernel
from onnxpass.ops.traits import PRODUCTS

_LARGEST_FILE_READ_AGAIN = 1 << 26
# The checker refuses the links of a model cache. Loading has already checked the data files.
_ABOUT_DATA_FILES = re.compile(r"Data of TensorProto|[Ee]xternal|link")
_QUANTIZED = ("DequantizeLinear", "DynamicQuantizeLinear", "GatherBlockQuantized", "MatMulNBits")


class Subject:
    """A model to be run, with the facts about it that verifying needs.

    Attributes:
        objection: Why the ONNX checker rejects it, or None.
        random_ops: The op types of its random ops.
        has_branches: Whether it has an If.
        has_amplifiers: Whether it has an op that can make much of a last bit; see `amplifiers.py`.
        has_rankings: Whether it has a TopK.
        has_halves: Whether it uses float16 or bfloat16.
        faulty_kernels: Its ops that the installed onnxruntime is known to compute wrongly.
        takes_lengths: Whether an attention with a cache takes lengths in place of a mask.
        is_narrow: Whether it is quantized or in half precision, in any part.
        rtol: The tolerance of the narrowest dtype in which it multiplies matrices.
    """

    def __init__(self, source: ModelOrPath, seed: int) -> None:
        if not isinstance(source, ir.Model | str | os.PathLike):
            raise InputError(f"verify takes a path or an onnx_ir.Model, not a {type(source).__name__}")
        self._source = source
        self._seed = seed
        model = source if isinstance(source, ir.Model) else self._load(source)
        self.objection = _objection(source, model)
        if StackedPorts.of(model) is not None:  # It is compared by its former inputs and outputs.
            self._source = model = model.clone()
            unstack_ports(model)
        self.interface = Interface.of(model)
        self.random_ops = {node.op_type for node in all_nodes(model) if is_random(node)}
        self.has_branches = any(node.op_type == "If" for node in all_nodes(model))
        self.takes_lengths = takes_lengths(model)
        kernels = dict.fromkeys(filter(None, map(faulty_kernel, all_nodes(model))))
        self.faulty_kernels = [kernel for kernel in kernels if is_older("onnxruntime", kernel.release)]
        self.has_amplifiers = any(map(is_amplifier, all_nodes(model)))
        self.has_rankings = any(node.op_type == "TopK" for node in all_nodes(model))
        self.rtol = max(map(_working_rtol, all_nodes(model)), default=0.0)
        self.has_halves = has_halves(model)
        self.is_narrow = self.has_halves or any(node.op_type in _QUANTIZED for node in all_nodes(model))

    def _load(self, path: FilePath) -> ir.Model:
        """Read the file. Weights inside it cost three times their size on each read, so they move to disk."""
        model = storage.load(path)
        if Path(path).stat().st_size < _LARGEST_FILE_READ_AGAIN:
            return model
        self._source = Path(tempfile.mkdtemp(prefix="onnxpass-"), "model.onnx")
        weakref.finalize(self, shutil.rmtree, self._source.parent, ignore_errors=True)
        storage.save(model, self._source, external_data=True)
        del model
        gc.collect()
        return storage.load(self._source)

    def open(self, runtime: Runtime) -> contextlib.AbstractContextManager[Session]:
        """Load the model as it is, unless its random ops need seeds or its ops need rounding."""
        if self.random_ops or (self.has_halves and runtime.is_cpu):
            return runtime.open(self.runnable(runtime, keeps_loops=True))
        return runtime.open(self._source)

    def runnable(self, runtime: Runtime, *, keeps_loops: bool = False) -> ir.Model:
        """Return a flattened copy, in which half-precision ops round as written also on this runtime."""
        model = flattened(self._source, self._seed, keeps_loops=keeps_loops)
        for node in all_nodes(model):
            try:
                scope_of(node)
            except InputError:  # Malformed metadata costs the module's name, not the verdict.
                del node.metadata_props[PATHS]
        if self.has_halves and runtime.is_cpu:
            round_each_op(model)
        return model

    def flattened(self) -> ir.Model:
        """Return a copy with its functions inlined and its random ops seeded."""
        return flattened(self._source, self._seed)


def takes_lengths(model: ir.Model) -> bool:
    """Whether an attention with a cache takes lengths in place of a mask, which limits its inputs."""
    return any(node.op_type == "GroupQueryAttention" and any(node.inputs[3:4]) for node in all_nodes(model))


def _working_rtol(node: ir.Node) -> float:
    """Return the tolerance of the narrowest dtype that a product takes, or 0 for another node."""
    if node.op_type not in PRODUCTS:
        return 0.0
    types = (value.dtype for value in node.inputs if value is not None and value.dtype)
    return max((default_rtol(dtype.numpy()) for dtype in types), default=0.0)


def _objection(source: ModelOrPath, model: ir.Model) -> str | None:
    """Return why the ONNX checker rejects the model, or None.

    A file is checked as it is, since loading mends some faults, such as the order of nodes.
    """
    if not isinstance(source, ir.Model):
        try:
            onnx.checker.check_model(os.fspath(source))
        except onnx.checker.ValidationError as error:
            if not _ABOUT_DATA_FILES.search(str(error)):
                return one_line(error, 300)
        else:
            return None
    return objection_to(model, full=False)
