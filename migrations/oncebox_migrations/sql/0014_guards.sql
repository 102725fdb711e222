-- schema.sql says what each of these is for.

-- The locks are taken in the order in which callers and dispatchers take theirs.
LOCK TABLE oncebox.decision IN ACCESS EXCLUSIVE MODE;
LOCK TABLE oncebox.intent IN EXCLUSIVE MODE;
LOCK TABLE oncebox.effects, oncebox.kinds IN ACCESS EXCLUSIVE MODE;

ALTER TABLE oncebox.kind
    ADD in_place boolean NOT NULL DEFAULT false, ADD is_gated boolean NOT NULL DEFAULT false,
    ADD observe boolean NOT NULL DEFAULT false;
ALTER TABLE oncebox.effect ADD resumed_by text;
ALTER TABLE oncebox.kind_version ADD defaults jsonb GENERATED ALWAYS AS (
    jsonb_path_query_array((definition -> 'schema')::jsonb, 'strict $.**.default', '{}', true)) STORED;
ALTER TABLE oncebox.rewind ADD holds_in_place boolean NOT NULL DEFAULT false;
ALTER TYPE oncebox.sibling ADD ATTRIBUTE awaits_caller boolean, ADD ATTRIBUTE is_same_error boolean,
    ADD ATTRIBUTE was_run_here boolean;
ALTER TYPE oncebox.survey ADD ATTRIBUTE surely_insists boolean;
DROP FUNCTION oncebox.window_key;

CREATE TABLE oncebox.in_place_kind (
    name     text PRIMARY KEY,
    entry    json,
    declared json
);

CREATE TABLE oncebox.keyless_call (
    call        text,
    tenant      text,
    caller      bytea NOT NULL,
    event_key   text NOT NULL,
    at          timestamptz NOT NULL,
    is_answered boolean NOT NULL,
    PRIMARY KEY (call, tenant)
);

CREATE INDEX keyless_call_by_caller ON oncebox.keyless_call (caller, at);

CREATE TABLE oncebox.guarded_call (
    lease     bytea PRIMARY KEY,
    effect_id bigint NOT NULL,
    attempt   integer,
    call      bytea NOT NULL,
    event_key text NOT NULL,
    -- Only under each_call, where the execution must learn that the result has reached it.
    execution text,
    outcome   text NOT NULL,
    cause     text,
    twins     bigint[]
);

CREATE INDEX guarded_call_of_another ON oncebox.guarded_call (effect_id) WHERE outcome = 'duplicate' AND attempt IS NOT NULL;

CREATE TABLE oncebox.observation (
    effect_id bigint PRIMARY KEY,
    look_at   timestamptz,
    kind      text NOT NULL,
    would     text
);

CREATE INDEX observation_due ON oncebox.observation (kind, look_at) WHERE look_at IS NOT NULL;

ALTER TABLE oncebox.likeness ADD as_given bytea;
CREATE INDEX likeness_by_given ON oncebox.likeness (as_given, effect_id) WHERE as_given IS NOT NULL;

CREATE OR REPLACE FUNCTION oncebox.is_consistent(
    state text, reason text, lease_id bigint, finished_at timestamptz, doubt_since timestamptz,
    correctable boolean, reached boolean
) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF state = 'proposed' THEN
        RETURN lease_id IS NULL AND finished_at IS NULL AND doubt_since IS NULL AND NOT correctable;
    END IF;
    RETURN (lease_id IS NOT NULL) = (state = 'running')
        AND (NOT correctable OR state = 'rejected' AND NOT reached)
        AND CASE
            WHEN state = ANY ('{ready,running}') THEN finished_at IS NULL
            WHEN state = 'done' THEN finished_at IS NOT NULL AND doubt_since IS NULL
            WHEN reason IS NULL THEN false
            WHEN state = 'waiting' THEN finished_at IS NULL
            WHEN state = ANY ('{awaiting_approval,accepted}')
                THEN finished_at IS NULL AND doubt_since IS NULL
            WHEN state = 'in_doubt' THEN finished_at IS NULL AND doubt_since IS NOT NULL
            WHEN state = ANY ('{failed,rejected,cancelled,errored}')
                THEN finished_at IS NOT NULL AND doubt_since IS NULL
            ELSE false
        END;
END $$;

CREATE INDEX IF NOT EXISTS effect_errors ON oncebox.effect (id) WHERE state = 'errored';

CREATE OR REPLACE FUNCTION oncebox.refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP <> 'TRUNCATE' AND current_setting('oncebox.archiving', true) = 'on' THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION '% on oncebox.% is refused: these rows only ever leave for the archive.', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'restrict_violation';
END $$;

CREATE INDEX IF NOT EXISTS report_strays ON oncebox.report (tenant, at) WHERE look_at = 'infinity';

CREATE TABLE oncebox.spending_total (
    budget text NOT NULL,
    scope  text NOT NULL,
    since  timestamptz NOT NULL,
    amount numeric NOT NULL,
    PRIMARY KEY (budget, scope)
) WITH (fillfactor = 50);

CREATE TABLE oncebox.spending_change (
    budget text NOT NULL,
    scope  text NOT NULL,
    id     bigint GENERATED ALWAYS AS IDENTITY,
    at     timestamptz NOT NULL,
    amount numeric NOT NULL,
    PRIMARY KEY (budget, scope, id)
);

CREATE FUNCTION oncebox.note_spending() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.spending_change (budget, scope, at, amount)
    SELECT * FROM (VALUES (OLD.budget, OLD.scope, OLD.at, -OLD.amount), (NEW.budget, NEW.scope, NEW.at, NEW.amount))
        change (budget, scope, at, amount) WHERE amount <> 0 AND OLD IS DISTINCT FROM NEW;
    RETURN NULL;
END $$;

CREATE INDEX IF NOT EXISTS seal_by_row ON oncebox.seal (upto);

CREATE TABLE oncebox.archive_file (
    number    integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    folder    text NOT NULL,
    name      text NOT NULL UNIQUE,
    digest    bytea NOT NULL,
    first_row bigint NOT NULL,
    -- For each kind, when the oldest of its effects ended that the file has not erased.
    unerased  jsonb NOT NULL
);

CREATE TABLE oncebox.archive_erasure (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    file      integer NOT NULL,
    effect_id bigint,
    tenant    text COLLATE "C",
    actor     text NOT NULL,
    reason    text NOT NULL
);

CREATE TABLE oncebox.archived_shape (
    id     integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    kind   text NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    traits jsonb NOT NULL
);

CREATE INDEX archived_shape_by_kind ON oncebox.archived_shape (kind);

CREATE TABLE oncebox.archived_effect (
    event       uuid NOT NULL,
    id          bigint NOT NULL,
    began_at    timestamptz NOT NULL,
    finished_at timestamptz NOT NULL,
    shape       integer NOT NULL,
    -- The first file that had it. Any later one has it only as erased.
    file        integer NOT NULL,
    -- What its key has after the stem.
    suffix      text NOT NULL,
    -- Six bytes of each field's digest, in the order of the shape's fields.
    digests     bytea NOT NULL,
    -- What not every effect has, such as a correction, or a conversation and with that its stem.
    rest        jsonb,
    PRIMARY KEY (event, id)
);

CREATE INDEX archived_effect_by_id ON oncebox.archived_effect USING brin (id) WITH (autosummarize);

CREATE INDEX archived_effect_by_conversation ON oncebox.archived_effect ((rest ->> 'conversation'))
    WHERE rest ->> 'conversation' IS NOT NULL;

CREATE TABLE oncebox.archive_mark (name uuid PRIMARY KEY, at timestamptz NOT NULL);

CREATE FUNCTION oncebox.stem_of(stored_key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN strpos(stored_key, '#') = 0 THEN stored_key ELSE regexp_replace(stored_key, '(#[0-9]+)+$', '') END;

CREATE FUNCTION oncebox.archive_name(stem text) RETURNS uuid LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(stem, 'UTF8')), 'hex'), 32)::uuid;

