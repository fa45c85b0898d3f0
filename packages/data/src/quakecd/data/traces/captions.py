"""People's captions as a corpus's traces, from LEVIR-CC's JSON or from lines of our own."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated

import numpy as np
import pydantic

from quakecd.data.corpus.storage import TRACES, Corpus, Entry, write_lines
from quakecd.data.errors import InputError, listing
from quakecd.data.io.lines import numbered_lines, parse_lines, read_text
from quakecd.data.io.windows import WINDOW
from quakecd.data.traces.checks import contradiction, unusable

ORIGIN = "captions"
LEVIR_WINDOWS = 4
"""Along each side of a LEVIR-CD scene."""


class _Line(pydantic.BaseModel, coerce_numbers_to_str=True, extra="forbid"):
    scene: str
    top: int = 0
    left: int = 0
    side: int = WINDOW
    captions: Annotated[list[str], pydantic.Field(min_length=1)]


class _Sentence(pydantic.BaseModel):
    raw: str


class _Image(pydantic.BaseModel):
    filename: str
    sentences: Annotated[list[_Sentence], pydantic.Field(min_length=1)]


class _LevirCC(pydantic.BaseModel):
    images: list[_Image]


def import_captions(corpus: Corpus, path: Path) -> dict[str, int]:
    """All or none. Gives how many windows have captions now, and how many records were for other ground."""
    if corpus.profile and corpus.profile.resolution:
        raise InputError(
            f"{corpus.folder} is resampled, so its windows are not those that were captioned. Build it anew."
        )
    by_name = collections.defaultdict(list)
    for entry in corpus.entries:
        parts = (entry.source, *entry.scene.split("/"))
        for start in range(len(parts)):
            by_name["/".join(parts[start:])].append(entry)

    captions, faults, unplaced = collections.defaultdict[Entry, list[str]](list), list[str](), 0
    lines = _levir_cc(path, set(by_name)) if path.suffix.lower() == ".json" else _lines(path, faults)
    for where, line in lines:
        windows = by_name.get(line.scene, ())
        found = [entry for entry in windows if (entry.top, entry.left) == (line.top, line.left)]
        if reason := next(filter(None, map(unusable, line.captions)), None):
            faults.append(f"{where}: a caption is refused: {reason}")
        elif line.side != corpus.side:
            faults.append(f"{where}: it is of a window of {line.side} px, and the corpus's have {corpus.side}")
        elif not {"top", "left"} & line.model_fields_set and any(entry.top or entry.left for entry in windows):
            faults.append(f"{where}: {line.scene!r} has several windows; give top and left")
        elif windows and not found and (line.top % line.side or line.left % line.side):
            faults.append(f"{where}: top and left must be multiples of {line.side}")
        elif len(found) > 1:
            faults.append(
                f"{where}: {line.scene!r} fits {found[0].id} and {found[1].id}; give its source and split too"
            )
        elif found:
            captions[found[0]] += [" ".join(text.split()) for text in line.captions]
        else:
            unplaced += 1
    if faults:
        raise InputError(f"No caption was taken from {path}:{listing(faults)}")
    if not captions:
        raise InputError(f"No caption in {path} is of a window of the corpus, such as {corpus.entries[0].id}.")
    _store(corpus, captions)
    return {"windows": len(captions), "unplaced": unplaced}


def _store(corpus: Corpus, captions: dict[Entry, list[str]]) -> None:
    """A window's negative is a caption from its own split, of a window that differs in whether it changed."""
    traces, pools = corpus.read_traces(), collections.defaultdict[tuple[str, bool], list[str]](list)
    for entry, texts in captions.items():
        pools[entry.split, entry.changed > 0] += texts
    for entry, (first, *others) in captions.items():
        flags = [contradiction(text, entry.changed > 0, corpus.images) for text in (first, *others)]
        flag = flags[0] if all(flags) and not entry.prompt else None
        trace = dataclasses.replace(traces[entry.id], trace=first, others=tuple(others), origin=ORIGIN, flag=flag)
        if pool := pools[entry.split, not entry.changed]:
            negative = pool[np.random.default_rng(list(entry.id.encode())).integers(len(pool))]
            trace = dataclasses.replace(trace, negative=negative, negative_origin=ORIGIN)
        traces[entry.id] = trace
    write_lines(corpus.folder / TRACES, traces.values())


def _lines(path: Path, faults: list[str]) -> Iterator[tuple[str, _Line]]:
    return ((f"line {number}", line) for number, line in parse_lines(numbered_lines(path), _Line, faults))


def _levir_cc(path: Path, scenes: set[str]) -> Sequence[tuple[str, _Line]]:
    """An image is a scene of its own name; or else image N of a split is cut from LEVIR-CD's scenes in raster order."""
    try:
        images = _LevirCC.model_validate_json(read_text(path)).images
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = " ".join(map(str, (*first["loc"], first["msg"])))
        raise InputError(f"{path} is not LEVIR-CC's JSON ({cause}). Name a file of lines .jsonl.") from error

    def line(image: _Image) -> _Line:
        scene, top, left = PurePosixPath(image.filename).stem, 0, 0
        if scene not in scenes and (numbered := re.fullmatch(r"(train|val|test)_(\d{6})", scene)):
            number, window = divmod(int(numbered[2]) - 1, LEVIR_WINDOWS**2)
            scene, (top, left) = f"{numbered[1]}_{number + 1}", (WINDOW * it for it in divmod(window, LEVIR_WINDOWS))
        return _Line(scene=scene, top=top, left=left, captions=[it.raw.strip(" .") for it in image.sentences])

    return [(image.filename, line(image)) for image in images]
