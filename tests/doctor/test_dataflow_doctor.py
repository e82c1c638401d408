"""`rowpact doctor` on Dataflow targets, with Google's own clients against loopback servers."""

import io
import json
import zipfile
from functools import partial

import pytest
from google.cloud import secretmanager

from rowpact.platforms.beam.smoke.pubsub import LoopbackPubSub
from rowpact.runtime.beam.bigquery.clients import client_for
from rowpact.runtime.cloud.secrets import read_secret
from tests.dataflow.emulators import CREDENTIALS, Storage, free_port
from tests.dataflow.targets import STORED_GEMMA, SUBSCRIPTION, TOPIC, as_stream, lines, on_dataflow
from tests.doctor import google_cloud as gcp
from tests.doctor.google_cloud import DENIED, GoogleCloud, error
from tests.doctor.report import Report
from tests.support.project import numbered

ON_BUCKET = "workers' rights on bucket my-bucket"
ON_PROJECT = "workers' rights on project my-project"
ON_DATASET = "workers' rights on dataset my-project.shop"
COLUMNS = {"id": "INTEGER", "text": "STRING"}


@pytest.fixture(scope="module")
def storage():
    emulator = Storage()
    yield emulator
    emulator.server.stop()


@pytest.fixture
def cloud(storage, server, project, tmp_path, monkeypatch):
    """A target and a project that suit each other. Every test shows that nothing is changed."""
    storage.server.wipe(keep_buckets=True)
    storage.put("rows.jsonl", b"\n".join(lines(numbered(3))))
    (tmp_path / "credentials.json").write_text(json.dumps(CREDENTIALS))
    # A spec may not send workers to 127.0.0.1, so the model's server acts as the proxy for a name.
    proxy = dict.fromkeys(("http_proxy", "HTTP_PROXY"), server.url.removesuffix("/v1"))
    with GoogleCloud(storage) as cloud, LoopbackPubSub() as cloud.pubsub:
        settings = {
            "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "credentials.json"),
            "GOOGLE_CLOUD_PROJECT": "my-project",
            "PUBSUB_EMULATOR_HOST": cloud.pubsub.address,
        }
        for name, value in (cloud.env | proxy | settings).items():
            monkeypatch.setenv(name, value)
        # This client has no setting for an emulator.
        here = {
            "transport": "rest",
            "client_options": {"api_endpoint": f"{cloud.url}/secretmanager"},
        }
        client = partial(secretmanager.SecretManagerServiceClient, **here)
        monkeypatch.setattr(secretmanager, "SecretManagerServiceClient", client)
        on_dataflow(project)
        yield cloud
        cloud.shutdown()
    client_for.cache_clear()
    read_secret.cache_clear()
    assert (cloud.changes, cloud.strays, cloud.pubsub.published) == ([], [], {})


def build_image(cloud, project):
    project.generate()
    main = (project.folder / "main.py").read_text()
    tag = main.split("/ml/job:")[1].split('"')[0]
    cloud.tag = f"{gcp.REPOSITORY}/packages/job/tags/{tag}"
    cloud.resources[cloud.tag] = {}


def on_gpu(project, cloud, **settings):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as model:
        model.writestr("config.json", "{}")
    cloud.storage.put("gemma.keras", archive.getvalue())
    on_dataflow(project, **{"gpu": "nvidia-l4"} | settings)["model"] = dict(STORED_GEMMA)


def on_bigquery(project, cloud):
    cloud.add_table("rows", COLUMNS)
    project.target["source"] = {"type": "bigquery", "table": "my-project.shop.rows"}
    project.target["sink"] = {"type": "bigquery", "table": "my-project.shop.x"}


def test_a_ready_project_passes_with_one_call(project, cloud, server):
    project.target["model"]["api_key_secret"] = gcp.SECRET
    build_image(cloud, project)
    report = Report(project)
    assert report.having("ok") == list(report), report.text
    assert {"services", "image", "service account", "ledger", ON_BUCKET} < set(report)
    assert (len(server.bodies), server.keys) == (1, {"Bearer s3cr3t"})
    assert "s3cr3t" not in report.text
    assert list(cloud.storage.files("")) == ["rows.jsonl"]