CREATE FUNCTION oncebox.shortened(digests jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT coalesce(jsonb_object_agg(key, left(value, 8)), '{}') FROM jsonb_each_text(digests)
$$;

CREATE FUNCTION oncebox.archived_in(file integer, rest jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('It was archived, to the file %s.', name)
        || CASE WHEN rest ? 'progress' THEN ' A part of it was delivered.' ELSE '' END
    FROM oncebox.archive_file WHERE number = file
$$;

CREATE FUNCTION oncebox.restore_event(stored_key text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stem constant text := oncebox.stem_of(stored_key);
    own constant uuid := oncebox.archive_name(stem);
BEGIN
    PERFORM FROM oncebox.archive_mark WHERE name = own UNION ALL SELECT FROM oncebox.archived_effect WHERE event = own;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM oncebox.archive_mark WHERE name = own;
    WITH gone AS (
        DELETE FROM oncebox.archived_effect WHERE event = own RETURNING *
    ), kept AS (
        SELECT gone.*, s.kind, s.tenant, s.traits, oncebox.archived_in(gone.file, gone.rest) AS reason, (
            SELECT coalesce(jsonb_object_agg(field, encode(substr(digests, place::integer * 6 - 5, 6), 'base64')), '{}')
            FROM jsonb_array_elements_text(traits -> 'fields') WITH ORDINALITY AS listed (field, place)) AS spelt_out
        FROM gone, LATERAL (SELECT * FROM oncebox.archived_shape WHERE id = gone.shape OFFSET 0) s
    ), intents AS (
        -- An old transaction id keeps it from those who page through what is new.
        INSERT INTO oncebox.intent (id, transaction_id, created_at, idempotency_key, kind, event_key, recorded_by,
                                    tenant, run, digests) OVERRIDING SYSTEM VALUE
        SELECT id, '3', began_at, stem || suffix, kind,
               substr(concat(stem, rest ->> 'tail'), length(oncebox.tenants_key(tenant, '')) + 1),
               traits ->> 'recorded_by', tenant,
               nullif((traits -> 'run') || jsonb_strip_nulls(jsonb_build_object('conversation', rest -> 'conversation')), '{}'),
               jsonb_strip_nulls(jsonb_build_object(
                   'archive', file, 'correction', rest -> 'correction', 'correction_spelt_out', rest -> 'correction_spelt_out',
                   'spelt_out', spelt_out, 'payload',
                   (spelt_out - ARRAY(SELECT jsonb_array_elements_text(traits -> 'left_out'))) || coalesce(rest -> 'given', '{}')))
        FROM kept
    ), effects AS (
        INSERT INTO oncebox.effect (id, kind, tenant, state, reason, due_at, waiting_since, state_since, finished_at,
                                    erased, reached, progress, bytes, followed_by, reversed_by)
        SELECT id, kind, tenant, traits ->> 'state', reason, finished_at, began_at, finished_at, finished_at,
               true, (traits -> 'reached')::boolean, rest -> 'progress', 0,
               (rest -> 'followed_by')::bigint, (rest -> 'reversed_by')::bigint
        FROM kept
    )
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
    SELECT id, 1, 0, 'restored', 'oncebox:archive', reason FROM kept;
END $$;

CREATE FUNCTION oncebox.restore_conversation(conversation text, began_at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM oncebox.archive_mark WHERE name = oncebox.archive_name(chr(31) || conversation);
    PERFORM oncebox.restore_event(stem) FROM (
        SELECT DISTINCT rest ->> 'stem' AS stem FROM oncebox.archived_effect
        WHERE rest ->> 'conversation' = conversation AND finished_at > $2 - interval '1 hour' ORDER BY 1) others;
END $$;

CREATE OR REPLACE FUNCTION oncebox.admit(grantee regrole) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'GRANT USAGE ON SCHEMA oncebox TO %1$s;
         GRANT SELECT ON oncebox.effects, oncebox.kinds TO %1$s;
         GRANT EXECUTE ON FUNCTION
             oncebox.record, oncebox.record_many, oncebox.decide, oncebox.decision, oncebox.cancel,
             oncebox.reschedule, oncebox.try_call, oncebox.try_record_all, oncebox.try_decide,
             oncebox.try_plan, oncebox.standing_effect, oncebox.revision_for, oncebox.try_record,
             oncebox.try_note, oncebox.try_amend, oncebox.try_tenant, oncebox.is_open_refusal,
             oncebox.effect_at_rest, oncebox.effect_soon_at_rest, oncebox.gateway_for,
             oncebox.key_for_call, oncebox.mark_answered, oncebox.call_off,
             oncebox.may_use, oncebox.tenants_for, oncebox.schema_revision,
             oncebox.settle, oncebox.try_settle, oncebox.keep_oauth_tokens, oncebox.is_granted_by_name,
             oncebox.try_declare, oncebox.try_claim, oncebox.try_renew, oncebox.try_end_attempt
         TO %1$s', grantee);
END $$;

CREATE OR REPLACE VIEW oncebox.rewound_kind AS
SELECT DISTINCT k.name FROM oncebox.rewind r, oncebox.kind k
WHERE r.holds_in_place AND k.in_place OR r.verdict IS NULL AND (
    r.catalog_version = (SELECT max(version) FROM oncebox.catalog)
    AND (r.goes_on ->> k.name)::timestamptz > clock_timestamp()) IS NOT TRUE;

CREATE OR REPLACE FUNCTION oncebox.is_held(of_kind text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- The view is slow to start, and few databases have ever gone back in time.
    IF NOT EXISTS (SELECT FROM oncebox.rewind) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM oncebox.rewound_kind WHERE name = of_kind);
END $$;

CREATE OR REPLACE FUNCTION oncebox.has_claim(who text, effect bigint, number integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF effect IS NULL OR EXISTS (
        SELECT FROM oncebox.history WHERE effect_id = effect
          AND (attempt = number AND event = 'claimed' AND actor = who OR event = 'restored'))
    THEN
        RETURN true;
    END IF;
    -- An idle dispatcher's last claim may be old enough to have been archived.
    RETURN EXISTS (SELECT FROM oncebox.archived_effect WHERE id = effect);
END $$;

CREATE OR REPLACE VIEW oncebox.effect_detail AS
SELECT e.id,
       i.idempotency_key,
       e.kind,
       e.state,
       CASE
           WHEN e.state NOT IN ('proposed', 'waiting', 'ready') THEN e.reason
           WHEN k.removed
               THEN format('The kind %s is no longer in the catalog. Apply a catalog that has it.',
                           k.name)
           WHEN e.kind IN (SELECT name FROM oncebox.rewound_kind)
               THEN 'The database may have gone back in time, and forgotten that this was sent. '
                    'It is held until an operator has run `oncebox recover`.'
           WHEN k.paused_by IS NOT NULL AND (e.tenant <> '' AND oncebox.tenants_for(k.name) IS NOT NULL)
               THEN format('The kind %s is paused.', k.name)
           WHEN k.paused_by IS NOT NULL
               THEN format('The kind %s is paused by %s%s.', k.name, k.paused_by,
                           ': ' || rtrim(k.pause_reason, '.'))
           WHEN e.tenant <> '' AND EXISTS (
               SELECT FROM oncebox.tenant_pause p WHERE p.tenant = e.tenant AND p.kind IN ('', e.kind))
               THEN (SELECT format('The tenant %s is paused%s by %s%s.', p.tenant COLLATE "default",
                                   ' for ' || nullif(p.kind, ''), p.paused_by, ': ' || rtrim(p.reason, '.'))
                     FROM oncebox.tenant_pause p WHERE p.tenant = e.tenant AND p.kind IN ('', e.kind)
                     ORDER BY p.kind LIMIT 1)
           WHEN e.state = 'proposed' AND i.run_at > clock_timestamp()
               THEN to_char(i.run_at AT TIME ZONE 'UTC', '"Scheduled for "YYYY-MM-DD HH24:MI:SS" UTC."')
           WHEN k.in_place AND (e.state = 'ready' OR e.state = 'proposed' AND NOT k.is_gated)
               THEN concat_ws(' ', e.reason, to_char(e.state_since AT TIME ZONE 'UTC',
                   '"It runs when its caller makes the call again. Nobody has come for it since "YYYY-MM-DD HH24:MI" UTC."'))
           WHEN e.state = 'waiting' AND e.hold_type = 'subject' THEN coalesce(
               'Waiting for effect ' || nullif(coalesce(
                   (SELECT id FROM oncebox.effect
                    WHERE subject = e.subject AND has_turn AND finished_at IS NULL),
                   (SELECT min(id) FROM oncebox.effect
                    WHERE subject = e.subject AND finished_at IS NULL)), e.id)
               || ', which has the same subject.', 'Its turn has come.')
           WHEN e.state <> 'waiting' AND EXISTS (
               SELECT FROM oncebox.effect o WHERE o.line = e.line AND o.id < e.id AND o.finished_at IS NULL
                 AND o.state IN ('ready', 'running'))
               THEN 'Waiting for an earlier effect of its kind, which is sent first.'
           WHEN e.state <> 'waiting' AND (
               SELECT bool_and(k.name = ANY (hung)) FROM oncebox.dispatcher
               WHERE k.name = ANY (kinds) AND seen_at > clock_timestamp() - interval '30s')
               THEN format('Every slot of %s is taken by a call that hangs. Restart its dispatchers.',
                           k.name)
           WHEN e.state <> 'waiting' AND e.tenant <> '' AND (
               SELECT bool_and(chr(31) || e.tenant || chr(31) || k.name = ANY (hung)) FROM oncebox.dispatcher
               WHERE k.name = ANY (kinds) AND seen_at > clock_timestamp() - interval '30s')
               THEN format('Every slot that this tenant may have of %s is taken by a call that hangs. '
                           'Restart its dispatchers.', k.name)
           WHEN e.state <> 'waiting'
               AND (SELECT open_until IS NOT NULL FROM oncebox.breaker
                    WHERE name = concat(chr(31) || nullif(e.tenant, '') || chr(31), k.breaker))
               THEN format('The provider is failing, so the breaker %s lets only probes through.',
                           k.breaker)
           WHEN e.state <> 'waiting' AND e.attempt = 0 AND k.limits <> '{}'
               THEN format('Waiting for its turn under the limit %s.', array_to_string(k.limits, ', '))
           WHEN e.reason IS NULL AND NOT EXISTS (
               SELECT FROM oncebox.dispatcher WHERE k.name = ANY (kinds) AND seen_at > clock_timestamp() - interval '30s')
               THEN 'Waiting for a dispatcher. None is running for this kind, so start `oncebox dispatch`.'
           WHEN e.reason IS NULL AND e.tenant <> '' AND (
               SELECT o.state_since < clock_timestamp() - interval '2s' FROM oncebox.effect o
               WHERE (o.kind, o.state, o.tenant) = (e.kind, 'running', e.tenant) AND o.tenant <> ''
                 AND o.state NOT IN ('done', 'failed', 'rejected', 'cancelled') ORDER BY o.due_at LIMIT 1)
               THEN 'Waiting for earlier calls of this tenant, which its provider is slow to answer.'
           WHEN e.reason IS NULL AND e.tenant <> '' AND e.due_at < clock_timestamp() - interval '2s' AND (
               SELECT o.state_since < clock_timestamp() - interval '2s' FROM oncebox.effect o
               WHERE (o.kind, o.state) = (e.kind, 'running') AND o.finished_at IS NULL ORDER BY o.due_at LIMIT 1)
               THEN 'Waiting for a slot, while the providers of other tenants are slow to answer.'
           ELSE coalesce(e.reason, 'Waiting for a dispatcher.')
       END AS reason,
       e.attempt,
       coalesce(e.correction, i.payload) AS payload,
       e.result,
       i.created_at,
       e.finished_at,
       i.event_key,
       e.reply,
       e.revision,
       e.generation,
       e.provider_key,
       e.catalog_version,
       i.run,
       i.run_at,
       i.recorded_by,
       e.state_since,
       CASE WHEN e.state IN ('proposed', 'waiting', 'ready') OR e.state = 'running' AND e.due_at > clock_timestamp()
            THEN e.due_at END AS due_at,
       e.doubt_since,
       CASE WHEN e.doubt_since IS NOT NULL THEN e.doubt_since + (
           SELECT remembered_for FROM oncebox.kind_version
           WHERE kind = e.kind AND version = e.catalog_version) END AS window_closes_at,
       e.erased,
       e.possible_duplicate,
       CASE WHEN has_table_privilege('oncebox.effect'::regclass, 'SELECT') THEN e.facts END AS facts,
       e.verdict,
       e.approvals,
       CASE WHEN e.state = 'failed' THEN oncebox.is_open_refusal(e.id)
            ELSE e.correctable AND i.replacements < 5 AND e.ask IS NULL END AS correctable,
       i.run ->> 'conversation' AS conversation,
       nullif(e.tenant, '') AS tenant,
       e.reference,
       e.followed_by,
       e.twins
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

CREATE OR REPLACE VIEW oncebox.kinds WITH (security_barrier) AS
SELECT k.name,
       k.version,
       v.definition ->> 'description' AS description,
       v.definition -> 'schema' AS schema,
       ARRAY(SELECT json_array_elements_text(v.definition -> 'bound')) AS bound,
       k.one_per,
       k.may_differ,
       k.paused_by IS NOT NULL AS paused,
       k.several,
       k.may_correct,
       k.per_tenant,
       oncebox.tenants_for(k.name) AS tenants,
       k.each_call,
       k.is_follow_up AND NOT oncebox.is_granted_by_name(k.name) AS is_follow_up,
       k.in_place,
       k.observe,
       ((v.definition -> 'declared')::jsonb ? 'schema') IS TRUE AS checks_its_own_payload,
       coalesce(v.definition -> 'tool', v.definition -> 'mcp') ->> 'server' AS server
FROM oncebox.kind k
JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
WHERE NOT k.removed AND oncebox.may_use(k.name);

CREATE OR REPLACE VIEW oncebox.transition (event, sources, targets, cause) AS VALUES
    -- An agent makes these moves.
    ('recorded', '{new}'::text[], '{proposed}'::text[], 'An agent recorded it.'),
    ('replaced', '{rejected}', '{proposed}', 'The agent corrected a rejected payload.'),
    ('replaced', '{failed}', '{proposed}', 'The agent corrected what the provider refused.'),
    ('rescheduled', '{proposed,waiting,awaiting_approval,ready}', '{proposed}', 'The agent gave it a new time.'),
    ('called_off', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}', 'The agent cancelled it.'),

    -- The gate makes these moves.
    ('held', '{proposed,waiting,ready}', '{waiting}', 'Something that it needs is missing.'),
    ('held', '{ready}', '{ready}', 'It may have been sent, so it is held past the gate.'),
    ('rejected', '{proposed,waiting,ready}', '{rejected}', 'Its schema, a check or a rule stopped it.'),
    ('sent_back', '{proposed,waiting}', '{awaiting_approval,failed}', 'A person''s correction did not pass.'),
    ('sent_to_review', '{proposed,waiting}', '{awaiting_approval}', 'A rule or a budget needs a person.'),
    ('allowed', '{proposed,waiting}', '{ready}', 'It passed the gate.'),
    ('unmasked', '{proposed,waiting,ready}', '{proposed}', 'A value in it turned out to be no secret.'),
    ('mended', '{proposed,waiting,ready}', '{proposed}', 'The template of its payload works now.'),
    ('regated', '{ready}', '{proposed}', 'Its kind or connection changed, or its facts grew old.'),
    ('expired', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}', 'It was not sent within expires_after.'),

    -- Attempts make these moves. Any attempt ends in done if an earlier one is confirmed meanwhile.
    ('claimed', '{proposed,waiting,ready}', '{running}', 'A dispatcher or its caller took a lease on it.'),
    ('claimed', '{in_doubt}', '{running}', 'Its caller came again, and a repeat is safe.'),
    ('window_closed', '{ready}', '{in_doubt}', 'The provider may have forgotten its key.'),
    ('account_changed', '{ready}', '{in_doubt}', 'Its connection now names another account.'),
    ('confirmed', '{running}', '{done}', 'The provider confirmed the call.'),
    ('accepted', '{running}', '{done,accepted}', 'The provider will answer later.'),
    ('not_sent', '{running}', '{ready,done,failed,in_doubt}', 'The call did nothing.'),
    ('refused', '{running}', '{done,failed,in_doubt}', 'The provider said no.'),
    ('unknown', '{running}', '{ready,done,in_doubt}', 'The call may have acted.'),
    ('errored', '{running}', '{done,errored,in_doubt}', 'A guarded tool gave its caller an error.'),
    ('paused', '{running}', '{ready,done,in_doubt}', 'A guarded tool paused its run.'),
    ('lease_lost', '{running}', '{ready,done,failed,in_doubt}', 'Its dispatcher or its caller fell silent.'),
    ('late_errored', '{in_doubt}', '{errored}', 'A caller that had fallen silent got an error.'),
    ('late_confirmed', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}', '{done}',
     'An old attempt was confirmed.'),
    ('late_accepted', '{proposed,waiting,awaiting_approval,ready,in_doubt}', '{accepted}',
     'An old attempt was accepted.'),
    ('overdue', '{accepted}', '{in_doubt}', 'No report came by its deadline.'),
    ('rewound', '{proposed,waiting,ready}', '{ready}', 'It may have been sent in a gap, and has a key.'),
    ('rewound', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled}', '{in_doubt}',
     'It may have been sent in a gap.'),

    -- A provider's report or a lookup makes these moves.
    ('reported', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}', '{done}',
     'It says that it happened.'),
    ('reported', '{ready,done,in_doubt,accepted}', '{failed}', 'It failed, or was returned.'),
    ('looked_up', '{in_doubt}', '{in_doubt}', 'The answer proved nothing.'),
    ('looked_up', '{accepted}', '{accepted}', 'It has not ended yet.'),
    ('found', '{in_doubt,accepted}', '{done}', 'The provider has it.'),
    ('found_failed', '{in_doubt,accepted}', '{failed}', 'The provider shows it as failed.'),
    ('found_absent', '{in_doubt}', '{proposed,failed,cancelled}', 'The provider lacks it.'),

    -- A person makes these moves.
    ('approved', '{awaiting_approval}', '{proposed,awaiting_approval}', 'An approver said yes.'),
    ('approved', '{proposed}', '{proposed}', 'Another said yes before a correction was judged.'),
    ('voided', '{proposed,waiting,awaiting_approval,ready}', '{proposed}',
     'An approval by a stolen token was taken back.'),
    ('declined', '{awaiting_approval}', '{rejected}', 'An approver said no.'),
    ('cancelled', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}',
     'It was cancelled, or its event was undone.'),
    ('cancelled', '{ready}', '{in_doubt}', 'It was cancelled, but may have been sent.'),
    ('retried', '{failed}', '{proposed}', 'An operator retried it.'),
    ('resolved', '{in_doubt}', '{proposed,done,failed,cancelled}', 'An operator settled it.');

CREATE OR REPLACE FUNCTION oncebox.has_ended(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN state IN ('done', 'failed', 'rejected', 'cancelled', 'errored');

CREATE OR REPLACE FUNCTION oncebox.move(
    e oncebox.effect, event text, actor text, said text,
    detail jsonb DEFAULT NULL, payload jsonb DEFAULT NULL, run_id text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    from_state constant text := (SELECT own.state FROM oncebox.effect own WHERE own.id = e.id);
BEGIN
    PERFORM oncebox.require_transition(from_state, event, e.state);
    e.finished_at := CASE WHEN oncebox.has_ended(e.state) THEN clock_timestamp() END;
    UPDATE oncebox.effect own
    SET (state, state_since, finished_at, reason, due_at, waiting_since, gated_at, doubt_since, revision,
         generation, tries, retried_for, reached, correctable, correction, approvals, verdict, facts, results,
         subject, has_turn, line, masks, twins, doubt_cause, bytes, provider_key, reference, reply, result,
         attempt, lease_id, catalog_version, late_confirmation, resumed_by)
      = (e.state, clock_timestamp(), e.finished_at, e.reason, e.due_at, e.waiting_since, e.gated_at,
         e.doubt_since, e.revision, e.generation, e.tries, e.retried_for, e.reached, e.correctable, e.correction,
         e.approvals, e.verdict, e.facts, e.results, e.subject, e.has_turn, e.line, e.masks, e.twins,
         e.doubt_cause, e.bytes, e.provider_key, e.reference, e.reply, e.result,
         e.attempt, e.lease_id, e.catalog_version, e.late_confirmation, e.resumed_by)
    WHERE own.id = e.id;
    INSERT INTO oncebox.history
        (effect_id, revision, attempt, event, state, actor, reason, detail, payload_digest, run_id, run_tenant)
    VALUES (e.id, e.revision, e.attempt, event, e.state, actor, said, detail,
            CASE WHEN payload IS NOT NULL THEN oncebox.digest(payload) END, run_id,
            CASE WHEN run_id IS NULL THEN '' ELSE e.tenant END);
    -- A guarded call waits for these two moves, so they skip what cannot apply to them.
    IF e.state = 'running' THEN
        RETURN;
    ELSIF (from_state, e.state) <> ('running', 'done') THEN
        -- One that is back at the gate takes its share afresh there.
        UPDATE oncebox.spending s
        SET amount = (s.amount + s.returned) * (NOT is_returned)::integer,
            returned = (s.amount + s.returned) * is_returned::integer
        FROM (SELECT oncebox.did_not_happen(e.state) OR e.state = 'proposed') share (is_returned)
        WHERE s.effect_id = e.id;
    END IF;
    IF (SELECT is_needed FROM oncebox.follow_up_rule(e, from_state)) THEN
        INSERT INTO oncebox.pending_follow_up (effect_id, kind, state, attempt, task)
        SELECT e.id, e.kind, e.state, e.attempt, task FROM unnest(ARRAY['wake', 'notify', 'undo']) task;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION oncebox.run_problem(run jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    types constant jsonb := '{"id": ["string"], "step": ["string", "number"],
        "workflow": ["string"], "tools_used": ["array"], "recommendations": ["array"],
        "cost": ["number"], "traceparent": ["string"], "conversation": ["string"],
        "execution": ["string"], "agent": ["string"], "call_id": ["string"], "retry_id": ["string"], "resumed": ["boolean"],
        "kinds": ["array"], "bound": ["array"], "on_doubt": ["string"], "caller": ["string"]}';
    problem text := oncebox.json_problem('run', run, 64);
    field record;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN problem;
    END IF;
    FOR field IN SELECT * FROM jsonb_each(run) LOOP
        IF NOT types ? field.key THEN
            RETURN format('The run has no field %s. Its fields are id, step, workflow, tools_used, '
                          'recommendations, cost, traceparent, conversation, execution, agent, call_id, '
                          'retry_id, resumed, kinds, bound, on_doubt and caller.',
                          to_json(left(field.key, 80)));
        ELSIF field.value <> 'null' AND NOT types -> field.key ? jsonb_typeof(field.value) THEN
            RETURN format('run.%s must be a JSON %s, not %s.',
                          field.key, types -> field.key ->> 0, jsonb_typeof(field.value));
        ELSIF field.key = 'id' AND field.value <> 'null' THEN
            problem := coalesce(problem, oncebox.name_problem('run id', field.value ->> 0));
        ELSIF field.key = 'conversation' AND field.value <> 'null' THEN
            problem := coalesce(problem, oncebox.key_problem('run conversation', field.value ->> 0));
        ELSIF field.key IN ('execution', 'agent', 'call_id', 'retry_id', 'resumed', 'kinds', 'bound', 'on_doubt') THEN
            problem := coalesce(problem, oncebox.call_problem(field.key, nullif(field.value, 'null'), run));
        END IF;
    END LOOP;
    IF run @? 'strict $.tools_used[*] ? (@.type() != "string")' THEN
        RETURN 'run.tools_used must be a list of tool names.';
    END IF;
    IF run @? 'strict $.recommendations[*] ? (@.type() != "object" || exists(@.keyvalue() ? (
            !(@.key == "source" && @.value.type() == "string"
              || @.key == "action" && @.value.type() == "string"
              || @.key == "confidence" && @.value.type() == "number"
              || @.key == "evidence"))))' THEN
        RETURN 'Each of run.recommendations must be an object with source and action (strings), '
               'confidence (a number) and evidence, and no other field.';
    END IF;
    RETURN problem;
END $$;

