"""The folder's model card: where the model is from, its licence, and how it was exported and verified.

Whatever the checkpoint or the user named is written as code or as a YAML string, so it is never markup. A
card is made to be published, so it has no local path, and no option of a user's own pass.
"""

import hashlib
import importlib.metadata
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.hf.folder import side_files
from onnxpass.exporter.hf.folder.provenance import Provenance, provenance_of
from onnxpass.exporter.hf.folder.writing import Written
from onnxpass.exporter.hf.loading.location import CARD
from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.framework.base import traits_of
from onnxpass.framework.options import options_of
from onnxpass.measure.report import OutputComparison, Verification
from onnxpass.pipeline.runner import Pipeline
from onnxpass.pipeline.text import PipelineText, format_invocation

# The last line. Its digest shows that nobody has edited the text above it.
_SEAL = "<!-- The next export replaces this card, unless it has been edited. {} -->\n"
_OF_AN_OBJECT = "It was exported from Python as an object, whose weights may have changed since loading."
# What may be a path, a file's name or a free text.
_PRIVATE = re.compile(r"[/\\~\s]|\.(csv|jsonl?|md|np[yz]|onnx|py|safetensors|txt)$", re.IGNORECASE)
# A renderer that knows no front matter would take these for markup.
_ESCAPES = str.maketrans({mark: f"\\u{ord(mark):04x}" for mark in "<>[]`&*"})


class ModelCard(NamedTuple):
    """What the card tells of one export.

    Attributes:
        flags: The command's flags other than passes, with True for one that takes no value.
        usage: The target's lines on how to load the folder.
    """

    source: ModelSource
    flags: Mapping[str, object]
    pipeline: Pipeline
    verification: Verification | None
    usage: Sequence[str] = ()

    def add_to(self, written: Written, output: Path) -> Written:
        """Write the card, unless the folder has the user's own. Return `written` with the outcome."""
        path = output / CARD
        if not _may_replace(path):
            note = f"no model card is written, since {path} is yours, or has been edited"
            return written._replace(notes=(*written.notes, note))
        text = "".join(f"{line}\n" for line in self._lines()).encode()
        return written._replace(
            other_files=written.other_files + side_files.write({path: text + _seal(text)})
        )

    def _lines(self) -> list[str]:
        source = self.source
        # A model object does not record its revision.
        origins = [*map(provenance_of, source.checkpoints)] or [
            provenance_of(source.folder)._replace(revision=None)
        ]
        roles = ("Adapter: ", "Base: ") if len(origins) > 1 else ("",)
        model_class = type(source.model).__name__
        version = importlib.metadata.version("onnxpass")
        flags = {"base": self._base(origins), **self.flags, "pipeline": _pass_text(self.pipeline)}
        command = shlex.join(_words(origins[0], flags))
        return [
            *_front_matter(source.task.name, origins),
            f"# {_code(origins[0].hub_id or model_class)} in ONNX",
            "",
            f"A {_code(model_class)} for {source.task.name}, exported by onnxpass {version}.",
            "",
            *(("## Use", "", *self.usage, "") if self.usage else ()),
            "## Source",
            "",
            *(f"- {role}{_describe(origin)}" for role, origin in zip(roles, origins, strict=True)),
            "",
            *(() if source.checkpoints else (_OF_AN_OBJECT, "")),
            "## Command",
            "",
            f"    {_printable(command)}",
            "",
            "## Verification",
            "",
            *_verification(self.verification),
            "",
        ]

    def _base(self, origins: Sequence[Provenance]) -> str | None:
        """Return what `--base` needs, unless the adapter itself names that base on the hub."""
        if len(origins) == 1 or (origins[1].hub_id and not self.source.has_given_base):
            return None
        return origins[1].hub_id or "BASE"


def _may_replace(path: Path) -> bool:
    """Whether there is no card yet, or one that an export wrote and nobody has edited."""
    if not path.is_file():
        return not path.exists()
    content = path.read_bytes()
    text = content[: -len(_seal(b""))]
    return content == text + _seal(text)


def _seal(text: bytes) -> bytes:
    return _SEAL.format(hashlib.sha256(text).hexdigest()[:16]).encode()


