"""The scenes of every kind of source. No image is opened, and no raster library imported."""

import dataclasses
import glob
import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from quakecd.data.corpus.layouts import Tree, labels_in, read_layout
from quakecd.data.corpus.manifests import file_named, read_manifest
from quakecd.data.corpus.metadata import checked_prompt
from quakecd.data.corpus.splits import SPLITS, split_by_path, words_of
from quakecd.data.errors import InputError
from quakecd.data.io.names import (
    POLYGON_SUFFIXES,
    find_rasters,
    folded,
    is_folder,
    is_raster,
    match_dates,
)
from quakecd.data.io.options import Footprints, SinglePair, Source
from quakecd.data.redaction import redacted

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
    target: str | None = dataclasses.field(default=None, kw_only=True)
    """What its review was predicted to find. It is known once the scene is opened."""
    value: str | None = dataclasses.field(default=None, kw_only=True)
    """Picks this scene's class from its label, as `--change-value` does."""
    usual_value: str | None = dataclasses.field(default=None, kw_only=True)
    """What means change in its layout, unless `--change-value` says otherwise."""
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
        scenes = read(path, source, part or _split_named(path.resolve()), found)
        found.scenes += [dataclasses.replace(scene, name=prefix + scene.name) for scene in scenes]
    found.scenes = _with_shared_imagery(found.scenes)
    for pair in (source for source in sources if isinstance(source, SinglePair)):
        found.scenes += _named_by_files(pair)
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
    return list(map(Path, labels_in(path))) or find_rasters(path)


def _split_named(source: Path) -> str | None:
    """By its last word alone, as in `whu_test.zip`: a folder such as `test_run` may hold anything."""
    return SPLITS.get("".join(words_of(source.stem if source.is_file() else source.name)[-1:]))


def _named_by_files(pair: SinglePair) -> list[Scene]:
    """One pair; or two folders of them, with the one file of polygons that `predict` wrote for all."""
    labels = [str(file) for file in (pair.labels, pair.labelled) if file is not None]
    if is_folder(pair.before) and Path(pair.labels).suffix.lower() not in POLYGON_SUFFIXES:
        raise InputError(
            f"{pair.before} is a folder, so --labels must be polygons. Else give the data set's own folder."
        )
    dates = match_dates(pair.before, pair.after)
    return [
        Scene(_short_name(pair.before), _short_name(after or before), "train", before, after, *labels)
        for before, after in dates
    ]


def _short_name(date: Path | str) -> str:
    """A glob is known by its folder."""
    path = Path(redacted(date))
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
    tree = Tree(outlines)
    for inner, file in tree.files.items():
        name = PurePosixPath(folded(inner))
        if is_raster(inner) or (name.suffix in POLYGON_SUFFIXES and not name.name.startswith(".")):
            by_name[str(name.with_suffix(""))][not is_raster(inner)].append(file)
    if not by_name:
        raise InputError(f"{outlines} holds no images with footprints, such as site.tif beside site.geojson.")
    scenes, splits = [], tree.splits(by_name, _split_named(outlines.resolve()), faults)
    for stem, (images, shapes) in by_name.items():
        if not len(images) == len(shapes) == 1:
            faults.append(f"{[*images, *shapes][0]}: its name has {len(images)} image(s) and {len(shapes)} of polygons")
        elif len(splits[stem]) != 1:
            faults.append(f"{images[0]}: the lists and folders put it in {len(splits[stem])} splits, not one")
        else:
            scenes.append(Scene(source, stem, min(splits[stem]), images[0], images[0], shapes[0], single_date=True))
    return scenes


def _with_unchanged(scenes: Sequence[Scene], path: Path, faults: list[str]) -> Iterator[Scene]:
    if not path.is_dir():
        if len(scenes) != 1:
            raise InputError(f"There are {len(scenes)} scenes, so --unchanged needs a folder with a mask for each.")
        yield dataclasses.replace(scenes[0], unchanged=str(path))
        return
    masks = defaultdict(list)
    for inner, file in Tree(path).files.items():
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


def _read_layout(path: Path, source: str, split: str | None, found: Found) -> Iterator[Scene]:
    for it in read_layout(path, split, found.faults, found.notes):
        yield Scene(source, it.name, it.split, it.before, it.after, it.label, usual_value=it.change_value)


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
    by_path = _splits_by_path(path, {number: row["image"] or row["before"] for number, row in rows.items()}, part)
    # A plain list of pairs asks one thing of each, and names it by its label, which pairs may share.
    is_plain, taken = not any(row["image"] or row["prompt"] or row["value"] for row in rows.values()), Counter[str]()
    for number, row in rows.items():
        *images, label = (
            row[name].replace("\\", "/") for name in (*(["image"] if one else ["before", "after"]), "label")
        )
        split = SPLITS.get(row["split"].casefold()) if has_splits else by_path.get(number)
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


def _splits_by_path(manifest: Path, cells: Mapping[int, str], own: str | None) -> dict[int, str]:
    """For a manifest with no column of them. Folders that hold all of its rows do not divide them."""
    home = folded(str(manifest.parent.resolve()))
    parts = {
        number: posixpath.normpath(posixpath.join(home, folded(cell))).split("/")
        for number, cell in cells.items()
        if cell
    }
    common = len(posixpath.commonprefix([each[:-1] for each in parts.values()]))
    return {number: own or split_by_path("/".join(each[common:])) for number, each in parts.items()}


def _row_name(images: Sequence[str], label: str, prompt: str | None, value: str | None) -> str:
    """The end of its image's path, and what it asks. It depends on no other row, so it outlasts their edits.

    >>> _row_name(["images/1.png"], "masks/1.png", "Where is the water?", "blue")
    'images/1.png#where-is-the-water-0fa4c3'
    """
    path = PurePosixPath(posixpath.normpath(images[-1]))
    image = "/".join([part for part in path.parts if part not in (path.root, "..")][-3:])
    if not (asked := prompt or value):
        return image
    digest = hashlib.sha256(repr((*images, label, prompt, value)).encode()).hexdigest()[:6]
    words = "-".join(re.findall(r"\w+", asked.casefold()))[:32].rstrip("-")
    return f"{image}#{words}{words and '-'}{digest}"


def _with_shared_imagery(scenes: Sequence[Scene]) -> list[Scene]:
    """The same files get the same name, however each row and each manifest spells their paths."""
    names: dict[tuple[str, ...], str] = {}

    def name_of(scene: Scene, own: str) -> str:
        return names.setdefault(tuple(os.path.realpath(file) for file in (scene.before, scene.after) if file), own)

    return [dataclasses.replace(it, shared=name_of(it, it.shared)) if it.shared else it for it in scenes]
