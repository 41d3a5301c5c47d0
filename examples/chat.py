"""A chat of several turns in onnxruntime-genai, from a folder that was exported with `--target genai`.

    python examples/chat.py smol/
    python examples/chat.py smol/ "What is the capital of France?" "And of Italy?"

With no arguments it exports a tiny random model, and compares each turn with `model.generate` on the whole
text.
"""

import sys
import tempfile

import numpy as np
import onnxruntime_genai as genai
import transformers


class Conversation:
    """Continues a text that grows turn by turn, and reads only its new tokens."""

    def __init__(self, folder):
        self.model = genai.Model(str(folder))
        self.restart()

    def restart(self):
        self.generator = genai.Generator(self.model, genai.GeneratorParams(self.model))

    def known_tokens(self):
        """What the generator has been given or has made. It leaves out a token that ends a reply."""
        return self.generator.get_sequence(0).tolist()

    def reply(self, tokens, limit):
        """Yield up to `limit` tokens that follow the whole text so far."""
        known = self.known_tokens()
        if tokens[: len(known)] != known or tokens == known:
            self.restart()  # A chat template may rewrite earlier turns, as by dropping their reasoning.
        elif known and not self.generator.is_done():
            # The last token of a reply that was cut short has not been through the model yet, and
            # `append_tokens` would skip it for good. Asking for its logits runs it.
            self.generator.get_logits()
        self.generator.append_tokens(np.int32(tokens[len(self.known_tokens()) :]))
        for position in range(len(tokens), len(tokens) + limit):
            self.generator.generate_next_token()
            yield from self.known_tokens()[position:]
            if self.generator.is_done():
                return


def chat(folder, questions, limit=200):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    conversation = Conversation(folder)
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.decode(list(conversation.reply(tokens, limit)))
        messages.append({"role": "assistant", "content": answer})
        print(answer, flush=True)


def demonstrate():
    import torch

    import onnxpass

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with tempfile.TemporaryDirectory() as folder:
        onnxpass.export_pretrained(model, folder, passes="fuse,target{genai}")
        conversation = Conversation(folder)
    text = []
    for question in ([5, 9, 2, 7], [3, 8], [11, 40, 6]):
        text += question
        answer = list(conversation.reply(text, 6))
        whole = model.eval().generate(torch.tensor([text]), max_new_tokens=6, do_sample=False)
        expected = [token for token in whole[0, len(text) :].tolist() if token]
        print("genai:  ", answer, "\nPyTorch:", expected)
        assert answer == expected
        text += answer


if __name__ == "__main__":
    if sys.argv[1:]:
        chat(sys.argv[1], sys.argv[2:] or sys.stdin)
    else:
        demonstrate()
