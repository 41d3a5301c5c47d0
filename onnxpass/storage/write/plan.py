"""Deciding where each tensor goes: into the graph file, into a new data file, or nowhere if it is shared."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.storage import shared_files
from onnxpass.storage.options import DEFAULT_SIZE_THRESHOLD, SaveOptions
from onnxpass.storage.origin import Origin, origin_of
from onnxpass.storage.read.references import ReferenceChecker
from onnxpass.storage.write.checksums import check_extras, has_checksum
from onnxpass.storage.write.duplicates import merge_initializers, same_content, same_storage
from onnxpass.storage.write.layout import MAX_GRAPH_BYTES, Blob, DataLayout, must_stay_in_graph, pack
from onnxpass.storage.write.skeleton import Hole, Skeleton
from onnxpass.tensors.file_ranges import HeldFile, Range
from onnxpass.tensors.files import FileTensor
from onnxpass.units import format_size


class SavePlan:
    """Where a save puts each tensor. Every hole of the skeleton is in exactly one of the four collections.

    Attributes:
        embedded: The tensors that go into the graph file.
        merged: Those that are dropped for an equal one in the graph file.
        shared: Those that stay in the input's data files.
        written: Those that go to a new data file.
    """

    def __init__(self, model: ir.Model, folder: Path, options: SaveOptions) -> None:
        self._folder = folder
        self.options = options
        self._skeleton = Skeleton(model)
        self.holes = self._skeleton.holes
        self.notes: list[str] = []
        self.embedded: list[Hole] = []
        self.merged: dict[Hole, Hole] = {}
        self.shared: dict[Hole, Range] = {}
        self.written: dict[Hole, Blob] = {}
        in_files = _adopt_external_tensors(self.holes, model.metadata_props.get(shared_files.KEY))
        self.origin = origin_of(model) or Origin.of(in_files)
        if self.origin.loss:
            raise InputError(self.origin.loss)
        self._skeleton.drop_repeated_types(model.graph, keep=self.origin.declared)
        self.layout = self._choose_layout(self.origin.layout)
        self._assign()
        if self.graph_size > MAX_GRAPH_BYTES and not self.layout.external and not options.embed_data:
            self.notes.append(f"the weights moved to external data: {self._too_large()}")
            self.layout = DataLayout(external=True)
            self._assign()
        if self.graph_size > MAX_GRAPH_BYTES:
            way_out = "leave out --embed-data" if options.embed_data else "lower --size-threshold"
            raise InputError(f"{self._too_large()}; {way_out}")
        check_extras([*self.embedded, *self.written])
        self.shards = pack(list(dict.fromkeys(self.written.values())), self.layout, options.max_shard_size)
        self.wants_checksums = any(map(has_checksum, self.written))
        self._explain()

    @property
    def suffix(self) -> str:
        return ".safetensors" if self.layout.safetensors else self.options.data_suffix or ".data"

    def fill_graph(self) -> None:
        """Fill the holes of the embedded and the shared tensors."""
        for hole in self.embedded:
            hole.embed()
        files = {}
        for hole, source in self.shared.items():
            assert isinstance(hole.tensor, FileTensor)
            location = source.file.path.relative_to(self._folder).as_posix()
            hole.refer(location, source.offset, hole.tensor.extras)
            files[location] = source.file
        self._skeleton.set_metadata(shared_files.KEY, shared_files.record(files) if files else None)

    def graph(self, shard_names: Sequence[str], checksums: Sequence[str]) -> bytes:
        """Return the graph file's bytes, with references to shards of these names."""
        for hole, blob in self.written.items():
            extras = {"checksum": checksums[blob.shard]} if has_checksum(hole) else {}
            hole.refer(shard_names[blob.shard], blob.offset, extras)
        content = self._skeleton.to_bytes()
        if len(content) > MAX_GRAPH_BYTES:
            raise InputError(f"the graph takes {format_size(len(content))}, over 2 GiB; use --external-data")
        return content

    def _choose_layout(self, own: DataLayout) -> DataLayout:
        """Return the model's `own` layout, changed as far as the options ask."""
        options = self.options
        if options.embed_data:
            return DataLayout()
        if options.share_data:
            return DataLayout(external=own.external)
        if options.external_data:
            own = DataLayout()
        if options.data_format or options.data_suffix:
            own = dataclasses.replace(own, safetensors=options.data_format == "safetensors")
        return dataclasses.replace(own, external=own.external or options.asks_for_data_files)

    def _assign(self) -> None:
        """Mark each hole as embedded, merged, shared or written to a data file, and estimate `graph_size`."""
        holes = [hole for hole in self.holes if hole not in self.merged]
        weights = []
        if self.layout.external or self.options.dedupe_weights or self.options.share_data:
            weights = [hole for hole in holes if hole.can_leave and not must_stay_in_graph(hole.tensor)]
        if self.options.share_data:
            weights = self._share(weights)
        self._place_large(weights)
        elsewhere = {*self.merged, *self.shared, *self.written}
        self.embedded = [hole for hole in holes if hole not in elsewhere]
        self.graph_size = sum(hole.graph_bytes() for hole in self.embedded)
        if self.graph_size > MAX_GRAPH_BYTES // 8:  # Measuring the rest costs as much as writing it.
            self.graph_size += self._skeleton.proto.ByteSize()

    def _share(self, weights: list[Hole]) -> list[Hole]:
        """Share the weights that lie in data files. Return the new ones; those that were embedded stay so."""
        self.shared = {hole: source for hole in weights if (source := self._shareable(hole))}
        self._check_shared_files()
        others = (hole for hole in weights if hole not in self.shared)
        return [hole for hole in others if not isinstance(hole.tensor, ir.serde.TensorProtoTensor)]

    def _place_large(self, weights: list[Hole]) -> None:
        """Send the weights that reach the size threshold to data files, or merge them in the graph."""
        options = self.options
        threshold = DEFAULT_SIZE_THRESHOLD if options.size_threshold is None else options.size_threshold
        large = [hole for hole in weights if hole.tensor.nbytes >= threshold]
        if self.layout.external:
            firsts = same_content(large) if options.dedupe_weights else same_storage(large)
            blobs = {first: Blob(first.tensor, first.name, first.tensor.nbytes) for first in firsts.values()}
            self.written = {hole: blobs[first] for hole, first in firsts.items()}
        elif options.dedupe_weights:
            self.merged = merge_initializers(self._skeleton, large)

    def _shareable(self, hole: Hole) -> Range | None:
        tensor = hole.tensor
        if isinstance(tensor, FileTensor) and not isinstance(tensor.source.file, HeldFile):
            return tensor.source
        return None

    def _check_shared_files(self) -> None:
        for file in dict.fromkeys(source.file for source in self.shared.values()):
            if not file.path.is_relative_to(self._folder):
                is_linked = not file.path.is_relative_to(file.folder)
                way_out = "" if is_linked else f"write the output into {file.folder}, or "
                raise InputError(
                    f"--share-data: a model in {self._folder} cannot reach {file.path}, since data must be "
                    f"inside the model's folder; {way_out}leave out --share-data"
                )
            file.check_unchanged()

    def _too_large(self) -> str:
        return f"the graph file would take {format_size(self.graph_size)}, and protobuf holds at most 2 GiB"

    def _explain(self) -> None:
        options = self.options
        if options.share_data and not self.shared:
            self.notes.append(
                "--share-data: the model has no external data to share, or none that is unchanged"
            )
        if over := [s for s in self.shards if s.size > (options.max_shard_size or s.size)]:
            self.notes.append(
                f"{len(over)} of the shards are over --max-shard-size, since a tensor is never split; "
                f"the first holds {over[0].blobs[0].name!r} ({format_size(over[0].size)})"
            )
        if options.dedupe_weights:
            repeats = [*self.merged, *(h for h, blob in self.written.items() if h.tensor is not blob.tensor)]
            saved = format_size(sum(hole.tensor.nbytes for hole in repeats))
            self.notes.append(f"repeated weights stored once: {len(repeats)}, which saves {saved}")
        if any(map(has_checksum, self.embedded)):
            self.notes.append("tensors that moved into the graph passed their checksum, and have none there")


def _adopt_external_tensors(holes: list[Hole], shared_entry: str | None) -> list[FileTensor]:
    """Return the tensors that lie in files, after checking those from `onnx_ir.load` as `load` would."""
    external = [(hole, hole.tensor) for hole in holes if isinstance(hole.tensor, ir.ExternalTensor)]
    # onnx-ir forgets to tell the tensors in functions where their model is.
    usual_folder = next((tensor.base_dir for _, tensor in external if tensor.base_dir), "")
    references: dict[str, ReferenceChecker] = {}
    adopted = []
    for hole, tensor in external:
        if not isinstance(tensor, FileTensor):
            folder = os.fspath(tensor.base_dir or usual_folder)
            if folder not in references:
                references[folder] = ReferenceChecker(Path(folder))
            hole.tensor = tensor = references[folder].adopt(tensor, hole.name)
        adopted.append(tensor)
    shared_files.mark_changed(adopted, shared_entry)
    if problem := next((tensor.problem for tensor in adopted if tensor.problem), None):
        raise InputError(problem)
    return adopted
