kinds:
  charge_customer:
    description: Charge the customer for this order.
    schema:
      type: object
      properties:
        customer_id: {type: string}
        amount: {type: number, exclusiveMinimum: 0}
        currency: {enum: [MXN, USD]}
      required: [customer_id, amount, currency]
    bound: [customer_id]  # Your code supplies this, not the model.
    # The gateway recognises a repeat by this header, for this long.
    repeat: {key_header: Idempotency-Key, remembered_for: 24h}
    http:
      url: ${GATEWAY_URL}/charges
      headers:
        Authorization: Bearer ${GATEWAY_TOKEN}

  send_confirmation:
    description: Tell the customer that the order is confirmed.
    schema:
      type: object
      properties:
        to: {type: string, format: email}
        subject: {type: string, maxLength: 200}
        text: {type: string}
      required: [to, subject, text]
    bound: [to]
    may_differ: [subject, text]  # A rerun that words these differently is the same mail.
    # A mail server cannot recognise a repeat. If its answer is lost, a person decides.
    repeat: at_most_once
    smtp:
      url: ${SMTP_URL}
      from: orders@example.com
      to: "{{ payload.to }}"
      subject: "{{ payload.subject }}"
      text: "{{ payload.text }}"
