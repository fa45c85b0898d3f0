"""Data sets as they are downloaded, recognised by their layout."""

import csv
import dataclasses
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

from quakecd.data.corpus.tiling import Placed, cut_tiles
from quakecd.data.errors import InputError
from quakecd.data.io.labels import LabelSet
from quakecd.data.io.rasters import find_rasters, is_raster, read_pair, require_same_size

ROLES = ("before", "after", "label")
FOLDERS = {"a": 0, "time1": 0, "b": 1, "time2": 1, "label": 2, "labels": 2, "out": 2}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


class Scene(Protocol):
    """A labelled pair of any size."""

    @property
    def source(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def split(self) -> str: ...

    def tiles(self, side: int) -> Iterator[Placed]: ...


@dataclasses.dataclass(frozen=True, slots=True)
class FileScene:
    source: str
    name: str
    split: str
    files: tuple[str, ...]
    labels: LabelSet

    def tiles(self, side: int) -> Iterator[Placed]:
        paths = [Path(file) for file in self.files]
        (before, after), label = read_pair(*paths[:2]), self.labels.read(paths[2])
        require_same_size(paths[1:], (after.valid.shape, label.known.shape))
        return cut_tiles(before, after, label, side)


@dataclasses.dataclass
class Found:
    scenes: list[Scene] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    """Files that make no whole scene."""


type _Triple = tuple[str, str, tuple[str, ...]]
"""A scene's name, its split and its three files."""


def find_scenes(paths: Sequence[Path], change_values: Sequence[int] = ()) -> Found:
    """The scenes of folders, zip files and CSV manifests. No image is opened."""
    found = Found()
    sources: dict[Path, str] = {}
    for path in {path.resolve(): path for path in paths}.values():
        # train.zip, val.zip and test.zip side by side are the parts of one source.
        home = path.resolve()
        part = SPLITS.get(home.stem.casefold())
        home = home.parent if part else home
        name = home.stem if home.is_file() else home.name
        source = sources.setdefault(home, f"{name}-{len(sources) + 1}" if name in sources.values() else name)
        read = _read_manifest if path.suffix.lower() == ".csv" else _read_layout
        triples = list(read(path, part or "train", found.faults))
        labels = LabelSet([files[2] for *_, files in triples], change_values)
        prefix = f"{path.resolve().stem}/" if part else ""
        found.scenes += [FileScene(source, prefix + name, split, files, labels) for name, split, files in triples]
    return found


def find_labels(path: Path) -> list[Path]:
    """The labels of a data set; or, if `path` is not one, all the rasters in it."""
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return find_rasters(path)
    rasters = {inner: file for inner, file in _Tree(path).files.items() if is_raster(inner)}
    labels = [file for inner, file in rasters.items() if _role(inner)[0] == ROLES.index("label")]
    return [Path(file) for file in labels or rasters.values()] or find_rasters(path)


class _Tree:
    """The files of a folder or a zip, by their inner path. GDAL reads from a zip in place."""

    def __init__(self, path: Path) -> None:
        self.root: Path | zipfile.Path = path
        if path.is_dir():
            walk = path.walk(follow_symlinks=True)
            names = [(folder / file).relative_to(path).as_posix() for folder, _, files in walk for file in files]
            base = str(path)
        elif zipfile.is_zipfile(path):
            self.root = zipfile.Path(path)
            names, base = self.root.root.namelist(), f"/vsizip/{{{path.resolve()}}}"
        elif path.exists():
            raise InputError(f"{path} is not a folder, a whole zip file or a .csv manifest. Give one of those.")
        else:
            raise InputError(f"{path} does not exist. Check the path.")
        self.files = {name: f"{base}/{name}" for name in sorted(names)}

    def listed_splits(self) -> dict[tuple[str, str], set[str]]:
        """What BIT's `list/train.txt` and its like say: the splits of each name, by the folder that they are about."""
        splits = defaultdict(set)
        for inner in self.files:
            file = PurePosixPath(inner.casefold())
            if file.parent.name == "list" and file.suffix == ".txt" and file.stem in SPLITS:
                for line in _read_text(self.root / inner).splitlines():
                    name = line.strip().replace("\\", "/").casefold()
                    stem = PurePosixPath(name).stem if is_raster(name) else PurePosixPath(name).name
                    splits[str(file.parent.parent), stem].add(SPLITS[file.stem])
        return {key: value for key, value in splits.items() if key[1]}


def _role(inner: str) -> tuple[int | None, str]:
    """Which of a scene's three files this is, and the scene's name: its path without that folder or an extension."""
    *folders, file = inner.split("/")
    for depth in reversed(range(len(folders))):
        if (role := FOLDERS.get(folders[depth].casefold())) is not None:
            return role, "/".join([*folders[:depth], *folders[depth + 1 :], file.rpartition(".")[0]])
    return None, inner


def _read_layout(path: Path, default_split: str, faults: list[str]) -> Iterator[_Triple]:
    tree = _Tree(path)
    scenes: dict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in ROLES])
    for inner, file in tree.files.items():
        role, name = _role(inner)
        if role is not None and is_raster(inner):
            scenes[name.casefold()][role].append(file)
    if not scenes:
        raise InputError(
            f"{path} has no known layout. It needs folders of images named A, B and label (or time1, time2 and OUT), "
            "at any depth. For another layout, list its files in a CSV manifest."
        )
    listed = tree.listed_splits()
    has_lists = {folder for folder, _ in listed}
    for name, roles in sorted(scenes.items()):
        place = PurePosixPath(name)
        by_folder = [SPLITS[folder] for folder in place.parent.parts if folder in SPLITS] or [default_split]
        splits = (
            listed.pop((str(place.parent), place.name), set()) if str(place.parent) in has_lists else by_folder[-1:]
        )
        if wrong := [
            f"{len(files) or 'no'} {role}" for role, files in zip(ROLES, roles, strict=True) if len(files) != 1
        ]:
            faults.append(f"{next(files[0] for files in roles if files)}: its name has {' and '.join(wrong)} file(s)")
        elif len(splits) != 1:
            faults.append(f"{roles[0][0]}: it is in {len(splits)} of the train, val and test lists, not one")
        else:
            yield name, min(splits), tuple(files[0] for files in roles)
    faults += [f"{path / folder / 'list'} names {name}, which has no files" for folder, name in listed]


