kinds:
  refund:
    policy:
      - {name: small, when: payload.cents <= 5000, then: allow}
      - {name: large, then: review}
