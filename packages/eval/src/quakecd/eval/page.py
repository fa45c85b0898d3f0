"""Self-contained HTML pages in one style. Every value is escaped."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from quakecd.maps.templating import templates_in

_PAGES = templates_in(Path(__file__).with_name("pages"))


def render(template: str, /, **values: Any) -> str:
    return _PAGES.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    path.write_text(render(template, **values), encoding="utf-8", errors="replace")


def _png(pixels: UInt8[np.ndarray, "height width 3"]) -> str:
    from quakecd.data.io.rasters import png_url  # A run's page is written where there may be no raster library.

    return png_url(pixels)


def _percent(share: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if share is None else f"{100 * share:.{digits}f}"


def _points(difference: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if difference is None else f"{100 * difference:+.{digits}f}"


def _number(count: float, noun: str = "") -> str:
    return f"{count:,.0f}" + (f" {noun}{'s' * (count != 1)}" if noun else "")


def _agreement(agrees: bool | None) -> str:
    return {True: "agrees with its mask", False: "does not agree with its mask"}.get(agrees, "could not be checked")  # type: ignore[arg-type]


_PAGES.filters.update(agreement=_agreement, percent=_percent, points=_points, number=_number, png=_png)
