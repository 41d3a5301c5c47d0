"""The peak memory of genai as SmolLM2 in int4 reads 4,096 tokens, with all logits and with the last ones."""

import sys
import tempfile

from benchmarks.common import Row, table
from benchmarks.large_model import ONNXPASS, usage_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ("--to-functions", "auto", "--fuse", "--quantize", "int4", "--target", "genai")
# genai allocates the cache for `max_length` tokens, which by default is the whole context of 8,192.
_MAX_LENGTHS = {"--last-logits": (4160, 8192), "--no-last-logits": (8192,)}
_READ_PROMPT = """
import json, sys, numpy, onnxruntime_genai as genai
config = genai.Config(sys.argv[1])
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
model = genai.Model(config)
options = genai.GeneratorParams(model)
options.set_search_options(max_length=int(sys.argv[2]))
generator = genai.Generator(model, options)
generator.append_tokens(numpy.random.default_rng(0).integers(100, 40000, 4096, numpy.int32))
generator.generate_next_token()
"""


def rows() -> list[Row]:
    found = []
    for flag, lengths in _MAX_LENGTHS.items():
        with tempfile.TemporaryDirectory() as folder:
            usage_of((*ONNXPASS, "export", MODEL, "-o", folder, *FLAGS, flag))
            for length in lengths:
                usage = usage_of((sys.executable, "-c", _READ_PROMPT, folder, length))
                task = f"A prompt of 4,096 tokens, max_length {length:,}"
                found.append(Row(task, flag, usage.cpu_seconds, usage.peak_mib))
    return found


if __name__ == "__main__":
    print(table(rows()))
