"""One call: reserve its worst case, ask until the provider has capacity, settle."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any, NoReturn

import tenacity

from orchestrator.gateway import failures, sse
from orchestrator.gateway.account import Hold
from orchestrator.gateway.clock import Wait
from orchestrator.gateway.failures import Cause, Halt, Halted
from orchestrator.gateway.ledger import Entry, Outcome, add_up
from orchestrator.gateway.meter import Caller, Meter
from orchestrator.gateway.prices import Usage
from orchestrator.gateway.provider import Reply, Unreached
from orchestrator.gateway.quote import SMALL_OUTPUT_TOKENS, Quote
from orchestrator.gateway.wires.base import Answer, Refusal, Request, Wire
from orchestrator.units import one_line, show_dollars, show_duration

_LONGEST_PAUSE_S = 30
_ABOUT_OUTPUT_LIMIT = re.compile(r"max_(output_|completion_)?tokens|in the (completion|output)")
_FAULT_WORDS = {
    Cause.KEY: "does not accept the key",
    Cause.BILLING: "says that the account is out of money",
    Cause.MODEL: "does not know the model",
    Cause.ENDPOINT: "cannot be used as configured",
}


class _NoCapacity(Exception):
    def __init__(self, detail: str, retry_after_s: float | None = None) -> None:
        super().__init__(detail)
        self.retry_after_s = retry_after_s


class _LimitTooHigh(Exception):
    """The provider rejected an output limit that the gateway supplied."""


class Call:
    def __init__(
        self,
        meter: Meter,
        caller: Caller,
        wire: Wire,
        request: Request,
        route: str,
        headers: Mapping[str, str],
        is_wanted: Callable[[], bool],
    ) -> None:
        self.is_at_provider = False
        self._meter, self._caller, self._wire, self._request = meter, caller, wire, request
        self._route, self._headers, self._is_wanted = route, headers, is_wanted
        self._provider, self._sizer = caller.provider, caller.sizers[request.model]
        access = caller.access
        self._quote = Quote(
            request, wire, self._sizer, access.prices[request.model], access.max_output_tokens
        )
        self._number = next(meter.call_numbers)
        self._hold: Hold | None = None  # stays None for a token count, which is free
        self._limit: int | None = None
        self._started = 0.0
        self._wait: Wait | None = None

    async def generate(self) -> Reply:
        """Raises Refusal or Halted."""
        account, quote = self._caller.account, self._quote
        self._check_still_allowed()
        self._hold = hold = await account.reserve(quote, lambda: quote.count(self._provider, self._headers))
        try:
            self._limit = hold.output_limit
            if self._limit and self._request.output_limit is None:
                self._limit = min(self._limit, self._caller.accepted_limits.get(quote.request.model, 1 << 40))
            return await self.forward()
        finally:
            account.release(hold)
            self._meter.report()

    async def forward(self) -> Reply:
        self._caller.transcript.add_request(self._number, self._caller.role, self._wire, self._request)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((_NoCapacity, _LimitTooHigh)),
            wait=self._pause_s,
            stop=lambda state: isinstance(_error(state), _NoCapacity) and self._meter.wait_left_s <= 0,
            reraise=True,
        )
        try:
            reply: Reply = await retrying(self._ask)
        except _NoCapacity as error:
            reason = f"had no capacity after {show_duration(self._meter.clock.capacity_wait_s)}: {error}"
            self._halt(Cause.CAPACITY, reason)
        finally:
            if self._wait:
                self._wait.end = time.monotonic()
        if self._wait:
            self._wait.end = self._started
        return reply

    def _pause_s(self, state: tenacity.RetryCallState) -> float:
        error, retry = _error(state), self._meter.retry
        if not isinstance(error, _NoCapacity):
            return 0
        first_s = retry.first_pause_s
        jittered_s = tenacity.wait_random_exponential(first_s, _LONGEST_PAUSE_S, min=first_s / 2)(state)
        pause_s = max(jittered_s, (error.retry_after_s or 0) + jittered_s / 10)
        return max(0, min(pause_s, self._meter.wait_left_s))

    def _check_still_allowed(self) -> None:
        stopwatch = self._caller.stopwatch
        if self._meter.halt:
            raise Halted(self._meter.halt)
        if stopwatch is None or stopwatch.is_over or not self._is_wanted():
            raise Refusal("closed", "this token is no longer valid", 401)

    async def _ask(self) -> Reply:
        self._check_still_allowed()
        if self._hold:
            # Journalled first, so that a crash cannot lose a cost, and nothing is spent without a driver.
            with self._meter.clock.held_up():
                await self._meter.report()
            self._check_still_allowed()
        body = self._wire.outgoing(self._request.body, self._limit, self._provider.spec.is_vendor)
        self._started, self.is_at_provider = time.monotonic(), True
        try:
            reply = await self._provider.post(self._route, json.dumps(body).encode(), self._headers)
        except Unreached as error:
            self._record("rejected" if error.is_lasting else "unavailable", Reply(None), str(error))
            self._fail(Cause.ENDPOINT if error.is_lasting else Cause.CAPACITY, str(error))
        except asyncio.CancelledError:
            self._record_unfinished("abandoned", Reply(None), Answer({}), "its caller was ended")
            raise
        finally:
            self.is_at_provider = False
        if reply.status is not None and reply.status // 100 != 2:
            return self._turned_away(reply, reply.status)
        if self._hold is None and not reply.broke:
            return reply
        return self._accepted(reply)

    def _turned_away(self, reply: Reply, status: int) -> Reply:
        body = sse.json_object(reply.body) or {"message": reply.body[:1000].decode(errors="replace")}
        message = failures.message_of(body)
        # Many compatible servers have no token count, so its errors say nothing about the account.
        cause = self._classify(status, body) if self._hold or status in (429, 503, 529) else None
        detail = f"{status} {message}"
        self._record("unavailable" if cause == Cause.CAPACITY else "rejected", reply, detail)
        if cause:
            self._fail(cause, detail, reply.retry_after_s)
        if self._request.output_limit is None and _ABOUT_OUTPUT_LIMIT.search(message):
            self._lower_supplied_limit(message)
        self._caller.transcript.add_answer(self._number, "rejected", body)
        return reply

    def _lower_supplied_limit(self, message: str) -> None:
        if self._limit is None or self._limit < 2 * SMALL_OUTPUT_TOKENS:
            return
        named = [int(number) for number in re.findall(r"\d{4,9}", message) if int(number) < self._limit]
        self._limit = max(named, default=self._limit // 2)
        raise _LimitTooHigh

    def _accepted(self, reply: Reply) -> Reply:
        if reply.content_type == sse.CONTENT_TYPE or reply.body.startswith((b"event:", b"data:")):
            events = sse.parse(reply.body)
            answer = self._wire.assemble(events)
            replayed = self._wire.replay(events, self._request.body)
            reply = replace(reply, body=replayed, content_type=sse.CONTENT_TYPE)
        else:
            body = sse.json_object(reply.body) or {}
            answer = Answer(body, self._wire.answer_key in body, body if body.get("error") else None)
            if reply.content_type == "text/html" and not self._provider.answered_models:
                self._record("rejected", reply, "a web page")
                self._fail(Cause.ENDPOINT, "it answered with a web page; check base_url")
        if answer.is_whole and not answer.error:
            self._settle(reply, answer)
            return replace(reply, broke=None)
        detail = failures.message_of(answer.error or {}) or reply.broke or "the answer ended early"
        cause = self._classify(200, answer.error) if answer.error else Cause.CAPACITY
        self._record_unfinished("broken" if cause else "rejected", reply, answer, detail)
        if cause == Cause.CAPACITY and self._hold:
            self._check_allowance(detail)
        if cause:
            self._fail(cause, detail, reply.retry_after_s)
        self._caller.transcript.add_answer(self._number, "rejected", answer.body | {"error": answer.error})
        return reply

    def _settle(self, reply: Reply, answer: Answer) -> None:
        assert self._hold is not None
        caller, quote, price = self._caller, self._quote, self._quote.price
        usages = self._wire.usage(answer.body)
        if usages:
            dollars = add_up(map(price.cost, usages)) if price else None
            estimated = price is not None and not all(map(price.is_exact, usages))
        else:
            dollars, estimated = self._estimate(answer), True
        caller.account.charge(self._hold, dollars, is_turn=True)
        caller.was_cut_short = self._limit is not None and self._wire.hit_output_limit(answer.body)
        if self._limit and self._limit != self._hold.output_limit:
            caller.accepted_limits[self._request.model] = self._limit
            caller.was_cut_short = False
        seen = (
            usages[0] if usages else Usage(quote.input_tokens or 0, output=self._limit or quote.full_output)
        )
        self._sizer.learn(self._request, quote.size, seen, self._wire.stored_ids(answer.body), bool(usages))
        self._provider.answered_models.add(self._request.model)
        detail = None if usages else "the provider reported no usage"
        if dollars and self._hold.dollars and dollars > self._hold.dollars:
            detail = f"the provider billed more than the {show_dollars(self._hold.dollars)} reserved"
        billing = {"column": caller.role.value, "dollars": dollars, "estimated": estimated, "usage": usages}
        self._record("answered", reply, detail, **billing)
        self._caller.transcript.add_answer(self._number, "answered", answer.body)

    def _record_unfinished(self, outcome: Outcome, reply: Reply, answer: Answer, detail: str) -> None:
        if self._hold is None:
            self._record("unavailable", reply, detail)
            return
        dollars, column = self._estimate(answer), "retries"
        if outcome == "rejected":
            # The caller brought this about, so it must not use up the allowance and void its own try.
            self._caller.account.charge(self._hold, dollars, is_turn=False)
            column = self._caller.role.value
        self._record(outcome, reply, detail, column=column, dollars=dollars, estimated=True)

    def _estimate(self, answer: Answer) -> Decimal | None:
        seen_bytes = len(json.dumps(answer.body.get(self._wire.answer_key))) if answer.has_output else 0
        seconds = time.monotonic() - self._started
        return self._quote.estimate(self._limit, seconds, seen_bytes, self._wire.usage(answer.body))

    def _classify(self, status: int, body: sse.Json) -> Cause | None:
        return failures.classify(status, body, self._request.model in self._provider.answered_models)

    def _fail(self, cause: Cause, detail: str, retry_after_s: float | None = None) -> NoReturn:
        if cause != Cause.CAPACITY:
            words = _FAULT_WORDS[cause] + (f" {self._request.model}" if cause == Cause.MODEL else "")
            self._halt(cause, f"{words}: {detail}")
        self._wait = self._wait or self._meter.clock.begin_wait(self._started)
        self._meter.report()
        raise _NoCapacity(detail, retry_after_s)

    def _check_allowance(self, detail: str) -> None:
        allowance, used = self._meter.retry.dollars, self._meter.totals.spend["retries"]
        if allowance is not None and used and used >= allowance:
            words = f"broke calls until retry.dollars, {show_dollars(allowance)}, was used up"
            self._halt(Cause.CAPACITY, f"{words}: {detail}")

    def _halt(self, cause: Cause, words: str) -> NoReturn:
        name = self._provider.spec.name
        halt = Halt(cause, one_line(f"provider {name} {words}"), name, self._request.model)
        self._meter.stop(halt)
        raise Halted(halt)

    def _record(self, outcome: Outcome, reply: Reply, detail: str | None, **billing: Any) -> None:
        entry = Entry(
            call=self._number,
            role=self._caller.role,
            outcome=outcome,
            provider=self._provider.spec.name,
            model=self._request.model,
            status=reply.status,
            detail=detail and one_line(self._provider.redactor.text(detail)),
            seconds=round(time.monotonic() - self._started, 3),
            shortened_to=self._limit,
            simulated=reply.is_simulated,
            **billing,
        )
        self._meter.record(entry)


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
