"""The settings of a model on a server, from the spec to the request."""

import json
import socket
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
import yaml

from rowpact.cli.project import load_job
from rowpact.platforms.beam.models import runtime_model
from rowpact.platforms.beam.needs import needs
from rowpact.runtime.core.engine import Request, RunStopped, Task
from tests.support.project import numbered, rowpact
from tests.support.server import Reply, Server

TEXT = Task("text", {"type": "string"})
SECRET = "projects/p/secrets/key/versions/latest"


def job_with(project, **settings):
    model = project.target["model"]
    project.target["model"] = model | settings
    project.generate()
    project.target["model"] = model
    job, _ = load_job(project.root / "specs/job.yaml", None)
    return job


def model_with(project, **settings):
    return runtime_model(job_with(project, **settings).target.model)


def ask(engine, prompt):
    return dict(engine.answer(TEXT, [Request(prompt, prompt)]))[prompt].text


def test_generated_code_sends_the_settings_and_holds_no_secret(project, server):
    extra = {"user": "123", "top_logprobs": 2, "options": {"think": False, "at": [0.5, "1", None]}}
    project.target["model"] |= {
        "headers": {"X-Title": 'it\'s "mine"', "api-key": {"env": "AZURE_KEY"}},
        "extra_body": extra,
        "reasoning_effort": "low",
        "omit": ["temperature"],
        "tokens_per_minute": 1e6,
    }
    project.rows(numbered(1))
    project.run(env={"AZURE_KEY": "made-up-azure-key"})

    (body,), (headers,) = server.bodies, server.headers
    del body["messages"]
    assert body == {"model": "m", "max_tokens": 256, "reasoning_effort": "low", **extra}
    assert (headers["X-Title"], headers["api-key"]) == ('it\'s "mine"', "made-up-azure-key")
    assert not any(b"made-up-azure-key" in content for content in project.stored(".").values())


def test_extra_body_keeps_the_types_that_were_typed(project):
    project.target["model"]["extra_body"] = "HERE"
    typed = "{a: 007, b: no, c: True, d: 'true', e: -1e-3, f: 1e999, g: 2026-01-02, h: [1, \"1\"]}"
    (project.root / "specs/job.yaml").write_text(yaml.dump(project.spec).replace("HERE", typed))
    job, _ = load_job(project.root / "specs/job.yaml", None)
    assert runtime_model(job.target.model).extra_fields() == {
        **{"a": "007", "b": "no", "c": True, "d": "true", "e": -0.001},
        **{"f": "1e999", "g": "2026-01-02", "h": [1, "1"]},
    }


def test_only_a_setting_that_can_change_an_answer_changes_the_identity(project, server):
    def identity(**settings):
        return model_with(project, **settings).identity()

    same = {"headers": {"X-Title": "a"}, "tokens_per_minute": 9, "omit": [], "extra_body": {}}
    assert identity() == identity(**same) == f"openai {server.url} m None"
    changes = [
        {},
        {"reasoning_effort": "low"},
        {"dimensions": 3},
        {"omit": ["temperature"]},
        {"extra_body": {"a": 1, "b": 2}},
        {"extra_body": {"a": "1", "b": 2}},
    ]
    assert len({identity(**change) for change in changes}) == len(changes)
    assert identity(extra_body={"b": 2, "a": 1}) == identity(extra_body={"a": 1, "b": 2})


