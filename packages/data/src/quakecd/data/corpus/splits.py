"""Which split a scene is in, by a data set's lists, its folders, or the names of its files, in that order."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePosixPath

from quakecd.data.io.names import folded

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
LIST_SUFFIXES = (".txt", ".lst", ".list")


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.casefold())


def split_in(name: str) -> str | None:
    """The split that a word of a name stands for, if just one does.

    >>> [split_in(name) for name in ("test_12", "whu-Val3", "contest", "train_and_test")]
    ['test', 'val', None, None]
    """
    splits = {SPLITS[word] for word in words_of(name) if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


def split_by_path(name: str, default: str | None = None) -> str:
    """That of the deepest folder named just for one; else `default`; else a word in a folder's or the file's name.

    A folder comes first, since data that is divided anew keeps the names of its files.

    >>> [split_by_path(name) for name in ("val/train_1", "test_set/train_1", "tiles/test_1", "tiles/1")]
    ['val', 'test', 'test', 'train']
    """
    *folders, file = name.split("/")
    found = _by_folder(folders), default, *map(split_in, (*reversed(folders), file))
    return next(filter(None, found), "train")


def divide(
    scenes: Collection[str],
    files: Iterable[str],
    read: Callable[[str], list[list[str]]],
    default: str | None,
    faults: list[str],
) -> dict[str, set[str]]:
    """The splits that each scene is said to be in. It is a fault if they are not one.

    Args:
        scenes: Their names, as folded paths with no extension.
        files: The paths of the data set's files, among which are its lists.
        read: Gives, for each line of a list, the names that it may stand for.
        default: The split that the whole source is named for.
        faults: Gets the lines that name no scene.
    """
    by_stem, listed, covered = defaultdict(list), defaultdict[str, set[str]](set), set[str]()
    for scene in scenes:
        by_stem[posixpath.basename(scene)].append(scene)
    folders = {f"{folder}/" for scene in scenes for folder in PurePosixPath(scene).parents[:-1]}
    for file, split, is_sure in _lists(files, by_stem):
        # A list is about the nearest folder above it that holds scenes.
        home = next((f"{it}/" for it in PurePosixPath(folded(file)).parents if f"{it}/" in folders), "")
        lines = {names[0]: _meant(names, by_stem, home, split) for names in read(file)}
        if not (is_sure or any(lines.values())):  # Such as train_log.txt.
            continue
        faults += [f"{file} names {line}, which has no files" for line, meant in lines.items() if not meant]
        for scene in set().union(*lines.values()):
            # A list may hold out part of a training folder, but never gives up a held-out one.
            own = _by_folder(scene.removeprefix(home).split("/")[:-1])
            listed[scene] |= {split, own} if own and own != "train" and split == "train" else {split}
        if split == "train":
            inside = {scene: scene.removeprefix(home) for scene in scenes if scene.startswith(home)}
            covered |= {scene for scene, path in inside.items() if not _by_folder(path.split("/")[:-1])}
    return {it: listed.get(it) or (set() if it in covered else {split_by_path(it, default)}) for it in scenes}


def _by_folder(folders: list[str]) -> str | None:
    return next((SPLITS[folder] for folder in reversed(folders) if folder in SPLITS), None)


def _lists(files: Iterable[str], stems: Collection[str]) -> list[tuple[str, str, bool]]:
    """Each with its split, and whether it is named just for that. `test_small.txt` gives way to `test.txt`."""
    paths = {file: PurePosixPath(folded(file)) for file in files if "/." not in f"/{file}"}
    texts = {file: path for file, path in paths.items() if path.suffix in LIST_SUFFIXES and path.stem not in stems}
    sure = {(path.parent, SPLITS[path.stem]) for path in texts.values() if path.stem in SPLITS}
    return [
        (file, split, path.stem in SPLITS)
        for file, path in texts.items()
        if (split := split_in(path.stem)) and (path.stem in SPLITS or (path.parent, split) not in sure)
    ]


def _meant(names: Iterable[str], by_stem: Mapping[str, list[str]], home: str, split: str) -> set[str]:
    """The scenes whose paths end most like a line's. Where names repeat, those in the list's own split come first."""
    for name in names:
        folders = name.split("/")[::-1]
        ranks = {
            scene: (
                len(posixpath.commonprefix([scene.split("/")[::-1], folders])),
                _by_folder(scene.removeprefix(home).split("/")[:-1]) in (split, None),
                posixpath.dirname(scene) == home.rstrip("/"),
            )
            for scene in by_stem.get(folders[0], ())
            if scene.startswith(home)
        }
        if ranks:
            return {scene for scene, rank in ranks.items() if rank == max(ranks.values())}
    return set()
