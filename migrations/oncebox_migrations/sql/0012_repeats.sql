-- schema.sql says what each of these is for.

-- The locks are taken in the order in which callers and dispatchers take theirs. Recording stops
-- first, which lets the dispatchers' open transactions end.
LOCK TABLE oncebox.decision IN ACCESS EXCLUSIVE MODE;
LOCK TABLE oncebox.intent IN EXCLUSIVE MODE;
LOCK TABLE oncebox.effects, oncebox.kinds, oncebox.lost_claim IN ACCESS EXCLUSIVE MODE;

DROP VIEW
    oncebox.kind_grant, oncebox.own_term, oncebox.own_history, oncebox.own_spending, oncebox.own_likeness,
    oncebox.own_loose_end, oncebox.own_intent, oncebox.own_effect, oncebox.own_decision, oncebox.own_run_note,
    oncebox.own_breaker, oncebox.own_undo_request, oncebox.own_tenant_pause, oncebox.own_kind_history,
    oncebox.own_report, oncebox.own_lost_claim, oncebox.own_effect_detail, oncebox.own_kind, oncebox.own_tally;

ALTER TABLE oncebox.kind
    ADD most_effects integer NOT NULL DEFAULT 1000, ADD each_call boolean NOT NULL DEFAULT false,
    ADD has_dependants boolean NOT NULL DEFAULT false;
ALTER TABLE oncebox.intent ADD names jsonb;
ALTER TABLE oncebox.effect ADD followed_by bigint, ADD twins bigint[], ADD doubt_cause text;
ALTER TABLE oncebox.lost_claim ADD payload_digest text;
ALTER TYPE oncebox.receipt ADD ATTRIBUTE repeat text, ADD ATTRIBUTE twins jsonb;

ALTER TABLE oncebox.kind ADD ordered_by text[], ADD is_follow_up boolean NOT NULL DEFAULT false;
ALTER TABLE oncebox.effect ADD line bigint, ADD credentials text, ADD unmade jsonb;
-- Every older dispatcher reads waits_for with each effect, so from here on it can do nothing to any.
ALTER TABLE oncebox.effect RENAME waits_for TO previous_reversal;
ALTER TABLE oncebox.effect RENAME held_by TO hold_key;
ALTER TABLE oncebox.effect ADD hold_type text, ADD is_reversal boolean NOT NULL DEFAULT false;
UPDATE oncebox.effect
SET hold_key = regexp_replace(hold_key, '^\w+ ', ''), hold_type = CASE split_part(hold_key, ' ', 1)
    WHEN 'cause' THEN 'fault' WHEN 'end' THEN 'ending' WHEN 'done' THEN 'success' WHEN 'subject' THEN 'subject'
    ELSE 'arrival' END
WHERE state = 'waiting' AND hold_key IS NOT NULL;
UPDATE oncebox.effect e SET is_reversal = true FROM oncebox.intent i
WHERE i.id = e.id AND e.follows_key IS NOT NULL AND i.idempotency_key ~ '#undo-[0-9a-f]+(/|$)'
  AND (e.finished_at IS NULL OR e.state = 'failed');

ALTER TABLE oncebox.loose_end RENAME TO pending_follow_up;
ALTER TABLE oncebox.pending_follow_up RENAME CONSTRAINT loose_end_task_check TO pending_follow_up_task_check;
ALTER INDEX oncebox.loose_end_pkey RENAME TO pending_follow_up_pkey;
ALTER INDEX oncebox.loose_end_by_time RENAME TO pending_follow_up_by_time;
ALTER SEQUENCE oncebox.loose_end_id_seq RENAME TO pending_follow_up_id_seq;
ALTER TABLE oncebox.dispatcher DROP catalog_level, ADD queue text;

ALTER TABLE oncebox.token DROP CONSTRAINT token_check;
WITH tokens AS (UPDATE oncebox.token SET digest = replace(digest, 'limited:', '') WHERE tenants IS NOT NULL)
UPDATE oncebox.session SET digest = replace(digest, 'limited:', ''), token_digest = replace(token_digest, 'limited:', '');

ALTER TABLE oncebox.spending ADD returned numeric NOT NULL DEFAULT 0;
ALTER TABLE oncebox.handle ADD heard_at timestamptz;
ALTER TABLE oncebox.report ADD occurred_at timestamptz;
ALTER TABLE oncebox.witness ADD is_retired boolean NOT NULL DEFAULT false;
ALTER TABLE oncebox.role_grant REPLICA IDENTITY FULL;
ALTER TABLE oncebox.role_grant ADD id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, REPLICA IDENTITY DEFAULT;

ALTER TABLE oncebox.undo NO INHERIT oncebox.undo_request;
INSERT INTO oncebox.undo_request SELECT * FROM oncebox.undo ON CONFLICT DO NOTHING;
DROP TABLE oncebox.undo;
ALTER TABLE oncebox.undo_request ADD is_open boolean NOT NULL DEFAULT true;
-- A failed effect may yet be reported as done, so its event must still be known to be undone.
INSERT INTO oncebox.undo_request
SELECT i.event_key, h.actor, NULL, i.tenant, false
FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id JOIN oncebox.history h ON h.effect_id = e.id
WHERE e.state = 'failed' AND h.event = 'undone' ON CONFLICT DO NOTHING;

-- The lineage is read afresh at the end, unless it has changed already.
UPDATE oncebox.lineage SET identity = '' WHERE identity IS NOT NULL AND NOT oncebox.has_moved();

UPDATE oncebox.kind k
SET ordered_by = CASE WHEN d ->> 'repeat' = 'upsert' THEN ARRAY(SELECT jsonb_array_elements_text(d -> 'bound')) END,
    is_follow_up = EXISTS (
        SELECT FROM oncebox.kind other
        JOIN oncebox.kind_version o ON (o.kind, o.version) = (other.name, other.version), CAST(o.definition AS jsonb) theirs
        WHERE NOT other.removed AND (jsonb_path_query_array(theirs, '$.undo.kind')
            || jsonb_path_query_array(theirs, '$.notify[*].kind')
            || jsonb_path_query_array(theirs, '$.policy[*].ask.kind')) ? k.name)
FROM oncebox.kind_version v, CAST(v.definition AS jsonb) d WHERE (v.kind, v.version) = (k.name, k.version);

-- `apply` works these out from a kind's parsed templates. For the kinds that are stored already, a
-- template counts as reading `key` if it has that word outside quotes and not after a dot.
UPDATE oncebox.kind k
SET has_dependants = stored.has_dependants, most_effects = stored.most_effects,
    each_call = stored.is_upsert AND stored.most_effects > 1