CREATE FUNCTION oncebox.last_word(field text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN rtrim(lower(substring(field FROM '([A-Z]?[a-z]+|[A-Z]+s?)[^A-Za-z]*$')), 's');

CREATE FUNCTION oncebox.is_prose(word text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN word = ANY ('{answer,body,caption,comment,content,desc,description,detail,explanation,feedback,greeting,heading}'::text[]
    || '{headline,html,instruction,justification,markdown,memo,message,msg,note,prompt,question,rationale,reason}'::text[]
    || '{remark,reply,response,subject,summary,text,title}'::text[]);

CREATE OR REPLACE FUNCTION oncebox.names_in(payload jsonb, schema jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET jit = off AS $$
DECLARE
    listed constant jsonb := jsonb_path_query_array(schema, 'strict $.**.enum[*]', silent => true)
                          || jsonb_path_query_array(schema, 'strict $.**.const', silent => true);
BEGIN
    RETURN (
        WITH RECURSIVE argument (path, field, value) AS (
            SELECT ARRAY[key], key, value FROM jsonb_each(payload)
            UNION ALL
            SELECT path || part.key, coalesce(nullif(part.key, 'value'), field), part.value FROM argument, LATERAL (
                SELECT * FROM jsonb_each(CASE jsonb_typeof(value) WHEN 'object' THEN value END)
                UNION ALL
                SELECT NULL, * FROM jsonb_array_elements(CASE jsonb_typeof(value) WHEN 'array' THEN value END)
            ) part
        ), worded AS (
            SELECT path, value, oncebox.last_word(field) AS word
            FROM argument WHERE jsonb_typeof(value) IN ('string', 'number')
        ), named AS (
            SELECT array_to_string(path, '.') AS path, string_agg(DISTINCT name, ' ' ORDER BY name) AS names
            FROM worded, LATERAL (SELECT CASE jsonb_typeof(value)
                WHEN 'number' THEN trim_scale(value::numeric)::text
                ELSE ltrim(rtrim(oncebox.in_utc(value) ->> 0, '.,;:!?'), '#') END COLLATE "C") trimmed (written),
            LATERAL (SELECT CASE WHEN written ~ '^(?=.*[a-z])(?=.*[A-Z])(?=.*[0-9])\w{12,}$' THEN written
                                 ELSE lower(written) END) spelt (name)
            WHERE name ~ '^[!-~]+$' AND name !~ '^[^a-z0-9]*[0-9,]*[.,][0-9]+$'
              AND (word ~ '^(amount|cent|cost|count|fee|price|qty|quantity|total)$' AND name ~ '^\W*[0-9,]+$') IS NOT TRUE
              AND CASE jsonb_typeof(value)
                  WHEN 'number' THEN word ~ '(id|number)$' AND word !~ '(paid|valid|^bid|^aid|^void|^grid)$'
                  ELSE oncebox.is_prose(word) IS NOT TRUE END
              AND CASE WHEN listed @> value THEN NOT oncebox.is_enum_value(value, path, schema) ELSE true END
            GROUP BY 1)
        SELECT coalesce(jsonb_object_agg(path, names), '{}') FROM named);
END $$;

DROP FUNCTION oncebox.spelt_out;

CREATE FUNCTION oncebox.without_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
#variable_conflict use_variable
BEGIN
    IF jsonb_typeof(value) = 'array' THEN
        parts := oncebox.schema_parts(ARRAY(SELECT part -> 'items' FROM unnest(parts) part), root);
        RETURN (
            SELECT coalesce(jsonb_agg(oncebox.without_defaults(item, parts, root) ORDER BY place), '[]')
            FROM jsonb_array_elements(value) WITH ORDINALITY AS listed (item, place));
    ELSIF jsonb_typeof(value) = 'object' AND EXISTS (SELECT FROM unnest(parts) part WHERE part ? 'properties') THEN
        RETURN (
            SELECT coalesce(jsonb_object_agg(name, oncebox.without_defaults(given, declared, root)), '{}')
            FROM jsonb_each(value) field (name, given), LATERAL (
                SELECT oncebox.schema_parts(array_agg(part -> 'properties' -> name), root) FROM unnest(parts) part
            ) found (declared)
            WHERE NOT EXISTS (SELECT FROM unnest(declared) part WHERE part -> 'default' = given));
    END IF;
    RETURN value;
END $$;

CREATE FUNCTION oncebox.spelt_out(kind text, payload jsonb, version integer DEFAULT 2147483647) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    schema constant jsonb := (
        SELECT CASE WHEN v.defaults <> '[]' THEN (v.definition -> 'schema')::jsonb END FROM oncebox.kind_version v
        WHERE v.kind = $1 AND v.version <= $3 ORDER BY v.version DESC LIMIT 1);
BEGIN
    IF schema IS NULL THEN
        RETURN payload;
    END IF;
    RETURN oncebox.with_defaults(payload, oncebox.schema_parts(ARRAY[schema], schema), schema);
END $$;

CREATE FUNCTION oncebox.as_sent(e oncebox.effect, payload jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (e.state NOT IN ('proposed', 'waiting', 'awaiting_approval', 'ready') OR num_nonnulls(e.doubt_since, e.progress) > 0)
        AND e.catalog_version < (SELECT version FROM oncebox.kind WHERE name = e.kind)
    THEN
        payload := oncebox.spelt_out(e.kind, payload, e.catalog_version);
    END IF;
    RETURN oncebox.spelt_out(e.kind, payload);
END $$;

CREATE FUNCTION oncebox.earlier_schemas(k oncebox.kind, since timestamptz) RETURNS jsonb[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT (v.definition -> 'schema')::jsonb FROM oncebox.kind_version v
        WHERE v.kind = k.name AND v.version < k.version AND v.version >= (
            SELECT coalesce(max(version), 0) FROM oncebox.kind_version
            WHERE kind = k.name AND (
                SELECT applied_at FROM oncebox.catalog WHERE version = kind_version.version) < since - interval '1 minute'
        ) AND (v.definition -> 'schema')::jsonb <> (
            SELECT (definition -> 'schema')::jsonb FROM oncebox.kind_version WHERE (kind, version) = (k.name, k.version)));
END $$;

CREATE FUNCTION oncebox.likeness_as_given(kind text, fields text[], payload jsonb, tenant text) RETURNS bytea
LANGUAGE sql STABLE STRICT AS $$
    SELECT oncebox.digest(jsonb_build_array('given', $1, $4, $2, oncebox.field_digests(0, jsonb_object_agg(key, oncebox.in_utc(value)))))
    FROM jsonb_each($3) WHERE key = ANY ($2)
$$;

CREATE FUNCTION oncebox.call_digests(
    id bigint, k oncebox.kind, payload jsonb, since timestamptz, may_be_filled_in boolean DEFAULT false
) RETURNS bytea[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    earlier constant jsonb[] := oncebox.earlier_schemas(k, since);
    digests constant bytea[] := ARRAY[oncebox.call_digest(id, k.name, payload)];
    bare jsonb;
BEGIN
    IF earlier = '{}' THEN
        RETURN digests;
    END IF;
    SELECT oncebox.without_defaults(payload, oncebox.schema_parts(ARRAY[schema], schema), schema) INTO bare
    FROM oncebox.kind_version v, CAST(v.definition -> 'schema' AS jsonb) schema WHERE (v.kind, v.version) = (k.name, k.version);
    RETURN digests || ARRAY(
        SELECT DISTINCT oncebox.digest(oncebox.field_digests(id, spelt))
        FROM unnest(earlier) schema, (SELECT payload UNION SELECT bare) forms (form),
            oncebox.with_defaults(form, oncebox.schema_parts(ARRAY[schema], schema), schema) spelt
        WHERE form = payload OR may_be_filled_in OR oncebox.call_digest(id, k.name, spelt) = digests[1]);
END $$;

CREATE FUNCTION oncebox.differing_both_ways(first jsonb, spelt jsonb, other_then jsonb, other_spelt jsonb)
RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT field FROM unnest(oncebox.differing_fields(first, other_then)) field
                 WHERE spelt -> field IS DISTINCT FROM other_spelt -> field)
$$;

CREATE FUNCTION oncebox.differs_only_in(m oncebox.comparison, fields text[]) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN m.conflicts <@ fields OR (m.uncorrected <@ fields) IS TRUE;

CREATE OR REPLACE FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb)
RETURNS oncebox.comparison LANGUAGE plpgsql STABLE AS $$
DECLARE
    m oncebox.comparison;
    spelt jsonb;
    standing jsonb;
    as_it_was jsonb;
    defaults jsonb;
    uncorrected text[];
BEGIN
    IF i.payload = payload AND e.correction IS NULL THEN
        RETURN ROW(true, '{}', '{}', NULL, NULL)::oncebox.comparison;
    END IF;
    spelt := oncebox.spelt_out(k.name, payload);
    IF i.digests IS NULL THEN
        as_it_was := oncebox.as_sent(e, payload);
        standing := oncebox.as_sent(e, i.payload);
        m.differs := oncebox.differing_both_ways(standing, standing, as_it_was, spelt);
        IF e.correction IS NOT NULL THEN
            standing := oncebox.as_sent(e, e.correction);
            uncorrected := oncebox.differing_both_ways(standing, standing, as_it_was, spelt);
        END IF;
        m.stands := (SELECT jsonb_object_agg(field, standing -> field) FROM unnest(oncebox.differing_fields(standing, spelt)) field);
    ELSE
        -- An erased payload cannot be spelt out again, but it can take the defaults of fields that it lacks.
        payload := oncebox.field_digests(i.id, payload);
        spelt := oncebox.field_digests(i.id, spelt);
        defaults := oncebox.field_digests(i.id, oncebox.spelt_out(k.name, '{}'));
        IF i.digests ? 'archive' THEN
            payload := oncebox.shortened(payload);
            spelt := oncebox.shortened(spelt);
            defaults := oncebox.shortened(defaults);
        END IF;
        m.differs := oncebox.differing_both_ways(
            i.digests -> 'payload', defaults || coalesce(i.digests -> 'spelt_out', i.digests -> 'payload'), payload, spelt);
        IF i.digests -> 'correction' <> 'null' THEN
            uncorrected := oncebox.differing_both_ways(
                i.digests -> 'correction',
                defaults || coalesce(i.digests -> 'correction_spelt_out', i.digests -> 'correction'), payload, spelt);
        END IF;
    END IF;
    m.is_equal := m.differs = '{}' OR (uncorrected = '{}') IS TRUE;
    m.conflicts := ARRAY(
        SELECT field FROM unnest(m.differs) field
        WHERE field <> ALL (k.may_differ) AND (uncorrected <@ k.may_differ) IS NOT TRUE);
    IF uncorrected IS NOT NULL THEN
        m.uncorrected := ARRAY(SELECT field FROM unnest(uncorrected) field WHERE field <> ALL (k.may_differ));
    END IF;
    RETURN m;
END $$;

CREATE OR REPLACE FUNCTION oncebox.read_call(
    k oncebox.kind, tenant text, key text, payload jsonb, run jsonb, run_at timestamptz, actor text
) RETURNS oncebox.call LANGUAGE plpgsql STABLE AS $$
DECLARE
    full_key constant text := oncebox.effect_key(key, k.one_per, payload);
    c oncebox.call := ROW(
        k, coalesce(tenant, ''), key, oncebox.tenants_key(tenant, full_key),
        payload, run, run_at, actor, run ->> 'execution', k.several IS NOT NULL, '{}',
        NULL, NULL, NULL, NULL, NULL)::oncebox.call;
    defaults jsonb;
BEGIN
    IF c.execution IS NULL AND NOT c.has_several THEN
        RETURN c;
    END IF;
    SELECT (v.definition -> 'schema')::jsonb, ARRAY(SELECT json_array_elements_text(v.definition -> 'bound'))
    INTO c.schema, c.bound FROM oncebox.kind_version v WHERE (v.kind, v.version) = (k.name, k.version);
    -- An effect may have been sent with a default that the kind no longer has.
    defaults := (SELECT jsonb_agg(given) FROM oncebox.kind_version v, jsonb_array_elements(v.defaults) given
                 WHERE v.kind = k.name);
    c.core := CASE WHEN defaults IS NULL THEN payload - k.may_differ ELSE (
        SELECT coalesce(jsonb_object_agg(field, value), '{}') FROM jsonb_each(payload - k.may_differ) f (field, value)
        WHERE jsonb_typeof(value) NOT IN ('object', 'array') AND NOT defaults @> value) END;
    IF c.execution IS NOT NULL THEN
        c.has_several := (k.several > 1) IS TRUE;
        c.names := oncebox.names_in(payload - k.may_differ, c.schema);
        c.bound := c.bound || ARRAY(
            SELECT substr(field, length(k.name) + 2) FROM jsonb_array_elements_text(nullif(run -> 'bound', 'null')) field
            WHERE starts_with(field, k.name || '.'));
    END IF;
    RETURN c;
END $$;

CREATE OR REPLACE FUNCTION oncebox.stands(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF e.state NOT IN ('failed', 'rejected') THEN
        RETURN e.state <> 'errored' OR c.execution IS NULL;
    ELSIF c.execution IS NOT NULL OR e.followed_by IS NOT NULL THEN
        RETURN NOT oncebox.is_refusal(i, e);
    END IF;
    RETURN NOT oncebox.is_correctable(c.k, i, e) AND (
        NOT c.has_several OR e.state = 'rejected' OR e.erased OR e.progress IS NOT NULL OR oncebox.is_superseded(i)
        OR (c.k).may_correct AND oncebox.is_agents_refusal(e) AND oncebox.is_old_refusal(i, e)
        OR EXISTS (SELECT FROM oncebox.history h
                   WHERE h.effect_id = e.id AND h.event IN ('cancelled', 'called_off', 'undone')));
END $$;

CREATE FUNCTION oncebox.has_later_write(first oncebox.intent) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.intent i, oncebox.tenants_key(first.tenant, first.event_key) stem
        WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.event_key = first.event_key
          AND i.id + 0 > first.id
    ) OR EXISTS (
        SELECT FROM oncebox.intent i
        WHERE i.run ->> 'conversation' = first.run ->> 'conversation' AND i.tenant = first.tenant AND i.id > first.id
          AND (SELECT follows_key IS NULL FROM oncebox.effect WHERE id = i.id));
END $$;

CREATE FUNCTION oncebox.unsure_fields(c oncebox.call, i oncebox.intent, m oncebox.comparison) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT DISTINCT field FROM oncebox.earlier_schemas(c.k, i.created_at) earlier,
            unnest(CASE WHEN earlier <> '{}' THEN earlier || c.schema END) schema,
            oncebox.schema_parts(ARRAY[schema], schema) parts,
            oncebox.with_defaults(c.payload, parts, schema) spelt,
            oncebox.without_defaults(spelt, parts, schema) bare, jsonb_each(spelt) f (field, value)
        WHERE field = ANY (m.conflicts || m.uncorrected) AND jsonb_typeof(value) IN ('object', 'array')
          AND value IS DISTINCT FROM bare -> field)
$$;

CREATE OR REPLACE FUNCTION oncebox.relate(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS oncebox.sibling
LANGUAGE plpgsql STABLE AS $$
DECLARE
    k constant oncebox.kind := c.k;
    m constant oncebox.comparison := oncebox.compare(k, i, e, c.payload);
    s oncebox.sibling;
    names jsonb;
    corrected jsonb;
    unsure text[];
    may_be_a_rerun boolean;
BEGIN
    s.id := i.id;
    s.is_of_event := i.event_key = c.event_key;
    s.was_recorded_now := (i.run ->> 'execution' = c.execution) IS TRUE;
    s.is_matched := s.was_recorded_now AND s.is_of_event OR ((c.seen).matched @> i.id) IS TRUE;
    s.stands := oncebox.stands(c, i, e);
    s.equality := CASE WHEN m.is_equal THEN 0 ELSE (
        SELECT 1 + (min(a.round) < i.replacements)::integer FROM oncebox.answered_call a
        WHERE a.effect_id = i.id AND a.digest = ANY ((SELECT oncebox.call_digests(i.id, k, c.payload, i.created_at))::bytea[])) END;
    s.is_reworded := s.equality IS NULL AND m.conflicts = '{}';

    IF c.execution IS NOT NULL THEN
        -- An erased effect has no names left, so it may be about anything.
        names := coalesce(i.names, oncebox.names_in(i.payload - k.may_differ, c.schema), '{}');
        corrected := oncebox.names_in(e.correction - k.may_differ, c.schema);
        s.names_the_same := k.one_per <> '{}' OR oncebox.name_the_same(names, c.names)
            OR oncebox.name_the_same(corrected, c.names) IS TRUE;
        s.needs_a_person := e.state = 'awaiting_approval' OR e.doubt_since IS NOT NULL
            OR e.twins IS NOT NULL AND e.finished_at IS NULL AND e.approvals IS NULL;
        s.is_denied := e.state = 'rejected' AND s.stands;
        s.shares_a_name := s.names_the_same;
        IF NOT s.names_the_same AND (s.needs_a_person OR s.is_denied OR NOT s.stands) THEN
            s.shares_a_name := EXISTS (
                SELECT oncebox.names_from_model(c)
                INTERSECT (SELECT oncebox.each_name(names) UNION SELECT oncebox.each_name(corrected)));
        END IF;
        s.is_done := e.state = 'done';
        IF i.digests IS NOT NULL THEN
            unsure := oncebox.unsure_fields(c, i, m);
        END IF;
        IF k.in_place THEN
            s.awaits_caller := e.state IN ('proposed', 'waiting', 'ready');
            s.was_run_here := EXISTS (SELECT FROM oncebox.guarded_call g WHERE g.effect_id = e.id
                                      AND g.outcome = 'duplicate' AND g.attempt IS NOT NULL AND g.event_key = c.event_key);
            s.is_same_error := e.state = 'errored' AND (s.equality IS NOT NULL OR oncebox.differs_only_in(m, unsure || ARRAY(
                SELECT field FROM unnest(m.conflicts || m.uncorrected) field WHERE oncebox.is_prose(oncebox.last_word(field)))))
                AND NOT (k.each_call AND oncebox.has_later_write(i));
            -- A guarded tool was not written to name its things. So a call that this execution makes after
            -- the twin's success, or alongside the twin, is the same only by a name that the model gave both.
            IF s.names_the_same AND s.is_matched AND s.stands AND k.one_per = '{}' AND i.digests IS NULL THEN
                s.names_the_same := EXISTS (
                    SELECT oncebox.names_from_model(c)
                    INTERSECT (SELECT oncebox.each_name(names) UNION SELECT oncebox.each_name(corrected)));
            END IF;
        END IF;
        s.is_restated := unsure <> '{}' AND oncebox.differs_only_in(m, unsure);
        -- A call that may be a rerun is doubted even though an earlier execution has had the result.
        may_be_a_rerun := s.is_restated AND (s.is_of_event OR s.was_run_here) AND NOT s.is_matched;
        -- Without an amount, as for two replies on one ticket, the words may be all that is asked for.
        IF s.is_restated IS NOT TRUE AND NOT s.is_of_event
            AND oncebox.differs_only_in(m, unsure || oncebox.remarks_among(m.conflicts || m.uncorrected))
        THEN
            s.is_restated := EXISTS (SELECT FROM oncebox.names_from_model(c)) AND (s.needs_a_person OR EXISTS (
                SELECT FROM jsonb_each(c.payload) WHERE jsonb_typeof(value) = 'number' AND NOT c.names ? key));
        END IF;
        -- Calls in one transaction, as a plan's are, cannot be retries of each other.
        s.is_heard := k.each_call AND may_be_a_rerun IS NOT TRUE AND ((c.seen).heard @> i.id
            OR s.was_recorded_now AND (i.transaction_id = pg_current_xact_id_if_assigned()) IS TRUE
            OR NOT s.is_matched AND EXISTS (
            SELECT FROM oncebox.execution x
            WHERE (x.tenant, x.event_key) = (c.tenant, i.event_key) AND x.heard @> i.id));
    END IF;

    s.is_open_refusal := NOT s.stands AND e.followed_by IS NULL AND s.is_of_event AND e.state <> 'errored';
    IF s.is_open_refusal THEN
        -- A dependant waits for every predecessor of its event, so it would wait for a refusal for ever.
        s.is_replaceable := CASE WHEN c.execution IS NULL THEN oncebox.is_correctable(k, i, e)
                                 ELSE k.most_effects = 1 OR k.has_dependants AND s.names_the_same END;
        -- The same payload gets another hearing from the gate only once the catalog has changed, and
        -- from the provider only within the execution that it refused.
        s.is_tried_again := s.is_replaceable AND s.equality < 2 AND CASE e.state
            WHEN 'rejected' THEN i.payload <> c.payload OR e.catalog_version IS DISTINCT FROM k.version
            ELSE s.equality = 1 OR s.was_recorded_now END;
        -- After a failover, the provider may have refused only because it has seen this key before.
        s.is_old_refusal := c.execution IS NOT NULL AND (
            oncebox.is_old_refusal(i, e) OR s.is_replaceable AND e.state = 'failed' AND oncebox.is_rewound());
    ELSIF e.erased THEN
        -- Nothing says any more whether it was a refusal, so it may be an old one.
        s.is_old_refusal := s.is_of_event AND e.state IN ('failed', 'rejected') AND e.followed_by IS NULL;
    END IF;
    RETURN s;
END $$;

CREATE FUNCTION oncebox.shared_names(c oncebox.call, i oncebox.intent) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT name FROM oncebox.names_from_model(c) name
    WHERE i.digests IS NOT NULL OR name IN (SELECT oncebox.each_name(i.names))
$$;

CREATE OR REPLACE FUNCTION oncebox.could_have_recorded(c oncebox.call, i oncebox.intent) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN i.run ->> 'agent' IS NOT DISTINCT FROM c.run ->> 'agent'
        AND (i.kind = (c.k).name OR i.run ->> 'execution' IS NOT NULL
             AND (nullif(c.run -> 'kinds', 'null') ? i.kind) IS NOT FALSE AND oncebox.may_see(i.kind, i.tenant)
             AND (NOT (c.seen).told @> i.id OR (c.k).name = ANY ((c.seen).stopped_kinds) OR EXISTS (
                 -- A stop about something else has not made the model think about this effect.
                 SELECT oncebox.shared_names(c, i)
                 EXCEPT SELECT oncebox.each_name(s.names) FROM oncebox.stopped_call s
                        WHERE (s.event_key, s.tenant, s.run ->> 'execution') = (c.event_key, c.tenant, c.execution))))
        AND NOT EXISTS (
            SELECT FROM oncebox.kind other, unnest(other.one_per) field
            WHERE other.name = i.kind AND field = ANY (c.bound) AND i.payload -> field <> c.payload -> field)
        -- A repeat that ran while it was only observed is no choice of its own.
        AND NOT EXISTS (SELECT FROM oncebox.observation o WHERE o.effect_id = i.id AND o.would = 'absorbed');
END $$;

CREATE OR REPLACE FUNCTION oncebox.survey(c oncebox.call) RETURNS oncebox.survey LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    k constant oncebox.kind := c.k;
    is_plain constant boolean := c.execution IS NULL;
    -- A plain call looks only under its own first key. A model's looks at its whole event.
    stem constant text := CASE WHEN is_plain THEN c.first_key ELSE oncebox.tenants_key(c.tenant, c.event_key) END;
    core constant jsonb := c.core;
    own_names constant jsonb := CASE WHEN NOT c.has_several THEN CASE k.one_per WHEN '{}' THEN c.names ELSE '{}' END END;
    matched constant int8multirange := coalesce((c.seen).matched, '{}');
    heard constant int8multirange := CASE WHEN k.each_call THEN coalesce((c.seen).heard, '{}') ELSE '{}' END;
    s oncebox.survey;
    series bigint[];
    resembling bigint[];
    matched_own bigint[];
    unmatched_own bigint[];
    unmatched_other bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE is_in_series), max(id) FILTER (WHERE is_in_series),
           array_agg(id) FILTER (WHERE is_in_series AND NOT heard @> id AND (
               replacements > 0 OR oncebox.may_resemble(payload, names, core, own_names))),
           array_agg(id) FILTER (WHERE is_in_series AND is_matched),
           array_agg(id) FILTER (WHERE NOT is_matched AND kind = k.name AND (is_in_series OR NOT is_plain)),
           array_agg(id) FILTER (WHERE NOT is_matched AND kind <> k.name AND NOT is_plain)
    INTO series, s.newest, resembling, matched_own, unmatched_own, unmatched_other
    -- A $ follows the # of a further effect's key, and a 0 follows the / that one_per adds.
    FROM (VALUES (stem, stem || '$'), (stem || '/', stem || CASE WHEN is_plain THEN '/' ELSE '0' END)) keys (low, high),
    LATERAL (
        SELECT i.id, i.kind, i.payload, i.names, i.replacements,
               i.kind = k.name AND (k.one_per = '{}' OR oncebox.is_under_key(i, k.one_per, c.first_key)) AS is_in_series,
               matched @> i.id OR (i.run ->> 'execution' = c.execution) IS TRUE AS is_matched
        FROM oncebox.intent i
        WHERE i.idempotency_key >= low AND i.idempotency_key < high AND i.event_key = c.event_key OFFSET 0) of_event;

    s.count := coalesce(cardinality(series), 0);
    s.is_full := is_plain AND s.count >= coalesce(k.several, 1);
    IF s.count > 0 THEN
        s.siblings := ARRAY(
            SELECT oncebox.relate(c, (SELECT i FROM oncebox.intent i WHERE i.id = e.id), e) FROM oncebox.effect e
            WHERE e.id = ANY (resembling) ORDER BY e.id)
        || ARRAY(
            SELECT oncebox.relate(c, (SELECT i FROM oncebox.intent i WHERE i.id = e.id), e) FROM oncebox.effect e
            WHERE e.id = ANY (series) AND (e.id = ANY (resembling)) IS NOT TRUE AND e.followed_by IS NULL
              AND (e.state IN ('awaiting_approval', 'failed', 'rejected', 'errored')
                   OR num_nonnulls(e.doubt_since, e.correction, e.twins) > 0));
    END IF;
    IF (c.run -> 'resumed' = 'true') IS NOT TRUE AND coalesce(unmatched_own, unmatched_other) IS NOT NULL THEN
        s.all_unmatched := unmatched_own || unmatched_other;
        s.unmatched := ARRAY(
            SELECT i.id FROM unnest(s.all_unmatched) asked (id), LATERAL (
                SELECT * FROM oncebox.intent WHERE id = asked.id OFFSET 0) i
            WHERE (is_plain OR oncebox.could_have_recorded(c, i))
              AND oncebox.stands(c, i, (SELECT e FROM oncebox.effect e WHERE e.id = i.id)) LIMIT 10);
        s.has_unmatched_own := s.unmatched[1] = ANY (unmatched_own);
    END IF;
    IF is_plain THEN
        RETURN s;
    END IF;

    IF s.count > 0 THEN
        s.latest := (
            SELECT asked.id FROM (SELECT unnest(matched_own) ORDER BY 1 DESC) asked (id)
            WHERE (SELECT oncebox.stands(c, i, e) FROM oncebox.intent i, oncebox.effect e
                   WHERE i.id = asked.id AND e.id = asked.id) LIMIT 1);
    END IF;
    IF s.count >= k.most_effects THEN
        -- Refusals do not use up `several`, but an agent cannot go on being refused for ever either.
        SELECT count(*) >= k.most_effects OR s.count - count(*) >= 1000 INTO s.is_full
        FROM oncebox.effect e WHERE e.id = ANY (series)
          AND (e.state NOT IN ('failed', 'rejected', 'errored')
               OR oncebox.stands(c, (SELECT i FROM oncebox.intent i WHERE i.id = e.id), e));
    END IF;
    SELECT count(*) > 0, count(names) > 0 INTO s.was_stopped, s.surely_insists FROM oncebox.stops_repeated_by(c);
    IF s.count = 0 AND c.run ->> 'conversation' IS NULL THEN
        RETURN s;
    END IF;
    -- The hour counts from the event's first call, so that a late redelivery is judged as the first was.
    s.siblings := s.siblings || ARRAY(
        SELECT oncebox.relate(c, i, e) FROM oncebox.intent i, LATERAL (
            SELECT own FROM oncebox.effect own WHERE own.id = i.id OFFSET 0) found (e)
        WHERE i.run ->> 'conversation' = c.run ->> 'conversation' AND i.tenant = c.tenant
          AND i.event_key <> c.event_key AND i.kind = k.name AND (e).follows_key IS NULL
          AND coalesce((e).finished_at > c.began_at - interval '1 hour', true)
          AND (i.replacements > 0 OR (e).correction IS NOT NULL OR (e).state = 'errored'
               OR (i.payload @> (SELECT core - oncebox.remarks_among(ARRAY(SELECT jsonb_object_keys(core))))) IS NOT FALSE));
    IF EXISTS (SELECT FROM unnest(s.siblings) WHERE equality IS NOT NULL AND is_done AND id = s.latest) THEN
        s.countered_by := (
            SELECT max(i.id) FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
            WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.event_key = c.event_key
              AND i.id > s.latest AND i.kind <> k.name AND e.state = 'done'
              AND (matched @> i.id OR i.run ->> 'execution' = c.execution)
              AND EXISTS (SELECT FROM oncebox.shared_names(c, i)));
    END IF;
    RETURN s;
END $$;

CREATE OR REPLACE FUNCTION oncebox.judge(c oncebox.call, s oncebox.survey) RETURNS oncebox.verdict
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    is_plain constant boolean := c.execution IS NULL;
    is_in_a_run constant boolean := (c.seen).matched IS NOT NULL;
    -- It may then mean a further effect, so it is asked, and not told that it has looped.
    is_resumed constant boolean := (c.k).each_call AND (c.run -> 'resumed' = 'true') IS TRUE;
    repeated record;
    doubts record;
    v oncebox.verdict;
BEGIN
    -- Most calls are the first of their event.
    IF s.count = 0 AND coalesce(cardinality(s.siblings), 0) = 0 AND s.unmatched[1] IS NULL AND NOT s.is_full THEN
        RETURN ROW('create', NULL, NULL, NULL)::oncebox.verdict;
    END IF;
    SELECT id, line, is_tried_again INTO repeated FROM unnest(s.siblings) each, LATERAL (SELECT CASE
        WHEN equality IS NULL THEN CASE WHEN is_reworded AND is_of_event AND stands AND CASE
            WHEN is_matched OR NOT is_in_a_run THEN NOT c.has_several AND is_heard IS NOT TRUE ELSE true END
            THEN 4 END
        WHEN is_plain OR (is_of_event OR was_run_here) AND NOT is_matched THEN 2
        WHEN is_of_event AND ((c.k).most_effects = 1 AND is_same_error IS NOT TRUE OR is_replaceable) THEN 3
        WHEN stands AND NOT is_heard AND (needs_a_person AND NOT is_of_event OR awaits_caller
            OR id = ((c.seen).latest ->> (c.k).name)::bigint AND s.countered_by IS NULL
            OR id = s.latest AND s.countered_by IS NULL AND NOT (is_done AND is_resumed AND NOT was_recorded_now)) THEN 3
    END) rule (line)
    WHERE line IS NOT NULL ORDER BY line, is_matched AND NOT is_plain, equality, id LIMIT 1;
    IF FOUND AND repeated.is_tried_again IS NOT TRUE THEN
        RETURN ROW('repeat', repeated.id,
                   CASE WHEN NOT is_plain THEN (ARRAY['rerun', 'loop', 'reworded'])[repeated.line - 1] END,
                   NULL)::oncebox.verdict;
    END IF;

    v.effect_id := coalesce(repeated.id, (SELECT max(id) FROM unnest(s.siblings) WHERE is_replaceable));
    v.action := CASE WHEN v.effect_id IS NULL THEN 'create' ELSE 'replace' END;
    IF is_plain THEN
        IF repeated.id IS NULL AND s.unmatched <> '{}' THEN
            v := ROW('refuse', s.unmatched[1], CASE WHEN c.has_several AND NOT is_in_a_run THEN 'no_execution' END, NULL);
        ELSIF v.action = 'create' AND (s.is_full OR s.count > 0 AND NOT is_in_a_run) THEN
            v := ROW('refuse', s.newest, CASE WHEN NOT c.has_several THEN NULL
                                              WHEN s.is_full THEN 'too_many' ELSE 'no_execution' END, NULL);
        END IF;
        RETURN v;
    ELSIF s.is_full THEN
        RETURN ROW('refuse', coalesce(s.latest, s.newest), CASE WHEN (c.k).most_effects > 1 THEN 'too_many' END,
                   NULL)::oncebox.verdict;
    END IF;

    SELECT array_agg(id) FILTER (WHERE is_of_event AND stands AND NOT is_heard AND CASE
               WHEN needs_a_person OR is_denied THEN shares_a_name
               ELSE names_the_same AND NOT c.has_several END) AS line_6,
           array_agg(id) FILTER (WHERE (equality IS NOT NULL OR is_restated) AND stands AND NOT is_heard) AS line_7,
           -- A correction may change every name, so any call that comes next after a refusal may be one.
           array_agg(id) FILTER (WHERE is_old_refusal AND (
               names_the_same OR is_replaceable OR id = s.newest AND (shares_a_name OR NOT was_recorded_now))) AS late,
           array_agg(id) FILTER (WHERE is_same_error) AS errors
    INTO doubts FROM unnest(s.siblings);
    v.cause := CASE WHEN s.unmatched <> '{}' THEN 'other_choice'
                    WHEN doubts.line_7 IS NOT NULL THEN 'same_request'
                    WHEN doubts.line_6 IS NOT NULL THEN 'same_things'
                    WHEN doubts.late IS NOT NULL THEN 'late_correction'
                    WHEN doubts.errors IS NOT NULL THEN 'same_error' END;
    IF v.cause IS NULL OR s.surely_insists AND s.has_unmatched_own IS NOT TRUE
        AND coalesce(doubts.line_6, doubts.line_7, doubts.late) IS NULL AND (doubts.errors IS NULL OR (c.k).each_call)
    THEN
        RETURN ROW(v.action, v.effect_id, NULL, NULL)::oncebox.verdict;
    END IF;
    v.twins := ARRAY(
        SELECT id FROM unnest(doubts.line_7 || doubts.line_6 || s.unmatched || doubts.late || doubts.errors)
                       WITH ORDINALITY AS twin (id, place)
        GROUP BY id ORDER BY min(place) LIMIT 10);
    IF NOT s.was_stopped AND (c.run ->> 'on_doubt' = 'review') IS NOT TRUE THEN
        v.action := 'stop';
    END IF;
    RETURN v;
END $$;

CREATE OR REPLACE FUNCTION oncebox.take_turn(c oncebox.call) RETURNS oncebox.call LANGUAGE plpgsql AS $$
DECLARE
    scope jsonb;
    x oncebox.execution;
BEGIN
    IF c.execution IS NULL THEN
        PERFORM oncebox.restore_event(oncebox.tenants_key(c.tenant, c.event_key));
        RETURN c;
    END IF;
    FOREACH scope IN ARRAY array_remove(ARRAY[
        CASE WHEN c.run ->> 'conversation' IS NOT NULL
             THEN jsonb_build_array('conversation', c.tenant, c.run -> 'conversation') END,
        jsonb_build_array('event', c.tenant, c.event_key)], NULL)
    LOOP
        INSERT INTO oncebox.turn AS t VALUES (oncebox.digest(scope))
        ON CONFLICT (digest) DO UPDATE SET began_at = t.began_at RETURNING t.began_at INTO c.began_at;
    END LOOP;
    PERFORM oncebox.restore_event(oncebox.tenants_key(c.tenant, c.event_key));
    IF c.run ->> 'conversation' IS NOT NULL THEN
        -- An archived event's turn is gone, but its effects know when it began.
        c.began_at := least(c.began_at, (
            SELECT min(i.created_at) FILTER (WHERE i.digests ? 'archive' AND i.event_key = c.event_key)
            FROM oncebox.intent i, oncebox.tenants_key(c.tenant, c.event_key) stem
            WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0'));
        PERFORM oncebox.restore_conversation(c.run ->> 'conversation', c.began_at);
    END IF;
    c.seen := coalesce((SELECT own FROM oncebox.execution own
                        WHERE (own.tenant, own.event_key, own.name) = (c.tenant, c.event_key, c.execution)),
                       oncebox.new_execution(c));
    -- A resumed model has had its event's earlier answers, so a call under a new id is no rerun of one.
    IF c.run -> 'resumed' = 'true' AND c.run ->> 'call_id' IS NOT NULL THEN
        x := c.seen;
        x.matched := x.matched + oncebox.id_set(ARRAY(
            SELECT i.id FROM oncebox.intent i, oncebox.tenants_key(c.tenant, c.event_key) stem
            WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.event_key = c.event_key));
        c.seen := x;
    END IF;
    RETURN c;
END $$;

CREATE OR REPLACE FUNCTION oncebox.describe(ids bigint[]) RETURNS jsonb LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT jsonb_agg(jsonb_build_object(
                   'id', e.id, 'kind', e.kind, 'state', e.state, 'result', e.result,
                   'reason', CASE WHEN e.state IN ('failed', 'rejected', 'errored')
                                    OR e.state = 'cancelled' AND e.progress IS NOT NULL THEN e.reason END,
                   'payload', coalesce(e.correction, i.payload)
                              - ARRAY(SELECT json_array_elements_text(v.definition -> 'bound')))
               ORDER BY e.id)
        FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id JOIN oncebox.kind k ON k.name = e.kind
        JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
        WHERE e.id = ANY (ids) AND i.id = ANY (ids));
END $$;

CREATE OR REPLACE FUNCTION oncebox.line_of(k oncebox.kind, tenant text, event_key text, payload jsonb, run jsonb)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    shared jsonb := nullif(run -> 'conversation', 'null');
BEGIN
    IF k.in_place THEN
        RETURN NULL;
    ELSIF payload ?| k.ordered_by THEN
        shared := (SELECT jsonb_object_agg(field, payload -> field) FROM unnest(k.ordered_by) field);
    ELSIF shared IS NULL AND k.ordered_by IS NOT NULL AND run ->> 'execution' IS NOT NULL THEN
        shared := jsonb_build_array(event_key);
    END IF;
    RETURN hashtextextended(k.name || ' ' || tenant || ' ' || shared::text, 0);
END $$;

CREATE OR REPLACE FUNCTION oncebox.answer_with(c oncebox.call, v oncebox.verdict, outcome text, is_asked_again boolean)
RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
DECLARE
    i constant oncebox.intent := (SELECT own FROM oncebox.intent own WHERE own.id = v.effect_id);
    e constant oncebox.effect := (SELECT own FROM oncebox.effect own WHERE own.id = v.effect_id);
    m constant oncebox.comparison := oncebox.compare(c.k, i, e, c.payload);
    receipt oncebox.receipt := oncebox.receipt_for(i.id, outcome, m.differs);
    x oncebox.execution := c.seen;
BEGIN
    IF NOT m.is_equal AND NOT is_asked_again THEN
        receipt.advice := oncebox.advice_on(c, i, e, m, v);
    END IF;
    IF NOT is_asked_again THEN
        -- A caller that was told to come again saves nothing by doing so.
        PERFORM oncebox.note_call(c, i, outcome, m.differs, receipt.advice, CASE
            WHEN (c.k).in_place AND outcome = 'duplicate' AND (c.run ? 'caller' AND e.approvals <> '[]'
                OR e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready', 'rejected', 'cancelled'))
            THEN '{"was_expected": true}'::jsonb ELSE '{}' END);
    END IF;
    IF outcome = 'conflict' THEN
        receipt.differs := coalesce(nullif(m.conflicts, '{}'), m.differs);
        receipt.conflict_cause := v.cause;
        receipt.twins := CASE WHEN c.execution IS NOT NULL THEN oncebox.describe(ARRAY[i.id]) END;
        RETURN receipt;
    END IF;
    IF m.stands IS NOT NULL THEN
        receipt.stands := jsonb_build_object('payload', m.stands);
    END IF;
    IF c.run_at IS NOT NULL AND c.run_at IS DISTINCT FROM i.run_at THEN
        receipt.stands := coalesce(receipt.stands, '{}') || jsonb_build_object('run_at', i.run_at);
    END IF;
    IF NOT m.is_equal AND oncebox.keeps_answers(c) THEN
        PERFORM oncebox.note_answer(i, c.payload, c.run);
    END IF;
    IF c.execution IS NOT NULL THEN
        receipt.repeat := v.cause;
        receipt.twins := oncebox.describe(v.twins);
        -- A rerun must hear a refusal as the first run did, or it would not repeat the correction.
        receipt.correctable := oncebox.is_refusal(i, e);
        x.matched := x.matched + oncebox.id_set(ARRAY[i.id]);
        x.latest := x.latest || jsonb_build_object(i.kind, i.id);
        IF (c.k).each_call AND receipt.state IN ('done', 'failed') THEN
            x.heard := x.heard + oncebox.id_set(ARRAY[i.id]);
        END IF;
        IF x <> c.seen THEN
            PERFORM oncebox.store_execution(x);
        END IF;
    END IF;
    RETURN receipt;
END $$;

CREATE OR REPLACE FUNCTION oncebox.carry_out(c oncebox.call, refusal oncebox.receipt) RETURNS oncebox.receipt
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    s oncebox.survey;
    v oncebox.verdict;
    receipt oncebox.receipt;
    call_id constant text := coalesce(c.run ->> 'call_id', c.run ->> 'retry_id');
    asked oncebox.call_id;
    digests bytea[];
    changed text[];
BEGIN
    c := oncebox.take_turn(c);
    IF call_id IS NOT NULL THEN
        digests := ARRAY(
            SELECT oncebox.digest(jsonb_build_array(c.tenant, c.event_key, (c.k).name, call_id, arguments))
            FROM unnest(oncebox.call_digests(0, c.k, c.payload, c.began_at, (c.k).in_place)) arguments);
        -- The row of an archived effect may not be swept away yet, and its twins may still be archived.
        SELECT * INTO asked FROM oncebox.call_id own WHERE digest = ANY (digests) AND NOT EXISTS (
            SELECT FROM unnest(own.twins || own.effect_id) named
            WHERE named IS NOT NULL AND (SELECT true FROM oncebox.effect WHERE id = named) IS NULL)
        ORDER BY digest = digests[1] DESC LIMIT 1;
        v := ROW('repeat', asked.effect_id, asked.cause, asked.twins);
        -- This is line 1. Another execution has not heard of a stop, unless it has resumed, so it is judged.
        IF asked.outcome <> 'conflict' THEN
            IF asked.execution <> c.execution AND asked.outcome <> 'duplicate' THEN
                RETURN oncebox.answer_with(c, ROW('repeat', v.effect_id, 'rerun', v.twins), 'duplicate', false);
            END IF;
            RETURN oncebox.answer_with(c, v, asked.outcome, asked.execution = c.execution);
        ELSIF asked.outcome = 'conflict' AND (asked.execution = c.execution OR c.run -> 'resumed' = 'true')
            AND EXISTS (SELECT FROM oncebox.stops_repeated_by(c))
        THEN
            RETURN oncebox.receipt_for_stop(v, asked.effect_id, asked.differs);
        END IF;
    END IF;

    LOOP
        s := oncebox.survey(c);
        v := oncebox.judge(c, s);
        IF refusal.outcome IS NOT NULL AND v.action <> 'repeat' THEN
            IF NOT EXISTS (SELECT FROM unnest(s.siblings) WHERE id = v.effect_id AND equality = 0) THEN
                RETURN refusal;
            END IF;
            v := ROW('repeat', v.effect_id, NULL, NULL);
        END IF;
        IF v.action = 'create' THEN
            v.effect_id := oncebox.add_effect(c, s);
            EXIT WHEN v.effect_id IS NOT NULL;
        ELSIF v.action = 'replace' THEN
            changed := oncebox.replace_payload(c, v.effect_id);
            EXIT WHEN changed IS NOT NULL;
        ELSE
            EXIT;
        END IF;
    END LOOP;

    CASE v.action
    WHEN 'refuse' THEN
        RETURN oncebox.answer_with(c, v, 'conflict', false);
    WHEN 'repeat' THEN
        v.twins := CASE WHEN v.cause <> 'rerun' AND s.latest > v.effect_id THEN ARRAY[s.latest] END;
        receipt := oncebox.answer_with(c, v, 'duplicate', false);
    WHEN 'stop' THEN
        s.latest := greatest(s.latest, s.countered_by, (
            SELECT max(i.id) FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
            WHERE i.run ->> 'conversation' = c.run ->> 'conversation' AND i.tenant = c.tenant
              AND i.kind = (c.k).name AND i.event_key <> c.event_key AND NOT oncebox.is_refusal(i, e)));
        receipt := oncebox.stop_call(c, s, v);
        v.effect_id := s.latest;
    ELSE
        receipt := oncebox.note_recorded(c, s, v, changed);
        v.cause := NULL;
    END CASE;
    IF call_id IS NOT NULL THEN
        INSERT INTO oncebox.call_id
        VALUES (digests[1], c.execution, receipt.outcome, v.effect_id, v.cause, v.twins, receipt.differs)
        ON CONFLICT (digest) DO UPDATE SET (execution, outcome, effect_id, cause, twins, differs)
            = (c.execution, receipt.outcome, v.effect_id, v.cause, v.twins, receipt.differs);
    END IF;
    RETURN receipt;
END $$;

CREATE OR REPLACE FUNCTION oncebox.try_call(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text, tenant text, matched int8multirange DEFAULT NULL
) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    k oncebox.kind;
    c oncebox.call;
    answer oncebox.receipt;
    full_key text := key;
    archive_name constant uuid := oncebox.archive_name(oncebox.stem_of(key));
    new_id bigint;
BEGIN
    -- Taken before reading one_per and per_tenant: `apply` locks this table to change those.
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    -- An event that the archive knows takes the slower way below, so the usual call needs no further query.
    SELECT * INTO k FROM oncebox.kind WHERE name = kind AND NOT EXISTS (
        SELECT FROM oncebox.archive_mark m WHERE m.name = archive_name
        UNION ALL SELECT FROM oncebox.archived_effect WHERE event = archive_name);
    actor := oncebox.actor(actor);
    IF (current_setting('transaction_isolation') = 'read committed'
        AND NOT k.removed AND k.one_per = '{}' AND k.several IS NULL AND NOT k.is_follow_up AND NOT k.in_place
        AND NOT k.per_tenant AND tenant IS NULL AND (checked_version <> k.version) IS NOT TRUE
        AND fault IS NULL AND run_at IS NULL AND oncebox.key_problem('key', key) IS NULL
        AND (pg_has_role(oncebox.caller(), current_user, 'USAGE')
             AND (current_setting('oncebox.tenants', true) <> '') IS NOT TRUE
             OR oncebox.tenants_for(kind) IS NULL)
        AND oncebox.json_problem('payload', payload, 256) IS NULL
        AND (run IS NULL OR oncebox.run_problem(run) IS NULL)
    ) IS NOT TRUE THEN
        IF current_setting('transaction_isolation') <> 'read committed' THEN
            -- An older snapshot would show the old one_per. This raises 40001 instead.
            SELECT * INTO k FROM oncebox.kind WHERE name = kind FOR KEY SHARE;
        ELSIF k.name IS NULL THEN
            SELECT * INTO k FROM oncebox.kind WHERE name = kind;
        END IF;
        run := nullif(run, 'null');
        answer := oncebox.input_refusal(k, kind, key, payload, run, run_at, checked_version, fault, tenant);
        IF answer.outcome IS NOT NULL THEN
            RETURN answer;
        END IF;
        tenant := nullif(answer.tenant, '');
        full_key := oncebox.tenants_key(tenant, oncebox.effect_key(key, k.one_per, payload));
        IF k.removed THEN
            answer := oncebox.refusal('unknown_kind', format(
                'The kind %s was removed from the catalog. Add it, then run `oncebox apply`.', kind), kind);
        ELSIF k.in_place THEN
            RETURN oncebox.refusal('invalid', format(
                '%s has no sender, so only its guarded tool can run it. Call that, or give the kind one of '
                'http, smtp, sql, mcp or python.', kind), kind);
        ELSIF fault IS NOT NULL THEN
            answer := oncebox.refusal('invalid_payload', fault, kind);
        END IF;
        IF full_key IS NULL THEN
            RETURN answer;
        END IF;
        -- Under an older snapshot, an insert would raise 40001 on a row that has been erased since.
        IF answer.outcome IS NOT NULL OR current_setting('transaction_isolation') <> 'read committed' THEN
            full_key := NULL;
        ELSIF run ->> 'execution' IS NULL THEN
            PERFORM oncebox.restore_event(oncebox.tenants_key(tenant, key));
        END IF;
    END IF;

    -- A plain call whose key is free has nothing to be judged against.
    IF full_key IS NOT NULL AND run ->> 'execution' IS NULL THEN
        new_id := oncebox.insert_effect(
            kind, full_key, key, payload, run, run_at, actor, coalesce(tenant, ''), NULL,
            CASE WHEN run IS NOT NULL OR k.ordered_by IS NOT NULL
                 THEN oncebox.line_of(k, coalesce(tenant, ''), key, payload, run) END);
        IF new_id IS NOT NULL THEN
            RETURN ROW(new_id, 'created', 'proposed', '{}', NULL, NULL, NULL, kind, full_key, false,
                       NULL, NULL, NULL, tenant, NULL, NULL)::oncebox.receipt;
        END IF;
    END IF;
    c := oncebox.read_call(k, tenant, key, payload, run, run_at, actor);
    c.seen := ROW(NULL, NULL, NULL, matched, NULL, NULL, NULL, NULL)::oncebox.execution;
    RETURN oncebox.carry_out(c, answer);
END $$;

CREATE OR REPLACE FUNCTION oncebox.try_record_all(effects jsonb, actor text) RETURNS oncebox.receipt[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    problem text := oncebox.batch_problem(
        effects, '{kind,key,payload,run,run_at,checked_version,fault,tenant}');
    receipts oncebox.receipt[];
    receipt oncebox.receipt;
    item jsonb;
    place integer := -1;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN ARRAY[oncebox.refusal('invalid', problem)];
    END IF;
    receipts := oncebox.record_sorted(effects, actor);
    FOREACH receipt IN ARRAY receipts LOOP
        place := place + 1;
        IF receipt.outcome NOT IN ('created', 'duplicate', 'replaced') THEN
            RAISE SQLSTATE 'OB001';
        END IF;
    END LOOP;
    RETURN receipts;
EXCEPTION WHEN SQLSTATE 'OB001' THEN
    item := effects -> place;
    IF receipt.outcome = 'conflict' THEN
        -- The rollback has also put back in the archive what the call had brought out.
        LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
        PERFORM oncebox.restore_event(oncebox.tenants_key(receipt.tenant, item ->> 'key'));
        IF receipt.conflict_cause NOT IN ('too_many', 'no_execution') THEN
            PERFORM oncebox.remember_stop(item, actor);
        ELSE
            PERFORM oncebox.note_repeat(
                receipt.id, 'conflict', oncebox.actor(actor), nullif(item -> 'run', 'null'),
                receipt.differs, item -> 'payload', receipt.advice);
        END IF;
        IF NOT EXISTS (SELECT FROM oncebox.intent WHERE id = receipt.id) THEN
            receipt := oncebox.refusal('invalid', CASE receipt.conflict_cause
                WHEN 'too_many' THEN receipt.advice
                WHEN 'same_request' THEN format('This call holds the same %s twice. Keep one of them.', receipt.kind)
                ELSE format('This call holds %s twice for one key, with a different %s. Keep one of them.',
                            receipt.kind, array_to_string(receipt.differs, ', ')) END, receipt.kind);
        END IF;
    END IF;
    RETURN ARRAY[receipt];
END $$;

CREATE OR REPLACE FUNCTION oncebox.decision(key text, name text DEFAULT 'default', tenant text DEFAULT NULL)
RETURNS SETOF oncebox.decision_receipt ROWS 1
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT d.key, d.name, false, d.created_at,
           CASE WHEN cardinality(mine.effects) = greatest(1, cardinality(d.effect_ids))
                     OR oncebox.may_see('', d.tenant) THEN d.run END,
           mine.effects
    FROM oncebox.decision d, LATERAL (SELECT ARRAY(
        SELECT receipt FROM unnest(d.effect_ids) WITH ORDINALITY AS listed (id, place), LATERAL (
            SELECT oncebox.receipt_for(e.id, 'duplicate'), e.kind, e.tenant FROM oncebox.effect e WHERE e.id = listed.id
            UNION ALL
            SELECT ROW(a.id, 'duplicate', s.traits ->> 'state', '{}', NULL, oncebox.archived_in(a.file, a.rest), NULL, s.kind,
                       coalesce(a.rest ->> 'stem', oncebox.stem_of(oncebox.tenants_key(d.tenant, d.key))) || a.suffix,
                       false, NULL, NULL, NULL, nullif(s.tenant, ''), NULL, NULL)::oncebox.receipt, s.kind, s.tenant
            FROM oncebox.archived_effect a JOIN oncebox.archived_shape s ON s.id = a.shape WHERE a.id = listed.id
            LIMIT 1) found (receipt, kind, tenant)
        WHERE oncebox.may_see(found.kind, found.tenant)
        ORDER BY place
    ) AS effects) mine
    WHERE d.key = $1 AND d.name = $2 AND d.tenant = (oncebox.try_tenant(NULL, $3)).tenant
      AND oncebox.may_use(NULL)
$$;

CREATE OR REPLACE FUNCTION oncebox.try_decide(
    key text, name text, effects jsonb, run jsonb, actor text, tenant text DEFAULT NULL
) RETURNS oncebox.decision_receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    answer oncebox.decision_receipt;
    whose oncebox.receipt := oncebox.try_tenant(NULL, tenant);
    unowned record;
    problem text;
BEGIN
    -- With no effects, nothing else would ask, and the event would be claimed all the same.
    IF NOT oncebox.may_use(NULL) THEN
        answer.effects := ARRAY[oncebox.refusal('forbidden', oncebox.rights_problem())];
        RETURN answer;
    END IF;
    run := nullif(run, 'null');
    problem := coalesce(
        oncebox.key_problem('key', key),
        oncebox.name_problem('decision''s name', name),
        oncebox.batch_problem(effects, '{kind,payload,run_at,checked_version,fault,stopped}'),
        CASE WHEN run IS NOT NULL THEN oncebox.run_problem(run) END);
    IF problem IS NOT NULL THEN
        answer.effects := ARRAY[oncebox.refusal('invalid', problem)];
        RETURN answer;
    END IF;

    IF whose.tenant = '' THEN
        -- Were it left to the effects to refuse, a missing tenant could find another's decision.
        SELECT oncebox.refusal('invalid', format(
                   '%s is a per_tenant kind, so say whose decision this is: pass tenant= or the header '
                   'X-Oncebox-Tenant.', k.name), k.name) AS refusal
        INTO unowned FROM jsonb_array_elements(effects) item
        JOIN oncebox.kind k ON k.name = item ->> 'kind' WHERE k.per_tenant LIMIT 1;
        whose := CASE WHEN FOUND THEN unowned.refusal ELSE whose END;
    END IF;
    IF whose.outcome IS NOT NULL THEN
        answer.effects := ARRAY[whose];
        RETURN answer;
    END IF;
    tenant := nullif(whose.tenant, '');
    -- A plan adds the execution and the agent itself, and they matter only to its effects.
    INSERT INTO oncebox.decision AS d (key, name, recorded_by, tenant, run)
    VALUES (key, name, oncebox.actor(actor), whose.tenant, CASE WHEN run ? 'on_doubt'
            THEN nullif(oncebox.lasting(run) - 'execution' - 'agent', '{}') ELSE oncebox.lasting(run) END)
    ON CONFLICT ON CONSTRAINT decision_pkey DO NOTHING
    RETURNING d.key, d.name, true, d.created_at, d.run, NULL INTO answer;
    IF NOT FOUND THEN
        LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
        PERFORM oncebox.restore_event(oncebox.tenants_key(tenant, key));
        SELECT * INTO answer FROM oncebox.decision(key, name, tenant);
        IF cardinality(answer.effects) < (
            SELECT cardinality(d.effect_ids) FROM oncebox.decision d
            WHERE (d.key, d.name, d.tenant) = (key, name, whose.tenant)
        ) THEN
            answer.created := NULL;
            answer.effects := ARRAY[oncebox.refusal('forbidden',
                'Another agent has a decision of that key and name. Give yours its own name.')];
            RETURN answer;
        END IF;
        PERFORM oncebox.note_repeat(e.id, 'duplicate', oncebox.actor(actor), run, more => '{"by_decision": true}')
        FROM unnest(answer.effects) e WHERE EXISTS (SELECT FROM oncebox.effect WHERE id = e.id);
        RETURN answer;
    END IF;

    effects := (
        SELECT coalesce(jsonb_agg(
            item || CASE WHEN tenant IS NULL OR k.per_tenant IS NOT FALSE
                THEN jsonb_build_object('key', key, 'run', run, 'tenant', tenant)
                -- The kind has no tenants, so its names get the tenant's, to keep two tenants' apart.
                ELSE jsonb_build_object('key', oncebox.tenants_key(tenant, key), 'run', run || jsonb_strip_nulls(
                    jsonb_build_object('conversation', oncebox.tenants_key(tenant, run ->> 'conversation')))) END
            ORDER BY place), '[]')
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
        LEFT JOIN oncebox.kind k ON k.name = item ->> 'kind');
    answer.effects := oncebox.try_record_all(
        jsonb_path_query_array(effects, '$[*] ? (!exists(@.stopped))'), actor);
    IF (answer.effects[1]).outcome NOT IN ('created', 'duplicate', 'replaced') THEN
        DELETE FROM oncebox.decision d WHERE (d.key, d.name, d.tenant) = (key, name, whose.tenant);
        answer.created := NULL;
    ELSE
        UPDATE oncebox.decision d
        SET effect_ids = ARRAY(
            SELECT e.id FROM unnest(answer.effects) WITH ORDINALITY e
            GROUP BY e.id ORDER BY min(e.ordinality))
        WHERE (d.key, d.name, d.tenant) = (key, name, whose.tenant);
        PERFORM oncebox.remember_stop(item, actor) FROM jsonb_array_elements(effects) item WHERE item ? 'stopped';
    END IF;
    RETURN answer;
END $$;

CREATE OR REPLACE FUNCTION oncebox.try_amend(
    verb text, kind text, key text, run_at timestamptz, actor text, tenant text
) RETURNS oncebox.receipt LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    k oncebox.kind;
    e oncebox.effect;
    answer oncebox.receipt;
    is_unsent boolean;
    full_key text;
    outcome text := 'not_found';
BEGIN
    SELECT * INTO k FROM oncebox.kind WHERE name = kind;
    k.one_per := '{}';
    k.several := NULL;
    k.is_follow_up := false;
    answer := oncebox.input_refusal(k, kind, key, '{}', NULL, run_at, NULL, NULL, tenant);
    IF answer.outcome IS NOT NULL THEN
        RETURN answer;
    ELSIF verb IS DISTINCT FROM 'cancel' AND run_at IS NULL THEN
        RETURN oncebox.refusal('invalid', 'Give run_at, the new time. For at once, give now.', kind);
    END IF;
    actor := oncebox.actor(actor);
    full_key := oncebox.tenants_key(answer.tenant, key);
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    PERFORM oncebox.restore_event(full_key);
    IF verb = 'cancel' THEN
        UPDATE oncebox.stopped_call s SET review_at = NULL
        WHERE (s.event_key, s.tenant, s.kind) = (key, answer.tenant, kind) AND s.review_at IS NOT NULL;
    END IF;
    -- Notifications and reversals are not the agent's, even if it may record their kind. A key names
    -- an event if there is one, and only otherwise one effect, such as another event's second.
    FOR e IN
        SELECT * FROM oncebox.effect own
        WHERE own.follows_key IS NULL AND own.followed_by IS NULL AND own.id = ANY (coalesce(
            (SELECT array_agg(i.id) FROM oncebox.intent i
             WHERE i.idempotency_key >= full_key AND i.idempotency_key < full_key || '0' AND i.kind = kind
               AND i.event_key = key),
            ARRAY[oncebox.standing_effect(kind, key, answer.tenant)]))
        ORDER BY own.id FOR NO KEY UPDATE
    LOOP
        is_unsent := e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready', 'cancelled')
            AND e.doubt_since IS NULL AND e.progress IS NULL
            AND (verb = 'cancel' OR e.state <> 'cancelled')
            AND oncebox.lost_claim_on(e.id) IS NULL
            AND (e.state = 'cancelled' OR NOT (oncebox.is_rewound() OR oncebox.is_held(kind)));
        outcome := CASE WHEN is_unsent AND outcome <> 'too_late' THEN 'changed' ELSE 'too_late' END;
        IF verb IS DISTINCT FROM 'cancel' THEN
            IF is_unsent AND run_at IS DISTINCT FROM (
                SELECT i.run_at FROM oncebox.intent i WHERE i.id = e.id)
            THEN
                PERFORM oncebox.take_back(e, 'rescheduled', run_at, actor);
            END IF;
        ELSIF is_unsent AND e.state <> 'cancelled' THEN
            PERFORM oncebox.take_back(e, 'called_off', NULL, actor);
        ELSIF e.state NOT IN ('done', 'cancelled') AND NOT EXISTS (
            SELECT FROM oncebox.history h WHERE h.effect_id = e.id AND h.event = 'called_off')
        THEN
            -- It cannot be stopped, but no correction, lookup or retry may start it afresh.
            UPDATE oncebox.effect own SET correctable = false WHERE own.id = e.id;
            INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
            VALUES (e.id, e.revision, e.attempt, 'called_off', actor,
                    format('%s asked to cancel it, too late.', actor));
        END IF;
    END LOOP;
    RETURN oncebox.refusal(outcome, NULL, kind);
END $$;

CREATE FUNCTION oncebox.drop_surplus_reports(of_tenant text) RETURNS void LANGUAGE sql AS $$
    DELETE FROM oncebox.report WHERE digest = ANY (ARRAY(
        SELECT digest FROM oncebox.report WHERE look_at = 'infinity' AND digest = ANY (ARRAY(
            SELECT digest FROM (
                SELECT digest, count(*) OVER newer AS place, sum(pg_column_size(result)) OVER newer AS bytes
                FROM oncebox.report WHERE tenant = of_tenant AND look_at = 'infinity'
                WINDOW newer AS (ORDER BY at DESC ROWS UNBOUNDED PRECEDING)) strays
            WHERE place >= 10000 OR bytes > 16 * 2 ^ 20)) FOR UPDATE SKIP LOCKED))
$$;

CREATE OR REPLACE FUNCTION oncebox.apply_report(r oncebox.report, may_wait boolean) RETURNS oncebox.receipt
LANGUAGE plpgsql AS $$
DECLARE
    fitting constant oncebox.handle[] := ARRAY(
        SELECT DISTINCT ON (effect_id, generation) own FROM oncebox.handle own
        WHERE since <= r.at AND digest IN (oncebox.handle_of(r.kind, r.tenant, 'reference', r.reference),
                                           oncebox.handle_of(r.kind, r.tenant, 'key', r.provider_key))
        ORDER BY effect_id, generation, since);
    h oncebox.handle := fitting[1];
    e oncebox.effect;
    answer oncebox.receipt := oncebox.refusal('kept', NULL);
BEGIN
    IF r.reference IS NULL AND r.provider_key IS NULL THEN
        answer := oncebox.refusal('flagged', 'It gives neither a reference nor a provider key.');
    ELSIF cardinality(fitting) > 1 THEN
        answer := oncebox.refusal('flagged', format(
            'It fits more than one request, of effect %s. Check each at the provider.',
            array_to_string(ARRAY(SELECT DISTINCT effect_id FROM unnest(fitting) ORDER BY 1 LIMIT 10),
                            ' and effect ')));
    ELSIF may_wait THEN
        SELECT * INTO e FROM oncebox.effect WHERE id = h.effect_id FOR NO KEY UPDATE;
    ELSE
        SELECT * INTO e FROM oncebox.effect WHERE id = h.effect_id FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF e.id IS NOT NULL THEN
        IF e.erased THEN
            r.reason := NULL;
            r.result := NULL;
        END IF;
        -- A reference tells two requests with one key apart, so what was heard goes by that.
        -- It is read under the lock, since a repeat of this report may have held that.
        h.digest := coalesce(oncebox.handle_of(r.kind, r.tenant, 'reference', r.reference), h.digest);
        SELECT heard, heard_at INTO h.heard, h.heard_at FROM oncebox.handle
        WHERE (effect_id, generation, digest) = (h.effect_id, h.generation, h.digest);
        h.heard := coalesce(h.heard, '{}');
        answer := oncebox.hear_report(e, h, r);
        answer.id := e.id;
    END IF;

    IF answer.outcome = 'kept' AND fitting = '{}' THEN
        r.look_at := 'infinity';
        -- Counting them takes milliseconds, so a small report does that only now and then.
        IF pg_column_size(r) > 2048 OR random() < 0.03 THEN
            PERFORM oncebox.drop_surplus_reports(r.tenant);
        END IF;
    ELSIF answer.outcome = 'kept' THEN
        r.look_at := clock_timestamp() + least(greatest((clock_timestamp() - r.at) / 4, '0.2s'), '1h');
    ELSIF answer.reason IS NOT NULL THEN
        SELECT NULL, NULL, answer.reason, e.id INTO r.look_at, r.result, r.flag, r.effect_id;
        IF e.erased THEN
            r.reference := NULL;
            r.provider_key := NULL;
        END IF;
    ELSE
        -- The copy that was kept is left to its holder if it is locked, who then finds it a duplicate.
        DELETE FROM oncebox.report WHERE digest = (
            SELECT digest FROM oncebox.report WHERE digest = r.digest AND flag IS NULL FOR UPDATE SKIP LOCKED);
        RETURN answer;
    END IF;
    -- A large result is stored apart from its row, and is not written again unless it has changed.
    INSERT INTO oncebox.report AS kept SELECT (r).* ON CONFLICT (digest) DO UPDATE
    SET (at, look_at, flag, effect_id) = (excluded.at, excluded.look_at, excluded.flag, excluded.effect_id),
        result = CASE WHEN kept.result = excluded.result THEN kept.result ELSE excluded.result END;
    RETURN answer;
END $$;

CREATE FUNCTION oncebox.seconds_of(duration text) RETURNS double precision LANGUAGE sql IMMUTABLE AS $$
    SELECT total FROM (
        SELECT sum(part[1]::numeric * ('{"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}'::jsonb -> part[2])::numeric)
        FROM regexp_matches(duration, '([0-9]+(?:\.[0-9]+)?) *(ms|s|m|h|d)', 'g') part
        WHERE duration ~ '^ *([0-9]{1,12}(\.[0-9]{1,12})? *(ms|s|m|h|d) *)+$') parts (total)
    WHERE total > 0 AND total <= 3650 * 86400
$$;

CREATE FUNCTION oncebox.with_declared(entry json, declared json, server json) RETURNS json LANGUAGE sql IMMUTABLE AS $$
    WITH own AS (
        SELECT * FROM json_each(declared)
        WHERE entry -> key IS NULL AND server -> 'kind' -> key IS NULL
          AND (key NOT IN ('observe', 'each_call') OR entry IS NULL AND server -> 'policy' IS NULL))
    SELECT json_object_agg(key, value) FROM (
        SELECT DISTINCT ON (key) * FROM (
            SELECT 1 AS rank, * FROM json_each(entry)
            UNION ALL SELECT 2, * FROM json_each(server -> 'kind')
            UNION ALL SELECT 2, * FROM own
            UNION ALL SELECT 3, * FROM json_each('{"each_call": true, "fill_defaults": false}') WHERE declared -> 'tool' IS NOT NULL
            UNION ALL SELECT 3, 'declared', coalesce(json_agg(key), '[]') FROM own
            UNION ALL SELECT 4, * FROM json_each(
                '{"schema": {"type": "object"}, "repeat": "at_most_once", "fill_defaults": true, "language": 2}')
        ) given ORDER BY key, rank) chosen
$$;

CREATE FUNCTION oncebox.store_in_place(of_kind text, new_version integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    sources constant oncebox.in_place_kind := (SELECT own FROM oncebox.in_place_kind own WHERE name = of_kind);
    written constant json := oncebox.with_declared(sources.entry, sources.declared, oncebox.server_of(sources.declared));
    d constant jsonb := jsonb_strip_nulls(written::jsonb - 'schema');
    k oncebox.kind := (SELECT own FROM oncebox.kind own WHERE name = of_kind);
BEGIN
    -- What the catalog's other kinds have set is kept.
    k := jsonb_populate_record(k, CASE WHEN sources.entry IS NULL THEN '{"followed_on": [], "has_dependants": false}'
                                       ELSE '{}'::jsonb END
        || '{"one_per": [], "may_differ": [], "several": null, "per_tenant": false, "observe": false}' || d);
    k.has_subject := d ? 'subject';
    k.each_call := coalesce((d -> 'each_call')::boolean,
                            d ->> 'repeat' = 'upsert' AND (sources.entry IS NULL OR NOT d -> 'declared' ? 'repeat'));
    k.most_effects := coalesce(k.several, CASE WHEN (d ? 'after' OR k.has_dependants) AND NOT k.each_call THEN 1 ELSE 1000 END);
    k.is_gated := d ?| '{policy,subject,similar}' OR EXISTS (
        SELECT FROM unnest('{after,facts,checks,budgets}'::text[]) part WHERE d -> part NOT IN ('[]', '{}'));
    IF k.has_subject THEN
        k.followed_on := ARRAY(SELECT DISTINCT unnest(k.followed_on || '{done,failed,rejected,cancelled,errored}'));
    END IF;
    INSERT INTO oncebox.kind_version
    VALUES (of_kind, new_version, written, make_interval(secs => oncebox.seconds_of(d -> 'repeat' ->> 'remembered_for')))
    ON CONFLICT (kind, version) DO UPDATE SET definition = excluded.definition, remembered_for = excluded.remembered_for;
    INSERT INTO oncebox.kind (name, version, one_per, may_differ, followed_on, has_subject, limits)
    VALUES (of_kind, new_version, '{}', '{}', '{}', false, '{}') ON CONFLICT DO NOTHING;
    UPDATE oncebox.kind
    SET (version, one_per, may_differ, followed_on, has_subject, several, per_tenant, most_effects, each_call,
         has_dependants, is_gated, observe, in_place, removed, breaker)
      = (new_version, k.one_per, k.may_differ, k.followed_on, k.has_subject, k.several, k.per_tenant, k.most_effects,
         k.each_call AND k.most_effects > 1, k.has_dependants, k.is_gated, k.observe, true, false, NULL)
    WHERE name = of_kind;
    -- No dispatcher may ever run here, and a failover is noticed by a change from this.
    UPDATE oncebox.lineage SET identity = oncebox.lineage_now() WHERE identity IS NULL;
END $$;

CREATE FUNCTION oncebox.declaration_problem(keys jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(oncebox.json_problem('declaration', keys, 256), (
        SELECT format('`%s` %s.', left(key, 80), fault) FROM jsonb_each(keys), jsonb_typeof(value) sort, LATERAL (SELECT CASE
            WHEN key IN ('description', 'subject') THEN CASE WHEN sort <> 'string' THEN 'must be text' END
            WHEN key = 'tool' THEN CASE WHEN (jsonb_typeof(value -> 'server'), jsonb_typeof(value -> 'name'), jsonb_typeof(value -> 'annotations'))
                IS DISTINCT FROM ('string', 'string', 'object') OR value - '{server,name,annotations}'::text[] <> '{}'
                THEN 'must have an MCP tool''s server, name and annotations' END
            WHEN key IN ('schema', 'similar') THEN CASE WHEN sort <> 'object' THEN 'must be a mapping' END
            WHEN key IN ('each_call', 'observe', 'per_tenant') THEN CASE WHEN sort <> 'boolean' THEN 'must be true or false' END
            WHEN key IN ('checks', 'policy', 'budgets') THEN CASE WHEN sort <> 'array' THEN 'must be a list'
                WHEN value @? '$[*].ask' THEN 'has `ask`, which records another kind. Give this policy in the catalog' END
            WHEN key IN ('one_per', 'may_differ') THEN CASE WHEN sort <> 'array'
                OR value @? 'strict $[*] ? (@.type() != "string")' THEN 'must be a list of fields' END
            WHEN key = 'several' THEN CASE WHEN value::text !~ '^([1-9][0-9]{0,2}|1000)$'
                THEN 'must be a whole number from 1 to 1000' END
            WHEN key IN ('expires_after', 'keep_for') THEN CASE WHEN oncebox.seconds_of(value #>> '{}') IS NULL
                THEN 'must be a number with its unit, such as 30s, 24h or 3d' END
            WHEN key = 'repeat' THEN CASE WHEN value NOT IN ('"at_most_once"', '"upsert"') AND (
                oncebox.seconds_of(value ->> 'remembered_for') IS NULL
                OR value <> jsonb_build_object('remembered_for', value -> 'remembered_for'))
                THEN 'must be at_most_once, upsert or {"remembered_for": "24h"}' END
            ELSE 'is not a key that a guard can set. Check its spelling, or give it in the catalog'
        END) found (fault) WHERE fault IS NOT NULL LIMIT 1))
$$;

CREATE FUNCTION oncebox.try_declare(kind text, keys json, actor text) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    problem constant text := CASE WHEN kind ~ '^(?!oncebox_)[A-Za-z][A-Za-z0-9_-]{0,63}$'
        THEN oncebox.declaration_problem(keys::jsonb)
        ELSE 'A kind''s name has a letter, then up to 63 letters, digits, _ or -. Give it one with `name`.' END;
    k oncebox.kind;
    sources oncebox.in_place_kind;
    wanted jsonb;
    new_version integer;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN oncebox.refusal('invalid', format('The guard of %s: %s', left(kind, 80), problem), kind);
    ELSIF oncebox.tenants_for(kind) = '{}' THEN
        RETURN oncebox.refusal('forbidden', format(
            'The role %1$I may not record %2$s. Run `oncebox grant %1$I`, or grant it that kind.', oncebox.caller(), kind), kind);
    END IF;
    -- The first look takes no lock, since every process declares its kinds, and they rarely change.
    FOR look IN 1..2 LOOP
        SELECT * INTO k FROM oncebox.kind own WHERE own.name = kind;
        SELECT * INTO sources FROM oncebox.in_place_kind own WHERE own.name = kind;
        IF NOT k.in_place THEN
            RETURN oncebox.refusal('forbidden', format(
                'Dispatchers send %1$s, so no guard may run it. Give the guard another `name`, or apply a catalog in '
                'which %1$s has no sender.', kind), kind);
        ELSIF (sources.declared::jsonb -> 'tool') - 'annotations' IS DISTINCT FROM (keys::jsonb -> 'tool') - 'annotations'
            AND sources.declared -> 'tool' IS NOT NULL
        THEN
            RETURN oncebox.refusal('forbidden', format(
                '%s is a tool of the MCP server %s. Give the guard another `name`.', kind, sources.declared -> 'tool' ->> 'server'), kind);
        ELSIF sources.declared::jsonb = keys::jsonb THEN
            RETURN oncebox.refusal(NULL, NULL);
        ELSIF oncebox.tenants_for(kind) IS NOT NULL THEN
            IF k.per_tenant AND keys::jsonb - '{schema,description,observe,per_tenant}'::text[] = '{}' THEN
                RETURN oncebox.refusal(NULL, NULL);
            END IF;
            RETURN oncebox.refusal('forbidden', format(
                'A caller that is limited to tenants cannot set the keys of %s, which all tenants share. Give them in '
                'the catalog, with `per_tenant: true`.', kind), kind);
        ELSIF look = 1 THEN
            LOCK TABLE oncebox.catalog IN EXCLUSIVE MODE;
        END IF;
    END LOOP;
    IF k.name IS NULL AND (SELECT count(*) FROM oncebox.in_place_kind) >= 5000 THEN
        RETURN oncebox.refusal('invalid', 'Guards have registered 5,000 kinds, which is the limit. Keep ids out of their names.', kind);
    END IF;
    wanted := '{"one_per": [], "per_tenant": false}' || oncebox.with_declared(sources.entry, keys, oncebox.server_of(keys))::jsonb;
    IF (to_jsonb(k.one_per), to_jsonb(k.per_tenant)) <> (wanted -> 'one_per', wanted -> 'per_tenant') THEN
        LOCK TABLE oncebox.intent IN SHARE MODE;
        IF (SELECT true FROM oncebox.intent i WHERE i.kind COLLATE "C" = kind ORDER BY i.id LIMIT 1)
            OR EXISTS (SELECT FROM oncebox.archived_shape s WHERE s.kind = kind)
        THEN
            RETURN oncebox.refusal('invalid', format(
                'one_per and per_tenant of %s cannot change, because the kind has effects: a repeat of one would get '
                'a new key and run again. Give the guard a new `name` instead.', kind), kind);
        END IF;
    END IF;
    INSERT INTO oncebox.in_place_kind VALUES (kind, NULL, keys) ON CONFLICT (name) DO UPDATE SET declared = keys;
    INSERT INTO oncebox.catalog (version, document, applied_by)
    SELECT coalesce(newest.version, 0) + 1, coalesce(newest.document, '{}'), oncebox.actor(actor)
    FROM (SELECT) one LEFT JOIN (SELECT * FROM oncebox.catalog ORDER BY version DESC LIMIT 1) newest ON true
    RETURNING version INTO new_version;
    PERFORM oncebox.store_in_place(kind, new_version);
    RETURN oncebox.refusal(NULL, NULL);
END $$;

CREATE FUNCTION oncebox.lease_of(actor text, lease text) RETURNS bytea LANGUAGE sql STABLE
RETURN oncebox.digest(jsonb_build_array(actor, lease));

CREATE FUNCTION oncebox.lease_id_of(lease bytea) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN ('x' || left(encode(lease, 'hex'), 15))::bit(60)::bigint;

CREATE FUNCTION oncebox.commit_durably() RETURNS text LANGUAGE sql
RETURN CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
            THEN set_config('synchronous_commit', 'on', true) END;

CREATE FUNCTION oncebox.end_attempt(e oncebox.effect, outcome text, actor text, said text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    e.state := CASE WHEN outcome = 'confirmed' OR e.late_confirmation IS NOT NULL THEN 'done'
                    WHEN outcome IN ('unknown', 'lease_lost') OR e.doubt_since IS NOT NULL THEN 'in_doubt'
                    WHEN outcome = 'refused' THEN 'failed'
                    WHEN outcome = 'errored' THEN 'errored'
                    ELSE 'ready' END;
    e.reason := CASE WHEN e.state = 'in_doubt' THEN concat_ws(' ', said, 'It may have happened.') ELSE said END;
    e.doubt_since := CASE WHEN e.state = 'in_doubt' THEN coalesce(e.doubt_since, e.state_since) END;
    e.reached := e.reached OR e.state <> 'ready';
    -- What a caller has given back is not for a dispatcher to send.
    e.due_at := clock_timestamp() + CASE e.state WHEN 'ready' THEN interval '1 year' ELSE '0' END;
    IF outcome <> 'confirmed' THEN
        e.result := e.late_confirmation -> 'result';
    END IF;
    e.lease_id := NULL;
    e.late_confirmation := NULL;
    PERFORM oncebox.move(e, outcome, actor, e.reason);
    RETURN e.state;
END $$;

CREATE FUNCTION oncebox.doubt_lost_leases(c oncebox.call) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    lost constant bigint[] := ARRAY(
        SELECT e.id FROM oncebox.kind k, LATERAL (
            SELECT id FROM oncebox.effect WHERE kind = k.name AND state = 'running' AND finished_at IS NULL
              AND due_at < statement_timestamp() ORDER BY due_at LIMIT 100) e
        WHERE k.in_place);
BEGIN
    IF lost <> '{}' THEN
        -- Turns are always taken before rows, or two callers could deadlock.
        PERFORM oncebox.take_turn(c);
        PERFORM oncebox.end_attempt(own, 'lease_lost', c.actor, 'Its caller went silent, and the lease ran out.')
        FROM (SELECT e AS own FROM oncebox.effect e
              WHERE id = ANY (lost) AND (state = 'running' AND due_at < statement_timestamp()) IS TRUE
              FOR NO KEY UPDATE SKIP LOCKED) locked;
    END IF;
END $$;

CREATE FUNCTION oncebox.is_safe_to_repeat(e oncebox.effect) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT e.erased AND NOT EXISTS (
               SELECT FROM oncebox.history WHERE effect_id = e.id AND event IN ('rewound', 'cancelled', 'called_off', 'undone'))
       AND (v.definition ->> 'repeat' = 'upsert' AND NOT oncebox.has_later_write(i)
            OR e.doubt_since + v.remembered_for > clock_timestamp() + interval '1 minute')
    FROM oncebox.kind_version v, oncebox.intent i WHERE (v.kind, v.version, i.id) = (e.kind, e.catalog_version, e.id)
$$;

CREATE TABLE oncebox.lost_call (
    tenant         text COLLATE "C" NOT NULL,
    event_key      text COLLATE "C" NOT NULL,
    kind           text NOT NULL,
    payload_digest text NOT NULL,
    since          timestamptz NOT NULL,
    PRIMARY KEY (tenant, event_key, kind, payload_digest)
);

CREATE FUNCTION oncebox.lost_choices(effect_id bigint) RETURNS text[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT array_agg(DISTINCT l.kind) FILTER (WHERE again.ids IS NULL)
        FROM oncebox.intent i, oncebox.effect e, oncebox.tenants_key(i.tenant, i.event_key) stem, oncebox.lost_call l,
             LATERAL (
                 SELECT array_agg(own.id) AS ids FROM oncebox.intent own
                 WHERE own.idempotency_key >= stem AND own.idempotency_key < stem || '0'
                   AND (own.event_key, own.kind) = (l.event_key, l.kind) AND starts_with(encode(oncebox.digest(
                       coalesce((SELECT correction FROM oncebox.effect WHERE id = own.id), own.payload)
                   ), 'hex'), l.payload_digest)) again
        WHERE i.id = effect_id AND e.id = effect_id AND i.run ->> 'execution' IS NOT NULL AND e.follows_key IS NULL
          AND (l.tenant, l.event_key) = (i.tenant, i.event_key) AND l.since < i.created_at
        HAVING bool_or(effect_id = ANY (again.ids)) IS NOT TRUE);
END $$;

CREATE FUNCTION oncebox.screen(k oncebox.kind, e oncebox.effect, c oncebox.call, is_new boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    from_state constant text := e.state;
    lost json;
    lost_choices text[];
    d jsonb;
    event text;
BEGIN
    IF NOT is_new THEN
        SELECT definition::jsonb INTO d FROM oncebox.kind_version WHERE (kind, version) = (k.name, k.version);
    END IF;
    IF EXISTS (SELECT FROM oncebox.rewind) OR EXISTS (SELECT FROM oncebox.lost_event) THEN
        lost := oncebox.lost_claim_on(e.id);
        lost_choices := CASE WHEN lost IS NULL THEN oncebox.lost_choices(e.id) END;
    END IF;
    IF lost IS NOT NULL THEN
        DELETE FROM oncebox.lost_claim l USING oncebox.intent i WHERE i.id = e.id AND (l.kind, l.key) = (i.kind, i.idempotency_key);
        SELECT 'rewound', 'in_doubt', (lost ->> 'since')::timestamptz, true,
               'The database went back in time, and may have forgotten that this was run.'
        INTO event, e.state, e.doubt_since, e.reached, e.reason;
    ELSIF EXISTS (SELECT FROM oncebox.undo_request u WHERE u.tenant = e.tenant AND u.event_key = CASE
                      WHEN is_new THEN c.event_key ELSE (SELECT event_key FROM oncebox.intent WHERE id = e.id) END) THEN
        SELECT 'cancelled', 'cancelled', 'Its event is undone.' INTO event, e.state, e.reason;
    ELSIF is_new AND e.twins IS NULL AND lost_choices IS NULL THEN
        RETURN NOT k.is_gated;
    ELSIF EXISTS (SELECT FROM oncebox.history h WHERE h.effect_id = e.id AND h.event = 'called_off') THEN
        SELECT 'called_off', 'cancelled', 'Its agent cancelled it during an attempt that did nothing.' INTO event, e.state, e.reason;
    ELSIF NOT is_new AND e.waiting_since < clock_timestamp() - make_interval(secs => oncebox.seconds_of(
        coalesce(d ->> 'expires_after', '30d')))
    THEN
        SELECT 'expired', 'cancelled', format('Expired: nobody ran it within %s.', coalesce(d ->> 'expires_after', '30d'))
        INTO event, e.state, e.reason;
    ELSIF k.is_gated AND e.state = 'ready' AND (e.catalog_version = k.version AND e.gated_at > CASE
        WHEN d ?| '{facts,budgets}' THEN clock_timestamp() - make_interval(
            secs => oncebox.seconds_of(coalesce(d ->> 'facts_valid_for', '5m')))
        ELSE '-infinity' END) IS NOT TRUE
    THEN
        SELECT 'regated', 'proposed', 'Its kind has changed, or its facts have grown old, since it passed the gate.',
               clock_timestamp()
        INTO event, e.state, e.reason, e.due_at;
    ELSIF NOT k.is_gated AND e.state = 'proposed' AND num_nonnulls(e.twins, lost_choices) > 0
        AND coalesce(e.approvals, '[]') = '[]'
    THEN
        -- This is the verdict that a dispatcher's gate would reach for a kind with no rules.
        SELECT 'sent_to_review', 'awaiting_approval', k.version,
               concat_ws(' ',
                   'It may repeat effect ' || array_to_string(e.twins, ' or effect ') || ', and its agent made the call again.',
                   'Its event has already called ' || array_to_string(lost_choices, ' and ')
                   || ', but the database went back in time and lost that. This may do the same in another way.'),
               '{"decision": "allow", "rule": null, "approvals": 1, "approvers": [], "over": [], "request": ""}'::jsonb
               || jsonb_build_object('named', ARRAY(SELECT 'twin ' || twin FROM unnest(e.twins) twin
                                                    UNION ALL SELECT 'lost ' || name FROM unnest(lost_choices) name))
        INTO event, e.state, e.catalog_version, e.reason, e.verdict;
    ELSE
        RETURN (e.state = 'ready' OR NOT k.is_gated AND e.state <> 'awaiting_approval')
            AND (e.resumed_by IS NULL OR e.resumed_by = c.run ->> 'call_id') IS TRUE;
    END IF;
    PERFORM oncebox.move(e, event, c.actor, e.reason, CASE WHEN event = 'sent_to_review'
                                                           THEN jsonb_build_object('verdict', e.verdict) END);
    RETURN false;
END $$;

CREATE FUNCTION oncebox.server_of(declared json) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT definition FROM oncebox.mcp_server WHERE name = declared -> 'tool' ->> 'server'
$$;

CREATE FUNCTION oncebox.observe(c oncebox.call, fault text) RETURNS oncebox.receipt LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    s oncebox.survey;
    v oncebox.verdict;
    x oncebox.execution;
    new_id bigint;
    would text;
BEGIN
    c := oncebox.take_turn(c);
    WHILE new_id IS NULL LOOP
        s := oncebox.survey(c);
        v := oncebox.judge(c, s);
        new_id := oncebox.add_effect(c, s);
    END LOOP;
    would := CASE WHEN v.action = 'repeat' THEN 'absorbed' WHEN v.action IN ('stop', 'refuse') THEN 'stopped'
                  WHEN fault IS NOT NULL THEN 'denied' WHEN v.twins IS NOT NULL THEN 'reviewed'
                  WHEN NOT (c.k).is_gated THEN 'allowed' END;
    INSERT INTO oncebox.observation VALUES (new_id, CASE WHEN (c.k).is_gated THEN clock_timestamp() END, (c.k).name, would);
    IF would <> 'allowed' THEN
        INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
        VALUES (new_id, 1, 0, 'observed', c.actor, format('It would have been %s. %s', would, CASE would
            WHEN 'denied' THEN fault
            WHEN 'absorbed' THEN format('It repeats effect %s.', v.effect_id)
            ELSE format('It may repeat effect %s.', array_to_string(coalesce(v.twins, ARRAY[v.effect_id]), ' or effect ')) END));
    END IF;
    IF v.action = 'repeat' THEN
        -- This call has now done what the effect was waiting to do.
        PERFORM oncebox.take_back(own, 'called_off', NULL, c.actor) FROM (
            SELECT e AS own FROM oncebox.effect e
            WHERE id = v.effect_id AND state IN ('proposed', 'waiting', 'awaiting_approval', 'ready') FOR NO KEY UPDATE) locked;
        IF c.execution IS NOT NULL THEN
            x := c.seen;
            x.matched := x.matched + oncebox.id_set(ARRAY[v.effect_id]);
            x.heard := x.heard + oncebox.id_set(ARRAY[v.effect_id]);
            PERFORM oncebox.store_execution(x);
        END IF;
    END IF;
    RETURN oncebox.receipt_for(new_id, 'created');
END $$;

CREATE TYPE oncebox.claim AS (
    receipt oncebox.receipt, next text, patience double precision, is_observed boolean,
    attempt integer, provider_key text, payload jsonb
);

CREATE FUNCTION oncebox.start_attempt(c oncebox.call, e oncebox.effect, key text, lease bytea, seconds double precision)
RETURNS oncebox.effect LANGUAGE plpgsql AS $$
DECLARE
    -- The catalog is read only for a kind whose provider remembers its key.
    namespace constant text := coalesce((
        SELECT (SELECT document ->> 'namespace' FROM oncebox.catalog ORDER BY version DESC LIMIT 1)
        FROM oncebox.kind_version WHERE (kind, version) = (e.kind, (c.k).version) AND remembered_for IS NOT NULL),
        (SELECT own.namespace FROM oncebox.installation own));
BEGIN
    SELECT 'running', NULL, NULL, e.attempt + 1, e.tries + 1, oncebox.lease_id_of(lease), (c.k).version,
           clock_timestamp() + make_interval(secs => seconds),
           CASE WHEN e.reached AND e.provider_key IS NOT NULL THEN e.provider_key ELSE left(encode(oncebox.digest(
               jsonb_build_array(namespace, e.kind, key, e.generation)), 'hex'), 32)::uuid::text END
    INTO e.state, e.reason, e.resumed_by, e.attempt, e.tries, e.lease_id, e.catalog_version, e.due_at, e.provider_key;
    PERFORM oncebox.move(e, 'claimed', c.actor, NULL);
    RETURN e;
END $$;

CREATE FUNCTION oncebox.try_claim(
    kind text, key text, payload jsonb, run jsonb, actor text, checked_version integer, fault text, tenant text,
    lease text, seconds double precision, mode text, earlier text
) RETURNS oncebox.claim LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    k oncebox.kind;
    c oncebox.call;
    g oncebox.guarded_call;
    e oncebox.effect;
    r oncebox.receipt;
    answer oncebox.claim;
    asked bytea;
    own_lease bytea;
    is_first boolean;
    is_new boolean;
    at_gate boolean;
    may_run boolean;
    held text;
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    SELECT * INTO k FROM oncebox.kind WHERE name = kind;
    r := oncebox.input_refusal(k, kind, key, payload, nullif(run, 'null'), NULL, checked_version, NULL, tenant);
    IF r.outcome IS NULL AND NOT k.in_place THEN
        r := oncebox.refusal('forbidden', format('Dispatchers send %s, so no caller may claim it. Record it instead.', kind), kind);
    ELSIF r.outcome IS NULL AND k.removed THEN
        r := oncebox.refusal('unknown_kind', format('The kind %s was removed from the catalog. Declare it.', kind), kind);
    ELSIF r.outcome IS NULL AND (length(lease) BETWEEN 16 AND 255 AND seconds BETWEEN 1 AND 3600) IS NOT TRUE THEN
        r := oncebox.refusal('invalid', 'Name the lease with 16 to 255 random characters, and ask for 1 to 3600 seconds.', kind);
    END IF;
    IF r.outcome = 'invalid' AND oncebox.effect_key('', k.one_per, payload) IS NULL THEN
        r.outcome := 'invalid_payload';
    END IF;
    IF r.outcome IS NOT NULL OR mode = (CASE WHEN k.observe THEN 'ask' ELSE 'observe' END) THEN
        RETURN ROW(CASE WHEN r.outcome IS NOT NULL THEN r END, 'switch', 0, k.observe, NULL, NULL, NULL)::oncebox.claim;
    END IF;
    actor := oncebox.actor(actor);
    c := oncebox.read_call(k, nullif(r.tenant, ''), key, payload, nullif(run, 'null'), NULL, actor);
    PERFORM oncebox.doubt_lost_leases(c);
    -- Joined by AND, these two conditions would be planned anew for each call.
    IF earlier IS NOT NULL THEN
        IF NOT EXISTS (SELECT FROM oncebox.guarded_call own
                       WHERE own.lease = oncebox.lease_of(actor, earlier) AND own.attempt IS NOT NULL) THEN
            -- The database has lost the earlier call, unless it has archived it.
            PERFORM oncebox.restore_event(oncebox.tenants_key(c.tenant, key));
            INSERT INTO oncebox.lost_event SELECT kind, c.tenant, key, clock_timestamp() WHERE NOT EXISTS (
                SELECT FROM oncebox.intent i, oncebox.tenants_key(c.tenant, key) stem
                WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.event_key = key
                  AND i.digests ? 'archive')
            ON CONFLICT DO NOTHING;
        END IF;
    END IF;

    asked := oncebox.digest(jsonb_build_array(kind, c.tenant, key, payload));
    -- A request that was sent again must not be judged beside its own first try.
    own_lease := oncebox.lease_of(actor, lease);
    PERFORM pg_advisory_xact_lock(oncebox.lease_id_of(own_lease)), oncebox.commit_durably();
    SELECT * INTO g FROM oncebox.guarded_call own WHERE own.lease = own_lease;
    is_first := NOT FOUND;
    IF g.call <> asked THEN
        r := oncebox.refusal('invalid', 'This lease was named for another call. Name a new one for each call.', kind);
    ELSIF g.outcome = 'conflict' AND g.twins IS NOT NULL THEN
        r := oncebox.receipt_for_stop(ROW('stop', NULL, g.cause, g.twins), NULL, '{}');
    ELSIF NOT is_first THEN
        c := oncebox.take_turn(c);
        r := oncebox.answer_with(c, ROW('repeat', g.effect_id, g.cause, g.twins), g.outcome, true);
    ELSIF k.observe THEN
        r := oncebox.observe(c, fault);
    ELSE
        r := oncebox.carry_out(c, CASE WHEN fault IS NOT NULL THEN oncebox.refusal('invalid_payload', fault, kind) END);
    END IF;
    answer := ROW(r, 'tell', 0, k.observe, NULL, NULL, NULL);
    IF r.id IS NULL THEN
        RETURN answer;
    ELSIF is_first THEN
        g := ROW(own_lease, r.id, NULL, asked, key, CASE WHEN k.each_call THEN c.execution END, r.outcome,
                 coalesce(r.conflict_cause, r.repeat), NULL);
        IF r.twins IS NOT NULL AND (r.outcome <> 'conflict' OR r.conflict_cause NOT IN ('too_many', 'no_execution')) THEN
            g.twins := ARRAY(SELECT (twin ->> 'id')::bigint FROM jsonb_array_elements(r.twins) twin);
        END IF;
    END IF;

    IF r.outcome <> 'conflict' AND NOT oncebox.has_ended(r.state) THEN
        is_new := is_first AND r.outcome = 'created';
        -- A call under an earlier one's id is given that one's outcome.
        IF is_new AND c.run ?| '{call_id,retry_id}' THEN
            is_new := (SELECT i.transaction_id = pg_current_xact_id() FROM oncebox.intent i WHERE i.id = r.id);
        END IF;
        at_gate := k.is_gated AND NOT k.observe AND r.state IN ('proposed', 'waiting');
        -- A gate drops its verdict on a locked row, so a caller that waits for one takes no lock.
        IF at_gate OR is_new THEN
            SELECT * INTO e FROM oncebox.effect own WHERE own.id = r.id;
        ELSE
            SELECT * INTO e FROM oncebox.effect own WHERE own.id = r.id FOR NO KEY UPDATE;
        END IF;
        held := CASE WHEN k.observe OR g.attempt IS NOT NULL THEN NULL
                     WHEN oncebox.has_moved() OR oncebox.is_held(kind) THEN 'rewound'
                     WHEN k.paused_by IS NOT NULL THEN 'paused' END;
        IF e.tenant <> '' AND held IS NULL AND NOT k.observe THEN
            held := (SELECT min('paused') FROM oncebox.tenant_pause p WHERE p.tenant = e.tenant AND p.kind IN ('', kind));
        END IF;
        may_run := CASE
            WHEN held IS NOT NULL OR g.attempt IS NOT NULL OR at_gate THEN false
            WHEN k.observe THEN is_first
            WHEN e.state = 'in_doubt' THEN is_first AND oncebox.is_safe_to_repeat(e)
            WHEN e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready')
                THEN oncebox.screen(k, e, c, is_new) END;
        IF may_run AND mode <> 'ask' THEN
            e := oncebox.start_attempt(c, e, r.idempotency_key, g.lease, seconds);
            g.attempt := e.attempt;
        END IF;
        IF e.state = 'running' AND e.attempt = g.attempt THEN
            -- An approver may have corrected it since the receipt was made.
            IF e.correction IS NOT NULL OR r.stands IS NOT NULL THEN
                answer.payload := coalesce(e.correction, (SELECT i.payload FROM oncebox.intent i WHERE i.id = e.id));
            END IF;
            answer := ROW(NULL, 'run', 0, k.observe, e.attempt, e.provider_key, answer.payload);
            r.state := 'running';
            r.reason := NULL;
        ELSE
            SELECT d.state, d.reason, d.result, d.reply INTO r.state, r.reason, r.result, r.reply
            FROM oncebox.effect_detail d WHERE d.id = e.id;
            IF held = 'rewound' AND r.state IN ('proposed', 'waiting', 'ready') THEN
                r.reason := 'The database may have gone back in time, and forgotten that this was run. '
                            'It is held until an operator has run `oncebox recover`.';
            ELSIF r.state <> (answer.receipt).state AND oncebox.has_ended(r.state) OR r.state = 'running' THEN
                SELECT 'wait', NULL INTO answer.next, answer.patience;
            ELSIF held IS NULL AND k.is_gated AND (r.state = 'proposed' OR at_gate
                AND (e.hold_type = 'fault' AND e.catalog_version = k.version) IS NOT TRUE)
            THEN
                -- A dispatcher may be starting just now, so even with none the caller waits a little.
                SELECT 'wait', CASE WHEN count(*) > 0 THEN 30 ELSE 5 END INTO answer.next, answer.patience
                FROM oncebox.dispatcher WHERE seen_at > clock_timestamp() - interval '30s';
            END IF;
        END IF;
        answer.receipt := r;
    END IF;
    IF is_first THEN
        INSERT INTO oncebox.guarded_call SELECT (g).*;
    ELSIF answer.next = 'run' THEN
        UPDATE oncebox.guarded_call own SET attempt = g.attempt WHERE own.lease = g.lease;
    END IF;
    RETURN answer;
END $$;

CREATE FUNCTION oncebox.try_renew(leases text[], seconds double precision, actor text) RETURNS SETOF text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    WITH held AS (
        SELECT named, e.id FROM unnest(leases) named
        JOIN oncebox.guarded_call g ON g.lease = oncebox.lease_of(oncebox.actor(actor), named)
        JOIN oncebox.effect e ON e.id = g.effect_id AND e.lease_id = oncebox.lease_id_of(g.lease)
        ORDER BY e.id FOR NO KEY UPDATE OF e)
    UPDATE oncebox.effect e SET due_at = clock_timestamp() + make_interval(secs => least(greatest(seconds, 1), 3600))
    FROM held WHERE e.id = held.id RETURNING named
$$;

CREATE FUNCTION oncebox.end_attempt_late(e oncebox.effect, number integer, outcome text, actor text, said text, late jsonb)
RETURNS text LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    noted jsonb;
    reason text := format('Attempt %s reported after it had lost its lease.', number);
BEGIN
    IF EXISTS (SELECT FROM oncebox.history h WHERE h.effect_id = e.id AND h.attempt = number
               AND h.event ~ '^(late_)?(confirmed|errored|refused|not_sent|unknown|paused)$') THEN
        RETURN e.state;
    END IF;
    IF outcome IN ('confirmed', 'errored', 'unknown') AND EXISTS (
        SELECT FROM oncebox.history h WHERE h.effect_id = e.id AND h.attempt = number
          AND h.event IN ('resolved', 'found_absent') AND h.state <> 'done')
    THEN
        noted := '{"possible_duplicate": true}';
        reason := reason || ' It had been declared not to have happened, so this is a possible duplicate.';
        UPDATE oncebox.effect own SET possible_duplicate = true WHERE own.id = e.id;
    END IF;
    late := CASE WHEN e.erased THEN '{}' ELSE late END;
    IF e.attempt = number AND (outcome = 'confirmed' AND e.state <> 'done' OR outcome = 'errored' AND e.state = 'in_doubt'
                               AND NOT EXISTS (SELECT FROM oncebox.history h WHERE h.effect_id = e.id AND h.attempt < number
                                               AND h.state = 'in_doubt'))
        OR outcome = 'confirmed' AND e.state NOT IN ('running', 'done', 'errored')
    THEN
        e := jsonb_populate_record(e, late || '{"doubt_since": null, "correctable": false, "reached": true}');
        e.state := CASE outcome WHEN 'confirmed' THEN 'done' ELSE 'errored' END;
        e.reason := CASE WHEN outcome = 'errored' AND NOT e.erased THEN said ELSE reason END;
        PERFORM oncebox.move(e, 'late_' || outcome, actor, e.reason, noted);
        IF e.attempt = number THEN
            RETURN e.state;
        END IF;
    ELSIF outcome = 'confirmed' AND e.state = 'running' THEN
        UPDATE oncebox.effect own SET late_confirmation = late WHERE own.id = e.id;
    END IF;
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason, detail)
    VALUES (e.id, e.revision, number, 'late_' || outcome, actor, reason, noted);
    RETURN e.state;
END $$;

CREATE FUNCTION oncebox.try_end_attempt(
    lease text, outcome text, reason text, reply jsonb, result jsonb, call_id text, actor text
) RETURNS oncebox.receipt LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    g oncebox.guarded_call;
    c oncebox.call;
    e oncebox.effect;
    x oncebox.execution;
    answer oncebox.receipt;
    problem constant text := CASE
        WHEN (outcome IN ('confirmed', 'errored', 'refused', 'not_sent', 'unknown', 'paused')) IS NOT TRUE
            THEN 'The outcome is confirmed, errored, refused, not_sent, unknown or paused.'
        WHEN length(reason) > 1000 OR length(call_id) > 255 THEN 'A reason has at most 1,000 characters, and a call id 255.'
        WHEN octet_length(concat(reply, result)) > 512 * 1024 THEN 'The result is too large. Send at most 64 KiB of it.'
        WHEN jsonb_typeof(reply) <> 'object' THEN 'The reply must be a JSON object.' END;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN oncebox.refusal('invalid', problem);
    END IF;
    actor := oncebox.actor(actor);
    -- The claim is durable, so a success that a crash loses is in doubt, and is never run again. The
    -- caller therefore need not wait for the disk, which the server or the next claim writes in a moment.
    SELECT own.* INTO g FROM oncebox.guarded_call own, coalesce(
        CASE outcome WHEN 'confirmed' THEN set_config('synchronous_commit', 'off', true) ELSE oncebox.commit_durably() END)
    WHERE own.lease = oncebox.lease_of(actor, lease) AND own.attempt IS NOT NULL;
    IF NOT FOUND THEN
        RETURN oncebox.refusal('not_found', 'This caller has won no attempt under that lease. Only its own can be settled.');
    END IF;
    IF outcome = 'confirmed' AND g.execution IS NOT NULL THEN
        -- The result now reaches its caller, so an equal call after it is meant.
        SELECT own.tenant, g.event_key, g.execution INTO c.tenant, c.event_key, c.execution
        FROM oncebox.effect own WHERE own.id = g.effect_id;
        x := (oncebox.take_turn(c)).seen;
        x.heard := x.heard + oncebox.id_set(ARRAY[g.effect_id]);
        PERFORM oncebox.store_execution(x);
    END IF;
    SELECT * INTO e FROM oncebox.effect own WHERE own.id = g.effect_id FOR NO KEY UPDATE;
    reason := coalesce(nullif(reason, ''), CASE WHEN outcome <> 'confirmed' THEN format('Its caller reported %s.', outcome) END);
    answer.id := e.id;
    IF e.state = 'running' AND e.attempt = g.attempt THEN
        e.reply := reply;
        e.result := result;
        e.resumed_by := CASE WHEN outcome = 'paused' THEN call_id END;
        answer.state := oncebox.end_attempt(e, outcome, actor, reason);
    ELSE
        answer.state := oncebox.end_attempt_late(e, g.attempt, outcome, actor, reason, jsonb_build_object(
            'reply', reply, 'result', CASE WHEN outcome = 'confirmed' THEN result END));
    END IF;
    RETURN answer;
END $$;

CREATE FUNCTION oncebox.key_for_call(
    kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text
) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    whose constant oncebox.receipt := oncebox.try_tenant(kind, tenant);
    who constant bytea := oncebox.digest(jsonb_build_array(oncebox.actor(actor), caller, whose.tenant));
    asked constant text[] := ARRAY(
        SELECT left(encode(oncebox.digest(jsonb_build_array(oncebox.actor(actor), caller, arguments)), 'hex'), 32)
        FROM unnest(oncebox.call_digests(
            0, (SELECT k FROM oncebox.kind k WHERE k.name = kind), payload,
            (SELECT coalesce(min(own.at), now()) FROM oncebox.keyless_call own WHERE own.caller = who))) arguments);
    key text := 'call-' || asked[1] || '-' || left(gen_random_uuid()::text, 8);
    earlier record;
    repeat text;
BEGIN
    -- Recording will say why such a call is refused.
    IF whose.outcome IS NULL AND oncebox.may_use(kind) THEN
        -- The claim that follows is durable, and takes this to the disk with it.
        PERFORM pg_advisory_xact_lock(oncebox.lease_id_of(who)), set_config('synchronous_commit', 'off', true);
        SELECT own.event_key, own.is_answered, e.id, e.state, e.finished_at, NOT EXISTS (
            SELECT FROM oncebox.keyless_call later WHERE later.caller = who AND later.at > own.at) AS is_last
        INTO earlier FROM oncebox.keyless_call own LEFT JOIN LATERAL (
            SELECT e.* FROM oncebox.intent i JOIN oncebox.effect e USING (id), oncebox.tenants_key(own.tenant, own.event_key) stem
            WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.kind = kind
            ORDER BY i.id DESC LIMIT 1) e ON true
        WHERE own.call = ANY (asked) AND own.tenant = whose.tenant ORDER BY own.at DESC LIMIT 1;
        repeat := CASE
            WHEN earlier.is_answered THEN CASE WHEN earlier.is_last AND earlier.state = 'done'
                AND earlier.finished_at > clock_timestamp() - make_interval(secs => seconds) THEN 'window' END
            WHEN NOT FOUND OR earlier.state = 'cancelled' AND EXISTS (
                SELECT FROM oncebox.history h WHERE h.effect_id = earlier.id AND h.event = 'called_off') THEN NULL
            WHEN earlier.finished_at < clock_timestamp() - interval '10 minutes'
                OR earlier.finished_at IS NOT NULL AND NOT earlier.is_last THEN 'late'
            ELSE 'unanswered' END;
        key := CASE WHEN repeat IS NULL THEN key ELSE earlier.event_key END;
        -- A call that may be sent now becomes the caller's last write.
        IF repeat IS NULL OR coalesce(earlier.state, 'ready') IN ('proposed', 'waiting', 'ready') THEN
            -- A late cancellation may still take back the mark of a recent answer.
            DELETE FROM oncebox.keyless_call own
            WHERE own.caller = who AND own.is_answered AND own.at < clock_timestamp() - interval '1 minute';
            INSERT INTO oncebox.keyless_call VALUES (substr(key, 6, 32), whose.tenant, who, key, clock_timestamp(), false)
            ON CONFLICT ON CONSTRAINT keyless_call_pkey DO UPDATE
            SET (caller, event_key, at, is_answered) = (who, key, excluded.at, false);
        END IF;
    END IF;
    RETURN json_build_object('key', key, 'repeat', repeat, 'is_strict', (
        SELECT k.in_place AND NOT k.each_call FROM oncebox.kind k WHERE k.name = kind) IS TRUE)::text;
END $$;

CREATE FUNCTION oncebox.call_off(lease text, actor text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM oncebox.take_back(own, 'called_off', NULL, oncebox.actor(actor)) FROM (
        SELECT e AS own FROM oncebox.guarded_call g JOIN oncebox.effect e ON e.id = g.effect_id
        WHERE g.lease = oncebox.lease_of(oncebox.actor(actor), call_off.lease) AND g.outcome = 'created'
          AND e.attempt = 0 AND e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready')
        FOR NO KEY UPDATE OF e) locked;
END $$;

CREATE FUNCTION oncebox.mark_answered(key text, is_answered boolean) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE oncebox.keyless_call SET is_answered = $2 WHERE call = substr($1, 6, 32) AND event_key = $1
$$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;

-- A role that could record gets the functions that are new.
SELECT oncebox.admit(given.grantee) FROM pg_proc, aclexplode(proacl) given
WHERE oid = 'oncebox.record'::regproc AND given.grantee NOT IN (0, proowner);

-- A keyless call that has not ended must still be recognised. Its key has the digest of the call.
INSERT INTO oncebox.keyless_call
SELECT DISTINCT ON (1, 2) substr(i.event_key, 6, 32), i.tenant, '', i.event_key, i.created_at, false
FROM oncebox.effect e JOIN oncebox.intent i USING (id)
WHERE e.finished_at IS NULL AND i.event_key ~ '^call-[0-9a-f]{32}-[0-9]{8}$' ORDER BY 1, 2, i.id DESC;

-- Providers' ids are now searched too, so dispatchers index the history afresh.
UPDATE oncebox.term_cursor SET upto = 0;

CREATE TRIGGER note_spending AFTER INSERT OR UPDATE OR DELETE ON oncebox.spending
    FOR EACH ROW EXECUTE FUNCTION oncebox.note_spending();
