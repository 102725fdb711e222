kinds:
  refund:
    schema: {type: object, properties: {cents: {type: integer}}, required: [cents]}
    repeat: {key_header: Idempotency-Key, remembered_for: 24h}
    http: {url: "${GATEWAY_URL}/refunds"}
    policy:
      - {name: all, then: review, approvers: [finance@example.com], delegates: [slack-bot]}
    notify:
      - on: awaiting_approval
        kind: ask_in_slack
        payload:
          question: "Refund {{ payload.cents }} cents for {{ key }}?"
          # With the revision, a button cannot approve a request that has changed since.
          request: "{{ effect.id }}:{{ effect.revision }}"

  ask_in_slack:
    preset: slack
    schema: {type: object, properties: {question: {type: string}, request: {type: string}}}
    http:
      url: ${SLACK_API}/chat.postMessage
      headers: {Authorization: "Bearer ${SLACK_BOT_TOKEN}"}
      json:
        channel: approvals
        text: A refund needs approval.
        blocks:
          - {type: section, text: {type: plain_text, text: "{{ payload.question }}"}}
          - type: actions
            elements:
              - {type: button, action_id: approve, value: "{{ payload.request }}", text: {type: plain_text, text: Approve}}
              - {type: button, action_id: reject, value: "{{ payload.request }}", text: {type: plain_text, text: Reject}}
