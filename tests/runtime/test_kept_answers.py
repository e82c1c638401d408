"""The rules of `on_change: keep`, of provenance, of a prune and of an erasure, in memory."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Answer, Parameters, RunStopped
from rowpact.runtime.core.executor import Executor, Known, Waiting
from rowpact.runtime.core.forgetting import Traces, plan_erasure
from rowpact.runtime.core.identity import digest
from rowpact.runtime.core.keeping import check_matching, kept_replies
from rowpact.runtime.core.ledger import USES, Entry, LastRun
from rowpact.runtime.core.prompts import Slot
from rowpact.runtime.core.uses import Note, Use, unused
from tests.runtime.test_executor import STEP, Engine, rows

KEEPING = replace(STEP, prompt=(Slot("text"), "!"), keeps=True)
NUMBER = Column("n", "integer")
VECTOR = replace(STEP, format="vector", output=(Column("v", "vector", dimensions=1),), keeps=True)


class Nights:
    """Runs on one ledger, which has a list of entries for each namespace."""

    def __init__(self, reply=lambda prompt: prompt.upper()):
        self.ledger, self.engine = {}, Engine(lambda prompt: Answer(reply(prompt)))

    def run(self, step, given_rows, model="small", target="prod", **options):
        executor = Executor(step, model, model_name=model, target=target, **options)
        own = self.ledger.setdefault(executor.namespaces.current, [])
        self.engine.asked.clear()
        waiting = [w for w in map(executor.route, given_rows) if isinstance(w, Waiting)]

        def ask(calls):
            earlier = [entry for entries in self.ledger.values() for entry in entries]
            kept = kept_replies(executor, calls, earlier) if step.keeps else []
            left = [call for call in calls if call.key not in {r.entry.key for r in kept}]
            bought = list(executor.ask(self.engine, left))
            # Replies within one millisecond would have no order.
            bought = [r._replace(entry=r.entry._replace(at=len(earlier) + 1.0)) for r in bought]
            own.extend(reply.entry for reply in bought)
            own.extend(executor.new_entries(waiting, replace(executor).settle(kept)))
            return kept + bought

        reused, _ = executor.look_up(waiting, Known(list(own)))
        own.extend(executor.new_entries(waiting, reused))
        self.rows = [row for row, _ in executor.run(given_rows, ask, lambda _: Known(list(own)))]
        return [r.reject.reason if r.reject else r.values[step.output[0].name] for r in self.rows]


def test_old_rows_keep_their_answers_until_they_are_asked_again():
    nights = Nights()
    nights.run(STEP, rows("a", "b"))
    assert nights.run(KEEPING, rows("a", "changed", "new"), "large") == ["A", "CHANGED!", "NEW!"]
    assert nights.run(KEEPING, rows("a", "changed", "new"), "large") == ["A", "CHANGED!", "NEW!"]
    assert not nights.engine.asked
    assert nights.run(replace(KEEPING, keeps=False), rows("a", "changed"), "large")[0] == "A!"
    assert nights.engine.asked == ["a!"]
    assert nights.run(KEEPING, rows("a"), "large") == ["A!"]
    assert nights.run(replace(KEEPING, system="Again."), rows("a"), "large") == ["A!"]
    assert not nights.engine.asked


def test_an_answer_that_breaks_the_new_contract_is_asked_again():
    nights = Nights(lambda prompt: '{"n": 1}' if "!" in prompt else f'{{"n": {prompt}}}')
    nights.run(replace(STEP, format="json", output=(NUMBER,)), rows("3", "30", "x"))
    bounded = replace(KEEPING, format="json", output=(replace(NUMBER, maximum=9),))
    assert nights.run(bounded, rows("3", "30", "x")) == [3, 1, 1]
    nights.run(KEEPING, rows("3"))  # The old JSON would pass for a text.
    assert nights.engine.asked == ["3!"]


def test_no_answer_is_kept_from_another_output_or_vector_model():
    nights = Nights(lambda prompt: "[1]")
    nights.run(STEP, rows("a", "b"), target="dev")
    nights.run(STEP, rows("b"))
    nights.run(KEEPING, rows("a", "b"), "large")
    assert nights.engine.asked == ["a!"]
    nights.run(VECTOR, rows("c"))
    nights.run(replace(VECTOR, prompt=KEEPING.prompt), rows("c"))
    assert not nights.engine.asked
    nights.run(VECTOR, rows("c"), "large")
    assert nights.engine.asked == ["c"]


def test_each_sampled_row_keeps_its_own_answer():
    samples = iter("123")
    nights, warm = Nights(lambda _: next(samples)), Parameters(temperature=1)
    before = nights.run(replace(STEP, parameters=warm), rows("a", "a"))
    assert nights.run(replace(KEEPING, parameters=warm), rows("a", "a", "a")) == [*before, "3"]


def test_provenance_names_the_model_and_the_version_that_answered():
    nights = Nights()
    nights.run(replace(STEP, provenance=True), rows("a"))
    (first,) = nights.rows
    step = replace(KEEPING, provenance=True, when={"text": ("a", "b")})
    nights.run(step, rows("a", "b", "skipped"), "large")
    kept, new, skipped = (row.values for row in nights.rows)
    assert kept == first.values and kept["_s_at"] == "1970-01-01T00:00:01Z"
    assert (kept["_s_model"], new["_s_model"]) == ("small", "large")
    assert kept["_s_version"] != new["_s_version"]
    assert [skipped[column.name] for column in step.provenance_columns] == [None] * 3


def run_of(step, model="small", **fields):
    run = LastRun.after(None, "job.prod", "out/x", [step], lambda: False)
    return run._replace(fingerprints={step.name: Executor(step, model).fingerprint}, **fields)


@pytest.mark.parametrize(
    ("last", "step", "this", "problem"),
    [
        (run_of(STEP), KEEPING, {}, None),
        (run_of(replace(STEP, name="old")), KEEPING, {}, "a step old instead"),
        (run_of(replace(KEEPING, name="old")), KEEPING, {}, None),
        (run_of(replace(KEEPING, name="old")), KEEPING, {"notes_uses": True}, "rename it back"),
        (run_of(replace(STEP, prompt=(Slot("title"),))), KEEPING, {}, r"other columns \(title\)"),
        (run_of(VECTOR, "large"), VECTOR, {}, "vectors of two models"),
        (run_of(STEP, has_untouched=True), KEEPING, {}, "without their inputs"),
        (run_of(STEP, has_untouched=True, has_unnoted=True), KEEPING, {}, "--prune --allow-shrink"),
        (run_of(KEEPING, has_untouched=True), KEEPING, {}, None),
        (None, KEEPING, {"has_untouched": True}, "without their inputs"),
        (None, KEEPING, {}, None),
    ],
)
def test_a_step_that_cannot_match_its_old_answers_stops(last, step, this, problem):
    arguments = Executor(step, "small"), last, run_of(step, **this), 5, 0
    if problem:
        with pytest.raises(RunStopped, match=f"{problem}.*--ask-again s$"):
            check_matching(*arguments)
    else:
        assert check_matching(*arguments) is None


RUNS = st.lists(
    st.tuples(
        st.sampled_from(["merged", "monday", "tuesday"]),
        st.dictionaries(st.sampled_from("123"), st.sampled_from("abcdef")),  # Row to request.
        st.booleans(),  # Whether it published.
    ),
    max_size=8,
)


@given(RUNS)
def test_a_prune_keeps_just_what_published_rows_and_later_attempts_use(runs):
    notes, standing = [], {}  # For each row of each scope, the requests that may be in use.
    for started, (scope, requests, has_published) in enumerate(runs):
        note = Note(f"run {started}", started, scope, by_row=scope == "merged")
        uses = [Use(digest(key), digest(row)) for row, key in requests.items()]
        notes.append(note._replace(namespace="n", uses=uses).entry() if uses else note.entry())
        if has_published or not uses:
            notes.append(note.entry())
            for place in [p for p in standing if p[0] == scope]:
                if not note.by_row or place[1] in requests:
                    del standing[place]
        for row, key in requests.items():
            standing.setdefault((scope, row), set()).add(key)
    answers = [("n", Entry(digest(key), 0, key, "ok")) for key in "abcdef"]
    for _ in range(2):  # The notes that a prune leaves must serve the next one.
        erased = unused(notes, answers).keys
        left = {entry.text for _, entry in answers if entry.key not in erased.get("n", ())}
        assert left == set().union(*standing.values())
        notes = [note for note in notes if note.key not in erased.get(USES, ())]


def test_an_erasure_spares_what_other_rows_use():
    def entry(key, *source_rows, text=None):
        return Entry(key, 1, text or key, "ok", source_rows=source_rows)

    answers = [
        ("new", entry("own", "42")),
        ("old", entry("own")),
        ("new", entry("shared", "42", "7")),
        ("old", entry("shared")),
        ("new", entry("retried", "42", text="first")),
        ("new", entry("retried", "7", text="second")),
        ("old", entry("rebuilt")),
        ("old", entry("rebuilt for both")),
        ("old", entry("unknown")),
        ("new", entry("other", "7")),
        ("old", entry("other")),
    ]
    traces = Traces.find(lambda: answers, {"42"}, ["rebuilt", "rebuilt for both"])
    outcome = plan_erasure(traces, {"42"}, ["rebuilt for both"])
    assert outcome.erasure.keys == {"old": {"own", "rebuilt"}, "new": {"own", "shared", "retried"}}
    assert list(outcome.erasure.keys) == ["old", "new"]
    survivors = [entry("shared", "7"), entry("retried", "7", text="second")]
    assert outcome.erasure.survivors == {"new": survivors}
    assert (outcome.erased, outcome.shared, traces.unnamed) == (3, 3, 1)
