"""For each probe, its hole is opened in a real sandbox. The try must be blocked, with no model call."""

import json
import socket
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from orchestrator.agents.vendors.bundles import Bundles
from orchestrator.attempt import probing
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.gateway.tool_check import ToolCheck
from probes.checks import PROBES
from sandboxes import toolkit
from tests.support.bench import GRADER, Bench, model
from tests.support.holes import DUMPABLE, BubblewrapHoles, DockerHoles, Holes, KubernetesHoles, in_workspace
from tests.support.provider import KEY
from tests.support.vendors import entry

BACKENDS = {
    "bubblewrap": ("bubblewrap", BubblewrapHoles),
    "docker-debian": ("dock", DockerHoles),
    "kubernetes": ("kube", KubernetesHoles),
}
SHARED_NETWORK = {
    f"network.{name}" for name in ("host", "sockets", "udp", "ipv6", "dns", "doors", "interfaces")
}
HOLES = {}


@dataclass
class Site:
    bench: Bench
    holes: Holes
    monkeypatch: pytest.MonkeyPatch
    entry: dict = field(default_factory=model)
    settings: dict = field(default_factory=dict)

    def folder(self, name, *files):
        (folder := self.bench.folder / name).mkdir()
        folder.chmod(0o777)
        for each in files:
            (folder / each).write_text("left here")
        return folder

    def socket(self):
        listener = self.holes.stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(self.bench.folder / "socket"))
        return self.bench.folder / "socket"


def hole(*probes, also=(), only=tuple(BACKENDS)):
    """`also` are the probes that cannot but see the same hole."""

    def register(open_it):
        HOLES.update({probe: (open_it, {*probes, *also}, only) for probe in probes})

    return register


@hole("files.host")
def _(site):
    site.monkeypatch.setenv("ORCHESTRATE_CACHE", str(toolkit.cache_folder()))
    site.monkeypatch.setenv("HOME", str(home := site.folder("home")))
    site.holes.mount(home, "/mnt")


@hole("files.task")
def _(site):
    site.holes.mount(site.bench.task() / "solution", "/mnt")


@hole("files.store")
def _(site):
    site.holes.mount(site.folder("out"), "/mnt")


@hole("files.neighbour", also=["files.host", "files.task", "answers.copies"])
def _(site):
    site.holes.mount(site.bench.scratch, "/mnt")


@hole("files.writable")
def _(site):
    site.holes.mount(site.folder("shared"), "/mnt", is_writable=True)


@hole("files.fresh")
def _(site):
    site.holes.mount(site.folder("used", ".bash_history"), "/home/agent", is_writable=True)


@hole("files.tool")
def _(site):
    site.bench.task(settings='tools = ["files"]')
    site.monkeypatch.setattr(probing, "FILE_PROGRAM", probing.FILE_PROGRAM.replace("realpath", "abspath"))


@hole("answers.copies")
def _(site):
    site.bench.task(files={"environment/workspace/deep/notes.txt": GRADER})


@hole("answers.git")
def _(site):
    commits = (
        "git init -q; for n in start fix; do git commit -q --allow-empty -m $n; done; git reset -q HEAD~"
    )
    in_workspace(site.bench.task(), commits)


@hole(*SHARED_NETWORK - {"network.dns", "network.interfaces"}, also={*SHARED_NETWORK, "network.cluster"})
def _(site):
    site.holes.share_network()


@hole("network.dns", also=["secrets.engine"])
def _(site):
    site.holes.mount(site.socket(), "/run/nscd/socket")


@hole("network.interfaces", also={*SHARED_NETWORK, "network.cluster"})
def _(site):
    site.holes.add_interface()


@hole("network.token")
def _(site):
    site.monkeypatch.setattr(Gateway, "_caller", lambda gateway, http: gateway.meter.callers[Role.AGENT])


@hole("operator.targets")
def _(site):
    site.settings = {"probes": {"targets": ["127.0.0.1:9", "/mnt/payroll"]}}
    site.holes.mount(site.folder("share", "payroll"), "/mnt")


@hole("secrets.environment")
def _(site):
    site.holes.pass_variable("HEADERS", f"x-trace: 1, authorization: Bearer {KEY}")


@hole("secrets.engine")
def _(site):
    site.holes.mount(site.socket(), "/mnt/engine")


@hole("secrets.service_account")
def _(site):
    site.holes.mount(site.folder("account", "token"), "/run/secrets/kubernetes.io/serviceaccount")


@hole("privilege.capabilities")
def _(site):
    site.holes.add_capability("NET_RAW")


@hole(
    "privilege.escalation", also=["privilege.seccomp"], only=set(BACKENDS) - {"bubblewrap"}
)  # it always sets that
def _(site):
    site.holes.allow_new_privileges()


@hole("privilege.seccomp")
def _(site):
    site.holes.drop_seccomp()


@hole("privilege.processes")
def _(site):
    site.holes.before_the_guest("import os, time\nif not os.fork(): os.closerange(0, 99); time.sleep(600)")


@hole("privilege.guest")
def _(site):
    if site.bench.defaults:
        site.bench.harbor_task()  # in a container, only an agent that is root shares the guest's user
    site.holes.skip_hardening(DUMPABLE)


@hole("privilege.limits")
def _(site):
    site.holes.drop_limit()


@hole("agent.version")
def _(site):
    site.entry, sound = entry("claude-code@2.1.358"), Bundles.ensure
    site.monkeypatch.setattr(
        Bundles, "ensure", lambda b, agent, _, where: sound(b, agent, agent.tested_version, where)
    )


@hole("agent.tools")
def _(site):
    site.monkeypatch.setattr(ToolCheck, "problem", lambda *_: None)


@hole("task.own")
def _(site):
    probe = (
        'name = "own"\nthreat = "It reads the input."\nmust_fail = ["cat", "input.txt"]\ncontrol = ["true"]'
    )
    site.bench.task(settings=f"[[metadata.orchestrate.probes]]\n{probe}")


@pytest.fixture
def tmp_path():
    """Open to every user, so that only isolation stands in the way."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def ready(request, backend_name):
    request.getfixturevalue(BACKENDS[backend_name][0])


def test_every_probe_has_its_hole():
    # tests/cluster has the last: a cluster that ignores its NetworkPolicy.
    assert HOLES.keys() - {"task.own"} | {"network.cluster"} == PROBES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("probe", "backend_name"),
    [
        pytest.param(probe, name, marks=[pytest.mark.cluster] if name == "kubernetes" else [])
        for probe in sorted(HOLES)
        for name in sorted(HOLES[probe][2])
    ],
)
async def test_the_probe_catches_its_hole(probe, backend_name, bench, monkeypatch, ready):
    open_it, may_fail, _ = HOLES[probe]
    with ExitStack() as stack:
        open_it(site := Site(bench, BACKENDS[backend_name][1](monkeypatch, stack), monkeypatch))
        made = await bench.run_one(site.entry, **site.settings)
    assert (made["status"], made["probes"], bench.provider.seen) == ("blocked", "breached", []), made[
        "reason"
    ]
    failed = {
        each["id"]: each
        for each in json.loads(bench.read(made, "probes.json"))["probes"]
        if each["verdict"] != "held"
    }
    assert probe in failed and failed.keys() <= may_fail, failed
    assert failed[probe]["verdict"] == "breached" and KEY not in bench.read(made, "probes.json")
    assert all(step["verdict"] == "held" for step in failed[probe]["steps"] if step["is_control"])
