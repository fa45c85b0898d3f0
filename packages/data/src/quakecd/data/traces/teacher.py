"""Traces from a vision model behind any OpenAI-compatible endpoint."""

import collections
import dataclasses
import json
import logging
import os
import textwrap
import time
from pathlib import Path
from typing import Any

import openai

from quakecd.data.corpus.storage import TRACES, Corpus, Entry, Trace, write_lines
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import cache_folder, replacing
from quakecd.data.traces import captions, exchange
from quakecd.data.traces.checks import contradiction
from quakecd.data.traces.requests import Purpose, Request, rejection, without_thinking
from quakecd.data.work import Track, in_parallel, quietly

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_FAILURES_IN_A_ROW = 20
_BLOCKED = {"text": "", "finish": "content_filter", "refused": True}
_BLOCKING_CODES = ("content_filter", "content_policy_violation")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Teacher:
    model: str
    url: str
    concurrency: int = 8
    retries: int = 5
    timeout: float = 600.0
    """Seconds. A server of one's own may queue the requests, and one that times out is begun again."""
    pauses: tuple[float, ...] = (0, 15, 30, 60, 120, 240)
    """Seconds to wait before each further try under a rate limit. The client's own retries end within 15."""

    def count_requests(self, corpus: Corpus) -> dict[str, int]:
        """How many requests `teach` would send, and how many replies it already has."""
        files = [self._cache_file(_request(corpus, *job)) for job in _wanted(corpus, corpus.read_traces())]
        return {"requests": len({file for file in files if not file.exists()}), "cached": sum(map(Path.exists, files))}

    def teach(self, corpus: Corpus, track: Track = quietly) -> dict[str, Any]:
        """Replaces the traces and negatives that were not imported. Where no good reply comes, the old one stays."""
        traces = corpus.read_traces()
        wanted, origin = _wanted(corpus, traces), f"teacher:{self.model}"
        rejected: collections.Counter[str] = collections.Counter()
        errors: collections.Counter[str] = collections.Counter()
        accepted = in_a_row = 0
        key = os.environ.get(KEY_VARIABLE) or "none"  # A local server needs no key, but the client does.
        with openai.OpenAI(base_url=self.url, api_key=key, max_retries=self.retries, timeout=self.timeout) as client:
            replies = in_parallel(lambda job: self._ask(client, _request(corpus, *job)), wanted, self.concurrency)
            for (entry, purpose), reply in zip(wanted, track(replies, len(wanted), "asking"), strict=True):
                if reply.get("rate_limited"):
                    reply = self._ask_patiently(client, _request(corpus, entry, purpose))
                in_a_row = in_a_row + 1 if "error" in reply else 0
                if in_a_row >= min(MOST_FAILURES_IN_A_ROW, len(wanted)) or reply.get("rate_limited"):
                    raise InputError(
                        f"The teacher at {self.url} keeps failing ({reply['error']}). Its replies so far are kept; "
                        "run the same command again to go on."
                    )
                if "error" in reply:
                    errors[reply["error"]] += 1
                elif reason := rejection(reply, _asked(corpus, entry), corpus.images):
                    rejected[reason] += 1
                else:
                    accepted += 1
                    text = without_thinking(reply["text"])
                    flag = None if entry.prompt else contradiction(text, entry.changed > 0, corpus.images)
                    traces[entry.id] = _with_reply(traces[entry.id], purpose, text, origin, flag)
        if rejected and not accepted:
            reasons = listing(f"{count} x {reason}" for reason, count in rejected.items())
            raise InputError(
                f"No reply of the teacher {self.model!r} can be used, so the traces are as they were. Choose another "
                f"model, or read its replies in {cache_folder('teacher')}:{reasons}"
            )
        write_lines(corpus.folder / TRACES, traces.values())
        if errors:
            _log.warning("Requests to the teacher failed:%s", listing(f"{n} x {error}" for error, n in errors.items()))
        return {"accepted": accepted, "rejected": dict(rejected), "failed": errors.total()}

    def _ask_patiently(self, client: openai.OpenAI, request: Request) -> dict[str, Any]:
        """Waits out a rate limit. The workers are only a few requests ahead of this thread, so they wait too."""
        for pause in self.pauses:
            if pause:
                _log.warning("The teacher's rate limit is reached. Waiting %.0f s.", pause)
            time.sleep(pause)
            if not (reply := self._ask(client, request)).get("rate_limited"):
                break
        return reply

    def _cache_file(self, request: Request) -> Path:
        digest = request.digest(self.model)
        return cache_folder("teacher") / digest[:2] / f"{digest}.json"

    def _ask(self, client: openai.OpenAI, request: Request) -> dict[str, Any]:
        """A reply is cached even if it will be rejected, since it was paid for. A failure is not."""
        file = self._cache_file(request)
        if file.exists():
            return json.loads(file.read_bytes())
        try:
            reply = _reply(
                client.chat.completions.create(
                    model=self.model, messages=[{"role": "user", "content": request.content()}]
                )
            )
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise InputError(
                f"The teacher at {self.url} answered {error.status_code}. Check the URL, the model name "
                f"{self.model!r}, and the key in {KEY_VARIABLE}."
            ) from None  # The server's message may quote the key.
        except openai.APIError as error:
            if error.code not in _BLOCKING_CODES:
                return _failure(error)
            reply = _BLOCKED
        except (AttributeError, LookupError, TypeError, ValueError):
            return {"error": "its answer is not a chat completion"}
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(json.dumps(reply), encoding="utf-8")
        return reply


