"""All that a sweep shows as it runs: text or JSON lines, and metrics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from orchestrator.cli.terminal import new_console, show_results
from orchestrator.config.plan import Plan
from orchestrator.config.values import Seconds
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.monitoring.log import JsonLog, Messages
from orchestrator.monitoring.status import Standing
from orchestrator.report.results import Results
from orchestrator.scheduler.driver import Status, Watcher
from orchestrator.store.reader import Store
from orchestrator.store.records import Record
from orchestrator.units import show_duration

if TYPE_CHECKING:
    from orchestrator.monitoring.endpoint import Endpoint
    from orchestrator.monitoring.metrics import Metrics


class Watching:
    def __init__(self, log: JsonLog | None, endpoint: Endpoint | None, linger_s: float) -> None:
        self.console = new_console(file=Messages(log) if log else None)
        self._log, self._endpoint, self._linger_s = log, endpoint, linger_s
        self._metrics: Metrics | None = None

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def begin(self, plan: Plan, store: Store, earlier: list[Record]) -> list[Watcher]:
        watchers: list[Watcher] = [_Outages(self, store)]
        if self._log:
            self._log.context = {"sweep": plan.name, "out": str(store)}
            self._log.write("sweep_started", earlier_tries=len(earlier))
            watchers.append(self._log)
        if self._endpoint:
            from orchestrator.monitoring.metrics import Metrics

            self._metrics = Metrics(plan, store, earlier)
            self._endpoint.registry.register(self._metrics.series)
            self.say(f"Metrics are at {self._endpoint.url}")
            watchers.append(self._metrics)
        return watchers

    def show_end(self, store: Store, results: Results) -> None:
        if self._log:
            level = "info" if results.is_complete else "warning"
            self._log.write("sweep_ended", level, **Standing(store, results).to_fields())
        else:
            self.console.print()
            show_results(self.console, results)

    def linger(self) -> None:
        """For a sweep that came to its end by itself."""
        if not (self._metrics and self._endpoint and self._linger_s):
            return
        self._metrics.end()
        with suppress(KeyboardInterrupt):
            self.say(f"Waiting up to {show_duration(self._linger_s)} for the last metrics to be scraped.")
            self._endpoint.linger(self._linger_s)


class _Outages(Watcher):
    def __init__(self, watching: Watching, store: Store) -> None:
        self._say, self._store, self._is_out = watching.say, store, False

    def update(self, status: Status) -> None:
        trouble = self._store.files.trouble
        if bool(trouble) != self._is_out:
            self._is_out = bool(trouble)
            self._say(f"Waiting for {self._store}: {trouble}" if trouble else f"{self._store} answers again.")


@contextmanager
def open_watching(log_format: str, metrics: str | None, linger: str) -> Iterator[Watching]:
    if log_format not in ("text", "json"):
        raise BadInput(f"--log-format: `{log_format}` is neither text nor json")
    log = JsonLog(new_console().out) if log_format == "json" else None
    try:
        with ExitStack() as stack:
            endpoint = None
            if metrics is not None:
                from orchestrator.monitoring.endpoint import open_endpoint

                endpoint = stack.enter_context(open_endpoint(metrics))
            yield Watching(log, endpoint, _linger_s(linger))
    except OrchestratorError as error:
        if log:
            log.write("sweep_failed", "error", message=str(error))
        raise


def _linger_s(written: str) -> float:
    try:
        return TypeAdapter(Seconds).validate_python(written)
    except ValidationError:
        raise BadInput(f"--metrics-linger: `{written}` is not a duration, as in 0s, 90s or 5m") from None