FROM (
    SELECT v.kind, v.version, d ? 'has_dependants' AS has_dependants, (d -> 'repeat' = '"upsert"') IS TRUE AS is_upsert,
           CASE WHEN d ->> 'several' IS NOT NULL THEN (d ->> 'several')::integer
                WHEN d ? 'has_dependants' OR d @? '$.after[*]' OR d ->> 'sql' IS NOT NULL THEN 1
                WHEN d #>> '{repeat,key_value}' !~ '\{\{(?:(?!\}\}).)*(?<![.?\w])key\M' THEN 1
                WHEN EXISTS (
                    SELECT FROM jsonb_path_query(
                        jsonb_build_array(d -> 'http', d -> 'smtp', d -> 'mcp', d -> 'facts'),
                        'strict $.** ? (@.type() == "string")') template,
                        regexp_matches(template #>> '{}', '\{\{.*?\}\}', 'g') expression
                    WHERE regexp_replace(expression[1], '"[^"]*"|''[^'']*''', '', 'g') ~ '(?<![.?\w])key\M') THEN 1
                ELSE 1000 END AS most_effects
    FROM oncebox.kind_version v, CAST(v.definition AS jsonb) d) stored
WHERE (stored.kind, stored.version) = (k.name, k.version);

DROP FUNCTION
    oncebox.sure_parts, oncebox.note_repeat, oncebox.compare, oncebox.is_let_go, oncebox.rule_for,
    oncebox.best_match, oncebox.replace_payload, oncebox.advice_on, oncebox.record_again,
    oncebox.try_settle, oncebox.settle, oncebox.end_as_reported, oncebox.grant_by_name, oncebox.is_own;

DROP TYPE oncebox.match;

CREATE TABLE oncebox.installation (
    id        uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    namespace text NOT NULL
);

CREATE TABLE oncebox.turn (
    digest   bytea PRIMARY KEY,
    began_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (fillfactor = 90);

CREATE TABLE oncebox.execution (
    tenant        text COLLATE "C",
    event_key     text COLLATE "C",
    name          text COLLATE "C",
    matched       int8multirange NOT NULL,
    heard         int8multirange NOT NULL,
    told          int8multirange NOT NULL,
    stopped_kinds text[] NOT NULL,
    latest        jsonb NOT NULL,
    PRIMARY KEY (tenant, event_key, name)
);

CREATE TABLE oncebox.call_id (
    digest    bytea PRIMARY KEY,
    execution text NOT NULL,
    outcome   text NOT NULL,
    effect_id bigint,
    cause     text,
    twins     bigint[],
    differs   text[] NOT NULL
);

CREATE TABLE oncebox.stopped_call (
    id        bigint PRIMARY KEY,
    at        timestamptz NOT NULL DEFAULT clock_timestamp(),
    tenant    text COLLATE "C" NOT NULL,
    event_key text COLLATE "C" NOT NULL,
    kind      text NOT NULL,
    first_key text COLLATE "C" NOT NULL,
    run       jsonb NOT NULL,
    run_at    timestamptz,
    actor     text NOT NULL,
    cause     text NOT NULL,
    twins     bigint[] NOT NULL,
    payload   jsonb,
    names     jsonb,
    review_at timestamptz,
    effect_id bigint
);

CREATE INDEX stopped_call_of_event ON oncebox.stopped_call (event_key, tenant);

CREATE INDEX stopped_call_by_twin ON oncebox.stopped_call USING gin (twins) WITH (fastupdate = off);

CREATE INDEX stopped_call_due ON oncebox.stopped_call (review_at) WHERE review_at IS NOT NULL;

CREATE INDEX stopped_call_kept ON oncebox.stopped_call (kind, at) WHERE payload IS NOT NULL;

CREATE TABLE oncebox.fact_turn (
    digest    text PRIMARY KEY,
    effect_id bigint NOT NULL
);

CREATE INDEX undo_request_open ON oncebox.undo_request (event_key, tenant) WHERE is_open;

CREATE TABLE oncebox.oauth_tokens (name text PRIMARY KEY, sealed text);

CREATE FUNCTION oncebox.keep_oauth_tokens(name text, sealed text) RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO oncebox.oauth_tokens AS kept VALUES ($1, $2)
    ON CONFLICT (name) DO UPDATE SET sealed = coalesce($2, kept.sealed) RETURNING kept.sealed
$$;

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
             oncebox.window_key, oncebox.may_use, oncebox.tenants_for, oncebox.schema_revision,
             oncebox.settle, oncebox.try_settle, oncebox.keep_oauth_tokens, oncebox.is_granted_by_name
         TO %1$s', grantee);
END $$;

CREATE FUNCTION oncebox.is_granted_by_name(kind text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.role_grant g
        WHERE g.kind = $1 AND pg_has_role(oncebox.caller(), to_regrole(quote_ident(g.role))::oid, 'USAGE')
          AND NOT pg_has_role(oncebox.caller(), current_user, 'USAGE'));
END $$;

CREATE FUNCTION oncebox.revision_for(known text) RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT version_num::text FROM oncebox.alembic_version';

CREATE OR REPLACE FUNCTION oncebox.lineage_now() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    tables constant text := concat((SELECT oid FROM pg_database WHERE datname = current_database()),
                                   '/', 'oncebox.effect'::regclass::oid);
    cluster text := '?';
    timeline text := '?';
BEGIN
    -- A server may deny either function, and the other then still tells something.
    IF has_function_privilege('pg_control_system()'::regprocedure, 'EXECUTE') THEN
        cluster := (pg_control_system()).system_identifier;
    END IF;
    -- Neon stays on PostgreSQL's first timeline through a restore, and has timelines of its own.
    timeline := coalesce(nullif(current_setting('neon.timeline_id', true), ''),
                         left(pg_walfile_name(pg_current_wal_insert_lsn()), 8));
    RETURN concat_ws(' ', cluster, timeline, tables);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state
    OR internal_error OR undefined_function OR raise_exception THEN
    RETURN concat_ws(' ', cluster, timeline, tables);
END $$;

CREATE TABLE oncebox.lost_event (
    kind      text NOT NULL,
    tenant    text COLLATE "C" NOT NULL,
    event_key text COLLATE "C" NOT NULL,
    since     timestamptz NOT NULL,
    PRIMARY KEY (kind, tenant, event_key)
);

CREATE FUNCTION oncebox.lost_claim_on(effect_id bigint) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT coalesce(
            (SELECT to_json(l) FROM oncebox.lost_claim l WHERE (l.kind, l.key) = (i.kind, i.idempotency_key)),
            (SELECT json_build_object('since', l.since) FROM oncebox.lost_event l
             WHERE (l.kind, l.tenant, l.event_key) = (i.kind, i.tenant, i.event_key)
               AND NOT (SELECT reached FROM oncebox.effect WHERE id = effect_id)))
        FROM oncebox.intent i WHERE i.id = effect_id);
END $$;

CREATE FUNCTION oncebox.may_send(of_kind text, who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT (oncebox.has_moved() OR oncebox.has_forgotten(who, last_beat, effect, number)
                OR oncebox.is_held(of_kind));
END $$;

CREATE OR REPLACE FUNCTION oncebox.is_agents_refusal(e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN e.state = 'failed' AND e.progress IS NULL AND e.follows_key IS NULL
        AND (SELECT bool_or(h.event = 'refused' AND h.attempt = e.attempt) AND NOT bool_or(
                        h.event IN ('unknown', 'lease_lost', 'retried', 'resolved', 'cancelled',
                                    'called_off', 'undone', 'rewound')
                        OR h.event = 'approved' AND h.payload_digest IS NOT NULL)
             FROM oncebox.history h WHERE h.effect_id = e.id);
END $$;

CREATE FUNCTION oncebox.is_refusal(i oncebox.intent, e oncebox.effect) RETURNS boolean LANGUAGE sql STABLE
RETURN e.state IN ('failed', 'rejected') AND (e.followed_by IS NOT NULL
    OR NOT e.erased AND i.replacements < 5 AND (e.correctable AND e.ask IS NULL OR oncebox.is_agents_refusal(e)));

CREATE FUNCTION oncebox.is_old_refusal(i oncebox.intent, e oncebox.effect) RETURNS boolean LANGUAGE sql STABLE
RETURN e.finished_at <= clock_timestamp() - interval '10 minutes' OR oncebox.is_superseded(i);

CREATE FUNCTION oncebox.was_left_to_agent(effect_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i, oncebox.kind k
        WHERE e.id = effect_id AND i.id = effect_id AND k.name = e.kind
          AND (k.may_correct OR i.run ->> 'execution' IS NOT NULL) AND oncebox.is_agents_refusal(e));
END $$;

CREATE OR REPLACE FUNCTION oncebox.is_open_refusal(effect_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN oncebox.was_left_to_agent(effect_id) AND EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i
        WHERE e.id = effect_id AND i.id = effect_id AND e.followed_by IS NULL AND oncebox.may_see(e.kind, e.tenant)
          AND oncebox.is_refusal(i, e) AND NOT oncebox.is_old_refusal(i, e));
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

CREATE OR REPLACE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE (SELECT has_table_privilege('oncebox.effect'::regclass, 'SELECT')
              AND (current_setting('oncebox.tenants', true) <> '') IS NOT TRUE)
   OR kind = ANY (ARRAY(SELECT name FROM oncebox.kind WHERE oncebox.tenants_for(name) IS NULL))
   OR (kind, tenant) IN (SELECT name, unnest(oncebox.tenants_for(name)) FROM oncebox.kind);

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
       k.is_follow_up AND NOT oncebox.is_granted_by_name(k.name) AS is_follow_up
FROM oncebox.kind k
JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
WHERE NOT k.removed AND oncebox.may_use(k.name);

CREATE VIEW oncebox.transition (event, sources, targets, cause) AS VALUES
    ('recorded', '{new}'::text[], '{proposed}'::text[], 'An agent recorded it.'),
    ('replaced', '{rejected}', '{proposed}', 'The agent corrected a rejected payload.'),
    ('replaced', '{failed}', '{proposed}', 'The agent corrected what the provider refused.'),
    ('rescheduled', '{proposed,waiting,awaiting_approval,ready}', '{proposed}', 'The agent gave it a new time.'),
    ('called_off', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}', 'The agent cancelled it.'),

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

    ('claimed', '{proposed,waiting,ready}', '{running}', 'A dispatcher took a lease on it.'),
    ('window_closed', '{ready}', '{in_doubt}', 'The provider may have forgotten its key.'),
    ('account_changed', '{ready}', '{in_doubt}', 'Its connection now names another account.'),
    ('confirmed', '{running}', '{done}', 'The provider confirmed the call.'),
    ('accepted', '{running}', '{done,accepted}', 'The provider will answer later.'),
    ('not_sent', '{running}', '{ready,done,failed,in_doubt}', 'The call did nothing.'),
    ('refused', '{running}', '{done,failed,in_doubt}', 'The provider said no.'),
    ('unknown', '{running}', '{ready,done,in_doubt}', 'The call may have acted.'),
    ('lease_lost', '{running}', '{ready,done,failed,in_doubt}', 'Its dispatcher fell silent.'),
    ('late_confirmed', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}', '{done}',
     'An old attempt was confirmed.'),
    ('late_accepted', '{proposed,waiting,awaiting_approval,ready,in_doubt}', '{accepted}',
     'An old attempt was accepted.'),
    ('overdue', '{accepted}', '{in_doubt}', 'No report came by its deadline.'),
    ('rewound', '{proposed,waiting,ready}', '{ready}', 'It may have been sent in a gap, and has a key.'),
    ('rewound', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled}', '{in_doubt}',
     'It may have been sent in a gap.'),

    ('reported', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}', '{done}',
     'It says that it happened.'),
    ('reported', '{ready,done,in_doubt,accepted}', '{failed}', 'It failed, or was returned.'),
    ('looked_up', '{in_doubt}', '{in_doubt}', 'The answer proved nothing.'),
    ('looked_up', '{accepted}', '{accepted}', 'It has not ended yet.'),
    ('found', '{in_doubt,accepted}', '{done}', 'The provider has it.'),
    ('found_failed', '{in_doubt,accepted}', '{failed}', 'The provider shows it as failed.'),
    ('found_absent', '{in_doubt}', '{proposed,failed,cancelled}', 'The provider lacks it.'),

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

CREATE FUNCTION oncebox.require_transition(source text, event text, target text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM oncebox.transition t
                   WHERE t.event = $2 AND source = ANY (t.sources) AND target = ANY (t.targets)) THEN
        RAISE EXCEPTION 'No effect goes from % to % by the event %. This is a fault in Oncebox. Please report it.',
            source, target, event;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION oncebox.has_ended(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN state IN ('done', 'failed', 'rejected', 'cancelled');

CREATE FUNCTION oncebox.did_not_happen(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN state IN ('failed', 'rejected', 'cancelled');

CREATE FUNCTION oncebox.follow_up_rule(e oncebox.effect, from_state text) RETURNS TABLE (is_needed boolean)
LANGUAGE sql STABLE AS $$
    SELECT e.state NOT IN (from_state, 'running') AND (
        (SELECT e.state = ANY (followed_on) FROM oncebox.kind WHERE name = e.kind)
        OR e.follows_key IS NOT NULL AND e.finished_at IS NOT NULL
        OR e.line IS NOT NULL AND e.state NOT IN ('proposed', 'ready') AND (
            SELECT true FROM oncebox.effect WHERE line = e.line AND id > e.id AND finished_at IS NULL LIMIT 1)
        OR (e.gated_at IS NOT NULL OR from_state = 'waiting') AND e.state NOT IN ('proposed', 'waiting', 'ready')
           AND (SELECT true FROM oncebox.effect WHERE state = 'waiting' AND hold_key = e.id::text LIMIT 1)
        OR (from_state IN ('running', 'accepted', 'in_doubt') OR e.state = 'done')
           AND (SELECT EXISTS (SELECT FROM oncebox.undo_request))
           AND (SELECT true FROM oncebox.intent JOIN oncebox.undo_request USING (event_key, tenant)
                WHERE id = e.id))
$$;

CREATE FUNCTION oncebox.move(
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
         subject, has_turn, line, masks, twins, doubt_cause, bytes, provider_key, reference, reply, result)
      = (e.state, clock_timestamp(), e.finished_at, e.reason, e.due_at, e.waiting_since, e.gated_at,
         e.doubt_since, e.revision, e.generation, e.tries, e.retried_for, e.reached, e.correctable, e.correction,
         e.approvals, e.verdict, e.facts, e.results, e.subject, e.has_turn, e.line, e.masks, e.twins,
         e.doubt_cause, e.bytes, e.provider_key, e.reference, e.reply, e.result)
    WHERE own.id = e.id;
    INSERT INTO oncebox.history
        (effect_id, revision, attempt, event, state, actor, reason, detail, payload_digest, run_id, run_tenant)
    VALUES (e.id, e.revision, e.attempt, event, e.state, actor, said, detail,
            CASE WHEN payload IS NOT NULL THEN oncebox.digest(payload) END, run_id,
            CASE WHEN run_id IS NULL THEN '' ELSE e.tenant END);
    -- One that is back at the gate takes its share afresh there.
    UPDATE oncebox.spending s
    SET amount = (s.amount + s.returned) * (NOT is_returned)::integer,
        returned = (s.amount + s.returned) * is_returned::integer
    FROM (SELECT oncebox.did_not_happen(e.state) OR e.state = 'proposed') share (is_returned)
    WHERE s.effect_id = e.id;
    INSERT INTO oncebox.pending_follow_up (effect_id, kind, state, attempt, task)
    SELECT e.id, e.kind, e.state, e.attempt, task
    FROM oncebox.follow_up_rule(e, from_state), unnest(ARRAY['wake', 'notify', 'undo']) task WHERE is_needed;
END $$;

CREATE VIEW oncebox.scoped_tally AS
SELECT spans.span, CASE spans.span WHEN 0 THEN 'epoch' ELSE t.at END AS at,
       split_part(each.key, ' ', 1) AS measure, substr(each.key, strpos(each.key, ' ') + 1) AS label,
       each.value::numeric AS value
FROM (VALUES (60, 60), (3600, 3600), (0, 3600)) spans (span, stored)
JOIN oncebox.tenant_tally t ON t.span = spans.stored, jsonb_each(t.counts) each
WHERE t.tenant = ANY (current_setting('oncebox.tenants')::text[]);

CREATE FUNCTION oncebox.key_problem(what text, value text) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN value ~ ('^\s*(nan|<?nil>?|\[undefined\]|[A-Za-z]+[-_:/])\s*$|(^|[-_:/ ])(null|NULL|NaN)\s*$'
                  '|(^|[-_:/ ])(None|undefined|\[object Object\]|<no value>|\{[a-z_.]+\})([-_:/ ]|$)|\$\{|\{\{[^#]*$')
        THEN format('The %s is %s, which looks like an expression that found nothing. Check that it reads the input event.',
                    what, to_json(left(value, 80)))
    ELSE oncebox.name_problem(what, value)
END;

CREATE FUNCTION oncebox.call_problem(field text, value jsonb, run jsonb) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN CASE
        WHEN run ->> 'execution' IS NULL THEN format(
            'run.%s needs run.execution, a fresh id for each pass of the agent over the event. Pass that too.', field)
        WHEN field = 'on_doubt' THEN CASE WHEN value ->> 0 NOT IN ('stop', 'review')
            THEN 'run.on_doubt must be stop or review.' END
        WHEN jsonb_typeof(value) = 'array' THEN CASE WHEN value @? 'strict $[*] ? (@.type() != "string")'
            THEN format('run.%s must be a list of names.', field) END
        ELSE oncebox.key_problem('run ' || field, value ->> 0) END;
END $$;

CREATE OR REPLACE FUNCTION oncebox.run_problem(run jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    types constant jsonb := '{"id": ["string"], "step": ["string", "number"],
        "workflow": ["string"], "tools_used": ["array"], "recommendations": ["array"],
        "cost": ["number"], "traceparent": ["string"], "conversation": ["string"],
        "execution": ["string"], "agent": ["string"], "call_id": ["string"], "retry_id": ["string"], "resumed": ["boolean"],
        "kinds": ["array"], "bound": ["array"], "on_doubt": ["string"]}';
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
                          'retry_id, resumed, kinds, bound and on_doubt.',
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

CREATE OR REPLACE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    effect_id constant bigint := (
        SELECT (SELECT e.id FROM oncebox.effect e
                WHERE e.id = i.id
                  AND (e.finished_at IS NOT NULL OR e.state IN ('in_doubt', 'accepted', 'awaiting_approval'))
                  AND oncebox.may_see(e.kind, e.tenant))
        FROM oncebox.intent i WHERE i.idempotency_key = key AND i.kind = kind);
    seen record;
BEGIN
    IF effect_id IS NULL THEN
        RETURN NULL;
    END IF;
    SELECT * INTO seen FROM oncebox.effect_detail e WHERE e.id = effect_id;
    seen.facts := NULL;
    RETURN to_json(seen)::text;
END $$;

CREATE OR REPLACE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL)
RETURNS oncebox.receipt LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, outcome, NULL, '{}', NULL, reason, NULL, kind, NULL, false, NULL, NULL,
           NULL, NULL, NULL, NULL)::oncebox.receipt;

