#!/usr/bin/env bash
# A model's scores on data sets as they are downloaded: the table of the shipped model's card.
#
#     uv run tools/transfer_scores.sh MODEL DATA
set -euo pipefail
model=$1 data=$2 out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

predict() { quakecd predict "$@" --model "$model"; }

for set in levir/test:label dsifn:label cdd:OUT; do
    folder=${set%:*}
    echo "== $folder"
    predict "$data/$folder/A" "$data/$folder/B" -o "$out/$folder"
    quakecd score "$out/$folder" "$data/$folder/${set#*:}"
done

echo "== oscd-bercy"
predict "$data/oscd-bercy/before/*" "$data/oscd-bercy/after/*" --bands B04,B03,B02 -o "$out/bercy.tif"
quakecd score "$out/bercy.tif" "$data/oscd-bercy/bercy-cm.tif"

echo "== taizhou"
predict "$data/taizhou/2000TM" "$data/taizhou/2003TM" --bands 3,2,1 -o "$out/taizhou.tif"
quakecd score "$out/taizhou.tif" "$data/taizhou/change.bmp" --unchanged "$data/taizhou/unchanged.bmp"
