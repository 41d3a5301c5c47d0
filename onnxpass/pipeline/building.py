"""Building a pass from its invocation in pipeline text, and writing a pass as text again."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.framework.options import Option, options_of, read_option
from onnxpass.framework.traits import canonical
from onnxpass.pipeline import registry
from onnxpass.pipeline.text import Invocation, PipelineText, format_invocation

# The attribute that holds the options of a pass that is no dataclass.
_SETTINGS = "_onnxpass_settings"
_UNPRINTABLE = "<with options that text cannot hold>"


def build_pass(invocation: Invocation, source: PipelineText) -> ir.passes.PassBase:
    """Construct the pass that an invocation names. Errors give its position in the text."""
    try:
        pass_class = registry.find(invocation.name)
    except InputError as error:
        raise source.error(invocation.position, str(error)) from error
    settings = read_arguments(invocation, options_of(pass_class), source)
    try:
        built = pass_class(**settings)
    except Exception as error:  # The constructor may be a user's.
        raise source.error(invocation.position, f"{invocation.name}: {one_line(error)}") from error
    if not dataclasses.is_dataclass(built):  # It need not keep its options under their own names.
        setattr(built, _SETTINGS, settings)
    return built


@dataclasses.dataclass
class _Given:
    """The words that an invocation gives for one option."""

    position: int
    words: list[str] = dataclasses.field(default_factory=list)
    is_list: bool = False


def read_arguments(
    invocation: Invocation, options: Mapping[str, Option], source: PipelineText
) -> dict[str, object]:
    """Return the value of each option that the invocation sets."""
    given = _group_arguments(invocation, options, source)
    settings = {}
    for option in options.values():
        if option.name in given:
            try:
                settings[option.name] = _read_given(option, given[option.name])
            except InputError as error:
                raise source.error(given[option.name].position, f"{invocation.name}: {error}") from None
        elif option.required:
            example = f"{invocation.name}{{{option.key}=...}}"
            raise source.error(
                invocation.position, f"{invocation.name} needs its option {option.key}: {example}"
            )
    return settings


def _group_arguments(
    invocation: Invocation, options: Mapping[str, Option], source: PipelineText
) -> dict[str, _Given]:
    """Group the arguments by option. One without a key continues the option before it, or else the first."""
    by_key = {canonical(name): option for name, option in options.items()}
    given: dict[str, _Given] = {}
    option = next(iter(options.values()), None)
    takes_any_key = len(options) == 1 and option is not None and option.reader.label.endswith("pairs")
    for argument in invocation.arguments:
        key = argument.key
        words = argument.value if isinstance(argument.value, list) else [argument.value]
        if key is not None and canonical(key) in by_key:
            option = by_key[canonical(key)]
            if option.name in given:
                raise source.error(argument.position, f"option {key} is given twice; keep one")
        elif option is None or (key is not None and not takes_any_key):
            raise source.error(argument.position, _no_such_option(invocation, key or "", options.values()))
        elif key is not None:
            words = [f"{key}={word}" for word in words]
        entry = given.setdefault(option.name, _Given(argument.position))
        entry.is_list = bool(entry.words) or isinstance(argument.value, list)
        entry.words += words
    return given


def _read_given(option: Option, given: _Given) -> object:
    items: Sequence[object] = given.words
    if option.reader.takes_objects:
        by_name = registry.named_objects
        items = [by_name.get(word) or by_name.get(word.replace("-", "_")) or word for word in given.words]
    return read_option(option, items if given.is_list else items[0])


def register(step: ir.passes.PassBase) -> tuple[str, str]:
    """Make the pass, and the objects in its options, known by name. Return its name and its text.

    The text has only the options that are not at their defaults. If text cannot say what the pass is, it
    gets an ending that does not parse, so that it cannot be taken for another pass.
    """
    name = registry.register(type(step))
    changed = {}
    for option in options_of(type(step)).values():
        value = getattr(step, _SETTINGS, {}).get(option.name, getattr(step, option.name, option.default))
        if value is not None and not _is_equal(value, option.default):
            changed[option.key] = _by_name(value) if option.reader.takes_objects else value
    text = format_invocation(name, changed)
    return name, text if hasattr(step, _SETTINGS) or _parses_back(text, step) else text + _UNPRINTABLE


def _by_name(value: object) -> object:
    """Replace the objects in an option's value by their registered names."""
    if isinstance(value, tuple):
        return [_by_name(item) for item in value]
    return value if isinstance(value, str) else registry.register_object(value)


def _parses_back(text: str, step: ir.passes.PassBase) -> bool:
    """Whether the text builds a pass with the same options as this one."""
    source = PipelineText(text)
    try:
        (invocation,) = source.parse()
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
