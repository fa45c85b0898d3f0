import json

import numpy as np
import pytest

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import generate_scene, write_scenes
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError
from quakecd.data.traces.checks import contradiction, unusable
from quakecd.data.traces.exchange import export_traces, import_traces
from quakecd.data.traces.template import PLACES, Facts, contradict, describe, measure


def test_the_facts_of_a_tile_by_hand():
    pair, change = np.full((2, 96, 96, 3), 100, np.uint8), np.zeros((96, 96), bool)
    change[2:12, 70:90] = change[80:85, 40:45] = True
    pair[1] = np.where(change[..., None], [200, 120, 120], 80)
    facts = measure(LabelledWindow(pair, change, np.ones_like(change)))
    assert facts == Facts(light=-1, regions=2, places=(2,), percent=2, largest=(10, 20), tone=1, hue=0)
    text = describe(facts, np.random.default_rng(0))
    for claim in (
        "darker than",
        "at the upper right.",
        "two regions",
        "about 2%",
        "20 pixels across and 10 down",
        "toward red",
    ):
        assert claim in text


def test_a_share_is_of_the_whole_window_however_little_is_known():
    change, known = np.zeros((2, 100, 100), bool)
    change[:20, :20] = known[:20, :35] = True
    facts = measure(LabelledWindow(np.full((2, 100, 100, 3), 100, np.uint8), change, known))
    assert (facts.percent, facts.share) == (4, 4)


@pytest.mark.parametrize("has_change", [True, False])
def test_traces_vary_and_agree_with_their_mask_and_negatives_do_not(has_change):
    rng = np.random.default_rng(0)
    scene = generate_scene(rng, 128)
    facts = measure(LabelledWindow(np.stack(scene[:2]), scene.change & has_change, np.ones_like(scene.change)))
    traces = {describe(facts, rng) for _ in range(60)}
    assert len(traces) > 15
    assert not any(unusable(trace) or contradiction(trace, has_change) for trace in traces)
    assert all(contradiction(trace, not has_change) for trace in traces)
    for _ in range(60):
        false = contradict(facts, 128, rng)
        text = describe(false, rng)
        assert false.regions != facts.regions
        assert not any(f"the {PLACES[place]}" in text for place in facts.places)
        assert not unusable(text)


@pytest.mark.parametrize(
    ("trace", "claims_change"),
    [
        ("There is no difference.", False),
        ("The two scenes seem identical.", False),
        ("Nothing has changed.", False),
        ("The colours changed with the season, but no building was built.", False),
        ("The road is unchanged, but two houses were built beside it.", True),
        ("Trees in the top left were cleared.", True),
        ("There were no houses before. Several new ones stand there now.", True),
    ],
)
def test_a_trace_that_contradicts_its_mask_is_flagged(trace, claims_change):
    assert contradiction(trace, claims_change) is None
    assert contradiction(trace, not claims_change)


@pytest.fixture
def corpus(tmp_path):
    write_scenes(tmp_path / "source", 6, seed=0, side=64)
    return build_corpus([tmp_path / "source"], tmp_path / "corpus", side=64)


def test_only_corrected_traces_come_back_as_imported(corpus, tmp_path):
    before, path = corpus.read_traces(), tmp_path / "traces.jsonl"
    export_traces(corpus, path)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[2]["trace"] = "Un café\u2028was built. "
    text = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines) + "\n\n"
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert import_traces(corpus, path) == 1
    [corrected] = set(corpus.read_traces().values()) - set(before.values())
    assert (corrected.id, corrected.trace, corrected.origin) == (lines[2]["id"], "Un café\u2028was built.", "imported")


def test_an_import_with_faults_lists_them_and_changes_nothing(corpus, tmp_path):
    before, ids = corpus.read_traces(), [entry.id for entry in corpus.entries]
    lines = [
        (ids[0], "Fine."),
        ("other", "Fine."),
        (ids[0], "Again."),
        (ids[1], "A <seg>."),
        (ids[2], " "),
        (ids[3], 7),
    ]
    (tmp_path / "bad.jsonl").write_text("\n".join([*(json.dumps({"id": i, "trace": t}) for i, t in lines), "{"]))
    with pytest.raises(
        InputError, match=r"(?s)2: .*no window.*3: .*another.*4: .*tokens.*5: .*empty.*6: trace.*7: .*JSON"
    ):
        import_traces(corpus, tmp_path / "bad.jsonl")
    assert corpus.read_traces() == before
