"""NVIDIA's ONNX parser and builder as a judge. They need no GPU, and the engines are never run."""

import collections
import functools
import itertools

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import pytest

trt = pytest.importorskip("tensorrt_rtx", reason="it has no wheel for this platform")

_LAYER_CLASSES = {name[1:-5].upper(): getattr(trt, name) for name in dir(trt) if name.endswith("Layer")}
_LAYER_CLASSES["PARAMETRICRELU"] = trt.IParametricReLULayer


class _Log(trt.ILogger):
    def log(self, severity, message):
        pass


@functools.cache
def _builder():
    log = _Log()
    return trt.Builder(log), log


class Network:
    """A model as the parser reads it. `error` is empty if it does."""

    def __init__(self, model):
        proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
        self._builder, log = _builder()
        self._network = self._builder.create_network(0)
        self._parser = trt.OnnxParser(self._network, log)
        is_parsed = self._parser.parse(proto.SerializeToString())
        errors = (str(self._parser.get_error(index)) for index in range(self._parser.num_errors))
        self.error = "" if is_parsed else next(errors, "rejected")

    def supports(self, op_type):
        return self._parser.supports_operator(op_type)

    def typed_layers(self):
        """Each layer with the name of its kind, and as an object of its own class."""
        layers = (self._network.get_layer(index) for index in range(self._network.num_layers))
        typed = [(trt.ILayer.type.fget(layer).name, layer) for layer in layers]
        for kind, layer in typed:
            layer.__class__ = _LAYER_CLASSES.get(kind.replace("_", ""), trt.ILayer)
        return typed

    def layers(self):
        """Each layer's kind, settings and results. A call may add identities, so those are left out."""
        return collections.Counter(_settings(*pair) for pair in self.typed_layers() if pair[0] != "IDENTITY")

    def wiring(self):
        """The layers in order, each with its settings and where its operands come from."""
        layers = self.typed_layers()
        places = {
            layer.get_output(index).name: (position, index)
            for position, (_, layer) in enumerate(layers)
            for index in range(layer.num_outputs)
        }
        operands = ([layer.get_input(index) for index in range(layer.num_inputs)] for _, layer in layers)
        sources = [[value and places.get(value.name, value.name) for value in row] for row in operands]
        return list(zip(itertools.starmap(_settings, layers), sources, strict=True))

    def output_names(self):
        return [self._network.get_output(index).name for index in range(self._network.num_outputs)]

    def output_shapes(self):
        return [tuple(self._network.get_output(index).shape) for index in range(self._network.num_outputs)]

    def builds(self, feeds=None):
        config, profile = self._builder.create_builder_config(), self._builder.create_optimization_profile()
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        for value in (self._network.get_input(index) for index in range(self._network.num_inputs)):
            if -1 in value.shape:
                profile.set_shape(value.name, *[feeds[value.name].shape] * 3)
        config.add_optimization_profile(profile)
        return self._builder.build_serialized_network(self._network, config) is not None


def _settings(kind, layer):
    own = sorted({*dir(layer)} - {*dir(trt.ILayer)} | {"type"})  # That of an activation or a pool is its own.
    values = ((name, _setting(layer, name)) for name in own if not name.startswith("_"))
    results = (layer.get_output(index) for index in range(layer.num_outputs))
    shapes = tuple(f"{result.dtype}{_setting(result, 'shape')}" for result in results)
    return kind, tuple(pair for pair in values if pair[1] is not None), shapes


def _setting(owner, name):
    try:
        value = getattr(owner, name)
        text = value.tobytes().hex() if isinstance(value, np.ndarray) else str(value)
    except (RuntimeError, ValueError):  # It is not set.
        return None
    if isinstance(value, trt.Permutation):  # What lies past the rank was never written.
        return str([value[axis] for axis in range(len(owner.get_input(0).shape))])
    if isinstance(value, trt.IAttention):
        return f"{value.norm_op} {value.causal}"
    return None if " at 0x" in text else text


def assert_read_as_inlined(model, feeds=None):
    """The parser makes the layers that it makes of the inlined model, and the builder an engine."""
    ours, inlined = Network(model), Network(onnx.inliner.inline_local_functions(ir.to_proto(model)))
    assert (ours.error, inlined.error) == ("", "")
    assert ours.layers() == inlined.layers()
    assert ours.builds(feeds)
