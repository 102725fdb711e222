-- schema.sql says what each of these is for.

-- The locks are taken in the order in which callers and dispatchers take theirs. Recording stops
-- first, which lets the dispatchers' open transactions end.
LOCK TABLE oncebox.decision, oncebox.run_note IN ACCESS EXCLUSIVE MODE;
LOCK TABLE oncebox.intent IN EXCLUSIVE MODE;
LOCK TABLE oncebox.effects, oncebox.kinds, oncebox.history IN ACCESS EXCLUSIVE MODE;

ALTER TABLE oncebox.kind
    ADD several integer, ADD may_correct boolean NOT NULL DEFAULT false,
    ADD per_tenant boolean NOT NULL DEFAULT false;
ALTER TABLE oncebox.effect
    ADD bytes integer, ADD held_by text, ADD alive_until timestamptz, ADD masks text[],
    ADD tenant text COLLATE "C" NOT NULL DEFAULT '', ADD account text;
ALTER TABLE oncebox.dispatcher
    ADD catalog_level integer NOT NULL DEFAULT 1, ADD hung text[] NOT NULL DEFAULT '{}';
ALTER TABLE oncebox.history ADD run_tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.kind_history ALTER kind DROP NOT NULL;
ALTER TABLE oncebox.intent ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.decision ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.run_note ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.breaker ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.kind_history ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.undo ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE oncebox.token
    ADD tenants text[] CHECK ((tenants IS NOT NULL) = starts_with(digest, 'limited:'));
ALTER TABLE oncebox.session ADD limits jsonb;
ALTER TYPE oncebox.receipt
    ADD ATTRIBUTE stands jsonb, ADD ATTRIBUTE conflict_cause text, ADD ATTRIBUTE advice text,
    ADD ATTRIBUTE tenant text;

-- These get new arguments. A call that is under way may still need the old one, until 0009.
ALTER FUNCTION oncebox.note_repeat RENAME TO retired_note_repeat;
ALTER FUNCTION oncebox.replace_payload RENAME TO retired_replace_payload;
ALTER FUNCTION oncebox.record_again RENAME TO retired_record_again;
ALTER FUNCTION oncebox.input_refusal RENAME TO retired_input_refusal;
ALTER FUNCTION oncebox.try_record RENAME TO retired_try_record;
ALTER FUNCTION oncebox.record RENAME TO retired_record;
ALTER FUNCTION oncebox.decision RENAME TO retired_decision;
ALTER FUNCTION oncebox.try_decide RENAME TO retired_try_decide;
ALTER FUNCTION oncebox.decide RENAME TO retired_decide;
ALTER FUNCTION oncebox.try_note RENAME TO retired_try_note;

CREATE TABLE oncebox.mcp_server (
    name       text PRIMARY KEY,
    definition json NOT NULL
);

CREATE TABLE oncebox.tenant_pause (
    tenant    text COLLATE "C" NOT NULL,
    kind      text NOT NULL,
    paused_by text NOT NULL,
    reason    text,
    PRIMARY KEY (tenant, kind)
);

CREATE TABLE oncebox.answered_call (
    effect_id bigint NOT NULL,
    digest    bytea NOT NULL,
    execution text COLLATE "C" NOT NULL,
    round     smallint NOT NULL,
    PRIMARY KEY (effect_id, digest, execution)
);

CREATE TABLE oncebox.likeness (
    effect_id bigint PRIMARY KEY,
    digest    bytea NOT NULL
);

CREATE INDEX likeness_by_digest ON oncebox.likeness (digest, effect_id);

CREATE TABLE oncebox.loose_end (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    effect_id bigint NOT NULL,
    kind      text NOT NULL,
    state     text NOT NULL,
    task      text NOT NULL CHECK (task IN ('wake', 'notify', 'undo')),
    attempt   integer,
    due_at    timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX loose_end_by_time ON oncebox.loose_end (due_at, id);

CREATE FUNCTION oncebox.drop_text_if_erased() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_kept boolean := false;
BEGIN
    IF current_setting('transaction_isolation') = 'read committed' THEN
        is_kept := oncebox.hold_off_erasure(NEW.effect_id);
    ELSE
        BEGIN
            is_kept := oncebox.hold_off_erasure(NEW.effect_id);
        EXCEPTION WHEN serialization_failure THEN
            NULL;
        END;
    END IF;
    IF NOT is_kept THEN
        UPDATE oncebox.history SET detail = NULL WHERE id = NEW.id;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION oncebox.hold_off_erasure(id bigint) RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM oncebox.intent i WHERE i.id = $1 AND i.digests IS NULL FOR SHARE SKIP LOCKED)
$$;

CREATE CONSTRAINT TRIGGER drop_text_if_erased AFTER INSERT ON oncebox.history
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
    WHEN (NEW.state IS NULL AND NEW.detail <> '{"run": null, "differs": null}')
    EXECUTE FUNCTION oncebox.drop_text_if_erased();

CREATE FUNCTION oncebox.count_running(lock_class integer, name text, kinds text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_class, hashtext(name));
    RETURN (SELECT count(*) FROM oncebox.effect
            WHERE kind = ANY (kinds) AND state = 'running' AND finished_at IS NULL);
END $$;

CREATE TABLE oncebox.undo_request (
    event_key text COLLATE "C" NOT NULL,
    actor     text NOT NULL,
    reason    text,
    tenant    text COLLATE "C" NOT NULL DEFAULT '',
    PRIMARY KEY (event_key, tenant)
);

ALTER TABLE oncebox.undo INHERIT oncebox.undo_request;

CREATE FUNCTION oncebox.due_tenants(kind text, states text[], after text, steps integer) RETURNS text
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    moment constant timestamptz := statement_timestamp();
    ends text[];
    walked text[];
    frontier text;
