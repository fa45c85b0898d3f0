"""Self-contained HTML pages in one style. Every value is escaped."""

from pathlib import Path
from typing import Any

import jinja2

from quakecd.data.io.rasters import png_url

_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: Any) -> None:
    path.write_text(_PAGES.get_template(template).render(values), encoding="utf-8", errors="replace")


def _percent(share: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if share is None else f"{100 * share:.{digits}f}"


def _number(count: float, noun: str = "") -> str:
    return f"{count:,.0f}" + (f" {noun}{'s' * (count != 1)}" if noun else "")


_PAGES.filters.update(percent=_percent, number=_number, png=png_url)
