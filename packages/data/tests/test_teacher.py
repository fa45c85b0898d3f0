"""The teacher against a server of the test's own, on the loopback address."""

import base64
import dataclasses
import http.server
import io
import json
import os
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quakecd.data.corpus.building import build_corpus
from quakecd.data.corpus.generated import write_scenes
from quakecd.data.errors import InputError
from quakecd.data.traces import teacher as teacher_module
from quakecd.data.traces.teacher import Teacher

KEY = "a-key-that-must-not-be-stored"
GOOD = "Fields at first. Later, new houses stand in the north."
REQUESTS = 14  # Twelve traces and two negatives.


def completion(text, finish="stop", **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}
    return 200, json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]})


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers["Authorization"], request))
        answer = self.server.script.pop(0) if self.server.script else completion(GOOD)
        if (answer := answer() if callable(answer) else answer) is None:
            return
        self.send_response(answer[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(answer[1].encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests = [], []
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.teacher = Teacher(model="wise", url=url, concurrency=1, retries=2, timeout=2)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def corpus(tmp_path):
    write_scenes(tmp_path / "source", 12, seed=0, side=96)
    return build_corpus([tmp_path / "source"], tmp_path / "corpus", side=96)


def test_the_teacher_sees_both_dates_and_the_outline_and_is_paid_once(server, corpus, tmp_path):
    teacher = dataclasses.replace(server.teacher, timeout=60)
    assert teacher.count_requests(corpus) == {"requests": REQUESTS, "cached": 0}
    assert not server.requests
    assert teacher.teach(corpus) == teacher.teach(corpus) == {"accepted": REQUESTS, "rejected": {}, "failed": 0}
    assert len(server.requests) == REQUESTS
    assert teacher.count_requests(corpus) == {"requests": 0, "cached": REQUESTS}
    assert {(trace.origin, trace.negative_origin) for trace in corpus.read_traces().values()} == {
        ("teacher:wise", None),
        ("teacher:wise", "teacher:wise"),
    }

    authorisation, request = server.requests[0]
    urls = [part["image_url"]["url"] for part in request["messages"][0]["content"][:3]]
    *pair, outlined = (np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls)
    tile = corpus.window(corpus.entries[0])
    np.testing.assert_array_equal(pair, tile.pair)
    assert 0 < (outlined == [255, 0, 255]).all(-1)[tile.change].mean() < 0.5

    assert authorisation == f"Bearer {KEY}"
    stored = [*tmp_path.rglob("*.*"), *Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json")]
    assert not [path for path in stored if KEY.encode() in path.read_bytes()]


def test_one_image_goes_with_its_prompt_as_text_and_a_reply_may_repeat_its_words(server, tmp_path):
    write_scenes(tmp_path, 1, seed=0, side=32)
    rows = "".join(f"A/00000.png,label/00000.png,{prompt},test\n" for prompt in ('Outline {all} "roofs"', "Find roofs"))
    (tmp_path / "rows.csv").write_text(f"image,label,prompt,split\n{rows}")
    corpus = build_corpus([tmp_path / "rows.csv"], tmp_path / "corpus", side=32)
    server.script = [completion("I am to outline the roofs.")] * 2
    assert server.teacher.teach(corpus) == {"accepted": 1, "rejected": {"mentions the outline": 1}, "failed": 0}
    *images, text = server.requests[0][1]["messages"][0]["content"]
    assert len(images) == 2
    assert json.dumps('Outline {all} "roofs"') in text["text"]
    assert not re.search("chang|later", text["text"])


def test_the_trace_is_what_follows_the_thinking(server, corpus):
    musing = "Sorry, let me look at the magenta outline."
    forms = ["{}\n</think>\n\n{}", "<think>{}</think><answer>{}</answer>", "[THINK]{}[/THINK]{}", "◁think▷{}◁/think▷{}"]
    server.script = [completion(form.format(musing, GOOD)) for form in forms]
    server.script += [completion([{"type": "thinking", "thinking": musing}, {"type": "text", "text": GOOD}])]
    server.script += [completion("<thinking>Fields, then houses."), completion(f"{GOOD}</think>")]
    assert server.teacher.teach(corpus)["rejected"] == {"never ends its thinking": 1, "empty": 1}
    assert {trace.trace for trace in corpus.read_traces().values() if trace.origin != "template"} == {GOOD}


def test_a_teacher_with_no_usable_reply_is_an_error(server, corpus):
    server.script = [completion(GOOD, "length")] * REQUESTS
    with pytest.raises(InputError, match=f"(?s)No reply of the teacher.*{REQUESTS} x cut off"):
        server.teacher.teach(corpus)


def test_requests_are_concurrent(server, corpus):
    together = threading.Barrier(4, timeout=30)
    server.script = [lambda: (together.wait(), completion(GOOD))[1]] * 4
    teacher = dataclasses.replace(server.teacher, concurrency=4, timeout=60, retries=0)
    assert teacher.teach(corpus)["accepted"] == REQUESTS


def test_errors_are_retried_bad_replies_are_rejected_and_only_failures_are_asked_again(server, corpus):
    def silence():
        threading.Event().wait(3)

    retried = [(429, "{}"), (500, "{}"), completion(GOOD), None, silence, completion("Nothing changed.")]
    failures = [*[(500, "{}")] * 3, (200, "<html>nonsense"), (200, '{"choices": []}'), (200, "")]
    bad = [completion(None), completion("I'm sorry, I can't."), completion(None, refusal="No.")]
    bad += [completion(GOOD, "length"), completion("The outlined house is new."), completion(f"{GOOD} <seg><FG>")]
    server.script = retried + failures + bad
    reasons = {"empty": 1, "refused": 2, "cut off": 1, "mentions the outline": 1, "holds mask or control tokens": 1}
    assert server.teacher.teach(corpus) == {"accepted": 4, "rejected": reasons, "failed": 4}
    traces = list(corpus.read_traces().values())
    assert [trace.origin for trace in traces] == ["teacher:wise"] * 2 + ["template"] * 10
    assert [bool(trace.flag) for trace in traces[:2]] == [False, True]
    server.requests.clear()
    assert server.teacher.teach(corpus) == {"accepted": 8, "rejected": reasons, "failed": 0}
    assert len(server.requests) == 4


def error(status, **fields):
    return status, json.dumps({"error": fields})


def test_unfinished_and_blocked_replies_are_rejected_and_paid_for_once(server, corpus):
    server.script = [completion(GOOD, finish) for finish in ("tool_calls", "recitation", None)]
    server.script += [
        error(400, code="content_policy_violation"),
        (200, json.dumps({"choices": [{"index": 0, "finish_reason": "content_filter: OTHER"}]})),
        (200, json.dumps({"choices": [], "usage": {"prompt_tokens": 900}})),
    ]
    rejected = {"ended by tool_calls": 1, "ended by recitation": 1, "ended by None": 1, "refused": 3}
    for _ in range(2):
        assert server.teacher.teach(corpus) == {"accepted": REQUESTS - 6, "rejected": rejected, "failed": 0}
    assert len(server.requests) == REQUESTS


def test_a_failure_is_told_in_the_servers_words(server, corpus, caplog):
    server.script = [error(400, message=f"At most 1 image, {KEY}.")] * 2
    assert server.teacher.teach(corpus)["failed"] == 2
    assert re.search("2 x BadRequestError.*At most 1 image, OPENAI_API_KEY", caplog.text)


def test_a_rate_limit_is_waited_out_but_not_for_ever(server, corpus, monkeypatch):
    monkeypatch.setattr(teacher_module, "time", types.SimpleNamespace(sleep=(waits := []).append))
    teacher, limited = dataclasses.replace(server.teacher, retries=0), error(429, message="Slow down.")
    server.script = [limited] * 99
    with pytest.raises(InputError, match=r"keeps failing.*Slow down"):
        teacher.teach(corpus)
    assert sum(waits) == 465

    waits.clear()
    server.script = [lambda: limited if sum(waits) < 60 else completion(GOOD)] * 99
    assert teacher.teach(corpus) == {"accepted": REQUESTS, "rejected": {}, "failed": 0}


@pytest.mark.parametrize(
    ("status", "message"), [(401, "answered 401.*OPENAI_API_KEY"), (400, "keeps failing.*No, "), (500, "keeps failing")]
)
def test_a_teacher_that_never_works_is_an_error_that_hides_the_key(server, corpus, status, message):
    server.script = [(status, json.dumps({"error": {"message": f"No, {KEY}"}}))] * 99
    with pytest.raises(InputError, match=message) as caught:
        server.teacher.teach(corpus)
    assert KEY not in str(caught.value)


@pytest.mark.slow
def test_a_run_that_is_killed_midway_loses_only_the_request_in_flight(server, corpus):
    before = corpus.read_traces()
    server.script = [*[completion(GOOD)] * 5, lambda: process.kill()]
    options = ["--teacher", "wise", "--teacher-url", server.teacher.url, "--concurrency", "1"]
    command = [sys.executable, "-c", "from quakecd.cli.main import app; app()", "corpus", "-o", corpus.folder, *options]
    process = subprocess.Popen(command)
    assert process.wait() == -9
    assert corpus.read_traces() == before
    assert server.teacher.teach(corpus)["accepted"] == REQUESTS
    assert len(server.requests) == REQUESTS + 1


def test_a_server_that_dies_midway_loses_no_reply(server, corpus):
    def die():
        server.shutdown()
        server.socket.close()

    server.script = [*[completion(GOOD)] * 5, die]
    teacher = dataclasses.replace(server.teacher, retries=0, timeout=30)
    assert teacher.teach(corpus) == {"accepted": 5, "rejected": {}, "failed": REQUESTS - 5}
    assert teacher.count_requests(corpus) == {"requests": REQUESTS - 5, "cached": 5}
