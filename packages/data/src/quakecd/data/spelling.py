"""Mask files to quadtree text, and back."""

from pathlib import Path
from typing import Any

import numpy as np

from quakecd.codec import Codec, Status
from quakecd.codec.alphabet import TILE
from quakecd.data.errors import InputError
from quakecd.data.io.files import staged
from quakecd.data.io.lines import read_text
from quakecd.data.io.options import ReadOptions
from quakecd.data.io.rasters import mask_driver, require_readable_size, write_mask
from quakecd.data.io.windows import cut
from quakecd.data.work import Tell

_EXPLANATIONS = {
    Status.VALID: "the mask is as written",
    Status.DEPTH_OVERFLOW: "a leaf was split, and has been filled; check --leaf",
    Status.DIMENSION_MISMATCH: "the rows were cropped or padded; check --size",
    Status.GRAMMAR_FAILURE: "the text does not parse, so the mask is all nodata; check --leaf and --compact",
    Status.TRUNCATED: "the text has no </seg>, so the mask is all nodata",
}


def codec_for(shape: tuple[int, ...], leaf: int, compact: bool, min_cover: float = 0.0) -> Codec:
    """The codec of the least size that holds `shape`."""
    height, width = (side + -side % TILE for side in shape)
    try:
        return Codec(height, width, leaf, compact, min_cover=min_cover)
    except ValueError as error:
        raise InputError(f"{error}.") from error


def encode_file(
    path: Path, leaf: int, compact: bool, min_cover: float, options: ReadOptions, tell: Tell
) -> dict[str, Any]:
    from quakecd.data.io.labels import read_label  # Scoring a corpus uses this module, and needs no vector library.

    mask = read_label(path, options, tell).change
    codec = codec_for(mask.shape, leaf, compact, min_cover)
    symbols = np.asarray(codec.encode(cut(mask, (slice(0, codec.height), slice(0, codec.width)))))
    size = "x".join(map(str, mask.shape))
    return {"text": codec.to_text(symbols), "tokens": int(np.count_nonzero(symbols)), "size": size}


def decode_file(path: Path, shape: tuple[int, int], output: Path, leaf: int, compact: bool) -> dict[str, Any]:
    require_readable_size(shape, "--size")
    mask_driver(output)
    codec = codec_for(shape, leaf, compact)
    mask, verdict = codec.decode(codec.from_text(read_text(path)))
    status = Status(int(verdict))
    with staged(output) as target:
        write_mask(target, np.asarray(mask)[: shape[0], : shape[1]], np.full(shape, status < Status.GRAMMAR_FAILURE))
    return {"output": str(output), "status": status.name, "meaning": _EXPLANATIONS[status]}
