"""One run for each combination of some recipe keys' values, all scored alike."""

import collections
import csv
import functools
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.sources import SPLITS
from quakecd.data.corpus.storage import Corpus
from quakecd.data.errors import InputError
from quakecd.data.io.files import replacing, require_unused
from quakecd.data.io.options import AS_IS, ReadOptions
from quakecd.data.work import with_progress
from quakecd.eval import plots
from quakecd.eval.cases import ALL, find_split
from quakecd.eval.report import SUFFIXES, evaluate_files
from quakecd.eval.reranker import Reranker
from quakecd.eval.seeds import Sums, over_seeds, run_scores
from quakecd.maps.windows import ONE_GRID
from quakecd.train.checkpoints.run_folder import RUN
from quakecd.train.distributed import hosts
from quakecd.train.distributed.folders import write_json
from quakecd.train.inference.evaluation import load_method
from quakecd.train.training.monitor import report
from quakecd.train.workflows.claim import identity, stored_recipe
from quakecd.train.workflows.initial_models import init_as_begun, resolve
from quakecd.train.workflows.recipe import Recipe
from quakecd.train.workflows.train import train

FORMAT = 1
RESULTS, TABLE, PLOT = "sweep.json", "sweep.csv", "sweep.png"
MOST_RUNS = 256

type Values = dict[str, str]


class _Point(NamedTuple):
    name: str
    swept: Values
    overrides: list[str]
    init: epath.PathLike | None
    recipe: Recipe


def sweep(
    recipe: str,
    data: Path,
    folder: Path,
    settings: Sequence[str],
    *,
    init: str | None = None,
    split: str = "val",
    reranker: str | None = None,
    options: ReadOptions = AS_IS,
) -> dict[str, Any]:
    """Every recipe is checked before any is trained. A rerun resumes, and keeps the runs that are finished."""
    if os.environ.get(hosts.COORDINATOR):
        raise InputError(f"A sweep runs on one host. Unset {hosts.COORDINATOR}, or train each run by itself.")
    if not (folder / RESULTS).exists() and not any(map(Corpus.is_at, folder.glob("corpora/*"))):
        require_unused(folder)
    gets_validation = not Corpus.is_at(data) and SPLITS.get(split.casefold()) == "val"  # A corpus holds some out.
    find_split(data, ALL if gets_validation else split, options, tell=report)
    points = _plan(recipe, settings, init, list(folder.glob("runs/*")))
    rerank = Reranker(reranker) if reranker and any(point.recipe.decoding.trace_budget for point in points) else None

    @functools.cache
    def corpus(side: int) -> Path:
        if Corpus.is_at(data):
            return data
        built = folder / "corpora" / str(side)
        return build_corpus([data], built, side=side, options=options, track=with_progress, tell=report).folder

    result: dict[str, Any] = {"format": FORMAT, "recipe": recipe, "data": str(data), "split": split, "init": init}
    result |= {"settings": list(settings), "reranker": rerank and rerank.name, "keys": [*points[0].swept], "rows": []}
    sums: list[Sums] = []
    # A run is known by its recipe, so more values can be swept into the same sweep later.
    begun = {
        path.parent.name: identity(stored_recipe(epath.Path(path.parent))) for path in folder.glob(f"runs/*/{RUN}")
    }
    for number, point in enumerate(points, 1):
        report(f"Run {number} of {len(points)}: {' '.join(point.overrides)}")
        name = next((name for name, keys in begun.items() if keys == identity(point.recipe)), point.name)
        source, run = corpus(point.recipe.dialect.window), folder / "runs" / name
        if not (folder / RESULTS).exists():  # It marks the folder as one to resume.
            write_json(folder / RESULTS, result)
        train(recipe, source, run, init=point.init, overrides=point.overrides)
        page = folder / "reports" / f"{name}.html"
        for suffix in SUFFIXES:
            page.with_suffix(suffix).unlink(missing_ok=True)
        load = functools.partial(load_method, run, options=ONE_GRID)
        scores = evaluate_files(source, page, load=load, split=split, rerank=rerank, track=with_progress)
        result["rows"].append({"values": point.swept, **_scores(scores["methods"][0]), "run": f"runs/{name}"})
        sums.append(scores["methods"][0]["sums_by_scene"])
        result["settings_compared"] = _compared(points, sums) if number == len(points) else None
        write_json(folder / RESULTS, result)
        _write_table(folder, result["rows"])
        with replacing(folder / PLOT) as draft:
            plots.sweep(draft, result["keys"], result["rows"])
    return result | {"table": str(folder / TABLE), "plot": str(folder / PLOT)}


