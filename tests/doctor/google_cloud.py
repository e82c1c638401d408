"""A loopback server with a Google Cloud project that is ready for a launch.

Each API is under a path of its own. Objects go on to the storage emulator. As the clients' proxy,
it also refuses and records a call to any other host.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import requests

WORKERS = "123-compute@developer.gserviceaccount.com"
MEMBER = f"serviceAccount:{WORKERS}"
BUILDER = "builder@my-project.iam.gserviceaccount.com"
APIS = (
    *("artifactregistry", "bigquery", "cloudbuild", "cloudresourcemanager", "compute", "iam"),
    *("pubsub", "secretmanager", "serviceusage", "storage"),
)
POLICY = "cloudresourcemanager/v3/projects/my-project:getIamPolicy"
COMPUTE = "compute/projects/my-project"
REGION = f"{COMPUTE}/regions/us-central1"
REPOSITORY = "artifactregistry/v1/projects/my-project/locations/us-central1/repositories/ml"
ACCOUNT = f"iam/v1/projects/my-project/serviceAccounts/{WORKERS}"
SECRET = "projects/my-project/secrets/key"
DATASET = "bigquery/projects/my-project/datasets/shop"
WORKER_ROLES = [
    *("dataflow.worker", "dataflow.developer", "artifactregistry.reader", "storage.objectAdmin"),
    *("pubsub.subscriber", "pubsub.publisher", "pubsub.viewer", "secretmanager.secretAccessor"),
    *("bigquery.dataViewer", "bigquery.dataEditor", "bigquery.jobUser", "bigquery.readSessionUser"),
]
# The calls that Google takes as a POST although they change nothing.
READS = re.compile(r":(testIamPermissions|getIamPolicy|getAncestry)$")


def error(code, message):
    return code, {"error": {"code": code, "message": message}}


DENIED = error(403, "The caller does not have permission")


class GoogleCloud(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, storage):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.storage, self.url = storage, f"http://127.0.0.1:{self.server_port}"
        self.seen, self.strays = [], []
        self.lacking, self.disabled = set(), set()  # The user's permissions, and the APIs.
        self.roles = {f"roles/{role}": [MEMBER] for role in WORKER_ROLES}  # On the project.
        self.roles["roles/cloudbuild.builds.builder"] = [f"serviceAccount:{BUILDER}"]
        project = {"ancestor": [{"resourceId": {"type": "project", "id": "my-project"}}]}
        # By path, a reply, or a status with a reply. What is not here is not found.
        self.resources = {
            "cloudresourcemanager/v3/projects/my-project": {},
            "cloudresourcemanager/v1/projects/my-project:getAncestry": project,
            "cloudresourcemanager/v1/projects/123:getAncestry": project,
            "cloudbuild/v1/projects/my-project/locations/global/defaultServiceAccount": {
                "serviceAccountEmail": f"projects/my-project/serviceAccounts/{BUILDER}"
            },
            COMPUTE: {"defaultServiceAccount": WORKERS},
            REGION: {"quotas": [{"metric": "NVIDIA_L4_GPUS", "limit": 4.0, "usage": 1.0}]},
            f"{REGION}/subnetworks/default": {},
            f"{COMPUTE}/aggregated/acceleratorTypes": {
                "items": {"zones/us-central1-a": {"acceleratorTypes": [{}]}, "zones/us-east1-b": {}}
            },
            REPOSITORY: {"format": "DOCKER"},
            ACCOUNT: {},
            "storage/b/my-bucket": {"projectNumber": "123"},
            f"secretmanager/v1/{SECRET}": {},
            f"secretmanager/v1/{SECRET}/versions/latest": {"state": "ENABLED"},
            f"secretmanager/v1/{SECRET}/versions/latest:access": {"payload": {"data": "czNjcjN0"}},
            "pubsub/v1/projects/my-project/subscriptions/reviews": {},
            "pubsub/v1/projects/my-project/topics/labels": {},
            "pubsub/v1/projects/my-project/topics/labels_rejects": {},
            DATASET: {"datasetReference": {"projectId": "my-project", "datasetId": "shop"}},
            "bigquery/projects/my-project/jobs": {
                "jobReference": {"projectId": "my-project", "jobId": "dry"},
                "status": {"state": "DONE"},
            },
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def env(self):
        overrides = {
            f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{a.upper()}": f"{self.url}/{a}" for a in APIS
        }
        proxies = dict.fromkeys(
            ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), self.url
        )
        emulators = dict.fromkeys(("STORAGE_EMULATOR_HOST", "BIGQUERY_EMULATOR_HOST"), self.url)
        direct = dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1")
        return overrides | proxies | emulators | direct

    @property
    def changes(self):
        """The requests that were neither a read nor a dry run."""
        return [
            (method, path)
            for method, path, body in self.seen
            if method not in ("GET", "HEAD")
            and not READS.search(path)
            and not body.get("configuration", {}).get("dryRun")
        ]

    def add_table(self, name, columns, **more):
        self.resources[f"{DATASET}/tables/{name}"] = {
            "tableReference": {"projectId": "my-project", "datasetId": "shop", "tableId": name},
            "type": "VIEW",
            "schema": {"fields": [{"name": n, "type": kind} for n, kind in columns.items()]},
            **more,
        }

    def answer(self, path, query, body):
        if path in self.resources:
            return self.resources[path]
        if path == POLICY:
            return {"bindings": [{"role": r, "members": each} for r, each in self.roles.items()]}
        if path == "serviceusage/v1/projects/my-project/services:batchGet":
            states = {n: n.split("/")[-1] in self.disabled for n in query["names"]}
            listed = [
                {"name": n, "state": "DISABLED" if off else "ENABLED"} for n, off in states.items()
            ]
            return {"services": listed}
        if path.startswith("iam/v1/roles/"):
            return {"includedPermissions": ROLE_PERMISSIONS.get(path.split("/")[-1], [])}
        about = re.fullmatch(
            r"(.*)(:testIamPermissions|/iam/testPermissions|:getIamPolicy|/iam)", path
        )
        if about and about[1] in self.resources:
            asked = body.get("permissions") or query.get("permissions") or []
            held = [permission for permission in asked if permission not in self.lacking]
            return {"permissions": held} if held else {}
        return error(404, "Not found")


OBJECTS = [f"storage.objects.{verb}" for verb in ("create", "delete", "get", "list")]
ROLE_PERMISSIONS = {
    "cloudbuild.builds.builder": ["artifactregistry.repositories.uploadArtifacts"],
    "editor": ["dataflow.workItems.lease", "artifactregistry.repositories.downloadArtifacts"],
    "storage.legacyBucketOwner": [name for name in OBJECTS if not name.endswith(".get")],
    "storage.legacyObjectOwner": ["storage.objects.get"],
    "storage.objectAdmin": OBJECTS,
    "dataflow.worker": ["dataflow.workItems.lease"],
    "bigquery.dataEditor": ["bigquery.tables.create", "bigquery.tables.updateData"],
}


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        cloud, address = self.server, urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            cloud.strays.append(self.path)
            return self.reply(403, b"{}")
        path = address.path[1:].replace("bigquery/v2/", "bigquery/")
        body = json.loads(content) if content.startswith(b"{") else {}
        cloud.seen.append((self.command, path, body))
        if "storage/v1/" in path and path not in cloud.resources:
            headers = {"Range": self.headers["Range"]}
            stored = requests.request(self.command, cloud.storage.url + self.path, headers=headers)
            kept = {k: v for k, v in stored.headers.items() if k.lower() == "content-range"}
            return self.reply(stored.status_code, stored.content, kept)
        answer = cloud.answer(path, parse_qs(address.query), body)
        status, answer = answer if isinstance(answer, tuple) else (200, answer)
        self.reply(status, json.dumps(answer).encode())

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = serve

    def reply(self, status, content, headers=()):
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
