SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

CREATE SCHEMA oncebox;


CREATE TYPE oncebox.receipt AS (
	id bigint,
	outcome text,
	state text,
	differs text[],
	result jsonb,
	reason text,
	reply jsonb,
	kind text,
	idempotency_key text,
	correctable boolean
);


CREATE TYPE oncebox.decision_receipt AS (
	key text,
	name text,
	created boolean,
	created_at timestamp with time zone,
	run jsonb,
	effects oncebox.receipt[]
);


CREATE FUNCTION oncebox.caller() RETURNS name
    LANGUAGE sql STABLE
    RETURN COALESCE((NULLIF(current_setting('role'::text), 'none'::text))::name, SESSION_USER);


CREATE FUNCTION oncebox.actor(claimed text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((claimed IS NOT NULL) AND pg_has_role(oncebox.caller(), CURRENT_USER, 'USAGE'::text)) THEN claimed ELSE ('role:'::text || (oncebox.caller())::text) END;


CREATE FUNCTION oncebox.batch_problem(effects jsonb, fields text[]) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF jsonb_typeof(effects) IS DISTINCT FROM 'array' THEN
        RETURN 'The effects must be a JSON array.';
    ELSIF jsonb_array_length(effects) > 1000 THEN
        RETURN format('One call takes at most 1,000 effects, not %s. Split it.',
                      jsonb_array_length(effects));
    END IF;
    RETURN (
        SELECT format('Effect %s must be an object whose fields are among %s.',
                      place, array_to_string(fields, ', '))
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
        WHERE CASE WHEN jsonb_typeof(item) = 'object' THEN item - fields <> '{}' ELSE true END
        LIMIT 1
    );
END $$;


CREATE FUNCTION oncebox.decide(key text, effects jsonb, name text DEFAULT 'default'::text, run jsonb DEFAULT NULL::jsonb) RETURNS SETOF oncebox.decision_receipt
    LANGUAGE plpgsql SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    answer oncebox.decision_receipt := oncebox.try_decide(key, name, effects, run, NULL);
    refusal oncebox.receipt := answer.effects[1];
BEGIN
    IF answer.created IS NULL THEN
        PERFORM oncebox.raise_refusal(refusal);
        RAISE EXCEPTION '% was already recorded for this key, with a different %.',
            refusal.kind, array_to_string(refusal.differs, ', ') USING ERRCODE = 'unique_violation';
    END IF;
    RETURN NEXT answer;
END $$;


CREATE FUNCTION oncebox.decision(key text, name text DEFAULT 'default'::text) RETURNS SETOF oncebox.decision_receipt
    LANGUAGE sql STABLE SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
    WHERE d.key = $1 AND d.name = $2
$_$;


CREATE FUNCTION oncebox.differing_fields(first jsonb, second jsonb) RETURNS text[]
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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


CREATE FUNCTION oncebox.digest(value jsonb) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN sha256(convert_to((value)::text, 'UTF8'::name));


CREATE FUNCTION oncebox.effect_key(event_key text, one_per text[], payload jsonb) RETURNS text
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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


CREATE FUNCTION oncebox.field_digests(id bigint, payload jsonb) RETURNS jsonb
    LANGUAGE sql STABLE STRICT
    AS $$
    SELECT coalesce(jsonb_object_agg(key, encode(oncebox.digest(jsonb_build_array(id, key,
        regexp_replace(value::text, '("(?:[^"\\]|\\.)*")|(\.\d*[1-9])0+(?!\d)|\.0+(?!\d)', '\1\2', 'g'))),
        'base64')), '{}')
    FROM jsonb_each(payload)
$$;


SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE oncebox.kind (
    name text NOT NULL,
    version integer NOT NULL,
    one_per text[] NOT NULL,
    may_differ text[] NOT NULL,
    followed_on text[] NOT NULL,
    has_subject boolean NOT NULL,
    limits text[] NOT NULL,
    breaker text,
    removed boolean DEFAULT false NOT NULL,
    paused_by text,
    pause_reason text
);


CREATE FUNCTION oncebox.input_refusal(k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, checked_version integer, fault text) RETURNS oncebox.receipt
    LANGUAGE plpgsql STABLE
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.is_consistent(state text, reason text, lease_id bigint, finished_at timestamp with time zone, doubt_since timestamp with time zone, correctable boolean, reached boolean) RETURNS boolean
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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
            WHEN state = 'awaiting_approval' THEN finished_at IS NULL AND doubt_since IS NULL
            WHEN state = 'in_doubt' THEN finished_at IS NULL AND doubt_since IS NOT NULL
            WHEN state = ANY ('{failed,rejected,cancelled}')
                THEN finished_at IS NOT NULL AND doubt_since IS NULL
            ELSE false
        END;
END $$;


CREATE FUNCTION oncebox.json_problem(what text, value jsonb, limit_kib integer) RETURNS text
    LANGUAGE plpgsql IMMUTABLE
    AS $_$
DECLARE
    limit_bytes constant integer := limit_kib * 1024;
    printed text;
BEGIN
    IF jsonb_typeof(value) IS DISTINCT FROM 'object' THEN
        RETURN format('The %s must be a JSON object, not %s.',
                      what, coalesce(jsonb_typeof(value), 'null'));
    END IF;
    IF value @? 'strict $.**{32} ? (@.type() == "object" || @.type() == "array")' THEN
        RETURN format('The %s is nested more than 32 levels deep. Flatten it.', what);
    END IF;
    IF value @? 'strict $.** ? (@.type() == "number"
            && (@.abs() > 1.7976931348623157e308 || @ != 0 && @.abs() < 5e-324))' THEN
        RETURN format('The %s has a number beyond the range of a double. Send it as a string.', what);
    END IF;
    printed := value::text;
    IF octet_length(printed) BETWEEN limit_bytes AND 2 * limit_bytes THEN
        -- The limit is on compact JSON, and PostgreSQL prints a space after each separator.
        printed := regexp_replace(printed, '("(?:[^"\\]|\\.)*")| ', '\1', 'g');
    END IF;
    IF octet_length(printed) > limit_bytes THEN
        RETURN format('The %s is larger than %s KiB. Store the bulk elsewhere and send a reference.',
                      what, limit_kib);
    END IF;
    RETURN NULL;
END $_$;


CREATE FUNCTION oncebox.may_use(kind text) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    IF pg_has_role(oncebox.caller(), current_user, 'USAGE') THEN
        RETURN true;
    END IF;
    RETURN EXISTS (
        SELECT FROM oncebox.kind_grant g
        WHERE (g.kind IS NULL OR g.kind = may_use.kind)
          AND pg_has_role(oncebox.caller(), g.role, 'USAGE')
    );
END $$;


