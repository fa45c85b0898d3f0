"""Data sets as they are downloaded: folders and zips, recognised by one table of names. No image is opened."""

import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from quakecd.data.corpus.splits import divide
from quakecd.data.errors import InputError
from quakecd.data.io.lines import read_text
from quakecd.data.io.names import folded, is_raster

FOLDERS = {
    "before": ("a time1 t1 image1 im1 before", "images1 img1 imgs1 imagea imagesa t1images date1 pre prechange"),
    "after": ("b time2 t2 image2 im2 after", "images2 img2 imgs2 imageb imagesb t2images date2 post postchange"),
    "label": ("label labels out", "gt gts groundtruth mask masks change changemask changelabel cm", "label1"),
}
"""Each role's folders, without case or separators, by rank.

A later rank counts only where both other roles stand beside it, and no earlier rank does.
"""
CHANGE_VALUES = {"label1": "not white"}
"""SECOND paints each date's land cover where it changed, and all else white."""

_ROLES = {name: (role, rank) for role, rows in FOLDERS.items() for rank, row in enumerate(rows) for name in row.split()}


class Listed(NamedTuple):
    name: str
    split: str
    before: str
    after: str
    label: str
    change_value: str | None


class _Place(NamedTuple):
    """What a file's path says of it."""

    role: str
    rank: int
    folder: str
    """The name that gave the role."""
    home: str
    """The folder above that one."""
    scene: str
    """The path without that folder or an extension."""


