"""Reading what a tokenizer or a processor still has to turn into arrays: text, chats, images and sound."""

import json
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxpass.errors import InputError, one_line
from onnxpass.measure.compare import Array
from onnxpass.measure.inputs.data import data_files
from onnxpass.measure.settings import FilePath

Kind = Literal["text", "lines", "image", "sound"]

_SUFFIXES: dict[Kind, str] = {
    "image": ".bmp .gif .jpeg .jpg .png .ppm .tif .tiff .webp",
    "sound": ".wav",
    "lines": ".jsonl .ndjson",
    "text": ".md .rst .text .txt",
}


class Record(NamedTuple):
    """One line of a file: a text, or the messages of a chat."""

    label: str
    content: str | list[dict[str, Any]]


def _kind_of(file: Path) -> Kind | None:
    return next((kind for kind, words in _SUFFIXES.items() if file.suffix.lower() in words.split()), None)


def is_raw(path: FilePath) -> bool:
    """Whether the path is a folder, or a file of one of the kinds that need a processor."""
    return Path(path).is_dir() or _kind_of(Path(path)) is not None


def raw_files(path: FilePath) -> tuple[Kind, list[Path]]:
    """Return the kind of data at the path, and its files. Labels and notes beside images are left out."""
    files = data_files(path)
    for kind in _SUFFIXES:
        if found := [file for file in files if _kind_of(file) == kind]:
            return kind, found
    if Path(path).is_file() and not Path(path).suffix:
        return "text", files
    raise InputError(f"{path} holds no data; give .npz, .txt, .jsonl or .wav files, or images")


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {file}: {one_line(error)}; save it as UTF-8") from None


def read_records(file: Path, kind: Kind) -> Iterator[Record]:
    """Yield each line that is not blank, as it is or as JSON."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            label = f"{file}:{number}"
            yield Record(label, _content(line, label) if kind == "lines" else line.strip())


def _content(line: str, label: str) -> str | list[dict[str, Any]]:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} is no JSON ({one_line(error)}); write one object on each line") from None
    if isinstance(entry, dict):
        fields = _lower_keys(entry)
        entry = fields.get("messages") or fields.get("text")
    if isinstance(entry, str):
        return entry
    if isinstance(entry, list) and entry and all(isinstance(message, dict) for message in entry):
        messages = [_lower_keys(message) for message in entry]
        if all(isinstance(message.get("role"), str) and "content" in message for message in messages):
            return [message | {"role": message["role"].strip().lower()} for message in messages]
    raise InputError(f'{label} needs a "text", or "messages" that each have a "role" and a "content"')


def _lower_keys(entry: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()}


def read_sound(file: Path, rate: int) -> Array:
    """Return a WAV file's samples between -1 and 1, in one channel and at this rate."""
    try:
        with wave.open(str(file)) as sound:
            channels, width, own_rate, count, *_ = sound.getparams()
            frames = np.frombuffer(sound.readframes(count), np.uint8).reshape(-1, channels, width)
    except (OSError, EOFError, ValueError, wave.Error) as error:
        raise InputError(f"cannot read {file}: {one_line(error)}; save it as 16-bit PCM") from None
    length = len(frames) * rate // max(own_rate, 1)
    if not length:
        raise InputError(f"{file} holds no sound; remove it")
    # The last byte is the highest. It is signed, unless it is the only one.
    highest = frames[..., 0] - np.float32(128) if width == 1 else frames[..., -1].view(np.int8)
    samples = (highest / 128 + (frames[..., -2] / 32768 if width > 1 else 0)).mean(1)
    if own_rate != rate:
        samples = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    return np.asarray(samples, np.float32)