BEGIN
    ends := ARRAY(
        SELECT due.tenant FROM unnest(states) asked (state), LATERAL (
            SELECT e.tenant FROM oncebox.effect e
            WHERE e.kind = kind AND e.state = asked.state AND e.finished_at IS NULL AND e.due_at <= moment
            ORDER BY e.due_at LIMIT 50) due);
    IF cardinality(ends) >= 50 THEN
        ends := ends || ARRAY(
            SELECT due.tenant FROM unnest(states) asked (state), LATERAL (
                SELECT e.tenant FROM oncebox.effect e
                WHERE e.kind = kind AND e.state = asked.state AND e.finished_at IS NULL
                  AND e.due_at <= moment
                ORDER BY e.due_at DESC LIMIT 50) due);
        WITH RECURSIVE walk AS (
            SELECT asked.state, after COLLATE "C" AS tenant, NULL::timestamptz AS due_at, 0 AS step
            FROM unnest(states) asked (state)
            UNION ALL
            SELECT walk.state, next.tenant, next.due_at, walk.step + 1 FROM walk, LATERAL (
                SELECT e.tenant, e.due_at FROM oncebox.effect e
                WHERE e.kind = kind AND e.state = walk.state AND e.tenant > walk.tenant
                  AND e.tenant <> '' AND e.state NOT IN ('done', 'failed', 'rejected', 'cancelled')
                ORDER BY e.tenant, e.due_at LIMIT 1) next
            WHERE walk.step < steps)
        SELECT array_agg(tenant) FILTER (WHERE due_at <= moment), min(tenant) FILTER (WHERE step = steps)
        INTO walked, frontier FROM walk;
    END IF;
    RETURN json_build_object('after', coalesce(frontier, ''), 'tenants', ARRAY(
        SELECT due.tenant FROM unnest(walked || ends) due (tenant) WHERE NOT EXISTS (
            SELECT FROM oncebox.tenant_pause p WHERE p.tenant = due.tenant AND p.kind IN ('', kind))));
END $$;

CREATE TABLE oncebox.tenant_tally (
    tenant text COLLATE "C" NOT NULL,
    span   integer NOT NULL,
    at     timestamptz NOT NULL,
    counts jsonb NOT NULL,
    PRIMARY KEY (tenant, span, at)
) WITH (fillfactor = 70);

CREATE INDEX tenant_tally_minutes ON oncebox.tenant_tally (at) WHERE span = 60;

CREATE TABLE oncebox.role_grant (
    role   name NOT NULL,
    kind   text,
    tenant text
);

CREATE UNIQUE INDEX role_grant_once
    ON oncebox.role_grant (role, coalesce(kind, ''), coalesce(tenant, ''));

CREATE FUNCTION oncebox.admit(grantee regrole) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'GRANT USAGE ON SCHEMA oncebox TO %1$s;
         GRANT SELECT ON oncebox.effects, oncebox.kinds TO %1$s;
         GRANT EXECUTE ON FUNCTION
             oncebox.record, oncebox.record_many, oncebox.decide, oncebox.decision, oncebox.cancel,
             oncebox.reschedule, oncebox.try_record, oncebox.try_record_all, oncebox.try_decide,
             oncebox.try_note, oncebox.try_amend, oncebox.try_tenant, oncebox.is_open_refusal,
             oncebox.effect_at_rest, oncebox.effect_soon_at_rest, oncebox.gateway_for,
             oncebox.window_key, oncebox.may_use, oncebox.tenants_for, oncebox.schema_revision
         TO %1$s', grantee);
END $$;

INSERT INTO oncebox.role_grant
SELECT rolname, kind FROM oncebox.kind_grant JOIN pg_roles ON oid = role;
DROP TABLE oncebox.kind_grant;

CREATE VIEW oncebox.kind_grant AS
SELECT to_regrole(quote_ident(role)) AS role, kind FROM oncebox.role_grant WHERE tenant IS NULL;

CREATE FUNCTION oncebox.grant_by_name() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.role_grant VALUES (pg_get_userbyid(NEW.role), NEW.kind)
    ON CONFLICT DO NOTHING;
    -- That release grants only the functions that it knows, and the view needs one that it does not.
    PERFORM oncebox.admit(NEW.role);
    RETURN NEW;
END $$;

CREATE TRIGGER grant_by_name INSTEAD OF INSERT ON oncebox.kind_grant
    FOR EACH ROW EXECUTE FUNCTION oncebox.grant_by_name();

