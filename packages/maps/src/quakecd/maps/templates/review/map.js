// The map: both dates of one scene, its polygons, and the tools that draw more.
const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const LOOKS = {
  built: { label: "built" },
  removed: { label: "removed" },
  other: { label: isPair ? "changed" : "found" },
  accepted: { label: "accepted", fill: "30" },
  rejected: { label: "rejected", lineDash: [3, 4], border: "dotted" },
  drawn: { label: "drawn", fill: "30" },
  checked: { label: "checked area", lineDash: [9, 6], border: "dashed" },
};
const HINTS = {
  draw: "Outline what was missed, corner by corner. End on the first corner.",
  check: "Outline clear ground in which nothing was missed. End on the first corner.",
};
const STYLES = Object.fromEntries(Object.entries(LOOKS).map(([name, { fill, lineDash }]) => [name, new ol.style.Style({
  stroke: new ol.style.Stroke({ color: colourOf(name), width: 2, lineDash }),
  fill: name == "checked" ? null : new ol.style.Fill({ color: colourOf(name) + (fill ?? "01") }),
})]));
const HALO = new ol.style.Style({ stroke: new ol.style.Stroke({ color: "#ffffffd0", width: 6 }) });
const LEAST_VIEW = 160;

const projection = new ol.proj.Projection({ code: "pixels", units: "pixels" });
const outlines = new ol.source.Vector(), imagery = new ol.layer.Group();
const polygons = new ol.layer.Vector({ source: outlines, style: styleOf, className: "outlines", updateWhileInteracting: true });
const unanswered = new ol.layer.Image({ className: "outlines" });
const marker = new ol.Overlay({ element: $("#marker"), positioning: "bottom-center", offset: [0, -9], stopEvent: false, className: "marker" });
const deletion = new ol.Overlay({ element: $("#delete"), positioning: "center-center" });
const map = new ol.Map({
  target: "map",
  layers: [imagery, unanswered, polygons],
  overlays: [marker, deletion],
  controls: [new ol.control.Zoom()],
  interactions: ol.interaction.defaults.defaults({ doubleClickZoom: false, pinchRotate: false, altShiftDragRotate: false }),
  keyboardEventTarget: document,
  moveTolerance: 4,
});
let scene = null, drawing = null, isSketching = false, chosenMark = null;

function lookOf(key, feature) {
  const verdict = verdictOf(key);
  if (verdict) return verdict == CHECKED ? "checked" : verdict;
  return isDrawn(feature) ? "drawn" : feature.properties.kind in LOOKS ? feature.properties.kind : "other";
}

function styleOf(outline) {
  const key = outline.getId(), style = STYLES[lookOf(key, outline.get("feature"))];
  return key == current?.key || key == chosenMark ? [HALO, style] : style;
}

function layersOf(date) {
  const { extent, tiles } = scene, className = isPair && !date ? "before" : "after";
  const tileGrid = new ol.tilegrid.TileGrid({ extent, origin: [0, 0], resolutions: [1], tileSize: data.tile });
  const tileUrlFunction = ([, column, row]) => tiles[`${column},${row}`]?.[date];
  const whole = new ol.source.ImageStatic({ url: overviewOf(scene, date), imageExtent: extent, projection });
  const fine = new ol.source.TileImage({ tileGrid, tileUrlFunction, projection, transition: 0 });
  const maxResolution = scene.shrink > 1 ? Math.min(scene.shrink, 2) : 0;
  return [new ol.layer.Image({ source: whole, className }), new ol.layer.Tile({ source: fine, className, extent, maxResolution })];
}

function showScene(wanted) {
  if (wanted == scene) return;
  scene = wanted;
  useTool(null);
  const { extent, size, dates, shrink } = scene, limits = { minResolution: 1 / 16, maxResolution: Math.max(...size) / 100 };
  map.setView(new ol.View({ projection, extent, constrainOnlyCenter: true, enableRotation: false, ...limits }));
  imagery.setLayers(new ol.Collection(dates.map((_, date) => layersOf(date)).reverse().flat()));
  unanswered.setSource(scene.unanswered && new ol.source.ImageStatic({ url: scene.unanswered, imageExtent: extent, projection }));
  $("#scene").value = scenes.indexOf(scene);
  $("#dates").firstChild.textContent = isPair ? `before: ${dates[0]}` : dates[0];
  $("#dates").lastChild.textContent = isPair ? `after: ${dates[1]}` : "";
  $("#scale").textContent = shrink > 1 ? `Away from the regions, the imagery is ${shrink.toFixed(1)} times coarser.` : "";
  showOutlines();
  showWholeScene();
}