def parse_axis(setting: str) -> list[Values]:
    """The alternatives of one argument. Keys joined by colons move together.

    >>> parse_axis("alpha:beta=0.3:0.7,0.5:0.5")
    [{'alpha': '0.3', 'beta': '0.7'}, {'alpha': '0.5', 'beta': '0.5'}]
    >>> parse_axis('trains=["decoder"], ["vision", "decoder"]')
    [{'trains': '["decoder"]'}, {'trains': '["vision", "decoder"]'}]
    """
    names, _, alternatives = setting.partition("=")
    keys = _split(names, ":")
    rows = [_split(each, ":") if len(keys) > 1 else [each] for each in _split(alternatives, ",")]
    if not rows or any(len(row) != len(keys) for row in rows):
        raise InputError(f"{setting!r} is neither key=a,b,c nor key:key=a:b,c:d, as in dialect.leaf=4,8,16.")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _split(text: str, separator: str) -> list[str]:
    """A TOML string or array stays whole."""
    return [part.strip() for part in re.findall(rf"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\[[^]]*]|[^{separator}])+""", text)]


def _plan(recipe: str, settings: Sequence[str], init: str | None, begun: Sequence[Path]) -> list[_Point]:
    axes = [parse_axis(setting) for setting in settings]
    keys = [key for axis in axes for key in axis[0]]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{repeated[0]} is given twice. List all its values at once, as key=a,b,c.")
    if not 1 < (count := math.prod(map(len, axes))) <= MOST_RUNS:
        raise InputError(f"A sweep has 2 to {MOST_RUNS} runs, and these values make {count}. Give some as key=a,b,c.")

    points: dict[str, _Point] = {}
    for choice in itertools.product(*axes):
        overrides = [f"{key}={value}" for values in choice for key, value in values.items()]
        swept = {key: values[key] for values, axis in zip(choice, axes, strict=True) if len(axis) > 1 for key in values}
        given = Recipe.load(recipe, overrides)
        plan, *_ = resolve(given, init=(start := init_as_begun(given, init, begun)))
        digest = hashlib.sha256(json.dumps(identity(plan), sort_keys=True).encode()).hexdigest()[:8]
        if digest in points:
            raise InputError(
                f"{' '.join(overrides)} gives the same recipe as {' '.join(points[digest].overrides)}. Drop one."
                + " A tuned --init keeps its own instruction, dialect and tile options." * bool(init)
            )
        label = re.sub(r"[^\w.=,-]", "_", ",".join(f"{key.rpartition('.')[2]}={swept[key]}" for key in swept))
        points[digest] = _Point(f"{label[:60]}-{digest}", swept, overrides, start, plan)
    return list(points.values())


def _compared(points: Sequence[_Point], sums: Sequence[Sums]) -> list[dict[str, Any]] | None:
    """Runs that differ only in their seed are one setting. None if the settings do not all have the same seeds."""
    runs: dict[tuple[tuple[str, str], ...], dict[int, Sums]] = collections.defaultdict(dict)
    for point, own in zip(points, sums, strict=True):
        runs[tuple((key, value) for key, value in point.swept.items() if key != "seed")][point.recipe.seed] = own
    if len({frozenset(by_seed) for by_seed in runs.values()}) > 1:
        return None
    summaries = over_seeds([[by_seed[seed] for seed in sorted(by_seed)] for by_seed in runs.values()])
    return [{"values": dict(values), **summary} for values, summary in zip(runs, summaries, strict=True)]


def _scores(method: dict[str, Any]) -> dict[str, float | None]:
    tiles, reranked = method["tiles"], method["traces"] and method["traces"]["reranker"]
    low, high = tiles["intervals"]["accumulated"]["f1"] if tiles["intervals"] else (None, None)
    summed = run_scores(method["sums_by_scene"])
    return tiles["accumulated"] | {
        "f1_low": low,
        "f1_high": high,
        "f1_per_tile": tiles["per_image"]["f1"],
        "oracle_f1": tiles["oracle"]["accumulated"]["f1"],
        "normalised_f1": tiles["normalised"]["accumulated"]["f1"],
        "valid_share": method["statuses"]["VALID"] / tiles["images"],
        "reranker": reranked and reranked["score"],
        "changed_reward": summed["changed_reward"],
        "tokens": summed["tokens"],
    }


def _write_table(folder: Path, rows: Sequence[dict[str, Any]]) -> None:
    def as_text(value: str) -> str:
        """A spreadsheet would run it as a formula."""
        return "'" + value if re.match(r"[=@]|[+-](?![\d.e+-]+$)", value) else value

    columns = [column for column in rows[0] if column != "values"]
    with replacing(folder / TABLE) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*rows[0]["values"], *columns])
        writer.writerows([*map(as_text, row["values"].values()), *map(row.get, columns)] for row in rows)
