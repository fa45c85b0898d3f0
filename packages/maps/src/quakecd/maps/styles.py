"""Styles that QGIS applies as it opens an output. They leave the values alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from quakecd.maps.templating import templates_in

CHANGE_TYPE_COLOURS = {"built": "#ff3020", "removed": "#00b4ff", "other": "#ffd400"}
MARK = "<!-- Written by quakecd, which replaces it. Saved from QGIS, it is kept. -->"

type Look = Literal["map", "confidence", "polygons", "windows"]

_TEMPLATES = templates_in(Path(__file__).with_name("templates"))


def render(template: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values, colours=CHANGE_TYPE_COLOURS)


def style(*looks: Look) -> str:
    return f"{MARK}\n{render('style.qml', looks=looks)}"


def write_styles(looks: Mapping[tuple[Path, Path], Look]) -> None:
    """A file beside each draft, unless the user has one beside its target. A raster and polygons may share theirs."""
    by_target: dict[Path, tuple[Path, list[Look]]] = {}
    for (draft, target), look in looks.items():
        by_target.setdefault(target.resolve().with_suffix(".qml"), (draft.with_suffix(".qml"), []))[1].append(look)
    for target, (draft, shared) in by_target.items():
        if not target.exists() or (target.is_file() and target.read_bytes().startswith(MARK.encode())):
            draft.write_text(style(*shared), encoding="utf-8")
