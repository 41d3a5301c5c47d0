"""Which module a node came from, as the exporters record it.

The dynamo exporter writes two Python list literals on each node: the paths and the classes of the enclosing
modules, outermost first, each followed by one entry for the op itself. The TorchScript exporter writes only
a path, into the node's name. In a function's body the paths are relative to the call.
"""

import ast
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.walking import describe

PATHS = "pkg.torch.onnx.name_scopes"
CLASSES = "pkg.torch.onnx.class_hierarchy"
# The same modules, for viewers: Model Explorer nests nodes by it.
NAMESPACE = "namespace"
SCOPE_KEYS = frozenset((PATHS, CLASSES, NAMESPACE))
FX_NODE = "pkg.torch.onnx.fx_node"
STACK_TRACE = "pkg.torch.onnx.stack_trace"
# On a node that stands for one whole call of its innermost module.
MODULE_CALL = "onnxpass.module_call"
# The Python module of the classes that were made up for a file without scopes, and that of a repeated block.
INFERRED = "inferred"
BLOCK = f"{INFERRED}.Block"
# The number of a layer in a path.
INDEX = re.compile(r"(?<![^.])\d+(?![^.])")

_PSEUDO_SCOPE = "_empty_nn_module_stack_from_metadata_hook"
# Starts the path of a module that is called by a function's module but registered elsewhere.
_ABSOLUTE = "/"
MAX_DEPTH = 200
_LAST_ENTRY = re.compile(r"'[^'\\]*'\]")
_FX_PARAMETER = re.compile(r"%[pb]_(\w+)")
STACK_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Frame(NamedTuple):
    """One enclosing module. `class_name` is qualified, and empty where the exporter recorded none."""

    path: str
    class_name: str


# The enclosing modules, from the root inwards. Empty for a node whose origin is unknown.
Scope = tuple[Frame, ...]


def scope_of(node: ir.Node) -> Scope:
    """Return the modules that enclose the node, from its metadata or else its name.

    Raises:
        InputError: The metadata is malformed.
    """
    metadata = node.metadata_props
    if PATHS not in metadata:
        name = node.name or ""
        return scope_from_folder(name.rpartition("/")[0]) if name.startswith("/") else ()
    classes = metadata.get(CLASSES)
    try:
        return _scope_from_lists(_without_op(metadata[PATHS]), classes and _without_op(classes))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"the module metadata of {describe(node)} is malformed ({PATHS} and {CLASSES} must be equally "
            f"long lists of at most {MAX_DEPTH} names); export the model again, or run --strip-metadata"
        ) from None


def set_scope(node: ir.Node, scope: Scope) -> None:
    """Record the scope in the node's metadata, as the dynamo exporter would. An empty one changes nothing."""
    if scope:
        paths, classes = _list_openings(scope)
        node.metadata_props[PATHS] = f"{paths}{node.op_type!r}]"
        node.metadata_props[CLASSES] = f"{classes}{node.op_type!r}]"
        node.metadata_props[NAMESPACE] = _namespace(scope)


def inherit_origin(new: ir.Node, old: ir.Node) -> None:
    """Give a node that a pass made the module and source line of the node that it replaces."""
    new.metadata_props.update(old.metadata_props)
    new.metadata_props.pop(MODULE_CALL, None)
    if PATHS not in old.metadata_props and (old.name or "").startswith("/"):
        set_scope(new, scope_of(old))


def without_indices(path: str) -> str:
    """Replace the layer numbers in a path by `*`: `layers.*.mlp` for `layers.7.mlp`."""
    return INDEX.sub("*", path)


def common_scope(scopes: Iterable[Scope]) -> Scope:
    """Return the modules that enclose all of these scopes."""
    first, *others = dict.fromkeys(scopes)
    for other in others:
        while other[: len(first)] != first:
            first = first[:-1]
    return first


def relative_path(path: str, base: str) -> str:
    """Return `path` relative to the module `base`. A path outside that module gets a leading `/`."""
    if path == base or not base:
        return path.removeprefix(base)
    if path.startswith(base + "."):
        return path[len(base) + 1 :]
    return path if path.startswith(_ABSOLUTE) else _ABSOLUTE + path


