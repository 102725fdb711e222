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
    may_differ: [priority]
    repeat: upsert
    sql:
      table: crm_orders
      key_column: order_id
      columns: {priority: "{{ payload.priority }}"}

  create_purchase_order:
    description: Order stock from a supplier.
    schema:
      type: object
      properties:
        sku: {type: string}
        quantity: {type: integer, minimum: 1}
        supplierId: {type: string, title: Supplier}
        expectedDeliveryDate: {type: string, format: date}
      required: [sku, quantity, supplierId, expectedDeliveryDate]
    one_per: [sku]
    repeat: {key_header: Idempotency-Key, remembered_for: 24h}
    retry: {first: 200ms}
    http:
      url: ${DEMO_ERP_URL}/purchase-orders
      headers:
        X-Agent-Step: "{{ run.?step.orValue('') }}"
    result: {reference: "{{ reply.body.id }}"}
    facts:
      item:
        sql: select unit_price, days_to_stockout from items where sku = :sku
        params: {sku: "{{ payload.sku }}"}
      supplier:
        sql: select approved from suppliers where id = :id
        params: {id: "{{ payload.supplierId }}"}
    checks:
      - {that: facts.item != null, else: "Unknown SKU {{ payload.sku }}."}
      - {that: facts.supplier != null, else: "Unknown supplier {{ payload.supplierId }}."}
    budgets:
      - {name: purchasing, limit: 100000, period: 30d, amount: double(payload.quantity) * facts.item.unit_price}
    policy:
      - name: urgent_and_small
        when: >-
          facts.item.days_to_stockout < 14 && facts.supplier.approved
          && double(payload.quantity) * facts.item.unit_price < 10000.0
        then: allow
      - name: manager_decides
        then: review
        reason: Large orders are for the operations manager to decide
        approvers: [operations_manager]
