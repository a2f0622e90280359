"""`orchestrate node`: a head or a worker of a Ray cluster, until a signal comes."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import tenacity
from rich.console import Console

from orchestrator.cli.placement import describe_offers, describe_problem
from orchestrator.cli.signals import ECHO_S, Signals
from orchestrator.cli.terminal import new_console
from orchestrator.config.source import check_choice
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.scheduler.on_ray import OwnNode, open_node
from orchestrator.scheduler.ray_settings import Address, Unreachable, cluster_settings
from orchestrator.scheduler.scratch import open_scratch, raise_file_limit
from sandboxes.backend import BackendSpec
from sandboxes.registry import KINDS, LOCAL_KINDS, new_backend

_TRIES_PER_CORE = 4
_MAX_TRIES = 100_000


def run_node(written_address: str, is_head: bool, written_offers: list[str]) -> int:
    console = new_console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    address, asked = Address.parse(written_address), _parse_offers(written_offers)
    cluster_settings()  # a missing token is told at once
    raise_file_limit()
    with open_scratch() as scratch:
        offers = _working_offers(console, asked, scratch)
        if not offers and not is_head:
            raise BadInput("this node would offer no sandbox, and only a head is of use without one")
        head = address.claim() if is_head else _wait_for_head(console, address)
        signals = Signals()
        with open_node(scratch, head, is_head, offers) as node:
            role = f"The head is at {head}" if is_head else f"Joined {address} from {node.ip}"
            console.print(f"{role}, and offers {describe_offers(offers)}.", soft_wrap=True)
            while not signals.count:
                if part := node.ended_part():
                    raise OrchestratorError(
                        f"Ray's {part} has ended, or lost the head. Start this node again"
                    )
                _reap_orphans()
                time.sleep(0.2)
            if not is_head:
                _drain(console, node, signals)
    console.print("Stopped.")
    return 0


def _parse_offers(written: list[str]) -> dict[str, int | None] | None:
    """None if nothing was written."""
    if written == ["none"]:
        return {}
    asked: dict[str, int | None] = {}
    for kind, has_count, count in (each.partition("=") for each in written):
        try:
            if kind == "none":
                raise ValueError("`none` must stand alone")
            if check_choice(kind, KINDS) in asked:
                raise ValueError(f"{kind} is named twice")
            if has_count and not (count.isascii() and count.isdigit() and 0 < int(count) <= _MAX_TRIES):
                raise ValueError(f"`{count}` is not a number of tries from 1 to {_MAX_TRIES:,}")
        except ValueError as error:
            raise BadInput(f"--offer: {error}") from None
        asked[kind] = int(count) if has_count else None
    return asked or None


def _working_offers(console: Console, asked: dict[str, int | None] | None, scratch: Path) -> dict[str, int]:
    offers = {}
    for kind, count in (dict.fromkeys(LOCAL_KINDS) if asked is None else asked).items():
        # Pods depend on each sweep's settings, so its runners try one when it comes.
        health = (
            None if kind == "kubernetes" else asyncio.run(new_backend(BackendSpec(kind), scratch).health())
        )
        if health is None or health.usable:
            offers[kind] = count or _TRIES_PER_CORE * (os.cpu_count() or 1)
        elif asked:
            raise BadInput(f"this node cannot offer {describe_problem(kind, health)}")
        else:
            console.print(f"Not offering {describe_problem(kind, health)}", soft_wrap=True)
    return offers


def _wait_for_head(console: Console, address: Address) -> Address:
    def say_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            console.print(f"Waiting, since {state.outcome.exception()}", soft_wrap=True)

    retry = tenacity.retry_if_exception_type(Unreachable)
    retrying = tenacity.Retrying(retry=retry, wait=tenacity.wait_fixed(1), before_sleep=say_once)
    return retrying(address.reach)[0]


def _reap_orphans() -> None:
    """A container's first process inherits them."""
    with suppress(ChildProcessError):
        while os.getpid() == 1 and os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _drain(console: Console, node: OwnNode, signals: Signals) -> None:
    time.sleep(ECHO_S)
    signals.forget_echoes()
    console.print("Draining: the running tries finish first. Another signal ends them now.")
    try:
        node.check_head()
        node.drain()
        while signals.count == 1 and not node.ended_part():
            node.check_head()
            time.sleep(0.5)
    except Unreachable as error:
        console.print(f"Not waiting, since {error}", soft_wrap=True)
