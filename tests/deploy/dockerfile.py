"""What the Dockerfile says, for tests that do the same without a container engine."""

import json
import re

from tests.deploy.programs import ROOT

_TEXT = (ROOT / "Dockerfile").read_text()


def _command(instruction):
    (found,) = set(re.findall(rf"^{instruction} (\[.*\])$", _TEXT, re.MULTILINE))
    return json.loads(found)


ENTRYPOINT, HEALTHCHECK, PRECOMPILE = map(_command, ("ENTRYPOINT", "HEALTHCHECK .*CMD", "RUN"))
VARIABLES = dict(re.findall(r"(KVKEEPER_\w+)=(\S+)", _TEXT))
CONTEXT = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
