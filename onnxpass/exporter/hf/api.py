"""`onnxpass.export_pretrained`."""

import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxpass import storage
from onnxpass.errors import ExportError, InputError, VerificationError, did_you_mean, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.api import checked_opset
from onnxpass.exporter.blocks.unrolling import COPIED
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.capture.narrowed_axes import NarrowedAxis
from onnxpass.exporter.hf import pipelines
from onnxpass.exporter.hf.capture.inputs import HEIGHT, WIDTH, Tensors
from onnxpass.exporter.hf.capture.parts import Plan, export_part
from onnxpass.exporter.hf.capture.patches import dense_experts, implementation
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.folder import description, side_files
from onnxpass.exporter.hf.loading import matching, sharing
from onnxpass.exporter.hf.loading.source import Source, load
from onnxpass.exporter.hf.report import Exported, ExportedPart
from onnxpass.exporter.hf.verification import Checker, joined, of_part
from onnxpass.exporter.verify.onnx_checker import warn_if_invalid
from onnxpass.exporter.weights.stored import dry_run
from onnxpass.framework.consumer import UNEQUAL_BRANCHES, Consumer, OpForm
from onnxpass.framework.export_folder import ExportFolder
from onnxpass.framework.traits import Goal, aiming
from onnxpass.gc_pause import collection_paused
from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import count_nodes
from onnxpass.inspection.summary import summarize_functions
from onnxpass.measure.report import Verification
from onnxpass.measure.run.pieces import weight_bytes
from onnxpass.measure.settings import Settings
from onnxpass.pipeline.hooks import FoldedModules, SharedWeights
from onnxpass.pipeline.runner import Hook, PassRun, Pipeline, run
from onnxpass.pipeline.verifying import Verifier
from onnxpass.storage.options import SaveOptions, output_file
from onnxpass.targets.default import NO_TARGET


