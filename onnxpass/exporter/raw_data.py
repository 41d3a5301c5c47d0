"""Turning text, chats, images and sound into a model's inputs, with its own tokenizer or processor."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxpass.errors import InputError, one_line
from onnxpass.lazy import require_package
from onnxpass.measure.inputs.data import Data, holds_arrays, read_arrays
from onnxpass.measure.inputs.raw import Kind, Record, raw_files, read_records, read_sound, read_text
from onnxpass.measure.settings import Feeds

# The most tokens in a sample. A long text is cut into at least so many samples, since some are held back.
_LONGEST = 512
_FEWEST_SAMPLES = 8
_SHORTEST = 16
# Stands for what the user says, to find where a chat template puts that.
_PLACEHOLDER = "onnxpassplaceholder"

_Samples = Iterator[tuple[str, Feeds]]


@dataclasses.dataclass
class Preprocessor:
    """A model's tokenizer, image processor or feature extractor. Each is loaded when data needs it.

    Attributes:
        folder: Holds their files.
        config: The model's configuration.
        given: A tokenizer or processor to use in place of the folder's.
    """

    folder: Path | None
    config: Any
    given: Any = None
    trusts_code: bool = False

    @classmethod
    def beside(cls, model: Path) -> "Preprocessor":
        """Return that of an ONNX file in a folder that `export` wrote, or in its subfolder."""
        folder = next((f for f in model.absolute().parents[:2] if (f / "config.json").is_file()), None)
        if folder is None:
            raise InputError(f"no config.json and no tokenizer lie beside {model}; give .npz files")
        require_package("transformers", extra="hf", purpose="reading text, images or sound")
        import transformers

        with _blaming(f"cannot read {folder / 'config.json'}", "give .npz files"):
            return cls(folder, transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))

    def read(self, path: str) -> Data:
        """Return the samples at a path.

        Raises:
            InputError: A file cannot be read, or the model has no processor for its kind.
        """
        if holds_arrays(path):
            return read_arrays(path)
        kind, files = raw_files(path)
        readers: dict[Kind, Callable[[Sequence[Path]], _Samples]] = {
            "image": self._images,
            "sound": self._sounds,
        }
        return Data(path, readers[kind](files) if kind in readers else self._texts(files, kind))

    def prompts(self) -> list[list[int]]:
        """Return how a language model's own texts may start: anyhow, as a document, or as a chat."""
        try:
            tokenizer = self._tokenizer
        except InputError:
            return []
        starts: list[list[int]] = [[], [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]]
        with contextlib.suppress(InputError):
            chat = self._as_text(Record("a chat", [{"role": "user", "content": _PLACEHOLDER}]))
            starts[1:] = [tokenizer(chat.partition(_PLACEHOLDER)[0], add_special_tokens=False)["input_ids"]]
        return [[], *starts]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import transformers

        tokenizer = self._load("tokenizer", transformers.AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It loads like this without any files.
            raise InputError("the model has no tokenizer; give .npz files")
        return tokenizer

    def _load(self, name: str, loader: Any) -> Any:
        if self.given is not None:
            return getattr(self.given, name, self.given)
        with _blaming(f"the model has no {name.replace('_', ' ')} that loads", "give .npz files"):
            return loader.from_pretrained(self.folder, trust_remote_code=self.trusts_code)

    @property
    def _length(self) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or _LONGEST
        return int(min(_LONGEST, self._tokenizer.model_max_length, positions if positions > 0 else _LONGEST))

    @property
    def _is_causal(self) -> bool:
        names = self.config.architectures or ()
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)

    def _texts(self, files: Sequence[Path], kind: Kind) -> _Samples:
        """Yield a sample for each line. A causal model gets a text file as running text, in equal lengths."""
        for file in files:
            if kind == "text" and self._is_causal:
                yield from self._running_text(file, _FEWEST_SAMPLES if len(files) == 1 else 1)
                continue
            for record in read_records(file, kind):
                is_plain = isinstance(record.content, str)
                with _blaming(record.label, "mend or remove it"):
                    feeds = self._tokenizer(
                        self._as_text(record),
                        add_special_tokens=is_plain,
                        truncation=True,
                        max_length=self._length,
                    )
                if feeds["input_ids"]:
                    yield record.label, {name: np.array([row]) for name, row in feeds.items()}

    def _running_text(self, file: Path, fewest: int) -> _Samples:
        tokenizer = self._tokenizer
        tokens = tokenizer(read_text(file).strip(), add_special_tokens=False, verbose=False)["input_ids"]
        start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        count = max(-(-len(tokens) // (self._length - len(start))), min(fewest, -(-len(tokens) // _SHORTEST)))
        for number, part in enumerate(np.array_split(tokens, count) if tokens else (), 1):
            yield f"{file} (part {number})", {"input_ids": np.array([[*start, *part]])}

    def _as_text(self, record: Record) -> str:
        if isinstance(record.content, str):
            return record.content
        if not self._tokenizer.chat_template:
            raise InputError(f'{record.label} is a chat, and the model has no chat template; give a "text"')
        with _blaming(f"the chat template refuses {record.label}", "mend or remove it"):
            return str(self._tokenizer.apply_chat_template(record.content, tokenize=False))

    def _images(self, files: Iterable[Path]) -> _Samples:
        import PIL.Image
        import PIL.ImageOps
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = self._load("image_processor", AutoImageProcessor)
        for file in files:
            with _blaming(f"cannot read {file}", "mend or remove it"), PIL.Image.open(file) as image:
                upright = PIL.ImageOps.exif_transpose(image).convert("RGB")
                feeds = _as_arrays(processor(upright, return_tensors="pt"))
            yield str(file), feeds

    def _sounds(self, files: Iterable[Path]) -> _Samples:
        import transformers

        extractor = self._load("feature_extractor", transformers.AutoFeatureExtractor)
        for file in files:
            with _blaming(f"cannot read {file}", "mend or remove it"):
                rate = extractor.sampling_rate
                feeds = _as_arrays(extractor(read_sound(file, rate), sampling_rate=rate, return_tensors="pt"))
            yield str(file), feeds


def _as_arrays(features: Any) -> Feeds:
    return {name: tensor.numpy() for name, tensor in features.items() if hasattr(tensor, "numpy")}


@contextlib.contextmanager
def _blaming(what: str, way_out: str) -> Iterator[None]:
    """Turn an error of transformers, its tokenizers, jinja or Pillow into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # They share no narrower base.
        raise InputError(f"{what}: {one_line(error, 200)}; {way_out}") from None
