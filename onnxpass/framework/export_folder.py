"""A target's part in an export: what it is told of the model, and what it adds to the folder."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir


class Tokenizer(NamedTuple):
    """A model's tokenizer, as transformers loads it.

    Attributes:
        class_name: Such as "GPT2Tokenizer".
        special_tokens: Their texts by role, such as `{"eos_token": "</s>"}`.
        end_token: The id of the token that ends a text or a turn.
        definition: The text of `tokenizer.json`, or None if this tokenizer cannot be written as one.
        has_definition_file: Whether the folder has that file already.
        config: What the folder's `tokenizer_config.json` holds.
    """

    class_name: str
    special_tokens: Mapping[str, Any]
    end_token: int | None
    definition: str | None
    has_definition_file: bool
    config: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretrained:
    """What a target is told of the Hugging Face model that is being exported. It holds no torch object.

    Attributes:
        task: Such as "text-generation".
        generates: Whether the model generates tokens in that task.
        config: The model's config.
        text_config: The part of it for the language model, which may be all of it.
        generation: Each generation setting that transformers defines, or None where it is unset.
        context_length: The most tokens that the config allows, if it names a limit.
        cache_switches: The lengths of text past which the cache must be computed again.
        output: The folder that is written to.
        files: The config, tokenizer and processor files, by their path in the folder. It is empty if
            `output` is the model's own folder, which has them already.
        load_tokenizer: Returns the tokenizer, or None if there is none. Raises InputError on failure.
        ignores_gap: Tells whether padding in the middle of a text leaves the model's logits unchanged,
            with or without position ids.
        refuse: Takes names, a problem and a way out. Raises InputError unless `--ignore` covers the names.
    """

    task: str
    generates: bool
    config: Mapping[str, Any]
    text_config: Mapping[str, Any]
    generation: Mapping[str, Any]
    context_length: int | None
    cache_switches: frozenset[int]
    output: Path
    files: Mapping[str, bytes]
    load_tokenizer: Callable[[], Tokenizer | None]
    ignores_gap: Callable[[bool], bool]
    refuse: Callable[[Iterable[str], str, str], None]


class ExportFolder:
    """The folder that one export writes. A target subclasses it, and names the subclass as its `folder`.

    It is made before the model is captured, which is the time to refuse a model by raising InputError.
    The methods are then called in the order in which they stand here.

    Attributes:
        source: The model that is being exported.
        uniform_cache: Pad the keys and values of all layers to one number of heads and one size.
        merges_decoders: Write an encoder-decoder's two decoders as one file, as `--merge-decoders` does.
        last_logits: Give only each row's last logits, unless the user says otherwise.
        verified_sizes: The axes that `--verify` keeps at one size, by name.

    Example:
        class PocketFolder(ExportFolder):
            def side_files(self, saved):
                return {**super().side_files(saved), "pocket.txt": self.source.task.encode()}
    """

    uniform_cache = False
    merges_decoders = False
    last_logits = False
    verified_sizes: Mapping[str, int] = {}

    def __init__(self, source: Pretrained) -> None:
        self.source = source

    def finish(self, name: str, model: ir.Model, ports: Mapping[str, ir.Value]) -> Iterable[str]:
        """Make the last changes to one part's graph, after the passes and before it is verified.

        Args:
            name: The part, such as "model" or "encoder_model".
            ports: The graph's inputs and outputs that the passes left, by the names that the exporter gave.

        Returns:
            Notes for the user.
        """
        return ()

    def model_path(self, name: str, model: ir.Model) -> str:
        """Return where in the folder the model of this name is saved."""
        return f"{name}.onnx"

    def save_options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the keywords for `onnxpass.save`, from those that the user gave."""
        return given

    def side_files(self, saved: Mapping[str, Sequence[Path]]) -> Mapping[str, bytes]:
        """Return the other files to write, by their path in the folder.

        Args:
            saved: For each model, which is written by now, its graph's file and then its data files.
        """
        return self.source.files