CREATE OR REPLACE FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[] DEFAULT '{}')
RETURNS oncebox.receipt LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT ROW(e.id, outcome, e.state, differs, e.result, e.reason, e.reply, e.kind,
                   e.idempotency_key, e.correctable, NULL, NULL, NULL, e.tenant, NULL, NULL)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;

CREATE FUNCTION oncebox.target_of(reference text, root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF strpos(reference, '%') > 0 THEN
        SELECT convert_from(string_agg(
                   CASE length(piece[1]) WHEN 3 THEN decode(substr(piece[1], 2), 'hex')
                        ELSE convert_to(piece[1], 'UTF8') END, '' ORDER BY place), 'UTF8')
        INTO reference
        FROM regexp_matches(reference, '%[0-9A-Fa-f]{2}|.', 'g') WITH ORDINALITY AS pieces (piece, place);
    END IF;
    RETURN root #> ARRAY(SELECT replace(replace(step, '~1', '/'), '~0', '~')
                         FROM unnest((string_to_array(reference, '/'))[2:]) step);
END $$;

CREATE FUNCTION oncebox.schema_parts(schemas jsonb[], root jsonb, with_choices boolean DEFAULT false)
RETURNS jsonb[] LANGUAGE sql IMMUTABLE AS $$
    WITH RECURSIVE parts (part) AS (
        SELECT unnest(schemas)
        UNION
        SELECT further FROM parts, LATERAL (
            SELECT oncebox.target_of(part ->> '$ref', root)
            UNION ALL
            SELECT jsonb_path_query(part, '$.allOf[*]')
            UNION ALL
            SELECT unnest(array_agg(choice))
            FROM jsonb_array_elements(coalesce(part -> 'anyOf', '[]') || coalesce(part -> 'oneOf', '[]')) choice
            WHERE choice <> '{"type": "null"}' HAVING count(*) = 1 OR with_choices
        ) found (further)
        WHERE jsonb_typeof(further) = 'object'
    )
    SELECT array_agg(part) FROM parts
$$;

CREATE OR REPLACE FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
#variable_conflict use_variable
DECLARE
    field record;
BEGIN
    IF jsonb_typeof(value) = 'array' THEN
        parts := oncebox.schema_parts(ARRAY(SELECT part -> 'items' FROM unnest(parts) part), root);
        RETURN (
            SELECT coalesce(jsonb_agg(oncebox.with_defaults(item, parts, root) ORDER BY place), '[]')
            FROM jsonb_array_elements(value) WITH ORDINALITY AS listed (item, place));
    ELSIF jsonb_typeof(value) = 'object' THEN
        FOR field IN
            SELECT name, oncebox.schema_parts(array_agg(schema), root) AS parts
            FROM unnest(parts) part, jsonb_each(part -> 'properties') AS declared (name, schema)
            WHERE NOT value ? name OR jsonb_typeof(value -> name) IN ('object', 'array')
            GROUP BY name
        LOOP
            value := value || CASE WHEN value ? field.name
                THEN jsonb_build_object(
                    field.name, oncebox.with_defaults(value -> field.name, field.parts, root))
                ELSE coalesce((SELECT jsonb_build_object(field.name, part -> 'default')
                               FROM unnest(field.parts) part WHERE part ? 'default' LIMIT 1), '{}')
            END;
        END LOOP;
    END IF;
    RETURN value;
END $$;

CREATE OR REPLACE FUNCTION oncebox.spelt_out(kind text, payload jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN schema @? 'strict $.**.default'
                    THEN oncebox.with_defaults($2, oncebox.schema_parts(ARRAY[schema], schema), schema)
                    ELSE $2 END
        FROM oncebox.kind k JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version),
             CAST(v.definition -> 'schema' AS jsonb) schema
        WHERE k.name = $1);
END $$;

CREATE FUNCTION oncebox.is_enum_value(value jsonb, path text[], schema jsonb) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    parts jsonb[] := oncebox.schema_parts(ARRAY[schema], schema, true);
    step text;
BEGIN
    FOREACH step IN ARRAY path LOOP
        parts := oncebox.schema_parts(ARRAY(
            SELECT unnest(CASE WHEN step IS NULL
                THEN ARRAY(SELECT jsonb_path_query(part, '$.prefixItems[*]')) || (part -> 'items')
                ELSE ARRAY[coalesce(part -> 'properties' -> step, part -> 'additionalProperties')] END)
            FROM unnest(parts) part), schema, true);
    END LOOP;
    RETURN EXISTS (SELECT FROM unnest(parts) part WHERE part -> 'enum' @> value OR part -> 'const' = value);
END $$;

CREATE FUNCTION oncebox.names_in(payload jsonb, schema jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET jit = off AS $$
DECLARE
    prose constant text[] := '{answer,body,caption,comment,content,desc,description,detail,explanation,
        feedback,greeting,heading,headline,html,instruction,justification,markdown,memo,message,msg,note,
        prompt,question,rationale,reason,remark,reply,response,subject,summary,text,title}';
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
            SELECT path, value, rtrim(lower(substring(field FROM '([A-Z]?[a-z]+|[A-Z]+s?)[^A-Za-z]*$')), 's') AS word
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
                  ELSE (word = ANY (prose)) IS NOT TRUE END
              AND CASE WHEN listed @> value THEN NOT oncebox.is_enum_value(value, path, schema) ELSE true END
            GROUP BY 1)
        SELECT coalesce(jsonb_object_agg(path, names), '{}') FROM named);
END $$;

CREATE FUNCTION oncebox.each_name(names jsonb) RETURNS SETOF text LANGUAGE sql IMMUTABLE AS $$
    SELECT string_to_table(value, ' ') FROM jsonb_each_text(names)
$$;

CREATE FUNCTION oncebox.name_the_same(first jsonb, second jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN first || second = second || first;

CREATE TYPE oncebox.comparison AS (
    is_equal  boolean,
    differs   text[],
    conflicts text[],
    stands    jsonb,
    uncorrected text[]
);

CREATE FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb)
RETURNS oncebox.comparison LANGUAGE plpgsql STABLE AS $$
DECLARE
    correction jsonb := e.correction;
    m oncebox.comparison;
    spelt jsonb;
    first jsonb;
    standing jsonb;
BEGIN
    IF i.payload = payload AND correction IS NULL THEN
        RETURN ROW(true, '{}', '{}', NULL, NULL)::oncebox.comparison;
    END IF;
    spelt := oncebox.spelt_out(k.name, payload);
    IF i.digests IS NULL THEN
        first := oncebox.spelt_out(k.name, i.payload);
        correction := oncebox.spelt_out(k.name, correction);
        standing := coalesce(correction, first);
        m.differs := oncebox.differing_fields(first, spelt);
        m.stands := (SELECT jsonb_object_agg(field, standing -> field)
                     FROM unnest(oncebox.differing_fields(standing, spelt)) field);
        payload := spelt;
    ELSE
        first := coalesce(i.digests -> 'spelt_out', i.digests -> 'payload');
        correction := nullif(i.digests -> 'correction', 'null');
        payload := oncebox.field_digests(i.id, payload);
        spelt := oncebox.field_digests(i.id, spelt);
        m.differs := ARRAY(
            SELECT field FROM unnest(oncebox.differing_fields(i.digests -> 'payload', payload)) field
            WHERE first -> field IS DISTINCT FROM spelt -> field);
    END IF;
    m.is_equal := m.differs = '{}' OR (correction = payload) IS TRUE;
    m.conflicts := ARRAY(
        SELECT field FROM unnest(m.differs) field
        WHERE field <> ALL (k.may_differ)
          AND (correction - k.may_differ = payload - k.may_differ) IS NOT TRUE);
    RETURN m;
END $$;

CREATE TYPE oncebox.call AS (
    k           oncebox.kind,
    tenant      text,
    event_key   text,
    first_key   text,
    payload     jsonb,
    run         jsonb,
    run_at      timestamptz,
    actor       text,
    execution   text,
    has_several boolean,
    core        jsonb,
    schema      jsonb,
    bound       text[],
    names       jsonb,
    seen        oncebox.execution,
    began_at    timestamptz
);

CREATE FUNCTION oncebox.read_call(
    k oncebox.kind, tenant text, key text, payload jsonb, run jsonb, run_at timestamptz, actor text
) RETURNS oncebox.call LANGUAGE plpgsql STABLE AS $$
DECLARE
    c oncebox.call := ROW(
        k, coalesce(tenant, ''), key, oncebox.tenants_key(tenant, oncebox.effect_key(key, k.one_per, payload)),
        payload, run, run_at, actor, run ->> 'execution', k.several IS NOT NULL, '{}',
        NULL, NULL, NULL, NULL, NULL)::oncebox.call;
    defaults jsonb;
