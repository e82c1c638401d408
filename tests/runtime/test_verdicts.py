"""Verdicts that the shared table of cases cannot hold, because SQL never meets these answers."""

import pytest

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Answer, names_context_limit
from rowpact.runtime.core.steps import Step
from rowpact.runtime.engines.keras.prompts import too_long


def step(format="text", **settings):
    output = (Column("reply", "string", nullable=True),)
    return Step(name="s", prompt=(), format=format, output=output, **settings)


@pytest.mark.parametrize("text", ["", " \n", "<think>So", "<think>So.</think>\n"])
@pytest.mark.parametrize("allowed", [False, True])
def test_an_answer_that_is_cut_before_it_begins_names_the_settings(text, allowed):
    reject = step(allow_truncated=allowed).judge(Answer(text, "truncated"))
    assert reject.reason == "truncated"
    assert "`max_tokens`" in reject.detail and "`reasoning_effort`" in reject.detail


def test_an_allowed_cut_answer_loses_its_thinking():
    cut = Answer("<think>So.</think>Par", "truncated")
    assert step(allow_truncated=True).judge(cut) == {"reply": "Par"}


@pytest.mark.parametrize(
    ("format", "answer", "reason"),
    [
        ("text", Answer("a\ud83d"), "invalid_output"),
        ("json", Answer('{"reply": "\ude00b"}'), "invalid_output"),
        ("json", Answer("\ud83d"), "invalid_output"),
        ("text", Answer("a\ud83d", "truncated"), "truncated"),
        ("text", Answer("HTTP 400: \ud83d", "model_error"), "model_error"),
    ],
)
def test_half_a_surrogate_pair_gives_a_reject_that_can_be_stored(format, answer, reason):
    reject = step(format).judge(answer)
    assert reject.reason == reason
    assert rb"\ud" in f"{reject.detail} {reject.response}".encode()


@pytest.mark.parametrize(
    "text",
    [
        "HTTP 400: This model's maximum context length is 8192 tokens.",
        'HTTP 400: {"error": {"code": "context_length_exceeded"}}',
        "HTTP 400: request (9000 tokens) exceeds the available context size (4096 tokens)",
        "HTTP 400: Your input exceeds the context window of this model.",
        "HTTP 400: the input length exceeds the context length",
        "HTTP 400: prompt is too long: 200251 tokens > 200000 maximum",
        "HTTP 400: The input token count (9) exceeds the maximum number of tokens allowed (8).",
        "HTTP 400: The decoder prompt (length 9) is longer than the maximum model length of 8.",
        "HTTP 500: input (700 tokens) is too large to process. increase the physical batch size",
        "HTTP 413: ",
        too_long(9000, 8191).text,
    ],
)
def test_errors_that_name_the_context_limit(text):
    assert names_context_limit(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "HTTP 500: upstream took too long",
        "HTTP 400: stop: array too long",
        "HTTP 400: Invalid 'user': string too long",
        "HTTP 500: context deadline exceeded",
        "HTTP 500: Context size has been exceeded.",
        "HTTP 500: failed to allocate the context window",
        "HTTP 413: Request too large on tokens per minute (TPM): Limit 6000",
    ],
)
def test_errors_that_leave_it_in_doubt(text):
    assert not names_context_limit(text)
