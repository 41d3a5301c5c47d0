"""transformers.js in Chromium gives PyTorch's results from the folders of `--target transformers.js`."""

import io
import json
import re
import shutil

import numpy as np
import onnx
import PIL.Image
import pytest
import sentencepiece
import torch
import transformers

from benchmarks.architectures import build, randomized, tiny_config
from onnxpass.exporter.hf.folder.description import describe
from onnxpass.exporter.hf.folder.side_files import gather, write
from onnxpass.exporter.hf.loading.source import load
from onnxpass.targets.transformers_js.folder import TransformersJsFolder
from onnxpass.targets.transformers_js.model_types import MODEL_TYPES
from tests.support import ROOT
from tests.web.judging import browser_error
from tests.web.models import TEMPLATE, WIDE, export, settings_of, words
from tests.web.serving import DEVICES, HERE, LIBRARY, BrowserError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Recommended", "ignore:axis .num_samples")]
EXACT = 1e-3
CHAT = [{"role": "user", "content": "w9 w30 w77"}]
GREEDY = {"max_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def llama(web, tmp_path_factory):
    """A model, and its folder with a chat template, sharded data and all types."""
    model = build("llama", **WIDE, tie_word_embeddings=True)
    folder = tmp_path_factory.mktemp("llama")
    options = {"types": "fp32,fp16,q8,q4,q4f16", "max_shard_size": "40KB"}
    export(model, folder, processor=words(chat_template=TEMPLATE), **options)
    return model, folder


def reply_of(model, chat, count):
    tokenizer = words(chat_template=TEMPLATE)
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def run_card(web, folder):
    """Run the JavaScript of the folder's model card, and return its `output`."""
    code = re.search(r"```js\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = re.sub(r"import (.*) from .*", r"const \1 = page.transformers;", code)
    name = web.serve(folder)
    code = code.replace("'DIR'", repr(name)).replace("'photo.jpg'", f"'/{name}/photo.png'")
    return web.script(f"async page => {{ {code} return output.tolist?.() ?? output; }}")


def test_every_type_of_a_decoder_generates(web, llama):
    model, folder = llama
    assert settings_of(folder)["use_external_data_format"]["model.onnx"] > 2
    assert browser_error(web, model, folder, dtype="fp32") < EXACT
    assert 1e-5 < browser_error(web, model, folder, dtype="fp16") < 0.01
    assert EXACT < browser_error(web, model, folder) < 0.1
    assert 0.1 < browser_error(web, model, folder, dtype="q4") < 0.5
    assert 0.1 < browser_error(web, model, folder, dtype="q4f16") < 0.5
    answer = web.pipeline("text-generation", folder, CHAT, GREEDY, dtype="fp32")
    assert answer[0]["generated_text"][-1]["content"].strip() == reply_of(model, CHAT, 4)
    assert run_card(web, folder)[0]["generated_text"][-1]["role"] == "assistant"


def test_a_long_padded_prompt_is_right_on_webgpu_and_its_layers_stay_there(web, llama):
    model, folder = llama
    assert browser_error(web, model, folder, device="webgpu") < EXACT
    on_each = [browser_error(web, model, folder, dtype="q4", device=device) for device in DEVICES]
    assert on_each[1] == pytest.approx(on_each[0], abs=0.02)
    for name in ("model.onnx", "model_quantized.onnx", "model_q4.onnx"):
        graph = onnx.load(folder / "onnx" / name)
        in_layers = {node.op_type for node in graph.functions[0].node}
        assert "GroupQueryAttention" in in_layers
        assert in_layers & set(web.ops_on_the_cpu(graph)) <= {"Cast", "Mul", "Add"}  # On sizes and masks.


def test_the_example_chats_for_two_turns(web, llama, tmp_path):
    model, folder = llama
    shutil.copy(ROOT / "examples" / "chat.html", tmp_path)
    (tmp_path / "node_modules").symlink_to(HERE / "node_modules")
    config = shutil.copytree(folder, tmp_path / "tiny") / "config.json"
    config.write_text(config.read_text().replace('"dtype": "q8"', '"dtype": "fp32"'))
    first = int(reply_of(model, CHAT, 1).removeprefix("w"))
    ends = {"eos_token_id": [first, *range(0, 128, 2)]}
    config.with_name("generation_config.json").write_text(json.dumps(ends))
    settled = """new Promise(resolve => setInterval(() => {
        const text = document.querySelector('#status').textContent;
        if (!text.endsWith('…')) resolve(text);
    }, 20))"""
    tab = web.tab
    try:
        tab.open(f"{web.origin}/{web.serve(tmp_path)}/chat.html?model=tiny")
        assert tab.evaluate(settled) == "Ready, on wasm."
        for message in (CHAT[0]["content"], "<b>w8</b>"):
            tab.press(*message, "Enter")
            assert tab.evaluate(settled) == "Ready, on wasm."
        shown = tab.texts("#log p")
        assert [text.strip() for text in shown[:3]] == [CHAT[0]["content"], f"w{first}", "<b>w8</b>"]
        assert len(shown) == 4
    finally:
        web.reload()


@pytest.mark.parametrize(
    ("model_type", "settings", "device"),
    [
        (
            "qwen3_5_text",
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
            "wasm",
        ),
        ("gemma2", {"num_hidden_layers": 1, "attn_logit_softcapping": 1.0}, "webgpu"),
        ("gpt_bigcode", {"n_layer": 1}, "wasm"),
    ],
)
def test_other_states_and_attentions(web, tmp_path, model_type, settings, device):
    model = build(model_type, **settings)
    export(model, tmp_path)
    assert browser_error(web, model, tmp_path, device=device) < EXACT


def test_a_vision_language_model_is_right_with_and_without_an_image(web, tmp_path):
    model = build("qwen2_5_vl")
    export(model, tmp_path, processor=words(), verify=True)
    with pytest.raises(BrowserError, match="Reshape"):
        web.pipeline("text-generation", tmp_path, ["w20 w30", "w40"], GREEDY)
    assert browser_error(web, model, tmp_path) < EXACT
    assert browser_error(web, model, tmp_path, with_image=False) < EXACT


def side_files(model, folder, task=None, **options):
    """Write the folder's files other than the graphs, which takes no capture."""
    source = load(model, task, **options)
    made = TransformersJsFolder(describe(source, folder, gather(source, folder), {}))
    write({folder / name: content for name, content in {**made.source.files, **made._files}.items()})
    return made


def test_tokenizers_encode_and_decode_as_in_transformers(web, tmp_path):
    script = """async ({ transformers }, folder) => {
        const tokenizer = await transformers.AutoTokenizer.from_pretrained(folder);
        const options = { text_pair: 'w9', return_tensor: false, truncation: true };
        const pair = tokenizer('W9 w8 .', options);
        return [pair, tokenizer.decode(pair.input_ids), tokenizer.model_max_length, tokenizer.add_bos_token];
    }"""
    ids = {
        token: at
        for at, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "W9", "w9", "w8", ".", "The"])
    }
    build("bert").save_pretrained(tmp_path / "in")
    transformers.BertTokenizer(ids).save_pretrained(tmp_path / "in")
    edits = {
        "cased": {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "max_len": 64},
        "plain": {
            "tokenizer_class": "TokenizersBackend",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
            "model_max_length": 32,
        },
    }
    for name, config in edits.items():
        (tmp_path / "in/tokenizer_config.json").write_text(json.dumps(config))
        side_files(tmp_path / "in", tmp_path / name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "in")
        pair = dict(tokenizer("W9 w8 .", "w9"))
        wanted = [pair, tokenizer.decode(pair["input_ids"]), tokenizer.model_max_length]
        assert web.script(script, web.serve(tmp_path / name))[:3] == wanted
    side_files(build("llama"), tmp_path / "start", processor=words(add_bos_token=True))
    assert web.script(script, web.serve(tmp_path / "start"))[3]


