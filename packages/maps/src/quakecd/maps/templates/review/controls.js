// Keys and buttons.
function judge(verdict) {
  if (chosenMark) return chooseMark(null);
  if (drawing || !current || shownShare(current) <= 0.6) return visit(current ?? firstInView());
  setVerdict(current.key, verdict);
  if (verdict) step(1);
}

const firstInView = () => ordered.find((region) => shownShare(region) > 0);
const step = (by) => visit(current ? ordered[ordered.indexOf(current) + by] : firstInView());
const toggle = (tool) => useTool($(`#${tool}`).ariaPressed == "true" ? null : tool);
const takeBack = () => (drawing && isSketching ? drawing.removeLastPoint() : undo());
const deleteMark = () => chosenMark && change([[chosenMark, {}]]);
const KEYS = new Map(Object.entries({
  a: () => judge("accepted"),
  r: () => judge("rejected"),
  u: () => judge(""),
  j: () => step(1),
  k: () => step(-1),
  z: takeBack,
  s: save,
  d: () => toggle("draw"),
  c: () => toggle("check"),
  escape: () => useTool(null),
  backspace: () => (drawing ? drawing.removeLastPoint() : deleteMark()),
  delete: deleteMark,
}));

addEventListener("keydown", (event) => {
  // In a layout with no Latin letters, a key goes by its place.
  const typed = event.key.toLowerCase(), name = /^[a-z]+$/.test(typed) || !/^\p{L}|^\p{M}/u.test(typed) ? typed : event.code.replace(/^Key/, "").toLowerCase();
  const isShortcut = event.ctrlKey || event.metaKey;
  if (!KEYS.has(name) || event.altKey || (isShortcut && (event.shiftKey || !["z", "s"].includes(name))) || $("dialog").open) return;
  event.preventDefault();
  if (event.repeat) return;
  if (current) followList(); // The list may have scrolled since its last event.
  KEYS.get(name)();
});
addEventListener("storage", restore);
addEventListener("beforeunload", (event) => isKept || isSaved || event.preventDefault());
list.onscroll = followList;

for (const button of document.querySelectorAll(".about")) button.onclick = () => $("dialog").showModal();
$("#message").onclick = () => tell("");
$("#order").onchange = sort;
$("#undo").onclick = takeBack;
$("#save").onclick = save;
$("#load").onclick = () => $("#file").click();
$("#file").onchange = ({ target }) => target.files[0] && load(target.files[0]).then(() => (target.value = ""));
$("#whole").onclick = showWholeScene;
$("#draw").onclick = () => toggle("draw");
$("#check").onclick = () => toggle("check");
$("#delete").onclick = deleteMark;
$("#show").onchange = ({ target }) => showPolygons(target.checked);
if (isPair) $("#swipe").oninput = ({ target }) => $("#frame").style.setProperty("--swipe", `${target.value}%`);
if (isPair) $("#swipe").value = 50;
$("#scene").replaceChildren(...scenes.map((scene, number) => new Option(scene.image, number)));
$("#scene").hidden = scenes.length < 2;
$("#scene").onchange = ({ target }) => {
  const wanted = scenes[target.value], own = ordered.filter((region) => region.scene == wanted);
  showScene(wanted);
  if (own.length) visit(own.find((region) => !verdictOf(region.key)) ?? own[0], { zooms: false });
  else choose(null);
  target.blur(); // Or the arrows would change the scene, and not move the map.
};

regions.forEach(buildCard);
restore();
sort();
showScene(scene ?? scenes[0]);
showWholeScene();
