// Scenes, and where things lie in them. On the map, x is the column and y is minus the row.
const $ = (selector, within = document) => within.querySelector(selector);
const data = JSON.parse($("#data").textContent), { scenes, regions } = data;
const isPair = scenes[0].dates.length == 2;
const geojson = new ol.format.GeoJSON();

function cubic({ centre, span, weights }, point) {
  const [x, y] = [0, 1].map((axis) => (point[axis] - centre[axis]) / span[axis]);
  return weights.map((row) => row.reduce((sum, weight, at) => sum + weight * x ** data.powers[at][0] * y ** data.powers[at][1], 0));
}

function toGround(scene, [x, y]) {
  return cubic(scene.toGround, [x, -y]).map((value) => +value.toFixed(9));
}

function unwrapped(scene, [x, y]) {
  return [data.onEarth ? x + 360 * Math.round((scene.toPixels.centre[0] - x) / 360) : x, y];
}

function toMap(scene, point) {
  const [column, row] = cubic(scene.toPixels, unwrapped(scene, point));
  return [column, -row];
}

const moved = (nested, move) => (Array.isArray(nested[0]) ? nested.map((part) => moved(part, move)) : move(nested));
const vertices = ({ type, coordinates }) => coordinates.flat(type == "Polygon" ? 1 : 2);

function onMap(scene, { type, coordinates }) {
  return geojson.readGeometry({ type, coordinates: moved(coordinates, (point) => toMap(scene, point)) });
}

// Far from its scene, a cubic means nothing.
function isNear(scene, geometry) {
  const { centre, span } = scene.toPixels;
  return vertices(geometry).every((point) => unwrapped(scene, point).every((at, axis) => Math.abs(at - centre[axis]) < 20 * span[axis]));
}

// A polygon is known by its imagery, its question and its vertices, in any order.
function keyOf(scene, geometry) {
  const numbers = new Set(vertices(geometry).map(([x, y]) => BigInt(Math.round(x * 1e9)) * 2n ** 64n + BigInt(Math.round(y * 1e9))));
  const hash = [...numbers].sort((one, other) => (one < other ? -1 : 1)).reduce((sum, it) => (sum * 1000003n + it) % (2n ** 89n - 1n), 0n);
  return `quakecd:${scene.key}:${hash.toString(36)}`;
}

function inWords([x, y]) {
  if (!data.onEarth) return `x ${Math.round(x)}, y ${Math.round(y)}`;
  x -= 360 * Math.round(x / 360);
  return `${Math.abs(y).toFixed(5)}° ${y < 0 ? "S" : "N"}, ${Math.abs(x).toFixed(5)}° ${x < 0 ? "W" : "E"}`;
}

// Many pictures show one overview, and share it by a short URL.
function overviewOf(scene, date) {
  scene.urls ??= scene.overview.map((url) => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt(0));
    return URL.createObjectURL(new Blob([bytes], { type: "image/webp" }));
  });
  return scene.urls[date];
}

for (const scene of scenes) scene.extent = [0, -scene.size[1], scene.size[0], 0];
for (const region of regions) {
  const scene = (region.scene = scenes[region.scene]), { geometry, properties } = region.feature;
  Object.assign(region, properties, { key: keyOf(scene, geometry), shape: onMap(scene, geometry) });
  region.extent = region.shape.getExtent();
  region.place = inWords(toGround(scene, ol.extent.getCenter(region.extent)));
}
const byPlace = (one, other) => scenes.indexOf(one.scene) - scenes.indexOf(other.scene) || Math.round(other.extent[3] - one.extent[3]) || one.extent[0] - other.extent[0];
regions.toSorted(byPlace).forEach((region, at) => (region.number = at + 1));
const regionByKey = new Map(regions.map((region) => [region.key, region]));
