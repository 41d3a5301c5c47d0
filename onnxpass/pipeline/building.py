"""From an invocation in pipeline text to a pass, and back."""

import dataclasses
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.framework.options import Option, options_of, read_option
from onnxpass.framework.traits import canonical
from onnxpass.pipeline import registry
from onnxpass.pipeline.text import Invocation, PipelineText, format_invocation

_SETTINGS = "_onnxpass_settings"
_UNPRINTABLE = "<with options that text cannot hold>"


def build_pass(invocation: Invocation, source: PipelineText) -> ir.passes.PassBase:
    try:
        pass_class = registry.find(invocation.name)
    except InputError as error:
        raise source.error(invocation.position, str(error)) from error
    settings = read_arguments(invocation, options_of(pass_class), source)
    try:
        built = pass_class(**settings)
    except Exception as error:
        raise source.error(invocation.position, f"{invocation.name}: {one_line(error)}") from error
    if not dataclasses.is_dataclass(built):  # It need not keep its options under their own names.
        setattr(built, _SETTINGS, settings)
    return built


def read_arguments(
    invocation: Invocation, options: Mapping[str, Option], source: PipelineText
) -> dict[str, object]:
    """The options' values. One without a key is the first option's, or continues the list before it."""
    by_key = {canonical(name): option for name, option in options.items()}
    given: dict[str, tuple[int, list[str], bool]] = {}
    option = next(iter(options.values()), None)
    takes_any_key = len(options) == 1 and option is not None and option.reader.label.endswith("pairs")
    for argument in invocation.arguments:
        words = argument.value if isinstance(argument.value, list) else [argument.value]
        if argument.key is not None and canonical(argument.key) in by_key:
            option = by_key[canonical(argument.key)]
            if option.name in given:
                raise source.error(argument.position, f"option {argument.key} is given twice; keep one")
        elif argument.key is not None and takes_any_key:
            words = [f"{argument.key}={word}" for word in words]
        elif argument.key is not None or option is None:
            raise source.error(
                argument.position, _no_such_option(invocation, argument.key or "", options.values())
            )
        assert option is not None
        position, earlier, _ = given.get(option.name, (argument.position, [], False))
        given[option.name] = position, earlier + words, bool(earlier) or isinstance(argument.value, list)

    settings = {}
    for option in options.values():
        if option.name in given:
            position, words, is_list = given[option.name]
            value: object = words if is_list else words[0]
            if option.reader.takes_objects:
                by_name = registry.named_objects
                objects = [by_name.get(word) or by_name.get(word.replace("-", "_")) or word for word in words]
                value = objects if is_list else objects[0]
            try:
                settings[option.name] = read_option(option, value)
            except InputError as error:
                raise source.error(position, f"{invocation.name}: {error}") from None
        elif option.required:
            example = f"{invocation.name}{{{option.key}=...}}"
            raise source.error(
                invocation.position, f"{invocation.name} needs its option {option.key}: {example}"
            )
    return settings


def register(step: ir.passes.PassBase) -> tuple[str, str]:
    """Make the pass, and the objects in its options, known by name. Return its name and its text.

    The text has only the options that are not at their defaults. If text cannot say what the pass is, it
    gets an ending that does not parse, so that it cannot be taken for another pass.
    """
    name, changed = registry.register(type(step)), {}
    for option in options_of(type(step)).values():
        value = getattr(step, _SETTINGS, {}).get(option.name, getattr(step, option.name, option.default))
        if value is not None and not _is_equal(value, option.default):
            changed[option.key] = _by_name(value) if option.reader.takes_objects else value
    text = format_invocation(name, changed)
    return name, text if hasattr(step, _SETTINGS) or _parses_back(text, step) else text + _UNPRINTABLE


def _by_name(value: object) -> object:
    if isinstance(value, tuple):
        return [_by_name(item) for item in value]
    return value if isinstance(value, str) else registry.register_object(value)


def _parses_back(text: str, step: ir.passes.PassBase) -> bool:
    try:
        (invocation,) = (source := PipelineText(text)).parse()
        again = vars(build_pass(invocation, source))
    except (InputError, ValueError):
        return False
    return all(key in again and _is_equal(again[key], value) for key, value in vars(step).items())


def _is_equal(a: object, b: object) -> bool:
    """Compare options' values. An array equals only itself, since its `==` gives no single answer."""
    return a is b or (a == b) is True


def _no_such_option(invocation: Invocation, key: str, options: Iterable[Option]) -> str:
    keys = [option.key for option in options]
    if not keys:
        return f"{invocation.name} takes no options; remove the braces"
    hint = did_you_mean(key, keys) or (
        f"; it has {', '.join(keys)}, and a value with = in it needs its key: {keys[0]}=[{key}=...]"
    )
    return f"{invocation.name} has no option {key!r}{hint}"
