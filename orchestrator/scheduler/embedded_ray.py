"""A private Ray on this machine that listens only on loopback and contacts nobody.

Ray reads its settings when it is imported, so that happens only inside `embedded_ray`.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
import secrets
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator.attempt.spec import TrySpec
from orchestrator.errors import OrchestratorError
from orchestrator.scheduler.janitor import janitor
from orchestrator.scheduler.messages import LEASE_S, Event, RunnerHandle, RunnerLost
from orchestrator.scheduler.scratch import private_folder, wait_for_drivers_end
from orchestrator.units import one_line

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else `uv run` has it copy the working folder
    "RAY_memory_monitor_refresh_ms": "0",  # else one greedy agent gets a whole runner killed
    "RAY_AUTH_MODE": "token",
}
_OBJECT_STORE_BYTES = 128 << 20
_RUNNERS_PER_NODE = 1024
_VITAL = ("gcs_server", "raylet")


@contextmanager
def embedded_ray(
    scratch: Path, sandboxes: Collection[str], libraries: Collection[str]
) -> Iterator[Callable[[], RunnerHandle]]:
    """Yields a function that starts a runner, which first imports `libraries`."""
    users_home = os.environ.get("HOME")
    resources = {f"sandbox:{name}": 1.0 for name in sandboxes}
    with janitor(scratch, sandboxes), _quiet_environment(scratch), chdir(scratch):
        import ray

        try:
            # Ray's processes inherit this, and so outlast a closed terminal until we have stopped cleanly.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            try:
                ray.init(
                    address="local",
                    num_cpus=0,
                    num_gpus=0,
                    resources=dict.fromkeys(resources, _RUNNERS_PER_NODE),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    _temp_dir=str(private_folder(scratch, "ray")),
                )
            except Exception as error:
                raise OrchestratorError(f"Ray did not start: {one_line(str(error), 1000)}") from None
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            options = {"num_cpus": 0, "resources": resources, "max_restarts": 0, "max_concurrency": 100_000}
            actor: Any = ray.remote(**options)(_Actor)  # type: ignore[call-overload]
            vital = {child: child.name() for child in psutil.Process().children() if child.name() in _VITAL}
            yield lambda: _Handle(actor.remote(scratch, users_home, sorted(libraries)), vital)
        finally:
            ray.shutdown()


@contextmanager
def _quiet_environment(scratch: Path) -> Iterator[None]:
    import site

    home, before = private_folder(scratch, "home"), dict(os.environ)
    # Without this file in HOME, Ray asks the clouds' metadata addresses where it is, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "token").write_text(secrets.token_hex(32))
    for name in before:
        if name.startswith("RAY_"):
            del os.environ[name]
    own = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    os.environ.update(_SETTINGS | own)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class _Actor:
    def __init__(self, scratch: Path, users_home: str | None, libraries: list[str]) -> None:
        threading.Thread(target=_exit_with_driver, args=(scratch,), daemon=True).start()
        # The user's Docker, cluster and cloud settings are there.
        del os.environ["HOME"]
        os.environ.update({"HOME": users_home} if users_home else {})
        # Now, so that no agent's clock runs while they load.
        for name in libraries:
            importlib.import_module(name)
        from orchestrator.scheduler.runner import Runner

        self._runner = Runner(scratch)

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._runner, method)(*arguments)


def _exit_with_driver(scratch: Path) -> None:
    # Left alone, a Ray worker outlives its driver by up to 40 s. The sandboxes end with this process.
    wait_for_drivers_end(scratch)
    os._exit(1)


class _Handle:
    def __init__(self, actor: Any, vital: dict[psutil.Process, str]) -> None:
        self._actor, self._vital = actor, vital

    async def start(self, key: str, spec: TrySpec) -> None:
        await self._call("start", key, spec)

    async def poll(self) -> list[Event]:
        events: list[Event] = await self._call("poll")
        return events

    async def read(self, key: str) -> bytes:
        chunk: bytes = await self._call("read", key)
        return chunk

    async def cancel(self) -> None:
        await self._call("cancel")

    async def close(self) -> None:
        import ray

        if self._dead_part() is None:
            ray.kill(self._actor)

    async def _call(self, method: str, *arguments: object) -> Any:
        from ray.exceptions import RayError

        self._check_ray()
        reply = asyncio.ensure_future(self._actor.call.remote(method, *arguments))
        try:
            # Longer than the lease, so that a silent runner has ended its tries before they are made again.
            # Counted in steps, so that time during which this process was suspended is not held against it.
            for _ in range(int(2 * LEASE_S)):
                if (await asyncio.wait([reply], timeout=1))[0]:
                    return reply.result()
                self._check_ray()
            cause = "it stopped answering"
        except RayError as error:
            self._check_ray()
            inner = getattr(error, "cause", None)
            cause = one_line(f"{type(inner).__name__}: {inner}") if inner else "its process ended"
        finally:
            reply.add_done_callback(lambda done: done.cancelled() or done.exception())
        await self.close()
        raise RunnerLost(cause)

    def _check_ray(self) -> None:
        if name := self._dead_part():
            raise OrchestratorError(f"Ray's {name} has ended. Run the same command again to resume")

    def _dead_part(self) -> str | None:
        for process, name in self._vital.items():
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            return name
        return None
