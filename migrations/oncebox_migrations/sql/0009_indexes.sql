-- On an outbox that is in use, `indexes.py` has built these already.
LOCK TABLE oncebox.decision IN ACCESS EXCLUSIVE MODE;

CREATE INDEX IF NOT EXISTS intent_by_conversation ON oncebox.intent ((run ->> 'conversation'), tenant, id)
    WHERE run ->> 'conversation' IS NOT NULL;
CREATE INDEX IF NOT EXISTS intent_by_tenant ON oncebox.intent (tenant, id) WHERE tenant <> '';
CREATE INDEX IF NOT EXISTS effect_tenant_queue ON oncebox.effect (kind, state, tenant, due_at)
    WHERE tenant <> '' AND state NOT IN ('done', 'failed', 'rejected', 'cancelled');
CREATE INDEX IF NOT EXISTS effect_holds ON oncebox.effect (held_by, due_at) WHERE state = 'waiting';
CREATE INDEX IF NOT EXISTS effect_unsent ON oncebox.effect (kind, waiting_since)
    WHERE state IN ('waiting', 'awaiting_approval', 'ready')
      AND doubt_since IS NULL AND progress IS NULL;
CREATE INDEX IF NOT EXISTS effect_accepted ON oncebox.effect (kind, state_since) WHERE state = 'accepted';
CREATE INDEX IF NOT EXISTS history_of_run ON oncebox.history (run_id, run_tenant) WHERE run_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS run_note_of_run ON oncebox.run_note (run_id, tenant);
CREATE UNIQUE INDEX IF NOT EXISTS decision_of_tenant ON oncebox.decision (key, name, tenant);

ALTER TABLE oncebox.decision
    DROP CONSTRAINT decision_pkey, ADD CONSTRAINT decision_pkey PRIMARY KEY USING INDEX decision_of_tenant;
DROP INDEX oncebox.history_by_run;

DROP FUNCTION
    oncebox.retired_record_one, oncebox.retired_note_repeat, oncebox.retired_replace_payload,
    oncebox.retired_record_again, oncebox.retired_input_refusal, oncebox.retired_try_record,
    oncebox.retired_record, oncebox.retired_decision, oncebox.retired_try_decide,
    oncebox.retired_decide, oncebox.retired_try_note;
