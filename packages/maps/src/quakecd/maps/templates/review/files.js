// A review as a file: GeoJSON with every region, and every mark.
const TYPED = new Map([["", ""], ["accept", "accepted"], ["accepted", "accepted"], ["reject", "rejected"], ["rejected", "rejected"], [CHECKED, CHECKED]]);
const MOST_BYTES = 200e6;

function tell(text) {
  Object.assign($("#message"), { textContent: text, hidden: !text });
}

function save() {
  const saved = (feature, key, more) => ({ ...feature, properties: { pixels: null, ...feature.properties, verdict: verdictOf(key), ...more } });
  const features = [
    ...regions.map(({ feature, key }) => saved(feature, key)),
    ...marks().map(([key, { feature }]) => saved(feature, key, { image: sceneOfKey(key).image, settings: sceneOfKey(key).settings })),
  ];
  const text = JSON.stringify({ type: "FeatureCollection", name: "change", quakecd_format: data.format, features });
  const href = URL.createObjectURL(new Blob([text], { type: "application/geo+json" }));
  Object.assign(document.createElement("a"), { href, download: `${data.name}.geojson` }).click();
  isSaved = true;
  kept((storage) => scenes.forEach(({ key }) => storage.setItem(`saved:${key}`, Date.now())));
}

// An editor may change the case of a field's name, and may write `settings` as an object.
function readPolygon({ geometry, properties }) {
  const fields = Object.fromEntries(Object.entries(properties ?? {}).map(([name, value]) => [name.toLowerCase(), value]));
  const verdict = TYPED.get(`${fields.verdict ?? ""}`.trim().toLowerCase());
  const settings = (typeof fields.settings == "string" ? JSON.parse(fields.settings || "{}") : fields.settings) ?? {};
  if (verdict === undefined) throw new RangeError(`has the verdict "${fields.verdict}". Write accepted or rejected, or leave it empty`);
  if (!["Polygon", "MultiPolygon"].includes(geometry?.type)) throw new RangeError("holds something other than polygons");
  if (data.onEarth && vertices(geometry).some(([, y]) => Math.abs(y) > 90)) throw new RangeError("is not in longitude and latitude. Save it in EPSG:4326");
  const question = settings.quakecd && (settings.prompt ?? settings.find ?? "buildings");
  if (question && question != data.question) throw new RangeError(`is a review of "${question}", and this page is of "${data.question}"`);
  return { verdict, imagery: settings.imagery, feature: { type: "Feature", geometry, properties: fields } };
}

// A polygon that names no imagery goes to the scene that has its outline. Failing that, only to a scene that the rest of its file is about.
function findScenes(polygons) {
  for (const it of polygons) {
    it.scene = scenes.find((scene) => (it.imagery ? scene.imagery == it.imagery : regionByKey.has(keyOf(scene, it.feature.geometry))));
  }
  const known = [...new Set(polygons.map((it) => it.scene))].filter(Boolean);
  const isOfOneScene = new Set(polygons.map((it) => it.feature.properties.image).filter(Boolean)).size <= 1;
  for (const it of polygons.filter((it) => !it.scene && !it.imagery)) {
    const { geometry, properties: { image } } = it.feature;
    const holds = (scene) => isNear(scene, geometry) && onMap(scene, geometry).intersectsExtent(scene.extent);
    it.scene = known.find((scene) => (isOfOneScene || scene.image == image || (data.onEarth && !image)) && holds(scene));
  }
}

async function load(file) {
  let polygons;
  try {
    if (file.size > MOST_BYTES) throw new RangeError("is too large for this page. Give it to quakecd predict --verdicts");
    const { features, quakecd_format: format } = JSON.parse(await file.text());
    if (format > data.format) throw new RangeError("was saved by a later release");
    polygons = features.filter((feature) => feature.geometry).map(readPolygon);
    if (!polygons.some((it) => "verdict" in it.feature.properties)) throw new RangeError("has no verdicts");
    findScenes(polygons);
    if (!polygons.some((it) => it.scene)) throw new RangeError("is a review of other imagery");
  } catch (error) {
    return tell(`Nothing was loaded: ${file.name} ${error instanceof RangeError ? error.message : "is not a review in GeoJSON. Give other formats to quakecd predict --verdicts"}.`);
  }
  const isWork = ({ verdict, feature }) => verdict || isDrawn(feature);
  const own = polygons.filter((it) => it.scene).map((it) => ({ ...it, key: keyOf(it.scene, it.feature.geometry) }));
  // Without a polygon that was never judged, a checked area would call that ground unchanged.
  const checked = new Set(own.filter((it) => it.verdict == CHECKED).map((it) => it.scene));
  const taken = own.filter((it) => (regionByKey.has(it.key) ? it.verdict : isWork(it) || checked.has(it.scene)));
  const areas = own.filter((it) => it.verdict == CHECKED).map((it) => outlinesUnder(it.scene, onMap(it.scene, it.feature.geometry)));
  const changes = new Map(areas.flat());
  for (const { key, verdict, feature } of taken) {
    changes.set(key, { verdict, feature: regionByKey.has(key) ? (changes.get(key) ?? work.get(key))?.feature : feature });
  }
  change([...changes]);
  const cardless = taken.filter((it) => it.verdict && !isDrawn(it.feature) && !regionByKey.has(it.key)).length;
  const elsewhere = polygons.filter((it) => !it.scene && isWork(it)).length;
  tell([
    `Loaded ${taken.filter(isWork).length} from ${file.name}.`,
    cardless ? `${cardless} have no card here, and are added beside the regions. If you reshaped them, train on that file itself, or give it to quakecd predict --verdicts.` : "",
    elsewhere ? `${elsewhere} are of other scenes, and are left out, so keep that file.` : "",
  ].join(" ").trim());
}
