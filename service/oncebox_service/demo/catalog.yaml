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
      additionalProperties: false
    bound: [customer_id]
    repeat: {key_header: Idempotency-Key, remembered_for: 24h}
    retry: {first: 200ms}
    http:
      url: ${DEMO_GATEWAY_URL}/charges
      headers:
        Authorization: Bearer ${DEMO_GATEWAY_TOKEN}
    result: {charge_id: "{{ reply.body.id }}"}

  send_confirmation:
    description: Tell the customer that the order is confirmed.
    schema:
      type: object
      properties:
        to: {type: string, format: email}
        subject: {type: string}
        text: {type: string}
      required: [to, subject, text]
      additionalProperties: false
    bound: [to]
    may_differ: [subject, text]
    repeat: at_most_once
    retry: {first: 200ms}
    smtp:
      url: ${DEMO_SMTP_URL}
      from: orders@example.com
      to: "{{ payload.to }}"
      subject: "{{ payload.subject }}"
      text: "{{ payload.text }}"

  save_crm_record:
    description: Save the order's priority in the CRM.
    schema:
      type: object
      properties:
        priority: {enum: [low, normal, high]}
      required: [priority]
      additionalProperties: false
    may_differ: [priority]
    repeat: upsert
    sql:
      table: crm_orders
      key_column: order_id
      columns: {priority: "{{ payload.priority }}"}