class Tree:
    """The files of a folder or a zip, by their inner path. GDAL reads from a zip in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, str] = {}
        self._stored: dict[str, tuple[Path, str | None]] = {}
        if path.is_dir():
            walk = path.walk(follow_symlinks=True)
            names = ((folder / file).relative_to(path).as_posix() for folder, _, files in walk for file in files)
            for name in sorted(names):
                self.files[name], self._stored[name] = f"{path}/{name}", (path / name, None)
        elif zipfile.is_zipfile(path):
            self._add_zip(path, "")
        elif path.exists():
            raise InputError(f"{path} is not a folder, a whole zip file or a .csv manifest. Give one of those.")
        else:
            raise InputError(f"{path} does not exist. Check the path.")
        self.zips = [name for name in self.files if name.lower().endswith(".zip") and "/." not in f"/{name}"]
        """Those that are not opened."""

    def open_zips(self) -> None:
        """Each zip in a folder then stands for a folder of its name. One that is unpacked beside itself is left."""
        if self.path.is_dir():
            for name in self.zips:
                if not (self.path / name[:-4]).is_dir():
                    self._add_zip(self.path / name, f"{name[:-4]}/")
            self.zips = []

    def splits(self, scenes: Collection[str], default: str | None, faults: list[str]) -> dict[str, set[str]]:
        own: list[str] = []
        splits = divide(scenes, self.files, self._read_list, default, own)
        faults += [f"{self.path}/{fault}" for fault in own]
        return splits

    def _read_list(self, inner: str) -> list[list[str]]:
        """A line is a name, which may hold spaces; or several paths, or other columns, of which the first counts."""
        path, member = self._stored[inner]
        lines = filter(None, map(str.strip, read_text(zipfile.Path(path, member) if member else path).splitlines()))
        firsts = {line: re.split(r"[\s,;]", line)[0].strip('"') for line in map(folded, lines) if line[0] != "#"}
        return [
            list(map(_scene_named, [first] if is_raster(first) else [line.strip('"'), first]))
            for line, first in firsts.items()
        ]

    def _add_zip(self, path: Path, prefix: str) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                # GDAL, too, reads `\` as a separator and drops a leading `./`.
                members = {posixpath.normpath(name.replace("\\", "/")): name for name in archive.namelist()}
        except zipfile.BadZipFile as error:
            raise InputError(f"{path} is damaged ({error}). Download it again.") from error
        for name in sorted(members):
            self.files[prefix + name] = f"/vsizip/{{{path.resolve()}}}/{name}"
            self._stored[prefix + name] = path, members[name]


def read_layout(path: Path, default_split: str | None, faults: list[str], notes: list[str]) -> Iterator[Listed]:
    tree = Tree(path)
    places, scenes = _places(tree), defaultdict[str, dict[str, list[str]]](lambda: {role: [] for role in FOLDERS})
    if not any(place.role == "label" for place in places.values()):
        raise InputError(f"{path} has no known layout. {_remedy(tree)}")
    if unread := [name for name in tree.zips if not (path / name[:-4]).is_dir()]:
        notes.append(f"{path} is unpacked, so these files in it are not read: {', '.join(unread)}.")
    for inner, place in places.items():
        scenes[place.scene][place.role].append(inner)
    splits = tree.splits(scenes, default_split, faults)
    for name, roles in sorted(scenes.items()):
        first = tree.files[next(files[0] for files in roles.values() if files)]
        if wrong := [f"{len(files) or 'no'} {role}" for role, files in roles.items() if len(files) != 1]:
            faults.append(f"{first}: its name has {' and '.join(wrong)} file(s)")
        elif len(splits[name]) != 1:
            faults.append(
                f"{first}: the lists and folders put it in {' and '.join(sorted(splits[name])) or 'no split'}"
            )
        else:
            before, after, label = (tree.files[files[0]] for files in roles.values())
            value = CHANGE_VALUES.get(places[roles["label"][0]].folder)
            yield Listed(name, min(splits[name]), before, after, label, value)


def labels_in(path: Path) -> list[str]:
    """The labels of a data set; or, if `path` is not one, all the rasters in it."""
    tree = Tree(path)
    rasters = [file for inner, file in tree.files.items() if is_raster(inner)]
    return [tree.files[inner] for inner, place in _places(tree).items() if place.role == "label"] or rasters


def _place(inner: str) -> _Place | None:
    *folders, file = folded(inner).split("/")
    for depth in reversed(range(len(folders))):
        if (folder := re.sub("[-_ ]", "", folders[depth])) in _ROLES:
            scene = "/".join([*folders[:depth], *folders[depth + 1 :], file.rpartition(".")[0]])
            return _Place(*_ROLES[folder], folder, "/".join(folders[:depth]), scene)
    return None


def _places(tree: Tree) -> dict[str, _Place]:
    """Of the rasters that have a role. Zips are opened only if the loose files lack one."""
    places = {inner: place for inner in tree.files if is_raster(inner) and (place := _place(inner))}
    best = defaultdict[str, dict[str, int]](dict)
    for role, rank, _, home, _ in places.values():
        best[home][role] = min(rank, best[home].get(role, rank))
    if tree.zips and tree.path.is_dir() and not any(len(roles) == len(FOLDERS) for roles in best.values()):
        tree.open_zips()
        return _places(tree)
    return {
        inner: place
        for inner, place in places.items()
        if place.rank == 0 or (place.rank == best[place.home][place.role] and len(best[place.home]) == len(FOLDERS))
    }


def _scene_named(line: str) -> str:
    if not is_raster(name := posixpath.normpath(line).lstrip("./")):
        return name
    return place.scene if (place := _place(name)) else name.rpartition(".")[0]


def _remedy(tree: Tree) -> str:
    if tree.zips:
        return f"It holds {', '.join(tree.zips[:3])}, and a zip in a zip is not read. Unpack the outer one."
    folders = sorted({PurePosixPath(inner).parent.name or "." for inner in tree.files if is_raster(inner)})
    return (
        f"Its images are in: {', '.join(folders[:12]) or 'no folder'}. It needs folders named A, B and label "
        "(or T1, T2 and GT, or the like), at any depth. For another layout, list its files in a CSV manifest; for a "
        "single pair, give --before, --after and --labels."
    )
