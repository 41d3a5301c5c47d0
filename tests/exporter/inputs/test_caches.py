import pytest
import torch
import transformers

import onnxpass
from tests.exporter.support import assert_gives, calls, function_names

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")

LAYERS = 2


def example(batch, new, past):
    pairs = [tuple(torch.randn(2, batch, 1, past, 8)) for _ in range(LAYERS)]
    mask = torch.ones(batch, past + new, dtype=torch.long)
    return torch.randint(50, (batch, new)), mask, pairs


def test_a_cache_object_goes_in_and_out_and_the_layers_share_a_body():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    module = transformers.LlamaForCausalLM(config).eval()
    ids, mask, pairs = example(1, 1, 4)
    cache = transformers.DynamicCache(pairs)
    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    proto = onnxpass.export(
        module,
        kwargs={"past_key_values": cache, "input_ids": ids, "attention_mask": mask},
        dynamic_shapes=axes | {"past_key_values": {0: "batch", 2: "past"}},
        export_modules_as_functions={"DecoderLayer"},
        verify=True,
    ).model_proto
    assert cache.get_seq_length() == 4
    assert function_names(proto) == ["LlamaDecoderLayer"]
    inputs, outputs = ([value.name for value in values] for values in (proto.graph.input, proto.graph.output))
    for layer, call in enumerate(calls(proto.graph, "LlamaDecoderLayer")):
        assert [name for name in call.input if name in inputs] == inputs[2 + 2 * layer : 4 + 2 * layer]
        assert list(call.output[1:]) == outputs[1 + 2 * layer : 3 + 2 * layer]
    assert not any(name.startswith("size") for name in proto.functions[0].input)

    for sizes in (2, 5, 0), (3, 1, 6):
        ids, mask, pairs = example(*sizes)
        result = module(ids, mask, past_key_values=transformers.DynamicCache(pairs))
        expected = result.logits, [(layer.keys, layer.values) for layer in result.past_key_values.layers]
        assert_gives(proto, expected, ids, mask, *(tensor for pair in pairs for tensor in pair))