def test_processors_and_labels_get_the_entries_that_pipelines_read(web, tmp_path):
    side_files(build("beit"), tmp_path / "beit", processor=transformers.BeitImageProcessorPil(size=24))
    script = """async ({ transformers }, folder) =>
        (await transformers.AutoProcessor.from_pretrained(folder)).image_processor.size"""
    assert web.script(script, web.serve(tmp_path / "beit")) == {"height": 24, "width": 24}
    unmasked = words(model_input_names=["input_ids"])
    assert "attention_mask" in side_files(build("siglip"), tmp_path / "siglip", processor=unmasked).left_out
    assert side_files(build("yolos"), tmp_path / "yolos")._config["id2label"] == {
        "0": "LABEL_0",
        "1": "LABEL_1",
    }


@torch.no_grad()
def test_a_single_score_is_a_sigmoid(web, tmp_path):
    config = tiny_config("bert", num_labels=1, num_hidden_layers=1)
    model = randomized(transformers.AutoModelForSequenceClassification.from_config(config))
    export(model, tmp_path, processor=words())
    (found,) = web.pipeline("text-classification", tmp_path, "w9 w30")
    assert found["score"] == pytest.approx(model(torch.tensor([[9, 30]])).logits.sigmoid().item(), abs=1e-4)
    assert np.shape(run_card(web, tmp_path)) == (1, 1)


