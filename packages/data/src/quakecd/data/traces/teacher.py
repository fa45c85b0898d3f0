"""Traces from a vision model behind any OpenAI-compatible endpoint."""

import collections
import dataclasses
import hashlib
import json
import logging
import os
import re
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np
import openai
from scipy import ndimage

from quakecd.data.corpus.storage import TRACES, Corpus, Entry, Trace, write_lines
from quakecd.data.corpus.tiling import LabelledWindow
from quakecd.data.errors import InputError, listing
from quakecd.data.io.files import cache_folder, replacing
from quakecd.data.io.rasters import png_url
from quakecd.data.traces import exchange
from quakecd.data.traces.checks import contradiction, unusable
from quakecd.data.work import Track, in_parallel, quietly

KEY_VARIABLE = "OPENAI_API_KEY"
MOST_FAILURES_IN_A_ROW = 20
_BLOCKED = {"text": "", "finish": "content_filter", "refused": True}
_BLOCKING_CODES = ("content_filter", "content_policy_violation")
_log = logging.getLogger(__name__)

_SETTING = (
    "The first two images show one place from above, earlier and then later. The third is the later one with all real "
    "change outlined in magenta; if nothing is outlined, nothing that matters changed. Your reader sees only the first "
    "two, so never mention the third, an outline or a mask. Reply with one paragraph of about 60 words. "
)
PROMPTS = {
    "trace": _SETTING
    + "Reason in steps: describe the earlier scene, then the later one, then say what changed and where, or that "
    "nothing did.",
    "negative": _SETTING
    + "Write a confident step-by-step comparison that is wrong: deny the real change, invent one, or put it in another "
    "place. Do not hint that it is wrong.",
}
_GIVEAWAY = re.compile(r"\b(outlin\w+|magenta|highlight\w+|annotat\w+|overlay\w*|masks?|third (image|picture))\b", re.I)
_REFUSAL = re.compile(
    r"\W*(sorry|i['\u2019]m (sorry|unable)|i am (sorry|unable)|i (cannot|can['\u2019]t)|as an ai)\b", re.I
)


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
        files = [self._cache_file(corpus.window(entry), kind) for entry, kind in _wanted(corpus, corpus.read_traces())]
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
            replies = in_parallel(
                lambda job: self._ask(client, corpus.window(job[0]), job[1]), wanted, self.concurrency
            )
            for (entry, kind), reply in zip(wanted, track(replies, len(wanted), "asking"), strict=True):
                if reply.get("rate_limited"):
                    reply = self._ask_patiently(client, corpus.window(entry), kind)
                in_a_row = in_a_row + 1 if "error" in reply else 0
                if in_a_row >= min(MOST_FAILURES_IN_A_ROW, len(wanted)) or reply.get("rate_limited"):
                    raise InputError(
                        f"The teacher at {self.url} keeps failing ({reply['error']}). Its replies so far are kept; "
                        "run the same command again to go on."
                    )
                if "error" in reply:
                    errors[reply["error"]] += 1
                elif reason := _rejection(reply):
                    rejected[reason] += 1
                else:
                    accepted += 1
                    traces[entry.id] = _with_reply(traces[entry.id], entry, kind, reply["text"].strip(), origin)
        write_lines(corpus.folder / TRACES, traces.values())
        if errors:
            _log.warning("Requests to the teacher failed:%s", listing(f"{n} x {error}" for error, n in errors.items()))
        return {"accepted": accepted, "rejected": dict(rejected), "failed": errors.total()}

    def _ask_patiently(self, client: openai.OpenAI, tile: LabelledWindow, kind: str) -> dict[str, Any]:
        """Waits out a rate limit. The workers are only a few requests ahead of this thread, so they wait too."""
        for pause in self.pauses:
            if pause:
                _log.warning("The teacher's rate limit is reached. Waiting %.0f s.", pause)
            time.sleep(pause)
            if not (reply := self._ask(client, tile, kind)).get("rate_limited"):
                break
        return reply

    def _cache_file(self, tile: LabelledWindow, kind: str) -> Path:
        """Named by what is asked, so that a reply serves any corpus that holds the tile."""
        digest = hashlib.sha256(f"{self.model}\n{PROMPTS[kind]}\n".encode() + tile.to_bytes()).hexdigest()
        return cache_folder("teacher") / digest[:2] / f"{digest}.json"

    def _ask(self, client: openai.OpenAI, tile: LabelledWindow, kind: str) -> dict[str, Any]:
        """A reply is cached even if it will be rejected, since it was paid for. A failure is not."""
        file = self._cache_file(tile, kind)
        if file.exists():
            return json.loads(file.read_bytes())
        outline = ndimage.binary_dilation(tile.change, iterations=2) & ~tile.change
        outline |= tile.change & ~ndimage.binary_erosion(tile.change)
        images = [*tile.pair, np.where(outline[..., None], np.array([255, 0, 255], np.uint8), tile.pair[1])]
        content: Any = [{"type": "image_url", "image_url": {"url": png_url(image)}} for image in images]
        content.append({"type": "text", "text": PROMPTS[kind]})
        try:
            reply = _reply(
                client.chat.completions.create(model=self.model, messages=[{"role": "user", "content": content}])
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
    return {"text": str(text or ""), "finish": choice.finish_reason, "refused": bool(refusal)}


def _failure(error: openai.APIError) -> dict[str, Any]:
    """With the server's own words, less the key, which it may quote. No wait ends a spent quota."""
    key = os.environ.get(KEY_VARIABLE)
    message = error.message.replace(key, KEY_VARIABLE) if key else error.message
    return {
        "error": textwrap.shorten(f"{type(error).__name__}: {message}", 400),
        "rate_limited": isinstance(error, openai.RateLimitError) and error.code != "insufficient_quota",
    }


def _wanted(corpus: Corpus, traces: dict[str, Trace]) -> list[tuple[Entry, str]]:
    jobs = [(entry, "trace") for entry in corpus.entries if traces[entry.id].origin != exchange.ORIGIN]
    rl = [entry for entry in corpus.entries if entry.rl]
    return jobs + [(entry, "negative") for entry in rl if traces[entry.id].negative_origin != exchange.ORIGIN]


def _rejection(reply: dict[str, Any]) -> str | None:
    if reply["refused"] or reply["finish"] == "content_filter" or _REFUSAL.match(reply["text"]):
        return "refused"
    if reply["finish"] != "stop":
        return "cut off" if reply["finish"] == "length" else f"ended by {reply['finish']}"
    return unusable(reply["text"]) or ("mentions the outline" if _GIVEAWAY.search(reply["text"]) else None)


def _with_reply(trace: Trace, entry: Entry, kind: str, text: str, origin: str) -> Trace:
    if kind == "negative":
        return dataclasses.replace(trace, negative=text, negative_origin=origin)
    return dataclasses.replace(trace, trace=text, origin=origin, flag=contradiction(text, entry.changed > 0))