function showWholeScene() {
  map.getView().fit(scene.extent, { padding: [32, 0, 0, 0] });
}

function showOutlines() {
  const own = regions.filter((region) => region.scene == scene);
  const marked = marks().filter(([key, { feature }]) => sceneOfKey(key).key == scene.key && isNear(scene, feature.geometry));
  const wanted = new Map([...own.map((region) => [region.key, region]), ...marked]);
  outlines.removeFeatures(outlines.getFeatures().filter((outline) => !wanted.has(outline.getId())));
  outlines.addFeatures([...wanted].filter(([key]) => !outlines.getFeatureById(key)).map(([key, { shape, feature }]) => {
    const outline = new ol.Feature({ geometry: shape ?? onMap(scene, feature.geometry), feature });
    outline.setId(key);
    return outline;
  }));
  chooseMark(null);
}

function mark(region) {
  const [left, , right, top] = region?.extent ?? [];
  $("#marker").textContent = region ? `${region.number} · ${region.place}` : "";
  marker.setPosition(region ? [(left + right) / 2, top] : undefined);
  chooseMark(null);
}

function zoomTo({ extent }) {
  const [width, height] = ol.extent.getSize(extent);
  map.getView().fit(ol.extent.buffer(extent, Math.max(0.4 * Math.max(width, height), (LEAST_VIEW - Math.max(width, height)) / 2)), { minResolution: 1 / 3 });
}

function chooseMark(key, position) {
  chosenMark = key;
  deletion.setPosition(position);
  polygons.changed();
}

// `tool` is "draw", "check" or null.
function useTool(tool) {
  if (drawing) map.removeInteraction(drawing);
  drawing = tool && new ol.interaction.Draw({ type: "Polygon", stopClick: true, freehandCondition: () => false, snapTolerance: 8 });
  for (const name in HINTS) $(`#${name}`).ariaPressed = name == tool;
  Object.assign($("#hint"), { hidden: !tool, textContent: HINTS[tool] ?? "" });
  if (!drawing) return;
  showPolygons(true);
  map.addInteraction(drawing);
  drawing.on(["drawstart", "drawend", "drawabort"], ({ type }) => {
    isSketching = type == "drawstart";
    $("#undo").disabled = !isSketching && !undoable.length;
  });
  drawing.on("drawend", ({ feature: sketch }) => {
    if (sketch.getGeometry().getArea() < 1) return;
    const verdict = tool == "check" ? CHECKED : "";
    const geometry = { type: "Polygon", coordinates: moved(sketch.getGeometry().getCoordinates(), (point) => toGround(scene, point)) };
    const entry = { verdict, feature: { type: "Feature", properties: {}, geometry } };
    change([[keyOf(scene, geometry), entry], ...(verdict ? outlinesUnder(scene, sketch.getGeometry()) : [])]);
  });
}

function showPolygons(visible) {
  $("#show").checked = visible;
  for (const layer of [unanswered, polygons]) layer.setVisible(visible);
}

// Near a side of the map, the marker's text slides inwards. Its tip stays on the region.
map.on("postrender", () => {
  const [frame, label] = [$("#map"), $("#marker").parentElement].map((it) => it.getBoundingClientRect());
  const slide = Math.max(frame.left - label.left, 0) + Math.min(frame.right - label.right, 0);
  $("#marker").style.translate = Math.abs(slide) <= label.width / 2 ? `${slide}px` : "";
});

map.on("click", ({ pixel }) => {
  if (drawing) return;
  const area = (outline) => outline.getGeometry().getArea();
  const key = map.getFeaturesAtPixel(pixel, { hitTolerance: 5 }).sort((one, other) => area(one) - area(other))[0]?.getId();
  const region = regions.find((it) => it.key == key && it.scene == scene);
  if (region) visit(region, { zooms: false });
  else chooseMark(key, key && map.getCoordinateFromPixel([pixel[0], pixel[1] - 28]));
});

for (const [name, { label, border }] of Object.entries(LOOKS)) {
  if (["built", "removed", "other"].includes(name) && !regions.some((region) => region.kind == name)) continue;
  const item = document.createElement("span"), swatch = document.createElement("i");
  Object.assign(swatch.style, { color: colourOf(name), borderStyle: border ?? "solid" });
  item.append(swatch, label);
  $("#scale").before(item);
}
