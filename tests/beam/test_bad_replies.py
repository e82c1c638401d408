"""Replies that once spoiled a whole run, through the generated pipeline and its ledger."""

from tests.support.project import numbered
from tests.support.server import Reply, chat

REPLIES = [
    "<think>So.</think>Paris",
    "a\ud83d",
    chat("\ude00", "length"),
    chat("Part", "content_filter: RECITATION"),
    chat(None),
    chat(None, "length"),
    Reply(400, '{"error": "\\ud83d exceeds the context window"}'),
]


def test_each_costs_one_row_and_the_ledger_opens_again(project, server):
    project.spec["quality"] = {"max_reject_rate": 1}
    project.step["output"] = {"reply": {"type": "string", "nullable": True}}
    project.rows(numbered(len(REPLIES)))
    server.answer = lambda prompt, _: REPLIES[int(prompt[-1])]
    for asked in (set(range(7)), {3, 4}):
        server.forget()
        project.run()
        assert {int(prompt[-1]) for prompt in server.asked} == asked
        assert [row["reply"] for row in project.output] == ["Paris"]
        assert {reject["row"]["id"]: reject["reason"] for reject in project.rejects} == {
            1: "invalid_output",
            2: "truncated",
            3: "model_error",
            4: "model_error",
            5: "truncated",
            6: "too_long",
        }
    assert "is not valid Unicode" in project.cli("preview", "--json").output
    assert project.cli("preview").exit_code == 0
