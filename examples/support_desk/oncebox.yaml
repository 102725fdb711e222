# The functions are the kinds. This file adds the policy that is not the programmer's to choose.
include: [desk]
connections:
  helpdesk: {python: "shops:account", secret: [token, signing]}
webhooks:
  helpdesk:
    verify: {stripe: "{{ connection.signing }}"}
    rules:
      - {when: webhook.body.type == "refund.paid", kind: refund, reference: "{{ webhook.body.refund }}", then: done}
      - {when: webhook.body.type == "refund.failed", kind: refund, reference: "{{ webhook.body.refund }}", then: failed}
kinds:
  refund:
    accepted: {deadline: 5d}
    similar: {same: [charge, cents], within: 7d, then: review}
    facts:
      shop: {python: "shops:terms", params: {shop: "{{ tenant }}"}}
    budgets:
      - {name: refunds, limit: facts.shop.daily_cents, period: 1d, amount: payload.cents}
    policy:
      - {name: small, when: payload.cents <= 5000, then: allow}
      - name: large
        then: review
        approvers_from: facts.shop.managers
        ask:
          kind: ask_manager
          payload: {to: "{{ approver }}", text: "Refund {{ payload.cents }} cents? Decide at {{ link }}"}

  ask_manager:
    per_tenant: true
    schema: {type: object, properties: {to: {type: string}, text: {type: string}}}
    repeat: at_most_once
    smtp:
      url: ${SMTP_URL}
      from: desk@example.com
      to: "{{ payload.to }}"
      subject: A refund needs your approval
      text: "{{ payload.text }}"
