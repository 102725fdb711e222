"""A client of the HTTP API, for agents with no access to the database."""

import hashlib
import json
import random
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from oncebox._base import BaseOutbox, EffectRef, effect_id
from oncebox.errors import InvalidInput, NotFound, Unavailable
from oncebox.shared import models, problems, recording, tracing
from oncebox.shared.claims import Claim, ClaimTerms, Ending
from oncebox.shared.jsontext import encode, loads
from oncebox.shared.limits import checked_json, checked_name
from oncebox.shared.models import DEFAULT_DECISION, Amendment, Decision, Effect, Key, Receipt
from oncebox.shared.recording import Heard, IntentLike, PlannedCall, PlanVerdict
from oncebox.shared.tenants import checked_tenant, plain_key

T = TypeVar("T")
_PASSING = frozenset({408, 429, 500, 502, 503, 504})
_LONGEST_PAUSE_SECONDS = 10


class Client(BaseOutbox):
    """Every request is safe to repeat, so each is tried up to `tries` times.

    When a reply is lost, the repeat finds the effect recorded and says `duplicate`. A model's call
    carries an id, so its repeat gets the first answer.
    """

    def __init__(self, url: str, token: str, *, timeout: float = 30.0, tries: int = 6) -> None:
        if not re.fullmatch(r"[\w-]+", token.strip(), re.ASCII):
            raise InvalidInput("That is not a token. Make one with `oncebox token create`.")
        if not url.startswith(("http://", "https://")):
            raise InvalidInput("The URL must start with http:// or https://.")
        headers = {"Authorization": f"Bearer {token.strip()}", "Content-Type": "application/json"}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        self._tries = tries
        self._address = f"{url} {hashlib.sha256(token.encode()).hexdigest()}"

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def record(
        self,
        kind: str,
        key: Key,
        payload: Mapping[str, Any],
        *,
        run: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
        wait: float = 0,
        tenant: Key | None = None,
    ) -> Receipt:
        """Record one effect, and wait up to `wait` seconds for its result."""
        return self.commit_and_wait(models.Intent(kind, payload, key, run, run_at, tenant), wait)

    def commit(self, intent: models.Intent) -> Receipt:
        (entry,) = recording.to_entries([intent], keyed=True)
        self._event(entry.key or "", None)
        headers = {"Idempotency-Key": json.dumps(entry.key, ensure_ascii=False).encode()}
        if entry.run:
            if entry.run.get("execution") is not None:
                entry.run.setdefault("retry_id", models.fresh_id())
            headers["X-Agent-Claims"] = json.dumps(entry.run, default=float).encode()
        return self._request(
            Receipt,
            "POST",
            f"/v1/tools/{quote(entry.kind, safe='')}",
            entry.tenant,
            content=encode(entry.payload),
            headers=headers,
            params={"run_at": entry.run_at.isoformat()} if entry.run_at else None,
        )

    def decide(
        self,
        key: Key,
        effects: Iterable[IntentLike],
        name: str = DEFAULT_DECISION,
        *,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
    ) -> Decision:
        body = {"key": checked_name("key", key), "name": name, "run": recording.checked_run(run)}
        content = encode(body | {"effects": recording.to_entries(effects, keyed=False)})
        return self._request(Decision, "POST", "/v1/decisions", tenant, content=content)

    def decision(
        self, key: Key, name: str = DEFAULT_DECISION, *, tenant: Key | None = None
    ) -> Decision | None:
        identity = {"key": checked_name("key", key), "name": name}
        try:
            return self._request(Decision, "GET", "/v1/decisions", tenant, params=identity)
        except NotFound:
            return None

    def get(
        self,
        effect: EffectRef | None = None,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect | None:
        if isinstance(effect, Receipt | Effect):
            if checked_tenant(tenant) not in (None, effect.tenant):
                return None
            same = self.get(effect.id, tenant=effect.tenant)
            if same and (same.kind, same.idempotency_key) == (effect.kind, effect.idempotency_key):
                return same
            # After a failover, its id may have been given to another effect.
            plain = plain_key(effect.tenant, effect.idempotency_key)
            return self.get(kind=effect.kind, key=plain, tenant=effect.tenant)
        try:
            if effect is not None:
                return self._request(Effect, "GET", f"/v1/effects/{effect_id(effect)}", tenant)
            wanted = {"key": checked_name("key", key)}
            return self._request(Effect, "GET", _tool_path(kind, "effect"), tenant, params=wanted)
        except NotFound:
            return None

    def effects(
        self, *, conversation: Key, kind: str | None = None, tenant: Key | None = None
    ) -> list[Effect]:
        wanted = {"conversation": checked_name("conversation", conversation), "limit": "1000"}
        wanted |= {} if kind is None else {"kind": checked_name("kind", kind)}
        page = self._request(_Effects, "GET", "/v1/effects", tenant, params=wanted)
        found = page.effects
        while page.has_more:
            page = self._request(
                _Effects, "GET", "/v1/effects", tenant, params=wanted | {"cursor": page.cursor}
            )
            found += page.effects
        return sorted(found, key=lambda effect: effect.id)

    def cancel(self, kind: str, key: Key, *, tenant: Key | None = None) -> Amendment:
        return self._amend("cancel", kind, tenant, key=checked_name("key", key))

    def reschedule(
        self, kind: str, key: Key, run_at: datetime, *, tenant: Key | None = None
    ) -> Amendment:
        moment = recording.checked_run_at(run_at)
        return self._amend("reschedule", kind, tenant, key=checked_name("key", key), run_at=moment)

    def settle(
        self,
        kind: str,
        reference: Key | None,
        outcome: models.ReportedOutcome,
        *,
        result: Any = None,
        provider_key: Key | None = None,
        reason: str | None = None,
        tenant: Key | None = None,
        occurred_at: datetime | None = None,
    ) -> models.Settled:
        """Pass on a provider's report. The token needs the role `reporter`."""
        body = {"reference": reference, "provider_key": provider_key, "outcome": outcome}
        body |= {"occurred_at": occurred_at.isoformat()} if occurred_at else {}
        content = encode(checked_json("report", body | {"result": result, "reason": reason}))
        path = f"/v1/kinds/{quote(checked_name('kind', kind), safe='')}/settle"
        return self._request(Heard, "POST", path, tenant, content=content).outcome

    def _amend(self, verb: str, kind: str, tenant: Key | None, **body: Any) -> Amendment:
        path = _tool_path(kind, verb)
        return self._request(_Amended, "POST", path, tenant, content=encode(body)).outcome

    def note(self, run_id: Key, *, tenant: Key | None = None, **note: Any) -> None:
        path = f"/v1/runs/{quote(checked_name('run id', run_id), safe='')}/notes"
        self._request(object, "POST", path, tenant, content=encode(checked_json("note", note)))

    def kinds(self) -> list[models.KindInfo]:
        return self._request(_Tools, "GET", "/v1/tools").tools

    @property
    def address(self) -> str:
        return self._address

    def guarded_kinds(self) -> list[models.KindInfo]:
        return self._request(_Tools, "GET", "/v1/guards").tools

    def declare(self, kind: str, keys: dict[str, Any]) -> models.KindInfo:
        return self._request(models.KindInfo, "PUT", _guard_path(kind), content=encode(keys))

    def claim(self, intent: models.Intent, terms: ClaimTerms) -> Claim:
        entry = recording.to_entry(intent, keyed=True)
        body = {"key": entry.key, "payload": entry.payload, "run": entry.run}
        content, path = encode(body | models.as_dict(terms)), f"{_guard_path(entry.kind)}/claim"
        return self._request(Claim, "POST", path, entry.tenant, content=content)

    def renew(self, leases: list[str], seconds: float) -> list[str]:
        content = encode({"leases": leases, "seconds": seconds})
        return self._request(dict[str, list[str]], "POST", "/v1/attempts/renew", content=content)[
            "held"
        ]

    def end_attempt(self, lease: str, ending: Ending) -> str:
        content = encode({"lease": lease} | models.as_dict(ending))
        return self._request(dict[str, str], "POST", "/v1/attempts/settle", content=content)[
            "state"
        ]

    def _event(self, key: Key, run: Mapping[str, Any] | None) -> str:
        event = super()._event(key, run)
        if re.search(r"[\0-\x1f\x7f]", event):
            raise InvalidInput("A key with a control character cannot travel in a header.")
        return event

    def _judge_planned(
        self, kind: str, payload: dict[str, Any], earlier: list[PlannedCall], run: Mapping[str, Any]
    ) -> PlanVerdict:
        content = encode({"payload": payload, "earlier": earlier, "run": run})
        return self._request(PlanVerdict, "POST", _tool_path(kind, "plan"), content=content)

    def _decide_plan(
        self,
        session: Any,
        key: str,
        effects: list[models.Intent],
        name: str,
        run: dict[str, Any] | None,
        tenant: str | None,
    ) -> Decision:
        if session is not None:
            raise InvalidInput("Over HTTP a plan commits by itself. Call record() with no session.")
        return self.decide(key, effects, name, run=run, tenant=tenant)

    def _request(
        self, shape: type[T], method: str, path: str, tenant: Key | None = None, **options: Any
    ) -> T:
        more = {"traceparent": tracing.traceparent(), "X-Oncebox-Tenant": checked_tenant(tenant)}
        options["headers"] = options.get("headers", {}) | {n: v for n, v in more.items() if v}
        for tried in range(1, self._tries + 1):
            pause = 0.1 * 2**tried * random.uniform(0.5, 1)
            try:
                response = self._http.request(method, path, **options)
            except httpx.TransportError as error:
                failure = type(error).__name__
            else:
                if response.status_code not in _PASSING:
                    return _answer(shape, response)
                failure = f"status {response.status_code}"
                asked = re.fullmatch(r"[0-9]+(\.[0-9]+)?", response.headers.get("Retry-After", ""))
                pause = max(pause, float(asked[0]) if asked else 0)
            if tried < self._tries:
                self._sleep(min(pause, _LONGEST_PAUSE_SECONDS))
        raise Unavailable(
            f"Oncebox did not answer in {self._tries} tries ({failure}). The call may have been "
            "recorded. Repeat it later under the same key."
        )


class _Effects(msgspec.Struct):
    effects: list[Effect]
    cursor: str
    has_more: bool


class _Amended(msgspec.Struct):
    outcome: Amendment


class _Tools(msgspec.Struct):
    tools: list[models.KindInfo]


def _tool_path(kind: str | None, verb: str) -> str:
    return f"/v1/tools/{quote(checked_name('kind', kind), safe='')}/{verb}"


def _guard_path(kind: str) -> str:
    return f"/v1/guards/{quote(checked_name('kind', kind), safe='')}"


def _answer(shape: type[T], response: httpx.Response) -> T:
    media_type = response.headers.get("Content-Type", "")
    if media_type.startswith(problems.MEDIA_TYPE):
        raise problems.to_error(loads(response.content))
    if response.status_code == 204:
        return msgspec.convert(None, shape)
    if not (response.is_success and media_type.startswith("application/json")):
        raise Unavailable(f"Status {response.status_code} is not Oncebox's answer. Check the URL.")
    return msgspec.convert(loads(response.content), shape)