def relative_scope(scope: Scope, module: Scope) -> Scope:
    """Return `scope` as the body of `module` stores it. A scope outside the module becomes the module's."""
    base = module[-1]
    inner = scope[len(module) :] if scope[: len(module)] == module else ()
    return (Frame("", base.class_name), *(Frame(relative_path(p, base.path), name) for p, name in inner))


def absolute_scope(scope: Scope, call: Scope) -> Scope:
    """Return the scope that a body's node has when it runs under `call`."""
    if not call:
        return ()
    base = call[-1].path

    def joined(path: str) -> str:
        return path[1:] if path.startswith(_ABSOLUTE) else ".".join(filter(None, (base, path)))

    return (*call, *(Frame(joined(path), name) for path, name in scope[1:]))


def fx_parameters(node: ir.Node) -> list[str]:
    """Return the parameters and buffers that the node's PyTorch op read, with `_` for each dot."""
    return _FX_PARAMETER.findall(node.metadata_props.get(FX_NODE, ""))


def source_line(node: ir.Node) -> str | None:
    """Return `file:line` of the code that made the node, preferring a frame outside PyTorch itself."""
    frames = [f"{f}:{line}" for f, line in STACK_FRAME.findall(node.metadata_props.get(STACK_TRACE, ""))]
    own = [frame for frame in frames if "/torch/" not in "/" + frame.replace("\\", "/")]
    return (own or frames)[-1] if frames else None


def _without_op(text: str) -> str:
    """Blank the last entry, which differs on every node, so that one parse serves a whole module."""
    head, separator, last = text.rpartition(", ")
    return head + ", '']" if separator and _LAST_ENTRY.fullmatch(last) else text


@functools.lru_cache(maxsize=4096)
def _scope_from_lists(paths_text: str, classes_text: str | None) -> Scope:
    paths = _names(paths_text)
    classes = _names(classes_text) if classes_text else [""] * len(paths)
    frames = tuple(Frame(*pair) for pair in zip(paths, classes, strict=True))[:-1]
    if any(_PSEUDO_SCOPE in frame.path for frame in frames):
        return ()
    return (Frame("", ""), *frames) if frames and frames[0].path else frames


@functools.lru_cache(maxsize=4096)
def _names(text: str) -> list[str]:
    names = ast.literal_eval(text)
    if not isinstance(names, list) or len(names) > MAX_DEPTH or not all(isinstance(n, str) for n in names):
        raise ValueError(text)
    return names


@functools.lru_cache(maxsize=4096)
def scope_from_folder(folder: str) -> Scope:
    """Convert the path in a TorchScript node's name, such as `/encoder/layer.1`, to a scope."""
    frames = [Frame("", "")]
    previous = ""
    for part in filter(None, folder.split("/")[:MAX_DEPTH]):
        # The child of a Sequential repeats its parent's name: /layer1/layer1.0/conv.
        step = part.removeprefix(previous + ".") if previous else part
        frames.append(Frame(f"{frames[-1].path}.{step}" if previous else step, ""))
        previous = part
    return tuple(frames)


@functools.lru_cache(maxsize=4096)
def _list_openings(scope: Scope) -> tuple[str, str]:
    """Return the scope's paths and its classes as list literals, left open for the op's own entry."""
    paths, classes = ("[" + "".join(f"{name!r}, " for name in names) for names in zip(*scope, strict=True))
    return paths, classes


@functools.lru_cache(maxsize=4096)
def _namespace(scope: Scope) -> str:
    """Spell the scope as the dynamo exporter does, so that new nodes join the groups of its own."""
    frames = (f"{path.removeprefix(_ABSOLUTE)}: {class_name}" for path, class_name in scope)
    return "/".join(frame.replace("/", ".") for frame in frames)


def module_of(node: ir.Node) -> str | None:
    """Return the path of the node's innermost module, or None if that is not recorded or is malformed."""
    try:
        scope = scope_of(node)
    except InputError:
        return None
    return scope[-1].path if scope else None
