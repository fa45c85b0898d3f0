import html

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.eval import card
from quakecd.eval.representations import Flat

PROMPT = "Roofs <script>alert(1)</script> {{ 1 + 1 }}"


def test_the_card_of_single_images_shows_each_prompt_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(card, "REPRESENTATIONS", [Flat()])  # It compiles nothing.
    write_scenes(tmp_path, 1, seed=0, side=64)
    (tmp_path / "rows.csv").write_text(f"image,label,prompt,split\nB/00000.png,label/00000.png,{PROMPT},val")
    summary = card.write_card(build_corpus([tmp_path / "rows.csv"], tmp_path / "corpus", side=64))
    page = (tmp_path / "corpus" / card.CARD).read_text()
    assert (summary["images"], summary["prompts"], summary["window"]) == (1, 1, 64)
    assert (page.count(html.escape(PROMPT)), "<script>" in page) == (2, False)
    assert ('alt="image"' in page, 'alt="after"' in page) == (True, False)