def test_without_credentials_nothing_else_is_tried(project, cloud, server, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    report = Report(project)
    report.says("credentials", "failed", "gcloud auth application-default login")
    assert (report.having("unchecked"), cloud.seen, server.bodies) == (["everything else"], [], [])


BATCH_GET = "serviceusage/v1/projects/my-project/services:batchGet"
GONE = error(404, "Not found")


@pytest.mark.parametrize(
    ("path", "reply", "subject", "status", "words"),
    [
        (BATCH_GET, GONE, "services", "failed", "there is no project my-project"),
        (BATCH_GET, DENIED, "services", "unchecked", "refused: The caller does not have"),
        (BATCH_GET, error(403, "needs a quota project"), "services", "unchecked", "set-quota-p"),
        (BATCH_GET, error(503, "Try later"), "services", "unchecked", "Try later"),
        (gcp.REPOSITORY, GONE, "image", "failed", "repositories create ml --repository-format"),
        (gcp.REPOSITORY, {"format": "PYTHON"}, "image", "failed", "does not hold images"),
        (f"{gcp.ACCOUNT}:testIamPermissions", GONE, "service account", "failed", "there is no serv"),
        (gcp.ACCOUNT, {"disabled": True}, "service account", "failed", "service-accounts enable"),
        (f"{gcp.REGION}/subnetworks/default", GONE, "network", "failed", "`dataflow.subnetwork`"),
        (gcp.POLICY, DENIED, ON_PROJECT, "unchecked", "may not read the policy of projects/my-"),
        ("storage/b/my-bucket/iam/testPermissions", GONE, "your rights on bucket my-bucket",
         "failed", "there is no bucket my-bucket"),
    ],
)  # fmt: skip
def test_a_lookup(project, cloud, path, reply, subject, status, words):
    cloud.resources[path] = reply
    report = Report(project)
    report.says(subject, status, words)
    assert report.having("failed") == ([subject] if status == "failed" else [])


def test_every_failure_is_reported_at_once(project, cloud):
    cloud.disabled = {"dataflow.googleapis.com", "cloudbuild.googleapis.com"}
    cloud.lacking = {"dataflow.jobs.create", "iam.serviceAccounts.actAs", "storage.objects.create"}
    cloud.storage.put("x/theirs.csv", b"a")
    cloud.storage.put("x_ledger/_rowpact.other.local.ledger-v1", b"")
    cloud.storage.put("rows.jsonl", b'{"id": 1, "body": "a"}')
    del cloud.roles["roles/artifactregistry.reader"]
    project.target["dataflow"]["public_ips"] = False
    report = Report(project)
    enable = "gcloud services enable cloudbuild.googleapis.com dataflow.googleapis.com --project="
    report.says("services", "failed", enable)
    report.says("your rights on project my-project", "failed", "--role=roles/dataflow.developer")
    report.says("your rights on bucket my-bucket", "failed", "binding gs://my-bucket --member=")
    report.says("service account", "failed", "--role=roles/iam.serviceAccountUser")
    report.says("sink", "failed", "such as theirs.csv")
    report.says("ledger", "failed", "belongs to other.local")
    report.says("source", "failed", "text")
    report.says("network", "warning", "--enable-private-ip-google-access")
    on_repository = "workers' rights on repository us-central1-docker.pkg.dev/my-project/ml"
    report.says(on_repository, "failed", f"--member={gcp.MEMBER} --role=roles/artifactregistry.r")


def test_the_image_is_looked_for_under_the_tag_of_this_code(project, cloud):
    build_image(cloud, project)
    project.step["prompt"] = "Changed: {{ text }}"
    Report(project).says("image", "warning", "is not built yet")
    del cloud.roles["roles/cloudbuild.builds.builder"]
    Report(project).says("image", "failed", f"Cloud Build's account {gcp.BUILDER} lacks")
    cloud.lacking = {"cloudbuild.builds.create"}
    Report(project).says("image", "failed", "you may not start a build")
    build_image(cloud, project)
    Report(project).says("image", "ok", cloud.tag.split("/")[-1])


def binding(role, member, **more):
    return {"role": f"roles/{role}", "members": [member], **more}


LEGACY = [binding("storage.legacyBucketOwner", "projectEditor:my-project")]


@pytest.mark.parametrize(
    ("bindings", "is_editor", "status"),
    [
        ([], False, "failed"),
        ([binding("storage.objectAdmin", gcp.MEMBER)], False, "ok"),
        ([binding("storage.objectAdmin", "serviceAccount:other@example.com")], False, "failed"),
        ([binding("storage.legacyObjectOwner", gcp.MEMBER)], False, "failed"),
        (LEGACY, True, "ok"),
        (LEGACY, False, "failed"),
        ([binding("storage.objectAdmin", "group:ml@example.com")], False, "unchecked"),
        ([binding("storage.objectAdmin", gcp.MEMBER, condition={})], False, "unchecked"),
    ],
)
def test_the_workers_rights_come_from_the_policies(project, cloud, bindings, is_editor, status):
    del cloud.roles["roles/storage.objectAdmin"]
    cloud.roles["roles/editor"] = [gcp.MEMBER] if is_editor else []
    cloud.resources["storage/b/my-bucket/iam"] = {"bindings": bindings}
    Report(project).says(ON_BUCKET, status, "roles/storage.objectAdmin")


def test_a_role_may_be_inherited_from_a_folder(project, cloud):
    del cloud.roles["roles/dataflow.worker"]
    Report(project).says(ON_PROJECT, "failed", "projects add-iam-policy-binding my-project")
    ancestry = cloud.resources["cloudresourcemanager/v1/projects/my-project:getAncestry"]
    ancestry["ancestor"].append({"resourceId": {"type": "folder", "id": "7"}})
    policy = {"bindings": [binding("editor", gcp.MEMBER)]}
    cloud.resources["cloudresourcemanager/v3/folders/7:getIamPolicy"] = policy
    Report(project).says(ON_PROJECT, "ok", "roles/dataflow.worker")


def quota(metric, limit):
    return {"quotas": [{"metric": metric, "limit": limit, "usage": 0.0}]}


@pytest.mark.parametrize(
    ("settings", "resources", "status", "words"),
    [
        ({}, {}, "ok", "quota for 3"),
        ({"max_workers": 4}, {}, "warning", "has 3 left, and 4 workers need 4"),
        ({}, {gcp.REGION: quota("NVIDIA_L4_GPUS", 0.0)}, "failed", "NVIDIA_L4_GPUS has 0 left"),
        ({"gpu": "nvidia-tesla-a100"}, {gcp.REGION: quota("NVIDIA_A100_GPUS", 1.0)}, "ok", "for 1"),
        ({}, {gcp.COMPUTE: quota("GPUS_ALL_REGIONS", 0.0)}, "failed", "GPUS_ALL_REGIONS has 0"),
        ({"gpu": "nvidia-rtx-pro-6000"}, {}, "unchecked", "lists no quota"),
        (
            {"region": "us-east1"},
            {f"{gcp.COMPUTE}/regions/us-east1": {}},
            "failed",
            ": us-central1",
        ),
        ({"region": "us-centre1"}, {}, "failed", "there is no region us-centre1"),
    ],
)
def test_gpus(project, cloud, settings, resources, status, words):
    on_gpu(project, cloud, service_account=gcp.WORKERS, **settings)
    cloud.resources |= resources
    Report(project).says("GPUs", status, words)


def test_a_stored_model_is_checked_but_not_loaded(project, cloud):
    on_gpu(project, cloud)
    subject = f"model {STORED_GEMMA['path']}"
    report = Report(project)
    report.says(subject, "ok", "complete .keras file")
    assert report.having("unchecked") == ["step ask"]
    cloud.storage.put("gemma.keras", b"half a file")
    Report(project).says(subject, "failed", "not a complete .keras file")
    cloud.storage.bucket.blob("gemma.keras").delete()
    Report(project).says(subject, "failed", "save_model.py can make it")


def test_a_model_that_the_hub_lacks(project, cloud, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", cloud.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", cloud.url + "/{repo_id}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    on_dataflow(project, gpu="nvidia-l4")["model"] = {"engine": "vllm", "name": "shop/absent"}
    Report(project).says("model shop/absent", "failed", "cannot find shop/absent")


def test_secrets(project, cloud, server):
    project.target["model"]["api_key_secret"] = gcp.SECRET
    version = f"{gcp.SECRET}/versions/latest"
    cloud.lacking = {"secretmanager.versions.access"}
    report = Report(project)
    report.says("step ask", "unchecked", "you may not read the key")
    assert (report.having("failed"), server.bodies) == ([], [])
    cloud.resources[f"secretmanager/v1/{version}"] = {"state": "DISABLED"}
    Report(project).says(f"secret {version}", "failed", "that version is disabled")
    del cloud.resources[f"secretmanager/v1/{version}"]
    Report(project).says(f"secret {version}", "failed", "gcloud secrets versions add")


def test_a_server_that_only_the_workers_may_reach(project, cloud, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    Report(project).says("step ask", "unchecked", "only the workers' network")


def test_a_stream(project, cloud):
    as_stream(project)
    cloud.pubsub.deliver(SUBSCRIPTION, lines(numbered(1)))
    report = Report(project)
    assert (report.having("failed"), report.having("unchecked")) == ([], []), report.text
    assert len(cloud.pubsub.waiting[SUBSCRIPTION]) == 1
    cloud.pubsub.absent = {SUBSCRIPTION, TOPIC}
    cloud.pubsub.unsubscribed = {f"{TOPIC}_rejects"}
    del cloud.roles["roles/pubsub.publisher"]
    report = Report(project)
    report.says("source", "failed", f"{SUBSCRIPTION} does not exist")
    report.says("sink", "failed", f"{TOPIC} does not exist")
    report.says("rejects", "failed", "has no subscription")
    report.says(f"workers' rights on topic {TOPIC}", "failed", "--role=roles/pubsub.publisher")


def test_a_streams_table_is_not_altered(project, cloud):
    as_stream(project)["sink"] = {"type": "bigquery", "table": "my-project.shop.x"}
    cloud.add_table("x", COLUMNS | {"reply": "DATE"})
    report = Report(project)
    report.says("sink", "failed", "has reply as DATE")
    report.says("rejects", "ok", "is new")


def test_tables(project, cloud):
    on_bigquery(project, cloud)
    report = Report(project)
    assert (report.having("failed"), report.having("unchecked")) == ([], []), report.text

    cloud.add_table("x", COLUMNS)
    cloud.add_table("rows", {"id": "INTEGER", "body": "STRING"})
    cloud.lacking = {"bigquery.tables.create"}
    del cloud.roles["roles/bigquery.dataEditor"]
    report = Report(project)
    report.says("source", "failed", "has no column 'text'")
    report.says("sink", "failed", "did not create my-project.shop.x")
    report.says("your rights on dataset my-project.shop", "unchecked", "no test for a dataset")
    report.says(ON_DATASET, "failed", "GRANT `roles/bigquery.dataEditor` ON SCHEMA `my-project.s")

    cloud.add_table("rows", COLUMNS)
    cloud.resources["bigquery/projects/my-project/jobs"] = error(400, "Unrecognized name: dya")
    cloud.resources[gcp.DATASET]["access"] = [{"role": "WRITER", "userByEmail": gcp.WORKERS}]
    project.target["source"]["where"] = "dya > 1"
    report = Report(project)
    report.says("source", "failed", "Unrecognized name: dya")
    report.says(ON_DATASET, "ok", "roles/bigquery.dataEditor")

    del cloud.resources[gcp.DATASET]
    Report(project).says("rejects", "failed", "create its dataset first")


def test_a_local_run_needs_the_rights_itself(project, cloud):
    on_bigquery(project, cloud)
    del project.target["dataflow"]
    cloud.lacking = {"bigquery.jobs.create"}
    report = Report(project)
    report.says("your rights on project my-project", "failed", "you lack roles/bigquery.jobUser")
    assert "image" not in report
