"""Greedy generation in onnxruntime, from the folder that `onnxpass export` wrote.

    python examples/generate.py smol/ "The capital of France is" "Once upon a time"

With no arguments it exports a tiny random model, and compares its tokens with those of `model.generate`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import transformers


class Part:
    """One ONNX file. It picks its own inputs from those that it is given."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)

    def __call__(self, **arrays):
        feeds = {port.name: arrays[port.name] for port in self.session.get_inputs()}
        names = [port.name for port in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feeds), strict=True))

    def first_state(self, rows):
        """Zeros for state of any kind. An axis that grows with the text starts empty."""
        dtypes = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        return {
            port.name: np.zeros(
                [rows, *(size if isinstance(size, int) else 0 for size in port.shape[1:])], dtypes[port.type]
            )
            for port in self.session.get_inputs()
            if port.name.startswith("past_key_values")
        }


def as_past(outputs):
    return {k.replace("present", "past_key_values"): v for k, v in outputs.items() if k.startswith("present")}


def causal_steps(folder, input_ids, attention_mask):
    """Yield each step's logits, and take the chosen tokens. The prompts are padded on the left."""
    model = Part(Path(folder, "model.onnx"))
    past = model.first_state(len(input_ids))
    while True:
        positions = np.maximum(attention_mask.cumsum(1) - 1, 0)[:, -input_ids.shape[1] :]
        outputs = model(input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, **past)
        input_ids = yield outputs["logits"][:, -1]
        past, attention_mask = as_past(outputs), np.hstack([attention_mask, np.ones_like(input_ids)])


def encoder_decoder_steps(folder, start_ids, **inputs):
    """The same for T5, BART or Whisper. `inputs` are the encoder's, and `start_ids` the decoder's prompt."""
    encoder, merged = Part(Path(folder, "encoder_model.onnx")), Path(folder, "decoder_model_merged.onnx")
    if merged.exists():
        decoder = later_decoder = Part(merged)
    else:
        decoder, later_decoder = (
            Part(Path(folder, f"decoder{kind}_model.onnx")) for kind in ("", "_with_past")
        )
    state = decoder.first_state(len(start_ids)) | {
        "encoder_hidden_states": encoder(**inputs)["last_hidden_state"],
        "encoder_attention_mask": inputs.get("attention_mask"),
    }
    outputs = decoder(input_ids=start_ids, use_cache_branch=np.array([False]), **state)
    state |= as_past(outputs)
    while True:
        input_ids = yield outputs["logits"][:, -1]
        outputs = later_decoder(input_ids=input_ids, use_cache_branch=np.array([True]), **state)
        state |= {name: past for name, past in as_past(outputs).items() if ".decoder." in name}


def greedy(steps, count, end=None, padding=0):
    """Up to `count` new tokens for each row. A row that has reached an `end` token is padded."""
    logits, tokens = next(steps), []
    has_ended = np.zeros(len(logits), bool)
    while True:
        tokens.append(np.where(has_ended, padding, logits.argmax(-1)))
        has_ended |= np.isin(tokens[-1], end)
        if has_ended.all() or len(tokens) == count:
            return np.stack(tokens, 1)
        logits = steps.send(tokens[-1][:, None])


def complete(folder, prompts, count=40):
    config = transformers.GenerationConfig.from_pretrained(folder)
    is_causal = Path(folder, "model.onnx").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, padding_side="left" if is_causal else "right"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, return_tensors="np")
    if is_causal:
        steps = causal_steps(folder, inputs["input_ids"], inputs["attention_mask"])
    else:
        steps = encoder_decoder_steps(
            folder, np.full((len(prompts), 1), config.decoder_start_token_id), **inputs
        )
    tokens = greedy(steps, count, config.eos_token_id, tokenizer.pad_token_id)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def demonstrate():
    import torch

    import onnxpass

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    )
    ids, mask = torch.tensor([[5, 9, 2, 7], [0, 0, 3, 8]]), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    with tempfile.TemporaryDirectory() as folder:
        onnxpass.export_pretrained(model, folder)
        tokens = greedy(causal_steps(folder, ids.numpy(), mask.numpy()), 8)
    expected = model.eval().generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False)[:, 4:]
    print("onnxruntime:", tokens.tolist(), "\nPyTorch:    ", expected.tolist())
    assert tokens.tolist() == expected.tolist()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.exit(__doc__)
    if sys.argv[1:]:
        print(*complete(sys.argv[1], sys.argv[2:]), sep="\n")
    else:
        demonstrate()
