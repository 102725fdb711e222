kinds:
  create_purchase_order:
    schema:
      type: object
      properties:
        sku: {type: string}
        quantity: {type: integer, minimum: 1}
      required: [sku, quantity]
    repeat: {key_header: Idempotency-Key, remembered_for: 24h}
    http:
      url: ${ERP_URL}/purchase-orders
    policy:
      - {name: small, when: payload.quantity <= 100, then: allow}
    notify:
      - on: [done, failed, rejected]
        kind: resume_workflow
        payload: {thread_id: "{{ key }}"}

  resume_workflow:
    schema:
      type: object
      properties:
        thread_id: {type: string}
      required: [thread_id]
    repeat: upsert  # Resuming a run that has finished does nothing.
    http:
      url: ${WORKFLOW_URL}/resume
