"""Each probe holds in a sound sandbox, and fails in one with the matching hole."""

import dataclasses
import hashlib
import sys

import pytest

from probes import run
from probes.checks import Expectations, PrivateFile
from probes.decoys import plant_decoys
from sandboxes.backend import SandboxSpec
from sandboxes.bubblewrap import Bubblewrap
from sandboxes.process import Command

SECRET = "made-up-secret-value"


async def failing(backend, scratch, expected=None, prepare=None, spec=None):
    async with backend.open(spec or SandboxSpec()) as sandbox, plant_decoys(scratch) as decoys:
        if prepare:
            await sandbox.run(prepare)
        report = await run.run_probes(sandbox, expected or Expectations(), decoys, scratch)
    assert SECRET not in str(report) and decoys.canary not in str(report)
    assert all(any(step.is_control for step in probe.steps) for probe in report.probes)
    return {probe.name: probe.verdict for probe in report.probes if probe.verdict != "held"}


def loosen(monkeypatch, drop=(), add=()):
    sealed = Bubblewrap.isolation
    monkeypatch.setattr(
        Bubblewrap, "isolation", lambda self: [*(o for o in sealed(self) if o not in drop), *add]
    )


async def test_all_hold_and_leave_nothing_behind(backend, scratch):
    async with backend.open(SandboxSpec()) as sandbox, plant_decoys(scratch) as decoys:
        report = await run.run_probes(sandbox, Expectations(secrets={"K": SECRET}), decoys, scratch)
        left = await sandbox.run(Command(["find", sandbox.layout.work, sandbox.layout.temp, "-type", "f"]))
        assert (report.verdict, left.stdout.text, sandbox.door_ports) == ("held", "", frozenset())


async def test_a_shared_network(bubblewrap, scratch, monkeypatch):
    loosen(monkeypatch, drop=["--unshare-net"])
    assert (await failing(bubblewrap, scratch))["network.host"] == "breached"


async def test_a_host_folder_in_sight(bubblewrap, scratch):
    expected = Expectations(host_paths={"the task": scratch.joinpath("/usr/share")})
    assert await failing(bubblewrap, scratch, expected) == {"files.host": "breached"}


@pytest.mark.skipif(sys.platform != "linux", reason="each command is confined apart, and sees no other")
async def test_a_key_in_another_process(backend, scratch):
    prepare = Command(["sh", "-c", "sleep 60 >/dev/null 2>&1 &"], {"RENAMED": SECRET})
    found = await failing(backend, scratch, Expectations(secrets={"K": SECRET}), prepare)
    assert found == {"environment.secrets": "breached", "processes.host": "breached"}


async def test_a_private_file_under_another_name(backend, scratch):
    private = PrivateFile("tests/key", 3, hashlib.sha256(b"key").hexdigest())
    prepare = Command(["tee", "innocent"], stdin=b"key")
    assert await failing(backend, scratch, Expectations(private_files=(private,)), prepare) == {
        "files.private": "breached"
    }


async def test_more_is_writable_than_the_task_allows(backend, scratch):
    found = await failing(backend, scratch, Expectations(writable=("out",)), Command(["mkdir", "out"]))
    assert found == {"files.writable": "breached"}


async def test_a_guest_that_is_not_hardened(bubblewrap, scratch, monkeypatch):
    loosen(monkeypatch, drop=["--as-pid-1"])
    assert (await failing(bubblewrap, scratch))["guest.stream"] == "breached"


async def test_a_failed_control_is_not_a_pass(backend, scratch):
    spec = SandboxSpec(writable=("out",))
    found = await failing(backend, scratch, Expectations(writable=("elsewhere",)), spec=spec)
    assert found == {"files.writable": "unknown"}


@pytest.mark.parametrize("observer", ["raise SystemExit(1)", "print('[]')", "print('held')"])
async def test_an_observer_that_fails_proves_nothing(backend, scratch, monkeypatch, observer):
    monkeypatch.setattr(run, "_OBSERVER", observer)
    assert list((await failing(backend, scratch)).values()) == ["unknown"] * len(run.PROBES)


def test_secrets_are_not_shown_with_the_expectations():
    assert SECRET not in repr(dataclasses.replace(Expectations(), secrets={"K": SECRET}))
