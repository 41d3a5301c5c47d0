"""A target's part in an export: what it is told of the model, and what it adds to the folder."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError

# The entry of `config.json` in a folder with several types: the digest of the model in each file.
DIGESTS = "onnxpass_digests"


def as_json(settings: Mapping[str, Any]) -> bytes:
    """Return the content of a JSON file."""
    return json.dumps(settings, indent=2).encode() + b"\n"


class Tokenizer(NamedTuple):
    """A model's tokenizer, as transformers loads it.

    Attributes:
        class_name: Such as "GPT2Tokenizer".
        special_tokens: Their texts by role, such as `{"eos_token": "</s>"}`.
        end_token: The id of the token that ends a text or a turn.
        definition: The text of `tokenizer.json`, or None if this tokenizer cannot be written as one.
        has_definition_file: Whether the folder has that file already.
        is_file_outdated: Whether that file encodes otherwise than transformers, which applies the config.
        config: What the folder's `tokenizer_config.json` holds.
        effective_config: Settings of that file as they are in effect, whether it has them or not.
        input_names: The inputs that it makes for the model.
        chat_template: Its text, or several by name, from whichever files hold them.
    """

    class_name: str
    special_tokens: Mapping[str, Any]
    end_token: int | None
    definition: str | None
    has_definition_file: bool
    is_file_outdated: bool
    config: Mapping[str, Any]
    effective_config: Mapping[str, Any]
    input_names: Sequence[str]
    chat_template: str | Mapping[str, str] | None

    @property
    def implied_config(self) -> dict[str, Any]:
        """The settings that transformers takes from the tokenizer's class, which other libraries lack."""
        return {"tokenizer_class": self.class_name, **self.special_tokens}

    def definition_file(self) -> dict[str, bytes]:
        """Return `tokenizer.json` by its name, if the folder lacks it. Raises InputError if there is none."""
        if self.has_definition_file:
            return {}
        if self.definition is None:
            raise InputError(f"a {self.class_name} has no tokenizer.json")
        return {"tokenizer.json": self.definition.encode()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretrained:
    """What a target is told of the Hugging Face model that is being exported. It holds no torch object.

    Attributes:
        task: Such as "text-generation".
        generates: Whether the model generates tokens in that task.
        dtype: That of its weights, such as "float32".
        config: The model's config.
        text_config: The part of it for the language model, which may be all of it.
        generation: Each generation setting that transformers defines, or None where it is unset.
        context_length: The most tokens that the config allows, if it names a limit.
        cache_switches: The lengths of text past which the cache must be computed again.
        output: The folder that is written to.
        holds_checkpoint: Whether a checkpoint lies there, which its side files must go on describing.
        layout: The keywords for `onnxpass.save`, each with the user's choice or else its default.
        wants_data_files: Whether any of them asks for external data.
        files: The config, tokenizer and processor files, by their path in the folder. It is empty if
            `output` is the model's own folder, which has them already.
        settings: Returns what one of those JSON files holds, wherever it lies, or else an empty dict.
        earlier_settings: The same for a file that is in `output` already.
        load_processor_settings: Returns all settings of the image processor or feature extractor, or None
            if there is neither. Raises InputError on failure.
        load_tokenizer: Returns the tokenizer, or None if there is none. Raises InputError on failure.
        ignores_gap: Tells whether padding in the middle of a text leaves the model's logits unchanged,
            with or without position ids.
        refuse: Takes names, a problem and a way out. Raises InputError unless `--ignore` covers the names.
    """

    task: str
    generates: bool
    dtype: str
    config: Mapping[str, Any]
    text_config: Mapping[str, Any]
    generation: Mapping[str, Any]
    context_length: int | None
    cache_switches: frozenset[int]
    output: Path
    holds_checkpoint: bool
    layout: Mapping[str, Any]
    wants_data_files: bool
    files: Mapping[str, bytes]
    settings: Callable[[str], dict[str, Any]]
    earlier_settings: Callable[[str], dict[str, Any]]
    load_processor_settings: Callable[[], dict[str, Any] | None]
    load_tokenizer: Callable[[], Tokenizer | None]
    ignores_gap: Callable[[bool], bool]
    refuse: Callable[[Iterable[str], str, str], None]


class ExportFolder:
    """The folder that one export writes. A target subclasses it, and names the subclass as its `folder`.

    It is made before the model is captured, which is the time to refuse a model by raising InputError.
    The methods are then called in the order in which they stand here, the second to fourth for each type.

    Attributes:
        source: The model that is being exported.
        types: The names that `--types` takes, each with the pipeline text that makes such a model.
        uniform_cache: Pad the keys and values of all layers to one number of heads and one size.
        merges_decoders: Write an encoder-decoder's two decoders as one file, as `--merge-decoders` does.
        last_logits: Give only each row's last logits, unless the user says otherwise.
        counts_logits: Otherwise give a causal decoder the input `num_logits_to_keep`.
        left_out: What the model is to do without: an encoder's optional inputs and outputs, or a causal
            model's `position_ids`, which it then counts from the mask.
        most_data_files: Refuse a model that would have more.
        largest_data_file: Refuse one with a data file of more bytes.
        verified_sizes: The axes that `--verify` keeps at one size, by name.

    Example:
        class PocketFolder(ExportFolder):
            def side_files(self, saved):
                return {**super().side_files(saved), "pocket.txt": self.source.task.encode()}
    """

    types: Mapping[str, str] = {}
    uniform_cache = False
    merges_decoders = False
    last_logits = False
    counts_logits = False
    left_out: Collection[str] = ()
    most_data_files: float = math.inf
    largest_data_file: float = math.inf
    verified_sizes: Mapping[str, int] = {}

    def __init__(self, source: Pretrained) -> None:
        self.source = source

    def start(self, name: str, model: ir.Model) -> None:
        """Make the first changes to one part's graph, just after it is captured."""

    def last_passes(self, name: str, model: ir.Model) -> Iterable[str]:
        """Return pipeline text to run after the user's passes, given one part as it was captured."""
        return ()

    def finish(self, name: str, model: ir.Model, ports: Mapping[str, ir.Value]) -> Iterable[str]:
        """Make the last changes to one part's graph, after the passes and before it is verified.

        Args:
            name: The part, such as "model" or "encoder_model".
            ports: The graph's inputs and outputs that the passes left, by the names that the exporter gave.

        Returns:
            Notes for the user.
        """
        return ()

    def model_paths(self, models: Mapping[str, ir.Model]) -> Mapping[str, str]:
        """Return where in the folder each of these models is saved, by its name."""
        return {name: f"{name}.onnx" for name in models}

    def prepare(self, files: Mapping[str, ir.Model], digest: Callable[[], str]) -> None:
        """Take the last chance to refuse, before the first file is written.

        Args:
            files: The models of all types, by their path in the folder.
            digest: Reads the captured weights, and returns a text that only this model, config and task give.
        """
        earlier = self.source.earlier_settings("config.json").get(DIGESTS)
        paths = (self.source.output / path for path in earlier) if isinstance(earlier, dict) else ()
        if self.source.files and (file := next(filter(Path.is_file, paths), None)):
            raise InputError(
                f"{file} needs the config.json that this export would replace; choose another output"
            )

    def save_options(self, model: ir.Model) -> Mapping[str, Any]:
        """Return the keywords with which `onnxpass.save` writes this model."""
        return self.source.layout

    def side_files(self, saved: Mapping[str, Sequence[Path]]) -> Mapping[str, bytes]:
        """Return the other files to write, by their path in the folder.

        Args:
            saved: For each model's path, which is written by now, its graph's file and then its data files.
        """
        return self.source.files

    def usage(self) -> Sequence[str]:
        """Return lines of Markdown for the model card, which say how to load the folder."""
        return ()
