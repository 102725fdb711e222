# What each provider's documentation says of repeats, replies and encoding.
# A kind's own keys win, and its own `replies` come first.
# A rule with `unless_url` is left out for a kind whose URL matches that.
# `accepted`, and the rules that lead to it, are only for a kind that has `accepted` itself.

stripe:  # API v1
  repeat: {key_header: Idempotency-Key, remembered_for: 24h}
  accepted: {reference: "{{ reply.body.id }}"}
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
      # The key lacks a permission or has lost its account, or this is the older form of a 429.
      - when: >-
          reply.status == 403 || reply.status == 400 && type(reply.body) == map
          && reply.body.?error.code.orValue('') in ['rate_limit', 'lock_timeout', 'api_key_expired']
        then: retry
      - when: >-
          reply.status == 200 && reply.body.?status.orValue('') in ['failed', 'incomplete_expired']
          && reply.body.?object.orValue('') in ['charge', 'refund', 'payout', 'topup', 'subscription',
          'treasury.outbound_payment', 'treasury.outbound_transfer', 'treasury.inbound_transfer']
        then: failed
      - when: >-
          reply.status == 200 && reply.body.?status.orValue('') == 'canceled'
          && reply.body.?object.orValue('') in ['refund', 'payout', 'topup', 'payment_intent', 'setup_intent']
        then: failed
        unless_url: /cancel\b
      # A setup intent moves no money, and is made before the customer gives a payment method.
      - when: >-
          reply.status == 200 && reply.body.?object.orValue('') == 'setup_intent'
          && reply.body.status in ['requires_payment_method', 'requires_confirmation']
          && reply.body.?last_setup_error.orValue(null) == null
        then: done
      - when: >-
          reply.status == 200 && reply.body.?object.orValue('')
          in ['charge', 'refund', 'payout', 'topup', 'payment_intent', 'setup_intent',
          'treasury.outbound_payment', 'treasury.outbound_transfer', 'treasury.inbound_transfer']
          && reply.body.status in ['pending', 'processing', 'in_transit']
        then: accepted
      # Any other status is pending or needs action. A repeat would only replay this answer, so a
      # lookup or a person must see it through.
      - when: >-
          reply.status == 200 && (reply.body.?object.orValue('')
          in ['charge', 'refund', 'payout', 'topup', 'payment_intent', 'setup_intent']
          && !(reply.body.status in ['succeeded', 'paid', 'requires_capture', 'canceled'])
          || reply.body.?object.orValue('') == 'subscription' && reply.body.status == 'incomplete')
        then: in_doubt

paypal:  # Orders remembers for 6h, the shortest of its APIs.
  repeat: {key_header: PayPal-Request-Id, remembered_for: 6h}
  accepted: {reference: "{{ reply.body.?id.or(reply.body.?batch_header.payout_batch_id).orValue('') }}"}
  http:
    replies:
      - when: >-
          reply.status == 422 && type(reply.body) == map && reply.body.?details.orValue([])
          .exists(d, d.?issue.orValue('') == 'ORDER_COMPLETION_IN_PROGRESS')
        then: unknown
      - when: >-
          reply.status == 422 && type(reply.body) == map && reply.body.?details.orValue([])
          .exists(d, d.?issue.orValue('') == 'PENDING_CAPTURE')
        then: retry
      # The app lacks a permission. Other 403s are about the one payment.
      - when: >-
          reply.status == 403 && type(reply.body) == map && reply.body.?name.orValue('') == 'NOT_AUTHORIZED'
          && reply.body.?details.orValue([]).all(d, d.?issue.orValue('') == 'PERMISSION_DENIED')
        then: retry
      # This is an authorization, a capture, a refund or a batch of payouts.
      - when: >-
          reply.status < 300 && type(reply.body) == map
          && reply.body.?status.or(reply.body.?batch_header.batch_status).orValue('')
          in ['DECLINED', 'DENIED', 'FAILED', 'EXPIRED']
        then: failed
      - when: >-
          reply.status < 300 && type(reply.body) == map
          && reply.body.?status.or(reply.body.?batch_header.batch_status).orValue('')
          in ['VOIDED', 'CANCELLED', 'CANCELED']
        then: failed
        unless_url: /(void|cancel)\b
      # An order is COMPLETED even where its payments were declined, so they are read one by one.
      - when: >-
          reply.status < 300 && type(reply.body) == map && [reply.body.?purchase_units.orValue([])
          .map(u, u.?payments.captures.orValue([]) + u.?payments.authorizations.orValue([])).flatten()]
          .exists(made, size(made) > 0 && made.all(p, p.status in ['DECLINED', 'DENIED', 'FAILED', 'VOIDED']))
        then: failed
      - when: >-
          reply.status < 300 && type(reply.body) == map && [reply.body.?purchase_units.orValue([])
          .map(u, u.?payments.captures.orValue([]) + u.?payments.authorizations.orValue([])).flatten()]
          .exists(made, size(made) == 1 && made[0].status == 'PENDING')
        then: accepted
      - when: >-
          reply.status < 300 && type(reply.body) == map
          && reply.body.?status.or(reply.body.?batch_header.batch_status).orValue('') in ['PENDING', 'PROCESSING']
        then: accepted
      - when: >-
          reply.status < 300 && type(reply.body) == map && reply.body.?purchase_units.orValue([])
          .map(u, u.?payments.captures.orValue([]) + u.?payments.authorizations.orValue([])).flatten()
          .exists(p, p.status in ['DECLINED', 'DENIED', 'FAILED', 'VOIDED', 'PENDING'])
        then: in_doubt
      - when: >-
          reply.status < 300 && type(reply.body) == map
          && reply.body.?status.or(reply.body.?batch_header.batch_status).orValue('')
          in ['PENDING', 'PROCESSING', 'PAYER_ACTION_REQUIRED', 'APPROVAL_PENDING']
        then: in_doubt

