"""Data sets as they are downloaded, recognised by their layout. No image is opened, and no raster library imported."""

import dataclasses
import glob
import hashlib
import os
import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from quakecd.data.corpus.manifests import file_named, read_manifest
from quakecd.data.corpus.metadata import checked_prompt
from quakecd.data.corpus.splits import SPLITS
from quakecd.data.errors import InputError
from quakecd.data.io.lines import read_text
from quakecd.data.io.names import POLYGON_SUFFIXES, find_rasters, folded, is_raster, without_query
from quakecd.data.io.options import Footprints, SinglePair, Source

FOLDERS = {
    "before": ("a", "time1", "t1", "image1", "im1", "before"),
    "after": ("b", "time2", "t2", "image2", "im2", "after"),
    "label": ("label", "labels", "out"),
}
MANIFEST_SUFFIXES = (".csv", ".tsv")


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    """The files of a labelled pair or image, and what is asked of it."""

    source: str
    name: str
    split: str
    before: str
    after: str | None
    """None if `before` is the only image."""
    label: str
    labelled: str | None = None
    unchanged: str | None = None
    single_date: bool = dataclasses.field(default=False, kw_only=True)
    """Both dates are one file, and the label is the footprints of its buildings."""
    prompt: str | None = dataclasses.field(default=None, kw_only=True)
    value: str | None = dataclasses.field(default=None, kw_only=True)
    """Picks this scene's class from its label, as `--change-value` does."""
    shared: str | None = dataclasses.field(default=None, kw_only=True)
    """Names the imagery of a manifest's row. Rows that ask different things of the same files have one such name."""

    @property
    def id(self) -> str:
        return f"{self.source}/{self.name}"

    @property
    def images(self) -> int:
        return 1 if self.after is None else 2

    @property
    def imagery(self) -> str:
        """Scenes with the same pixels have the same one, and are read, stored and held out together."""
        return self.shared or self.id


@dataclasses.dataclass
class Found:
    scenes: list[Scene] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    """Files that make no whole scene."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What the user should know of how the sources were read."""


def find_scenes(sources: Sequence[Source | Footprints], unchanged: Path | None = None) -> Found:
    """`unchanged` is one scene's mask, or a folder of masks that are named as the labels are."""
    found = Found()
    names: dict[Path, str] = {}
    for path in {path.resolve(): path for path in sources if not isinstance(path, SinglePair | Footprints)}.values():
        # train.zip, val.zip and test.zip side by side are the parts of one source.
        home = path.resolve()
        part = SPLITS.get(home.stem.casefold())
        home = home.parent if part else home
        name = home.stem if home.is_file() else home.name
        source = names.setdefault(home, f"{name}-{len(names) + 1}" if name in names.values() else name)
        read = _read_manifest if path.suffix.lower() in MANIFEST_SUFFIXES else _read_layout
        prefix = f"{path.resolve().stem}/" if part else ""
        found.scenes += [
            dataclasses.replace(scene, name=prefix + scene.name) for scene in read(path, source, part, found)
        ]
    found.scenes = _with_shared_imagery(found.scenes)
    for pair in (source for source in sources if isinstance(source, SinglePair)):
        files = (str(file) for file in pair if file is not None)
        found.scenes.append(Scene(_short_name(pair.before), _short_name(pair.after), "train", *files))
    if unchanged:
        found.scenes = list(_with_unchanged(found.scenes, unchanged, found.faults))
    for footprints in dict.fromkeys(source for source in sources if isinstance(source, Footprints)):
        found.scenes += _single_dates(footprints, {scene.source for scene in found.scenes}, found.faults)
    if len(example := {scene.images: scene.id for scene in reversed(found.scenes)}) > 1:
        raise InputError(
            f"{example[1]} has one image, and {example[2]} has two. A corpus, like a model, has one count "
            "throughout: give them separately."
        )
    return found


def find_labels(path: Path) -> list[Path]:
    """The labels of a data set; or, if `path` is not one, all the rasters in it."""
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return find_rasters(path)
    rasters = {inner: file for inner, file in _Tree(path).files.items() if is_raster(inner)}
    labels = [file for inner, file in rasters.items() if _role(inner)[0] == "label"]
    return [Path(file) for file in labels or rasters.values()] or find_rasters(path)


def _short_name(date: Path | str) -> str:
    """A glob is known by its folder."""
    path = Path(without_query(str(date)))
    return (path.parent.name if glob.has_magic(path.name) and not path.exists() else "") or path.name


