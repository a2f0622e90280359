"""One call: reserve its worst case, ask until the provider has capacity, settle."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any, NoReturn, TypeVar

import tenacity

from orchestrator.gateway import failures, sse
from orchestrator.gateway.account import Hold
from orchestrator.gateway.capacity import NoCapacity, until_capacity
from orchestrator.gateway.failures import Cause, Halt, Halted
from orchestrator.gateway.ledger import Entry, Outcome, add_up
from orchestrator.gateway.meter import Caller, Meter
from orchestrator.gateway.prices import Usage
from orchestrator.gateway.provider import Reply, Unreached
from orchestrator.gateway.quote import Quote, lower_limit
from orchestrator.gateway.replies import ReplyCache
from orchestrator.gateway.wires.base import Answer, Refusal, Request, Wire, tokens
from orchestrator.units import one_line, show_dollars, show_duration

Result = TypeVar("Result")

_COUNT_ERRORS = 3  # from a server that has never counted, before it is taken to be unable
_FAULT_WORDS = {
    Cause.KEY: "does not accept the key",
    Cause.BILLING: "says that the account is out of money",
    Cause.MODEL: "does not know the model",
    Cause.ENDPOINT: "cannot be used as configured (check base_url, proxy and ca_file)",
}


class _AskAgain(Exception):
    """At once: the provider rejected an output limit that the gateway supplied, and that is now mended."""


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
        self.replies: ReplyCache | None = None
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
        self._count_errors = 0

    async def generate(self) -> Reply:
        """Raises Refusal or Halted."""
        account, quote = self._caller.account, self._quote
        self._check_still_allowed()
        if self.replies and (kept := self.replies.find(self._key(self.replies))):
            return self._answer_again(kept)
        self._hold = hold = await account.reserve(quote, self._count)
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
        return await self._with_capacity(self._ask)

    def _key(self, replies: ReplyCache) -> str:
        provider = self._caller.access.provider
        return replies.key(provider.name, provider.base_url, self._route, self._headers, self._request.body)

    def _answer_again(self, kept: Reply) -> Reply:
        caller, self._started = self._caller, time.monotonic()
        reply, answer = self._read(kept)
        caller.transcript.add_request(self._number, caller.role, self._wire, self._request)
        caller.transcript.add_answer(self._number, "answered", answer.body)
        self._learn(answer)
        self._record("cached", reply, None, column=caller.role.value, dollars=Decimal(0))
        self._meter.report()
        return reply

    async def _with_capacity(self, ask: Callable[[], Awaitable[Result]]) -> Result:
        try:
            return await until_capacity(self._meter, ask)
        except NoCapacity as error:
            waited = show_duration(self._meter.clock.capacity_wait_s)
            self._halt(Cause.CAPACITY, f"had no capacity after {waited}: {error}")

    async def _count(self) -> None:
        """An outage here must not pass for a cap, so it is waited out like any other."""
        self._quote.was_counted = True
        await self._with_capacity(self._ask_count)

    async def _ask_count(self) -> None:
        self._check_still_allowed()
        route, body = self._quote.count_query()
        known, key = self._provider.can_count, (route, self._request.model)
        if known.get(key) is False:
            return
        reply = await self._post(route, body)
        if reply.status == 200 and (count := tokens(sse.json_object(reply.body), "input_tokens")):
            known[key] = True
            self._quote.take_count(count)
        elif reply.status in (404, 405, 501):
            known.setdefault(key, False)
        elif reply.broke or self._classify(reply, _error_body(reply)) == Cause.CAPACITY:
            self._count_errors += reply.status == 500 and key not in known
            if self._count_errors < _COUNT_ERRORS or self._provider.spec.is_vendor:
                self._record("unavailable", reply, detail := f"{reply.status} from its token count")
                self._fail(Cause.CAPACITY, detail, reply.retry_after_s)

    async def _post(self, route: str, body: sse.Json) -> Reply:
        self._started = time.monotonic()
        try:
            return await self._provider.post(route, sse.to_bytes(body), self._headers)
        except Unreached as error:
            self._record("rejected" if error.is_lasting else "unavailable", Reply(None), str(error))
            self._fail(Cause.ENDPOINT if error.is_lasting else Cause.CAPACITY, str(error))

    def _check_still_allowed(self) -> None:
        stopwatch = self._caller.stopwatch
        if self._meter.halt:
            raise Halted(self._meter.halt)
        if stopwatch is None or stopwatch.is_over or not self._is_wanted():
            raise Refusal("closed", "this token is no longer valid", 401)

    @tenacity.retry(retry=tenacity.retry_if_exception_type(_AskAgain))  # each round lowers the limit
    async def _ask(self) -> Reply:
        self._check_still_allowed()
        if self._hold:
            # Journalled first, so that a crash cannot lose a cost, and nothing is spent without a driver.
            with self._meter.clock.held_up():
                await self._meter.report()
            self._check_still_allowed()
        is_vendor = (
            self._provider.spec.is_vendor or self._request.model in self._provider.models_without_max_tokens
        )
        self.is_at_provider = True
        try:
            reply = await self._post(
                self._route, self._wire.outgoing(self._request.body, self._limit, is_vendor)
            )
        except asyncio.CancelledError:
            self._record_unfinished("abandoned", Reply(None), Answer({}), "its caller was ended")
            raise
        finally:
            self.is_at_provider = False
        if reply.status is not None and reply.status // 100 != 2:
            return self._turned_away(reply)
        if self._hold is None and not reply.broke:
            return reply
        return self._accepted(reply)

    def _turned_away(self, reply: Reply) -> Reply:
        body = _error_body(reply)
        message, cause = failures.message_of(body), self._classify(reply, body)
        if self._hold is None and reply.status not in (429, 503, 529):
            cause = None  # many servers have no token count, so its errors say nothing about the account
        detail = f"{reply.status} {message}"
        self._record("unavailable" if cause == Cause.CAPACITY else "rejected", reply, detail)
        if cause:
            self._fail(cause, detail, reply.retry_after_s)
        if self._limit and failures.ABOUT_OUTPUT_LIMIT.search(message):
            self._mend_limit(self._limit, message)
        self._caller.transcript.add_answer(self._number, "rejected", body)
        return reply

    def _mend_limit(self, limit: int, message: str) -> None:
        model, without = self._request.model, self._provider.models_without_max_tokens
        if re.search("unsupported|not supported", message, re.IGNORECASE):
            if model not in without and "max_tokens" not in self._request.body:
                without.add(model)
                raise _AskAgain
        elif self._request.output_limit is None and (lower := lower_limit(limit, message)):
            self._limit = lower
            if "context" not in message:  # else it depends on this request's input
                self._caller.accepted_limits[model] = lower
            raise _AskAgain

    def _read(self, reply: Reply) -> tuple[Reply, Answer]:
        """What to send on, and what it says."""
        if reply.content_type == sse.CONTENT_TYPE or reply.body.startswith((b"event:", b"data:")):
            events = sse.parse(reply.body)
            answer = self._wire.assemble(events)
            replayed = self._wire.replay(events, self._request.body)
            return replace(reply, body=replayed, content_type=sse.CONTENT_TYPE), answer
        body = sse.json_object(reply.body) or {}
        return reply, Answer(body, self._wire.answer_key in body)

    def _accepted(self, received: Reply) -> Reply:
        reply, answer = self._read(received)
        if reply.content_type == "text/html" and not self._provider.answered_models:
            self._record("rejected", reply, "a web page")
            self._fail(Cause.ENDPOINT, "it answered with a web page")
        answer = replace(answer, error=answer.error or self._wire.failure(answer.body))
        if answer.is_whole and not answer.error:
            self._settle(reply, answer)
            if self.replies and not self._wire.hit_output_limit(answer.body):
                self.replies.keep(self._key(self.replies), received)
            return replace(reply, broke=None)
        detail = failures.message_of(answer.error or {}) or reply.broke or "the answer ended early"
        cause = self._classify(replace(reply, status=200), answer.error) if answer.error else Cause.CAPACITY
        self._record_unfinished("broken" if cause else "rejected", reply, answer, detail)
        if cause == Cause.CAPACITY and self._hold and self._meter.is_allowance_used_up:
            allowance = show_dollars(self._meter.retry.dollars)
            self._halt(cause, f"broke calls until retry.dollars, {allowance}, was used up: {detail}")
        if cause == Cause.CAPACITY:
            raise NoCapacity(
                detail, self._started, reply.retry_after_s, was_answering=reply.status is not None
            )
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
        is_short_of_money = (
            self._limit is not None and self._limit == self._hold.output_limit != quote.harmless_limit
        )
        caller.was_cut_short = is_short_of_money and self._wire.hit_output_limit(answer.body)
        self._learn(answer)
        self._provider.answered_models.add(self._request.model)
        detail = None if usages else "the provider reported no usage"
        if dollars and self._hold.dollars and dollars > self._hold.dollars:
            detail = f"the provider billed more than the {show_dollars(self._hold.dollars)} reserved"
        billing = {"column": caller.role.value, "dollars": dollars, "estimated": estimated, "usage": usages}
        self._record("answered", reply, detail, **billing)
        self._caller.transcript.add_answer(self._number, "answered", answer.body)

    def _learn(self, answer: Answer) -> None:
        quote, usages = self._quote, self._wire.usage(answer.body)
        seen = (
            usages[0] if usages else Usage(quote.input_tokens or 0, output=self._limit or quote.full_output)
        )
        self._sizer.learn(self._request, quote.size, seen, self._wire.stored_ids(answer.body), bool(usages))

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

    def _classify(self, reply: Reply, body: sse.Json) -> Cause | None:
        has_answered = self._request.model in self._provider.answered_models
        cause = failures.classify(reply.status or 500, body, has_answered)
        if cause is None and reply.status in (403, 404) and self._wire.name == self._provider.spec.wire:
            if not has_answered:
                return Cause.ENDPOINT if reply.status == 404 and not self._request.pieces[0].ids else None
            if reply.status == 404 and sse.json_object(reply.body) is None:
                return Cause.CAPACITY  # a load balancer, while the server behind it is replaced
        return cause

    def _fail(self, cause: Cause, detail: str, retry_after_s: float | None = None) -> NoReturn:
        if cause != Cause.CAPACITY:
            words = _FAULT_WORDS[cause] + (f" {self._request.model}" if cause == Cause.MODEL else "")
            self._halt(cause, f"{words}: {detail}")
        raise NoCapacity(detail, self._started, retry_after_s)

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


def _error_body(reply: Reply) -> sse.Json:
    return sse.json_object(reply.body) or {"message": reply.body[:1000].decode(errors="replace")}
