# The functions are the kinds. This file adds the policy that is not the programmer's to choose.
include: [desk]
connections:
  helpdesk: {python: "shops:account", secret: [token]}
kinds:
  refund:
    similar: {same: [charge, cents], within: 7d, then: review}
    facts:
      shop: {python: "shops:terms", params: {shop: "{{ tenant }}"}}
    budgets:
      - {name: refunds, limit: facts.shop.daily_cents, period: 1d, amount: payload.cents}
    policy:
      - {name: small, when: payload.cents <= 5000, then: allow}
      - {name: large, then: review, approvers_from: facts.shop.managers}
