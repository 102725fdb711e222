"""Check a webhook's signature, by Standard Webhooks, by Stripe's scheme, or as a plain HMAC of its body."""

import base64
import hmac
import re
import time
from dataclasses import dataclass

from starlette.datastructures import Headers

from oncebox.errors import Unauthenticated
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.later import Verification
from oncebox_dispatcher.outbound.http_exchanges import signature
from oncebox_dispatcher.outcomes import Hold

_TOLERANCE_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Signed:
    """What a request's headers claim. Reading it needs neither the body nor a secret."""

    message_id: str
    timestamp: str
    signatures: list[str]

    @classmethod
    def read(cls, verify: Verification, headers: Headers) -> "Signed":
        if verify.hmac:
            if not (given := headers.get(verify.hmac.header, "").strip()):
                raise Unauthenticated(
                    f"The webhook is not signed. It needs the header {verify.hmac.header}."
                )
            return cls("", "", [re.sub(r"^(sha\d+|v\d)=", "", given)])
        if verify.stripe:
            parts = [part.strip() for part in headers.get("stripe-signature", "").split(",")]
            timestamp = next((part[2:] for part in parts if part.startswith("t=")), "")
            signed = cls("-", timestamp, [part for part in parts if part.startswith("v1=")])
            needed = "a Stripe-Signature header with t and v1"
        else:
            message_id, timestamp, listed = (
                headers.get(f"webhook-{name}") or headers.get(f"svix-{name}", "")
                for name in ("id", "timestamp", "signature")
            )
            signed = cls(message_id, timestamp, listed.split())
            needed = "the headers webhook-id, webhook-timestamp and webhook-signature"
        if not (signed.message_id and signed.signatures and re.fullmatch("[0-9]{1,12}", timestamp)):
            raise Unauthenticated(f"The webhook is not signed. It needs {needed}.")
        if abs(time.time() - int(timestamp)) > _TOLERANCE_SECONDS:
            raise Unauthenticated(
                "The signature's time is more than five minutes from now. Sign it afresh, and "
                "check both clocks."
            )
        return signed

    def require_genuine(self, verify: Verification, scope: Scope, body: bytes) -> None:
        right = [
            signature(each, scope, self.message_id, self.timestamp, body)
            for each in verify.standard_webhooks
        ]
        for each in verify.stripe:
            signed = f"{self.timestamp}.".encode() + body
            right.append("v1=" + hmac.digest(_key(each, scope), signed, "sha256").hex())
        if plain := verify.hmac:
            for digest in (
                hmac.digest(_key(each, scope), body, plain.algorithm) for each in plain.secret
            ):
                right += [digest.hex(), digest.hex().upper(), base64.b64encode(digest).decode()]
        if not any(
            hmac.compare_digest(a.encode(), b.encode()) for a in right for b in self.signatures
        ):
            raise NotGenuine()


def _key(secret: Template, scope: Scope) -> bytes:
    if not (key := secret.text(scope).encode()):
        raise Hold(f"{secret.source} is empty.")
    return key


class NotGenuine(Unauthenticated):
    def __init__(self) -> None:
        super().__init__(
            "The signature does not match. Check the secret and the address, and that no proxy "
            "changes the body."
        )
