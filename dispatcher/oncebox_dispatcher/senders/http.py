"""The `http` sender: make the request, and say what its reply means."""

from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from time import monotonic

from oncebox_core.catalog.expressions.language import ExpressionError
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.senders import Http
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outbound.headers import key_header_value
from oncebox_dispatcher.outbound.http_exchanges import Exchange, prepare_exchange, sign
from oncebox_dispatcher.outbound.http_requests import build_request
from oncebox_dispatcher.outbound.http_transports import Response, reply_of, text_of
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Refused, Unknown
from oncebox_dispatcher.senders.base import Call, Sender


class HttpSender(Sender):
    def __init__(self, kind: Kind, http: Http, resources: Resources) -> None:
        self._kind = kind
        self._http = http
        self._resources = resources

    def prepare(self, attempt: Attempt) -> Call:
        keyed, key = self._kind.keyed, attempt.provider_key
        fields = {keyed.key_field: key} if keyed and keyed.key_field else None
        payload = bytes(attempt.job.payload)
        request = build_request(self._http, attempt.scope, attempt.secrets, payload, fields)
        if keyed and keyed.key_header:
            request.headers[keyed.key_header] = key_header_value(keyed.key_header, key)
        if self._http.sign:
            sign(request, self._http.sign, attempt.scope, key, int(attempt.job.now.timestamp()))
        exchange = prepare_exchange(
            self._http,
            request,
            attempt.scope,
            attempt.secrets,
            self._resources,
            self._kind.timeout,
            fresh=self._kind.at_most_once,
            may_start=attempt.lease.is_surely_held,
        )
        return partial(self._send, attempt, exchange)

    async def _send(self, attempt: Attempt, exchange: Exchange) -> Outcome:
        response = await exchange()
        return self._judge(attempt, response) if isinstance(response, Response) else response

    def _judge(self, attempt: Attempt, response: Response) -> Outcome:
        reply = reply_of(response)
        said = f"The provider answered {response.status}."
        verdict, by_rule = None, False
        try:
            for rule in self._http.replies:
                if rule.when.holds(attempt.scope.plus(reply=reply)):
                    verdict, by_rule = rule.then, True
                    said += f" It matched `{rule.when.source}`."
                    break
        except ExpressionError as error:
            verdict, said = "unknown", f"{said} The rule {error}"
        if not response.is_whole and response.content:
            # Rules never saw this part of a body, but it is worth keeping.
            reply |= {"body": text_of(response), "truncated": True}
        match verdict or self._default_verdict(response.status):
            case "done":
                return Confirmed(reply)
            case "retry":
                return NotSent(said, reply, _retry_after(attempt, response))
            case "failed":
                return Refused(said, reply, ends_doubt=by_rule)
            case "in_doubt":
                return Unknown(said, reply, is_final=True)
            case _:
                return Unknown(said, reply, _retry_after(attempt, response))

    def _default_verdict(self, status: int) -> str:
        if 200 <= status < 300:
            return "done"
        if status in (401, 407, 408, 429):
            return "retry"
        if status == 409 and self._kind.keyed:  # The first call may still be running.
            return "unknown"
        return "failed" if 400 <= status < 500 else "unknown"


def _retry_after(attempt: Attempt, response: Response) -> float | None:
    asked = response.headers.get("retry-after", "").strip()
    if asked.isascii() and asked.isdigit():
        return float(asked[:12])
    until = _http_date(asked)
    # By the provider's clock, else the database's. This machine's may be wrong.
    now = _http_date(response.headers.get("date", "")) or (
        attempt.job.now + timedelta(seconds=monotonic() - attempt.lease.began)
    )
    return max(0, (until - now).total_seconds()) if until else None


def _http_date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
