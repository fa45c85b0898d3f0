"""Writes manifests for Humans in the Loop's Dubai set: five classes, each asked for in several wordings.

    uv run tools/dubai_manifest.py DUBAI FOLDER

DUBAI holds {train,val}/{images,masks} and classes.json, which maps each class to its colour. `prompts.csv` has a row
for each image and class. `shuffled.csv` has the validation rows, each with the prompt of another row, drawn at random.
"""

import csv
import json
import random
import sys
from pathlib import Path

NAMES = {
    "building": ("buildings", "houses and other structures", "built-up blocks"),
    "land": ("bare land", "open ground", "sand and unpaved soil"),
    "road": ("roads", "streets and highways", "paved roadway"),
    "vegetation": ("vegetation", "trees and grass", "greenery"),
    "water": ("water", "sea, lakes and canals", "waterways"),
}
FORMS = ("Mark the {}.", "Where in this image do you see {}? Give the mask.", "Segment all {}, and nothing else.")


def rows(dubai: Path, split: str) -> list[dict[str, object]]:
    colours = json.loads((dubai / "classes.json").read_text())
    return [
        {
            "image": image,
            "label": next((dubai / split / "masks").glob(f"{image.stem}.*")),
            "value": colours[name],
            "split": split,
            "prompt": FORMS[number % len(FORMS)].format(words[number % len(words)]),
        }
        for number, image in enumerate(sorted((dubai / split / "images").iterdir()))
        for name, words in NAMES.items()
    ]


def write(path: Path, rows: list[dict[str, object]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    dubai, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    folder.mkdir(exist_ok=True)
    train, val = rows(dubai, "train"), rows(dubai, "val")
    write(folder / "prompts.csv", train + val)
    others = random.Random(0).sample(val, len(val))
    write(folder / "shuffled.csv", [row | {"prompt": other["prompt"]} for row, other in zip(val, others, strict=True)])
