"""Comparing what transformers.js computes from an exported folder with what PyTorch does."""

import torch

from onnxpass.exporter.hf.capture.input_specs import InputFactory
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.loading import tasks
from onnxpass.exporter.hf.loading.source import load
from tests.web.serving import decoded, encoded

# WebGPU's attention takes another kernel from 32 tokens on.
PROMPT_LENGTH = 36
NEW_TOKENS = 3
_OTHER_CLASSES = {"AutoModelForZeroShotImageClassification": "AutoModel"}


@torch.no_grad()
def browser_error(web, model, folder, task=None, with_image=True, **load_options):
    """Return the root mean square error of the browser's results, as a share of their spread."""
    source = load(model, task)
    auto_class = tasks.auto_class(source.task, model.config)
    auto_class = _OTHER_CLASSES.get(auto_class, auto_class)
    if model.config.model_type == "vision-encoder-decoder":
        auto_class = "AutoModelForVision2Seq"

    def call(function, inputs, *settings):
        arrays = encoded({name: tensor.numpy() for name, tensor in inputs.items()})
        script = f"(page, ...given) => page.{function}(...given)"
        results = decoded(web.script(script, auto_class, web.serve(folder), load_options, arrays, *settings))
        return {name: torch.tensor(array) for name, array in results.items()}

    if not (source.task.generates and model.can_generate()):
        plan = plan_for(source, left_out=["pixel_mask"])
        plan = plan.with_fixed_image_size() if plan.has_dynamic_image else plan
        sample = plan.sample(InputFactory(model), plan.trials[-1])
        expected = plan.expected(sample)
        actual = plan.actual(lambda _, inputs: call("forward", inputs), sample, expected)
        names = expected.keys() - {"pooler_output"}
        return max(_error(*(_unpadded(side[name], sample) for side in (expected, actual))) for name in names)
    inputs = _prompts(source, with_image)
    start = {}
    if model.config.is_encoder_decoder:  # Whisper takes only one row, and that as a flat list.
        start["decoder_input_ids"] = (
            [[3, 17]] * len(inputs["input_ids"]) if "input_ids" in inputs else [3, 17]
        )
    results = call("generate", inputs, {"max_new_tokens": NEW_TOKENS, **start})
    return _error(_logits_of(model, inputs, results["tokens"][:, :-1]), results["logits"])


def _unpadded(result, sample):
    """Leave out the rows of padding. Where a window hides all their keys, wasm gives them other numbers."""
    mask = sample.get("attention_mask")
    return result[mask > 0] if mask is not None and result.shape[:2] == mask.shape else result


def _prompts(source, with_image):
    """Return what to generate from. A causal model's second row is padded on the left."""
    model = source.model
    factory = InputFactory(model)
    if model.config.is_encoder_decoder:
        plan = plan_for(source)
        sample = plan.sample(factory, plan.trials[-1 if source.task.name.startswith("text") else 0])
        return {name: x for name, x in sample.items() if name != "decoder_input_ids"}
    takes_images = source.task.name == "image-text-to-text"
    if takes_images and with_image:
        return _with_an_image(source, factory)
    mask = (torch.arange(PROMPT_LENGTH) >= torch.tensor([[0], [0 if takes_images else 5]])).long()
    return {"input_ids": factory.tokens(2, PROMPT_LENGTH), "attention_mask": mask}


def _with_an_image(source, factory):
    """Return one prompt of text, the tokens of an image, and more text."""
    config = source.model.config
    plan = plan_for(source)
    sample = plan.sample(factory, plan.trials[0])
    images = {name: x for name, x in sample.items() if "pixel" in name or name.startswith("image")}
    count = int((sample["input_ids"] == config.image_token_id).sum())
    marks = [getattr(config, "vision_start_token_id", 20), *[config.image_token_id] * count]
    ids = torch.cat([factory.tokens(1, 3), torch.tensor([marks]), factory.tokens(1, 4)], 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **images}


def _logits_of(model, inputs, tokens):
    """Return PyTorch's logits for the new tokens, from one call for each row, without padding or a cache."""
    if model.config.is_encoder_decoder:
        return model(**inputs, decoder_input_ids=tokens, use_cache=False).logits[:, -NEW_TOKENS:]
    images = {name: x for name, x in inputs.items() if name not in ("input_ids", "attention_mask")}
    if "image_grid_thw" in images:
        images["mm_token_type_ids"] = (tokens == model.config.image_token_id).int()
    starts = (inputs["attention_mask"] == 0).sum(1)
    rows = (row[None, start:] for row, start in zip(tokens, starts, strict=True))
    return torch.cat(
        [model(input_ids=row, **images, use_cache=False).logits[:, -NEW_TOKENS:] for row in rows]
    )


def _error(expected, actual):
    assert actual.shape == expected.shape
    is_finite = expected.isfinite()
    return float((actual - expected)[is_finite].square().mean().sqrt() / expected[is_finite].std())
