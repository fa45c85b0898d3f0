"""The ground that a model trained on, kept as landmarks and digests from which no image can be made."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath
from jaxtyping import Bool, Int, UInt8

from quakecd.data.corpus import leaks
from quakecd.data.corpus.storage import Corpus, Entry, damaged
from quakecd.data.errors import InputError

FILE = "ground.npz"
NOISE = -1
"""The record of training windows that were dropped as noise. Scoring them would skew what was held out."""


def of_entries(corpus: Corpus, entries: Sequence[Entry]) -> leaks.Placed:
    """A corpus stores the ground of its training windows from format 3 on. An older one is read through."""
    distinct = {record_of(entry): entry for entry in entries}
    if corpus.manifest["format"] < 3:
        windows = ((entry, corpus.window(entry)) for entry in distinct.values())
        found = (
            leaks.placed(f"{it.source}/{it.scene}", it.top, it.left, leaks.landmarks(own.pair, own.has_imagery))
            for it, own in windows
        )
        return np.concatenate([leaks.NO_GROUND, *found])
    try:
        with _opened(corpus.folder / FILE) as stored:
            return stored["ground"][np.isin(stored["records"], [*distinct, NOISE])]
    except InputError as error:
        raise damaged(corpus.folder / FILE, "it is missing, or is no whole archive") from error


def record_of(entry: Entry) -> int:
    """One number for all the entries that share their images."""
    return entry.shard << 32 | (entry.record if entry.image_record is None else entry.image_record)


def to_bytes(ground: leaks.Placed, **columns: Int[np.ndarray, "landmarks"]) -> bytes:
    np.savez_compressed(file := io.BytesIO(), allow_pickle=False, ground=ground, **columns)
    return file.getvalue()


def of_model(folder: epath.Path) -> leaks.Placed:
    """Empty for a model that was stored with no ground."""
    if not (folder / FILE).exists():
        return leaks.NO_GROUND
    with _opened(folder / FILE) as stored:
        return stored["ground"]


def joined(one: leaks.Placed, other: leaks.Placed) -> leaks.Placed:
    """Each landmark once, since one that repeats would pass for a texture."""
    both = np.concatenate([one, other])
    _, first = np.unique(both.view(f"V{both.itemsize}"), return_index=True)
    return both[np.sort(first)]  # In their own order, they compress better.


def is_shown(
    index: leaks.Index, images: UInt8[np.ndarray, "images side side 3"], valid: Bool[np.ndarray, "side side"]
) -> bool:
    """Whether the images show some of the ground in the index."""
    landmarks = leaks.landmarks(images, valid)
    return index.has_copy(landmarks) or index.find(landmarks) is not None


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with np.load(io.BytesIO(path.read_bytes())) as stored:
            yield stored
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged. Restore it from the original.") from error