def _read_manifest(path: Path, default_split: str, faults: list[str]) -> Iterator[_Triple]:
    """Columns `before`, `after`, `label` and, if wanted, `split`. Paths are relative to the manifest."""
    lines = _read_text(path).splitlines(keepends=True)
    reader = csv.reader(lines, delimiter=max(",;\t", key="".join(lines[:1]).count), skipinitialspace=True)
    header = [cell.strip().casefold() for cell in next(reader, [])]
    known = (*ROLES, "split")
    if any(role not in header for role in ROLES) or any(header.count(column) > 1 for column in known):
        raise InputError(f"{path}: the first line must name each of before, after and label once, and has {header}.")
    names: set[str] = set()
    for cells in reader:
        row = defaultdict(str, zip(header, (cell.strip() for cell in cells), strict=False))
        if not any(row.values()):
            continue
        files = [row[role].replace("\\", "/") for role in ROLES]
        split = SPLITS.get(row["split"].casefold()) if "split" in header else default_split
        if not all(files):
            faults.append(f"{path}, line {reader.line_num}: a path is missing")
        elif split is None:
            faults.append(f"{path}, line {reader.line_num}: the split is {row['split']!r}, not train, val or test")
        else:
            name = f"{files[2]}#{len(names) + 1}" if files[2] in names else files[2]  # Pairs may share a label.
            names.add(name)
            yield name, split, tuple(str(path.parent / file) for file in files)


def _read_text(path: Path | zipfile.Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
