"""A pass's options, read from its typed fields. Each may be given as a Python value or as text."""

import dataclasses
import inspect
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Annotated, Any, Literal, NamedTuple

from onnxpass.errors import InputError
from onnxpass.units import parse_size


class Reader(NamedTuple):
    """How an option's value is parsed.

    Attributes:
        label: What `onnxpass passes` calls the type.
        read: Converts a Python value or text, and raises if it does not fit.
        takes_objects: Pipeline text may name an object from a loaded file.
        names_parts: Its entries name modules, tensors or axes, which one model of several may lack.
    """

    label: str
    read: Callable[[Any], object]
    takes_objects: bool = False
    names_parts: bool = False


class Option(NamedTuple):
    name: str
    reader: Reader
    default: object
    help: str

    @property
    def key(self) -> str:
        """The option's name in pipeline text: `with` for the field `with_`."""
        return self.name.rstrip("_")

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def read_list(value: str | Iterable[Any]) -> list[Any]:
    """Return a list from an iterable, or from text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value)


def spelled_out(word: str) -> str:
    """Return the full name of a dtype, from a short one such as `fp16`."""
    return _SHORT_NAMES.get(word.lower(), word.lower())


def read_selectors(value: object) -> tuple[str, ...]:
    """Return selectors as text. A class stands for its qualified name, and a dict's values name functions."""
    if isinstance(value, type):
        return (f"{value.__module__}.{value.__qualname__}",)
    if isinstance(value, str):
        return tuple(read_list(value))
    if isinstance(value, Mapping):
        return tuple(f"{selector}={name}" for key, name in value.items() for selector in read_selectors(key))
    if not isinstance(value, Iterable):
        raise TypeError(value)
    selectors = [selector for item in value for selector in read_selectors(item)]
    return tuple(sorted(selectors) if isinstance(value, set | frozenset) else selectors)


ByteSize = Annotated[int, Reader("size", parse_size)]
Selectors = Annotated[
    str | type | Iterable[str | type], Reader("selectors", read_selectors, names_parts=True)
]
PortNames = Annotated[
    str | Iterable[str],
    Reader("list of text", lambda v: tuple(map(_read_text, read_list(v))), names_parts=True),
]
# Marks a mapping whose keys name inputs, outputs or axes.
NAMES_PARTS = object()


_options: MutableMapping[type, dict[str, Option]] = weakref.WeakKeyDictionary()


def options_of(pass_class: type) -> dict[str, Option]:
    """Return a pass's options: its dataclass fields, or else its constructor's parameters."""
    if pass_class not in _options:
        read = _field_options if dataclasses.is_dataclass(pass_class) else _constructor_options
        _options[pass_class] = read(pass_class)
    return _options[pass_class]


def _field_options(pass_class: type) -> dict[str, Option]:
    hints = typing.get_type_hints(pass_class, include_extras=True)
    options = {}
    for field in dataclasses.fields(pass_class):
        if field.init:
            hint = hints[field.name]
            texts = [extra for extra in getattr(hint, "__metadata__", ()) if isinstance(extra, str)]
            factory = field.default_factory
            default = field.default if factory is dataclasses.MISSING else factory()
            options[field.name] = Option(field.name, reader_for(hint), default, " ".join(texts))
    return options


def _constructor_options(pass_class: type) -> dict[str, Option]:
    options = {}
    for parameter in inspect.signature(pass_class).parameters.values():
        required = parameter.default is parameter.empty
        hint = _SCALAR_NAMES.get(getattr(parameter.annotation, "__name__", parameter.annotation))
        reader = _SCALARS.get(hint or (str if required else type(parameter.default)))
        if reader and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = dataclasses.MISSING if required else parameter.default
            options[parameter.name] = Option(parameter.name, reader, default, "")
    return options


def read_option(option: Option, value: object) -> object:
    """Convert a value for the option, or raise `InputError`."""
    try:
        return option.reader.read(value)
    except InputError as error:
        raise InputError(f"option {option.key}: {error}") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"option {option.key} takes {option.reader.label}, not {value!r}") from None


def reader_for(hint: Any) -> Reader:
    """Return the reader for an option with this type hint."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        reader = next((a for a in arguments if isinstance(a, Reader)), None) or reader_for(arguments[0])
        return reader._replace(names_parts=True) if NAMES_PARTS in arguments else reader
    if origin is Literal:
        return _choice_reader(arguments)
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and type(None) in arguments:
        return _optional_reader(arguments)
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return _pairs_reader(reader_for(arguments[1]))
    if isinstance(origin, type) and issubclass(origin, Iterable) and arguments:
        item = reader_for(arguments[0])
        return Reader(f"list of {item.label}", lambda value: tuple(map(item.read, read_list(value))))
    return _SCALARS.get(hint) or Reader("value", lambda value: value)


def _choice_reader(literals: Iterable[object]) -> Reader:
    choices = {str(choice).lower(): choice for choice in literals}
    *others, last = choices

    def read(value: object) -> object:
        word = str(value).lower()
        return choices[word if word in choices else spelled_out(word)]

    return Reader(f"{', '.join(others)} or {last}" if others else last, read)


def _optional_reader(union: Iterable[object]) -> Reader:
    (inner,) = (reader_for(hint) for hint in union if hint is not type(None))
    return Reader(inner.label, lambda value: None if value is None else inner.read(value))


def _pairs_reader(item: Reader) -> Reader:
    """Return the reader for a mapping, which text gives as `name=value` pairs."""

    def read(value: str | Mapping[str, object] | Iterable[str]) -> dict[str, object]:
        if isinstance(value, Mapping):
            return {key: item.read(entry) for key, entry in value.items()}
        pairs: dict[str, object] = {}
        for pair in read_list(value):
            key, entry = (part.strip() for part in pair.rsplit("=", 1))
            if pairs.setdefault(key, item.read(entry)) != item.read(entry):
                raise InputError(f"{key!r} is given two values; keep one")
        return pairs

    return Reader(f"name={item.label} pairs", read)


def _read_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise TypeError(value)
    return str(value)


_SHORT_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SCALARS: dict[object, Reader] = {
    bool: Reader("true or false", lambda value: _TRUTH[str(value).lower()]),
    int: Reader("integer", lambda value: int(str(value))),
    float: Reader("number", float),
    str: Reader("text", _read_text),
}
_SCALAR_NAMES = {kind.__name__: kind for kind in (bool, int, float, str)}