def test_a_mamba_hybrid_gets_the_names_and_layer_types_that_are_expected(web, tmp_path):
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "num_local_experts": 0}
    config = tiny_config("granitemoehybrid", layer_types=["linear_attention", "full_attention"], **sizes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    assert export(model, tmp_path, verify=True).parts[0].inputs[3:5] == ("past_conv.0", "past_ssm.0")
    assert browser_error(web, model, tmp_path) < EXACT


def test_a_translator_is_merged_and_gets_a_tokenizer_json(web, tmp_path):
    lines = ["the tide came in past the old harbour", "a ship left at six, and came back"] * 20
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=content, vocab_size=26, minloglevel=2
    )
    (tmp_path / "source.spm").write_bytes(content.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue()).id_to_piece(
        list(range(3, 26))
    )
    vocabulary = ["<unk>", "<pad>", "</s>", ">>fra<<", *(f"▁x{number}" for number in range(101)), *pieces]
    (tmp_path / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(vocabulary)}))
    tokenizer = transformers.MarianTokenizer(
        *(str(tmp_path / name) for name in ("source.spm",) * 2), str(tmp_path / "vocab.json")
    )
    model = build("marian", encoder_layers=1, decoder_layers=1)
    export(model, tmp_path / "out", processor=tokenizer, types="fp32,q8")
    texts = ["the old ship came in", ">>fra<< a tide"]
    tokens = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **GREEDY)
    found = web.pipeline("translation", tmp_path / "out", texts, GREEDY, dtype="fp32")
    assert [row["translation_text"] for row in found] == tokenizer.batch_decode(
        tokens, skip_special_tokens=True
    )
    assert EXACT < browser_error(web, model, tmp_path / "out") < 0.5


def test_speech_keeps_its_repeated_letters(web, tmp_path):
    letters = ["<unk>", "<pad>", "|", "A", "B"]
    (tmp_path / "vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", bos_token=None, eos_token=None)
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    model = build("hubert", num_hidden_layers=1, vocab_size=len(letters))
    export(model, tmp_path / "out", processor=processor)
    sound = np.random.default_rng(0).normal(size=4000).astype(np.float32)
    ids = model(processor(sound, sampling_rate=16000, return_tensors="pt").input_values).logits.argmax(-1)
    script = """async (pipe, _, sound) =>
        [await pipe(new Float32Array(sound)),
            pipe.tokenizer.decode([3, 3, 1, 3, 2, 4], { skip_special_tokens: true })]"""
    found, decoded = web.with_pipeline(
        "automatic-speech-recognition", tmp_path / "out", script, sound.tolist()
    )
    assert decoded == "AA B"
    assert found["text"] == tokenizer.decode(ids[0])


@torch.no_grad()
def test_an_image_gets_the_defaults_of_its_processor(web, tmp_path):
    model = build("vit", num_labels=4)
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "preprocessor_config.json").write_text('{"size": 32}')
    export(tmp_path / "in", tmp_path / "out")
    photo = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    photo.save(tmp_path / "out" / "photo.png")
    wanted = transformers.pipeline("image-classification", tmp_path / "in")(photo)
    found = run_card(web, tmp_path / "out")
    assert [row["label"] for row in found] == [row["label"] for row in wanted]
    assert found[0]["score"] == pytest.approx(wanted[0]["score"], abs=1e-4)


@torch.no_grad()
def test_an_encoder_in_int8_embeds(web, tmp_path):
    model = randomized(transformers.AutoModel.from_config(tiny_config("bert", hidden_size=64)))
    export(model, tmp_path, processor=words(), types="q8", verify=True)
    ops = {node.op_type for node in onnx.load(tmp_path / "onnx/model_quantized.onnx").functions[0].node}
    assert {"Attention", "MatMulInteger"} <= ops
    found = torch.tensor(web.pipeline("feature-extraction", tmp_path, ["w9 w30 w77 w8", "w11"]))
    wanted = model(torch.tensor([[11]])).last_hidden_state
    assert torch.cosine_similarity(found[1, 0], wanted[0, 0], 0) > 0.99


def test_the_table_of_model_types_is_the_librarys(web):
    classes = {
        "automatic-speech-recognition": ["SpeechSeq2Seq", "CTC"],
        "fill-mask": ["MaskedLM"],
        "image-text-to-text": ["ImageTextToText", "Vision2Seq"],
        "text-classification": ["SequenceClassification"],
        "text-generation": ["CausalLM"],
        "text2text-generation": ["Seq2SeqLM"],
    }
    script = """(page, heads) =>
        heads.flatMap(head => [...page.transformers['AutoModelFor' + head].MODEL_CLASS_MAPPINGS[0].keys()])"""
    assert json.loads((LIBRARY / "package.json").read_text())["version"].startswith("4.3.")
    for task in MODEL_TYPES.keys() - {"zero-shot-image-classification"}:
        heads = classes.get(task, [task.title().replace("-", "")])
        assert set(web.script(script, heads)) == set(MODEL_TYPES[task].split()), task
