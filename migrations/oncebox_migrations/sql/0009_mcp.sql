-- schema.sql says what each of these is for.

CREATE TABLE oncebox.mcp_server (
    name       text PRIMARY KEY,
    definition json NOT NULL
);

CREATE OR REPLACE FUNCTION oncebox.grant_by_name() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.role_grant VALUES (pg_get_userbyid(NEW.role), NEW.kind)
    ON CONFLICT DO NOTHING;
    -- That release grants only the functions that it knows, and the view needs one that it does not.
    EXECUTE format('GRANT EXECUTE ON FUNCTION oncebox.cancel, oncebox.reschedule, oncebox.try_amend, '
                   'oncebox.is_open_refusal, oncebox.effect_at_rest, oncebox.gateway_for, '
                   'oncebox.window_key TO %s', NEW.role);
    RETURN NEW;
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
        EXECUTE format('GRANT EXECUTE ON FUNCTION oncebox.gateway_for, oncebox.window_key TO %s', grantee);
    END LOOP;
END $$;
