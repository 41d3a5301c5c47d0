"""Finding the modules that selectors name."""

import collections
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean, nearest
from onnxpass.graph.scopes import MODULE_CALL
from onnxpass.modules.tree import Module, is_block, is_inferred, kind_of, module_tree, with_blocks

AUTO = "auto"
RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})")
# As `inspect` folds like modules into one row.
_SPAN = re.compile(r"(?<![^.])(\d+)-(\d+)(?![^.])")
_WORD = re.compile(r"\d+\.\.\d+(?![^.])|[^.]+")
# For functions made from a file that records no classes.
_DEFAULT_DOMAIN = "modules"
_NO_SCOPES = (
    "the model records no module scopes; --find-blocks infers them if blocks repeat, and "
    "torch.onnx.export(dynamo=True) records them"
)


class Selector(NamedTuple):
    pattern: str
    new_name: str | None

    @classmethod
    def parse(cls, text: str) -> "Selector":
        pattern, equals, name = (part.strip() for part in text.partition("="))
        if not pattern or (equals and not name.isidentifier()):
            raise InputError(
                f"{text!r} is not a selector; write a class, a path or a glob, or SELECTOR=NewName "
                "with a name of letters, digits and _"
            )
        return cls(pattern, name or None)


def find(root: Module, pattern: str) -> set[Module]:
    """The modules that match by the most exact rule that any does. The root matches only as a last resort."""
    if matches := _matches(root, pattern):
        return matches
    if _matches(with_blocks(root), pattern):
        raise InputError(
            f"the file does not record the module {pattern!r}; add --find-blocks before this pass"
        )
    raise InputError(_no_match(root, pattern))


def _matches(root: Module, pattern: str) -> set[Module]:
    inner = list(root.walk())[1:]
    rules = list(_rules(pattern))
    for modules, rule in [([root, *inner], rules[0]), *((inner, r) for r in rules[1:]), ([root], rules[1])]:
        if matches := set(filter(rule, modules)):
            return matches
    return set()


def names_a_module(root: Module, selector: str) -> bool:
    """Whether a selector, which may end in `:Op` or `=NewName`, matches any module."""
    pattern = re.split("[:=]", selector)[0].strip()
    return bool(pattern and _matches(root, pattern))


def matching_paths(root: Module, patterns: Iterable[str]) -> set[str]:
    return {module.path for pattern in patterns for module in find(root, pattern)}


def selected_modules(model: ir.Model, patterns: Iterable[str]) -> list[Module]:
    """The outermost matches."""
    root = module_tree(model)
    return outermost(root, {module for pattern in patterns for module in find(root, pattern)})


def means_auto(pattern: str, root: Module) -> bool:
    """`auto` in any letter case, unless the model has a class of just that spelling."""
    is_class = pattern != AUTO and any(module.class_name == pattern for module in root.walk())
    return pattern.lower() == AUTO and not is_class


def outermost(root: Module, matches: set[Module]) -> list[Module]:
    found, pending = [], [root]
    while pending:
        module = pending.pop()
        if module in matches:
            found.append(module)
        else:
            pending.extend(reversed(module.children))
    return found


def is_outlined(module: Module) -> bool:
    """Whether the module is a call already. What it still owns besides is work that was hoisted out."""
    return any(MODULE_CALL in node.metadata_props for node in module.own_nodes)


def function_name(module: Module) -> str:
    """The class's name or, without one, the last word of the path."""
    words = [word for word in module.path.split(".") if word and not word.isdigit()]
    return re.sub(r"\W", "_", module.class_name or (words or ["Module"])[-1])


def function_domain(module: Module) -> str:
    """The Python module of the class, also for a class that was defined inside a function."""
    return module.qualified_name.partition(".<locals>")[0].rpartition(".")[0] or _DEFAULT_DOMAIN


def _rules(pattern: str) -> Iterator[Callable[[Module], object]]:
    yield lambda m: pattern in (m.class_name, m.qualified_name, m.path)
    yield (
        lambda m: (
            m.class_name.endswith(pattern)
            or any(n.endswith("." + pattern) for n in (m.qualified_name, m.path))
        )
    )
    words = _WORD.findall(pattern)
    yield lambda m: _ends_with(m.path, words) or _ends_with(m.qualified_name, words)
    yield lambda m: any(name and fnmatch.fnmatchcase(name, pattern) for name in (m.path, m.qualified_name))


def _ends_with(dotted: str, patterns: list[str]) -> bool:
    """Match a glob word by word, so that `layers.*` means the layers and not all that is in them."""
    words = dotted.split(".")[-len(patterns) :]
    return bool(dotted) and len(words) == len(patterns) and all(map(_word_matches, words, patterns))


def _word_matches(word: str, pattern: str) -> bool:
    if bounds := RANGE.fullmatch(pattern):
        return word.isdecimal() and len(word) < 19 and int(bounds[1]) <= int(word) <= int(bounds[2])
    return fnmatch.fnmatchcase(word, pattern)


def glob_warnings(selectors: Iterable[str]) -> list[str]:
    """A glob's brackets hold single characters, so `[8-15]` is 5, or something from 8 to 1."""
    return [
        f"in {selector!r}, {found[0]} matches one digit; "
        f"for the numbers from {found[1]} to {found[2]} write {found[1]}..{found[2]}"
        for selector in selectors
        for found in re.finditer(r"\[(\d+)-(\d+)\]", selector)
        if len(found[1] + found[2]) > 2
    ]


def matching_names(patterns: Iterable[str], values: Iterable[ir.Value], what: str) -> set[str]:
    """The names among these inputs or outputs that the patterns match, exactly or as globs."""
    names, found = [value.name or "" for value in values], set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            hint = did_you_mean(pattern, names) or "; `onnxpass inspect` lists them"
            raise InputError(f"no {what} matches {pattern!r}{hint}")
        found.update(matches)
    return found


def _no_match(root: Module, pattern: str) -> str:
    modules = list(root.walk())
    names = [module.class_name or kind_of(module) for module in modules]
    words = (module.path.rpartition(".")[2] for module in modules)
    near = nearest(pattern, sorted({*names, *words} - {""}), most=3)
    repeats = collections.Counter(
        name
        for name, module in zip(names, modules, strict=True)
        if module.children and not is_inferred(module)
    )
    repeated = [f"{name} x{count}" for name, count in repeats.items() if count > 1][:6]
    blocks = collections.Counter(module.class_name for module in modules if is_block(module))
    parts = [f"no module matches {pattern!r}", *glob_warnings([pattern])]
    if (as_range := _SPAN.sub(r"\1..\2", pattern)) != pattern:
        parts.append(f"a range is written {as_range}")
    if not root.children and not root.qualified_name:
        return f"{parts[0]}; {_NO_SCOPES}"
    if is_inferred(root):
        parts.append("this file records no modules")
    elif not root.qualified_name and not any(m.qualified_name and not is_inferred(m) for m in modules):
        parts.append("this file records paths but no classes")
    if blocks or is_inferred(root):
        found = ", ".join(f"{name} x{count}" for name, count in list(blocks.items())[:6])
        parts.append(f"auto would find {found or 'no repeats'}")
    if near:
        parts.append(f"the nearest names are {', '.join(near)}")
    if repeated:
        parts.append(f"the blocks that repeat are {', '.join(repeated)}")
    return "; ".join([*parts, "`onnxpass inspect` shows all"])
