"""Text, chats, images and sound as calibration data, and exports that are calibrated on them."""

import json
import wave

import numpy as np
import PIL.Image
import pytest
import tokenizers
import torch
import transformers

from benchmarks.architectures import build
from onnxpass.errors import InputError
from onnxpass.exporter.raw_data import Preprocessor
from onnxpass.measure.calibrate import generating
from tests.support import needs

WORDS = "<s> <unk> user assistant the a cat dog sat ran on under mat log".split()
TEMPLATE = "{% for m in messages %}<s> {{ m.role }} {{ m.content }} {% endfor %}"
CAUSAL = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=32)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def texts_in(path, config):
    data = Preprocessor(None, config, tokenizer()).read(str(path))
    return [" ".join(WORDS[token] for token in sample["input_ids"][0]) for sample in data]


def test_an_encoder_gets_each_line_however_the_file_was_saved(tmp_path):
    (tmp_path / "lines.TXT").write_bytes(b"\xef\xbb\xbfthe cat\r\n\r\n  a dog ran\r\n")
    assert texts_in(tmp_path / "lines.TXT", transformers.BertConfig()) == ["the cat", "a dog ran"]


def test_a_causal_model_gets_running_text_within_its_positions(tmp_path):
    (tmp_path / "book.txt").write_text("the cat\nsat\n" * 100)
    texts = texts_in(tmp_path / "book.txt", CAUSAL)
    assert " ".join(texts).split() == ["the", "cat", "sat"] * 100
    assert {len(text.split()) for text in texts} == {30}


def test_json_lines_hold_texts_and_chats(tmp_path):
    lines = [{"Text": "a dog"}, {"id": 1, "messages": [{"role": "User", "content": "the cat"}]}]
    (tmp_path / "data.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    assert texts_in(tmp_path / "data.jsonl", CAUSAL) == ["a dog", "<s> user the cat"]


@pytest.mark.parametrize(("line", "message"), [("{", "no JSON"), ('{"prompt": "a"}', 'needs a "text"')])
def test_a_bad_line_is_named(line, message, tmp_path):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    with pytest.raises(InputError, match=rf"data\.jsonl:2 .*{message}"):
        texts_in(tmp_path / "data.jsonl", CAUSAL)


def test_images_of_any_mode_go_through_the_processor(tmp_path):
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    (photos := tmp_path / "photos").mkdir()
    PIL.Image.new("L", (20, 10), 255).save(photos / "a.JPG")
    PIL.Image.new("RGBA", (9, 9)).save(photos / "b.png")
    (photos / "labels.txt").write_text("white\nblack")
    preprocessor = Preprocessor(tmp_path, transformers.ViTConfig())
    white, black = (sample["pixel_values"] for sample in preprocessor.read(str(photos)))
    np.testing.assert_allclose([white, -black], np.ones((2, 1, 3, 8, 8)))
    (photos / "c.png").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"cannot read .*c\.png"):
        preprocessor.read(str(photos))


@pytest.mark.parametrize(("rate", "width", "channels"), [(16000, 2, 1), (44100, 3, 2), (8000, 1, 1)])
def test_sound_is_resampled_and_mixed(rate, width, channels, tmp_path):
    def tone(count):
        return np.sin(np.arange(count) / count * 2 * np.pi * 44) / 2

    numbers = (tone(rate // 10) * 2 ** (8 * width - 1) + 128 * (width == 1)).astype("<i4").repeat(channels)
    with wave.open(str(tmp_path / "tone.wav"), "wb") as sound:
        sound.setparams((channels, width, rate, 0, "NONE", ""))
        sound.writeframes(numbers.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    (sample,) = Preprocessor(None, None, extractor).read(str(tmp_path))
    np.testing.assert_allclose(sample["input_values"][0], tone(1600), atol=0.02)


def saved(model_type, folder, **sizes):
    model = build(model_type, **sizes).eval()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    words = np.random.default_rng(0).choice(WORDS[2:], (16, 12))
    (folder.parent / "text.txt").write_text("\n".join(map(" ".join, words)))
    return model


def quantize_reports(outcome):
    assert outcome.status == 0, outcome.err
    return {part["name"]: part["passes"] for part in json.loads(outcome.out)["parts"]}


@pytest.mark.slow
@needs("onnxruntime", "1.32")
def test_a_mixture_samples_its_own_text_for_genai(command, tmp_path, monkeypatch):
    monkeypatch.setattr(generating, "_TOKENS", 24)
    saved("mixtral", tmp_path / "in", intermediate_size=64)
    flags = "--to-functions auto --fuse --quantize int4 --calibrate --target genai --ignore tokenizer --json"
    (steps,) = quantize_reports(command("export", "in", "-o", "out", *flags.split())).values()
    report = next(step["report"] for step in steps if step["name"] == "quantize")
    assert report["compensated"] > 0.7 * report["quantized"]["int4"]
    assert b"QMoE" in (tmp_path / "out" / "model.onnx").read_bytes()


@pytest.mark.slow
def test_text_calibrates_a_file_and_gives_both_perplexities(command, tmp_path):
    model = saved("llama", tmp_path / "in")
    assert command("export", "in", "-o", "out").status == 0
    flags = "--quantize int8 --activations int8 --calibration-data text.txt --verify -o out/int8.onnx"
    outcome = command("run", "out/model.onnx", *flags.split())
    assert outcome.status == 0 and "held-back samples" in outcome.out
    (tmp_path / "one.txt").write_text("the cat sat on the mat")
    outcome = command(
        "verify", "out/model.onnx", "out/int8.onnx", "--inputs", "one.txt", "--max-kl", 1, "--json"
    )
    first, second = json.loads(outcome.out)["outputs"][0]["perplexities"]
    ids = torch.tensor([tokenizer()("the cat sat on the mat")["input_ids"]])
    assert first == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-3)
    assert second == pytest.approx(first, rel=0.2) and second != first


@pytest.mark.slow
def test_text_calibrates_an_encoder_and_not_its_decoders(command, tmp_path):
    saved("t5", tmp_path / "in")
    flags = "--quantize int8 --activations int8 --calibration-data text.txt --json"
    parts = quantize_reports(command("export", "in", "-o", "out", *flags.split()))
    encoder, *decoders = (steps[-1]["report"] for steps in parts.values())
    assert encoder["activations"] and encoder["held_back"]["samples"] == 2
    assert all(not report["activations"] and "not calibrated" in report["warnings"][0] for report in decoders)
