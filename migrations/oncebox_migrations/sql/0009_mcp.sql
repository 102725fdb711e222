-- schema.sql says what each of these is for.

CREATE TABLE oncebox.mcp_server (
    name       text PRIMARY KEY,
    definition json NOT NULL
);

CREATE FUNCTION oncebox.count_running(lock_class integer, name text, kinds text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_class, hashtext(name));
    RETURN (SELECT count(*) FROM oncebox.effect
            WHERE kind = ANY (kinds) AND state = 'running' AND finished_at IS NULL);
END $$;

CREATE OR REPLACE FUNCTION oncebox.grant_by_name() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.role_grant VALUES (pg_get_userbyid(NEW.role), NEW.kind)
    ON CONFLICT DO NOTHING;
    -- That release grants only the functions that it knows, and the view needs one that it does not.
    EXECUTE format('GRANT EXECUTE ON FUNCTION oncebox.cancel, oncebox.reschedule, oncebox.try_amend, '
                   'oncebox.is_open_refusal, oncebox.effect_at_rest, oncebox.gateway_for, '
                   'oncebox.window_key, oncebox.effect_soon_at_rest TO %s', NEW.role);
    RETURN NEW;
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

CREATE OR REPLACE FUNCTION oncebox.likeness_of(kind text, fields text[], payload jsonb) RETURNS bytea
LANGUAGE sql STABLE STRICT AS $$
    SELECT oncebox.digest(jsonb_build_array(
               $1, oncebox.field_digests(0, jsonb_object_agg(field, oncebox.in_utc(spelt -> field)))))
    FROM unnest($2) field, oncebox.spelt_out($1, $3) spelt
$$;

CREATE FUNCTION oncebox.is_let_go(i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN oncebox.is_superseded(i)
        OR e.finished_at <= clock_timestamp() - interval '10 minutes' AND oncebox.is_agents_refusal(e)
        OR EXISTS (SELECT FROM oncebox.history h
                   WHERE h.effect_id = e.id AND h.event IN ('cancelled', 'called_off', 'undone'));
END $$;

CREATE OR REPLACE FUNCTION oncebox.rule_for(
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
    kind text, payload jsonb, caller text, seconds double precision, actor text
) RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    series constant text := 'call-' || left(encode(oncebox.digest(jsonb_build_array(
        oncebox.actor(actor), caller, oncebox.call_digest(0, kind, payload))), 'hex'), 32) || '-';
BEGIN
    RETURN (
        SELECT coalesce(
            max(i.event_key) FILTER (
                WHERE e.finished_at IS NULL OR (e.state = 'done' OR e.progress IS NOT NULL)
                      AND e.finished_at > clock_timestamp() - make_interval(secs => seconds)),
            series || to_char(coalesce(right(max(i.event_key), 8)::integer, 0) + 1, 'FM00000000'))
        FROM (SELECT own.id, own.event_key FROM oncebox.intent own
              WHERE own.idempotency_key > series AND own.idempotency_key < series || ':'
                AND own.kind = kind AND own.event_key ~ '^call-[0-9a-f]{32}-[0-9]{8}$'
                AND oncebox.may_use(kind)
              ORDER BY own.idempotency_key DESC LIMIT 100) i
        JOIN oncebox.effect e ON e.id = i.id);
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;

-- A role that may record gets the functions that are new.
DO $$
DECLARE
    grantee regrole;
BEGIN
    FOR grantee IN
        SELECT given.grantee FROM pg_proc, aclexplode(proacl) given
        WHERE oid = 'oncebox.record'::regproc AND given.grantee NOT IN (0, proowner)
    LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION oncebox.gateway_for, oncebox.window_key, '
                       'oncebox.effect_soon_at_rest TO %s', grantee);
    END LOOP;
END $$;
