CREATE TYPE oncebox.receipt AS (
    id              bigint,
    outcome         text,
    state           text,
    differs         text[],
    result          jsonb,
    reason          text,
    reply           jsonb,
    kind            text,
    idempotency_key text,
    correctable     boolean
);

CREATE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL)
RETURNS oncebox.receipt LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, outcome, NULL, '{}', NULL, reason, NULL, kind, NULL, false)::oncebox.receipt;

CREATE FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[] DEFAULT '{}')
RETURNS oncebox.receipt LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT ROW(e.id, outcome, e.state, differs, e.result, e.reason, e.reply, e.kind,
                   e.idempotency_key, e.correctable)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;

-- Null if a one_per field is missing or has no plain value.
CREATE FUNCTION oncebox.effect_key(event_key text, one_per text[], payload jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    field text;
BEGIN
    FOREACH field IN ARRAY one_per LOOP
        event_key := event_key || '/' || CASE jsonb_typeof(payload -> field)
            WHEN 'string' THEN replace(replace(payload ->> field, '%', '%25'), '/', '%2F')
            WHEN 'number' THEN trim_scale((payload -> field)::numeric)::text
            WHEN 'boolean' THEN payload ->> field
        END;
    END LOOP;
    RETURN event_key;
END $$;

CREATE FUNCTION oncebox.differing_fields(first jsonb, second jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF first = second THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT field FROM jsonb_object_keys(first || second) field
        WHERE first -> field IS DISTINCT FROM second -> field
        ORDER BY field COLLATE "C"
    );
END $$;

-- Numbers are digested without trailing zeros, since they compare by value.
CREATE FUNCTION oncebox.field_digests(id bigint, payload jsonb) RETURNS jsonb
LANGUAGE sql STABLE STRICT AS $$
    SELECT coalesce(jsonb_object_agg(key, encode(oncebox.digest(jsonb_build_array(id, key,
        regexp_replace(value::text, '("(?:[^"\\]|\\.)*")|(\.\d*[1-9])0+(?!\d)|\.0+(?!\d)', '\1\2', 'g'))),
        'base64')), '{}')
    FROM jsonb_each(payload)
$$;

-- Links a repeating run to the effect. It reads the effect's row and takes no lock on it.
CREATE FUNCTION oncebox.note_repeat(
    id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}', payload jsonb DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, run_id, detail)
    SELECT e.id, e.revision, e.attempt, event, actor, run ->> 'id',
           CASE WHEN NOT e.erased THEN jsonb_build_object(
               'run', run,
               'differs', (SELECT jsonb_object_agg(field, payload -> field) FROM unnest(differs) field))
           END
    FROM oncebox.effect e WHERE e.id = note_repeat.id;
END $$;

-- False if the effect is no longer the rejected revision that the caller compared with.
CREATE FUNCTION oncebox.replace_payload(
    first oncebox.intent, revision integer, payload jsonb, run jsonb, run_at timestamptz, actor text
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    replaced oncebox.effect;
BEGIN
    UPDATE oncebox.effect e
    SET state = 'proposed', revision = e.revision + 1, correctable = false, correction = NULL,
        approvals = NULL, subject = NULL, has_turn = false,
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

-- Answers a second record of one identity: duplicate, conflict or replaced.
CREATE FUNCTION oncebox.record_again(
    k oncebox.kind, key text, payload jsonb, run jsonb, run_at timestamptz, actor text,
    refusal oncebox.receipt
) RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
DECLARE
    seen record;
    compared jsonb;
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

-- Why nothing at all can be recorded from this input, or null.
CREATE FUNCTION oncebox.input_refusal(
    k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    checked_version integer, fault text
) RETURNS oncebox.receipt LANGUAGE plpgsql STABLE AS $$
DECLARE
    full_key text;
    problem text;
BEGIN
    IF k.name IS NULL THEN
        RETURN oncebox.refusal('unknown_kind', format(
            'The catalog has no kind %s. Add it, then run `oncebox apply`.',
            to_json(left(kind, 80))), kind);
    ELSIF NOT oncebox.may_use(kind) THEN
        RETURN oncebox.refusal('forbidden', format(
            'The role %1$I may not record %2$s. Run `oncebox grant %1$I --kind %2$s`.',
            oncebox.caller(), kind), kind);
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
    RETURN CASE WHEN problem IS NOT NULL THEN oncebox.refusal('invalid', problem, kind) END;
END $$;

-- The one implementation of recording. It returns its refusals as outcomes, because raising them
-- would abort the caller's transaction, and a savepoint for each call would overflow
-- PostgreSQL's cache of 64 subtransactions.
--
-- A client that validates first passes the kind's version that it used and any fault that it
-- found. A fault refuses a new effect, but a repeat of an older effect still gets its receipt.
--
-- Each transaction pays to set up every expression that it reaches, so the usual way has few.
CREATE FUNCTION oncebox.try_record(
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
        INSERT INTO oncebox.effect (id, kind, due_at, waiting_since) SELECT id, kind, due, due FROM intended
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

CREATE FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) RETURNS oncebox.receipt
LANGUAGE plpgsql AS $$
BEGIN
    IF receipt.outcome NOT IN ('created', 'duplicate', 'conflict', 'replaced') THEN
        RAISE EXCEPTION '%', receipt.reason USING ERRCODE = CASE receipt.outcome
            WHEN 'forbidden' THEN 'insufficient_privilege' ELSE 'invalid_parameter_value' END;
    END IF;
    RETURN receipt;
END $$;

-- SETOF, so that `SELECT (oncebox.record(...)).*` runs it once and not once for each column.
CREATE FUNCTION oncebox.record(
    kind text, key text, payload jsonb, run jsonb DEFAULT NULL, run_at timestamptz DEFAULT NULL
) RETURNS SETOF oncebox.receipt ROWS 1
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_record(kind, key, payload, run, run_at, NULL, NULL, NULL));
END $$;
