"""Whatever a server echoes, no sensitive value or key is in a log, a reject, a report or an error."""

import base64
import csv
import html
import json
from random import Random
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowpact.runtime.engines.openai import engine, pacing
from rowpact.runtime.engines.openai.credentials import Credentials
from tests.support.server import Reply, chat

VALUE = "qzx7731"  # Every sensitive value holds this.
KEY, HEADER = "Kk4/Mm5+Nn6/Pp7&Rr8=Ss9", 'Tt1/Uu2"Vv3/Ww4\\Xx5/Yy6'
ENVIRONMENT = {"MODEL_KEY": KEY, "GATEWAY_KEY": HEADER}
SPELLINGS = [
    str,
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: "".join(c if c.isalnum() else f"\\u{ord(c):04X}" for c in text),
    lambda text: quote(text, safe=""),
    lambda text: html.escape(text).replace("/", "&#x2F;"),
]


def row_replies(echo, secrets):
    """Replies that cost a row. Errors start with "oops", which not even a ledger may hold."""
    words = f"oops {echo} {secrets}"
    return [
        chat(echo, "length"),
        chat(f"<think>{echo}"),
        chat(f"{echo}\ud83d"),
        chat(echo * 30),
        chat(json.dumps({"n": echo, "tags": [echo], echo: 1})),
        chat(json.dumps({"n": 1, "tags": [{echo: echo}]})),
        chat(f"{echo} {secrets}"),
        chat("a", words),
        Reply(400, words),
        Reply(403, words),
        Reply(413, words),
        Reply(422, {"error": f"{words} exceeds the context window"}),
        Reply(429, words),
        Reply(500, words),
        Reply(200, words),
        Reply(200, {"error": {"code": 400, "message": words}}),
    ]


def fatal_replies(echo, secrets):
    words = f"oops {echo} {secrets}"
    return [
        *(Reply(status, words) for status in (302, 400, 401, 402, 404, 503)),
        Reply(400, f"credit balance too low for {words}"),
        Reply(429, words, {"Retry-After": 86400}),
        Reply(200, {"error": {"code": 402, "message": words}}),
    ]


