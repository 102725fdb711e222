"""Ask a service, by HTTP GET."""

import re
from typing import Any

from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.senders import Endpoint
from oncebox_dispatcher.outbound.http_exchanges import prepare_exchange
from oncebox_dispatcher.outbound.http_requests import build_request
from oncebox_dispatcher.outbound.http_transports import Response, describe_status, reply_of
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.answers import most_listed
from oncebox_dispatcher.sources.base import Answer, Ask, Asker, NoAnswer

_NEXT_LINK = re.compile(r"""rel\s*=\s*["']?[^"',]*\bnext\b(?!"; results="false)""")
_NEXT_HEADERS = ("x-next-page", "x-next-cursor", "x-ms-continuation", "next-page", "next-range")


class HttpAsker(Asker):
    def _begin(self) -> Ask:
        return self._ask

    async def _ask(self, scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
        endpoint: Endpoint = self._source.http  # type: ignore[assignment]
        request = build_request(endpoint, scope, secrets)
        exchange = prepare_exchange(
            endpoint,
            request,
            scope,
            secrets,
            self._resources,
            self._source.timeout,
            with_proof=False,
        )
        response = await exchange()
        if not isinstance(response, Response):
            return NoAnswer(response.reason)
        # A proxy, or a route that has gone, answers 404 too, but not in JSON.
        if response.status == 404 and isinstance(reply_of(response).get("body"), dict | list):
            return Answer(None)
        if not 200 <= response.status < 300:
            return NoAnswer(f"It answered {describe_status(response, request.url)}")
        if not response.is_whole:
            return NoAnswer(f"It answered {response.status}, in part.")
        body = reply_of(response)["body"]
        # A proxy's or a login's page must not pass for an answer.
        if not isinstance(body, dict | list):
            return NoAnswer("Its answer is not JSON.")
        return Answer(body, _has_more(response, body))


def _has_more(response: Response, body: Any) -> bool:
    """Whether the status or the headers say so. A 202 has not finished looking."""
    headers = response.headers
    totals = [headers.get(name, "") for name in ("x-total-count", "x-total", "x-wp-total")]
    totals.append(headers.get("content-range", "").rpartition("/")[2])
    pages = [headers.get(name, "") for name in ("x-total-pages", "x-wp-totalpages")]
    return (
        response.status in (202, 206)
        or _NEXT_LINK.search(headers.get("link", "")) is not None
        or any(headers.get(name, "").strip() for name in _NEXT_HEADERS)
        or any(total.isdecimal() and int(total) > most_listed(body) for total in totals)
        or any(count.isdecimal() and int(count) > 1 for count in pages)
    )