resend:
  repeat: {key_header: Idempotency-Key, remembered_for: 24h}
  http:
    url: https://api.resend.com/emails
    replies:
      - when: reply.status == 409 && reply.body.?name.orValue('') == 'invalid_idempotent_request'
        then: in_doubt
      - when: >-
          reply.status in [400, 403] && type(reply.body) == map
          && (reply.body.?name.orValue('').lowerAscii().endsWith('_api_key')
          || reply.body.?message.orValue('') == 'API key is invalid')
        then: retry

sendgrid:
  repeat: at_most_once
  http:
    url: https://api.sendgrid.com/v3/mail/send
    replies:
      # The key has lost its permission. A 403 that names a field is about the mail itself.
      - when: >-
          reply.status == 403 && type(reply.body) == map
          && reply.body.?errors.orValue([]).exists(e, e.?message.orValue('') == 'access forbidden')
        then: retry
  result: {reference: "{{ reply.headers[?'x-message-id'].orValue('') }}"}

twilio:
  repeat: at_most_once
  http:
    form: "{{ payload }}"
    lists: repeated
    replies:
      - when: >-
          reply.status == 201 && type(reply.body) == map && reply.body.?status.orValue('')
          in ['failed', 'undelivered', 'canceled', 'busy', 'no-answer']
        then: failed
      # The sender's queue is full, or the account is suspended or lacks a permission.
      - when: >-
          reply.status in [400, 403] && type(reply.body) == map
          && reply.body.?code.orValue(0) in [21611, 20003, 20005, 20403]
        then: retry

slack:  # Errors come as 200 with ok: false.
  repeat: at_most_once
  http:
    url: https://slack.com/api/chat.postMessage
    replies:
      - {when: reply.status == 200 && reply.body.ok, then: done}
      # These may have partly succeeded.
      - when: >-
          reply.status == 200
          && reply.body.error in ['internal_error', 'fatal_error', 'request_timeout', 'service_unavailable',
          'unknown_error']
        then: unknown
      # These are about the rate, the token or the workspace, and would fail every message alike.
      - when: >-
          reply.status == 200
          && reply.body.error in ['ratelimited', 'rate_limited', 'message_limit_exceeded', 'invalid_auth',
          'not_authed', 'token_expired', 'token_revoked', 'bad_token', 'account_inactive', 'missing_scope',
          'no_permission', 'not_allowed_token_type', 'two_factor_setup_required', 'org_login_required',
          'team_added_to_org', 'team_access_not_granted', 'accesslimited', 'ekm_access_denied']
        then: retry
      - {when: reply.status == 200, then: failed}
