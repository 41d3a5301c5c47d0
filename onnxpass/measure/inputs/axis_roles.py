"""Guessing what each axis of an input counts, since exporters give related axes unrelated names."""

import enum
import re
from collections.abc import Sequence

from onnxpass.measure.inputs.usage import InputKind, Usage
from onnxpass.measure.interface import Axis


class AxisRole(enum.Enum):
    BATCH = enum.auto()
    LENGTH = enum.auto()  # The new tokens, and any axis about which nothing is known.
    SOURCE = enum.auto()  # The encoder's length, beside a decoder's.
    PAST = enum.auto()
    TOTAL = enum.auto()  # PAST + LENGTH, unless a plan says otherwise.
    HEIGHT = enum.auto()  # What a convolution slides along: also the samples of a sound.
    WIDTH = enum.auto()


def axis_roles(usages: Sequence[Usage]) -> dict[Axis, AxisRole]:
    """Return the role of every axis of the inputs, static or dynamic."""
    has_decoder = any("decoder" in u.port.name.lower() and u.kind is not InputKind.CACHE for u in usages)
    has_past = any(u.kind is InputKind.CACHE for u in usages)
    roles = {}
    for usage in usages:
        length = AxisRole.SOURCE if _is_encoders(usage, has_decoder) else AxisRole.LENGTH
        guesses = _roles_by_usage(usage, length, has_past)
        for position, (size, role) in enumerate(zip(usage.port.shape or (), guesses, strict=True)):
            roles[Axis(usage.port.name, position)] = _corrected_by_name(role, str(size).lower(), length)
    return roles


def _is_encoders(usage: Usage, has_decoder: bool) -> bool:
    if usage.state:
        return usage.state.first == "computed"
    name = usage.port.name.lower()
    return bool(re.search("encoder|cross", name)) or (has_decoder and "decoder" not in name)


def _roles_by_usage(usage: Usage, length: AxisRole, has_past: bool) -> list[AxisRole]:
    """Return the roles of one input's axes. `length` is that of an axis about which nothing is known."""
    shape = usage.port.shape or ()
    roles = [length] * len(shape)
    if len(shape) > 1 or (shape and usage.kind in (InputKind.LENGTHS, InputKind.LAST_POSITION)):
        roles[0] = AxisRole.BATCH
    if usage.state:
        _mark_cache(roles, shape, usage.state.axis)
    elif usage.kind is InputKind.MASK and has_past and length is AxisRole.LENGTH:
        roles[-1] = AxisRole.TOTAL
    elif usage.stride and len(shape) > 1:
        _mark_spatial(roles, shape)
    return roles


def _mark_cache(roles: list[AxisRole], shape: Sequence[int | str], growing_axis: int | None) -> None:
    """Set the batch axis of a cache and, if it grows, the axis of the past."""
    dynamic = [position for position, size in enumerate(shape) if isinstance(size, str)]
    if len(dynamic) > 1:
        roles[dynamic[0]] = AxisRole.BATCH
    if growing_axis is not None and shape:
        roles[growing_axis] = AxisRole.PAST


def _mark_spatial(roles: list[AxisRole], shape: Sequence[int | str]) -> None:
    """Set the axes that a convolution slides along. Channels come first, unless the last is 1, 3 or 4."""
    if len(shape) <= 3:
        roles[-1] = AxisRole.HEIGHT
    elif shape[-1] in (1, 3, 4):
        roles[-3:-1] = AxisRole.HEIGHT, AxisRole.WIDTH
    else:
        roles[-2:] = AxisRole.HEIGHT, AxisRole.WIDTH


def _corrected_by_name(role: AxisRole, name: str, length: AxisRole) -> AxisRole:
    if "batch" in name:
        return AxisRole.BATCH
    return length if role is AxisRole.BATCH and re.search("seq|len|time", name) else role