def _single_dates(footprints: Footprints, taken: set[str], faults: list[str]) -> list[Scene]:
    outlines, image = footprints
    source = outlines.resolve().stem
    source = f"{source}-{len(taken) + 1}" if source in taken else source
    if image:
        return [Scene(source, _short_name(image), "train", str(image), str(image), str(outlines), single_date=True)]
    if not outlines.is_dir():
        raise InputError(f"{outlines} is not a folder. For one file of footprints, name its image too, by --image.")
    by_name: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for inner, file in _Tree(outlines).files.items():
        name = PurePosixPath(folded(inner))
        if is_raster(inner) or (name.suffix in POLYGON_SUFFIXES and not name.name.startswith(".")):
            by_name[str(name.with_suffix(""))][not is_raster(inner)].append(file)
    if not by_name:
        raise InputError(f"{outlines} holds no images with footprints, such as site.tif beside site.geojson.")
    scenes = []
    for stem, (images, shapes) in by_name.items():
        if len(images) == len(shapes) == 1:
            split = next((SPLITS[part] for part in stem.split("/")[-2::-1] if part in SPLITS), "train")
            scenes.append(Scene(source, stem, split, images[0], images[0], shapes[0], single_date=True))
        else:
            faults.append(f"{[*images, *shapes][0]}: its name has {len(images)} image(s) and {len(shapes)} of polygons")
    return scenes


def _with_unchanged(scenes: Sequence[Scene], path: Path, faults: list[str]) -> Iterator[Scene]:
    if not path.is_dir():
        if len(scenes) != 1:
            raise InputError(f"There are {len(scenes)} scenes, so --unchanged needs a folder with a mask for each.")
        yield dataclasses.replace(scenes[0], unchanged=str(path))
        return
    masks = defaultdict(list)
    for inner, file in _Tree(path).files.items():
        if is_raster(inner):
            name = PurePosixPath(folded(inner))
            masks[SPLITS.get(name.parent.name), name.stem].append(file)
    owners: dict[str, str] = {}
    for scene in scenes:
        stem = PurePosixPath(folded(scene.label)).stem
        files = masks.get((scene.split, stem)) or masks.get((None, stem), [])
        if len(files) != 1:
            faults.append(f"{scene.label}: {path} has {len(files) or 'no'} file(s) of that name")
        elif (owner := owners.setdefault(files[0], scene.label)) != scene.label:
            faults.append(f"{scene.label}: {files[0]} fits {owner} too; put each in a folder named for its split")
        else:
            yield dataclasses.replace(scene, unchanged=files[0])


class _Tree:
    """The files of a folder or a zip, by their inner path. GDAL reads from a zip in place."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if path.is_dir():
            walk = path.walk(follow_symlinks=True)
            names = [(folder / file).relative_to(path).as_posix() for folder, _, files in walk for file in files]
            self._stored, base = {name: name for name in names}, str(path)
        elif zipfile.is_zipfile(path):
            try:
                with zipfile.ZipFile(path) as archive:
                    names = archive.namelist()
            except zipfile.BadZipFile as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from error
            # GDAL, too, reads `\` as a separator and drops a leading `./`.
            self._stored = {posixpath.normpath(name.replace("\\", "/")): name for name in names}
            base = f"/vsizip/{{{path.resolve()}}}"
        elif path.exists():
            raise InputError(f"{path} is not a folder, a whole zip file or a .csv manifest. Give one of those.")
        else:
            raise InputError(f"{path} does not exist. Check the path.")
        self.files = {name: f"{base}/{name}" for name in sorted(self._stored)}

    def listed_splits(self) -> dict[tuple[str, str], set[str]]:
        """What BIT's `list/train.txt` and its like say: the splits of each name, by the folder that they are about."""
        splits = defaultdict(set)
        for inner, stored in self._stored.items():
            file = PurePosixPath(folded(inner))
            if file.parent.name == "list" and file.suffix == ".txt" and file.stem in SPLITS:
                text = read_text(self._path / stored if self._path.is_dir() else zipfile.Path(self._path, stored))
                for name in map(folded, map(str.strip, text.splitlines())):
                    stem = PurePosixPath(name).stem if is_raster(name) else PurePosixPath(name).name
                    splits[str(file.parent.parent), stem].add(SPLITS[file.stem])
        return {key: value for key, value in splits.items() if key[1]}


def _role(inner: str) -> tuple[str | None, str]:
    """Which of a scene's three files this is, and the scene's name: its path without that folder or an extension."""
    *folders, file = inner.split("/")
    for depth in reversed(range(len(folders))):
        for role, names in FOLDERS.items():
            if folders[depth].casefold() in names:
                return role, "/".join([*folders[:depth], *folders[depth + 1 :], file.rpartition(".")[0]])
    return None, inner


