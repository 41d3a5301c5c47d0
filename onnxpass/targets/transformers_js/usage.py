"""The lines of JavaScript with which a model card shows how to load its folder."""

from collections.abc import Sequence

CHAT = "chat"
SCORE = "score"
SENTENCES = "sentence-embedding"
IMAGE_FEATURES = "image-feature-extraction"
_TEXT = "'The tide came in.'"
_IMAGE = "'photo.jpg'"
_SOUND = "'speech.wav'"
# The pipeline for each use of a model, and an input for it.
_PIPELINES = {
    "audio-classification": ("audio-classification", _SOUND),
    "automatic-speech-recognition": ("automatic-speech-recognition", _SOUND),
    CHAT: ("text-generation", "[{ role: 'user', content: 'Why is the sea salty?' }]"),
    "depth-estimation": ("depth-estimation", _IMAGE),
    "feature-extraction": ("feature-extraction", _TEXT),
    "fill-mask": ("fill-mask", "`The tide came ${pipe.tokenizer.mask_token}.`"),
    "image-classification": ("image-classification", _IMAGE),
    IMAGE_FEATURES: (IMAGE_FEATURES, _IMAGE),
    "image-to-text": ("image-to-text", _IMAGE),
    "object-detection": ("object-detection", _IMAGE),
    "question-answering": ("question-answering", f"'What came in?', {_TEXT}"),
    "semantic-segmentation": ("image-segmentation", _IMAGE),
    "text-classification": ("text-classification", _TEXT),
    "text-generation": ("text-generation", _TEXT),
    "text2text-generation": ("text2text-generation", _TEXT),
    "token-classification": ("token-classification", _TEXT),
    "zero-shot-image-classification": ("zero-shot-image-classification", f"{_IMAGE}, ['a cat', 'a ship']"),
}
# The pipeline would pool otherwise, or hide the raw score. So it only loads these, for this output.
_WITHOUT_PIPELINE = {
    SENTENCES: ("feature-extraction", "sentence_embedding"),
    SCORE: ("text-classification", "logits"),
}
_FROM = "from '@huggingface/transformers';"


def _script(use: str) -> list[str]:
    if use in _PIPELINES:
        task, example = _PIPELINES[use]
        load = f"const pipe = await pipeline('{task}', 'DIR');"
        return [f"import {{ pipeline }} {_FROM}", "", load, f"const output = await pipe({example});"]
    if use in _WITHOUT_PIPELINE:
        task, output = _WITHOUT_PIPELINE[use]
        inputs = f"const inputs = pipe.tokenizer([{_TEXT}], {{ padding: true, truncation: true }});"
        return [*_script(task)[:-1], inputs, f"const output = (await pipe.model(inputs)).{output};"]
    model = "AutoModelForImageTextToText" if use == "image-text-to-text" else "AutoModel"
    return [
        f"import {{ {model}, AutoProcessor }} {_FROM}",
        "",
        "const processor = await AutoProcessor.from_pretrained('DIR');",
        f"const model = await {model}.from_pretrained('DIR');",
    ]


def usage(use: str, types: Sequence[str], new_types: Sequence[str]) -> list[str]:
    """Return the Markdown for a folder with these types, of which this export wrote the new ones.

    `use` is a task, or one of the names above.
    """
    older = ", ".join(kind for kind in types if kind not in new_types)
    return [
        "```js",
        *_script(use),
        "```",
        "",
        "`DIR` is this folder's id on the hub, or its path below `env.localModelPath`.",
        "It runs on wasm unless you pass `{ device: 'webgpu' }`.",
        f"The option `dtype` chooses among its types: {', '.join(types)}.",
        *([f"Earlier exports wrote {older}, so the sections below do not cover that."] if older else []),
    ]
