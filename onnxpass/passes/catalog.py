"""The table of built-in passes. It imports nothing from onnx, so that `--help` is quick."""

from typing import NamedTuple

from onnxpass.targets.catalog import TARGETS


class Entry(NamedTuple):
    """Where a built-in pass is defined, and how the command line spells it.

    Attributes:
        class_name: Its class in `onnxpass.passes`.
        module: The module there that defines it.
        flag: The help text of its flag, or None if only pipeline text reaches the pass.
        argument: The placeholder of the flag's value, which sets the pass's first option.
        spelling: The flag, if it is not `--` and the pass's name.
    """

    class_name: str
    module: str
    flag: str | None = None
    argument: str | None = None
    spelling: str | None = None

    def flag_for(self, name: str) -> str:
        return self.spelling or f"--{name}"

    @property
    def takes_lists(self) -> bool:
        """Whether the flag's value is a list, as a placeholder such as NAMES or OLD=NEW,... shows."""
        return str(self.argument).endswith(("S", "..."))


TOPICS = {
    "functions": {
        "to-functions": Entry(
            "ToFunctions", "to_functions", "turn modules into calls to shared functions", "SELECTORS"
        ),
        "find-blocks": Entry("FindBlocks", "find_blocks", "write scopes for repeated blocks that have none"),
        "inline-functions": Entry("InlineFunctions", "inline_functions", "replace calls by their bodies"),
        "merge-functions": Entry(
            "MergeFunctions", "merge_functions", "merge functions whose bodies are equal"
        ),
        "as-plugin": Entry("AsPlugin", "as_plugin"),
        "replace-function": Entry("ReplaceFunction", "replace_function"),
    },
    "optimizing": {
        "optimize": Entry("Optimize", "optimize", "fold constants and simplify, keeping functions"),
        "fold-constants": Entry("FoldConstants", "fold_constants", "compute ahead what depends on no input"),
        "infer-shapes": Entry("InferShapes", "infer_shapes"),
        "remove-dead-code": Entry("RemoveDeadCode", "remove_dead_code"),
        "remove-no-ops": Entry("RemoveNoOps", "remove_no_ops"),
        "fuse-chains": Entry("FuseChains", "fuse_chains"),
        "fuse-convolutions": Entry("FuseConvolutions", "fuse_convolutions"),
        "merge-duplicates": Entry("MergeDuplicates", "merge_duplicates"),
    },
    "shipping": {
        "fuse": Entry("Fuse", "fuse", "make single ops of attention, norms, rotary embeddings and Gelu"),
        "convert-precision": Entry(
            "ConvertPrecision", "convert_precision", "convert to float16 or bfloat16", "TYPE", "--precision"
        ),
        "quantize": Entry("Quantize", "quantize", "store the weights as int8, int4 or fp8", "TYPE"),
        "repack": Entry("Repack", "repack"),
        "roll": Entry("Roll", "roll", "turn runs of calls into loops, which compile faster"),
        "unroll": Entry("Unroll", "unroll", "turn those loops back into calls"),
        "convert-opset": Entry(
            "ConvertOpset", "convert_opset", "convert to another opset, up or down", "N", "--opset"
        ),
        "target": Entry("Target", "target", f"adapt to {', '.join(TARGETS)} or your own", "CONSUMER"),
    },
    "editing": {
        "add-outputs": Entry(
            "AddOutputs", "add_outputs", "make tensors or modules' results outputs too", "NAMES"
        ),
        "keep-outputs": Entry(
            "KeepOutputs", "keep_outputs", "drop the other outputs, and what only they need", "NAMES"
        ),
        "set-dims": Entry("SetDims", "set_dims", "give dynamic axes a fixed size", "NAME=SIZE,..."),
        "rename": Entry("Rename", "rename", "rename inputs and outputs", "OLD=NEW,..."),
        "restore-names": Entry("RestoreNames", "restore_names", "name weights after their parameters again"),
        "strip-metadata": Entry("StripMetadata", "strip_metadata", "remove stack traces and other records"),
    },
}
CATALOG = {name: entry for entries in TOPICS.values() for name, entry in entries.items()}
