"""How a map was made, as its polygons and its page record it."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from typing import Any

from quakecd.data.io.review_settings import ReviewSettings
from quakecd.maps.scenes import Scene


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    settings: ReviewSettings
    options: Mapping[str, Any]
    """Those that shape the polygons, and that training on them does not need."""
    terms: str | None
    summary: str
    notes: Sequence[str]
    reviewed_at: float = 0
    """When the review whose verdicts it carries was saved, in seconds since the epoch."""

    @property
    def warnings(self) -> list[str]:
        return [note for note in self.notes if note.startswith("warning")]

    def metadata(self, scenes: Sequence[Scene]) -> dict[str, str]:
        inputs = {scene.map.stem: [date.name for date in scene.pair.dates] for scene in scenes}
        return {
            "version": importlib.metadata.version("quakecd"),
            "inputs": json.dumps(inputs, ensure_ascii=False),
            "model": self.settings.model or "unnamed",
            "terms": self.terms or "The model states none.",
            "settings": json.dumps({**vars(self.settings), **self.options}, ensure_ascii=False, default=str),
        }