def export_pretrained(
    model: str | os.PathLike[str] | torch.nn.Module,
    output: str | os.PathLike[str],
    *,
    task: str | None = None,
    dtype: str | torch.dtype | None = None,
    opset: int | None = None,
    passes: Any = None,
    optimize: bool = True,
    merge_decoders: bool = False,
    verify: bool | Mapping[str, Any] = False,
    processor: Any = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    ignore: str | Collection[str] = (),
    **layout: Any,
) -> Exported:
    """Export a Hugging Face model to a folder, with its config and its tokenizer or processor.

    Args:
        model: A hub id, a folder, or a transformers model on any device, which is left as it was.
        output: The folder to write to.
        task: Such as "text-generation". By default the model's class tells.
        dtype: "float32", "float16" or "bfloat16". By default a model object's own, and otherwise float32.
        opset: The ONNX opset. By default PyTorch's.
        passes: Pipeline text, a pass, or a list of either, to run on each ONNX model.
        optimize: Run the optimizer, after the leading passes that form functions and before the others.
        merge_decoders: Write an encoder-decoder's two decoders as one file, with their weights stored once.
        verify: Compare with PyTorch before anything is written. A dict holds options of `onnxpass.verify`.
        processor: A tokenizer or processor to save, in place of the one that the model came with.
        trust_remote_code: Let the model's own Python files run.
        revision: The branch, tag or commit of a hub id.
        subfolder: Where the checkpoint is, inside the repository or the folder.
        ignore: Names or globs of what the export may leave out, as a refusal gives them: a checkpoint's
            surplus or missing weights, its adapter, or generation settings that genai lacks.
        layout: The options of `onnxpass.save`, such as `external_data=True`.

    Raises:
        InputError: The model or an option cannot be used.
        ExportError: PyTorch could not capture or convert the model.
        VerificationError: The results differ from PyTorch's, or could not be compared.
    """
    job = Job(
        output=Path(output),
        opset=opset,
        pipeline=Pipeline(passes or ()),
        optimize=optimize,
        merge_decoders=merge_decoders,
        checker=Checker(Settings(**verify if isinstance(verify, Mapping) else {}))
        if verify or verify == {}
        else None,
        layout=layout,
    )
    options = {"trust_remote_code": trust_remote_code, "revision": revision, "subfolder": subfolder}
    source = load(model, task, dtype, processor, keeps_dtype=job.shares_data, ignore=ignore, **options)  # type: ignore[arg-type]
    exported = job.run(source)
    if exported.verification is not None and not exported.verification:
        raise VerificationError(f"{exported.verification.reason}; nothing was written")
    return exported


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Everything about an export but the model. What cannot work is refused before that is loaded."""

    output: Path
    opset: int | None = None
    pipeline: Pipeline = dataclasses.field(default_factory=Pipeline)
    hooks: Sequence[Hook] = ()
    optimize: bool = True
    merge_decoders: bool = False
    checker: Checker | None = None
    layout: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    announce: Callable[[str], None] = lambda activity: None

    def __post_init__(self) -> None:
        checked_opset(self.opset, "--opset")
        objection = self.consumer.objection(OpForm("If", features=[UNEQUAL_BRANCHES]))
        if self.merge_decoders and objection:
            raise InputError(f"{objection}; leave out --merge-decoders")
        known = [field.name for field in dataclasses.fields(SaveOptions)]
        for name in self.layout.keys() - known:
            raise InputError(f"export_pretrained has no option {name!r}{did_you_mean(name, known)}")
        SaveOptions(**self.layout)
        if self.output.suffix == ".onnx" and not self.output.is_dir():
            raise InputError(f"the output is a folder of several files; give one such as {self.output.stem}/")
        existing = next(path for path in (self.output, *self.output.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"{existing} is not a folder that can be written to; choose another output")

    @property
    def consumer(self) -> Consumer:
        return self.pipeline.declared_goal().target or NO_TARGET

    @property
    def shares_data(self) -> bool:
        return bool(self.layout.get("share_data"))

    def run(self, source: Source) -> Exported:
        """Nothing is written unless the verification, if there is one, holds."""
        start, notes, model = time.perf_counter(), list(source.notes), source.model
        if self.shares_data:
            sharing.check_shareable(source, self.output)
        copied = side_files.gather(source, self.output)
        folder = self.consumer.folder(description.describe(source, self.output, copied))
        if self.checker:
            self.checker.fixed_sizes = folder.verified_sizes
        with (
            torch_private.patching,
            torch.no_grad(),
            preserved(model, training=False),
            implementation(model, "attn", "eager"),
        ):
            with collection_paused():
                plan, samples, models = self._export(source, folder, notes)
                notes += matching.check_missing(plan, models)
                verifiers = (
                    {name: self.checker.verifier(m) for name, m in models.items()} if self.checker else {}
                )
                rewritten = self._rewrite(models, verifiers)
            for name, part in rewritten.items():
                notes += folder.finish(name, part.model, part.values_by_first_name())
            # No graph changes from here on: what is verified is what is written.
            models = plan.files(models)
            verification = self._verify(plan, samples, rewritten, verifiers, models)
        steps = {name: [s for part in plan.parts_in(name) for s in rewritten[part].steps] for name in models}
        is_written = verification is None or bool(verification)
        saved = self._save(models, folder) if is_written else dict.fromkeys(models, storage.Saved((), 0))
        beside = folder.side_files({name: saved[name].files for name in saved}) if is_written else {}
        other_files = side_files.write({output_file(self.output / name): beside[name] for name in beside})
        notes += [note for result in saved.values() for note in result.notes]
        if is_written:
            notes += side_files.leftovers(
                self.output, model.config, [part.files[0] for part in saved.values()], other_files
            )
        return Exported(
            model_class=type(model).__name__,
            task=source.task.name,
            dtype=str(model.dtype).removeprefix("torch."),
            parts=tuple(_describe(name, models[name], saved[name], steps[name]) for name in models),
            other_files=other_files,
            verification=verification,
            seconds=time.perf_counter() - start,
            notes=tuple(notes),
            weights=source.weights,
        )

    def _export(
        self, source: Source, folder: ExportFolder, notes: list[str]
    ) -> tuple[Plan, list[Tensors], dict[str, ir.Model]]:
        self.announce("finding the inputs")
        try:
            with dry_run(), dense_experts(source.model):
                plan = plan_for(source, uniform_cache=folder.uniform_cache)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"{type(source.model).__name__} does not run on the inputs that its config suggests "
                f"({type(error).__name__}: {one_line(error, 200)}); use onnxpass.export with an example"
            ) from error
        if plan.has_dynamic_image:
            with warnings.catch_warnings(record=True, action="always", category=NarrowedAxis) as caught:
                try:
                    exported = self._export_parts(plan, folder)
                    failures: list[Any] = [
                        w.message for w in caught if getattr(w.message, "axis", "") in (HEIGHT, WIDTH)
                    ]
                except ExportError as error:
                    failures = [error]
            if not failures:
                for w in caught:
                    warnings.warn_explicit(w.message, w.category, w.filename, w.lineno)
                return exported
            notes.append(f"the image has a fixed size: {one_line(failures[0], 300)}")
            with dry_run(), dense_experts(source.model):
                plan = plan.with_fixed_image_size()
        return self._export_parts(plan, folder)

    def _export_parts(
        self, plan: Plan, folder: ExportFolder
    ) -> tuple[Plan, list[Tensors], dict[str, ir.Model]]:
        if self.merge_decoders or folder.merges_decoders:
            plan.merge_decoders()
        samples, models = self.checker.samples(plan) if self.checker else [], {}
        for part in plan.parts:
            self.announce(f"exporting {part.name}.onnx")
            try:
                models[part.name] = export_part(plan.model, part, self.opset)
            except ExportError as error:  # `export`'s way out names arguments that are not ours.
                raise ExportError(f"{part.name}.onnx: {error.problem}; try onnxpass.export") from error
        return plan, samples, models

    def _rewrite(
        self, models: dict[str, ir.Model], verifiers: Mapping[str, Verifier]
    ) -> dict[str, pipelines.Rewritten]:
        pipeline = pipelines.with_optimizer(self.pipeline) if self.optimize else self.pipeline
        parts = {}
        for name, own in pipelines.for_each_part(pipeline, models).items():
            model = models[name]
            parts[name] = pipelines.Rewritten(model, name, self.announce)
            verifying = [verifiers[name]] if verifiers else []
            with aiming(model, Goal(opset=self.opset and opset_of(model.graph))):
                held = [SharedWeights()] if self.shares_data else []
                run(own, model, [*held, FoldedModules(own), parts[name], *verifying, *self.hooks])
            warn_if_invalid(model, f"{name}.onnx")
        return parts

    def _verify(
        self,
        plan: Plan,
        samples: list[Tensors],
        parts: dict[str, pipelines.Rewritten],
        verifiers: Mapping[str, Verifier],
        files: dict[str, ir.Model],
    ) -> Verification | None:
        """PyTorch judges the last exact form of each part, and that form judges what was made of it."""
        if self.checker is None:
            return None
        self.announce("verifying")
        changed = {name for name, part in parts.items() if verifiers[name].exact is not part.model}
        exact = plan.files({name: verifiers[name].exact for name in parts}) if changed else files
        if not (verification := self.checker.check(plan, samples, exact)):
            return verification
        shown = {}
        for name, part in parts.items():
            again = verifiers[name].finish(part.model)
            if again is not None and (verifiers[name].goal.loss.error or not again):
                shown[name] = again if len(parts) == 1 else of_part(name, again)
        verification = joined(verification, list(shown.values()))
        # Its parts have only run apart.
        for name in (
            name for name in files if name not in parts and changed.intersection(plan.parts_in(name))
        ):
            verification = verification and self.checker.check_loads(name, files[name], verification)
        return verification

    def _save(self, models: dict[str, ir.Model], folder: ExportFolder) -> dict[str, storage.Saved]:
        paths = {name: output_file(self.output / folder.model_path(name, models[name])) for name in models}
        layout = folder.save_options(self.layout)
        saved: dict[str, storage.Saved] = {}
        # The largest first: if its layout or the disk refuses it, no file has changed.
        for name in sorted(models, key=lambda name: -weight_bytes(models[name])):
            self.announce(f"writing {name}.onnx")
            try:
                saved[name] = storage.save(models[name], paths[name], **layout)
            except InputError as error:
                if not saved:
                    raise
                written = ", ".join(paths[done].name for done in saved)
                raise InputError(f"{error} (the folder is incomplete: only {written} got written)") from error
        return saved


def _describe(name: str, model: ir.Model, saved: storage.Saved, steps: list[PassRun]) -> ExportedPart:
    return ExportedPart(
        name=name,
        files=saved.files,
        bytes_written=saved.bytes_written,
        inputs=tuple(value.name or "" for value in model.graph.inputs),
        outputs=tuple(value.name or "" for value in model.graph.outputs),
        nodes=count_nodes(model),
        functions=summarize_functions(model),
        passes=tuple(steps),
        copied_blocks=model.meta.get(COPIED, 0),
    )