@pytest.fixture
def chain(project, server, monkeypatch):
    """The first step reads the sensitive column, and each later step reads the answer before it."""
    monkeypatch.setattr(engine, "FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(engine, "THROTTLED_SECONDS", 0)
    monkeypatch.setattr(pacing, "LONGEST_PAUSE_SECONDS", 0.001)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    text = {"type": "string", "max_length": 200}
    tags = {"n": "integer", "tags": {"type": "array", "items": "string"}}
    project.spec["input"]["text"] = {"type": "string", "sensitive": True}
    project.spec["quality"] = {"max_reject_rate": 1}
    project.spec["steps"] = [
        {"name": "a", "prompt": "a {{ text }}", "output": {"first": text}},
        {"name": "b", "prompt": "b {{ first }}", "output": tags},
        {"name": "c", "prompt": "c {{ tags }}", "output": {"last": text}},
        {"name": "d", "prompt": "d {{ id }}", "output": {"plain": text}},
    ]
    project.target["model"] |= {
        "api_key_env": "MODEL_KEY",
        "headers": {"X-Gateway": {"env": "GATEWAY_KEY"}},
    }
    rows = [{"id": n, "text": f"{VALUE}/{n}"} for n in range(120)]
    project.rows(rows)
    with (project.root / "labels.csv").open("w", newline="") as file:
        header = ("id", "text", "first", "n", "last", "plain")
        labels = [(r["id"], r["text"], r["text"], r["id"] or VALUE, VALUE, "x") for r in rows]
        csv.writer(file).writerows([header, *labels])
    return project


def echoing(seed, replies, share, steps="abcd"):
    """A model that repeats its prompt, and gives one of the replies to a share of the requests."""

    def answer(prompt, _):
        random = Random(f"{seed} {prompt}")
        spell = random.choice(SPELLINGS)
        is_failing = prompt[0] in steps or (prompt == "Hello" and share == 1)
        if is_failing and random.random() < share:
            return random.choice(replies(spell(prompt), spell(f"{KEY} {HEADER}")))
        return json.dumps({"n": 1, "tags": [prompt]}) if prompt[0] == "b" else prompt

    return answer


def assert_clean(printed, files=None):
    everything = printed + "".join(content.decode() for content in (files or {}).values())
    assert not [part for part in (VALUE, "Mm5", "Rr8", "Uu2", "Xx5") if part in everything]


@pytest.mark.parametrize("seed", range(3))
def test_preview_and_eval_show_nothing_sensitive(chain, server, seed):
    server.answer = echoing(seed, row_replies, 0.15)
    printed = ""
    for command in (("preview", "--rows", 40), ("eval", "--labels", "labels.csv")):
        for result in (chain.cli(*command), chain.cli(*command, "--json")):
            assert result.exit_code == 0, result.output
            printed += result.output
    assert "withheld" in printed and "d 1" in printed
    assert_clean(printed, chain.stored())


@pytest.mark.parametrize("step", "ac")
def test_a_stop_shows_nothing_sensitive(chain, server, step):
    for index in range(len(fatal_replies("", ""))):

        def one_reply(*echoes, index=index):
            return [fatal_replies(*echoes)[index]]

        server.answer = echoing(index, one_reply, 1, step)
        result = chain.cli("preview", "--rows", 3)
        assert result.exit_code == 1
        assert_clean(result.output)


def test_a_run_keeps_sensitive_text_to_its_output_and_ledger(chain, server):
    def not_retried(*echoes):
        replies = row_replies(*echoes)
        return [
            r
            for r in replies
            if r.status not in (429, 500) and (r.status, type(r.body)) != (200, str)
        ]

    server.answer = echoing(0, not_retried, 0.25)
    printed = chain.run("--verbose")
    assert {reject["step"] for reject in chain.rejects} == set("abcd")
    assert_clean(printed, chain.stored("out/x_rejects"))
    assert all(VALUE in row["last"] for row in chain.output) and chain.output
    recorded = b"".join(chain.stored("out/x_ledger").values()).decode("latin-1")
    assert VALUE in recorded
    assert not [line for line in recorded.splitlines() if "oops" in line and VALUE in line]
    assert_clean(recorded.replace(VALUE, ""))

    # The gate's message shows an example of what went wrong.
    chain.spec["quality"] = {"max_reject_rate": 0}
    assert_clean(chain.run(status=1))


def test_a_choice_from_the_specs_own_list_is_not_withheld(chain, server):
    chain.spec["steps"][0]["output"] = {"first": {"type": "string", "enum": ["yes", "no"]}}
    server.answer = lambda prompt, _: "yes" if prompt[0] == "a" else "not JSON"
    first, second, *_ = json.loads(chain.cli("preview", "--rows", 1, "--json").stdout)["steps"]
    assert first["rows"][0]["output"] == {"first": "yes"}
    assert (second["rows"][0]["prompt"], second["rows"][0]["answer"]) == ("b yes", "not JSON")


@given(
    st.lists(st.sampled_from('/+=_-&"\\.~'), min_size=3, max_size=3),
    st.lists(st.sampled_from(SPELLINGS), max_size=2),
    st.sampled_from([slice(None), slice(0, 12), slice(-12, None)]),
)
def test_a_key_is_masked_in_any_spelling(marks, spellings, part):
    key = "Aa1b{}Cc2d{}Ee3f{}Gg4h".format(*marks)
    echo = key[part]
    for spell in spellings:
        echo = spell(echo)
    masked = Credentials(lambda: {"Authorization": f"Bearer {key}"}).masked(f"No such key: {echo}.")
    assert masked.startswith("No such key: ")
    assert not [word for word in ("Aa1b", "Cc2d", "Ee3f", "Gg4h") if word in masked]


@pytest.mark.parametrize("opening", ["", "Bearer ", "a:"])
def test_a_key_is_masked_in_base64(opening):
    echo = base64.b64encode(f"{opening}{KEY}".encode()).decode()
    assert echo[14:26] not in Credentials(lambda: {"api-key": KEY}).masked(echo)


def test_an_endless_html_escape_is_only_text():
    assert not Credentials(lambda: {"api-key": KEY}).are_quoted_in(f"&#{'9' * 5000};")
