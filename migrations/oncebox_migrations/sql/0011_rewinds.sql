-- schema.sql says what each of these is for.

CREATE FUNCTION oncebox.lineage_now() RETURNS text LANGUAGE plpgsql AS $$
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
    timeline := left(pg_walfile_name(pg_current_wal_insert_lsn()), 8);
    RETURN concat_ws(' ', cluster, timeline, tables);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state THEN
    RETURN concat_ws(' ', cluster, timeline, tables);
END $$;

CREATE TABLE oncebox.lineage (
    is_only     boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    identity    text,
    quiet_since timestamptz NOT NULL
);
INSERT INTO oncebox.lineage (quiet_since)
VALUES (coalesce((SELECT at FROM oncebox.history ORDER BY id DESC LIMIT 1), clock_timestamp()));

CREATE FUNCTION oncebox.has_moved() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT pg_is_in_recovery()
        AND (SELECT identity <> oncebox.lineage_now() FROM oncebox.lineage WHERE is_only) IS TRUE;
END $$;

CREATE TABLE oncebox.witness (
    name      text PRIMARY KEY,
    beat      bigint NOT NULL DEFAULT 0,
    at        timestamptz,
    joined_at timestamptz,
    saw_upto  timestamptz,
    owes      boolean NOT NULL DEFAULT false,
    told_of   bigint
) WITH (fillfactor = 20);

CREATE TABLE oncebox.rewind (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    cause           text NOT NULL,
    since           timestamptz NOT NULL,
    noticed_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    is_loss_seen    boolean NOT NULL DEFAULT false,
    is_witnessed    boolean NOT NULL DEFAULT false,
    is_partial      boolean NOT NULL DEFAULT false,
    goes_on         jsonb NOT NULL DEFAULT '{}',
    catalog_version integer,
    verdict         text CHECK (verdict IN ('vouched', 'continued', 'doubt', 'nothing_lost')),
    ended_at        timestamptz,
    ended_by        text
);
CREATE UNIQUE INDEX rewind_open ON oncebox.rewind ((true)) WHERE verdict IS NULL;

CREATE VIEW oncebox.rewound_kind AS
SELECT k.name FROM oncebox.rewind r, oncebox.kind k
WHERE r.verdict IS NULL AND (
    r.catalog_version = (SELECT max(version) FROM oncebox.catalog)
    AND (r.goes_on ->> k.name)::timestamptz > clock_timestamp()) IS NOT TRUE;

CREATE FUNCTION oncebox.is_held(of_kind text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM oncebox.rewound_kind WHERE name = of_kind);
END $$;

CREATE TABLE oncebox.lost_claim (
    kind            text NOT NULL,
    key             text COLLATE "C" NOT NULL,
    tenant          text COLLATE "C" NOT NULL,
    since           timestamptz NOT NULL,
    generation      integer,
    catalog_version integer,
    account         text,
    is_harmless     boolean NOT NULL,
    rewind          bigint NOT NULL,
    PRIMARY KEY (kind, key)
);

CREATE VIEW oncebox.own_lost_claim AS SELECT * FROM oncebox.lost_claim
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE FUNCTION oncebox.has_claim(who text, effect bigint, number integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN effect IS NULL OR EXISTS (
        SELECT FROM oncebox.history
        WHERE effect_id = effect AND attempt = number AND event = 'claimed' AND actor = who);
END $$;

CREATE FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT beat FROM oncebox.witness WHERE name = who), 0) < last_beat
        OR NOT oncebox.has_claim(who, effect, number);
END $$;

CREATE FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT (oncebox.has_moved() OR oncebox.has_forgotten(who, last_beat, effect, number)
                OR oncebox.is_held(of_kind));
END $$;

CREATE FUNCTION oncebox.is_rewound() RETURNS boolean LANGUAGE sql
RETURN oncebox.has_moved() OR EXISTS (SELECT FROM oncebox.rewind WHERE verdict IS NULL);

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
           WHEN e.state = 'waiting' AND e.held_by = 'subject' THEN coalesce(
               'Waiting for effect ' || nullif(coalesce(
                   (SELECT id FROM oncebox.effect
                    WHERE subject = e.subject AND has_turn AND finished_at IS NULL),
                   (SELECT min(id) FROM oncebox.effect
                    WHERE subject = e.subject AND finished_at IS NULL)), e.id)
               || ', which has the same subject.', 'Its turn has come.')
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
       CASE WHEN e.state IN ('proposed', 'waiting', 'ready') THEN e.due_at END AS due_at,
       e.doubt_since,
       CASE WHEN e.doubt_since IS NOT NULL THEN e.doubt_since + (
           SELECT remembered_for FROM oncebox.kind_version
           WHERE kind = e.kind AND version = e.catalog_version) END AS window_closes_at,
       e.erased,
       e.possible_duplicate,
       CASE WHEN has_table_privilege('oncebox.effect'::regclass, 'SELECT') THEN e.facts END AS facts,
       e.verdict,
       e.approvals,
       CASE WHEN e.state = 'failed' AND k.may_correct THEN oncebox.is_open_refusal(e.id)
            ELSE e.correctable AND i.replacements < 5 AND e.ask IS NULL END AS correctable,
       i.run ->> 'conversation' AS conversation,
       nullif(e.tenant, '') AS tenant,
       e.reference
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;

CREATE OR REPLACE FUNCTION oncebox.is_agents_refusal(e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN e.state = 'failed' AND e.progress IS NULL AND e.follows_key IS NULL
        AND (SELECT may_correct FROM oncebox.kind WHERE name = e.kind)
        AND (SELECT bool_or(h.event = 'refused' AND h.attempt = e.attempt) AND NOT bool_or(
                        h.event IN ('unknown', 'lease_lost', 'retried', 'resolved', 'cancelled',
                                    'called_off', 'undone', 'rewound')
                        OR h.event = 'approved' AND h.payload_digest IS NOT NULL)
             FROM oncebox.history h WHERE h.effect_id = e.id);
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
    answer := oncebox.input_refusal(k, kind, key, '{}', NULL, run_at, NULL, NULL, tenant);
    IF answer.outcome IS NOT NULL THEN
        RETURN answer;
    ELSIF verb IS DISTINCT FROM 'cancel' AND run_at IS NULL THEN
        RETURN oncebox.refusal('invalid', 'Give run_at, the new time. For at once, give now.', kind);
    END IF;
    actor := oncebox.actor(actor);
    full_key := oncebox.tenants_key(answer.tenant, key);
    -- Notifications and reversals are not the agent's, even if it may record their kind.
    FOR e IN
        SELECT * FROM oncebox.effect own
        WHERE own.follows_key IS NULL AND own.id = ANY (ARRAY(
            SELECT i.id FROM oncebox.intent i
            WHERE i.idempotency_key >= full_key AND i.idempotency_key < full_key || '0' AND i.kind = kind
              AND (i.event_key = key OR i.idempotency_key = full_key)))
        ORDER BY own.id FOR NO KEY UPDATE
    LOOP
        is_unsent := e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready', 'cancelled')
            AND e.doubt_since IS NULL AND e.progress IS NULL
            AND (verb = 'cancel' OR e.state <> 'cancelled')
            AND NOT EXISTS (SELECT FROM oncebox.lost_claim l, oncebox.intent i
                            WHERE i.id = e.id AND (l.kind, l.key) = (i.kind, i.idempotency_key));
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
