"""The rules of a model step, for batch runs, streams, `preview`, `eval` and `plan` alike.

A row is routed to its request. A request is looked up in the ledger and, failing that, asked. Its
answer is judged, and served to every row that made the request. `Executor.run` does all of this for
rows in memory. A Beam batch calls the same methods, with shuffles between them.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nsmallest
from itertools import chain
from typing import NamedTuple

from .columns import Image, Values
from .doubts import may_be_cut
from .engine import Answer, Engine, Request, RunStopped, TooSlow, canary_for, names_context_limit
from .fingerprint import Fingerprint
from .gate import TRIAL_CALLS, check_trial
from .identity import digest, request_for
from .ledger import Entry, Namespaces
from .prompts import Slot
from .rows import Row, answered, skipped
from .steps import Reject, Step

# An answer that served more source rows than this has further entries for the others.
SOURCE_ROWS_AN_ENTRY = 1000


class Waiting(NamedTuple):
    """A row that needs the answer to one request."""

    key: str
    row: Row


class Call(NamedTuple):
    """A request that the ledger cannot answer, with what its entry will say of its rows."""

    key: str
    prompt: str
    inputs: str
    source_rows: list[str]
    failed_before: bool
    images: tuple[Image, ...] = ()

    @property
    def request(self) -> Request:
        return Request(self.key, self.prompt, self.images)

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return len(self.prompt) + sum(len(image.content) for image in self.images)


class Reply(NamedTuple):
    """What came of a call."""

    entry: Entry
    failed_before: bool


class Settled(NamedTuple):
    entry: Entry
    verdict: Values | Reject
    copies: Sequence[Entry]  # This answer as the ledger has it, once for each group of rows.


class Lookup(NamedTuple):
    settled: dict[str, Settled]
    calls: dict[str, Call]


class Known(NamedTuple):
    """Entries for some requests. Those that `eval` kept count only where the ledger has none."""

    recorded: Iterable[Entry] = ()
    kept_by_eval: Iterable[Entry] = ()


class Served(NamedTuple):
    row: Row
    answer: Answer | None  # None if the step did not apply to the row.


Ask = Callable[[list[Call]], Iterable[Reply]]


@dataclass
class Executor:
    step: Step
    model_identity: str
    retry_rejects: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    @cached_property
    def fingerprint(self) -> str:
        return str(Fingerprint.of(self.step, self.model_identity))

    @cached_property
    def namespaces(self) -> Namespaces:
        return Namespaces.of(self.step.task, self.model_identity)

    def run(
        self,
        rows: Sequence[Row],
        ask: Ask,
        find: Callable[[Collection[str]], Known] = lambda keys: Known(),
    ) -> list[Served]:
        """Take rows through the step, in their order."""
        routed = [self.route(row) for row in rows]
        waiting = [each for each in routed if isinstance(each, Waiting)]
        settled, calls = self.look_up(waiting, find({each.key for each in waiting}))
        if calls:
            settled |= self.settle(ask(list(calls.values())))
        served = []
        for each in routed:
            if isinstance(each, Waiting):
                found = settled[each.key]
                served.append(Served(answered(each.row, found.verdict), found.entry.answer))
            else:
                served.append(Served(each, None))
        return served

    def route(self, row: Row) -> Row | Waiting:
        """The row itself if it needs no answer, as it is rejected, set aside or skipped."""
        if row.reject or row.aside:
            return row
        if self.step.when and not self.step.applies_to(row.values):
            return skipped(row, self.step)
        return Waiting(self._request(row).key, row)

    def look_up(self, waiting: Iterable[Waiting], known: Known) -> Lookup:
        """Settle each distinct request from what is known, or else make a call of it."""
        recorded, kept = by_key(known.recorded), by_key(known.kept_by_eval)
        settled: dict[str, Settled] = {}
        calls: dict[str, Call] = {}
        for key, row in waiting:
            if key in calls:
                self._join(calls[key], row)
            elif key not in settled:
                entries = recorded.get(key, ())
                found = self._recall(entries, row) if entries else None
                if not found and key in kept:
                    found = self._recall(kept[key], row, in_ledger=False)
                is_retried = found and self.retry_rejects and isinstance(found.verdict, Reject)
                if found and not is_retried:
                    settled[key] = found
                else:
                    failed = bool(found) or any(e.status == "model_error" for e in entries)
                    sources = [row.identity] if row.identity else []
                    _, prompt, images = self._request(row)
                    calls[key] = Call(key, prompt, self._inputs(row), sources, failed, images)
        self.counts["ledger_hits"] += len(settled)
        return Lookup(settled, calls)

    def ask(self, engine: Engine, calls: Sequence[Call]) -> Iterator[Reply]:
        """A reply for every call, each as soon as it is known."""
        by_key = {call.key: call for call in calls}
        must_check = self.step.format == "vector"
        fresh = [call.request for call in calls if not call.failed_before]
        again = [call.request for call in calls if call.failed_before]
        for key, answer in chain(self._answers(engine, fresh), self._answers_again(engine, again)):
            if must_check and answer.status == "ok":
                self.step.judge(answer)  # Vectors of another length stop the run here.
                must_check = False
            yield Reply(self._entry(by_key[key], answer), by_key[key].failed_before)

    def settle(self, replies: Iterable[Reply]) -> dict[str, Settled]:
        """Judge and count new answers."""
        settled = {}
        bad = repeated = tokens_in = tokens_out = 0
        for entry, failed_before in replies:
            verdict = self.step.judge(entry.answer)
            settled[entry.key] = Settled(entry, verdict, (entry,))
            tokens_in += entry.tokens_in
            tokens_out += entry.tokens_out
            if isinstance(verdict, Reject) and failed_before:
                repeated += 1
            elif isinstance(verdict, Reject):
                bad += 1
        self.counts[f"calls.{self.step.name}"] += len(settled)
        self.counts[f"bad_calls.{self.step.name}"] += bad
        self.counts[f"repeat_failures.{self.step.name}"] += repeated
        self.counts.update(tokens_in=tokens_in, tokens_out=tokens_out)
        return settled

    def check_trial(self, replies: Iterable[Reply], max_reject_rate: float) -> None:
        """Stop unless enough of the trial's answers are good. A repeat failure is no news."""
        verdicts = [(self.step.judge(reply.entry.answer), reply) for reply in replies]
        rejects = [v for v, reply in verdicts if isinstance(v, Reject) and not reply.failed_before]
        good = sum(not isinstance(verdict, Reject) for verdict, _ in verdicts)
        check_trial(self.step.name, rejects, good + len(rejects), max_reject_rate)

    def new_entries(
        self, waiting: Iterable[Waiting], settled: dict[str, Settled], every_row: bool = False
    ) -> Iterator[Entry]:
        """Copies of the settled answers, for the rows that the ledger does not yet name.

        This is also how an entry of format 1, or one that `eval` kept, gains the other fields.
        With `every_row` the ledger is taken to be empty, as it is when a prune rewrites it.
        """
        named: dict[tuple[str, str], set[str]] = defaultdict(set)
        for key, found in settled.items():
            for copy in () if every_row else found.copies:
                named[key, copy.inputs].update(copy.source_rows or [""])
        unnamed: dict[tuple[str, str], list[str]] = defaultdict(list)
        for key, row in waiting:
            if key not in settled:
                continue
            group = key, self._inputs(row)
            if row.identity not in named[group]:
                named[group].add(row.identity)
                unnamed[group].append(row.identity)
        for (key, inputs), sources in unnamed.items():
            for start in range(0, len(sources), SOURCE_ROWS_AN_ENTRY):
                yield self._copy(
                    settled[key].entry, inputs, sources[start : start + SOURCE_ROWS_AN_ENTRY]
                )

    def _recall(self, entries: Sequence[Entry], row: Row, in_ledger: bool = True) -> Settled | None:
        """The newest of a request's entries that still holds, judged afresh."""
        holding = [entry for entry in entries if self._holds(entry)]
        if not holding:
            return None
        newest = holding[0] if len(holding) == 1 else max(holding, key=_recency)
        if not newest.fingerprint and self._is_doubtful(newest, row):
            self.counts[f"doubtful.{self.step.name}"] += 1
            return None
        copies = [entry for entry in holding if in_ledger and entry.at == newest.at]
        return Settled(newest, self.step.judge(newest.answer), copies)

    def _holds(self, entry: Entry) -> bool:
        """A complete answer holds at any max_tokens. A model's error is always asked again."""
        if entry.status in ("truncated", "too_long"):
            return entry.max_tokens in (None, self.step.parameters.max_tokens)
        return entry.status == "ok"

    def _is_doubtful(self, entry: Entry, row: Row) -> bool:
        """Whether the release that wrote this entry of format 1 may have spoiled it."""
        if entry.status == "too_long":
            return not names_context_limit(entry.text)
        is_keras = self.model_identity.startswith('["keras"')
        prompt = self._request(row).prompt
        return entry.status == "ok" and may_be_cut(self.step, entry.text, prompt, keras=is_keras)

    def _answers_again(
        self, engine: Engine, requests: list[Request]
    ) -> Iterator[tuple[str, Answer]]:
        """Requests that were too slow before may all be so again, with no fault in the set-up."""
        left = {request.key for request in requests}
        try:
            for key, answer in self._answers(engine, requests):
                left.remove(key)
                yield key, answer
        except TooSlow as error:
            yield from ((key, Answer(str(error), "model_error")) for key in left)

    def _answers(self, engine: Engine, requests: list[Request]) -> Iterator[tuple[str, Answer]]:
        """If the engine raises, halve the requests until the poison row stands alone."""
        if not requests:
            return
        left = {request.key: request for request in requests}
        problem = "the engine gave no answer"
        try:
            for key, answer in engine.answer(self.step.task, requests):
                del left[key]
                yield key, answer
        except RunStopped:
            raise
        except Exception as error:
            problem = f"the engine failed: {error!r:.300}"
        if not left:
            return
        self._require_working(engine)
        rest = list(left.values())
        if len(requests) == 1:
            yield requests[0].key, Answer(problem, "model_error")
        else:
            for half in (rest[::2], rest[1::2]):
                yield from self._answers(engine, half)

    def _require_working(self, engine: Engine) -> None:
        try:
            list(engine.answer(self.step.task, [canary_for(self.step.task)]))
        except RunStopped:
            raise
        except Exception as error:
            message = f"the model of step {self.step.name} fails on any prompt: {error!r:.300}"
            raise RunStopped(message) from error

    def _request(self, row: Row) -> Request:
        sample = row.piece or f"{row.identity}-{row.copy}"
        return request_for(self.step, row.values, sample)

    @cached_property
    def _used_columns(self) -> list[str]:
        return sorted({part.column for part in self.step.prompt if isinstance(part, Slot)})

    def _inputs(self, row: Row) -> str:
        return digest(ascii([self.step.name, *map(row.values.get, self._used_columns)]))

    def _join(self, call: Call, row: Row) -> None:
        has_room = row.identity and len(call.source_rows) < SOURCE_ROWS_AN_ENTRY
        if has_room and self._inputs(row) == call.inputs:
            call.source_rows.append(row.identity)

    def _entry(self, call: Call, answer: Answer) -> Entry:
        may_quote_secret = self.step.sensitive and answer.status in ("too_long", "model_error")
        return Entry(
            call.key,
            round(time.time(), 3),
            "" if may_quote_secret else answer.text,
            answer.status,
            self.step.name,
            self.fingerprint,
            call.inputs,
            tuple(call.source_rows),
            self.step.parameters.max_tokens,
            answer.finish_reason,
            answer.tokens_in,
            answer.tokens_out,
        )

    def _copy(self, entry: Entry, inputs: str, sources: list[str]) -> Entry:
        return entry._replace(
            step=self.step.name,
            fingerprint=entry.fingerprint or self.fingerprint,
            inputs=inputs,
            source_rows=tuple(filter(None, sources)),
            max_tokens=entry.max_tokens or self.step.parameters.max_tokens,
        )


def trial_calls(calls: Iterable[Call]) -> list[Call]:
    """The calls to make first. Keys are hashes, so the lowest are a fair sample."""
    return nsmallest(TRIAL_CALLS, calls, key=lambda call: (call.failed_before, call.key))


def by_key(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    grouped: dict[str, list[Entry]] = {}
    for entry in entries:
        grouped.setdefault(entry.key, []).append(entry)
    return grouped


def _recency(entry: Entry) -> tuple[float, bool, str]:
    return entry.at, bool(entry.fingerprint), entry.text