def _front_matter(task: str, origins: Sequence[Provenance]) -> list[str]:
    """Return the metadata that the hub reads. It has a licence only if all sources state the same."""
    settings = {"pipeline_tag": _quoted(task), "tags": '["onnx", "onnxpass"]'}
    if hub_ids := [_quoted(origin.hub_id) for origin in origins if origin.hub_id]:
        settings["base_model"] = f"[{', '.join(hub_ids)}]"
    if all(origin.licence == origins[0].licence for origin in origins):
        settings |= {key: _quoted(text) for key, text in origins[0].licence.items()}
    return ["---", *(f"{key}: {value}" for key, value in settings.items()), "---", ""]


def _describe(origin: Provenance) -> str:
    name = _code(origin.hub_id) if origin.hub_id else "A local model"
    place = f", in {_code(origin.subfolder)}" if origin.subfolder else ""
    revision = f", at revision {_code(origin.revision)}" if origin.revision else ""
    licence = ", ".join(map(_code, origin.licence.values())) or "none was found in its model card"
    return f"{name}{place}{revision}. Licence: {licence}."


def _words(origin: Provenance, flags: Mapping[str, object]) -> Iterator[str]:
    """Yield the command that repeats the export, with placeholders for local folders."""
    yield from ("onnxpass", "export", origin.hub_id or "MODEL", "-o", "DIR")
    for name, value in {"revision": origin.revision, "subfolder": origin.subfolder, **flags}.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            yield flag
        elif value is not False and value not in (None, ""):
            yield from (flag, str(value))


def _pass_text(step: ir.passes.PassBase) -> str:
    """Return a pass as pipeline text, with `...` for whatever may be private."""
    if isinstance(step, Pipeline):
        text = ",".join(map(_pass_text, step.passes))
        return text if step.repeat == 1 else f"repeat{{max={step.repeat}}}({text})"
    traits = traits_of(step)
    try:
        (invocation,) = PipelineText(str(Pipeline(step))).parse()
    except InputError:  # Text cannot say what its options are.
        return f"{traits.name}{{...}}"

    options = options_of(type(step)).values() if traits.built_in else ()
    public = {option.key for option in options if option.reader.label != "path"}
    shown = {str(a.key): _unless_private(a.value) if a.key in public else "..." for a in invocation.arguments}
    return format_invocation(invocation.name, shown)


def _unless_private(value: str | list[str]) -> object:
    if isinstance(value, list):
        return list(map(_unless_private, value))
    return "..." if _PRIVATE.search(value) else value


def _verification(verification: Verification | None) -> list[str]:
    if verification is None:
        return ["The export was not verified. `--verify` compares it with PyTorch."]
    runs = f"in onnxruntime, on {len(verification.samples)} sets of inputs"
    if any(output.relative_error is not None for output in verification.outputs):
        summary = f"It passed as a lossy model {runs}. That rules out a broken conversion, not a poor one."
    else:
        summary = f"It gave PyTorch's results within tolerance {runs}."
    shown = [output for output in verification.outputs if "logits" in output.name] or verification.outputs
    notes = (note for note in verification.notes if not re.search(r"(?<!\d)[/\\]", note))  # No paths.
    return [
        summary,
        "",
        *(f"- {_code(output.name)}: {_errors(output)}" for output in shown),
        *(f"- Note: {_code(note)}" for note in notes),
    ]


def _errors(output: OutputComparison) -> str:
    if output.relative_error is None:
        return f"largest error {output.max_abs_error or 0:.2g}"
    divergence = "" if output.kl_divergence is None else f", KL divergence {output.kl_divergence:.2g}"
    return f"relative error {output.relative_error:.2g}{divergence}"


def _printable(text: str) -> str:
    """Return the text as one line, without control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def _code(text: str) -> str:
    """Return the text as a Markdown code span, which nothing in it can end."""
    inner = _printable(text).replace("`", "'")
    return f"`{inner or ' '}`"


def _quoted(text: str) -> str:
    """Return the text as a YAML string on one line."""
    return json.dumps(_printable(text), ensure_ascii=False).translate(_ESCAPES)