CREATE FUNCTION oncebox.tenants_for(kind text) RETURNS text[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_has_role(oncebox.caller(), current_user, 'USAGE') THEN
        RETURN nullif(current_setting('oncebox.tenants', true), '')::text[];
    END IF;
    RETURN (
        SELECT CASE WHEN count(g.tenant) = count(*) THEN coalesce(array_agg(DISTINCT g.tenant), '{}') END
        FROM oncebox.role_grant g
        WHERE (g.kind = tenants_for.kind) IS NOT FALSE
          AND pg_has_role(oncebox.caller(), to_regrole(quote_ident(g.role))::oid, 'USAGE'));
END $$;

CREATE OR REPLACE FUNCTION oncebox.may_use(kind text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tenants constant text[] := oncebox.tenants_for(kind);
BEGIN
    IF tenants IS NULL OR tenants = '{}' OR kind IS NULL THEN
        RETURN tenants IS DISTINCT FROM '{}';
    END IF;
    RETURN EXISTS (SELECT FROM oncebox.kind k WHERE k.name = may_use.kind AND k.per_tenant);
END $$;

CREATE FUNCTION oncebox.may_see(kind text, tenant text) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(tenant = ANY (oncebox.tenants_for(kind)), true);

CREATE FUNCTION oncebox.tenants_key(tenant text, key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN tenant <> '' THEN tenant || ':' || key ELSE key END;

CREATE FUNCTION oncebox.rights_problem() RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN NOT oncebox.may_use(NULL) THEN format(
    'The role %1$I may not use the outbox. Run `oncebox grant %1$I`.', oncebox.caller()) END;

CREATE FUNCTION oncebox.is_superseded(first oncebox.intent) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.intent i
        WHERE i.run ->> 'conversation' = first.run ->> 'conversation' AND i.tenant = first.tenant
          AND i.id > first.id AND i.kind = first.kind AND i.event_key <> first.event_key
          AND (SELECT follows_key IS NULL FROM oncebox.effect WHERE id = i.id));
END $$;

CREATE FUNCTION oncebox.is_agents_refusal(e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN e.state = 'failed' AND e.progress IS NULL AND e.follows_key IS NULL
        AND (SELECT may_correct FROM oncebox.kind WHERE name = e.kind)
        AND (SELECT bool_or(h.event = 'refused' AND h.attempt = e.attempt) AND NOT bool_or(
                        h.event IN ('unknown', 'lease_lost', 'retried', 'resolved', 'cancelled',
                                    'called_off', 'undone')
                        OR h.event = 'approved' AND h.payload_digest IS NOT NULL)
             FROM oncebox.history h WHERE h.effect_id = e.id);
END $$;

CREATE FUNCTION oncebox.is_open_refusal(effect_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i
        WHERE e.id = effect_id AND i.id = effect_id AND i.replacements < 5 AND NOT e.erased
          AND e.finished_at > clock_timestamp() - interval '10 minutes'
          AND oncebox.may_see(e.kind, e.tenant) AND oncebox.is_agents_refusal(e) AND NOT oncebox.is_superseded(i));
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
            ELSE e.correctable AND i.replacements < 5 END AS correctable,
       i.run ->> 'conversation' AS conversation,
       nullif(e.tenant, '') AS tenant
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

CREATE OR REPLACE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE (SELECT has_table_privilege('oncebox.effect'::regclass, 'SELECT'))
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
       oncebox.tenants_for(k.name) AS tenants
FROM oncebox.kind k
JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
WHERE NOT k.removed AND oncebox.may_use(k.name);

CREATE FUNCTION oncebox.is_own(tenant text) RETURNS boolean LANGUAGE sql STABLE
RETURN tenant <> '' AND tenant = ANY (current_setting('oncebox.tenants')::text[]);

CREATE VIEW oncebox.own_intent AS SELECT * FROM oncebox.intent
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_effect AS SELECT * FROM oncebox.effect
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_decision AS SELECT * FROM oncebox.decision
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_run_note AS SELECT * FROM oncebox.run_note
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_breaker AS SELECT * FROM oncebox.breaker
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_undo_request AS SELECT * FROM oncebox.undo_request
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_tenant_pause AS SELECT * FROM oncebox.tenant_pause
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_kind_history AS SELECT * FROM oncebox.kind_history
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_history AS SELECT * FROM oncebox.history
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_spending AS SELECT * FROM oncebox.spending
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_likeness AS SELECT * FROM oncebox.likeness
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_loose_end AS SELECT * FROM oncebox.loose_end
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_effect_detail AS SELECT * FROM oncebox.effect_detail WHERE oncebox.is_own(tenant);

CREATE VIEW oncebox.own_kind AS SELECT * FROM oncebox.kind WHERE per_tenant OFFSET 0;

CREATE VIEW oncebox.own_tally AS
SELECT spans.span, CASE spans.span WHEN 0 THEN 'epoch' ELSE t.at END AS at,
       split_part(each.key, ' ', 1) AS measure, substr(each.key, strpos(each.key, ' ') + 1) AS label,
       each.value::numeric AS value
FROM (VALUES (60, 60), (3600, 3600), (0, 3600)) spans (span, stored)
JOIN oncebox.tenant_tally t ON t.span = spans.stored, jsonb_each(t.counts) each
WHERE oncebox.is_own(t.tenant);

CREATE OR REPLACE FUNCTION oncebox.run_problem(run jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    types constant jsonb := '{"id": ["string"], "step": ["string", "number"],
        "workflow": ["string"], "tools_used": ["array"], "recommendations": ["array"],
        "cost": ["number"], "traceparent": ["string"], "conversation": ["string"],
        "execution": ["string"]}';
    problem text := oncebox.json_problem('run', run, 64);
    field record;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN problem;
    END IF;
    FOR field IN SELECT * FROM jsonb_each(run) LOOP
        IF NOT types ? field.key THEN
            RETURN format('The run has no field %s. Its fields are id, step, workflow, tools_used, '
                          'recommendations, cost, traceparent, conversation and execution.',
                          to_json(left(field.key, 80)));
        ELSIF field.value <> 'null' AND NOT types -> field.key ? jsonb_typeof(field.value) THEN
            RETURN format('run.%s must be a JSON %s, not %s.',
                          field.key, types -> field.key ->> 0, jsonb_typeof(field.value));
        ELSIF field.key IN ('id', 'conversation', 'execution') AND field.value <> 'null' THEN
            problem := coalesce(problem, oncebox.name_problem('run ' || field.key, field.value ->> 0));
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

CREATE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    effect_id constant bigint := (
        SELECT (SELECT e.id FROM oncebox.effect e
                WHERE e.id = i.id AND (e.finished_at IS NOT NULL OR e.state = 'in_doubt')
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

CREATE FUNCTION oncebox.effect_soon_at_rest(kind text, key text, seconds double precision) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline constant timestamptz := clock_timestamp() + make_interval(secs => least(seconds, 1));
    seen text;
BEGIN
    LOOP
        seen := oncebox.effect_at_rest(kind, key);
        EXIT WHEN seen IS NOT NULL OR (clock_timestamp() < deadline) IS NOT TRUE;
        PERFORM pg_sleep(0.001);
    END LOOP;
    RETURN seen;
END $$;

CREATE OR REPLACE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL)
RETURNS oncebox.receipt LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, outcome, NULL, '{}', NULL, reason, NULL, kind, NULL, false, NULL, NULL,
           NULL, NULL)::oncebox.receipt;

CREATE FUNCTION oncebox.try_tenant(kind text, tenant text) RETURNS oncebox.receipt
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    allowed text[] := oncebox.tenants_for(kind);
    is_per_tenant constant boolean := (SELECT k.per_tenant FROM oncebox.kind k WHERE k.name = kind);
    answer oncebox.receipt;
BEGIN
    IF tenant !~ '^[A-Za-z0-9._-]{1,64}$' OR tenant ~ '^(undefined|null|None|NaN|\.+)$' THEN
        RETURN oncebox.refusal('invalid', format(
            '%s is no tenant. Give the customer''s own id, as 1 to 64 letters, digits or any of . _ -',
            to_json(left(tenant, 80))), kind);
    ELSIF NOT is_per_tenant AND tenant IS NOT NULL THEN
        RETURN oncebox.refusal('invalid', format(
            '%s is not a per_tenant kind, so it takes no tenant. Leave the tenant out.', kind), kind);
    ELSIF NOT is_per_tenant AND allowed <> '{}' THEN
        RETURN oncebox.refusal('forbidden', format(
            '%s is not a per_tenant kind, so it needs a token or grant that is not limited to tenants.',
            kind), kind);
    END IF;
    -- A role that is unlimited only in kinds without tenants has no right to any tenant by that.
    IF kind IS NULL AND tenant IS NOT NULL AND allowed IS NULL AND oncebox.tenants_for('') IS NOT NULL
        AND NOT EXISTS (SELECT FROM oncebox.kind k WHERE k.per_tenant AND oncebox.may_see(k.name, tenant))
        OR tenant <> ALL (allowed) AND tenant IS NOT NULL
    THEN
        RETURN oncebox.refusal('forbidden', format(
            'This token or grant is not for the tenant %s. %s', tenant, coalesce(
                'It is for ' || nullif(array_to_string(allowed[1:10], ', '), '') || '. Case counts.',
                'Make one that is, with --tenant.')), kind);
    END IF;
    answer.tenant := coalesce(tenant, CASE WHEN cardinality(allowed) = 1 THEN allowed[1] END, '');
    IF answer.tenant = '' AND (is_per_tenant OR allowed <> '{}') THEN
        RETURN oncebox.refusal('invalid', format(
            '%s, so say whose this is: pass tenant=, --tenant or the header X-Oncebox-Tenant.',
            CASE WHEN is_per_tenant THEN kind || ' is a per_tenant kind'
                 ELSE 'This token or grant is for several tenants' END), kind);
    END IF;
    RETURN answer;
END $$;

CREATE OR REPLACE FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[] DEFAULT '{}')
RETURNS oncebox.receipt LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT ROW(e.id, outcome, e.state, differs, e.result, e.reason, e.reply, e.kind,
                   e.idempotency_key, e.correctable, NULL, NULL, NULL, e.tenant)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;

CREATE FUNCTION oncebox.sure_parts(schemas jsonb[], root jsonb) RETURNS jsonb[]
LANGUAGE sql IMMUTABLE AS $$
    WITH RECURSIVE parts (part) AS (
        SELECT unnest(schemas)
        UNION
        SELECT further FROM parts, LATERAL (
            SELECT root #> (string_to_array(part ->> '$ref', '/'))[2:]
            UNION ALL
            SELECT jsonb_path_query(part, '$.allOf[*]')
            UNION ALL
            SELECT (array_agg(choice))[1]
            FROM jsonb_array_elements(coalesce(part -> 'anyOf', '[]') || coalesce(part -> 'oneOf', '[]')) choice
            WHERE choice <> '{"type": "null"}' HAVING count(*) = 1
        ) found (further)
        WHERE jsonb_typeof(further) = 'object'
    )
    SELECT array_agg(part) FROM parts
$$;

CREATE FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
#variable_conflict use_variable
DECLARE
    field record;
BEGIN
    IF jsonb_typeof(value) = 'array' THEN
        parts := oncebox.sure_parts(ARRAY(SELECT part -> 'items' FROM unnest(parts) part), root);
        RETURN (
            SELECT coalesce(jsonb_agg(oncebox.with_defaults(item, parts, root) ORDER BY place), '[]')
            FROM jsonb_array_elements(value) WITH ORDINALITY AS listed (item, place));
    ELSIF jsonb_typeof(value) = 'object' THEN
        FOR field IN
            SELECT name, oncebox.sure_parts(array_agg(schema), root) AS parts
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

CREATE FUNCTION oncebox.spelt_out(kind text, payload jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN schema @? 'strict $.**.default'
                    THEN oncebox.with_defaults($2, oncebox.sure_parts(ARRAY[schema], schema), schema)
                    ELSE $2 END
        FROM oncebox.kind k JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version),
             CAST(v.definition -> 'schema' AS jsonb) schema
        WHERE k.name = $1);
END $$;

CREATE FUNCTION oncebox.in_utc(value jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF value ->> 0 !~ '^\d{4}-\d\d-\d\d[Tt ][0-9:.]+([Zz]|[+-]\d\d:?\d\d)$' OR jsonb_typeof(value) <> 'string' THEN
        RETURN value;
    END IF;
    BEGIN
        RETURN to_jsonb((value ->> 0)::timestamptz AT TIME ZONE 'UTC');
    EXCEPTION WHEN data_exception THEN
        RETURN value;
    END;
END $$;

CREATE FUNCTION oncebox.likeness_of(kind text, fields text[], payload jsonb, tenant text) RETURNS bytea
LANGUAGE sql STABLE STRICT AS $$
    SELECT oncebox.digest(jsonb_build_array(
               $1, $4, oncebox.field_digests(0, jsonb_object_agg(field, oncebox.in_utc(spelt -> field)))))
    FROM unnest($2) field, oncebox.spelt_out($1, $3) spelt
$$;

CREATE FUNCTION oncebox.call_digest(id bigint, kind text, payload jsonb) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN oncebox.digest(oncebox.field_digests(id, oncebox.spelt_out(kind, payload)));
END $$;

CREATE FUNCTION oncebox.note_repeat(
    id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}',
    payload jsonb DEFAULT NULL, advice text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.history
        (effect_id, revision, attempt, event, actor, run_id, run_tenant, reason, detail)
    SELECT e.id, e.revision, e.attempt, event, actor, run ->> 'id', e.tenant, advice,
           CASE WHEN NOT e.erased THEN jsonb_build_object(
               'run', run,
               'differs', (SELECT jsonb_object_agg(field, payload -> field) FROM unnest(differs) field))
           END
    FROM oncebox.effect e WHERE e.id = note_repeat.id;
END $$;

CREATE FUNCTION oncebox.note_answer(first oncebox.intent, payload jsonb, run jsonb) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO oncebox.answered_call
    VALUES (first.id, oncebox.call_digest(first.id, first.kind, payload),
            coalesce(run ->> 'execution', ''), first.replacements)
    ON CONFLICT DO NOTHING
$$;

CREATE TYPE oncebox.match AS (
    intent        oncebox.intent,
    revision      integer,
    line          integer,
    is_correction boolean,
    is_equal      boolean,
    -- The fields that differ from the caller's standing payload, and those outside may_differ.
    differs       text[],
    conflicts     text[],
    stands        jsonb
);

CREATE FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, correction jsonb, payload jsonb)
RETURNS oncebox.match LANGUAGE plpgsql STABLE AS $$
DECLARE
    m oncebox.match;
    spelt jsonb;
    first jsonb;
    standing jsonb;
BEGIN
    IF i.payload = payload AND correction IS NULL THEN
        RETURN ROW(i, NULL, NULL, NULL, true, '{}', '{}', NULL)::oncebox.match;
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
    m.intent := i;
    m.is_equal := m.differs = '{}' OR (correction = payload) IS TRUE;
    m.conflicts := ARRAY(
        SELECT field FROM unnest(m.differs) field
        WHERE field <> ALL (k.may_differ)
          AND (correction - k.may_differ = payload - k.may_differ) IS NOT TRUE);
    RETURN m;
END $$;

CREATE FUNCTION oncebox.is_let_go(i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN oncebox.is_superseded(i)
        OR e.finished_at <= clock_timestamp() - interval '10 minutes' AND oncebox.is_agents_refusal(e)
        OR EXISTS (SELECT FROM oncebox.history h
                   WHERE h.effect_id = e.id AND h.event IN ('cancelled', 'called_off', 'undone'));
END $$;

CREATE FUNCTION oncebox.rule_for(
    k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb, execution text
) RETURNS oncebox.match LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
DECLARE
    m oncebox.match := oncebox.compare(k, i, e.correction, payload);
    is_own constant boolean := (i.run ->> 'execution' = execution) IS TRUE;
    is_correctable boolean := e.correctable AND i.replacements < 5;
    is_unclaimed boolean;
    answered_in smallint;
BEGIN
    IF e.state = 'failed' AND k.may_correct THEN
        is_correctable := oncebox.is_open_refusal(i.id);
    END IF;
    IF NOT m.is_equal AND (k.several IS NOT NULL OR k.may_correct) THEN
        answered_in := (SELECT min(a.round) FROM oncebox.answered_call a WHERE a.effect_id = i.id
                        AND a.digest = (SELECT oncebox.call_digest(i.id, k.name, payload)));
    END IF;
    is_unclaimed := NOT is_correctable;
    IF k.several IS NOT NULL AND is_unclaimed THEN
        is_unclaimed := CASE
            -- The call may be this failure's correction, which must not get in as a further effect.
            WHEN e.state = 'failed' AND (k.may_correct OR NOT is_own) AND oncebox.is_let_go(i, e) THEN true
            ELSE NOT is_own AND (e.state <> 'failed' OR e.progress IS NOT NULL) AND NOT EXISTS (
                SELECT FROM oncebox.answered_call a WHERE a.effect_id = i.id AND a.execution = execution)
            END;
    END IF;
    m.revision := e.revision;
    m.line := CASE WHEN m.is_equal OR answered_in = i.replacements THEN 1
                   WHEN answered_in IS NOT NULL THEN 2
                   WHEN is_unclaimed AND m.conflicts = '{}' THEN 3
                   WHEN is_unclaimed THEN 4
                   WHEN is_correctable THEN 5
                   ELSE 6 END;
    -- The same payload gets another hearing from the gate only once the catalog has changed, and
    -- from the provider only within the execution that it refused.
    m.is_correction := is_correctable AND m.line <> 2 AND CASE e.state
        WHEN 'rejected' THEN i.payload <> payload OR e.catalog_version IS DISTINCT FROM k.version
        ELSE NOT m.is_equal OR is_own END;
    RETURN m;
END $$;

CREATE FUNCTION oncebox.best_match(
    k oncebox.kind, event_key text, first_key text, payload jsonb, execution text,
    OUT best oncebox.match, OUT count integer, OUT next_key text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen record;
    m oncebox.match;
    number integer := 1;
BEGIN
    count := 0;
    next_key := first_key;
    LOOP
        SELECT i AS intent, e AS effect INTO seen
        FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
        WHERE i.idempotency_key = next_key AND i.kind = k.name;
        EXIT WHEN NOT FOUND;
        -- Before the kind had `several`, another event's own key may have ended in #2.
        IF number = 1 OR (seen.intent).event_key = event_key THEN
            count := count + 1;
            m := oncebox.rule_for(k, seen.intent, seen.effect, payload, execution);
            IF count = 1 OR (m.line, best.is_equal) < (best.line, m.is_equal)
                OR m.line = best.line AND m.line >= 5
            THEN
                best := m;
            END IF;
        END IF;
        EXIT WHEN k.several IS NULL;
        number := number + 1;
        next_key := first_key || '#' || number;
    END LOOP;
END $$;

CREATE FUNCTION oncebox.replace_payload(
    k oncebox.kind, first oncebox.intent, revision integer, payload jsonb, run jsonb,
    run_at timestamptz, actor text
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    old oncebox.effect;
    was_refused boolean;
    kept_run constant jsonb := coalesce(
        jsonb_strip_nulls(jsonb_build_object('conversation', first.run -> 'conversation')) || run,
        first.run - 'execution');
BEGIN
    SELECT * INTO old FROM oncebox.effect e WHERE e.id = first.id FOR NO KEY UPDATE;
    was_refused := oncebox.is_open_refusal(first.id);
    IF old.revision <> revision OR NOT (old.correctable OR was_refused) THEN
        RETURN false;
    END IF;
    IF run_at IS NULL OR EXISTS (
        SELECT FROM oncebox.history h WHERE h.effect_id = first.id AND h.event = 'rescheduled')
    THEN
        run_at := first.run_at;
    END IF;
    UPDATE oncebox.effect e
    SET state = 'proposed', revision = revision + 1, correctable = false, correction = NULL,
        approvals = NULL, subject = NULL, has_turn = false, masks = NULL,
        bytes = octet_length(concat(payload, kept_run)),
        waiting_since = greatest(run_at, clock_timestamp()), due_at = greatest(run_at, clock_timestamp()),
        reason = NULL, finished_at = NULL, state_since = clock_timestamp()
    WHERE e.id = first.id;
    IF was_refused THEN
        -- The generation rises, since the provider would replay its refusal under the old key.
        UPDATE oncebox.effect e
        SET generation = e.generation + 1, provider_key = NULL, reached = false, reply = NULL,
            tries = 0, retried_for = 0, facts = NULL, results = NULL, verdict = NULL, gated_at = NULL
        WHERE e.id = first.id;
    END IF;
    IF k.several IS NOT NULL OR k.may_correct THEN
        PERFORM oncebox.note_answer(first, first.payload, first.run);
    END IF;
    UPDATE oncebox.intent i
    SET payload = payload, run = kept_run, run_at = run_at, recorded_by = actor,
        replacements = i.replacements + 1
    WHERE i.id = first.id;
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, state, actor, run_id, run_tenant,
                                 detail, payload_digest)
    VALUES (first.id, revision + 1, old.attempt, 'replaced', 'proposed', actor, run ->> 'id', old.tenant,
            jsonb_build_object(
                'previous_payload', first.payload, 'previous_run', first.run, 'run', run,
                'changed', (SELECT jsonb_object_agg(field, payload -> field)
                            FROM unnest(oncebox.differing_fields(first.payload, payload)) field),
                'refusal', old.reason, 'reply', old.reply,
                'transaction', pg_current_xact_id()::text),
            oncebox.digest(payload));
    RETURN true;
END $$;

CREATE FUNCTION oncebox.advice_on(
    k oncebox.kind, m oncebox.match, payload jsonb, run jsonb, conflict_cause text
) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_same_pass constant boolean := coalesce(
        (m.intent).run ->> 'execution' = run ->> 'execution', (m.intent).run ->> 'id' = run ->> 'id');
    -- An amount or a wording is no identity. With one in the key, a rerun could send twice.
    identity constant text := (
        SELECT min(field) FROM unnest(m.conflicts) field
        WHERE jsonb_typeof(payload -> field) = 'string' AND payload ->> field ~ '^\S{1,100}$'
           OR jsonb_typeof(payload -> field) = 'number' AND field ~ '(^id|_id|Id)$'
        GROUP BY field ~* 'id$' HAVING count(*) = 1 ORDER BY field ~* 'id$' DESC LIMIT 1);
BEGIN
    IF conflict_cause = 'too_many' THEN
        RETURN format('%s has `several: %s`, and this event asked for more. Raise it if that is meant.',
                      k.name, k.several);
    ELSIF k.several IS NOT NULL OR m.line = 2 OR NOT coalesce(is_same_pass, m.line = 4) THEN
        RETURN NULL;
    ELSIF (SELECT state = 'failed' FROM oncebox.effect WHERE id = (m.intent).id) THEN
        RETURN CASE WHEN NOT k.may_correct THEN format(
            '%s was called again after it had failed. To let the agent correct a refusal, give the '
            'kind `may_correct: true`.', k.name) END;
    END IF;
    RETURN format('%s was called again for one event, with a different %s. If both calls are meant, '
                  'give the kind %s`several: 2`.', k.name, array_to_string(m.differs, ', '),
                  '`one_per: [' || array_to_string(k.one_per || identity, ', ')
                  || CASE WHEN identity IS NOT NULL THEN ']` or ' END);
END $$;

CREATE FUNCTION oncebox.record_again(
    k oncebox.kind, event_key text, first_key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, refusal oncebox.receipt
) RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
DECLARE
    execution constant text := run ->> 'execution';
    keeps_answers constant boolean := k.several IS NOT NULL OR k.may_correct;
    found_now record;
    m oncebox.match;
    cause text;
    receipt oncebox.receipt;
BEGIN
    IF keeps_answers THEN
        -- Calls take turns on the first effect's row. It is written and not just locked, so that a
        -- caller whose snapshot lacks another's answer gets 40001.
        UPDATE oncebox.intent i SET replacements = i.replacements
        WHERE i.idempotency_key = first_key AND i.kind = k.name;
    END IF;
    LOOP
        found_now := oncebox.best_match(k, event_key, first_key, payload, execution);
        m := found_now.best;
        IF refusal.outcome IS NOT NULL
            AND (m.line IS NULL OR m.line > 3 OR m.is_correction AND NOT m.is_equal)
        THEN
            RETURN refusal;
        ELSIF (m.intent).event_key <> event_key AND k.one_per = '{}' THEN
            RETURN oncebox.refusal('invalid', format(
                'That key names another event''s %s, from when the kind had `several`. Use another.',
                k.name), k.name);
        END IF;
        EXIT WHEN NOT m.is_correction OR refusal.outcome IS NOT NULL;
        IF oncebox.replace_payload(k, m.intent, m.revision, payload, run, run_at, actor) THEN
            RETURN oncebox.receipt_for(
                (m.intent).id, 'replaced', oncebox.differing_fields((m.intent).payload, payload));
        END IF;
    END LOOP;

    IF k.several IS NOT NULL AND m.line > 2 THEN
        cause := CASE WHEN m.line = 6 AND found_now.count >= k.several THEN 'too_many'
                      WHEN execution IS NULL THEN 'no_execution' END;
        IF m.line = 6 AND cause IS NULL THEN
            receipt.outcome := 'further';
            receipt.idempotency_key := found_now.next_key;
            RETURN receipt;
        END IF;
    END IF;
    IF m.line <= 3 AND cause IS NULL THEN
        receipt := oncebox.receipt_for((m.intent).id, 'duplicate', m.differs);
        IF m.stands IS NOT NULL THEN
            receipt.stands := jsonb_build_object('payload', m.stands);
        END IF;
        IF run_at IS NOT NULL AND run_at IS DISTINCT FROM (m.intent).run_at THEN
            receipt.stands := coalesce(receipt.stands, '{}')
                || jsonb_build_object('run_at', (m.intent).run_at);
        END IF;
        IF keeps_answers THEN
            PERFORM oncebox.note_answer(m.intent, payload, run);
        END IF;
    ELSE
        receipt := oncebox.receipt_for(
            (m.intent).id, 'conflict', coalesce(nullif(m.conflicts, '{}'), m.differs));
        receipt.conflict_cause := cause;
    END IF;
    IF NOT m.is_equal THEN
        receipt.advice := oncebox.advice_on(k, m, payload, run, cause);
    END IF;
    PERFORM oncebox.note_repeat(
        receipt.id, receipt.outcome, actor, run, m.differs, payload, receipt.advice);
    RETURN receipt;
END $$;

CREATE FUNCTION oncebox.input_refusal(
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
    ELSIF whose.outcome IS NOT NULL THEN
        RETURN whose;
    ELSIF checked_version <> k.version THEN
        RETURN oncebox.refusal('stale', 'The kind has changed. Validate again.', kind);
    END IF;
    problem := coalesce(
        oncebox.name_problem('key', key),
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

CREATE FUNCTION oncebox.try_record(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text, tenant text DEFAULT NULL
) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    k oncebox.kind;
    full_key text := key;
    answer oncebox.receipt;
    new_id bigint;
BEGIN
    -- Taken before reading one_per and per_tenant: `apply` locks this table to change those.
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    SELECT * INTO k FROM oncebox.kind WHERE name = kind;
    actor := oncebox.actor(actor);
    IF (current_setting('transaction_isolation') = 'read committed'
        AND NOT k.removed AND k.one_per = '{}' AND k.several IS NULL
        AND NOT k.per_tenant AND tenant IS NULL AND (checked_version <> k.version) IS NOT TRUE
        AND fault IS NULL AND run_at IS NULL AND key ~ '^[!-~]' AND length(key) < 256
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
        -- Looked for first: an insert would raise 40001 on a row erased since the caller's snapshot.
        IF answer.outcome IS NOT NULL OR current_setting('transaction_isolation') <> 'read committed'
            AND EXISTS (SELECT FROM oncebox.intent i WHERE i.idempotency_key = full_key AND i.kind = kind)
        THEN
            answer := oncebox.record_again(k, key, full_key, payload, run, run_at, actor, answer);
            IF answer.outcome <> 'further' THEN
                RETURN answer;
            END IF;
            full_key := answer.idempotency_key;
        END IF;
    END IF;

    LOOP
        WITH intended AS (
            INSERT INTO oncebox.intent AS i
                (idempotency_key, kind, event_key, payload, run, run_at, recorded_by, tenant)
            VALUES (full_key, kind, key, payload, run, run_at, actor, coalesce(tenant, ''))
            ON CONFLICT ON CONSTRAINT intent_idempotency_key_kind_key DO NOTHING
            RETURNING i.id, i.tenant, greatest(run_at, clock_timestamp()) AS due
        ), queued AS (
            INSERT INTO oncebox.effect (id, kind, due_at, waiting_since, bytes, tenant)
            SELECT id, kind, due, due, octet_length(concat(payload, run)), intended.tenant FROM intended
        )
        INSERT INTO oncebox.history
            (effect_id, revision, attempt, event, state, actor, run_id, run_tenant, payload_digest)
        SELECT id, 1, 0, 'recorded', 'proposed', actor, run ->> 'id', intended.tenant,
               oncebox.digest(payload)
        FROM intended RETURNING effect_id INTO new_id;
        IF FOUND THEN
            RETURN ROW(new_id, 'created', 'proposed', '{}', NULL, NULL, NULL, kind, full_key, false,
                       NULL, NULL, NULL, tenant)::oncebox.receipt;
        END IF;
        -- A statement of its own: the insert's snapshot may not show a winner that it waited for.
        answer := oncebox.record_again(
            k, key, oncebox.tenants_key(tenant, oncebox.effect_key(key, k.one_per, payload)),
            payload, run, run_at, actor, NULL);
        IF answer.outcome IS DISTINCT FROM 'further' THEN
            RETURN answer;
        END IF;
        full_key := answer.idempotency_key;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) RETURNS oncebox.receipt
LANGUAGE plpgsql AS $$
BEGIN
    IF receipt.id IS NULL AND receipt.reason IS NOT NULL THEN
        RAISE EXCEPTION '%', receipt.reason USING ERRCODE = CASE receipt.outcome
            WHEN 'forbidden' THEN 'insufficient_privilege' ELSE 'invalid_parameter_value' END;
    END IF;
    RETURN receipt;
END $$;

CREATE FUNCTION oncebox.record(
    kind text, key text, payload jsonb, run jsonb DEFAULT NULL, run_at timestamptz DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF oncebox.receipt ROWS 1
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_record(kind, key, payload, run, run_at, NULL, NULL, NULL, tenant));
END $$;

CREATE OR REPLACE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
LANGUAGE plpgsql AS $$
DECLARE
    receipts oncebox.receipt[] := array_fill(NULL::oncebox.receipt, ARRAY[jsonb_array_length(effects)]);
    execution constant jsonb := jsonb_build_object('execution', gen_random_uuid());
    next record;
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    FOR next IN
        SELECT item, place, CASE
            WHEN k.several IS NULL AND NOT k.may_correct OR item -> 'run' ->> 'execution' IS NOT NULL
                THEN item -> 'run'
            ELSE coalesce(nullif(item -> 'run', 'null'), '{}') || execution END AS run
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
        LEFT JOIN oncebox.kind k ON k.name = item ->> 'kind'
        ORDER BY item ->> 'tenant' COLLATE "C",
                 oncebox.effect_key(item ->> 'key', coalesce(k.one_per, '{}'), item -> 'payload')
                     COLLATE "C",
                 k.name COLLATE "C", place
    LOOP
        receipts[next.place] := oncebox.try_record(
            next.item ->> 'kind', next.item ->> 'key', next.item -> 'payload', next.run,
            (next.item ->> 'run_at')::timestamptz, actor,
            (next.item ->> 'checked_version')::integer, next.item ->> 'fault', next.item ->> 'tenant');
    END LOOP;
    RETURN receipts;
END $$;

CREATE OR REPLACE FUNCTION oncebox.record_many(effects jsonb) RETURNS SETOF oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    problem text := oncebox.batch_problem(effects, '{kind,key,payload,run,run_at,tenant}');
    receipt oncebox.receipt;
BEGIN
    IF problem IS NOT NULL THEN
        PERFORM oncebox.raise_refusal(oncebox.refusal('invalid', problem));
    END IF;
    FOREACH receipt IN ARRAY oncebox.record_sorted(effects, NULL) LOOP
        RETURN NEXT oncebox.raise_refusal(receipt);
    END LOOP;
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
        PERFORM oncebox.note_repeat(
            receipt.id, 'conflict', oncebox.actor(actor), nullif(item -> 'run', 'null'),
            receipt.differs, item -> 'payload', receipt.advice);
        IF NOT EXISTS (SELECT FROM oncebox.intent WHERE id = receipt.id) THEN
            receipt := oncebox.refusal('invalid', CASE receipt.conflict_cause
                WHEN 'too_many' THEN receipt.advice
                ELSE format('This call holds %s twice for one key, with a different %s. Keep one of them.',
                            receipt.kind, array_to_string(receipt.differs, ', ')) END, receipt.kind);
        END IF;
    END IF;
    RETURN ARRAY[receipt];
END $$;

CREATE FUNCTION oncebox.decision(key text, name text DEFAULT 'default', tenant text DEFAULT NULL)
RETURNS SETOF oncebox.decision_receipt ROWS 1
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT d.key, d.name, false, d.created_at,
           CASE WHEN cardinality(mine.effects) = greatest(1, cardinality(d.effect_ids))
                     OR oncebox.may_see('', d.tenant) THEN d.run END,
           mine.effects
    FROM oncebox.decision d, LATERAL (SELECT ARRAY(
        SELECT oncebox.receipt_for(e.id, 'duplicate')
        FROM unnest(d.effect_ids) WITH ORDINALITY AS listed (id, place)
        JOIN oncebox.effect e USING (id)
        WHERE oncebox.may_see(e.kind, e.tenant)
        ORDER BY place
    ) AS effects) mine
    WHERE d.key = $1 AND d.name = $2 AND d.tenant = (oncebox.try_tenant(NULL, $3)).tenant
      AND oncebox.may_use(NULL)
$$;

CREATE FUNCTION oncebox.try_decide(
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
        oncebox.name_problem('key', key),
        oncebox.name_problem('decision''s name', name),
        oncebox.batch_problem(effects, '{kind,payload,run_at,checked_version,fault}'),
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
    INSERT INTO oncebox.decision AS d (key, name, recorded_by, run, tenant)
    VALUES (key, name, oncebox.actor(actor), run, whose.tenant)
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
        PERFORM oncebox.note_repeat(e.id, 'duplicate', oncebox.actor(actor), run)
        FROM unnest(answer.effects) e;
        RETURN answer;
    END IF;

    answer.effects := oncebox.try_record_all((
        SELECT coalesce(jsonb_agg(
            item || jsonb_build_object('key', key, 'run', run, 'tenant', tenant) ORDER BY place), '[]')
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
    ), actor);
    IF (answer.effects[1]).outcome NOT IN ('created', 'duplicate', 'replaced') THEN
        DELETE FROM oncebox.decision d WHERE (d.key, d.name, d.tenant) = (key, name, whose.tenant);
        answer.created := NULL;
    ELSE
        UPDATE oncebox.decision d
        SET effect_ids = ARRAY(
            SELECT e.id FROM unnest(answer.effects) WITH ORDINALITY e
            GROUP BY e.id ORDER BY min(e.ordinality))
        WHERE (d.key, d.name, d.tenant) = (key, name, whose.tenant);
    END IF;
    RETURN answer;
END $$;

CREATE FUNCTION oncebox.decide(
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
        RAISE EXCEPTION '% was already recorded for this key, with a different %.',
            refusal.kind, array_to_string(refusal.differs, ', ') USING ERRCODE = 'unique_violation';
    END IF;
    RETURN NEXT answer;
END $$;

CREATE FUNCTION oncebox.try_note(run_id text, note jsonb, actor text, tenant text DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    whose constant oncebox.receipt := oncebox.try_tenant(NULL, tenant);
    problem text := coalesce(
        oncebox.rights_problem(), whose.reason, oncebox.name_problem('run id', run_id),
        oncebox.json_problem('note', note, 64));
BEGIN
    IF problem IS NULL AND (
        note = '{}' OR note - '{step,workflow,tools_used,cost,outcome,value}'::text[] <> '{}'
        OR note @? 'strict $.outcome ? (@.type() != "string" || !(@ like_regex "^.{1,64}$"))'
        OR note @? 'strict $.value ? (@.type() != "number")'
    ) THEN
        problem := 'A note has some of step, workflow, tools_used, cost, outcome (a label of up '
                   'to 64 characters) and value (a number), and nothing else.';
    END IF;
    problem := coalesce(problem, oncebox.run_problem(note - '{outcome,value}'::text[]));
    IF problem IS NULL THEN
        INSERT INTO oncebox.run_note (run_id, actor, note, tenant, digest)
        VALUES (try_note.run_id, oncebox.actor(try_note.actor), try_note.note, whose.tenant, oncebox.digest(
            CASE whose.tenant WHEN '' THEN note ELSE jsonb_build_array(whose.tenant, note) END))
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN problem;
END $$;

CREATE FUNCTION oncebox.take_back(e oncebox.effect, event text, run_at timestamptz, actor text)
RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    new_state constant text := CASE event WHEN 'rescheduled' THEN 'proposed' ELSE 'cancelled' END;
    said constant text := CASE event
        WHEN 'rescheduled' THEN format('Rescheduled by %s for %s UTC.', actor,
                                       to_char(run_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS'))
        ELSE format('Cancelled by %s.', actor) END;
BEGIN
    IF event = 'rescheduled' THEN
        UPDATE oncebox.intent i SET run_at = run_at WHERE i.id = e.id;
        -- A verdict or an approval that is under way names the old revision, and so is dropped.
        UPDATE oncebox.effect own
        SET state = new_state, state_since = clock_timestamp(), reason = NULL,
            revision = own.revision + 1, approvals = NULL, verdict = NULL, gated_at = NULL,
            subject = NULL, has_turn = false, due_at = greatest(run_at, clock_timestamp()),
            waiting_since = greatest(run_at, clock_timestamp())
        WHERE own.id = e.id RETURNING own.revision INTO e.revision;
        UPDATE oncebox.effect own SET due_at = least(own.due_at, clock_timestamp())
        WHERE own.state = 'waiting' AND own.id = (
            SELECT line.id FROM oncebox.effect line
            WHERE line.subject = e.subject AND line.finished_at IS NULL
            ORDER BY line.id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED);
    ELSE
        UPDATE oncebox.effect own
        SET state = new_state, state_since = clock_timestamp(), reason = said,
            finished_at = clock_timestamp()
        WHERE own.id = e.id;
        INSERT INTO oncebox.loose_end (effect_id, kind, state, attempt, task)
        SELECT e.id, e.kind, new_state, e.attempt, task
        FROM oncebox.kind k, unnest(ARRAY['wake', 'notify']) task
        WHERE k.name = e.kind AND new_state = ANY (k.followed_on);
    END IF;
    DELETE FROM oncebox.spending WHERE effect_id = e.id;
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, state, actor, reason)
    VALUES (e.id, e.revision, e.attempt, event, new_state, actor, said);
END $$;

CREATE FUNCTION oncebox.try_amend(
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
            AND (verb = 'cancel' OR e.state <> 'cancelled');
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

CREATE FUNCTION oncebox.cancel(kind text, key text, tenant text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (oncebox.raise_refusal(oncebox.try_amend('cancel', kind, key, NULL, NULL, tenant))).outcome;
END $$;

CREATE FUNCTION oncebox.reschedule(kind text, key text, run_at timestamptz, tenant text DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (oncebox.raise_refusal(
        oncebox.try_amend('reschedule', kind, key, run_at, NULL, tenant))).outcome;
END $$;

CREATE FUNCTION oncebox.gateway_for(server text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT json_build_object('server', s.definition, 'kinds', coalesce(usable.kinds, '[]'))::text
        FROM oncebox.mcp_server s, LATERAL (
            SELECT json_agg(json_build_object(
                       'name', k.name, 'version', k.version, 'tool', own.tool) ORDER BY k.name) AS kinds
            FROM json_each_text(s.definition -> 'tools') AS own (kind, tool)
            JOIN oncebox.kind k ON k.name = own.kind
            WHERE NOT k.removed AND oncebox.may_use(k.name)) usable
        WHERE s.name = server AND (usable.kinds IS NOT NULL OR oncebox.may_use('')));
END $$;

CREATE FUNCTION oncebox.window_key(
    kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text
) RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    series constant text := 'call-' || left(encode(oncebox.digest(jsonb_build_array(
        oncebox.actor(actor), caller, oncebox.call_digest(0, kind, payload))), 'hex'), 32) || '-';
    first_key constant text := oncebox.tenants_key((oncebox.try_tenant(kind, tenant)).tenant, series);
BEGIN
    RETURN (
        SELECT coalesce(
            max(i.event_key) FILTER (
                WHERE e.finished_at IS NULL OR (e.state = 'done' OR e.progress IS NOT NULL)
                      AND e.finished_at > clock_timestamp() - make_interval(secs => seconds)),
            series || to_char(coalesce(right(max(i.event_key), 8)::integer, 0) + 1, 'FM00000000'))
        FROM (SELECT own.id, own.event_key FROM oncebox.intent own
              WHERE own.idempotency_key > first_key AND own.idempotency_key < first_key || ':'
                AND own.kind = kind AND own.event_key ~ '^call-[0-9a-f]{32}-[0-9]{8}$'
                AND oncebox.may_see(kind, own.tenant)
              ORDER BY own.idempotency_key DESC LIMIT 100) i
        JOIN oncebox.effect e ON e.id = i.id);
END $$;

CREATE OR REPLACE FUNCTION oncebox.retired_record_one(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text
) RETURNS oncebox.receipt LANGUAGE sql
AS 'SELECT oncebox.try_record(kind, key, payload, run, run_at, actor, checked_version, fault)';

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;

-- A role that could record gets the functions that are new.
SELECT oncebox.admit(given.grantee) FROM pg_proc, aclexplode(proacl) given
WHERE oid = 'oncebox.retired_record'::regproc AND given.grantee NOT IN (0, proowner);
