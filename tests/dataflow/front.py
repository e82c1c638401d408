"""One loopback HTTP server with three parts.

It keeps Dataflow's list of jobs. It passes BigQuery's calls on to the emulator, and records them.
And it is the pipelines' proxy, so that a call to any other host is refused and noticed.
"""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

RUNNING, DONE, FAILED = 2, 3, 4  # Job states, as the REST transport numbers them.


class Front(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://localhost:{self.server_port}"  # Beam speaks REST only to this name.
        self.bigquery = None
        self.forget()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def forget(self):
        self.jobs, self.job_changes, self.strays, self.bigquery_calls = [], [], [], []
        self.states = []  # What the newest job turns into, each time it is asked for until it ends.
        self.job_error = ""  # What the log of a job that has failed says.
        self.intercept = lambda path, body: None  # May return (status, reply) for BigQuery.

    def dataflow(self, method, path, body):
        if "/messages" in path:
            error = {"messageText": self.job_error, "messageImportance": "JOB_MESSAGE_ERROR"}
            error["time"] = "2026-12-01T00:00:00Z"
            return {"jobMessages": [error] if self.jobs[-1]["currentState"] == FAILED else []}
        if method == "GET" and "/jobs/" in path:
            job = self.jobs[-1]
            if self.states and job["currentState"] == RUNNING:
                job["currentState"] = self.states.pop(0)
            return {key: job[key] for key in ("id", "name", "currentState")}
        if method == "GET":
            active = [job for job in self.jobs if job["currentState"] == RUNNING]
            return {"jobs": [{k: job[k] for k in ("id", "name", "currentState")} for job in active]}
        if method == "PUT":
            self.job_changes.append(body)
            return {}
        self.jobs.append(body | {"id": f"job-{len(self.jobs) + 1}", "currentState": RUNNING})
        return {key: self.jobs[-1][key] for key in ("id", "name", "clientRequestId")}

    def bigquery_jobs(self, kind):
        settings = (body.get("configuration", {}) for _, body in self.bigquery_calls)
        return [setting[kind] for setting in settings if kind in setting]


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        front = self.server
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            front.strays.append(self.path)
            return self.reply(403, b"{}")
        body = self.json_part(content)
        if self.path.startswith("/v1b3/"):
            return self.reply(
                200, json.dumps(front.dataflow(self.command, self.path, body)).encode()
            )
        front.bigquery_calls.append((self.path, body))
        if canned := front.intercept(self.path, body):
            return self.reply(canned[0], json.dumps(canned[1]).encode())
        if load := body.get("configuration", {}).get("load"):
            front.bigquery.before_load(load)
        if self.command == "PATCH" and "schema" in body:
            front.bigquery.before_patch(self.path, body["schema"]["fields"])
        headers = {
            k: v for k, v in self.headers.items() if k.lower().startswith(("content-", "x-"))
        }
        headers.pop("Content-Length", None)
        # The emulator refuses the type that Google's client gives an upload.
        content = content.replace(b"content-type: */*", b"content-type: application/octet-stream")
        url = front.bigquery.url + self.path
        reply = requests.request(self.command, url, data=content, headers=headers)
        if reply.ok and "query" in body.get("configuration", {}):
            front.bigquery.after_query(reply.json()["configuration"])
        self.reply(reply.status_code, reply.content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = serve

    def json_part(self, content):
        if "multipart" in self.headers.get("Content-Type", ""):
            content = re.search(rb"\r\n\r\n(\{.*)\r\n", content)[1]
        return json.loads(content or "{}")

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(ConnectionError):  # A stream is stopped by killing it.
            self.wfile.write(content)

    def log_message(self, *_):
        pass
