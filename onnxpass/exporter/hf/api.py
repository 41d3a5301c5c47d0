"""`onnxpass.export_pretrained`: load, capture, rewrite, verify and write."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxpass import storage
from onnxpass.errors import InputError, VerificationError
from onnxpass.exporter.api import checked_opset
from onnxpass.exporter.blocks.unrolling import COPIED
from onnxpass.exporter.hf.capture.all_parts import CapturedParts, capture_parts, make_plan
from onnxpass.exporter.hf.capture.experts import capturable_experts, define_expert_functions
from onnxpass.exporter.hf.capture.parts import ExportPlan
from onnxpass.exporter.hf.capture.patches import for_inference
from onnxpass.exporter.hf.capture.plans.last_logits import CountedLogitsPlan, LastLogitsPlan, is_causal
from onnxpass.exporter.hf.exported import Exported, ExportedPart
from onnxpass.exporter.hf.folder import side_files
from onnxpass.exporter.hf.folder.description import describe
from onnxpass.exporter.hf.folder.model_card import ModelCard
from onnxpass.exporter.hf.folder.writing import Written, check_output, write_folder
from onnxpass.exporter.hf.loading.share_data import check_shareable
from onnxpass.exporter.hf.loading.source import ModelSource, load
from onnxpass.exporter.hf.rewriting.merged_decoder import files_of
from onnxpass.exporter.hf.rewriting.part_passes import (
    RewrittenPart,
    finish_for_target,
    for_each_part,
    with_optimizer,
    with_repacking,
)
from onnxpass.exporter.hf.variants import Variant, digest_later, files_of_all, verification_of_all
from onnxpass.exporter.hf.verification import ExportVerifier
from onnxpass.exporter.raw_data import Preprocessor
from onnxpass.framework.consumer import UNEQUAL_BRANCHES, Consumer, OpForm
from onnxpass.framework.export_folder import ExportFolder
from onnxpass.framework.traits import Goal
from onnxpass.gc_pause import collection_paused
from onnxpass.graph.copying import copy_model
from onnxpass.graph.experts import FIRST_OPSET
from onnxpass.graph.walking import count_nodes
from onnxpass.inspection.summary import summarize_functions
from onnxpass.measure.calibrate.observing import Calibration
from onnxpass.measure.settings import Settings
from onnxpass.pipeline.hooks import Calibrator
from onnxpass.pipeline.runner import PassRun, Pipeline
from onnxpass.pipeline.weight_types import for_each_type
from onnxpass.targets.default import NO_TARGET


def export_pretrained(
    model: str | os.PathLike[str] | torch.nn.Module,
    output: str | os.PathLike[str],
    *,
    task: str | None = None,
    dtype: str | torch.dtype | None = None,
    opset: int | None = None,
    passes: Any = None,
    types: str | Sequence[str] = (),
    optimize: bool = True,
    merge_decoders: bool = False,
    dense_experts: bool = False,
    window_cache: bool = False,
    last_logits: bool | None = None,
    verify: bool | Mapping[str, Any] = False,
    processor: Any = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | os.PathLike[str] | None = None,
    ignore: str | Collection[str] = (),
    **layout: Any,
) -> Exported:
    """Export a Hugging Face model to a folder, with its config and its tokenizer or processor.

    Args:
        model: The hub id or folder of a checkpoint or an adapter. Or a transformers model or a `PeftModel`
            on any device, which is left as it was.
        output: The folder to write to.
        task: Such as "text-generation". By default the model's class tells.
        dtype: "float32", "float16" or "bfloat16". By default a model object's own, and otherwise float32.
        opset: The ONNX opset. By default PyTorch's.
        passes: Pipeline text, a pass, or a list of either, to run on each ONNX model.
        types: The types to write from one capture, such as "fp32,q8", for a target whose folder has several.
        optimize: Run the optimizer, after the leading passes that form functions and before the others.
        merge_decoders: Write an encoder-decoder's two decoders as one file, with their weights stored once.
        dense_experts: Run every expert of a mixture on every token, so that no shape depends on data.
        window_cache: Keep of a sliding-window layer's cache only what later tokens can see.
        last_logits: Give logits only for each row's last unmasked token. By default the target decides.
        verify: Compare with PyTorch before anything is written. A dict holds options of `onnxpass.verify`.
        processor: A tokenizer or processor to save, in place of the one that the model came with.
        trust_remote_code: Let the model's own Python files run.
        revision: The branch, tag or commit of a hub id.
        subfolder: Where the checkpoint is, inside the repository or the folder.
        base: For an adapter, the folder or hub id of the base model, in place of the one that it names.
        ignore: Names or globs of what the export may leave out, as a refusal gives them: a checkpoint's
            surplus or missing weights, its adapter, or generation settings that genai lacks.
        layout: The options of `onnxpass.save`, such as `external_data=True`.

    Raises:
        InputError: The model or an option cannot be used.
        ExportError: PyTorch could not capture or convert the model.
        VerificationError: The results differ from PyTorch's, or could not be compared.

    Example:
        onnxpass.export_pretrained("HuggingFaceTB/SmolLM2-135M", "smollm2", verify=True)
    """
    pipeline = Pipeline(passes or ())
    job = ExportJob(
        output=Path(output),
        opset=opset,
        pipeline=pipeline,
        types=for_each_type(pipeline, types),
        optimize=optimize,
        merge_decoders=merge_decoders,
        dense_experts=dense_experts,
        window_cache=window_cache,
        last_logits=last_logits,
        verify=_verify_settings(verify),
        layout=layout,
    )
    source = load(
        model,
        task,
        dtype,
        processor,
        trust_remote_code=trust_remote_code,
        revision=revision,
        subfolder=subfolder,
        base=base,
        keeps_dtype=job.shares_data,
        ignore=ignore,
    )
    exported = job.run(source)
    if exported.verification is not None and not exported.verification:
        raise VerificationError(f"{exported.verification.reason}; nothing was written")
    return exported


def _verify_settings(verify: bool | Mapping[str, Any]) -> Settings | None:
    if isinstance(verify, Mapping):
        return Settings(**verify)
    return Settings() if verify else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportJob:
    """The options of an export. Making one refuses those that cannot work, before a model is loaded.

    Attributes:
        types: What `for_each_type` made of the pipeline, and of the flag `activations`.
        calibration: What the user has said about the inputs that passes measure on.
        verify: The settings of the verification, or None for none.
        layout: The options of `onnxpass.save`.
        announce: Gets a few words on each activity as it starts.
    """

    output: Path
    opset: int | None = None
    pipeline: Pipeline = dataclasses.field(default_factory=Pipeline)
    types: Mapping[str, Pipeline] = dataclasses.field(default_factory=dict)
    activations: str | None = None
    calibration: Calibration | None = None
    optimize: bool = True
    merge_decoders: bool = False
    dense_experts: bool = False
    window_cache: bool = False
    last_logits: bool | None = None
    verify: Settings | None = None
    layout: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    announce: Callable[[str], None] = lambda activity: None

    def __post_init__(self) -> None:
        if self.verify is not None:
            ExportVerifier(self.verify)
        checked_opset(self.opset, "--opset")
        objection = self.consumer.objection(OpForm("If", features=[UNEQUAL_BRANCHES]))
        if self.merge_decoders and objection:
            raise InputError(f"{objection}; leave out --merge-decoders")
        check_output(self.output, self.layout)

    @property
    def pipelines(self) -> Mapping[str, Pipeline]:
        """The pipeline for each type, or else the only one."""
        return self.types or {"": self.pipeline}

    @property
    def consumer(self) -> Consumer:
        return self.pipeline.declared_goal().target or NO_TARGET

    @property
    def shares_data(self) -> bool:
        return bool(self.layout.get("share_data"))

    def run(self, source: ModelSource) -> Exported:
        """Export a loaded model. Nothing is written unless the verification, if there is one, holds."""
        start = time.perf_counter()
        # What the output or the target cannot take is refused first, since the capture is slow.
        if self.shares_data:
            check_shareable(source, self.output)
        companions = side_files.gather(source, self.output)
        folder = self.consumer.folder(describe(source, self.output, companions, self.layout))
        verifier = None if self.verify is None else ExportVerifier(self.verify, folder.verified_sizes)
        pipelines = self.pipelines
        calibration = self._calibration_for(source, Pipeline(*pipelines.values()).declared_goal())

        with for_inference(source.model):
            with collection_paused():
                plan, models, capture_notes = self._capture(source, folder, verifier)
            digest = digest_later(source, models.values())
            variants = {}
            for name, pipeline in pipelines.items():
                own = models if len(pipelines) == 1 else {part: copy_model(models[part]) for part in models}
                variants[name] = self._finish(plan, own, pipeline, folder, verifier, calibration)

        files = files_of_all(variants)
        verification = verification_of_all(variants)
        written = Written.nothing(files)
        if verification is None or verification:
            folder.prepare(files, digest)
            written = write_folder(files, folder, source.model.config, self.announce)
            if folder.source.files:  # Otherwise this is the checkpoint's own folder.
                card = ModelCard(source, self._flags(source), self.pipeline, verification, folder.usage())
                written = card.add_to(written, self.output)
        target_notes = dict.fromkeys(note for variant in variants.values() for note in variant.notes)
        return Exported(
            model_class=type(source.model).__name__,
            task=source.task.name,
            dtype=source.dtype_name,
            parts=tuple(
                _summary(path, model, written.models[path], variant.steps[path])
                for variant in variants.values()
                for path, model in variant.files.items()
            ),
            other_files=written.other_files,
            verification=verification,
            seconds=time.perf_counter() - start,
            notes=(*source.notes, *capture_notes, *target_notes, *written.notes),
            weights=source.weights,
        )

    def _flags(self, source: ModelSource) -> dict[str, object]:
        """Return the command's flags that decide what the files hold, apart from the passes."""
        calibration = self.calibration or Calibration()
        return {
            "task": source.task.name,
            "dtype": source.dtype_name,
            "types": ",".join(self.types),
            "activations": self.activations if self.types else None,
            "opset": self.opset,
            "trust_remote_code": source.trusts_code,
            "ignore": ",".join(source.ignored.patterns),
            "no_optimize": not self.optimize,
            "merge_decoders": self.merge_decoders,
            "dense_experts": self.dense_experts,
            "window_cache": self.window_cache,
            "last_logits": self.last_logits,
            "no_last_logits": self.last_logits is False,
            "calibration_data": calibration.data is not None and "DATA",
            "calibrate": calibration.wanted,
            "no_calibrate": calibration.wanted is False,
            **self.layout,
            "verify": self.verify is not None,
        }

    def _calibration_for(self, source: ModelSource, goal: Goal) -> Calibration:
        """Return the calibration with the model's own processor. Data that cannot be read is refused now."""
        calibration = dataclasses.replace(self.calibration or Calibration(), of_parts=True)
        if not goal.calibrates:
            return calibration
        preprocessor = Preprocessor(source.folder, source.model.config, source.processor, source.trusts_code)
        read = functools.cache(preprocessor.read)
        for path in (calibration.data, goal.data):
            if isinstance(path, str):
                read(path)
        return dataclasses.replace(calibration, read=read, prompts=preprocessor.prompts)

    def _capture(
        self, source: ModelSource, folder: ExportFolder, verifier: ExportVerifier | None
    ) -> CapturedParts:
        self.announce("finding the inputs")
        with capturable_experts(source.model, routed=self._routes_experts):
            plan = make_plan(
                source,
                uniform_cache=folder.uniform_cache,
                window_cache=self.window_cache,
                left_out=folder.left_out,
            )
            if self.merge_decoders or folder.merges_decoders:
                plan.merge_decoders()
            if folder.last_logits if self.last_logits is None else self.last_logits:
                plan = LastLogitsPlan(plan)
            elif folder.counts_logits and is_causal(plan):
                plan = CountedLogitsPlan(plan)
            if verifier is not None:
                verifier.samples(plan)  # Refuses a wrong --dim or --inputs before the slow part.
            captured = capture_parts(plan, self.opset, self.announce)
        for name, model in captured.models.items():
            define_expert_functions(model)
            folder.start(name, model)
        return captured

    @property
    def _routes_experts(self) -> bool:
        """Whether only the chosen experts run, which takes shapes that depend on data."""
        opsets = filter(None, (self.opset, self.pipeline.declared_goal().opset))
        is_possible = self.consumer.takes_data_dependent_shapes and all(n >= FIRST_OPSET for n in opsets)
        return is_possible and not self.dense_experts

    def _finish(
        self,
        plan: ExportPlan,
        models: Mapping[str, ir.Model],
        pipeline: Pipeline,
        folder: ExportFolder,
        verifier: ExportVerifier | None,
        calibration: Calibration,
    ) -> Variant:
        """Run the pipeline on the captured parts, put them into their files, and verify those."""
        hooks = [Calibrator(dataclasses.replace(calibration, of_several=len(models) > 1))]
        verify = None if verifier is None else verifier.part_settings
        parts = {}
        pipeline = with_optimizer(pipeline) if self.optimize else pipeline
        with collection_paused():
            for name, own in for_each_part(pipeline, models).items():
                parts[name] = RewrittenPart(name, models[name], self.announce, verify)
                own = Pipeline(with_repacking(own, models[name]), *folder.last_passes(name, models[name]))
                parts[name].run(own, hooks, keeps_opset=bool(self.opset), shares_data=self.shares_data)
        notes = finish_for_target(parts, folder)
        files = files_of(plan, models)
        paths = folder.model_paths(files)
        # No graph changes from here on: what is verified is what is written.
        verification = None
        if verifier is not None:
            self.announce("verifying")
            verification = verifier.verify(plan, parts, files)
        steps = {
            paths[name]: [s for part in plan.parts_in(name) for s in parts[part].steps] for name in files
        }
        return Variant({paths[name]: files[name] for name in files}, steps, notes, verification)


def _summary(path: str, model: ir.Model, saved: storage.Saved, steps: Sequence[PassRun]) -> ExportedPart:
    """Describe one ONNX file, on whose parts these passes ran."""
    return ExportedPart(
        name=Path(path).stem,
        files=saved.files,
        bytes_written=saved.bytes_written,
        inputs=tuple(value.name or "" for value in model.graph.inputs),
        outputs=tuple(value.name or "" for value in model.graph.outputs),
        nodes=count_nodes(model),
        functions=summarize_functions(model),
        passes=tuple(steps),
        copied_blocks=model.meta.get(COPIED, 0),
    )
