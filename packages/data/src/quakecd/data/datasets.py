"""A data set's folder, `{train,val,test}/{A,B,label}`, as tiles."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt8

from quakecd.data.errors import InputError
from quakecd.data.labels import read_label
from quakecd.data.rasters import match_by_name, read_pair, require_same_size
from quakecd.data.tiling import cut, grid

FOLDERS = ("A", "B", "label")


class Tiles:
    """The square tiles of one split. They are decoded once, into a temporary file that is mapped into memory."""

    def __init__(self, scenes: Iterable[tuple[Path, ...]], side: int, change_values: Sequence[int] = ()) -> None:
        record = np.dtype([("pair", np.uint8, (2, side, side, 3)), ("masks", bool, (2, side, side))])
        changed = []
        with tempfile.TemporaryFile() as file:
            for paths in scenes:
                (before, after), label = read_pair(*paths[:2]), read_label(paths[2], change_values)
                require_same_size(paths[1:], (after.valid.shape, label.known.shape))
                known = before.valid & after.valid & label.known
                # Ground that cannot be judged is blacked out, so that "no change" is the right answer there.
                layers = before.pixels * known[..., None], after.pixels * known[..., None], label.change & known, known
                for window in grid(known.shape, side):
                    if known[window].any():
                        file.writelines(cut(layer, window).data for layer in layers)
                        changed.append(layers[2][window].any())
            if not changed:
                raise InputError("Every pixel of the split is nodata. Check the nodata values of its files.")
            file.flush()
            records = np.asarray(np.memmap(file, record, "r"))
        self.pairs: UInt8[np.ndarray, "tiles 2 side side 3"] = records["pair"]
        self.change: Bool[np.ndarray, "tiles side side"] = records["masks"][:, 0]
        self.known: Bool[np.ndarray, "tiles side side"] = records["masks"][:, 1]
        self.has_change: Bool[np.ndarray, "tiles"] = np.array(changed)

    def __len__(self) -> int:
        return len(self.pairs)


def read_splits(
    folder: Path,
    side: int,
    change_values: Sequence[int] = (),
    track: Callable[[Sequence[tuple[Path, ...]]], Iterable[tuple[Path, ...]]] = iter,
) -> tuple[Tiles, Tiles | None]:
    """The training tiles and the validation tiles, if there are any. The test split is never opened."""
    splits = [folder / "train", *filter(Path.is_dir, [folder / "val"])]
    scenes = [match_by_name(*(split / name for name in FOLDERS)) for split in splits]
    train, *validation = (Tiles(track(paths), side, change_values) for paths in scenes)
    return train, validation[0] if validation else None
