"""Tiny models and tokenizers for the tests of transformers.js."""

import json

import tokenizers
import transformers

import onnxpass

SHIPPING = "to-functions{auto},fuse,target{transformers.js}"
WIDE = {"head_dim": 16, "hidden_size": 64, "intermediate_size": 96}
TEMPLATE = "{% for turn in messages %}w5 {{ turn.content }} {% endfor %}w6"


def words(**settings):
    """A tokenizer of the words w4 to w127."""
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    vocabulary = [*special.values(), *(f"w{number}" for number in range(4, 128))]
    ids = {token: number for number, token in enumerate(vocabulary)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.decoder = tokenizers.decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **special, **settings)


def export(model, folder, passes=SHIPPING, **options):
    return onnxpass.export_pretrained(model, folder, passes=passes, **options)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["transformers.js_config"]
