"""The `http` sender: make the request, and say what its reply means."""

from datetime import timedelta
from functools import partial
from time import monotonic

from oncebox.shared.outcomes import Confirmed, NotSent, Outcome, Pending, Refused, Unknown
from oncebox.shared.replies import error_mark
from oncebox_core.catalog import Http, Kind
from oncebox_dispatcher.outbound import Exchange, Resources, prepare_exchange, sign
from oncebox_dispatcher.outbound.http import (
    Response,
    asked_wait,
    describe_status,
    reply_of,
    text_of,
)
from oncebox_dispatcher.outbound.requests import build_request, key_header_value
from oncebox_dispatcher.senders.base import Attempt, Call, Sender, marked_as_error, ruling

_BUSY_SECONDS = 0.05


class HttpSender(Sender):
    def __init__(self, kind: Kind, http: Http, resources: Resources) -> None:
        self._kind = kind
        self._http = http
        self._resources = resources
        self._last_answer = ("", 0.0)  # These are a host, and when it answered.

    def prepare(self, attempt: Attempt) -> Call:
        keyed, key = self._kind.keyed, attempt.provider_key
        fields = {keyed.key_field: key} if keyed and keyed.key_field else None
        request = build_request(self._http, attempt.scope, attempt.secrets, attempt.payload, fields)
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
            with_proof=self._kind.at_most_once or not self._is_busy(request.url),
            may_start=attempt.lease.is_surely_held,
        )
        return partial(self._send, attempt, exchange, request.url)

    async def _send(self, attempt: Attempt, exchange: Exchange, url: str) -> Outcome:
        response = await exchange()
        if not isinstance(response, Response):
            self._last_answer = ("", 0)
            return response
        self._last_answer = (_host_of(url), monotonic())
        return self._judge(attempt, response, url)

    def _is_busy(self, url: str) -> bool:
        """Whether this host has just answered. Its connections are then reused, and prove nothing."""
        host, at = self._last_answer
        return host == _host_of(url) and monotonic() - at < _BUSY_SECONDS

    def _judge(self, attempt: Attempt, response: Response, url: str) -> Outcome:
        reply, status = reply_of(response), response.status
        verdict, why = ruling(self._http.replies, attempt.scope, reply)
        if not response.is_whole and response.content:
            # Rules never saw this part of a body, but it is worth keeping.
            reply |= {"body": text_of(response), "truncated": True}
        if verdict is None and 200 <= status < 300:
            if mark := error_mark(reply.get("body"), attempt.scope.values["payload"]):
                return marked_as_error(mark, reply)
            verdict = "accepted" if status == 202 and self._kind.accepted else "done"
        if verdict == "done":
            return Confirmed(reply)
        if verdict == "accepted":
            return Pending(reply)
        said = f"The provider answered {describe_status(response, url)}{why}"
        # This is the database's clock, since this machine's may be wrong.
        now = attempt.job.now + timedelta(seconds=monotonic() - attempt.lease.began)
        wait = asked_wait(status, response.headers, reply.get("body"), now)
        match verdict or self._default_verdict(response, wait):
            case "retry":
                return NotSent(said, reply, wait)
            case "failed":
                return Refused(said, reply, ends_doubt=verdict is not None)
            case "in_doubt":
                return Unknown(said, reply, is_final=True, is_outage=status >= 500)
            case _:
                # Without a key, each further call would leave one more effect in doubt.
                is_outage = status >= 500 or self._kind.at_most_once
                return Unknown(said, reply, wait, is_outage=is_outage)

    def _default_verdict(self, response: Response, wait: float | None) -> str:
        status = response.status
        if status in (401, 407, 408, 429) or (
            status == 403 and "www-authenticate" in response.headers
        ):
            return "retry"
        if status == 409 and self._kind.keyed:  # The first call may still be running.
            return "unknown"
        if 400 <= status < 500:  # A refusal with a time to retry is temporary.
            return "failed" if wait is None else "retry"
        return "unknown"


def _host_of(url: str) -> str:
    return url.split("/", 3)[2]
