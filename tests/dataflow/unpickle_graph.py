"""Unpickle a staged graph's functions, with only the packages that a requirements file installs.

python -I unpickle_graph.py GRAPH FOLDER
"""

import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def installed_by(lines):
    seen, pending = set(), [Requirement(line) for line in lines if not line.startswith("#")]
    while pending:
        wanted = pending.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                with suppress(metadata.PackageNotFoundError):  # CUDA and vLLM.
                    needs = map(Requirement, metadata.requires(wanted.name) or ())
                    pending += [
                        n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})
                    ]
    return {name for name, _ in seen} | {"pip", "setuptools"}


graph, folder = map(Path, sys.argv[1:])
allowed = installed_by((folder / "requirements.txt").read_text().splitlines())
for module, owners in metadata.packages_distributions().items():
    if module not in sys.modules and not allowed & set(map(canonicalize_name, owners)):
        sys.modules[module] = None
sys.modules["rowpact"] = None
sys.path[:0] = [str(folder), str(folder / "../../_runtime")]

from apache_beam.internal import pickler  # noqa: E402
from apache_beam.portability.api import beam_runner_api_pb2 as api  # noqa: E402

count = 0
for transform in api.Pipeline.FromString(graph.read_bytes()).components.transforms.values():
    if transform.spec.urn == "beam:transform:pardo:v1":
        function = api.ParDoPayload.FromString(transform.spec.payload).do_fn
        if "pickled" in function.urn:
            count += bool(pickler.loads(function.payload))
print(count)
