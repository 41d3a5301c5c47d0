"""Where a checkpoint is from and under which licence, without anything that is local to this machine."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml  # type: ignore[import-untyped]

from onnxpass.exporter.hf.loading.location import CARD

_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})(?:/(.+))?$")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_PUBLIC_LINK = re.compile(r"https?://[^\s@?]+")


class Provenance(NamedTuple):
    """A checkpoint. Only one from the hub has an id, a revision and a subfolder.

    Attributes:
        licence: What its model card has under `license`, `license_name` and `license_link`.
    """

    licence: dict[str, str]
    hub_id: str | None = None
    revision: str | None = None
    subfolder: str | None = None


def provenance_of(folder: Path | None) -> Provenance:
    """Return what a checkpoint's folder tells. One in the hub's cache has its id and commit in its path."""
    if folder is None:
        return Provenance({})
    cached = _IN_HUB_CACHE.search(folder.absolute().as_posix())
    if cached is None:
        return Provenance(_licence(folder / CARD))
    name, commit, subfolder = cached.groups()
    root = folder.absolute().parents[subfolder.count("/")] if subfolder else folder
    return Provenance(_licence(root / CARD), name.replace("--", "/"), commit, subfolder)


def _licence(card: Path) -> dict[str, str]:
    """Return the licence in a model card's metadata. A card that cannot be read states none."""
    try:
        front = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace"))
        settings = yaml.safe_load(front[1]) if front else None
    except (OSError, yaml.YAMLError, ValueError, RecursionError):
        return {}
    if not isinstance(settings, dict):
        return {}
    found = {key: _as_text(settings.get(key)) for key in ("license", "license_name", "license_link")}
    if not _PUBLIC_LINK.fullmatch(found["license_link"]):
        del found["license_link"]
    return {key: text for key, text in found.items() if text}


def _as_text(value: object) -> str:
    items = value if isinstance(value, list) else [value]
    return ", ".join(item for item in items if isinstance(item, str))