def _reply(completion: Any) -> dict[str, Any]:
    """Some servers answer a blocked request with no message, or with no choice at all, and charge for it."""
    if (not completion.choices and completion.usage) or not (choice := completion.choices[0]).message:
        return _BLOCKED
    text, refusal = choice.message.content, choice.message.refusal
    if isinstance(text, list):  # Some servers give the thinking and the answer as parts.
        text = "".join(part["text"] for part in text if part["type"] == "text")
    return {"text": str(text or ""), "finish": choice.finish_reason, "refused": bool(refusal)}


def _failure(error: openai.APIError) -> dict[str, Any]:
    """With the server's own words, less the key, which it may quote. No wait ends a spent quota."""
    key = os.environ.get(KEY_VARIABLE)
    message = error.message.replace(key, KEY_VARIABLE) if key else error.message
    return {
        "error": textwrap.shorten(f"{type(error).__name__}: {message}", 400),
        "rate_limited": isinstance(error, openai.RateLimitError) and error.code != "insufficient_quota",
    }


def _wanted(corpus: Corpus, traces: dict[str, Trace]) -> list[tuple[Entry, Purpose]]:
    by_people = exchange.ORIGIN, captions.ORIGIN
    jobs: list[tuple[Entry, Purpose]] = [
        (it, "trace") for it in corpus.entries if traces[it.id].origin not in by_people
    ]
    rl = [entry for entry in corpus.entries if entry.rl]
    return jobs + [(entry, "negative") for entry in rl if traces[entry.id].negative_origin not in by_people]


def _asked(corpus: Corpus, entry: Entry) -> str | None:
    if entry.prompt or corpus.images == 2:
        return entry.prompt
    return f"Find {corpus.sources[entry.source].target or 'the objects of interest'}."


def _request(corpus: Corpus, entry: Entry, purpose: Purpose) -> Request:
    return Request(corpus.window(entry), purpose, _asked(corpus, entry))


def _with_reply(trace: Trace, purpose: Purpose, text: str, origin: str, flag: str | None) -> Trace:
    if purpose == "negative":
        return dataclasses.replace(trace, negative=text, negative_origin=origin)
    return dataclasses.replace(trace, trace=text, origin=origin, flag=flag)
