# What each provider's documentation says of repeats, replies and encoding.
# A kind's own keys win, and its own `replies` come first.

stripe:  # API v1
  repeat: {key_header: Idempotency-Key, remembered_for: 24h}
  http:
    form: "{{ payload }}"
    replies:
      # The key was first used with other parameters, so this answer is not about that call.
      - when: reply.status == 400 && reply.body.?error.type.orValue('') == 'idempotency_error'
        then: in_doubt
      # Stored under the key, so it speaks for every attempt.
      - {when: reply.status == 402, then: failed}
      # A stored 500 is replayed for ever, while Stripe may still complete the operation.
      - when: >-
          reply.status >= 500 && (reply.headers[?'stripe-should-retry'].orValue('') == 'false'
          || reply.headers[?'idempotent-replayed'].orValue('') == 'true')
        then: in_doubt
      - when: reply.status >= 400 && reply.status != 429 && reply.headers[?'stripe-should-retry'].orValue('') == 'true'
        then: unknown
      - when: >-
          reply.status == 200 && reply.body.?object.orValue('') in ['charge', 'refund']
          && reply.body.status == 'failed'
        then: failed
      # A repeat would only replay this answer, so a lookup or a person must see it through.
      - when: >-
          reply.status == 200 && reply.body.?object.orValue('') in ['charge', 'refund', 'payment_intent']
          && reply.body.status in ['pending', 'processing', 'requires_action', 'requires_confirmation',
          'requires_payment_method']
        then: in_doubt

paypal:  # Orders remembers for 6h, the shortest of its APIs.
  repeat: {key_header: PayPal-Request-Id, remembered_for: 6h}

resend:
  repeat: {key_header: Idempotency-Key, remembered_for: 24h}
  http:
    url: https://api.resend.com/emails
    replies:
      - when: reply.status == 409 && reply.body.?name.orValue('') == 'invalid_idempotent_request'
        then: in_doubt

sendgrid:
  repeat: at_most_once
  http:
    url: https://api.sendgrid.com/v3/mail/send
  result: {reference: "{{ reply.headers[?'x-message-id'].orValue('') }}"}

twilio:
  repeat: at_most_once
  http:
    form: "{{ payload }}"
    lists: repeated

slack:  # Errors come as 200 with ok: false.
  repeat: at_most_once
  http:
    url: https://slack.com/api/chat.postMessage
    replies:
      - {when: reply.status == 200 && reply.body.ok, then: done}
      # These may have partly succeeded.
      - when: >-
          reply.status == 200
          && reply.body.error in ['internal_error', 'fatal_error', 'request_timeout', 'service_unavailable']
        then: unknown
      - when: >-
          reply.status == 200
          && reply.body.error in ['ratelimited', 'rate_limited', 'invalid_auth', 'not_authed', 'token_expired']
        then: retry
      - {when: reply.status == 200, then: failed}
