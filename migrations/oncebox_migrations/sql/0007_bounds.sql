-- schema.sql says what each of these is for.

ALTER TABLE oncebox.effect
    ADD bytes integer, ADD held_by text, ADD alive_until timestamptz, ADD masks text[];
ALTER TABLE oncebox.dispatcher
    ADD catalog_level integer NOT NULL DEFAULT 1, ADD hung text[] NOT NULL DEFAULT '{}';

CREATE INDEX effect_holds ON oncebox.effect (held_by, due_at) WHERE state = 'waiting';

CREATE INDEX effect_unsent ON oncebox.effect (kind, waiting_since)
    WHERE state IN ('waiting', 'awaiting_approval', 'ready')
      AND doubt_since IS NULL AND progress IS NULL;

CREATE TABLE oncebox.loose_end (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    effect_id bigint NOT NULL,
    kind      text NOT NULL,
    state     text NOT NULL,
    task      text NOT NULL CHECK (task IN ('wake', 'notify', 'undo'))
);

CREATE OR REPLACE FUNCTION oncebox.decision(key text, name text DEFAULT 'default')
RETURNS SETOF oncebox.decision_receipt ROWS 1
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT d.key, d.name, false, d.created_at,
           CASE WHEN cardinality(mine.effects) = greatest(1, cardinality(d.effect_ids))
                     OR oncebox.may_use('') THEN d.run END,
           mine.effects
    FROM oncebox.decision d, LATERAL (SELECT ARRAY(
        SELECT oncebox.receipt_for(e.id, 'duplicate')
        FROM unnest(d.effect_ids) WITH ORDINALITY AS listed (id, place)
        JOIN oncebox.effect e USING (id)
        WHERE oncebox.may_use(e.kind)
        ORDER BY place
    ) AS effects) mine
    WHERE d.key = $1 AND d.name = $2 AND oncebox.may_use(NULL)
$$;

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

CREATE TABLE oncebox.role_grant (
    role name NOT NULL,
    kind text
);

CREATE UNIQUE INDEX role_grant_once ON oncebox.role_grant (role, coalesce(kind, ''));

INSERT INTO oncebox.role_grant
SELECT rolname, kind FROM oncebox.kind_grant JOIN pg_roles ON oid = role;
DROP TABLE oncebox.kind_grant;

CREATE VIEW oncebox.kind_grant AS
SELECT to_regrole(quote_ident(role)) AS role, kind FROM oncebox.role_grant;

CREATE FUNCTION oncebox.grant_by_name() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.role_grant VALUES (pg_get_userbyid(NEW.role), NEW.kind)
    ON CONFLICT DO NOTHING;
    RETURN NEW;
END $$;

CREATE TRIGGER grant_by_name INSTEAD OF INSERT ON oncebox.kind_grant
    FOR EACH ROW EXECUTE FUNCTION oncebox.grant_by_name();

CREATE OR REPLACE FUNCTION oncebox.may_use(kind text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_has_role(oncebox.caller(), current_user, 'USAGE') THEN
        RETURN true;
    END IF;
    RETURN EXISTS (
        SELECT FROM oncebox.role_grant g
        WHERE (g.kind = may_use.kind) IS NOT FALSE
          AND pg_has_role(oncebox.caller(), to_regrole(quote_ident(g.role))::oid, 'USAGE')
    );
END $$;

CREATE FUNCTION oncebox.rights_problem() RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN NOT oncebox.may_use(NULL) THEN format(
    'The role %1$I may not use the outbox. Run `oncebox grant %1$I`.', oncebox.caller()) END;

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
               AND (SELECT open_until IS NOT NULL FROM oncebox.breaker WHERE name = k.breaker)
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
       e.correctable AND i.replacements < 5 AS correctable
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

CREATE OR REPLACE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE (SELECT has_table_privilege('oncebox.effect'::regclass, 'SELECT'))
   OR kind = ANY (ARRAY(SELECT name FROM oncebox.kind WHERE oncebox.may_use(name)));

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
LANGUAGE sql STABLE STRICT AS $$
    SELECT CASE WHEN schema @? 'strict $.**.default'
                THEN oncebox.with_defaults($2, oncebox.sure_parts(ARRAY[schema], schema), schema)
                ELSE $2 END
    FROM oncebox.kind k JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version),
         CAST(v.definition -> 'schema' AS jsonb) schema
    WHERE k.name = $1
$$;

