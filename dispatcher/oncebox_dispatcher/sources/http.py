"""Ask a service, by HTTP GET."""

from typing import Any

from oncebox_core.catalog.expressions.language import Scope
from oncebox_core.catalog.model.senders import Endpoint
from oncebox_dispatcher.outbound.http_exchanges import prepare_exchange
from oncebox_dispatcher.outbound.http_requests import build_request
from oncebox_dispatcher.outbound.http_transports import Response, reply_of
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer, OneByOne


class HttpAsker(OneByOne):
    async def _ask_one(self, scope: Scope, secrets: Secrets) -> Any:
        endpoint: Endpoint = self._source.http  # type: ignore[assignment]
        request = build_request(endpoint, scope, secrets)
        exchange = prepare_exchange(
            endpoint, request, scope, secrets, self._resources, self._source.timeout
        )
        response = await exchange()
        if not isinstance(response, Response):
            return NoAnswer(response.reason)
        if response.status == 404:
            return None
        if not 200 <= response.status < 300:
            return NoAnswer(f"It answered {response.status}.")
        if not response.is_whole:
            return NoAnswer(f"It answered {response.status}, in part.")
        body = reply_of(response)["body"]
        # A proxy's or a login's page must not pass for an answer.
        return body if isinstance(body, dict | list) else NoAnswer("Its answer is not JSON.")