BEGIN
    IF c.execution IS NULL AND NOT c.has_several THEN
        RETURN c;
    END IF;
    SELECT (v.definition -> 'schema')::jsonb, ARRAY(SELECT json_array_elements_text(v.definition -> 'bound'))
    INTO c.schema, c.bound FROM oncebox.kind_version v WHERE (v.kind, v.version) = (k.name, k.version);
    defaults := jsonb_path_query_array(c.schema, 'strict $.**.default', silent => true);
    c.core := CASE WHEN defaults = '[]' THEN payload - k.may_differ ELSE (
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

CREATE FUNCTION oncebox.names_from_model(c oncebox.call) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT oncebox.each_name(oncebox.names_in(c.payload - (c.k).may_differ - c.bound, c.schema))
    EXCEPT
    SELECT unnest(ARRAY[given #>> '{}', lower(given #>> '{}')])
    FROM jsonb_path_query(c.schema, 'strict $.**.default', silent => true) given
$$;

CREATE FUNCTION oncebox.remarks_among(fields text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT field FROM unnest(fields) field
                 WHERE field ~* '(comment|description|explanation|justification|memo|note|rationale|reason|remark)s?$')
$$;

CREATE TYPE oncebox.sibling AS (
    id               bigint,
    is_of_event      boolean,
    is_matched       boolean,
    stands           boolean,
    equality         integer,
    is_reworded      boolean,
    is_restated      boolean,
    is_done          boolean,
    names_the_same   boolean,
    shares_a_name    boolean,
    needs_a_person   boolean,
    is_denied        boolean,
    is_heard         boolean,
    is_open_refusal  boolean,
    is_replaceable   boolean,
    is_tried_again   boolean,
    is_old_refusal   boolean,
    was_recorded_now boolean
);

CREATE FUNCTION oncebox.is_correctable(k oncebox.kind, i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE sql STABLE
RETURN e.followed_by IS NULL AND oncebox.is_refusal(i, e)
    AND (e.state = 'rejected' OR k.may_correct AND NOT oncebox.is_old_refusal(i, e));

CREATE FUNCTION oncebox.stands(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF e.state NOT IN ('failed', 'rejected') THEN
        RETURN true;
    ELSIF c.execution IS NOT NULL OR e.followed_by IS NOT NULL THEN
        RETURN NOT oncebox.is_refusal(i, e);
    END IF;
    RETURN NOT oncebox.is_correctable(c.k, i, e) AND (
        NOT c.has_several OR e.state = 'rejected' OR e.progress IS NOT NULL OR oncebox.is_superseded(i)
        OR (c.k).may_correct AND oncebox.is_agents_refusal(e) AND oncebox.is_old_refusal(i, e)
        OR EXISTS (SELECT FROM oncebox.history h
                   WHERE h.effect_id = e.id AND h.event IN ('cancelled', 'called_off', 'undone')));
END $$;

CREATE FUNCTION oncebox.relate(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS oncebox.sibling
LANGUAGE plpgsql STABLE AS $$
DECLARE
    k constant oncebox.kind := c.k;
    m constant oncebox.comparison := oncebox.compare(k, i, e, c.payload);
    s oncebox.sibling;
    names jsonb;
    corrected jsonb;
BEGIN
    s.id := i.id;
    s.is_of_event := i.event_key = c.event_key;
    s.was_recorded_now := (i.run ->> 'execution' = c.execution) IS TRUE;
    s.is_matched := s.was_recorded_now AND s.is_of_event OR ((c.seen).matched @> i.id) IS TRUE;
    s.stands := oncebox.stands(c, i, e);
    s.equality := CASE WHEN m.is_equal THEN 0 ELSE (
        SELECT 1 + (min(a.round) < i.replacements)::integer FROM oncebox.answered_call a
        WHERE a.effect_id = i.id AND a.digest = (SELECT oncebox.call_digest(i.id, k.name, c.payload))) END;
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
        -- Without an amount, as for two replies on one ticket, the words may be all that is asked for.
        IF NOT s.is_of_event AND m.conflicts <@ oncebox.remarks_among(m.conflicts) THEN
            s.is_restated := EXISTS (SELECT FROM oncebox.names_from_model(c)) AND (s.needs_a_person OR EXISTS (
                SELECT FROM jsonb_each(c.payload) WHERE jsonb_typeof(value) = 'number' AND NOT c.names ? key));
        END IF;
        -- Calls in one transaction, as a plan's are, cannot be retries of each other.
        s.is_heard := k.each_call AND ((c.seen).heard @> i.id
            OR s.was_recorded_now AND (i.transaction_id = pg_current_xact_id_if_assigned()) IS TRUE
            OR NOT s.is_matched AND EXISTS (
            SELECT FROM oncebox.execution x
            WHERE (x.tenant, x.event_key) = (c.tenant, i.event_key) AND x.heard @> i.id));
    END IF;

    s.is_open_refusal := NOT s.stands AND e.followed_by IS NULL AND s.is_of_event;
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
    END IF;
    RETURN s;
END $$;

CREATE FUNCTION oncebox.may_resemble(payload jsonb, names jsonb, core jsonb, own_names jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (payload @> core OR own_names IS NOT NULL AND oncebox.name_the_same(names, own_names)) IS NOT FALSE;

CREATE FUNCTION oncebox.is_under_key(i oncebox.intent, one_per text[], first_key text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN starts_with(i.idempotency_key, first_key) AND coalesce(
    oncebox.tenants_key(i.tenant, oncebox.effect_key(i.event_key, one_per, i.payload)) = first_key,
    substr(i.idempotency_key, length(first_key) + 1) ~ '^(#[0-9]+)?$');

CREATE FUNCTION oncebox.could_have_recorded(c oncebox.call, i oncebox.intent) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN i.run ->> 'agent' IS NOT DISTINCT FROM c.run ->> 'agent'
        AND (i.kind = (c.k).name OR i.run ->> 'execution' IS NOT NULL
             AND (nullif(c.run -> 'kinds', 'null') ? i.kind) IS NOT FALSE AND oncebox.may_see(i.kind, i.tenant)
             AND (NOT (c.seen).told @> i.id OR (c.k).name = ANY ((c.seen).stopped_kinds) OR EXISTS (
                 -- A stop about something else has not made the model think about this effect.
                 SELECT oncebox.names_from_model(c) INTERSECT SELECT oncebox.each_name(i.names)
                 EXCEPT SELECT oncebox.each_name(s.names) FROM oncebox.stopped_call s
                        WHERE (s.event_key, s.tenant, s.run ->> 'execution') = (c.event_key, c.tenant, c.execution))))
        AND NOT EXISTS (
            SELECT FROM oncebox.kind other, unnest(other.one_per) field
            WHERE other.name = i.kind AND field = ANY (c.bound) AND i.payload -> field <> c.payload -> field);
END $$;

CREATE FUNCTION oncebox.stops_repeated_by(c oncebox.call) RETURNS SETOF oncebox.stopped_call
LANGUAGE sql STABLE AS $$
    SELECT * FROM oncebox.stopped_call s
    WHERE s.event_key = c.event_key AND s.tenant = c.tenant AND s.first_key = c.first_key
      AND s.kind = (c.k).name AND s.effect_id IS NULL
      AND (s.run ->> 'execution' = c.execution OR c.run -> 'resumed' = 'true')
      AND ((c.k).one_per <> '{}' OR (c.names @> s.names) IS NOT FALSE)
$$;

CREATE TYPE oncebox.survey AS (
    siblings          oncebox.sibling[],
    unmatched         bigint[],
    has_unmatched_own boolean,
    all_unmatched     bigint[],
    latest            bigint,
    countered_by      bigint,
    count             integer,
    newest            bigint,
    is_full           boolean,
    was_stopped       boolean
);

CREATE FUNCTION oncebox.survey(c oncebox.call) RETURNS oncebox.survey LANGUAGE plpgsql STABLE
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
              AND (e.state IN ('awaiting_approval', 'failed', 'rejected')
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
            WHERE (SELECT NOT oncebox.is_refusal(i, e) FROM oncebox.intent i, oncebox.effect e
                   WHERE i.id = asked.id AND e.id = asked.id) LIMIT 1);
    END IF;
    IF s.count >= k.most_effects THEN
        -- Refusals do not use up `several`, but an agent cannot go on being refused for ever either.
        SELECT count(*) >= k.most_effects OR s.count - count(*) >= 1000 INTO s.is_full
        FROM oncebox.effect e WHERE e.id = ANY (series)
          AND (e.state NOT IN ('failed', 'rejected')
               OR NOT oncebox.is_refusal((SELECT i FROM oncebox.intent i WHERE i.id = e.id), e));
    END IF;
    -- The hour counts from the event's first call, so that a late redelivery is judged as the first was.
    s.siblings := s.siblings || ARRAY(
        SELECT oncebox.relate(c, i, e) FROM oncebox.intent i, LATERAL (
            SELECT own FROM oncebox.effect own WHERE own.id = i.id OFFSET 0) found (e)
        WHERE i.run ->> 'conversation' = c.run ->> 'conversation' AND i.tenant = c.tenant
          AND i.event_key <> c.event_key AND i.kind = k.name AND (e).follows_key IS NULL
          AND coalesce((e).finished_at > c.began_at - interval '1 hour', true)
          AND (i.replacements > 0 OR (e).correction IS NOT NULL
               OR (i.payload @> (SELECT core - oncebox.remarks_among(ARRAY(SELECT jsonb_object_keys(core))))) IS NOT FALSE));
    IF EXISTS (SELECT FROM unnest(s.siblings) WHERE equality IS NOT NULL AND is_done AND id = s.latest) THEN
        s.countered_by := (
            SELECT max(i.id) FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
            WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.event_key = c.event_key
              AND i.id > s.latest AND i.kind <> k.name AND e.state = 'done'
              AND (matched @> i.id OR i.run ->> 'execution' = c.execution)
              AND EXISTS (SELECT oncebox.names_from_model(c) INTERSECT SELECT oncebox.each_name(i.names)));
    END IF;
    s.was_stopped := EXISTS (SELECT FROM oncebox.stops_repeated_by(c));
    RETURN s;
END $$;

CREATE TYPE oncebox.verdict AS (action text, effect_id bigint, cause text, twins bigint[]);

CREATE FUNCTION oncebox.judge(c oncebox.call, s oncebox.survey) RETURNS oncebox.verdict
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
    SELECT id, line, is_tried_again INTO repeated FROM unnest(s.siblings) each, LATERAL (SELECT CASE
        WHEN equality IS NULL THEN CASE WHEN is_reworded AND is_of_event AND stands AND CASE
            WHEN is_matched OR NOT is_in_a_run THEN NOT c.has_several AND is_heard IS NOT TRUE ELSE true END
            THEN 4 END
        WHEN is_plain OR is_of_event AND NOT is_matched THEN 2
        WHEN is_of_event AND ((c.k).most_effects = 1 OR is_replaceable) THEN 3
        WHEN stands AND NOT is_heard AND (needs_a_person AND NOT is_of_event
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
               names_the_same OR is_replaceable OR id = s.newest AND (shares_a_name OR NOT was_recorded_now))) AS late
    INTO doubts FROM unnest(s.siblings);
    v.cause := CASE WHEN s.unmatched <> '{}' THEN 'other_choice'
                    WHEN doubts.line_7 IS NOT NULL THEN 'same_request'
                    WHEN doubts.line_6 IS NOT NULL THEN 'same_things'
                    WHEN doubts.late IS NOT NULL THEN 'late_correction' END;
    IF v.cause IS NULL OR s.was_stopped AND s.has_unmatched_own IS NOT TRUE
        AND coalesce(doubts.line_6, doubts.line_7, doubts.late) IS NULL
    THEN
        RETURN ROW(v.action, v.effect_id, NULL, NULL)::oncebox.verdict;
    END IF;
    v.twins := ARRAY(
        SELECT id FROM unnest(doubts.line_7 || doubts.line_6 || s.unmatched || doubts.late)
                       WITH ORDINALITY AS twin (id, place)
        GROUP BY id ORDER BY min(place) LIMIT 10);
    IF NOT s.was_stopped AND (c.run ->> 'on_doubt' = 'review') IS NOT TRUE THEN
        v.action := 'stop';
    END IF;
    RETURN v;
END $$;

CREATE FUNCTION oncebox.try_plan(kind text, payload jsonb, earlier jsonb, run jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    k oncebox.kind;
    c oncebox.call;
    s oncebox.survey;
    v oncebox.verdict;
    i oncebox.intent;
    e oncebox.effect;
    planned record;
    sibling oncebox.sibling;
    takes_up bigint[] := '{}';
    problem text;
BEGIN
    SELECT * INTO k FROM oncebox.kind WHERE name = kind AND oncebox.may_use(name);
    problem := coalesce(
        CASE WHEN k.name IS NULL THEN format('You may record no kind named %s.', to_json(left(kind, 80))) END,
        oncebox.json_problem('payload', payload, 256), oncebox.run_problem(run || '{"execution": "plan"}'),
        oncebox.batch_problem(earlier, '{payload,names,action}'));
    IF problem IS NOT NULL THEN
        RETURN jsonb_build_object('problem', problem);
    END IF;
    c := oncebox.read_call(k, NULL, '', payload, (run - 'on_doubt') || '{"execution": "plan"}', NULL, NULL);
    c.seen := oncebox.new_execution(c);
    SELECT kind, '', c.run, 0, 0, false INTO e.kind, i.event_key, i.run, i.replacements, s.count, s.was_stopped;
    FOR planned IN
        SELECT * FROM ROWS FROM (jsonb_to_recordset(earlier) AS (payload jsonb, names jsonb, action text))
            WITH ORDINALITY AS listed (payload, names, action, place)
        WHERE jsonb_typeof(listed.payload) = 'object' AND (jsonb_typeof(listed.names) = 'object') IS NOT FALSE
          AND oncebox.effect_key('', k.one_per, listed.payload) = c.first_key
    LOOP
        IF planned.action = 'stop' THEN
            s.was_stopped := s.was_stopped OR k.one_per <> '{}' OR c.names @> planned.names;
            IF planned.payload - k.may_differ = payload - k.may_differ THEN
                takes_up := takes_up || planned.place;
            END IF;
            CONTINUE;
        END IF;
        SELECT s.count + 1, planned.place INTO s.count, s.latest;
        IF k.one_per <> '{}' OR planned.action = 'review'
            OR oncebox.may_resemble(planned.payload, planned.names, c.core, c.names)
        THEN
            -- No stored effect has a negative id, so `relate` finds nothing of one.
            SELECT -planned.place, planned.payload, planned.names,
                   CASE planned.action WHEN 'review' THEN 'awaiting_approval' ELSE 'proposed' END
            INTO i.id, i.payload, i.names, e.state;
            sibling := oncebox.relate(c, i, e);
            sibling.id := planned.place;
            sibling.is_heard := k.each_call AND planned.action IS DISTINCT FROM 'review';
            s.siblings := s.siblings || sibling;
        END IF;
    END LOOP;
    s.is_full := s.count >= k.most_effects;
    v := oncebox.judge(c, s);
    IF v.action = 'stop' AND s.latest <> ALL (v.twins) THEN
        v.twins := v.twins || s.latest;
    END IF;
    i.payload := earlier -> (coalesce(v.effect_id, v.twins[1])::integer - 1) -> 'payload';
    RETURN jsonb_strip_nulls(to_jsonb(v)) || jsonb_build_object('names', c.names, 'takes_up', takes_up)
        || CASE WHEN i.payload IS NULL THEN '{}' ELSE to_jsonb(oncebox.compare(k, i, e, payload)) END;
END $$;

CREATE FUNCTION oncebox.lasting(run jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN run - '{call_id,retry_id,resumed,kinds,bound,on_doubt}'::text[];

CREATE FUNCTION oncebox.new_execution(c oncebox.call) RETURNS oncebox.execution LANGUAGE sql IMMUTABLE
RETURN ROW(c.tenant, c.event_key, c.execution, '{}', '{}', '{}', '{}', '{}')::oncebox.execution;

CREATE FUNCTION oncebox.take_turn(c oncebox.call) RETURNS oncebox.call LANGUAGE plpgsql AS $$
DECLARE
    scope jsonb;
    x oncebox.execution;
BEGIN
    FOREACH scope IN ARRAY array_remove(ARRAY[
        CASE WHEN c.run ->> 'conversation' IS NOT NULL
             THEN jsonb_build_array('conversation', c.tenant, c.run -> 'conversation') END,
        jsonb_build_array('event', c.tenant, c.event_key)], NULL)
    LOOP
        INSERT INTO oncebox.turn AS t VALUES (oncebox.digest(scope))
        ON CONFLICT (digest) DO UPDATE SET began_at = t.began_at RETURNING t.began_at INTO c.began_at;
    END LOOP;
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

CREATE FUNCTION oncebox.store_execution(x oncebox.execution) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.execution SELECT (x).* ON CONFLICT (tenant, event_key, name) DO UPDATE
    SET (matched, heard, told, stopped_kinds, latest) = (x.matched, x.heard, x.told, x.stopped_kinds, x.latest);
END $$;

CREATE FUNCTION oncebox.id_set(ids bigint[]) RETURNS int8multirange LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(range_agg(int8range(id, id + 1)), '{}') FROM unnest(ids) id
$$;

CREATE FUNCTION oncebox.note_repeat(
    id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}',
    payload jsonb DEFAULT NULL, advice text DEFAULT NULL, more jsonb DEFAULT '{}'
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    entry bigint;
BEGIN
    INSERT INTO oncebox.history AS h
        (effect_id, revision, attempt, event, actor, run_id, run_tenant, reason, detail)
    SELECT e.id, e.revision, e.attempt, event, actor, run ->> 'id', e.tenant, advice,
           CASE WHEN NOT e.erased THEN more || jsonb_build_object(
               'run', oncebox.lasting(run),
               'differs', (SELECT jsonb_object_agg(field, payload -> field) FROM unnest(differs) field))
           END
    FROM oncebox.effect e WHERE e.id = note_repeat.id RETURNING h.id INTO entry;
    RETURN entry;
END $$;

CREATE FUNCTION oncebox.note_call(
    c oncebox.call, i oncebox.intent, event text, differs text[], advice text, more jsonb
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF i.event_key <> c.event_key OR c.payload IS NULL THEN
        c.run := c.run - 'recommendations';
        differs := CASE event WHEN 'duplicate' THEN differs END;
    END IF;
    RETURN oncebox.note_repeat(i.id, event, c.actor, c.run, differs, c.payload, advice, more);
END $$;

CREATE FUNCTION oncebox.keeps_answers(c oncebox.call) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN c.execution IS NOT NULL OR c.has_several OR (c.k).may_correct;

CREATE FUNCTION oncebox.describe(ids bigint[]) RETURNS jsonb LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT jsonb_agg(jsonb_build_object(
                   'id', e.id, 'kind', e.kind, 'state', e.state, 'result', e.result,
                   'reason', CASE WHEN e.state IN ('failed', 'rejected') THEN e.reason END,
                   'payload', coalesce(e.correction, i.payload)
                              - ARRAY(SELECT json_array_elements_text(v.definition -> 'bound')))
               ORDER BY e.id)
        FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id JOIN oncebox.kind k ON k.name = e.kind
        JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
        WHERE e.id = ANY (ids) AND i.id = ANY (ids));
END $$;

CREATE FUNCTION oncebox.line_of(k oncebox.kind, tenant text, event_key text, payload jsonb, run jsonb)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    shared jsonb := nullif(run -> 'conversation', 'null');
BEGIN
    IF payload ?| k.ordered_by THEN
        shared := (SELECT jsonb_object_agg(field, payload -> field) FROM unnest(k.ordered_by) field);
    ELSIF shared IS NULL AND k.ordered_by IS NOT NULL AND run ->> 'execution' IS NOT NULL THEN
        shared := jsonb_build_array(event_key);
    END IF;
    RETURN hashtextextended(k.name || ' ' || tenant || ' ' || shared::text, 0);
END $$;

CREATE FUNCTION oncebox.insert_effect(
    kind text, full_key text, event_key text, payload jsonb, run jsonb, run_at timestamptz, actor text,
    tenant text, names jsonb, line bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    new_id bigint;
BEGIN
    WITH intended AS (
        INSERT INTO oncebox.intent AS i
            (idempotency_key, kind, event_key, payload, run, run_at, recorded_by, tenant, names)
        VALUES (full_key, kind, event_key, payload, run, run_at, actor, tenant, names)
        ON CONFLICT ON CONSTRAINT intent_idempotency_key_kind_key DO NOTHING
        RETURNING i.id, greatest(run_at, clock_timestamp()) AS due
    ), queued AS (
        INSERT INTO oncebox.effect (id, kind, due_at, waiting_since, bytes, tenant, line)
        SELECT id, kind, due, due, octet_length(concat(payload, run)), tenant, line FROM intended
    )
    INSERT INTO oncebox.history
        (effect_id, revision, attempt, event, state, actor, run_id, run_tenant, payload_digest)
    SELECT id, 1, 0, 'recorded', 'proposed', actor, run ->> 'id', tenant, oncebox.digest(payload)
    FROM intended RETURNING effect_id INTO new_id;
    RETURN new_id;
END $$;

CREATE FUNCTION oncebox.add_effect(c oncebox.call, s oncebox.survey) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    refusals constant bigint[] := ARRAY(
        SELECT id FROM unnest(s.siblings) WHERE is_open_refusal AND names_the_same);
    number integer := s.count;
    key text := c.first_key;
    holder oncebox.intent;
    new_id bigint;
BEGIN
    IF refusals <> '{}' THEN
        PERFORM FROM oncebox.effect WHERE id = ANY (refusals) ORDER BY id FOR NO KEY UPDATE;
        IF EXISTS (SELECT FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id
                   WHERE e.id = ANY (refusals) AND i.id = ANY (refusals) AND NOT oncebox.is_refusal(i, e)) THEN
            RETURN NULL;
        END IF;
    END IF;
    -- Another event's own key may end in #2, and its further effect may have this event's key. A taken
    -- number is passed over, and a first effect whose key is taken gets #1.
    LOOP
        key := c.first_key || CASE WHEN number > 0 OR holder.id IS NOT NULL THEN '#' || number + 1 ELSE '' END;
        SELECT * INTO holder FROM oncebox.intent i WHERE i.idempotency_key = key AND i.kind = (c.k).name;
        EXIT WHEN NOT FOUND;
        IF holder.event_key = c.event_key AND holder.id > coalesce(s.newest, 0)
            AND oncebox.is_under_key(holder, (c.k).one_per, c.first_key)
        THEN
            RETURN NULL;
        END IF;
        number := number + (key <> c.first_key)::integer;
    END LOOP;
    new_id := oncebox.insert_effect((c.k).name, key, c.event_key, c.payload, oncebox.lasting(c.run), c.run_at,
                                    c.actor, c.tenant, c.names,
                                    oncebox.line_of(c.k, c.tenant, c.event_key, c.payload, c.run));
    IF refusals <> '{}' AND new_id IS NOT NULL THEN
        WITH followed AS (
            UPDATE oncebox.effect SET followed_by = new_id, correctable = false WHERE id = ANY (refusals)
            RETURNING id, revision, attempt)
        INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
        SELECT *, 'followed', c.actor, format('The agent called again, as effect %s.', new_id) FROM followed;
    END IF;
    RETURN new_id;
END $$;

CREATE FUNCTION oncebox.replace_payload(c oncebox.call, effect_id bigint) RETURNS text[]
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    old oncebox.effect;
    new oncebox.effect;
    first oncebox.intent;
    kept_run jsonb;
    run_at timestamptz := c.run_at;
    changed text[];
BEGIN
    SELECT * INTO old FROM oncebox.effect e WHERE e.id = effect_id FOR NO KEY UPDATE;
    SELECT * INTO first FROM oncebox.intent i WHERE i.id = effect_id;
    -- Another caller may have replaced it meanwhile, so the verdict is reached again under the lock.
    IF (SELECT (action, v.effect_id) IS DISTINCT FROM ('replace', effect_id) FROM oncebox.judge(c, oncebox.survey(c)) v) THEN
        RETURN NULL;
    END IF;
    changed := oncebox.differing_fields(first.payload, c.payload);
    kept_run := coalesce(
        jsonb_strip_nulls(jsonb_build_object('conversation', first.run -> 'conversation')) || oncebox.lasting(c.run),
        first.run - 'execution');
    IF run_at IS NULL OR EXISTS (
        SELECT FROM oncebox.history h WHERE h.effect_id = first.id AND h.event = 'rescheduled')
    THEN
        run_at := first.run_at;
    END IF;
    new := jsonb_populate_record(old, '{"state": "proposed", "reason": null, "correctable": false, "correction": null,
        "approvals": null, "subject": null, "has_turn": false, "masks": null, "twins": null, "doubt_cause": null}');
    new.revision := old.revision + 1;
    new.bytes := octet_length(concat(c.payload, kept_run));
    new.line := oncebox.line_of(c.k, c.tenant, c.event_key, c.payload, kept_run);
    new.due_at := greatest(run_at, clock_timestamp());
    new.waiting_since := new.due_at;
    IF old.state = 'failed' THEN
        -- The generation rises, since the provider would replay its refusal under the old key.
        new.generation := old.generation + 1;
        new := jsonb_populate_record(new, '{"provider_key": null, "reached": false, "reply": null, "tries": 0,
            "retried_for": 0, "facts": null, "results": null, "verdict": null, "gated_at": null}');
    END IF;
    IF oncebox.keeps_answers(c) THEN
        PERFORM oncebox.note_answer(first, first.payload, first.run);
    END IF;
    UPDATE oncebox.intent i
    SET payload = c.payload, names = c.names, run = kept_run, run_at = run_at, recorded_by = c.actor,
        replacements = i.replacements + 1
    WHERE i.id = first.id;
    PERFORM oncebox.move(new, 'replaced', c.actor, NULL, jsonb_build_object(
        'previous_payload', first.payload, 'previous_run', first.run, 'run', oncebox.lasting(c.run),
        'changed', (SELECT jsonb_object_agg(field, c.payload -> field) FROM unnest(changed) field),
        'refusal', old.reason, 'reply', old.reply, 'transaction', pg_current_xact_id()::text),
        c.payload, c.run ->> 'id');
    RETURN changed;
END $$;

CREATE FUNCTION oncebox.advice_on(
    c oncebox.call, i oncebox.intent, e oncebox.effect, m oncebox.comparison, v oncebox.verdict
) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    k constant oncebox.kind := c.k;
    is_same_pass constant boolean := coalesce(
        i.run ->> 'execution' = c.execution, i.run ->> 'id' = c.run ->> 'id', v.action = 'refuse');
    -- An amount or a wording is no identity. With one in the key, a rerun could send twice.
    identity constant text := (
        SELECT min(field) FROM unnest(m.conflicts) field
        WHERE oncebox.names_in(jsonb_build_object(field, c.payload -> field), '{}') ? field
        GROUP BY field ~* 'id$' HAVING count(*) = 1 ORDER BY field ~* 'id$' DESC LIMIT 1);
BEGIN
    IF v.cause = 'too_many' THEN
        RETURN format('%s has `several: %s`, and this event asked for more.%s', k.name,
                      coalesce(k.several, k.most_effects),
                      CASE WHEN k.several < 1000 THEN ' Raise it if that is meant.' END);
    ELSIF k.several IS NOT NULL OR NOT is_same_pass OR v.action = 'repeat' AND m.conflicts <> '{}' THEN
        RETURN NULL;
    ELSIF e.state = 'failed' THEN
        RETURN CASE WHEN NOT k.may_correct AND c.execution IS NULL THEN format(
            '%s was called again after it had failed. To let the agent correct a refusal, give the '
            'kind `may_correct: true`.', k.name) END;
    END IF;
    RETURN format('%s was called again for one event, with a different %s. If both calls are meant, '
                  'give the kind %s`several: 2`.', k.name, array_to_string(m.differs, ', '),
                  '`one_per: [' || array_to_string(k.one_per || identity, ', ')
                  || CASE WHEN identity IS NOT NULL THEN ']` or ' END);
END $$;

CREATE FUNCTION oncebox.answer_with(c oncebox.call, v oncebox.verdict, outcome text, is_asked_again boolean)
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
        PERFORM oncebox.note_repeat(i.id, outcome, c.actor, c.run, m.differs, c.payload, receipt.advice);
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

CREATE FUNCTION oncebox.receipt_for_stop(v oncebox.verdict, latest bigint, differs text[]) RETURNS oncebox.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    receipt oncebox.receipt := oncebox.receipt_for(v.twins[1], 'conflict', differs);
BEGIN
    receipt.conflict_cause := v.cause;
    -- A later call may have changed what a twin did, as a second change of seat does.
    receipt.twins := oncebox.describe(v.twins || CASE WHEN latest > v.twins[1] THEN latest END);
    RETURN receipt;
END $$;

CREATE FUNCTION oncebox.stop_call(c oncebox.call, s oncebox.survey, v oncebox.verdict) RETURNS oncebox.receipt
LANGUAGE plpgsql AS $$
DECLARE
    i constant oncebox.intent := (SELECT own FROM oncebox.intent own WHERE own.id = v.twins[1]);
    differs constant text[] := CASE i.kind WHEN (c.k).name
        THEN (SELECT (oncebox.compare(c.k, i, e, c.payload)).differs FROM oncebox.effect e WHERE e.id = i.id) ELSE '{}' END;
    x oncebox.execution := c.seen;
    -- If an erased effect has not reversed its twin after all, the call is a loop, which waives no later doubt.
    may_be_a_loop constant boolean := EXISTS (SELECT FROM oncebox.effect WHERE id = s.countered_by AND erased);
    -- The words of an event that has been erased are not stored again.
    is_kept constant boolean := NOT may_be_a_loop AND NOT EXISTS (
        SELECT FROM oncebox.intent twin
        WHERE twin.id = ANY (v.twins) AND twin.digests IS NOT NULL AND twin.event_key = c.event_key);
BEGIN
    IF NOT is_kept THEN
        SELECT NULL, NULL, c.run - 'recommendations' INTO c.payload, c.names, c.run;
    END IF;
    INSERT INTO oncebox.stopped_call
        (id, tenant, event_key, kind, first_key, run, run_at, actor, cause, twins, payload, names, review_at)
    VALUES (oncebox.note_call(c, i, 'conflict', differs, NULL, jsonb_build_object('stopped', v.cause)),
            c.tenant, c.event_key, (c.k).name, c.first_key, oncebox.lasting(c.run), c.run_at, c.actor, v.cause, v.twins,
            c.payload, c.names, CASE WHEN is_kept THEN clock_timestamp() + interval '10 minutes' END);
    IF v.cause = 'other_choice' AND NOT may_be_a_loop THEN
        x.told := x.told + oncebox.id_set(s.all_unmatched);
        x.stopped_kinds := array_remove(x.stopped_kinds, (c.k).name) || (c.k).name;
    ELSIF (c.k).each_call AND NOT may_be_a_loop THEN
        -- The model cannot be told what an erased twin was, so it has not heard that.
        x.heard := x.heard + oncebox.id_set(ARRAY(
            SELECT id FROM oncebox.effect WHERE id = ANY (v.twins) AND state IN ('done', 'failed') AND NOT erased));
    END IF;
    IF x <> c.seen THEN
        PERFORM oncebox.store_execution(x);
    END IF;
    RETURN oncebox.receipt_for_stop(v, s.latest, differs);
END $$;

CREATE FUNCTION oncebox.note_recorded(c oncebox.call, s oncebox.survey, v oncebox.verdict, changed text[])
RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
DECLARE
    receipt oncebox.receipt := ROW(
        v.effect_id, 'created', 'proposed', '{}', NULL, NULL, NULL, (c.k).name,
        (SELECT idempotency_key FROM oncebox.intent WHERE id = v.effect_id), false, NULL, NULL, NULL,
        nullif(c.tenant, ''), NULL, NULL)::oncebox.receipt;
    x oncebox.execution := c.seen;
BEGIN
    IF v.action = 'replace' THEN
        receipt := oncebox.receipt_for(v.effect_id, 'replaced', changed);
    END IF;
    IF v.twins IS NOT NULL THEN
        UPDATE oncebox.effect SET twins = v.twins, doubt_cause = v.cause WHERE id = v.effect_id;
        receipt.twins := oncebox.describe(v.twins);
    END IF;
    -- A stopped call with other words or amounts may be another request, so it stays as it is.
    IF s.was_stopped THEN
        UPDATE oncebox.stopped_call SET effect_id = v.effect_id, review_at = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM oncebox.stops_repeated_by(c)
            WHERE payload - (c.k).may_differ = c.payload - (c.k).may_differ));
    END IF;
    -- Its own effects count as matched and as its latest without a row, so most executions need none.
    IF x.latest ? (c.k).name THEN
        x.latest := x.latest - (c.k).name;
        x.heard := x.heard - oncebox.id_set(ARRAY[v.effect_id]);
        PERFORM oncebox.store_execution(x);
    END IF;
    RETURN receipt;
END $$;

CREATE FUNCTION oncebox.carry_out(c oncebox.call, refusal oncebox.receipt) RETURNS oncebox.receipt
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    s oncebox.survey;
    v oncebox.verdict;
    receipt oncebox.receipt;
    call_id constant text := coalesce(c.run ->> 'call_id', c.run ->> 'retry_id');
    asked oncebox.call_id;
    call_digest bytea;
    changed text[];
BEGIN
    IF c.execution IS NOT NULL THEN
        c := oncebox.take_turn(c);
    END IF;
    IF call_id IS NOT NULL THEN
        call_digest := oncebox.digest(jsonb_build_array(
            c.tenant, c.event_key, (c.k).name, call_id, oncebox.call_digest(0, (c.k).name, c.payload)));
        SELECT * INTO asked FROM oncebox.call_id WHERE digest = call_digest;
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
    IF call_digest IS NOT NULL THEN
        INSERT INTO oncebox.call_id
        VALUES (call_digest, c.execution, receipt.outcome, v.effect_id, v.cause, v.twins, receipt.differs)
        ON CONFLICT (digest) DO UPDATE SET (execution, outcome, effect_id, cause, twins, differs)
            = (c.execution, receipt.outcome, v.effect_id, v.cause, v.twins, receipt.differs);
    END IF;
    RETURN receipt;
END $$;

CREATE FUNCTION oncebox.remember_stop(item jsonb, actor text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    k constant oncebox.kind := (SELECT own FROM oncebox.kind own WHERE name = item ->> 'kind');
    run constant jsonb := (item -> 'run') - 'on_doubt';
    whose constant oncebox.receipt := oncebox.input_refusal(
        k, item ->> 'kind', item ->> 'key', item -> 'payload', run, (item ->> 'run_at')::timestamptz, NULL, NULL,
        item ->> 'tenant');
    c oncebox.call;
    s oncebox.survey;
    v oncebox.verdict;
BEGIN
    IF whose.outcome IS NULL AND run ->> 'execution' IS NOT NULL AND item ->> 'fault' IS NULL THEN
        c := oncebox.take_turn(oncebox.read_call(k, whose.tenant, item ->> 'key', item -> 'payload', run,
                                                 (item ->> 'run_at')::timestamptz, oncebox.actor(actor)));
        s := oncebox.survey(c);
        v := oncebox.judge(c, s);
        IF v.twins IS NOT NULL THEN
            PERFORM oncebox.stop_call(c, s, v);
        END IF;
    END IF;
END $$;

CREATE FUNCTION oncebox.review_stopped_call(stop_id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    stop oncebox.stopped_call;
    c oncebox.call;
    s oncebox.survey;
    v oncebox.verdict;
    answered bigint;
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    SELECT * INTO stop FROM oncebox.stopped_call WHERE id = stop_id AND review_at IS NOT NULL;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    c := oncebox.take_turn(oncebox.read_call(
        (SELECT k FROM oncebox.kind k WHERE name = stop.kind), stop.tenant, stop.event_key, stop.payload,
        stop.run || '{"on_doubt": "review"}', stop.run_at, stop.actor));
    UPDATE oncebox.stopped_call SET review_at = NULL WHERE id = stop_id AND review_at IS NOT NULL;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    s := oncebox.survey(c);
    v := oncebox.judge(c, s);
    IF v.action = 'repeat' THEN
        answered := v.effect_id;
    ELSIF v.action <> 'refuse' AND EXISTS (
        SELECT oncebox.each_name(c.names)
        EXCEPT
        SELECT oncebox.each_name(coalesce(i.names, oncebox.names_in(i.payload, '{}')))
        FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id, oncebox.tenants_key(c.tenant, c.event_key) stem
        WHERE i.idempotency_key >= stem AND i.idempotency_key < stem || '0' AND i.event_key = c.event_key
          AND i.tenant = c.tenant AND (stop.cause = 'late_correction' OR NOT oncebox.is_refusal(i, e)))
    THEN
        answered := (oncebox.carry_out(c, NULL)).id;
        -- Its model was told that it was not carried out, so it needs a person even if no doubt is left.
        UPDATE oncebox.effect SET twins = stop.twins, doubt_cause = stop.cause
        WHERE id = answered AND twins IS NULL AND state = 'proposed' AND attempt = 0 AND v.twins IS NULL;
        INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
        SELECT id, revision, attempt, 'taken_up', 'oncebox:review',
               'This call was stopped ten minutes ago, and names something that nothing else of its event does.'
        FROM oncebox.effect WHERE id = answered;
    END IF;
    UPDATE oncebox.stopped_call SET effect_id = answered WHERE id = stop_id;
    RETURN answered;
END $$;

CREATE OR REPLACE FUNCTION oncebox.input_refusal(
    k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    checked_version integer, fault text, tenant text
) RETURNS oncebox.receipt LANGUAGE plpgsql STABLE AS $$
DECLARE
    whose constant oncebox.receipt := oncebox.try_tenant(kind, tenant);
    full_key text;
    problem text;
BEGIN
    IF k.name IS NULL THEN
        RETURN oncebox.refusal('unknown_kind', format(
            'The catalog has no kind %s. Add it, then run `oncebox apply`.',
            to_json(left(kind, 80))), kind);
    ELSIF oncebox.tenants_for(kind) = '{}' THEN
        RETURN oncebox.refusal('forbidden', format(
            'The role %1$I may not record %2$s. Run `oncebox grant %1$I --kind %2$s`.',
            oncebox.caller(), kind), kind);
    ELSIF k.is_follow_up AND (run -> 'kinds' ? kind) IS NOT TRUE AND NOT oncebox.is_granted_by_name(kind)
        AND NOT pg_has_role(oncebox.caller(), current_user, 'USAGE')
    THEN
        RETURN oncebox.refusal('forbidden', format(
            'Oncebox itself records %2$s, after other effects. If %1$I may too, run `oncebox grant %1$I --kind %2$s`.',
            oncebox.caller(), kind), kind);
    ELSIF whose.outcome IS NOT NULL THEN
        RETURN whose;
    ELSIF checked_version <> k.version THEN
        RETURN oncebox.refusal('stale', 'The kind has changed. Validate again.', kind);
    END IF;
    problem := coalesce(
        oncebox.key_problem('key', key),
        oncebox.json_problem('payload', payload, 256),
        CASE WHEN run IS NOT NULL THEN oncebox.run_problem(run) END,
        CASE WHEN run_at NOT BETWEEN '1970-01-01Z' AND '9999-01-01Z'
             THEN 'run_at must lie between the years 1970 and 9999.' END);
    IF problem IS NULL AND k.one_per <> '{}' THEN
        full_key := oncebox.effect_key(key, k.one_per, payload);
        problem := CASE
            WHEN full_key IS NOT NULL
                THEN oncebox.name_problem('key with its one_per fields', full_key)
            WHEN fault IS NULL
                THEN format('%s is recorded once per %s. Give each as a string, number or boolean.',
                            kind, array_to_string(k.one_per, ' and '))
        END;
    END IF;
    IF problem IS NULL AND k.several IS NOT NULL THEN
        full_key := coalesce(full_key, key);
        problem := CASE
            WHEN key ~ '#[0-9]+$' OR full_key ~ '#[0-9]+$' THEN format(
                'The key ends in # and a number, which is how %s names the further effects of an '
                'event. Write it otherwise, such as with a hyphen.', kind)
            ELSE oncebox.name_problem('key with its number', full_key || '#' || k.several)
        END;
    END IF;
    RETURN CASE WHEN problem IS NOT NULL THEN oncebox.refusal('invalid', problem, kind) ELSE whose END;
END $$;

CREATE FUNCTION oncebox.try_call(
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
    new_id bigint;
BEGIN
    -- Taken before reading one_per and per_tenant: `apply` locks this table to change those.
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    SELECT * INTO k FROM oncebox.kind WHERE name = kind;
    actor := oncebox.actor(actor);
    IF (current_setting('transaction_isolation') = 'read committed'
        AND NOT k.removed AND k.one_per = '{}' AND k.several IS NULL AND NOT k.is_follow_up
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
        ELSIF fault IS NOT NULL THEN
            answer := oncebox.refusal('invalid_payload', fault, kind);
        END IF;
        IF full_key IS NULL THEN
            RETURN answer;
        END IF;
        -- Under an older snapshot, an insert would raise 40001 on a row that has been erased since.
        IF answer.outcome IS NOT NULL OR current_setting('transaction_isolation') <> 'read committed' THEN
            full_key := NULL;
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

CREATE FUNCTION oncebox.standing_effect(kind text, key text, tenant text) RETURNS bigint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    stored constant text := oncebox.tenants_key(tenant, key);
    one_per constant text[] := (SELECT k.one_per FROM oncebox.kind k WHERE k.name = kind);
    series constant bigint[] := ARRAY(
        SELECT i.id FROM oncebox.intent i
        WHERE i.idempotency_key >= stored AND i.idempotency_key < stored || '$' AND i.kind = kind
          AND CASE one_per WHEN '{}' THEN i.event_key = key ELSE oncebox.is_under_key(i, one_per, stored) END
        ORDER BY i.id + 0);
    found_id bigint := coalesce(
        series[1], (SELECT i.id FROM oncebox.intent i WHERE i.idempotency_key = stored AND i.kind = kind));
    seen record;
BEGIN
    LOOP
        SELECT e.followed_by, oncebox.is_refusal(i, e) AND i.run ->> 'execution' IS NOT NULL AS is_models_refusal
        INTO seen FROM oncebox.intent i, oncebox.effect e
        WHERE i.id = found_id AND e.id = found_id AND oncebox.may_see(e.kind, e.tenant);
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
        EXIT WHEN seen.followed_by IS NULL;
        found_id := seen.followed_by;
    END LOOP;
    RETURN coalesce(CASE WHEN seen.is_models_refusal THEN (
        SELECT min(e.id) FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
        WHERE i.id = ANY (series) AND e.id = ANY (series) AND NOT oncebox.is_refusal(i, e)) END, found_id);
END $$;

CREATE OR REPLACE FUNCTION oncebox.record(
    kind text, key text, payload jsonb, run jsonb DEFAULT NULL, run_at timestamptz DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF oncebox.receipt ROWS 1
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_call(kind, key, payload, run, run_at, NULL, NULL, NULL, tenant));
END $$;

CREATE OR REPLACE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
LANGUAGE plpgsql AS $$
DECLARE
    receipts oncebox.receipt[] := array_fill(NULL::oncebox.receipt, ARRAY[jsonb_array_length(effects)]);
    receipt oncebox.receipt;
    matched int8multirange := '{}';
    next record;
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    FOR next IN
        SELECT item, place, k.several FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
        LEFT JOIN oncebox.kind k ON k.name = item ->> 'kind' AND item -> 'run' ->> 'execution' IS NULL
        ORDER BY item ->> 'tenant' COLLATE "C",
                 oncebox.effect_key(item ->> 'key', coalesce(k.one_per, '{}'), item -> 'payload')
                     COLLATE "C",
                 k.name COLLATE "C", place
    LOOP
        receipt := oncebox.try_call(
            next.item ->> 'kind', next.item ->> 'key', next.item -> 'payload', next.item -> 'run',
            (next.item ->> 'run_at')::timestamptz, actor,
            (next.item ->> 'checked_version')::integer, next.item ->> 'fault', next.item ->> 'tenant', matched);
        receipts[next.place] := receipt;
        IF next.several IS NOT NULL AND receipt.id IS NOT NULL AND receipt.outcome <> 'conflict' THEN
            matched := matched + int8multirange(int8range(receipt.id, receipt.id + 1));
        END IF;
    END LOOP;
    RETURN receipts;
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
        FROM unnest(answer.effects) e;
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

CREATE OR REPLACE FUNCTION oncebox.decide(
    key text, effects jsonb, name text DEFAULT 'default', run jsonb DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF oncebox.decision_receipt ROWS 1
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer oncebox.decision_receipt := oncebox.try_decide(key, name, effects, run, NULL, tenant);
    refusal oncebox.receipt := answer.effects[1];
BEGIN
    IF answer.created IS NULL THEN
        PERFORM oncebox.raise_refusal(refusal);
        RAISE EXCEPTION '% was already recorded %.', refusal.kind,
            coalesce('for this key, with a different ' || nullif(array_to_string(refusal.differs, ', '), ''),
                     format('as effect %s, which this decision may repeat', refusal.id)) USING ERRCODE = 'unique_violation';
    END IF;
    RETURN NEXT answer;
END $$;

CREATE OR REPLACE FUNCTION oncebox.take_back(e oncebox.effect, event text, run_at timestamptz, actor text)
RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    subject constant text := e.subject;
BEGIN
    IF event <> 'rescheduled' THEN
        e.state := 'cancelled';
        e.reason := format('Cancelled by %s.', actor);
        PERFORM oncebox.move(e, event, actor, e.reason);
        RETURN;
    END IF;
    UPDATE oncebox.intent i SET run_at = run_at WHERE i.id = e.id;
    e := jsonb_populate_record(e, '{"state": "proposed", "reason": null, "approvals": null, "verdict": null,
        "gated_at": null, "subject": null, "has_turn": false}');
    -- A verdict or an approval that is under way names the old revision, and so is dropped.
    e.revision := e.revision + 1;
    e.due_at := greatest(run_at, clock_timestamp());
    e.waiting_since := e.due_at;
    PERFORM oncebox.move(e, event, actor, format(
        'Rescheduled by %s for %s UTC.', actor, to_char(run_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS')));
    UPDATE oncebox.effect own SET due_at = least(own.due_at, clock_timestamp())
    WHERE own.state = 'waiting' AND own.id = (
        SELECT line.id FROM oncebox.effect line WHERE line.subject = subject AND line.finished_at IS NULL
        ORDER BY line.id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED);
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
            AND oncebox.lost_claim_on(e.id) IS NULL AND (e.state = 'cancelled' OR NOT oncebox.is_rewound());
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

CREATE FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, noted jsonb, sent jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    e := jsonb_populate_record(e, '{"doubt_since": null, "correctable": false, "reached": true}');
    e.state := r.outcome;
    e.reason := said;
    e.correction := coalesce(sent, e.correction);
    e.revision := e.revision + (sent IS NOT NULL)::integer;
    e.reference := CASE WHEN NOT e.erased THEN coalesce(r.reference, e.reference) END;
    -- A failure or a retry has cleared the result of the acceptance, which the history still has.
    e.result := CASE r.outcome WHEN 'done' THEN coalesce(r.result, e.result, (
        SELECT detail -> 'result' FROM oncebox.history
        WHERE effect_id = e.id AND event IN ('accepted', 'late_accepted')
          AND (detail ->> 'reference' = r.reference) IS NOT FALSE ORDER BY id DESC LIMIT 1)) END;
    e.reply := CASE WHEN r.outcome = 'failed' AND r.result IS NOT NULL THEN jsonb_build_object('body', r.result)
                    WHEN r.outcome = 'failed' OR e.was_accepted THEN e.reply END;
    PERFORM oncebox.move(e, 'reported', r.actor, said, noted, sent);
END $$;

CREATE OR REPLACE FUNCTION oncebox.hear_report(e oncebox.effect, h oncebox.handle, r oncebox.report)
RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
DECLARE
    meant constant text := oncebox.request_meant(e, h, r);
    is_open constant boolean := e.state = 'accepted' OR e.doubt_since IS NOT NULL;
    said text := format('%s reported it as %s%s.', r.actor, r.outcome, ': ' || rtrim(r.reason, '.'));
    answer oncebox.receipt := oncebox.refusal('duplicate', NULL);
    ends_it boolean := false;
    noted jsonb;
    sent jsonb;
BEGIN
    IF r.outcome = ANY (h.heard) AND (r.occurred_at > h.heard_at) IS NOT TRUE THEN
        RETURN answer;
    ELSIF r.occurred_at < h.heard_at THEN
        said := said || ' The provider has said otherwise since.';
    ELSIF r.outcome = 'failed' AND e.state = 'done' AND meant = 'current'
        AND r.occurred_at > coalesce(h.heard_at, e.finished_at)
    THEN
        said := said || ' It had been done, and was returned.';
        ends_it := true;
        answer.outcome := 'settled';
    ELSIF r.outcome = 'done' THEN
        ends_it := e.state NOT IN ('running', 'done');
        answer.outcome := CASE e.state WHEN 'done' THEN 'duplicate' ELSE 'settled' END;
        IF e.state = 'running' THEN
            UPDATE oncebox.effect SET late_confirmation = jsonb_build_object('reply', NULL, 'result', r.result)
            WHERE id = e.id;
        END IF;
        IF meant = 'earlier' AND (is_open OR e.state IN ('running', 'done') AND e.provider_key IS NOT NULL) THEN
            noted := '{"possible_duplicate": true}';
            said := said || ' It had been declared not to have happened, so this is a possible duplicate.';
            UPDATE oncebox.effect SET possible_duplicate = true WHERE id = e.id;
        ELSIF meant = 'earlier' THEN
            sent := (SELECT detail -> 'previous_payload' FROM oncebox.history
                     WHERE effect_id = e.id AND at > h.since AND detail ? 'previous_payload' ORDER BY id LIMIT 1);
        END IF;
        -- Without the provider's own times, this may be a payout that was paid and then returned.
        IF ('failed' = ANY (h.heard) OR e.state = 'failed' AND e.was_accepted)
            AND (r.occurred_at > h.heard_at) IS NOT TRUE
        THEN
            answer.reason := format(
                'It says done after a failure, so effect %s counts as done. Check which came last.', e.id);
        END IF;
    ELSIF e.state = 'running' AND meant <> 'earlier' THEN
        RETURN oncebox.refusal('kept', NULL);
    ELSIF e.state = 'done' AND (meant <> 'earlier' OR 'done' = ANY (h.heard)) THEN
        answer := oncebox.refusal('flagged', format(
            'It says failed, but effect %s is done, and stays so. Check at the provider.', e.id));
        said := said || ' It stays done.';
    ELSIF is_open AND meant = 'either' THEN
        RETURN oncebox.refusal('flagged', format(
            'Effect %s was sent again under its key, and this may be about either request.', e.id));
    ELSIF is_open AND meant = 'current' THEN
        ends_it := true;
        answer.outcome := 'settled';
    ELSIF e.state <> 'failed' THEN
        said := said || ' That was about an earlier attempt.';
    END IF;

    INSERT INTO oncebox.handle VALUES (e.id, h.generation, h.digest, h.since,
                                       array_remove(h.heard, r.outcome) || r.outcome, greatest(h.heard_at, r.occurred_at))
    ON CONFLICT (effect_id, generation, digest) DO UPDATE SET heard = excluded.heard, heard_at = excluded.heard_at;
    IF ends_it THEN
        PERFORM oncebox.end_as_reported(e, r, said, noted, sent);
    ELSE
        INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason, detail)
        VALUES (e.id, e.revision, e.attempt, 'reported', r.actor, said, noted);
    END IF;
    RETURN answer;
END $$;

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

    IF answer.outcome = 'kept' THEN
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
    INSERT INTO oncebox.report SELECT (r).* ON CONFLICT (digest) DO UPDATE
    SET (at, look_at, flag, effect_id, result)
        = (excluded.at, excluded.look_at, excluded.flag, excluded.effect_id, excluded.result);
    RETURN answer;
END $$;

CREATE FUNCTION oncebox.without_credentials(value jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN CASE jsonb_typeof(value)
        WHEN 'object' THEN (
            SELECT coalesce(jsonb_object_agg(name, CASE
                WHEN jsonb_typeof(item) = 'string'
                     AND name ~* '(token|secret|password|(api|private|secret)[-_]?key|^authorization|credentials?)$'
                THEN '"[secret]"' ELSE oncebox.without_credentials(item) END), '{}')
            FROM jsonb_each($1) AS fields (name, item))
        WHEN 'array' THEN (
            SELECT coalesce(jsonb_agg(oncebox.without_credentials(item) ORDER BY place), '[]')
            FROM jsonb_array_elements($1) WITH ORDINALITY AS listed (item, place))
        ELSE value END;
END $$;

CREATE FUNCTION oncebox.try_settle(
    kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text,
    tenant text, occurred_at timestamptz
) RETURNS oncebox.receipt LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    whose constant oncebox.receipt := oncebox.try_tenant(kind, tenant);
    problem text;
    r oncebox.report;
BEGIN
    IF NOT EXISTS (SELECT FROM oncebox.kind k WHERE k.name = kind) THEN
        RETURN oncebox.refusal('unknown_kind', format(
            'The catalog has no kind %s. Check its name.', to_json(left(kind, 80))), kind);
    ELSIF NOT pg_has_role(oncebox.caller(), current_user, 'USAGE') AND NOT EXISTS (
        SELECT FROM oncebox.role_grant g
        WHERE g.settles AND (g.kind = kind) IS NOT FALSE AND (g.tenant = whose.tenant) IS NOT FALSE
          AND pg_has_role(oncebox.caller(), to_regrole(quote_ident(g.role))::oid, 'USAGE'))
    THEN
        RETURN oncebox.refusal('forbidden', format(
            'The role %1$I may not settle %2$s. Unless it is an agent''s, run `oncebox grant %1$I --settle`.',
            oncebox.caller(), kind), kind);
    ELSIF whose.outcome IS NOT NULL THEN
        RETURN whose;
    END IF;
    problem := CASE
        WHEN (outcome IN ('done', 'failed')) IS NOT TRUE THEN 'A report''s outcome is done or failed.'
        WHEN greatest(length(reference), length(provider_key)) > 255
            THEN 'A reference or a provider key has at most 255 characters.'
        WHEN length(reason) > 1000 THEN 'A report''s reason has at most 1,000 characters. Shorten it.'
        WHEN NOT EXISTS (SELECT FROM oncebox.kind_version v
                         WHERE v.kind = kind AND json_typeof(v.definition -> 'accepted') = 'object')
            THEN format('%s takes no reports. Give the kind `accepted`, then run `oncebox apply`.', kind)
        WHEN result IS NOT NULL THEN oncebox.json_problem('result', jsonb_build_object('', result), 64)
    END;
    IF problem IS NOT NULL THEN
        RETURN oncebox.refusal('invalid', problem, kind);
    END IF;
    SELECT clock_timestamp(), kind, whose.tenant, nullif(btrim(reference), ''), nullif(btrim(provider_key), ''),
           outcome, oncebox.without_credentials(nullif(result, 'null')), nullif(reason, ''), oncebox.actor(actor),
           occurred_at
    INTO r.at, r.kind, r.tenant, r.reference, r.provider_key, r.outcome, r.result, r.reason, r.actor, r.occurred_at;
    r.digest := oncebox.digest(jsonb_build_array(kind, r.tenant, r.reference, r.provider_key, outcome));
    RETURN oncebox.apply_report(r, true);
END $$;

CREATE FUNCTION oncebox.settle(
    kind text, reference text, outcome text, result jsonb DEFAULT NULL, provider_key text DEFAULT NULL,
    reason text DEFAULT NULL, tenant text DEFAULT NULL, occurred_at timestamptz DEFAULT NULL
) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer constant oncebox.receipt :=
        oncebox.try_settle(kind, reference, outcome, result, provider_key, reason, NULL, tenant, occurred_at);
BEGIN
    IF answer.outcome NOT IN ('settled', 'duplicate', 'kept', 'flagged') THEN
        PERFORM oncebox.raise_refusal(answer);
    END IF;
    RETURN answer.outcome;
END $$;

CREATE FUNCTION oncebox.turn_away() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'This process is of an older release of Oncebox than the database. Upgrade it to 0.3 or later.'
        USING ERRCODE = 'feature_not_supported';
END $$;

CREATE OR REPLACE FUNCTION oncebox.schema_revision() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'SELECT oncebox.turn_away()';

CREATE OR REPLACE FUNCTION oncebox.try_record(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text, tenant text DEFAULT NULL
) RETURNS oncebox.receipt
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'SELECT oncebox.refusal(NULL, oncebox.turn_away())';

CREATE OR REPLACE FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE sql AS 'SELECT oncebox.turn_away() IS NULL';

-- A database that has had a catalog keeps the provider keys that it has been sending.
INSERT INTO oncebox.installation (namespace)
SELECT CASE WHEN EXISTS (SELECT FROM oncebox.catalog) THEN '' ELSE gen_random_uuid()::text END;
UPDATE oncebox.lineage SET identity = oncebox.lineage_now() WHERE identity = '';

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;

-- A role that could record gets the functions that are new.
SELECT oncebox.admit(given.grantee) FROM pg_proc, aclexplode(proacl) given
WHERE oid = 'oncebox.record'::regproc AND given.grantee NOT IN (0, proowner);
