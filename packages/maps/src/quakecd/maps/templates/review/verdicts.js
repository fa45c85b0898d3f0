// The reviewer's work, by each polygon's key: a verdict, and for a mark its feature. A mark is a polygon with no card.
const CHECKED = "checked area";
const work = new Map(), undoable = [];
let isSaved = true, isKept = true;

const verdictOf = (key) => work.get(key)?.verdict ?? "";
const sceneOfKey = (key) => scenes.find((scene) => key.startsWith(`quakecd:${scene.key}:`));
const marks = () => [...work].filter(([key, entry]) => entry.feature && !regionByKey.has(key));
const isDrawn = (feature) => !(feature.properties.pixels > 0);

function kept(action) {
  try {
    return action(localStorage);
  } catch {
    if (isKept) tell("This browser cannot keep your verdicts. Save them before you leave the page.");
    isKept = false;
  }
}

// Each polygon has its own entry, so that two tabs do not undo each other's work.
function write(changes) {
  for (const [key, entry] of changes) {
    work.set(key, entry);
    kept((storage) => storage.setItem(key, JSON.stringify({ ...entry, time: Date.now() })));
  }
  isSaved = false;
  showWork();
}

function change(changes) {
  const differing = changes.filter(([key, entry]) => verdictOf(key) != (entry.verdict ?? "") || !work.get(key)?.feature != !entry.feature);
  if (!differing.length) return;
  undoable.push(differing.map(([key]) => [key, work.get(key) ?? {}]));
  write(differing);
}

function setVerdict(key, verdict) {
  change([[key, { feature: work.get(key)?.feature, verdict }]]);
}

function undo() {
  const changes = undoable.pop();
  if (!changes) return;
  write(changes);
  const [key] = changes[0];
  if (regionByKey.has(key)) return changes.length == 1 && visit(regionByKey.get(key));
  if (sceneOfKey(key).key == scene.key) return;
  showScene(sceneOfKey(key));
  choose(null);
}

// If a later page lacks a region, a checked area would call its ground unchanged. So the browser keeps its outline too.
function outlinesUnder(scene, area) {
  return regions.filter((region) => region.scene == scene && area.intersectsExtent(region.extent)).map(({ key, feature, pixels, kind }) => (
    [key, { verdict: verdictOf(key), feature: { ...feature, properties: { pixels, kind } } }]
  ));
}

// What the page was made with, and over that what the browser keeps, unless that was saved before the page's review was.
function restore() {
  work.clear();
  for (const { key, verdict } of regions) if (verdict) work.set(key, { verdict });
  for (const { scene, feature } of data.marks) work.set(keyOf(scenes[scene], feature.geometry), { verdict: feature.properties.verdict, feature });
  kept((storage) => {
    for (const key of Object.keys(storage).filter(sceneOfKey)) {
      const entry = JSON.parse(storage.getItem(key));
      if (entry.time > Math.min(data.reviewedAt, storage.getItem(`saved:${sceneOfKey(key).key}`))) work.set(key, entry);
    }
  });
  showWork();
}