CREATE FUNCTION oncebox.name_problem(what text, value text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((value IS NULL) OR (btrim(value, ' 	
'::text) = ''::text)) THEN format('The %s is empty. Give 1 to 255 characters.'::text, what) WHEN (length(value) > 255) THEN format('The %s has %s characters; the limit is 255. Use a shorter one.'::text, what, length(value)) ELSE NULL::text END;


CREATE FUNCTION oncebox.note_repeat(id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}'::text[], payload jsonb DEFAULT NULL::jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, run_id, detail)
    SELECT e.id, e.revision, e.attempt, event, actor, run ->> 'id',
           CASE WHEN NOT e.erased THEN jsonb_build_object(
               'run', run,
               'differs', (SELECT jsonb_object_agg(field, payload -> field) FROM unnest(differs) field))
           END
    FROM oncebox.effect e WHERE e.id = note_repeat.id;
END $$;


CREATE FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF receipt.outcome NOT IN ('created', 'duplicate', 'conflict', 'replaced') THEN
        RAISE EXCEPTION '%', receipt.reason USING ERRCODE = CASE receipt.outcome
            WHEN 'forbidden' THEN 'insufficient_privilege' ELSE 'invalid_parameter_value' END;
    END IF;
    RETURN receipt;
END $$;


CREATE FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[] DEFAULT '{}'::text[]) RETURNS oncebox.receipt
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (
        SELECT ROW(e.id, outcome, e.state, differs, e.result, e.reason, e.reply, e.kind,
                   e.idempotency_key, e.correctable)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;


CREATE FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb DEFAULT NULL::jsonb, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS SETOF oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_record(kind, key, payload, run, run_at, NULL, NULL, NULL));
END $$;


CREATE FUNCTION oncebox.record_again(k oncebox.kind, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, refusal oncebox.receipt) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.record_many(effects jsonb) RETURNS SETOF oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    problem text := oncebox.batch_problem(effects, '{kind,key,payload,run,run_at}');
    receipt oncebox.receipt;
BEGIN
    IF problem IS NOT NULL THEN
        PERFORM oncebox.raise_refusal(oncebox.refusal('invalid', problem));
    END IF;
    FOREACH receipt IN ARRAY oncebox.record_sorted(effects, NULL) LOOP
        RETURN NEXT oncebox.raise_refusal(receipt);
    END LOOP;
END $$;


CREATE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    receipts oncebox.receipt[] := array_fill(NULL::oncebox.receipt, ARRAY[jsonb_array_length(effects)]);
    next record;
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    FOR next IN
        SELECT item, place
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
        LEFT JOIN oncebox.kind k ON k.name = item ->> 'kind'
        ORDER BY oncebox.effect_key(item ->> 'key', coalesce(k.one_per, '{}'), item -> 'payload')
                     COLLATE "C",
                 k.name COLLATE "C", place
    LOOP
        receipts[next.place] := oncebox.try_record(
            next.item ->> 'kind', next.item ->> 'key', next.item -> 'payload', next.item -> 'run',
            (next.item ->> 'run_at')::timestamptz, actor,
            (next.item ->> 'checked_version')::integer, next.item ->> 'fault');
    END LOOP;
    RETURN receipts;
END $$;


CREATE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL::text) RETURNS oncebox.receipt
    LANGUAGE sql IMMUTABLE
    RETURN ROW(NULL::bigint, outcome, NULL::text, '{}'::text[], NULL::jsonb, reason, NULL::jsonb, kind, NULL::text, false)::oncebox.receipt;


CREATE FUNCTION oncebox.refuse_change() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE EXCEPTION '% on oncebox.% is refused: these rows are kept for ever.', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'restrict_violation';
END $$;


CREATE TABLE oncebox.intent (
    id bigint NOT NULL,
    transaction_id xid8 DEFAULT pg_current_xact_id() NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    run_at timestamp with time zone,
    replacements smallint DEFAULT 0 NOT NULL,
    idempotency_key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    event_key text NOT NULL COLLATE pg_catalog."C",
    recorded_by text NOT NULL,
    payload jsonb,
    digests jsonb,
    run jsonb
);


CREATE FUNCTION oncebox.replace_payload(first oncebox.intent, revision integer, payload jsonb, run jsonb, run_at timestamp with time zone, actor text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.run_problem(run jsonb) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $_$
DECLARE
    types constant jsonb := '{"id": ["string"], "step": ["string", "number"],
        "workflow": ["string"], "tools_used": ["array"], "recommendations": ["array"],
        "cost": ["number"], "traceparent": ["string"]}';
    problem text := oncebox.json_problem('run', run, 64);
    field record;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN problem;
    END IF;
    FOR field IN SELECT * FROM jsonb_each(run) LOOP
        IF NOT types ? field.key THEN
            RETURN format('The run has no field %s. Its fields are id, step, workflow, tools_used, '
                          'recommendations, cost and traceparent.', to_json(left(field.key, 80)));
        ELSIF field.value <> 'null' AND NOT types -> field.key ? jsonb_typeof(field.value) THEN
            RETURN format('run.%s must be a JSON %s, not %s.',
                          field.key, types -> field.key ->> 0, jsonb_typeof(field.value));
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
    IF run ->> 'id' IS NOT NULL THEN
        RETURN oncebox.name_problem('run id', run ->> 'id');
    END IF;
    RETURN NULL;
END $_$;


CREATE FUNCTION oncebox.schema_revision() RETURNS text
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$SELECT version_num::text FROM oncebox.alembic_version$$;


CREATE FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text) RETURNS oncebox.decision_receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
#variable_conflict use_variable
DECLARE
    answer oncebox.decision_receipt;
    problem text;
BEGIN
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


CREATE FUNCTION oncebox.try_note(run_id text, note jsonb, actor text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
DECLARE
    problem text := coalesce(
        oncebox.name_problem('run id', run_id), oncebox.json_problem('note', note, 64));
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
END $_$;


CREATE FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_record_all(effects jsonb, actor text) RETURNS oncebox.receipt[]
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    problem text := oncebox.batch_problem(
        effects, '{kind,key,payload,run,run_at,checked_version,fault}');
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
        PERFORM oncebox.note_repeat(receipt.id, 'conflict', oncebox.actor(actor),
                                    nullif(item -> 'run', 'null'), receipt.differs, item -> 'payload');
        IF NOT EXISTS (SELECT FROM oncebox.intent WHERE id = receipt.id) THEN
            receipt := oncebox.refusal('invalid', format(
                'This call holds %s twice for one key, with a different %s. Keep one of them.',
                receipt.kind, array_to_string(receipt.differs, ', ')), receipt.kind);
        END IF;
    END IF;
    RETURN ARRAY[receipt];
END $$;


CREATE TABLE oncebox.alembic_version (
    version_num character varying(32) NOT NULL
);


CREATE TABLE oncebox.breaker (
    name text NOT NULL,
    failures integer DEFAULT 0 NOT NULL,
    openings integer DEFAULT 0 NOT NULL,
    open_until timestamp with time zone,
    probe_effect bigint,
    probe_lease bigint
);


CREATE TABLE oncebox.catalog (
    version integer NOT NULL,
    document json NOT NULL,
    applied_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    applied_by text NOT NULL
);


CREATE TABLE oncebox.decision (
    key text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    recorded_by text NOT NULL,
    run jsonb,
    effect_ids bigint[] DEFAULT '{}'::bigint[] NOT NULL
);


CREATE TABLE oncebox.dispatcher (
    name text NOT NULL,
    kinds text[] NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    lacks jsonb DEFAULT '{}'::jsonb NOT NULL,
    version text
);


CREATE TABLE oncebox.effect (
    id bigint NOT NULL,
    due_at timestamp with time zone NOT NULL,
    state_since timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    finished_at timestamp with time zone,
    gated_at timestamp with time zone,
    waiting_since timestamp with time zone NOT NULL,
    waits_for bigint,
    reversed_by bigint,
    doubt_since timestamp with time zone,
    lease_id bigint,
    retried_for double precision DEFAULT 0 NOT NULL,
    tries integer DEFAULT 0 NOT NULL,
    attempt integer DEFAULT 0 NOT NULL,
    revision integer DEFAULT 1 NOT NULL,
    generation integer DEFAULT 0 NOT NULL,
    catalog_version integer,
    reached boolean DEFAULT false NOT NULL,
    correctable boolean DEFAULT false NOT NULL,
    possible_duplicate boolean DEFAULT false NOT NULL,
    erased boolean DEFAULT false NOT NULL,
    has_turn boolean DEFAULT false NOT NULL,
    kind text NOT NULL,
    subject text,
    follows_key text,
    state text DEFAULT 'proposed'::text NOT NULL,
    reason text,
    provider_key text,
    correction jsonb,
    facts jsonb,
    results jsonb,
    verdict jsonb,
    approvals jsonb,
    progress jsonb,
    late_confirmation jsonb,
    reply jsonb,
    result jsonb,
    CONSTRAINT state_is_consistent CHECK (oncebox.is_consistent(state, reason, lease_id, finished_at, doubt_since, correctable, reached))
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='20000', autovacuum_vacuum_cost_delay='1', autovacuum_analyze_scale_factor='0.02', vacuum_index_cleanup='on', vacuum_truncate=off);


CREATE TABLE oncebox.kind_version (
    kind text NOT NULL,
    version integer NOT NULL,
    definition json NOT NULL,
    remembered_for interval
);


CREATE VIEW oncebox.effect_detail AS
 SELECT e.id,
    i.idempotency_key,
    e.kind,
    e.state,
        CASE
            WHEN (e.state <> ALL (ARRAY['proposed'::text, 'waiting'::text, 'ready'::text])) THEN e.reason
            WHEN k.removed THEN format('The kind %s is no longer in the catalog. Apply a catalog that has it.'::text, k.name)
            WHEN (k.paused_by IS NOT NULL) THEN format('The kind %s is paused by %s%s.'::text, k.name, k.paused_by, (': '::text || rtrim(k.pause_reason, '.'::text)))
            WHEN ((e.state = 'proposed'::text) AND (i.run_at > clock_timestamp())) THEN to_char((i.run_at AT TIME ZONE 'UTC'::text), '"Scheduled for "YYYY-MM-DD HH24:MI:SS" UTC."'::text)
            WHEN ((e.state <> 'waiting'::text) AND ( SELECT (breaker.open_until IS NOT NULL)
               FROM oncebox.breaker
              WHERE (breaker.name = k.breaker))) THEN format('The provider is failing, so the breaker %s lets only probes through.'::text, k.breaker)
            WHEN ((e.state <> 'waiting'::text) AND (e.attempt = 0) AND (k.limits <> '{}'::text[])) THEN format('Waiting for its turn under the limit %s.'::text, array_to_string(k.limits, ', '::text))
            ELSE COALESCE(e.reason, 'Waiting for a dispatcher.'::text)
        END AS reason,
    e.attempt,
    COALESCE(e.correction, i.payload) AS payload,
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
        CASE
            WHEN (e.state = ANY (ARRAY['proposed'::text, 'waiting'::text, 'ready'::text])) THEN e.due_at
            ELSE NULL::timestamp with time zone
        END AS due_at,
    e.doubt_since,
        CASE
            WHEN (e.doubt_since IS NOT NULL) THEN (e.doubt_since + ( SELECT kind_version.remembered_for
               FROM oncebox.kind_version
              WHERE ((kind_version.kind = e.kind) AND (kind_version.version = e.catalog_version))))
            ELSE NULL::timestamp with time zone
        END AS window_closes_at,
    e.erased,
    e.possible_duplicate,
        CASE
            WHEN has_table_privilege(('oncebox.effect'::regclass)::oid, 'SELECT'::text) THEN e.facts
            ELSE NULL::jsonb
        END AS facts,
    e.verdict,
    e.approvals,
    (e.correctable AND (i.replacements < 5)) AS correctable
   FROM ((oncebox.effect e
     JOIN oncebox.intent i ON ((i.id = e.id)))
     JOIN oncebox.kind k ON ((k.name = e.kind)));


CREATE VIEW oncebox.effects WITH (security_barrier='true') AS
 SELECT effect_detail.id,
    effect_detail.idempotency_key,
    effect_detail.kind,
    effect_detail.state,
    effect_detail.reason,
    effect_detail.attempt,
    effect_detail.payload,
    effect_detail.result,
    effect_detail.created_at,
    effect_detail.finished_at,
    effect_detail.event_key,
    effect_detail.reply,
    effect_detail.revision,
    effect_detail.generation,
    effect_detail.provider_key,
    effect_detail.catalog_version,
    effect_detail.run,
    effect_detail.run_at,
    effect_detail.recorded_by,
    effect_detail.state_since,
    effect_detail.due_at,
    effect_detail.doubt_since,
    effect_detail.window_closes_at,
    effect_detail.erased,
    effect_detail.possible_duplicate,
    effect_detail.facts,
    effect_detail.verdict,
    effect_detail.approvals,
    effect_detail.correctable
   FROM oncebox.effect_detail
  WHERE (effect_detail.kind = ANY (ARRAY( SELECT kind.name
           FROM oncebox.kind
          WHERE (has_table_privilege(('oncebox.effect'::regclass)::oid, 'SELECT'::text) OR oncebox.may_use(kind.name)))));


CREATE TABLE oncebox.history (
    id bigint NOT NULL,
    effect_id bigint NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    revision integer NOT NULL,
    attempt integer NOT NULL,
    event text NOT NULL,
    state text,
    actor text NOT NULL,
    run_id text,
    reason text,
    detail jsonb,
    payload_digest bytea
);


ALTER TABLE oncebox.history ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.history_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


ALTER TABLE oncebox.intent ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.intent_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.kind_grant (
    role regrole NOT NULL,
    kind text
);


CREATE TABLE oncebox.kind_history (
    id bigint NOT NULL,
    kind text NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    event text NOT NULL,
    actor text NOT NULL,
    reason text
);


ALTER TABLE oncebox.kind_history ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.kind_history_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE VIEW oncebox.kinds WITH (security_barrier='true') AS
 SELECT k.name,
    k.version,
    (v.definition ->> 'description'::text) AS description,
    (v.definition -> 'schema'::text) AS schema,
    ARRAY( SELECT json_array_elements_text((v.definition -> 'bound'::text)) AS json_array_elements_text) AS bound,
    k.one_per,
    k.may_differ,
    (k.paused_by IS NOT NULL) AS paused
   FROM (oncebox.kind k
     JOIN oncebox.kind_version v ON (((v.kind = k.name) AND (v.version = k.version))))
  WHERE ((NOT k.removed) AND oncebox.may_use(k.name));


CREATE TABLE oncebox.rate (
    name text NOT NULL,
    tokens double precision NOT NULL,
    at timestamp with time zone NOT NULL
)
WITH (fillfactor='10');


CREATE TABLE oncebox.run_note (
    id bigint NOT NULL,
    run_id text NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    actor text NOT NULL,
    note jsonb NOT NULL,
    digest bytea NOT NULL,
    is_counted boolean DEFAULT false NOT NULL
);


ALTER TABLE oncebox.run_note ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.run_note_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.run_tally (
    run_id text NOT NULL,
    minute bigint NOT NULL,
    workflow text NOT NULL,
    cost numeric NOT NULL,
    is_complete boolean NOT NULL
);


CREATE TABLE oncebox.seal (
    number bigint NOT NULL,
    upto bigint NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    entries bytea NOT NULL,
    hash bytea NOT NULL
);
ALTER TABLE ONLY oncebox.seal ALTER COLUMN entries SET STORAGE EXTERNAL;


CREATE TABLE oncebox.session (
    digest text NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    token_digest text,
    actor text,
    roles text[],
    CONSTRAINT session_check CHECK (((token_digest IS NULL) = ((actor IS NOT NULL) AND (roles IS NOT NULL))))
);


CREATE TABLE oncebox.spending (
    effect_id bigint NOT NULL,
    budget text NOT NULL,
    scope text NOT NULL,
    amount numeric NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT spending_amount_check CHECK ((amount >= (0)::numeric))
);


CREATE TABLE oncebox.tally (
    span integer NOT NULL,
    at timestamp with time zone NOT NULL,
    measure text NOT NULL,
    label text NOT NULL,
    value numeric NOT NULL
)
WITH (fillfactor='70');


CREATE TABLE oncebox.tally_cursor (
    is_only boolean DEFAULT true NOT NULL,
    uncounted int8multirange DEFAULT '{[1,9223372036854775807)}'::int8multirange NOT NULL,
    horizon bigint DEFAULT 0 NOT NULL,
    writers text[] DEFAULT '{}'::text[] NOT NULL,
    CONSTRAINT tally_cursor_is_only_check CHECK (is_only)
);


CREATE TABLE oncebox.token (
    digest text NOT NULL,
    name text NOT NULL,
    roles text[] NOT NULL,
    kinds text[],
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    created_by text NOT NULL,
    expires_at timestamp with time zone,
    revoked_at timestamp with time zone,
    CONSTRAINT token_roles_check CHECK (((roles <> '{}'::text[]) AND (roles <@ '{agent,approver,operator,viewer}'::text[])))
);


CREATE TABLE oncebox.undo (
    event_key text NOT NULL COLLATE pg_catalog."C",
    actor text NOT NULL,
    reason text
);


CREATE TABLE public.suppliers (
    id text,
    active boolean,
    price numeric
);


INSERT INTO oncebox.alembic_version VALUES ('0006');


INSERT INTO oncebox.catalog VALUES (1, '{"namespace":"released","limits":{},"kinds":{"charge":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"]},"refund":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d"},"text":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d"},"receipt":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d"},"order":{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"}}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d"}}}', '2026-12-26 07:29:03.783685+00', 'test');


INSERT INTO oncebox.decision VALUES ('erased', 'default', '2026-12-26 07:29:09.822791+00', 'role:postgres', NULL, '{3}');


INSERT INTO oncebox.dispatcher VALUES ('host:13571:62b3', '{charge,refund,text,receipt,order}', '2026-12-26 07:29:09.818538+00', '{}', '0.1.0');


INSERT INTO oncebox.effect VALUES (1, '2026-12-26 07:29:09.756155+00', '2026-12-26 07:29:09.756156+00', '2026-12-26 07:29:09.756157+00', NULL, '2026-12-26 07:29:05.431243+00', NULL, NULL, NULL, NULL, 0.21002693999992061, 1, 1, 1, 0, 1, true, false, false, false, false, 'charge', NULL, NULL, 'done', NULL, '1c40ea1c-a3ff-57ee-a0d1-f14e8e675249', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 1}, "status": 200}', '{"id": 1}');
INSERT INTO oncebox.effect VALUES (3, '2026-12-26 07:29:09.859979+00', '2026-12-26 07:29:09.859981+00', '2026-12-26 07:29:09.859981+00', NULL, '2026-12-26 07:29:09.832134+00', NULL, NULL, NULL, NULL, 0.015875140999924042, 1, 1, 1, 0, 1, true, false, false, true, false, 'charge', NULL, NULL, 'done', 'Erased by user:operator: The customer asked.', '7ef060a0-6e3d-50dc-b536-95bea9a6f75b', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO oncebox.effect VALUES (4, '2026-12-26 07:29:10.264682+00', '2026-12-26 07:29:10.264684+00', '2026-12-26 07:29:10.264686+00', NULL, '2026-12-26 07:29:10.21671+00', NULL, NULL, NULL, NULL, 0.021605056999987937, 1, 1, 1, 0, 1, true, false, false, false, false, 'refund', NULL, NULL, 'failed', 'The provider answered 402.', '5a070db1-ac99-5cbc-8200-b5d3aa0b06d3', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 402}', NULL);
INSERT INTO oncebox.effect VALUES (5, '2026-12-26 07:29:10.574721+00', '2026-12-26 07:29:10.574722+00', NULL, NULL, '2026-12-26 07:29:10.293461+00', NULL, NULL, '2026-12-26 07:29:10.336665+00', NULL, 0.24022131700007776, 1, 1, 1, 0, 1, true, false, false, false, false, 'text', NULL, NULL, 'in_doubt', 'The provider answered 500. It may have happened, and a repeat is not safe.', '9372d353-7d2b-5102-8b5e-c7474d86811d', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 500}', NULL);
INSERT INTO oncebox.effect VALUES (6, '2026-12-26 07:29:10.705787+00', '2026-12-26 07:29:10.705787+00', '2026-12-26 07:29:10.705788+00', '2026-12-26 07:29:10.705788+00', '2026-12-26 07:29:10.604417+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, true, false, false, false, 'order', NULL, NULL, 'rejected', 'No active supplier SUP-0.', NULL, NULL, '{"supplier": null}', '{}', '{"rule": null, "decision": "reject"}', NULL, NULL, NULL, NULL, NULL);
INSERT INTO oncebox.effect VALUES (7, '2026-12-26 07:29:10.897117+00', '2026-12-26 07:29:10.897118+00', '2026-12-26 07:29:10.89712+00', '2026-12-26 07:29:10.857417+00', '2026-12-26 07:29:10.783476+00', NULL, NULL, NULL, NULL, 0.02141919300004247, 1, 1, 1, 0, 1, true, false, false, false, false, 'order', NULL, NULL, 'done', NULL, '0a4061e0-8366-5f2c-94d6-d8a306c077b0', NULL, '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"rule": "small", "budgets": [{"left": 2000, "name": "purchasing", "amount": 50}], "decision": "allow"}', NULL, NULL, NULL, '{"body": {"id": 3}, "status": 200}', '{"id": 3}');
INSERT INTO oncebox.effect VALUES (8, '2026-12-26 07:29:12.110207+00', '2026-12-26 07:29:12.110208+00', '2026-12-26 07:29:12.11021+00', '2026-12-26 07:29:12.089586+00', '2026-12-26 07:29:10.955591+00', NULL, NULL, NULL, NULL, 0.012972289999993336, 1, 1, 2, 0, 1, true, false, false, false, false, 'order', NULL, NULL, 'done', NULL, 'ac3c93a5-d148-5ddd-a807-138efcb0f03d', '{"quantity": 900, "supplier": "SUP-42"}', '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 900}], "request": "c7ea26c6b25ab102dd85614c59ac78035e727cca77a584519f70d45dffb5c2e5", "decision": "review", "approvals": 2, "approvers": []}', '[{"at": "2026-12-26T07:29:11.460077Z", "by": "user:first", "reason": null}, {"at": "2026-12-26T07:29:11.880960Z", "by": "user:second", "reason": "Stock is short"}]', NULL, NULL, '{"body": {"id": 4}, "status": 200}', '{"id": 4}');
INSERT INTO oncebox.effect VALUES (9, '2026-12-26 07:29:12.448925+00', '2026-12-26 07:29:12.164329+00', NULL, '2026-12-26 07:29:12.16433+00', '2026-12-26 07:29:12.119025+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, false, false, false, false, 'order', NULL, NULL, 'awaiting_approval', 'Approved by user:first. It needs 1 more.', NULL, NULL, '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"over": [], "rule": "large", "budgets": [{"left": 1050, "name": "purchasing", "amount": 700}], "request": "bcef2338da47047730a39ae667c18855a0a2bbd1d46b1f4f42a2cd0bc86fb22e", "decision": "review", "approvals": 2, "approvers": []}', '[{"at": "2026-12-26T07:29:12.442104Z", "by": "user:first", "reason": null}]', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.effect VALUES (10, '2026-12-26 07:29:14.516267+00', '2026-12-26 07:29:12.516268+00', NULL, NULL, '2026-12-26 07:29:12.473625+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'receipt', NULL, NULL, 'waiting', 'Waiting for charge, which is not recorded for this event.', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO oncebox.effect VALUES (11, '2026-12-26 07:29:12.83348+00', '2026-12-26 07:29:12.833481+00', '2026-12-26 07:29:12.833482+00', NULL, '2099-01-01 00:00:00+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'charge', NULL, NULL, 'cancelled', 'Cancelled by user:operator.', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO oncebox.effect VALUES (12, '2026-12-26 07:29:13.99383+00', '2026-12-26 07:29:13.152866+00', NULL, NULL, '2026-12-26 07:29:12.880966+00', NULL, NULL, '2026-12-26 07:29:12.900595+00', NULL, 1.096291922299184, 1, 1, 1, 0, 1, true, false, false, false, false, 'refund', NULL, NULL, 'ready', 'The provider answered 503. Next try after 841ms.', '60b4f9bf-9006-5a30-a418-5b9604f5502a', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 5}, "status": 503}', NULL);
INSERT INTO oncebox.effect VALUES (13, '2026-12-26 07:29:15.248039+00', '2026-12-26 07:29:13.24804+00', NULL, NULL, '2026-12-26 07:29:13.224693+00', NULL, NULL, NULL, 4407104797800671919, 0, 1, 1, 1, 0, 1, false, false, false, false, false, 'charge', NULL, NULL, 'running', NULL, '5be22086-ac06-5571-b60a-621b03831258', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO oncebox.effect VALUES (14, '2026-12-26 07:29:13.363286+00', '2026-12-26 07:29:13.36336+00', NULL, NULL, '2026-12-26 07:29:13.363286+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'charge', NULL, NULL, 'proposed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);


INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (1, 1, '2026-12-26 07:29:05.431285+00', 1, 0, 'recorded', 'proposed', 'role:postgres', 'run-1', NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (2, 1, '2026-12-26 07:29:09.668237+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (3, 1, '2026-12-26 07:29:09.756414+00', 1, 1, 'confirmed', 'done', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (4, 1, '2026-12-26 07:29:09.80322+00', 1, 1, 'duplicate', NULL, 'role:postgres', 'run-2', NULL, '{"run": {"id": "run-2"}, "differs": {"note": "Reworded."}}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (5, 3, '2026-12-26 07:29:09.83214+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (6, 3, '2026-12-26 07:29:09.849692+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (7, 3, '2026-12-26 07:29:09.860205+00', 1, 1, 'confirmed', 'done', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (8, 3, '2026-12-26 07:29:10.167317+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator: The customer asked.', NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (9, 4, '2026-12-26 07:29:10.216717+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xe3e6b851d5f6f0dc835ff97d2d1a05276217fe3de3d0f9c29be9fe6d57e1a02d');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (10, 4, '2026-12-26 07:29:10.249715+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (11, 4, '2026-12-26 07:29:10.265106+00', 1, 1, 'refused', 'failed', 'host:13571:62b3', NULL, 'The provider answered 402.', '{"reply": {"body": {"id": null}, "status": 402}}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (12, 5, '2026-12-26 07:29:10.29347+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (13, 5, '2026-12-26 07:29:10.339167+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (14, 5, '2026-12-26 07:29:10.574979+00', 1, 1, 'unknown', 'in_doubt', 'host:13571:62b3', NULL, 'The provider answered 500. It may have happened, and a repeat is not safe.', '{"reply": {"body": {"id": null}, "status": 500}}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (15, 6, '2026-12-26 07:29:10.604425+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x37069f36dfa1754ed8244ce2761b3d61aa411fdd9f0e497685c29bedef2b665a');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (16, 6, '2026-12-26 07:29:10.706023+00', 1, 0, 'rejected', 'rejected', 'host:13571:62b3', NULL, 'No active supplier SUP-0.', '{"facts": {"supplier": null}, "verdict": {"rule": null, "decision": "reject"}, "catalog_version": 1}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (17, 7, '2026-12-26 07:29:10.783545+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x6161af0d6f498ed2910493f8a25e2afee53544777aaf4713ab06c3687ce81186');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (18, 7, '2026-12-26 07:29:10.857591+00', 1, 0, 'allowed', 'ready', 'host:13571:62b3', NULL, 'The rule small allows it.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"rule": "small", "budgets": [{"left": 2000, "name": "purchasing", "amount": 50}], "decision": "allow"}, "catalog_version": 1}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (19, 7, '2026-12-26 07:29:10.882466+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (20, 7, '2026-12-26 07:29:10.897357+00', 1, 1, 'confirmed', 'done', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (21, 8, '2026-12-26 07:29:10.955598+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0732fa0fd0773de3465301555ec60f96d16b78b12673dda7c5383317354b8aba');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (22, 8, '2026-12-26 07:29:11.010709+00', 1, 0, 'sent_to_review', 'awaiting_approval', 'host:13571:62b3', NULL, 'The rule large asks for review. It needs 2 different approvers.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 1000}], "request": "f4bdcb9b5918400ec74beaf3e259ff83bf4f8b3f9fadd2f2a4b0d73621ee7065", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (23, 8, '2026-12-26 07:29:11.515195+00', 2, 0, 'approved', 'awaiting_approval', 'user:first', NULL, 'Approved by user:first. It needs 1 more.', '{"set": {"quantity": 900}, "previous_payload": {"quantity": 1000, "supplier": "SUP-42"}}', '\x39dc73dd14b04b765c89626a8331ada18d0c3e71a378f79421be382242a8d4d9');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (24, 8, '2026-12-26 07:29:11.893945+00', 2, 0, 'approved', 'proposed', 'user:second', NULL, 'Approved by user:second: Stock is short.', NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (25, 8, '2026-12-26 07:29:12.089831+00', 2, 0, 'allowed', 'ready', 'host:13571:62b3', NULL, 'Approved by user:first and user:second, and checked again.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 900}], "request": "c7ea26c6b25ab102dd85614c59ac78035e727cca77a584519f70d45dffb5c2e5", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (26, 8, '2026-12-26 07:29:12.100538+00', 2, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (27, 8, '2026-12-26 07:29:12.110417+00', 2, 1, 'confirmed', 'done', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (28, 9, '2026-12-26 07:29:12.119034+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xaa03d0ea148ed6a5c50f177105a65a8cc042da3cc0f5d10d7634b867db75f443');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (29, 9, '2026-12-26 07:29:12.164526+00', 1, 0, 'sent_to_review', 'awaiting_approval', 'host:13571:62b3', NULL, 'The rule large asks for review. It needs 2 different approvers.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1050, "name": "purchasing", "amount": 700}], "request": "bcef2338da47047730a39ae667c18855a0a2bbd1d46b1f4f42a2cd0bc86fb22e", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (30, 9, '2026-12-26 07:29:12.45239+00', 1, 0, 'approved', 'awaiting_approval', 'user:first', NULL, 'Approved by user:first. It needs 1 more.', NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (31, 10, '2026-12-26 07:29:12.473633+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x1f6e02511b1c89bd72ef1acdbbe726cccdede084d735298766fb50d057da6d78');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (32, 10, '2026-12-26 07:29:12.516505+00', 1, 0, 'held', 'waiting', 'host:13571:62b3', NULL, 'Waiting for charge, which is not recorded for this event.', NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (33, 11, '2026-12-26 07:29:12.557343+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xba0045583c6e765a5ba6d529a963e2fda41f894a79277f5f94b51f8184a3936a');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (34, 11, '2026-12-26 07:29:12.836257+00', 1, 0, 'cancelled', 'cancelled', 'user:operator', NULL, 'Cancelled by user:operator.', NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (35, 12, '2026-12-26 07:29:12.880974+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x85b64d729bd44aeeee102d1e16b906ba42f894e14c871ba440bc87853f5bbea8');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (36, 12, '2026-12-26 07:29:12.900818+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (37, 12, '2026-12-26 07:29:13.15306+00', 1, 1, 'unknown', 'ready', 'host:13571:62b3', NULL, 'The provider answered 503. Next try after 841ms.', '{"reply": {"body": {"id": 5}, "status": 503}}', NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (38, 13, '2026-12-26 07:29:13.224702+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (39, 13, '2026-12-26 07:29:13.248232+00', 1, 1, 'claimed', 'running', 'host:13571:62b3', NULL, NULL, NULL, NULL);
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (40, 14, '2026-12-26 07:29:13.363293+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b');


INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (1, '736', '2026-12-26 07:29:05.430708+00', NULL, 0, 'done', 'charge', 'done', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, '{"id": "run-1", "cost": 0.04}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (3, '750', '2026-12-26 07:29:09.832022+00', NULL, 0, 'erased', 'charge', 'erased', 'role:postgres', NULL, '{"payload": {"id": "WLpXBw4m4P6af7Pj46Vh8Rtg/Kt45yrcSprG6f7ubIc=", "note": "8KUNmWssWe7LmoVyCXlPtiUnKgKgUwCMdC3WObfKvCY=", "amount": "y1bkJcDFJIwqgtV/PFwAb8JSRCWi+PiZlWT0ruaQEKg="}, "correction": null}', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (4, '756', '2026-12-26 07:29:10.216641+00', NULL, 0, 'failed', 'refund', 'failed', 'role:postgres', '{"amount": 19.99}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (5, '760', '2026-12-26 07:29:10.293384+00', NULL, 0, 'in_doubt', 'text', 'in_doubt', 'role:postgres', '{}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (6, '765', '2026-12-26 07:29:10.604357+00', NULL, 0, 'rejected/SUP-0', 'order', 'rejected', 'role:postgres', '{"quantity": 5, "supplier": "SUP-0"}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (7, '769', '2026-12-26 07:29:10.783381+00', NULL, 0, 'allowed/SUP-42', 'order', 'allowed', 'role:postgres', '{"quantity": 50, "supplier": "SUP-42"}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (8, '775', '2026-12-26 07:29:10.955529+00', NULL, 0, 'approved/SUP-42', 'order', 'approved', 'role:postgres', '{"quantity": 1000, "supplier": "SUP-42"}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (9, '785', '2026-12-26 07:29:12.118941+00', NULL, 0, 'awaiting_approval/SUP-42', 'order', 'awaiting_approval', 'role:postgres', '{"quantity": 700, "supplier": "SUP-42"}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (10, '790', '2026-12-26 07:29:12.47355+00', NULL, 0, 'running', 'receipt', 'running', 'role:postgres', '{"to": "Zoë <zoe@example.com>", "name": "Zoë & Co"}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (11, '793', '2026-12-26 07:29:12.557277+00', '2099-01-01 00:00:00+00', 0, 'cancelled', 'charge', 'cancelled', 'role:postgres', '{"amount": 5}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (12, '796', '2026-12-26 07:29:12.880897+00', NULL, 0, 'ready', 'refund', 'ready', 'role:postgres', '{"amount": 0.07}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (13, '802', '2026-12-26 07:29:13.224629+00', NULL, 0, 'running', 'charge', 'running', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (14, '805', '2026-12-26 07:29:13.36322+00', NULL, 0, 'proposed', 'charge', 'proposed', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, NULL);


INSERT INTO oncebox.kind VALUES ('charge', 1, '{}', '{note}', '{cancelled,done,failed,rejected}', false, '{}', NULL, false, NULL, NULL);
INSERT INTO oncebox.kind VALUES ('text', 1, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL);
INSERT INTO oncebox.kind VALUES ('receipt', 1, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL);
INSERT INTO oncebox.kind VALUES ('order', 1, '{supplier}', '{}', '{}', false, '{}', NULL, false, NULL, NULL);
INSERT INTO oncebox.kind VALUES ('refund', 1, '{}', '{}', '{}', false, '{}', NULL, false, 'user:operator', 'Gateway incident');


INSERT INTO oncebox.kind_grant VALUES ('released_agent', 'charge');


INSERT INTO oncebox.kind_history OVERRIDING SYSTEM VALUE VALUES (1, 'refund', '2026-12-26 07:29:13.102709+00', 'paused', 'user:operator', 'Gateway incident');


INSERT INTO oncebox.kind_version VALUES ('charge', 1, '{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"],"namespace":"released","has_dependants":true}', '87600:00:00');
INSERT INTO oncebox.kind_version VALUES ('refund', 1, '{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d","namespace":"released"}', '87600:00:00');
INSERT INTO oncebox.kind_version VALUES ('text', 1, '{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d","namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('receipt', 1, '{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d","namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('order', 1, '{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"}}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d","namespace":"released"}', '87600:00:00');


INSERT INTO oncebox.run_note OVERRIDING SYSTEM VALUE VALUES (1, 'run-1', '2026-12-26 07:29:09.810278+00', 'role:postgres', '{"value": 12.5, "outcome": "paid"}', '\x428d3a298dc360998649ab102504d6a01dcf866c055fa812e79264736652ce48', true);


INSERT INTO oncebox.run_tally VALUES ('run-2', 29971169, '', 0, false);
INSERT INTO oncebox.run_tally VALUES ('run-1', 29971169, '', 0.04, true);


INSERT INTO oncebox.seal VALUES (1, 40, '2026-12-26 07:29:13.539473+00', '\x0000000000000001158ce127a3c35ec2780d3d5b387c68706d9695b0f6f0de8c737c15a199b16580000000000000000246ff30db2f100af87880b2af016cb1756d9695b0f6f0de8c737c15a199b1658000000000000000031bbc1bab31fa9246c075b6e0ddcbf5a36d9695b0f6f0de8c737c15a199b165800000000000000004f22ba374f399da743c314da86d322c114ceb5fc1d241639fa2655f14d60160610000000000000005b8624807711ad212c9955ceb65833c8c6d9695b0f6f0de8c737c15a199b16580000000000000000673d7c9b57d6e4fa7d663b8145abd5f116d9695b0f6f0de8c737c15a199b165800000000000000007a1ba8d25611d44702dd4993dcaeb278a6d9695b0f6f0de8c737c15a199b165800000000000000008c9971e42df4364c7f4c911690c08d6fb0ac9a53161d3d1fd033551fd50afa0380000000000000009bfbedaffc7d3ef85633add722a78297f6d9695b0f6f0de8c737c15a199b16580000000000000000a6b4edeb9664d0d14ade4cf20e57dfd2b6d9695b0f6f0de8c737c15a199b16580000000000000000b8a894fa9367834a69cf8cc43e660666f65d0ef4d21cd4ed1bd26c05b64a07ffb000000000000000c065500ab29401024f47c4e10a55876c56d9695b0f6f0de8c737c15a199b16580000000000000000db51ad4e86cf2e1ddaed652d0bc7cc1c66d9695b0f6f0de8c737c15a199b16580000000000000000ec4da3fbf9d510de0de97d4a6254285baf10b899fa72a24cea47a58667c599360000000000000000f9133b4aaa9cbebaf3ceaff15879fe6a56d9695b0f6f0de8c737c15a199b16580000000000000001074e43dae15d937bf3f0ab9cd7652e01ab65009091f86509744ec516caf62cff3000000000000001112a18c4846ed301f563aaa47ddc22d5f6d9695b0f6f0de8c737c15a199b165800000000000000012f19a01d62b3f03485296efb3d7111b241b327d46e6303d1fbdc6c6ff3bfbe2350000000000000013fd1d9a205f9426a58897c069eb97df266d9695b0f6f0de8c737c15a199b1658000000000000000144e874332d6fdae831020d7201ce2c1c96d9695b0f6f0de8c737c15a199b165800000000000000015a4978c66f4c6062c6fc385f1241714376d9695b0f6f0de8c737c15a199b165800000000000000016ec0caf7dda5ed47ca605b921fcb33454d207b80cffdeb1855d4220e826293656000000000000001741fcdf93560b071f96aa85b65345c6072db76640cae10707defd32e1f693069300000000000000189811a9ff0d5186a886ef67f0ac6c724873be1cb422c79a46eeb15c1a82f322b60000000000000019110c1c2136630eff46698b63ff0e7d1e90fbb9906228d322131fa31ab4e28fd2000000000000001a22f2c57b4d43a00c60995bb2326a2d856d9695b0f6f0de8c737c15a199b16580000000000000001b8e4a059c289fb569957146bcefd8568c6d9695b0f6f0de8c737c15a199b16580000000000000001cb0ef059b73e36ecb8ee302f1e20a8ccf6d9695b0f6f0de8c737c15a199b16580000000000000001dac700882d0b0dec05cfc325345be2bc7f691516ed5a8b4387edfc81170d39cbb000000000000001edc23541ff3d295b20536fe58ec8b2c2b1c3850845bec0da13953ba838043f231000000000000001f3d0d0f44d5241335b8e100361634ed9f6d9695b0f6f0de8c737c15a199b16580000000000000002074a10ff5aa8cfd1cc48594890216559a104feb2bdcc283dd8dbc41fde99c298a00000000000000213e091bdbe7cf4951c2e31191f24f842c6d9695b0f6f0de8c737c15a199b165800000000000000022370d6f9c4869eccaef83debf738336a023b19628d81f75d5167933988967867b00000000000000239d0e8381f08871b3379e13fd5823c29a6d9695b0f6f0de8c737c15a199b165800000000000000024a003c6b43888e30c7f204b6f0a8996216d9695b0f6f0de8c737c15a199b1658000000000000000253fe2b4f0352aa816f1f08f13cbce0715f507df636368644d58905382eb5809690000000000000026ff4d5bdbc95b725cbb85b52e96d68da56d9695b0f6f0de8c737c15a199b16580000000000000002737aa2584492989880def1c380ba936ca6d9695b0f6f0de8c737c15a199b1658000000000000000283f25c3a7cb8f320628889c85af0183306d9695b0f6f0de8c737c15a199b16580', '\x75fa0a34a6fd98901fb1a1f1d23977a1aa3c4edddc52e6fb6ffc30c2c92caa9f');


INSERT INTO oncebox.spending VALUES (7, 'purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', 50, '2026-12-26 07:29:10.852952+00');
INSERT INTO oncebox.spending VALUES (8, 'purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', 900, '2026-12-26 07:29:12.078572+00');


INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-26 07:29:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-26 07:00:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'outcome_value', 'paid', 12.5);


INSERT INTO oncebox.tally_cursor VALUES (true, '{[41,9223372036854775807)}', 40, '{}');


INSERT INTO oncebox.token VALUES ('7dd5ebf27d0d5f709b0af22446d910ea0f92e22f4e097492617874448a300d97', 'bot', '{agent}', '{charge}', '2026-12-26 07:29:04.70493+00', 'user:operator', NULL, NULL);
INSERT INTO oncebox.token VALUES ('c8e77f23afb8cb9e285bb3d570600cd29e28b5b47d32575dfa0bcdc02a86549a', 'gone', '{operator}', NULL, '2026-12-26 07:29:04.914303+00', 'user:operator', NULL, '2026-12-26 07:29:05.340715+00');


INSERT INTO public.suppliers VALUES ('SUP-42', true, 38.0);


SELECT pg_catalog.setval('oncebox.history_id_seq', 40, true);


SELECT pg_catalog.setval('oncebox.intent_id_seq', 14, true);


SELECT pg_catalog.setval('oncebox.kind_history_id_seq', 1, true);


SELECT pg_catalog.setval('oncebox.run_note_id_seq', 1, true);


ALTER TABLE ONLY oncebox.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);


ALTER TABLE ONLY oncebox.breaker
    ADD CONSTRAINT breaker_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.catalog
    ADD CONSTRAINT catalog_pkey PRIMARY KEY (version);


ALTER TABLE ONLY oncebox.decision
    ADD CONSTRAINT decision_pkey PRIMARY KEY (key, name);


ALTER TABLE ONLY oncebox.dispatcher
    ADD CONSTRAINT dispatcher_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.effect
    ADD CONSTRAINT effect_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.intent
    ADD CONSTRAINT intent_idempotency_key_kind_key UNIQUE (idempotency_key, kind);


ALTER TABLE ONLY oncebox.intent
    ADD CONSTRAINT intent_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.kind_history
    ADD CONSTRAINT kind_history_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.kind
    ADD CONSTRAINT kind_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.kind_version
    ADD CONSTRAINT kind_version_pkey PRIMARY KEY (kind, version);


ALTER TABLE ONLY oncebox.rate
    ADD CONSTRAINT rate_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.run_note
    ADD CONSTRAINT run_note_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.run_note
    ADD CONSTRAINT run_note_run_id_digest_key UNIQUE (run_id, digest);


ALTER TABLE ONLY oncebox.run_tally
    ADD CONSTRAINT run_tally_pkey PRIMARY KEY (run_id);


ALTER TABLE ONLY oncebox.seal
    ADD CONSTRAINT seal_pkey PRIMARY KEY (number);


ALTER TABLE ONLY oncebox.session
    ADD CONSTRAINT session_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.spending
    ADD CONSTRAINT spending_pkey PRIMARY KEY (effect_id, budget);


ALTER TABLE ONLY oncebox.tally_cursor
    ADD CONSTRAINT tally_cursor_pkey PRIMARY KEY (is_only);


ALTER TABLE ONLY oncebox.tally
    ADD CONSTRAINT tally_pkey PRIMARY KEY (span, at, measure, label);


ALTER TABLE ONLY oncebox.token
    ADD CONSTRAINT token_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.undo
    ADD CONSTRAINT undo_pkey PRIMARY KEY (event_key);


CREATE INDEX effect_exceptions ON oncebox.effect USING btree (state, id) WHERE (state = ANY (ARRAY['awaiting_approval'::text, 'in_doubt'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text]));


CREATE INDEX effect_failures ON oncebox.effect USING btree (finished_at) WHERE (state = 'failed'::text);


CREATE INDEX effect_kept ON oncebox.effect USING btree (kind, finished_at) WHERE ((finished_at IS NOT NULL) AND (NOT erased));


CREATE INDEX effect_line ON oncebox.effect USING btree (subject, id) WHERE ((subject IS NOT NULL) AND (finished_at IS NULL));


CREATE INDEX effect_possible_duplicates ON oncebox.effect USING btree (id) WHERE possible_duplicate;


CREATE INDEX effect_queue ON oncebox.effect USING btree (kind, state, due_at) WHERE (finished_at IS NULL);


CREATE UNIQUE INDEX effect_turn ON oncebox.effect USING btree (subject) WHERE (has_turn AND (finished_at IS NULL));


CREATE INDEX history_by_effect ON oncebox.history USING btree (effect_id);


CREATE INDEX history_by_run ON oncebox.history USING btree (run_id) WHERE (run_id IS NOT NULL);


CREATE INDEX intent_by_kind ON oncebox.intent USING btree (kind COLLATE "C", id);


CREATE INDEX intent_by_time ON oncebox.intent USING btree (created_at) INCLUDE (id);


CREATE INDEX intent_by_transaction ON oncebox.intent USING btree (transaction_id);


CREATE UNIQUE INDEX kind_grant_once ON oncebox.kind_grant USING btree (role, COALESCE(kind, ''::text));


CREATE INDEX run_note_uncounted ON oncebox.run_note USING btree (id) WHERE (NOT is_counted);


CREATE INDEX spending_by_budget ON oncebox.spending USING btree (budget, scope, at) INCLUDE (amount, effect_id);


CREATE UNIQUE INDEX token_name_in_use ON oncebox.token USING btree (name) WHERE (revoked_at IS NULL);


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OF id, effect_id, at, revision, attempt, event, state, actor, run_id, payload_digest OR TRUNCATE ON oncebox.history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON oncebox.kind_history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON oncebox.seal FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER erase_only BEFORE UPDATE ON oncebox.history FOR EACH ROW WHEN (((new.detail IS NOT NULL) OR ((new.reason IS NOT NULL) AND (new.reason IS DISTINCT FROM old.reason)))) EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.effect FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.intent FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


ALTER TABLE ONLY oncebox.kind_history
    ADD CONSTRAINT kind_history_kind_fkey FOREIGN KEY (kind) REFERENCES oncebox.kind(name);


ALTER TABLE ONLY oncebox.kind
    ADD CONSTRAINT kind_name_version_fkey FOREIGN KEY (name, version) REFERENCES oncebox.kind_version(kind, version);


ALTER TABLE ONLY oncebox.kind_version
    ADD CONSTRAINT kind_version_version_fkey FOREIGN KEY (version) REFERENCES oncebox.catalog(version);


ALTER TABLE ONLY oncebox.session
    ADD CONSTRAINT session_token_digest_fkey FOREIGN KEY (token_digest) REFERENCES oncebox.token(digest);


GRANT USAGE ON SCHEMA oncebox TO released_agent;


REVOKE ALL ON FUNCTION oncebox.caller() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.actor(claimed text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.batch_problem(effects jsonb, fields text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.decide(key text, effects jsonb, name text, run jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.decide(key text, effects jsonb, name text, run jsonb) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.decision(key text, name text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.decision(key text, name text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.differing_fields(first jsonb, second jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.digest(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.effect_key(event_key text, one_per text[], payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.field_digests(id bigint, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.input_refusal(k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, checked_version integer, fault text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_consistent(state text, reason text, lease_id bigint, finished_at timestamp with time zone, doubt_since timestamp with time zone, correctable boolean, reached boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.json_problem(what text, value jsonb, limit_kib integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.may_use(kind text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.may_use(kind text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.name_problem(what text, value text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_repeat(id bigint, event text, actor text, run jsonb, differs text[], payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.record_again(k oncebox.kind, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, refusal oncebox.receipt) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.record_many(effects jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.record_many(effects jsonb) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.record_sorted(effects jsonb, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.refusal(outcome text, reason text, kind text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.refuse_change() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.replace_payload(first oncebox.intent, revision integer, payload jsonb, run jsonb, run_at timestamp with time zone, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.run_problem(run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.schema_revision() FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.schema_revision() TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_note(run_id text, note jsonb, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_note(run_id text, note jsonb, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_record_all(effects jsonb, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_record_all(effects jsonb, actor text) TO released_agent;


GRANT SELECT ON TABLE oncebox.effects TO released_agent;


GRANT SELECT ON TABLE oncebox.kinds TO released_agent;