def _read_layout(path: Path, source: str, part: str | None, found: Found) -> Iterator[Scene]:
    tree, faults, default_split = _Tree(path), found.faults, part or "train"
    scenes: dict[str, dict[str, list[str]]] = defaultdict(lambda: {role: [] for role in FOLDERS})
    for inner, file in tree.files.items():
        role, name = _role(inner)
        if role is not None and is_raster(inner):
            scenes[folded(name)][role].append(file)
    if not any(roles["label"] for roles in scenes.values()):
        raise InputError(
            f"{path} has no known layout. It needs folders of images named A, B and label (or time1, time2 and OUT, or "
            "Image1 and Image2), at any depth. For another layout, list its files in a CSV manifest; for a single "
            "pair, give --before, --after and --labels."
        )
    listed = tree.listed_splits()
    has_lists = {folder for folder, _ in listed}
    for name, roles in sorted(scenes.items()):
        place, first = PurePosixPath(name), next(files[0] for files in roles.values() if files)
        by_folder = [SPLITS[folder] for folder in place.parent.parts if folder in SPLITS] or [default_split]
        splits = (
            listed.pop((str(place.parent), place.name), set()) if str(place.parent) in has_lists else by_folder[-1:]
        )
        if wrong := [f"{len(files) or 'no'} {role}" for role, files in roles.items() if len(files) != 1]:
            faults.append(f"{first}: its name has {' and '.join(wrong)} file(s)")
        elif len(splits) != 1:
            faults.append(f"{first}: it is in {len(splits)} of the train, val and test lists, not one")
        else:
            yield Scene(source, name, min(splits), *(files[0] for files in roles.values()))
    faults += [f"{path / folder / 'list'} names {name}, which has no files" for folder, name in listed]


def _read_manifest(path: Path, source: str, part: str | None, found: Found) -> Iterator[Scene]:
    rows, has_splits, unused = read_manifest(path)
    if unused:
        found.notes.append(f"These columns of {path} are not used: {', '.join(unused)}.")
    one = next((number for number, row in rows.items() if row["image"]), None)
    two = next((number for number, row in rows.items() if row["before"] or row["after"]), None)
    if one and two:
        raise InputError(
            f"{path} has one image on line {one}, and two dates on line {two}. A corpus, like a model, has one count "
            "throughout: fill in either image, or before and after."
        )
    # A plain list of pairs asks one thing of each, and names it by its label, which pairs may share.
    is_plain, taken = not any(row["image"] or row["prompt"] or row["value"] for row in rows.values()), Counter[str]()
    for number, row in rows.items():
        *images, label = (
            row[name].replace("\\", "/") for name in (*(["image"] if one else ["before", "after"]), "label")
        )
        split = SPLITS.get(row["split"].casefold()) if has_splits else part or "train"
        try:
            if not (all(images) and label):
                raise InputError("a path is missing")
            if split is None:
                raise InputError(f"the split is {row['split']!r}, not train, val or test")
            prompt, value = checked_prompt(row["prompt"]) if row["prompt"] else None, row["value"] or None
        except InputError as error:
            found.faults.append(f"{path}, line {number}: {error}")
            continue
        name = label if is_plain else _row_name(images, label, prompt, value)
        taken[name] += 1
        if taken[name] > 1:
            name += f"#{taken.total() if is_plain else taken[name]}"
        before, after, *_ = *(file_named(path, image) for image in images), None
        shared = None if is_plain else f"{source}/{part + '/' if part else ''}{'+'.join(images)}"
        yield Scene(
            source, name, split, before, after, file_named(path, label), prompt=prompt, value=value, shared=shared
        )


def _row_name(images: Sequence[str], label: str, prompt: str | None, value: str | None) -> str:
    """It depends on no other row, so it outlasts edits to the manifest.

    >>> _row_name(["images/1.png"], "masks/1.png", "Where is the water?", "blue")
    'images/1.png#where-is-the-water-0fa4c3'
    """
    if not (asked := prompt or value):
        return images[-1]
    digest = hashlib.sha256(repr((*images, label, prompt, value)).encode()).hexdigest()[:6]
    words = "-".join(re.findall(r"\w+", asked.casefold()))[:32].rstrip("-")
    return f"{images[-1]}#{words}{words and '-'}{digest}"


def _with_shared_imagery(scenes: Sequence[Scene]) -> list[Scene]:
    """The same files get the same name, however each row and each manifest spells their paths."""
    names: dict[tuple[str, ...], str] = {}

    def name_of(scene: Scene, own: str) -> str:
        return names.setdefault(tuple(os.path.realpath(file) for file in (scene.before, scene.after) if file), own)

    return [dataclasses.replace(it, shared=name_of(it, it.shared)) if it.shared else it for it in scenes]
