const AGREEMENT = {
  true: "The model's trace of this window agrees with the map.",
  false: "The model's trace of this window does not agree with the map.",
  null: "The model's trace of this window could not be checked.",
};
const $ = (selector, within = document) => within.querySelector(selector);
const set = (element, attributes) => Object.entries(attributes).forEach((pair) => element.setAttribute(...pair));
const { format, name, scenes, regions, calibrated } = JSON.parse($("#data").textContent);
const isPair = scenes[0].dates.length == 2;
let ordered = [], current = null;

// Each verdict has its own entry, so that two tabs do not undo each other's work.
function store(action) {
  try {
    return action(localStorage);
  } catch {
    $("#save").textContent = "Save as GeoJSON (this browser will not keep verdicts)";
  }
}

function build(region) {
  const card = $("template").content.firstElementChild.cloneNode(true), fields = region.feature.properties;
  Object.assign(region, { card, fields, entry: `quakecd:${region.key}` });
  card.region = region;
  const scene = scenes.length > 1 ? ` in ${fields.image}` : "";
  const title = { built: "Built", removed: "Removed", other: isPair ? "Changed" : "Region" }[fields.kind];
  $("h2", card).textContent = `${title}${scene}, ${calibrated ? "" : "uncalibrated "}confidence ${fields.confidence.toFixed(2)}`;
  $("p", card).textContent = fields.description;
  Object.assign($("blockquote", card), { hidden: !fields.trace, className: fields.trace_agrees });
  $("blockquote small", card).textContent = AGREEMENT[fields.trace_agrees];
  $("blockquote span", card).textContent = fields.trace;
  card.addEventListener("focusin", () => (current = region));
  for (const button of card.querySelectorAll("button")) {
    button.onclick = () => judge(region, fields.verdict == button.value ? "" : button.value);
  }
  nearView.observe(card);
}

// Chips are decoded only as they come near, so a thousand regions open at once.
const nearView = new IntersectionObserver((entries) => {
  for (const { target: card } of entries.filter((entry) => entry.isIntersecting)) {
    const { view: [x, y, width, height], chips, outline, fields } = card.region;
    card.querySelectorAll("svg").forEach((chip, date) => {
      set(chip, { viewBox: `${x} ${y} ${width} ${height}` });
      set($("image", chip), { href: chips[date], x, y, width, height });
      set($("path", chip), { d: outline, stroke: COLOURS[fields.kind] });
    });
    nearView.unobserve(card);
  }
}, { rootMargin: "1000px" });

function judge(region, verdict) {
  store((kept) => (verdict ? kept.setItem(region.entry, verdict) : kept.removeItem(region.entry)));
  show(region, verdict);
  count();
}

function show(region, verdict) {
  region.card.className = region.fields.verdict = verdict;
  for (const button of region.card.querySelectorAll("button")) button.ariaPressed = button.value == verdict;
  if (region.path) region.path.style.stroke = { accepted: "#30ff60", rejected: "#ddd" }[verdict] ?? "";
}

function count() {
  const [accepted, rejected, open] = ["accepted", "rejected", ""].map(
    (verdict) => regions.filter((region) => region.fields.verdict == verdict).length,
  );
  $("#progress").textContent = `${accepted} accepted, ${rejected} rejected, ${open} to review`;
}

function restore() {
  for (const region of regions) show(region, store((kept) => kept.getItem(region.entry)) ?? "");
  count();
}

function sort() {
  const [field, sign] = $("#order").value.split(",");
  ordered = regions.toSorted((one, other) => sign * (one.fields[field] - other.fields[field]));
  $("main").replaceChildren(...ordered.map((region) => region.card));
  current = null;
}

function visit(region) {
  region?.card.focus({ preventScroll: true });
  region?.card.scrollIntoView({ block: "start" });
}

function showScene() {
  const number = +$("#scene").value, scene = scenes[number];
  set($("#swipe svg"), { viewBox: `0 0 ${scene.width} ${scene.height}` });
  $("#swipe").style.maxWidth = `max(16rem, ${(75 * scene.width) / scene.height}vh)`;
  set($("#after"), { href: scene.images.at(-1) });
  set($("#change"), { href: scene.change });
  if (isPair) set($("#before"), { href: scene.images[0] });
  $("#swipe figcaption").firstChild.textContent = isPair ? `before: ${scene.dates[0]}` : scene.dates[0];
  $("#swipe figcaption").lastChild.textContent = isPair ? `after: ${scene.dates[1]}` : "";
  $("#scale").textContent = scene.shrink > 1 ? `The overview is ${scene.shrink} times coarser than the map.` : "";
  $("#outlines").replaceChildren(...regions.filter((region) => region.scene == number).map((region) => {
    region.path = document.createElementNS($("#outlines").namespaceURI, "path");
    set(region.path, { d: region.outline, stroke: COLOURS[region.fields.kind] });
    region.path.onclick = () => visit(region);
    show(region, region.fields.verdict);
    return region.path;
  }));
}

function swipe(percent) {
  $("#position").value = percent;
  $("#before").style.clipPath = `inset(0 ${100 - percent}% 0 0)`;
  set($("#swipe line"), { x1: `${percent}%`, x2: `${percent}%` });
}

function save() {
  const features = regions.map((region) => region.feature);
  const text = JSON.stringify({ type: "FeatureCollection", name: "change", quakecd_format: format, features });
  const href = URL.createObjectURL(new Blob([text], { type: "application/geo+json" }));
  Object.assign(document.createElement("a"), { href, download: `${name}.geojson` }).click();
}

addEventListener("keydown", (event) => {
  const pressed = event.key.toLowerCase(), verdict = { a: "accepted", r: "rejected", u: "" }[pressed];
  if (event.ctrlKey || event.metaKey || event.altKey || !/^[aruskj]$/.test(pressed)) return;
  event.preventDefault();
  if (pressed == "s") return save();
  // The first key only shows a region, so that none is judged unseen.
  if (!current) return visit(ordered.find((region) => !region.fields.verdict) ?? ordered[0]);
  if (verdict !== undefined) judge(current, verdict);
  visit(ordered[ordered.indexOf(current) + ({ k: -1, u: 0 }[pressed] ?? 1)]);
});
addEventListener("storage", restore);
if (isPair) {
  $("#swipe svg").onpointermove = (event) => {
    const { left, width } = $("#swipe svg").getBoundingClientRect();
    if (event.buttons) swipe(Math.min(Math.max((100 * (event.clientX - left)) / width, 0), 100));
  };
  $("#position").oninput = (event) => swipe(event.target.value);
  swipe(50);
}
$("#show").onchange = (event) => ($("#overlay").style.display = event.target.checked ? "" : "none");
$("#scene").replaceChildren(...scenes.map((scene, number) => new Option(scene.dates[0], number)));
Object.assign($("#scene"), { hidden: scenes.length < 2, onchange: showScene });
$("#order").onchange = sort;
$("#save").onclick = save;

regions.forEach(build);
restore();
sort();
showScene();
