"""What the tries on one runner share."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from orchestrator.attempt.scanning import Scanner
from orchestrator.attempt.spec import TrySpec
from orchestrator.gateway.provider import Provider
from orchestrator.rehearsal.server import open_rehearsal
from sandboxes.backend import Backend, BackendSpec
from sandboxes.registry import new_backend


class Host:
    def __init__(self, scratch: Path, environ: Mapping[str, str]) -> None:
        self.scratch, self.environ = scratch, environ
        self.scanner = Scanner(scratch)
        self._backends: dict[BackendSpec, Backend] = {}
        self._providers: dict[str, Provider] = {}

    def backend(self, spec: BackendSpec) -> Backend:
        if spec not in self._backends:
            self._backends[spec] = new_backend(spec, self.scratch)
        return self._backends[spec]

    @asynccontextmanager
    async def providers(self, spec: TrySpec) -> AsyncIterator[dict[str, Provider]]:
        async with AsyncExitStack() as stack:
            providers = {}
            for name, each in {each.name: each for each in spec.gateway.providers}.items():
                if each.is_rehearsal:
                    url = await stack.enter_async_context(open_rehearsal(spec.task.plays))
                    url += "/v1" if each.api == "openai" else ""
                    providers[name] = Provider(replace(each, base_url=url), self.environ)
                    stack.push_async_callback(providers[name].close)
                else:
                    if name not in self._providers:
                        self._providers[name] = Provider(each, self.environ)
                    providers[name] = self._providers[name]
            yield providers

    async def close(self) -> None:
        for provider in self._providers.values():
            await provider.close()