def test_dimensions_are_sent_only_when_set(project, server):
    project.rows(numbered(1))
    project.spec["steps"] = [
        {"name": "e", "embed": "{{ text }}", "output": {"v": {"type": "vector", "dimensions": 2}}}
    ]
    server.answer = lambda *_: [0.5] * server.current.body.get("dimensions", 4)
    assert "give it `dimensions` too" in project.cli("preview").output
    project.target["model"]["dimensions"] = 2
    assert "v: 2 numbers" in project.cli("preview").output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"headers": {"Authorization": "Bearer sk-typed"}}, "holds a secret"),
        ({"headers": {"x-goog-api-key": "sk-typed"}}, "holds a secret"),
        ({"headers": {"Ocp-Apim-Subscription-Key": "sk-typed"}}, "holds a secret"),
        ({"headers": {"a": {"env": "sk-typed"}}}, "`env` must match"),
        ({"headers": {"a": "sk-typed\r\nb: c"}}, "must match"),
        ({"headers": {"a b": "c"}}, "not a header's name"),
        ({"headers": {"a": {}}}, "a header is text"),
        ({"headers": {"a": "b", "A": "c"}}, "already set"),
        ({"headers": {"authorization": {"env": "A"}}, "api_key_env": "B"}, "already set"),
        ({"extra_body": {"max_tokens": 5}}, "the step's `parameters`"),
        ({"extra_body": {"stream": True}}, "cannot set `stream`"),
        ({"omit": ["temprature"]}, "temperature"),
        ({"google_auth": True, "api_key_env": "A"}, "needs no key"),
        ({"google_auth": True, "base_url": "https://a.googleapis.com.example/v1"}, "be Google's"),
    ],
)
def test_a_wrong_setting_is_a_spec_error(project, settings, message):
    project.target["model"] |= settings
    result = project.cli("validate")
    assert result.exit_code == 2
    assert message in result.output
    assert "sk-typed" not in result.output


def test_a_missing_header_variable_is_named(project):
    with pytest.raises(RunStopped, match="NO_SUCH_VARIABLE to the value of the api-key header"):
        model_with(project, headers={"api-key": {"env": "NO_SUCH_VARIABLE"}}).load()


def test_a_secret_that_has_changed_is_read_again(project, server, monkeypatch):
    stored = {SECRET: b"first-key"}
    client = SimpleNamespace(
        access_secret_version=lambda name: SimpleNamespace(
            payload=SimpleNamespace(data=stored[name])
        )
    )
    monkeypatch.setattr("google.cloud.secretmanager.SecretManagerServiceClient", lambda: client)
    job = job_with(project, headers={"api-key": {"secret": "projects/p/secrets/key"}})
    assert [need.name for need in needs(job)] == ["projects/p/secrets/key"]
    server.answer = lambda *_: (
        "ok" if server.current.headers["api-key"].encode() == stored[SECRET] else Reply(401)
    )
    engine = runtime_model(job.target.model).load()
    assert ask(engine, "a") == "ok"
    stored[SECRET] = b"second-key"
    assert ask(engine, "b") == "ok"


class TokenHandler(BaseHTTPRequestHandler):
    """Google's token service, which gives a new token each time."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.issued += 1
        self.send_response(200)
        self.end_headers()
        token = {"access_token": f"token-{self.server.issued}", "expires_in": 3600}
        self.wfile.write(json.dumps(token).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    """A made-up service account, whose token service is on this machine."""
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    key = rsa.generate_private_key(65537, 2048)
    with Server() as service:
        service.RequestHandlerClass, service.issued = TokenHandler, 0
        account = {
            "type": "service_account",
            "project_id": "p",
            "client_email": "job@example.com",
            "token_uri": service.url,
            "private_key": key.private_bytes(
                Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
            ).decode(),
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        yield service


def test_an_expired_google_token_is_replaced_once(project, server, tokens):
    def answer(*_):
        return "ok" if server.current.headers["Authorization"] == valid else Reply(401)

    job = job_with(project, google_auth=True, base_url=f"{server.url}/projects/shop/openapi")
    assert needs(job) == [("project", "shop", ("aiplatform.user",))]
    server.answer, engine = answer, runtime_model(job.target.model).load()
    for hour in (1, 2, 3):
        valid = f"Bearer token-{hour}"
        answers = engine.answer(TEXT, [Request(str(n), str(n)) for n in range(40)])
        assert [answer.text for _, answer in answers] == ["ok"] * 40
        assert tokens.issued == hour
    valid = None
    with pytest.raises(RunStopped, match="refused the key"):
        ask(engine, "a")


def test_missing_google_credentials_are_explained(project, tokens, tmp_path):
    (tmp_path / "account.json").unlink()
    project.rows(numbered(1))
    job_with(project, google_auth=True)
    result = rowpact(project.root, "preview")
    assert result.exit_code == 1
    assert "application-default login" in result.output
