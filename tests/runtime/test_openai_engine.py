import json
import shutil
import socket
import ssl
import subprocess
import time

import pytest

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Answer, Parameters, Request, RunStopped, Task, Unavailable
from rowpact.runtime.core.steps import Step
from rowpact.runtime.engines.openai import client, engine
from rowpact.runtime.engines.openai.model import OpenAIModel
from tests.support.server import DROP, Reply, Server, chat

TEXT = Task("text", {"type": "string"})


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(engine, "FIRST_BACKOFF_SECONDS", 0.001)


def ask(url, prompts, task=TEXT, **settings):
    loaded = OpenAIModel(base_url=url, name="m", **settings).load()
    return dict(loaded.answer(task, [Request(prompt, prompt) for prompt in prompts]))


def test_the_key_is_sent_whatever_netrc_holds(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("MODEL_KEY", "made-up")
    ask(server.url, "a", api_key_env="MODEL_KEY")
    assert server.keys == {"Bearer made-up"}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=m -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = Server()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = server.url.replace("http", "https")
        with pytest.raises(RunStopped, match="TLS failed"):
            ask(url, "a")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert ask(url, "a")["a"].text == "A"


def test_the_request_carries_the_whole_task():
    step = Step(
        name="s",
        system="Be brief.",
        examples=(("q", "a"),),
        prompt=(),
        format="json",
        output=(Column("maxLength", "string", max_length=5),),
        parameters=Parameters(9, 0.5, top_p=0.9, top_k=4, stop=("x",), seed=0),
    )
    with Server() as server:
        assert ask(server.url, "ab", step.task, concurrency=1)["a"] == Answer("A", "ok", 3, 2)
    first, second = server.bodies
    assert first.pop("seed") != second["seed"]
    schema = first.pop("response_format")["json_schema"]["schema"]
    assert schema["properties"] == {"maxLength": {"type": "string"}}
    assert [turn["content"] for turn in first.pop("messages")] == ["Be brief.", "q", "a", "a"]
    parameters = {"max_tokens": 9, "temperature": 0.5, "top_p": 0.9, "top_k": 4, "stop": ["x"]}
    assert first == {"model": "m", **parameters}


@pytest.mark.parametrize(
    ("reply", "status", "attempts"),
    [
        (chat("cut", "length"), "truncated", 1),
        (chat(None, "content_filter"), "model_error", 1),
        (Reply(400, "This model's maximum context length is 8 tokens"), "too_long", 1),
        (Reply(413), "too_long", 1),
        (Reply(400, "Bad request: prompt token count (9) exceeds 8"), "too_long", 1),
        (Reply(500, "Context size has been exceeded."), "model_error", 7),
        (Reply(400, "bad row"), "model_error", 1),
        (Reply(500), "model_error", 7),
        (Reply(429), "model_error", 11),
        (Reply(200, "<html>"), "model_error", 7),
        (Reply(200, {"choices": []}), "model_error", 7),
        (DROP, "model_error", 7),
    ],
)
def test_a_row_that_always_fails_is_blamed_alone(reply, status, attempts):
    with Server(lambda prompt, _: reply if prompt == "bad" else "fine") as server:
        answers = ask(server.url, ["bad", "good"])
    assert (answers["bad"].status, answers["good"].text) == (status, "fine")
    assert server.asked["bad"] == attempts


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (Reply(401, "wrong key sk-secret"), RunStopped, "refused the key"),
        (Reply(404, "no model for sk-secret"), RunStopped, "`base_url` and `name`"),
        (Reply(307, headers={"Location": "/elsewhere"}), RunStopped, "HTTP 307"),
        (Reply(400, "no response_format"), RunStopped, "refuses this step's requests"),
        (Reply(429, "insufficient_quota"), RunStopped, "insufficient_quota"),
        (Reply(429, headers={"Retry-After": 86400}), RunStopped, "wait of"),
        (Reply(503), Unavailable, "is down"),
    ],
)
def test_a_broken_set_up_stops_the_run(monkeypatch, reply, error, message):
    monkeypatch.setenv("KEY", "sk-secret\n")
    with Server(lambda *_: reply) as server, pytest.raises(error, match=message) as stop:
        ask(server.url, map(str, range(500)), api_key_env="KEY", concurrency=4)
    assert server.keys == {"Bearer sk-secret"}
    assert "sk-secret" not in str(stop.value)
    assert len(server.asked) < 20


def test_a_missing_key_is_named():
    with pytest.raises(RunStopped, match="NO_SUCH_KEY"):
        OpenAIModel(base_url="http://127.0.0.1:9", name="m", api_key_env="NO_SUCH_KEY").load()


def test_a_server_that_accepts_and_never_speaks_is_given_up(monkeypatch):
    monkeypatch.setattr(engine, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(client, "PROBE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unavailable):
        ask(f"http://127.0.0.1:{mute.getsockname()[1]}", "a")


def test_retry_after_and_the_rate_limit_hold_calls_back():
    busy = Reply(429, headers={"Retry-After": 1})
    with Server(lambda _, attempt: busy if attempt == 1 else "ok") as server:
        ask(server.url, "a")
    assert server.times[1] - server.times[0] >= 1
    with Server() as server:
        started = time.monotonic()
        ask(server.url, "abcdef", requests_per_minute=600)
    assert server.times[-1] - started >= 0.5


def test_embeddings_land_on_their_rows_and_one_bad_text_costs_one_row():
    def embed(text, _):
        return Reply(400, "input is too long") if text == "40" else [float(text)]

    with Server(embed) as server:
        answers = ask(server.url, map(str, range(70)), Task("vector", {}))
    assert answers.pop("40").status == "too_long"
    assert {key: json.loads(a.text) for key, a in answers.items()} == {
        str(n): [n] for n in range(70) if n != 40
    }


def test_databricks_gets_only_the_shape_of_a_schema():
    column = Column("minimum", "integer", minimum=1, enum=(1, 2))
    with Server() as server:
        url = server.url.replace("/v1", "/serving-endpoints")
        ask(url, "a", Step(name="s", prompt=(), format="json", output=(column,)).task)
    schema = server.bodies[0]["response_format"]["json_schema"]["schema"]
    assert schema["properties"] == {"minimum": {"type": "integer", "enum": [1, 2]}}


def test_ollama_is_told_not_to_cut_the_prompt():
    reply = {"message": {"content": "cu"}, "done": True, "done_reason": "length", "eval_count": 2}
    with Server(lambda *_: Reply(body=reply), kind="ollama") as server:
        assert ask(server.url, "a") == {"a": Answer("cu", "truncated", 0, 2)}
    (body,) = server.bodies
    assert (body["truncate"], body["shift"], body["options"]["num_predict"]) == (False, False, 256)
