"""Selectors: the classes, paths and globs with which a user names modules."""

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
# `layers.0-3`, which is how `inspect` prints a row of equal modules, and is no selector.
_SPAN = re.compile(r"(?<![^.])(\d+)-(\d+)(?![^.])")
_WORD = re.compile(r"\d+\.\.\d+(?![^.])|[^.]+")
# For functions made from a file that records no classes.
_DEFAULT_DOMAIN = "modules"
_NO_SCOPES = (
    "the model records no module scopes; --find-blocks infers them if blocks repeat, and "
    "torch.onnx.export(dynamo=True) records them"
)


class Selector(NamedTuple):
    """A parsed `PATTERN` or `PATTERN=NewName`."""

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
    """Return the modules that match a pattern, by the strictest rule that matches any.

    The root matches a suffix only if nothing else matches. No match raises an InputError with suggestions.
    """
    if matches := _matches(root, pattern):
        return matches
    if _matches(with_blocks(root), pattern):
        raise InputError(
            f"the file does not record the module {pattern!r}; add --find-blocks before this pass"
        )
    raise InputError(_no_match(root, pattern))


def _matches(root: Module, pattern: str) -> set[Module]:
    inner = list(root.walk())[1:]
    exact, suffix, *globs = _rules(pattern)
    attempts = [
        ([root, *inner], exact),
        (inner, suffix),
        *((inner, glob) for glob in globs),
        ([root], suffix),
    ]
    for modules, rule in attempts:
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
    """Return the modules that the patterns match, without those inside another match."""
    root = module_tree(model)
    return outermost(root, {module for pattern in patterns for module in find(root, pattern)})


def means_auto(pattern: str, root: Module) -> bool:
    """Whether the pattern is `auto` in any letter case, and not the name of a class such as `Auto`."""
    is_class = pattern != AUTO and any(module.class_name == pattern for module in root.walk())
    return pattern.lower() == AUTO and not is_class


def outermost(root: Module, matches: set[Module]) -> list[Module]:
    """Return the matches that lie inside no other match, in the tree's order."""
    found = []
    pending = [root]
    while pending:
        module = pending.pop()
        if module in matches:
            found.append(module)
        else:
            pending.extend(reversed(module.children))
    return found


def is_outlined(module: Module) -> bool:
    """Whether the module is already a function call. Any other nodes that it owns were hoisted out."""
    return any(MODULE_CALL in node.metadata_props for node in module.own_nodes)


def function_name(module: Module) -> str:
    """Return the name for a module's function: its class or, without one, the last word of its path."""
    words = [word for word in module.path.split(".") if word and not word.isdigit()]
    return re.sub(r"\W", "_", module.class_name or (words or ["Module"])[-1])


def function_domain(module: Module) -> str:
    """Return the domain for a module's function: the Python module that defines its class."""
    return module.qualified_name.partition(".<locals>")[0].rpartition(".")[0] or _DEFAULT_DOMAIN


def _rules(pattern: str) -> Iterator[Callable[[Module], object]]:
    """Yield the tests of a module, strictest first: exact, suffix, glob by words, glob over the whole."""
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
    """Whether the last words match the globs one by one, so `layers.*` does not match inside a layer."""
    words = dotted.split(".")[-len(patterns) :]
    return bool(dotted) and len(words) == len(patterns) and all(map(_word_matches, words, patterns))


def _word_matches(word: str, pattern: str) -> bool:
    if bounds := RANGE.fullmatch(pattern):
        return word.isdecimal() and len(word) < 19 and int(bounds[1]) <= int(word) <= int(bounds[2])
    return fnmatch.fnmatchcase(word, pattern)


def glob_warnings(selectors: Iterable[str]) -> list[str]:
    """Return a warning for each `[8-15]`, which looks like a range of numbers but matches one digit."""
    return [
        f"in {selector!r}, {found[0]} matches one digit; "
        f"for the numbers from {found[1]} to {found[2]} write {found[1]}..{found[2]}"
        for selector in selectors
        for found in re.finditer(r"\[(\d+)-(\d+)\]", selector)
        if len(found[1] + found[2]) > 2
    ]


def matching_names(patterns: Iterable[str], values: Iterable[ir.Value], what: str) -> set[str]:
    """Return the names of the values that the patterns match, exactly or as globs.

    A pattern without a match raises an InputError, which calls the values `what`, such as "input".
    """
    names = [value.name or "" for value in values]
    found = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            hint = did_you_mean(pattern, names) or "; `onnxpass inspect` lists them"
            raise InputError(f"no {what} matches {pattern!r}{hint}")
        found.update(matches)
    return found


def _no_match(root: Module, pattern: str) -> str:
    """Word the error for a pattern that matches nothing, with what the user could select instead."""
    problem = f"no module matches {pattern!r}"
    if not root.children and not root.qualified_name:
        return f"{problem}; {_NO_SCOPES}"
    parts = [problem, *glob_warnings([pattern])]
    as_range = _SPAN.sub(r"\1..\2", pattern)
    if as_range != pattern:
        parts.append(f"a range is written {as_range}")
    modules = list(root.walk())
    parts += _what_was_inferred(root, modules)
    parts += _suggestions(pattern, modules)
    return "; ".join([*parts, "`onnxpass inspect` shows all"])


def _what_was_inferred(root: Module, modules: list[Module]) -> Iterator[str]:
    if is_inferred(root):
        yield "this file records no modules"
    elif not any(module.qualified_name and not is_inferred(module) for module in modules):
        yield "this file records paths but no classes"
    blocks = collections.Counter(module.class_name for module in modules if is_block(module))
    if blocks or is_inferred(root):
        yield f"auto would find {_counted(blocks) or 'no repeats'}"


def _suggestions(pattern: str, modules: list[Module]) -> Iterator[str]:
    names = {module: module.class_name or kind_of(module) for module in modules}
    words = (module.path.rpartition(".")[2] for module in modules)
    if near := nearest(pattern, sorted({*names.values(), *words} - {""}), most=3):
        yield f"the nearest names are {', '.join(near)}"
    counts = collections.Counter(names[m] for m in modules if m.children and not is_inferred(m))
    if repeated := {name: count for name, count in counts.items() if count > 1}:
        yield f"the blocks that repeat are {_counted(repeated)}"


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in list(counts.items())[:6])
