// The list: a card for each region. The current one is always in view, and is the one that the map marks.
const AGREEMENT = {
  true: "It agrees with the map of this window.",
  false: "It does not agree with the map of this window.",
  null: "It could not be checked against the map.",
};
const LEAST_CHIP = 96;
const list = $("main");
let ordered = [], current = null;

function buildCard(region) {
  const card = (region.card = $("template").content.firstElementChild.cloneNode(true));
  card.region = region;
  const title = { built: "Built", removed: "Removed", other: isPair ? "Changed" : "Region" }[region.kind];
  $("h2", card).textContent = `${region.number}. ${title}, ${data.calibrated ? "" : "uncalibrated "}confidence ${region.confidence.toFixed(2)}`;
  $(".place", card).textContent = scenes.length > 1 ? `${region.image} · ${region.place}` : region.place;
  $("p", card).textContent = region.description;
  $("details", card).hidden = !region.trace;
  $("blockquote span", card).textContent = region.trace;
  $("blockquote small", card).textContent = AGREEMENT[region.trace_agrees];
  $("details", card).ontoggle = () => paint($("details .chips", card), region, region.window);
  card.onclick = () => choose(region);
  for (const button of card.querySelectorAll("button")) button.onclick = () => setVerdict(region.key, button.value);
  nearView.observe(card);
}

function svg(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const pair of Object.entries(attributes)) element.setAttribute(...pair);
  return element;
}

// Each date within these bounds, in columns and rows, with the region's outline.
function paint(chips, { scene, shape, kind }, [left, top, right, bottom]) {
  const side = data.tile, [width, height] = scene.size;
  const d = shape.getCoordinates().map((ring) => `M${ring.map(([x, y]) => `${x},${-y}`).join(" ")}Z`).join("");
  const tiles = Object.entries(scene.tiles)
    .map(([name, urls]) => [...name.split(",").map((at) => side * at), urls])
    .filter(([x, y]) => x < right && left < x + side && y < bottom && top < y + side);
  chips.querySelectorAll("svg").forEach((chip, date) => {
    chip.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
    chip.replaceChildren(
      svg("image", { href: overviewOf(scene, date), width, height, preserveAspectRatio: "none" }),
      ...tiles.map(([x, y, urls]) => svg("image", { href: urls[date], x, y, width: side, height: side })),
      svg("path", { d, stroke: colourOf(kind) }),
    );
  });
}

// Chips are drawn only as they come near, so a thousand regions open at once.
const nearView = new IntersectionObserver((entries) => {
  for (const { target: card } of entries.filter((entry) => entry.isIntersecting)) {
    const { extent } = card.region, [x, y] = ol.extent.getCenter(extent);
    const reach = Math.max(1.5 * Math.max(...ol.extent.getSize(extent)), LEAST_CHIP) / 2;
    paint($(".chips", card), card.region, [x - reach, -y - reach, x + reach, -y + reach]);
    nearView.unobserve(card);
  }
}, { root: list, rootMargin: "800px" });

function choose(region, { zooms = true } = {}) {
  if (current) current.card.ariaCurrent = false;
  current = region;
  if (region) {
    region.card.ariaCurrent = true;
    if (!drawing || region.scene == scene) showScene(region.scene);
    if (zooms && !drawing) zoomTo(region);
  }
  mark(region?.scene == scene ? region : null);
}

function visit(region, options) {
  if (!region) return;
  useTool(null);
  region.card.scrollIntoView({ block: "start" });
  choose(region, options);
}

// How much of a card's pictures the list shows, from 0 to 1.
function shownShare({ card }) {
  const chips = $(".chips", card).getBoundingClientRect(), view = list.getBoundingClientRect();
  return Math.max(Math.min(chips.bottom, view.bottom) - Math.max(chips.top, view.top), 0) / chips.height;
}

// Once the current card has scrolled away, the first one in view takes its place.
function followList() {
  if (!ordered.length || (current && shownShare(current) > 0.6)) return;
  const first = ordered.findIndex(({ card }) => card.offsetTop + card.offsetHeight > list.scrollTop);
  const next = ordered.slice(first).slice(0, 3).find((region) => shownShare(region) > 0.6);
  if (next) choose(next);
}

function sort() {
  const [field, sign] = $("#order").value.split(",");
  ordered = regions.toSorted((one, other) => sign * (one[field] - other[field]) || one.number - other.number);
  list.append(...ordered.map((region) => region.card));
  visit(ordered.find((region) => !verdictOf(region.key)) ?? ordered[0]);
}

function showWork() {
  for (const { card, key } of regions) {
    if (card.dataset.verdict === verdictOf(key)) continue;
    card.dataset.verdict = verdictOf(key);
    for (const button of card.querySelectorAll("button")) button.ariaPressed = !!button.value && button.value == verdictOf(key);
  }
  const count = (verdict) => regions.filter(({ key }) => verdictOf(key) == verdict).length;
  const kinds = marks().map(([key, { feature }]) => (verdictOf(key) == CHECKED ? CHECKED : isDrawn(feature) ? "drawn" : "loaded"));
  const others = [["drawn", "drawn"], [CHECKED, "area(s) checked"], ["loaded", "with no card"]]
    .map(([kind, words]) => [kinds.filter((it) => it == kind).length, words])
    .filter(([number]) => number);
  const counts = [[count("accepted"), "accepted"], [count("rejected"), "rejected"], [count(""), "to review"], ...others];
  $("#progress").textContent = counts.map((pair) => pair.join(" ")).join(", ");
  $("#undo").disabled = !undoable.length;
  if (scene) showOutlines();
}