CREATE OR REPLACE FUNCTION oncebox.replace_payload(
    first oncebox.intent, revision integer, payload jsonb, run jsonb, run_at timestamptz, actor text
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    replaced oncebox.effect;
BEGIN
    UPDATE oncebox.effect e
    SET state = 'proposed', revision = e.revision + 1, correctable = false, correction = NULL,
        approvals = NULL, subject = NULL, has_turn = false, masks = NULL,
        bytes = octet_length(concat(payload, coalesce(run, first.run))),
        waiting_since = greatest(coalesce(run_at, first.run_at), clock_timestamp()),
        reason = NULL, finished_at = NULL, state_since = clock_timestamp(),
        due_at = greatest(coalesce(run_at, first.run_at), clock_timestamp())
    WHERE e.id = first.id AND e.state = 'rejected' AND e.correctable AND e.revision = revision
    RETURNING e.* INTO replaced;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE oncebox.intent i
    SET payload = payload, run = coalesce(run, i.run), run_at = coalesce(run_at, i.run_at),
        recorded_by = actor, replacements = i.replacements + 1
    WHERE i.id = first.id;
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, state, actor, run_id, detail,
                                 payload_digest)
    VALUES (first.id, replaced.revision, replaced.attempt, 'replaced', 'proposed', actor, run ->> 'id',
            jsonb_build_object('previous_payload', first.payload, 'previous_run', first.run, 'run', run),
            oncebox.digest(payload));
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION oncebox.record_again(
    k oncebox.kind, key text, payload jsonb, run jsonb, run_at timestamptz, actor text,
    refusal oncebox.receipt
) RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
DECLARE
    seen record;
    compared jsonb;
    first jsonb;
    spelt jsonb;
    differs text[];
    conflicts text[];
BEGIN
    LOOP
        SELECT i AS intent, e.correctable, e.revision, e.correction, e.catalog_version INTO seen
        FROM oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
        WHERE i.idempotency_key = key AND i.kind = k.name;
        IF NOT FOUND THEN
            RETURN refusal;
        END IF;
        compared := payload;
        IF (seen.intent).digests IS NOT NULL THEN
            compared := oncebox.field_digests((seen.intent).id, payload);
            seen.correction := nullif((seen.intent).digests -> 'correction', 'null');
        END IF;
        differs := oncebox.differing_fields(
            coalesce((seen.intent).payload, (seen.intent).digests -> 'payload'), compared);
        EXIT WHEN NOT seen.correctable OR (seen.intent).replacements >= 5;
        -- The same payload gets another hearing only from a catalog that has changed since.
        EXIT WHEN differs = '{}' AND (seen.catalog_version = k.version OR refusal.outcome IS NOT NULL);
        IF refusal.outcome IS NOT NULL THEN
            RETURN refusal;
        END IF;
        IF oncebox.replace_payload(seen.intent, seen.revision, payload, run, run_at, actor) THEN
            RETURN oncebox.receipt_for((seen.intent).id, 'replaced', differs);
        END IF;
    END LOOP;

    IF differs <> '{}' THEN
        spelt := oncebox.spelt_out(k.name, payload);
        IF (seen.intent).digests IS NULL THEN
            first := oncebox.spelt_out(k.name, (seen.intent).payload);
            seen.correction := oncebox.spelt_out(k.name, seen.correction);
            compared := spelt;
        ELSE
            first := coalesce((seen.intent).digests -> 'spelt_out', (seen.intent).digests -> 'payload');
            spelt := oncebox.field_digests((seen.intent).id, spelt);
        END IF;
        differs := ARRAY(
            SELECT field FROM unnest(differs) field WHERE first -> field IS DISTINCT FROM spelt -> field);
    END IF;
    conflicts := ARRAY(SELECT field FROM unnest(differs) field WHERE field <> ALL (k.may_differ));
    IF conflicts = '{}' OR seen.correction - k.may_differ = compared - k.may_differ THEN
        PERFORM oncebox.note_repeat((seen.intent).id, 'duplicate', actor, run, differs, payload);
        RETURN oncebox.receipt_for((seen.intent).id, 'duplicate', differs);
    END IF;
    IF refusal.outcome IS NOT NULL THEN
        RETURN refusal;
    END IF;
    PERFORM oncebox.note_repeat((seen.intent).id, 'conflict', actor, run, differs, payload);
    RETURN oncebox.receipt_for((seen.intent).id, 'conflict', conflicts);
END $$;

CREATE OR REPLACE FUNCTION oncebox.try_record(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text
) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    k oncebox.kind;
    full_key text := key;
    refusal oncebox.receipt;
    new_id bigint;
