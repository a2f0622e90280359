"""Turns a sweep file's providers and prices into what the gateway is told."""

from __future__ import annotations

import os
import ssl
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal

from orchestrator.config.source import Key, Source, suggest
from orchestrator.config.sweep_file import (
    AccessSection,
    PriceSection,
    ProviderSection,
    RatesSection,
    SweepFile,
    TierSection,
    check_header_value,
    check_url,
)
from orchestrator.errors import BadInput
from orchestrator.gateway.prices import STANDARD, Price, Rates
from orchestrator.gateway.settings import VENDOR_URLS, Access, ProviderSpec

_MADE_UP_PRICE = Price({STANDARD: (Rates(Decimal(2), Decimal(10)),)}, "made up, for the rehearsal")


class Providers:
    def __init__(self, sweep: SweepFile, source: Source, rehearse: bool) -> None:
        self._sections, self._source, self._rehearse = sweep.providers, source, rehearse
        self._specs = {name: self._spec(name, section) for name, section in sweep.providers.items()}
        self.in_use: dict[str, ProviderSpec] = {}

    @property
    def declared(self) -> tuple[ProviderSpec, ...]:
        return tuple(self._specs.values())

    @property
    def secret_variables(self) -> set[str]:
        return {name for spec in self._specs.values() for name in spec.secret_variables}

    def access(self, section: AccessSection, key: Key) -> Access:
        if section.provider is None or section.model is None:
            missing = "provider" if section.provider is None else "model"
            raise self._source.error((*key, missing), "is required. Add it")
        if section.provider not in self._specs:
            message = (
                f"`{section.provider}` is not under `providers`. {suggest(section.provider, self._specs)}"
            )
            raise self._source.error((*key, "provider"), message)
        spec = self._specs[section.provider]
        prices = {section.model: self._price(spec, section.model, section.price)}
        for other in section.other_models:
            prices.setdefault(other.model, self._price(spec, other.model, other.price))
        if self._rehearse:  # at the real prices, so that it meets the caps as the real sweep would
            spec = ProviderSpec(
                spec.name,
                spec.api,
                "",
                spec.wire,
                allow_fields=spec.allow_fields,
                concurrency=spec.concurrency,
                is_rehearsal=True,
            )
        self.in_use[spec.name] = spec
        return Access(spec, prices, section.max_output_tokens)

    def environment_problems(
        self, environ: Mapping[str, str], names: Iterable[str] | None = None
    ) -> Iterator[BadInput]:
        for spec in (self.in_use[name] for name in names or self.in_use):
            fields: dict[Key, str | None] = {
                ("api_key_env",): spec.api_key_env,
                ("proxy_env",): spec.proxy_env,
            }
            fields |= {("headers_env", header): name for header, name in spec.headers_env.items()}
            for field, name in fields.items():
                if name and (problem := problem_with_variable(name, environ, is_url=name == spec.proxy_env)):
                    fix = "" if environ.get(name, "").strip() else ". Export it, and run the command again"
                    yield self._source.error(("providers", spec.name, *field), problem + fix)

    def _spec(self, name: str, section: ProviderSection) -> ProviderSpec:
        def error(field: str, message: str) -> BadInput:
            return self._source.error(("providers", name, field), message)

        if section.rehearsal:
            for field in sorted(section.model_fields_set - {"api", "rehearsal", "wire", "concurrency"}):
                raise error(field, "does not apply to a rehearsal. Remove it")
        if section.wire and section.api != "openai":
            raise error("wire", "applies only to `api: openai`. Remove it")
        if section.proxy and section.proxy_env:
            raise error("proxy_env", "cannot be set beside `proxy`. Keep one")
        if section.price_list:
            from orchestrator.gateway.price_list import seller_ids

            if section.price_list not in seller_ids():
                raise error("price_list", f"is not known. {suggest(section.price_list, seller_ids())}")
        base_url = "" if section.rehearsal else section.base_url or VENDOR_URLS[section.api]
        if section.api == "anthropic" and base_url.rstrip("/").endswith("/v1"):
            raise error("base_url", "must not end in /v1, which Anthropic's API adds itself. Remove that")
        ca_file = (self._source.path.parent / section.ca_file).absolute() if section.ca_file else None
        if ca_file and os.path.exists(ca_file) and not ca_file.is_file():
            raise error("ca_file", f"{ca_file} is not a file")
        try:
            if ca_file:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
        except OSError as cause:
            raise error("ca_file", f"{ca_file} must be a PEM certificate: {cause.strerror}") from None
        is_vendor = base_url.rstrip("/") == VENDOR_URLS[section.api]
        if is_vendor and not section.api_key_env and not section.headers_env:
            raise error("api_key_env", f"is required. Add it, as in {section.api.upper()}_API_KEY")
        default_wire = "messages" if section.api == "anthropic" else "responses" if is_vendor else "chat"
        return ProviderSpec(
            name=name,
            base_url=base_url,
            wire=section.wire or default_wire,
            ca_file=ca_file,
            timeout_s=section.timeout,
            allow_fields=tuple(section.allow_fields),
            is_rehearsal=section.rehearsal,
            **section.model_dump(include=_TAKEN_AS_WRITTEN),
        )

    def _price(self, spec: ProviderSpec, model: str, written: PriceSection | None) -> Price | None:
        if written:
            tiers = {name: _bands(tier) for name, tier in {**written.tiers, STANDARD: written}.items()}
            return Price(tiers, "the sweep file")
        if spec.is_rehearsal:
            return _MADE_UP_PRICE
        # Imported here: the list takes a while to load.
        from orchestrator.gateway.price_list import listed_price, seller_at

        return listed_price(
            model, self._sections[spec.name].price_list or seller_at(spec.base_url) or spec.api
        )


_TAKEN_AS_WRITTEN = {
    *("api", "api_key_env", "api_key_header", "headers", "headers_env", "proxy", "proxy_env", "concurrency")
}


def _bands(tier: TierSection) -> tuple[Rates, ...]:
    def rates(section: RatesSection, above_tokens: int) -> Rates:
        return Rates(
            **{name: getattr(section, name) for name in RatesSection.model_fields}, above_tokens=above_tokens
        )

    long = tier.long_context
    return (rates(tier, 0), *([rates(long, long.above_tokens)] if long else []))


def problem_with_variable(name: str, environ: Mapping[str, str], is_url: bool) -> str | None:
    value = environ.get(name, "").strip()
    if not value:
        # A name in mixed case may be a key, pasted in by mistake.
        shown = name if name.isupper() or len(name) < 20 else "the variable that it names"
        return f"{shown} is not set"
    try:
        (check_url if is_url else check_header_value)(value)
    except ValueError as error:
        return f"the value of {name} {error}"
    return None