BEGIN
    -- Taken before reading one_per: `apply` locks this table to change that.
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    SELECT * INTO k FROM oncebox.kind WHERE name = kind;
    actor := oncebox.actor(actor);
    IF (current_setting('transaction_isolation') = 'read committed'
        AND NOT k.removed AND k.one_per = '{}' AND (checked_version <> k.version) IS NOT TRUE
        AND fault IS NULL AND run_at IS NULL AND key ~ '^[!-~]' AND length(key) < 256
        AND (pg_has_role(oncebox.caller(), current_user, 'USAGE') OR oncebox.may_use(kind))
        AND oncebox.json_problem('payload', payload, 256) IS NULL
        AND (run IS NULL OR oncebox.run_problem(run) IS NULL)
    ) IS NOT TRUE THEN
        IF current_setting('transaction_isolation') <> 'read committed' THEN
            -- An older snapshot would show the old one_per. This raises 40001 instead.
            SELECT * INTO k FROM oncebox.kind WHERE name = kind FOR KEY SHARE;
        END IF;
        run := nullif(run, 'null');
        refusal := oncebox.input_refusal(k, kind, key, payload, run, run_at, checked_version, fault);
        IF refusal.outcome IS NOT NULL THEN
            RETURN refusal;
        END IF;
        full_key := oncebox.effect_key(key, k.one_per, payload);
        IF k.removed THEN
            refusal := oncebox.refusal('unknown_kind', format(
                'The kind %s was removed from the catalog. Add it, then run `oncebox apply`.', kind), kind);
        ELSIF fault IS NOT NULL THEN
            refusal := oncebox.refusal('invalid_payload', fault, kind);
        END IF;
        -- Looked for first: an insert would raise 40001 on a row erased since the caller's snapshot.
        IF refusal.outcome IS NOT NULL OR current_setting('transaction_isolation') <> 'read committed'
            AND EXISTS (SELECT FROM oncebox.intent i WHERE i.idempotency_key = full_key AND i.kind = kind)
        THEN
            RETURN oncebox.record_again(k, full_key, payload, run, run_at, actor, refusal);
        END IF;
    END IF;

    WITH intended AS (
        INSERT INTO oncebox.intent AS i
            (idempotency_key, kind, event_key, payload, run, run_at, recorded_by)
        VALUES (full_key, kind, key, payload, run, run_at, actor)
        ON CONFLICT ON CONSTRAINT intent_idempotency_key_kind_key DO NOTHING
        RETURNING i.id, greatest(run_at, clock_timestamp()) AS due
    ), queued AS (
        INSERT INTO oncebox.effect (id, kind, due_at, waiting_since, bytes)
        SELECT id, kind, due, due, octet_length(concat(payload, run)) FROM intended
    )
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, state, actor, run_id, payload_digest)
    SELECT id, 1, 0, 'recorded', 'proposed', actor, run ->> 'id', oncebox.digest(payload) FROM intended
    RETURNING effect_id INTO new_id;
    IF FOUND THEN
        RETURN ROW(new_id, 'created', 'proposed', '{}', NULL, NULL, NULL, kind, full_key,
                   false)::oncebox.receipt;
    END IF;
    -- A statement of its own: the insert's snapshot may not show a winner that it waited for.
    RETURN oncebox.record_again(k, full_key, payload, run, run_at, actor, refusal);
END $$;

CREATE OR REPLACE FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text)
RETURNS oncebox.decision_receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    answer oncebox.decision_receipt;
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

    INSERT INTO oncebox.decision AS d (key, name, recorded_by, run)
    VALUES (key, name, oncebox.actor(actor), run)
    ON CONFLICT ON CONSTRAINT decision_pkey DO NOTHING
    RETURNING d.key, d.name, true, d.created_at, d.run, NULL INTO answer;
    IF NOT FOUND THEN
        SELECT * INTO answer FROM oncebox.decision(key, name);
        IF cardinality(answer.effects) < (
            SELECT cardinality(d.effect_ids) FROM oncebox.decision d WHERE d.key = key AND d.name = name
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
        SELECT coalesce(jsonb_agg(item || jsonb_build_object('key', key, 'run', run) ORDER BY place), '[]')
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
    ), actor);
    IF (answer.effects[1]).outcome NOT IN ('created', 'duplicate', 'replaced') THEN
        DELETE FROM oncebox.decision d WHERE d.key = key AND d.name = name;
        answer.created := NULL;
    ELSE
        UPDATE oncebox.decision d
        SET effect_ids = ARRAY(
            SELECT e.id FROM unnest(answer.effects) WITH ORDINALITY e
            GROUP BY e.id ORDER BY min(e.ordinality))
        WHERE d.key = key AND d.name = name;
    END IF;
    RETURN answer;
END $$;

CREATE OR REPLACE FUNCTION oncebox.try_note(run_id text, note jsonb, actor text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    problem text := coalesce(
        oncebox.rights_problem(), oncebox.name_problem('run id', run_id),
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
        INSERT INTO oncebox.run_note (run_id, actor, note, digest)
        VALUES (try_note.run_id, oncebox.actor(try_note.actor), try_note.note, oncebox.digest(note))
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN problem;
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;
