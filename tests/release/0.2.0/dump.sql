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
	correctable boolean,
	stands jsonb,
	conflict_cause text,
	advice text,
	tenant text
);


CREATE TYPE oncebox.decision_receipt AS (
	key text,
	name text,
	created boolean,
	created_at timestamp with time zone,
	run jsonb,
	effects oncebox.receipt[]
);


SET default_tablespace = '';

SET default_table_access_method = heap;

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
    run jsonb,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);


CREATE TYPE oncebox.match AS (
	intent oncebox.intent,
	revision integer,
	line integer,
	is_correction boolean,
	is_equal boolean,
	differs text[],
	conflicts text[],
	stands jsonb
);


CREATE FUNCTION oncebox.caller() RETURNS name
    LANGUAGE sql STABLE
    RETURN COALESCE((NULLIF(current_setting('role'::text), 'none'::text))::name, SESSION_USER);


CREATE FUNCTION oncebox.actor(claimed text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((claimed IS NOT NULL) AND pg_has_role(oncebox.caller(), CURRENT_USER, 'USAGE'::text)) THEN claimed ELSE ('role:'::text || (oncebox.caller())::text) END;


CREATE FUNCTION oncebox.admit(grantee regrole) RETURNS void
    LANGUAGE plpgsql
    AS $_$
BEGIN
    EXECUTE format(
        'GRANT USAGE ON SCHEMA oncebox TO %1$s;
         GRANT SELECT ON oncebox.effects, oncebox.kinds TO %1$s;
         GRANT EXECUTE ON FUNCTION
             oncebox.record, oncebox.record_many, oncebox.decide, oncebox.decision, oncebox.cancel,
             oncebox.reschedule, oncebox.try_record, oncebox.try_record_all, oncebox.try_decide,
             oncebox.try_note, oncebox.try_amend, oncebox.try_tenant, oncebox.is_open_refusal,
             oncebox.effect_at_rest, oncebox.effect_soon_at_rest, oncebox.gateway_for,
             oncebox.window_key, oncebox.may_use, oncebox.tenants_for, oncebox.schema_revision,
             oncebox.settle, oncebox.try_settle
         TO %1$s', grantee);
END $_$;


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
    pause_reason text,
    several integer,
    may_correct boolean DEFAULT false NOT NULL,
    per_tenant boolean DEFAULT false NOT NULL
);


CREATE FUNCTION oncebox.advice_on(k oncebox.kind, m oncebox.match, payload jsonb, run jsonb, conflict_cause text) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $_$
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
END $_$;


CREATE TABLE oncebox.report (
    digest bytea NOT NULL,
    at timestamp with time zone NOT NULL,
    kind text NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    reference text,
    provider_key text,
    outcome text NOT NULL,
    result jsonb,
    reason text,
    actor text NOT NULL,
    look_at timestamp with time zone,
    flag text,
    effect_id bigint,
    CONSTRAINT report_check CHECK (((look_at IS NULL) <> (flag IS NULL)))
);


CREATE FUNCTION oncebox.apply_report(r oncebox.report, may_wait boolean) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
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
        h.heard := ARRAY(SELECT unnest(heard) FROM oncebox.handle
                         WHERE (effect_id, generation, digest) = (h.effect_id, h.generation, h.digest));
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


CREATE FUNCTION oncebox.best_match(k oncebox.kind, event_key text, first_key text, payload jsonb, execution text, OUT best oncebox.match, OUT count integer, OUT next_key text) RETURNS record
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.call_digest(id bigint, kind text, payload jsonb) RETURNS bytea
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN oncebox.digest(oncebox.field_digests(id, oncebox.spelt_out(kind, payload)));
END $$;


CREATE FUNCTION oncebox.cancel(kind text, key text, tenant text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN (oncebox.raise_refusal(oncebox.try_amend('cancel', kind, key, NULL, NULL, tenant))).outcome;
END $$;


CREATE FUNCTION oncebox.choose_searched_fields() RETURNS void
    LANGUAGE sql
    AS $$
    WITH chosen AS (
        SELECT k.name, jsonb_agg(DISTINCT field) AS fields
        FROM oncebox.kind k JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version), LATERAL (
            SELECT json_array_elements_text(v.definition -> 'bound')
            UNION SELECT (regexp_matches(v.definition ->> 'subject', 'payload\.\??(\w+)', 'g'))[1]) own (field)
        GROUP BY k.name)
    UPDATE oncebox.term_cursor c
    SET fields = (SELECT coalesce(jsonb_object_agg(name, fields), '{}') FROM chosen),
        upto = CASE WHEN EXISTS (
            SELECT FROM chosen WHERE (c.fields -> name @> chosen.fields) IS NOT TRUE AND (
                SELECT true FROM oncebox.intent WHERE kind COLLATE "C" = name ORDER BY id LIMIT 1))
            THEN 0 ELSE upto END
$$;


CREATE FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, correction jsonb, payload jsonb) RETURNS oncebox.match
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.count_running(lock_class integer, name text, kinds text[]) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_class, hashtext(name));
    RETURN (SELECT count(*) FROM oncebox.effect
            WHERE kind = ANY (kinds) AND state = 'running' AND finished_at IS NULL);
END $$;


CREATE FUNCTION oncebox.decide(key text, effects jsonb, name text DEFAULT 'default'::text, run jsonb DEFAULT NULL::jsonb, tenant text DEFAULT NULL::text) RETURNS SETOF oncebox.decision_receipt
    LANGUAGE plpgsql SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.decision(key text, name text DEFAULT 'default'::text, tenant text DEFAULT NULL::text) RETURNS SETOF oncebox.decision_receipt
    LANGUAGE sql STABLE SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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


CREATE FUNCTION oncebox.drop_text_if_erased() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.due_tenants(kind text, states text[], after text, steps integer) RETURNS text
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


CREATE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
#variable_conflict use_variable
DECLARE
    effect_id constant bigint := (
        SELECT (SELECT e.id FROM oncebox.effect e
                WHERE e.id = i.id AND (e.finished_at IS NOT NULL OR e.state IN ('in_doubt', 'accepted'))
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


CREATE FUNCTION oncebox.effect_soon_at_rest(kind text, key text, seconds double precision) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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
            WHEN state = ANY ('{awaiting_approval,accepted}')
                THEN finished_at IS NULL AND doubt_since IS NULL
            WHEN state = 'in_doubt' THEN finished_at IS NULL AND doubt_since IS NOT NULL
            WHEN state = ANY ('{failed,rejected,cancelled}')
                THEN finished_at IS NOT NULL AND doubt_since IS NULL
            ELSE false
        END;
END $$;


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
    bytes integer,
    held_by text,
    alive_until timestamp with time zone,
    masks text[],
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    account text,
    was_accepted boolean DEFAULT false NOT NULL,
    reference text,
    ask jsonb,
    CONSTRAINT state_is_consistent CHECK (oncebox.is_consistent(state, reason, lease_id, finished_at, doubt_since, correctable, reached))
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='20000', autovacuum_vacuum_cost_delay='1', autovacuum_analyze_scale_factor='0.02', vacuum_index_cleanup='on', vacuum_truncate=off);


CREATE FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, sent jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE oncebox.effect own
    SET state = r.outcome, state_since = clock_timestamp(), finished_at = clock_timestamp(),
        reason = said, doubt_since = NULL, correctable = false, reached = true,
        correction = coalesce(sent, own.correction), revision = own.revision + (sent IS NOT NULL)::integer,
        reference = CASE WHEN NOT own.erased THEN coalesce(r.reference, own.reference) END,
        -- A failure or a retry has cleared the result of the acceptance, which the history still has.
        result = CASE r.outcome WHEN 'done' THEN coalesce(r.result, own.result, (
            SELECT detail -> 'result' FROM oncebox.history
            WHERE effect_id = e.id AND event IN ('accepted', 'late_accepted')
              AND (detail ->> 'reference' = r.reference) IS NOT FALSE ORDER BY id DESC LIMIT 1)) END,
        reply = CASE WHEN r.outcome = 'failed' AND r.result IS NOT NULL
                     THEN jsonb_build_object('body', r.result)
                     WHEN r.outcome = 'failed' OR own.was_accepted THEN own.reply END
    WHERE own.id = e.id;
    INSERT INTO oncebox.history (effect_id, revision, attempt, event, state, actor, reason, payload_digest)
    VALUES (e.id, e.revision + (sent IS NOT NULL)::integer, e.attempt, 'reported', r.outcome, r.actor, said,
            CASE WHEN sent IS NOT NULL THEN oncebox.digest(sent) END);
    IF r.outcome = 'failed' THEN
        DELETE FROM oncebox.spending WHERE effect_id = e.id;
    END IF;
    INSERT INTO oncebox.loose_end (effect_id, kind, state, attempt, task)
    SELECT e.id, e.kind, r.outcome, e.attempt, task
    FROM oncebox.kind k, unnest(ARRAY['wake', 'notify', 'undo']) task
    WHERE k.name = e.kind AND CASE task
        WHEN 'undo' THEN EXISTS (SELECT FROM oncebox.intent i JOIN oncebox.undo_request USING (event_key, tenant)
                                 WHERE i.id = e.id)
        ELSE r.outcome = ANY (k.followed_on) OR task = 'wake' AND e.follows_key IS NOT NULL END;
END $$;


CREATE FUNCTION oncebox.field_digests(id bigint, payload jsonb) RETURNS jsonb
    LANGUAGE sql STABLE STRICT
    AS $$
    SELECT coalesce(jsonb_object_agg(key, encode(oncebox.digest(jsonb_build_array(id, key,
        regexp_replace(value::text, '("(?:[^"\\]|\\.)*")|(\.\d*[1-9])0+(?!\d)|\.0+(?!\d)', '\1\2', 'g'))),
        'base64')), '{}')
    FROM jsonb_each(payload)
$$;


CREATE FUNCTION oncebox.gateway_for(server text) RETURNS text
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.grant_by_name() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO oncebox.role_grant VALUES (pg_get_userbyid(NEW.role), NEW.kind)
    ON CONFLICT DO NOTHING;
    -- That release grants only the functions that it knows, and the view needs one that it does not.
    PERFORM oncebox.admit(NEW.role);
    RETURN NEW;
END $$;


CREATE FUNCTION oncebox.handle_of(kind text, tenant text, sort text, name text) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN sha256(convert_to(((((((kind || ' '::text) || tenant) || ' '::text) || sort) || ' '::text) || name), 'UTF8'::name));


CREATE FUNCTION oncebox.has_claim(who text, effect bigint, number integer) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN effect IS NULL OR EXISTS (
        SELECT FROM oncebox.history
        WHERE effect_id = effect AND attempt = number AND event = 'claimed' AND actor = who);
END $$;


CREATE FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN coalesce((SELECT beat FROM oncebox.witness WHERE name = who), 0) < last_beat
        OR NOT oncebox.has_claim(who, effect, number);
END $$;


CREATE FUNCTION oncebox.has_moved() RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN NOT pg_is_in_recovery()
        AND (SELECT identity <> oncebox.lineage_now() FROM oncebox.lineage WHERE is_only) IS TRUE;
END $$;


CREATE TABLE oncebox.handle (
    effect_id bigint NOT NULL,
    generation integer NOT NULL,
    digest bytea NOT NULL,
    since timestamp with time zone NOT NULL,
    heard text[] DEFAULT '{}'::text[] NOT NULL
);


CREATE FUNCTION oncebox.hear_report(e oncebox.effect, h oncebox.handle, r oncebox.report) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
DECLARE
    meant constant text := oncebox.request_meant(e, h, r);
    is_open constant boolean := e.state = 'accepted' OR e.doubt_since IS NOT NULL;
    said text := format('%s reported it as %s%s.', r.actor, r.outcome, ': ' || rtrim(r.reason, '.'));
    answer oncebox.receipt := oncebox.refusal('duplicate', NULL);
    ends_it boolean := false;
    sent jsonb;
BEGIN
    IF r.outcome = ANY (h.heard) THEN
        RETURN answer;
    ELSIF r.outcome = 'done' THEN
        ends_it := e.state NOT IN ('running', 'done');
        answer.outcome := CASE e.state WHEN 'done' THEN 'duplicate' ELSE 'settled' END;
        IF e.state = 'running' THEN
            UPDATE oncebox.effect SET late_confirmation = jsonb_build_object('reply', NULL, 'result', r.result)
            WHERE id = e.id;
        END IF;
        IF meant = 'earlier' AND (is_open OR e.state IN ('running', 'done') AND e.provider_key IS NOT NULL) THEN
            -- The tally finds possible duplicates by this sentence.
            said := said || ' It had been declared not to have happened, so this is a possible duplicate.';
            UPDATE oncebox.effect SET possible_duplicate = true WHERE id = e.id;
        ELSIF meant = 'earlier' THEN
            sent := (SELECT detail -> 'previous_payload' FROM oncebox.history
                     WHERE effect_id = e.id AND at > h.since AND detail ? 'previous_payload' ORDER BY id LIMIT 1);
        END IF;
        -- Reports come in any order, so this may be a payout that was paid and then returned.
        IF 'failed' = ANY (h.heard) OR e.state = 'failed' AND e.was_accepted THEN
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

    INSERT INTO oncebox.handle VALUES (e.id, h.generation, h.digest, h.since, h.heard || r.outcome)
    ON CONFLICT (effect_id, generation, digest) DO UPDATE SET heard = excluded.heard;
    IF ends_it THEN
        PERFORM oncebox.end_as_reported(e, r, said, sent);
    ELSE
        INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
        VALUES (e.id, e.revision, e.attempt, 'reported', r.actor, said);
    END IF;
    RETURN answer;
END $$;


CREATE FUNCTION oncebox.hold_off_erasure(id bigint) RETURNS boolean
    LANGUAGE sql
    AS $_$
    SELECT EXISTS (
        SELECT FROM oncebox.intent i WHERE i.id = $1 AND i.digests IS NULL FOR SHARE SKIP LOCKED)
$_$;


CREATE FUNCTION oncebox.in_utc(value jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE
    AS $_$
BEGIN
    IF value ->> 0 !~ '^\d{4}-\d\d-\d\d[Tt ][0-9:.]+([Zz]|[+-]\d\d:?\d\d)$' OR jsonb_typeof(value) <> 'string' THEN
        RETURN value;
    END IF;
    BEGIN
        RETURN to_jsonb((value ->> 0)::timestamptz AT TIME ZONE 'UTC');
    EXCEPTION WHEN data_exception THEN
        RETURN value;
    END;
END $_$;


CREATE FUNCTION oncebox.input_refusal(k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, checked_version integer, fault text, tenant text) RETURNS oncebox.receipt
    LANGUAGE plpgsql STABLE
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.is_agents_refusal(e oncebox.effect) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN e.state = 'failed' AND e.progress IS NULL AND e.follows_key IS NULL
        AND (SELECT may_correct FROM oncebox.kind WHERE name = e.kind)
        AND (SELECT bool_or(h.event = 'refused' AND h.attempt = e.attempt) AND NOT bool_or(
                        h.event IN ('unknown', 'lease_lost', 'retried', 'resolved', 'cancelled',
                                    'called_off', 'undone', 'rewound')
                        OR h.event = 'approved' AND h.payload_digest IS NOT NULL)
             FROM oncebox.history h WHERE h.effect_id = e.id);
END $$;


CREATE FUNCTION oncebox.is_held(of_kind text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM oncebox.rewound_kind WHERE name = of_kind);
END $$;


CREATE FUNCTION oncebox.is_let_go(i oncebox.intent, e oncebox.effect) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN oncebox.is_superseded(i)
        OR e.finished_at <= clock_timestamp() - interval '10 minutes' AND oncebox.is_agents_refusal(e)
        OR EXISTS (SELECT FROM oncebox.history h
                   WHERE h.effect_id = e.id AND h.event IN ('cancelled', 'called_off', 'undone'));
END $$;


CREATE FUNCTION oncebox.is_open_refusal(effect_id bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i
        WHERE e.id = effect_id AND i.id = effect_id AND i.replacements < 5 AND NOT e.erased
          AND e.finished_at > clock_timestamp() - interval '10 minutes'
          AND oncebox.may_see(e.kind, e.tenant) AND oncebox.is_agents_refusal(e) AND NOT oncebox.is_superseded(i));
END $$;


CREATE FUNCTION oncebox.is_own(tenant text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN ((tenant <> ''::text) AND (tenant = ANY ((current_setting('oncebox.tenants'::text))::text[])));


CREATE TABLE oncebox.rewind (
    id bigint NOT NULL,
    cause text NOT NULL,
    since timestamp with time zone NOT NULL,
    noticed_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    is_loss_seen boolean DEFAULT false NOT NULL,
    is_witnessed boolean DEFAULT false NOT NULL,
    is_partial boolean DEFAULT false NOT NULL,
    goes_on jsonb DEFAULT '{}'::jsonb NOT NULL,
    catalog_version integer,
    verdict text,
    ended_at timestamp with time zone,
    ended_by text,
    CONSTRAINT rewind_verdict_check CHECK ((verdict = ANY (ARRAY['vouched'::text, 'continued'::text, 'doubt'::text, 'nothing_lost'::text])))
);


CREATE FUNCTION oncebox.is_rewound() RETURNS boolean
    LANGUAGE sql
    RETURN (oncebox.has_moved() OR (EXISTS (SELECT FROM oncebox.rewind WHERE (rewind.verdict IS NULL))));


CREATE FUNCTION oncebox.is_superseded(first oncebox.intent) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.intent i
        WHERE i.run ->> 'conversation' = first.run ->> 'conversation' AND i.tenant = first.tenant
          AND i.id > first.id AND i.kind = first.kind AND i.event_key <> first.event_key
          AND (SELECT follows_key IS NULL FROM oncebox.effect WHERE id = i.id));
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


CREATE FUNCTION oncebox.likeness_of(kind text, fields text[], payload jsonb, tenant text) RETURNS bytea
    LANGUAGE sql STABLE STRICT
    AS $_$
    SELECT oncebox.digest(jsonb_build_array(
               $1, $4, oncebox.field_digests(0, jsonb_object_agg(field, oncebox.in_utc(spelt -> field)))))
    FROM unnest($2) field, oncebox.spelt_out($1, $3) spelt
$_$;


CREATE FUNCTION oncebox.lineage_now() RETURNS text
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN NOT (oncebox.has_moved() OR oncebox.has_forgotten(who, last_beat, effect, number)
                OR oncebox.is_held(of_kind));
END $$;


CREATE FUNCTION oncebox.tenants_for(kind text) RETURNS text[]
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.may_see(kind text, tenant text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN COALESCE((tenant = ANY (oncebox.tenants_for(kind))), true);


CREATE FUNCTION oncebox.may_use(kind text) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    tenants constant text[] := oncebox.tenants_for(kind);
BEGIN
    IF tenants IS NULL OR tenants = '{}' OR kind IS NULL THEN
        RETURN tenants IS DISTINCT FROM '{}';
    END IF;
    RETURN EXISTS (SELECT FROM oncebox.kind k WHERE k.name = may_use.kind AND k.per_tenant);
END $$;


CREATE FUNCTION oncebox.name_problem(what text, value text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((value IS NULL) OR (btrim(value, ' 	
'::text) = ''::text)) THEN format('The %s is empty. Give 1 to 255 characters.'::text, what) WHEN (length(value) > 255) THEN format('The %s has %s characters; the limit is 255. Use a shorter one.'::text, what, length(value)) ELSE NULL::text END;


CREATE FUNCTION oncebox.note_answer(first oncebox.intent, payload jsonb, run jsonb) RETURNS void
    LANGUAGE sql
    AS $$
    INSERT INTO oncebox.answered_call
    VALUES (first.id, oncebox.call_digest(first.id, first.kind, payload),
            coalesce(run ->> 'execution', ''), first.replacements)
    ON CONFLICT DO NOTHING
$$;


CREATE FUNCTION oncebox.note_repeat(id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}'::text[], payload jsonb DEFAULT NULL::jsonb, advice text DEFAULT NULL::text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF receipt.id IS NULL AND receipt.reason IS NOT NULL THEN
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
                   e.idempotency_key, e.correctable, NULL, NULL, NULL, e.tenant)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;


CREATE FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb DEFAULT NULL::jsonb, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, tenant text DEFAULT NULL::text) RETURNS SETOF oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_record(kind, key, payload, run, run_at, NULL, NULL, NULL, tenant));
END $$;


CREATE FUNCTION oncebox.record_again(k oncebox.kind, event_key text, first_key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, refusal oncebox.receipt) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.record_many(effects jsonb) RETURNS SETOF oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL::text) RETURNS oncebox.receipt
    LANGUAGE sql IMMUTABLE
    RETURN ROW(NULL::bigint, outcome, NULL::text, '{}'::text[], NULL::jsonb, reason, NULL::jsonb, kind, NULL::text, false, NULL::jsonb, NULL::text, NULL::text, NULL::text)::oncebox.receipt;


CREATE FUNCTION oncebox.refuse_change() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE EXCEPTION '% on oncebox.% is refused: these rows are kept for ever.', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'restrict_violation';
END $$;


CREATE FUNCTION oncebox.replace_payload(k oncebox.kind, first oncebox.intent, revision integer, payload jsonb, run jsonb, run_at timestamp with time zone, actor text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.request_meant(e oncebox.effect, h oncebox.handle, r oncebox.report) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN CASE
        WHEN h.generation <> e.generation OR e.reference <> r.reference THEN 'earlier'
        WHEN e.reference = r.reference THEN 'current'
        WHEN EXISTS (SELECT FROM oncebox.history WHERE effect_id = e.id AND at > h.since AND attempt < e.attempt
                       AND event IN ('resolved', 'found_absent') AND state = 'proposed') THEN 'either'
        ELSE 'current' END;
END $$;


CREATE FUNCTION oncebox.reschedule(kind text, key text, run_at timestamp with time zone, tenant text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN (oncebox.raise_refusal(
        oncebox.try_amend('reschedule', kind, key, run_at, NULL, tenant))).outcome;
END $$;


CREATE FUNCTION oncebox.rights_problem() RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (NOT oncebox.may_use(NULL::text)) THEN format('The role %1$I may not use the outbox. Run `oncebox grant %1$I`.'::text, oncebox.caller()) ELSE NULL::text END;


CREATE FUNCTION oncebox.rule_for(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb, execution text) RETURNS oncebox.match
    LANGUAGE plpgsql STABLE
    AS $$
#variable_conflict use_variable
DECLARE
    m oncebox.match := oncebox.compare(k, i, e.correction, payload);
    is_own constant boolean := (i.run ->> 'execution' = execution) IS TRUE;
    is_correctable boolean := e.correctable AND i.replacements < 5 AND e.ask IS NULL;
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


CREATE FUNCTION oncebox.run_problem(run jsonb) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.schema_revision() RETURNS text
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$SELECT version_num::text FROM oncebox.alembic_version$$;


CREATE FUNCTION oncebox.settle(kind text, reference text, outcome text, result jsonb DEFAULT NULL::jsonb, provider_key text DEFAULT NULL::text, reason text DEFAULT NULL::text, tenant text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    answer constant oncebox.receipt :=
        oncebox.try_settle(kind, reference, outcome, result, provider_key, reason, NULL, tenant);
BEGIN
    IF answer.outcome NOT IN ('settled', 'duplicate', 'kept', 'flagged') THEN
        PERFORM oncebox.raise_refusal(answer);
    END IF;
    RETURN answer.outcome;
END $$;


CREATE FUNCTION oncebox.spelt_out(kind text, payload jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT
    AS $_$
BEGIN
    RETURN (
        SELECT CASE WHEN schema @? 'strict $.**.default'
                    THEN oncebox.with_defaults($2, oncebox.sure_parts(ARRAY[schema], schema), schema)
                    ELSE $2 END
        FROM oncebox.kind k JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version),
             CAST(v.definition -> 'schema' AS jsonb) schema
        WHERE k.name = $1);
END $_$;


CREATE FUNCTION oncebox.sure_parts(schemas jsonb[], root jsonb) RETURNS jsonb[]
    LANGUAGE sql IMMUTABLE
    AS $_$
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
$_$;


CREATE FUNCTION oncebox.take_back(e oncebox.effect, event text, run_at timestamp with time zone, actor text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.tenants_key(tenant text, key text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (tenant <> ''::text) THEN ((tenant || ':'::text) || key) ELSE key END;


CREATE FUNCTION oncebox.term_of(value jsonb) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN CASE jsonb_typeof(value) WHEN 'string'::text THEN hashtextextended((value ->> 0), (0)::bigint) WHEN 'number'::text THEN hashtextextended((trim_scale((value)::numeric))::text, (0)::bigint) ELSE NULL::bigint END;


CREATE FUNCTION oncebox.try_amend(verb text, kind text, key text, run_at timestamp with time zone, actor text, tenant text) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text, tenant text DEFAULT NULL::text) RETURNS oncebox.decision_receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_note(run_id text, note jsonb, actor text, tenant text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text DEFAULT NULL::text) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_record_all(effects jsonb, actor text) RETURNS oncebox.receipt[]
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text, tenant text) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
           outcome, nullif(result, 'null'), nullif(reason, ''), oncebox.actor(actor)
    INTO r.at, r.kind, r.tenant, r.reference, r.provider_key, r.outcome, r.result, r.reason, r.actor;
    r.digest := oncebox.digest(jsonb_build_array(kind, r.tenant, r.reference, r.provider_key, outcome));
    RETURN oncebox.apply_report(r, true);
END $_$;


CREATE FUNCTION oncebox.try_tenant(kind text, tenant text) RETURNS oncebox.receipt
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.window_key(kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text) RETURNS text
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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


CREATE TABLE oncebox.alembic_version (
    version_num character varying(32) NOT NULL
);


CREATE TABLE oncebox.answered_call (
    effect_id bigint NOT NULL,
    digest bytea NOT NULL,
    execution text NOT NULL COLLATE pg_catalog."C",
    round smallint NOT NULL
);


CREATE TABLE oncebox.breaker (
    name text NOT NULL,
    failures integer DEFAULT 0 NOT NULL,
    openings integer DEFAULT 0 NOT NULL,
    open_until timestamp with time zone,
    probe_effect bigint,
    probe_lease bigint,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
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
    effect_ids bigint[] DEFAULT '{}'::bigint[] NOT NULL,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);


CREATE TABLE oncebox.dispatcher (
    name text NOT NULL,
    kinds text[] NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    lacks jsonb DEFAULT '{}'::jsonb NOT NULL,
    version text,
    catalog_level integer DEFAULT 1 NOT NULL,
    hung text[] DEFAULT '{}'::text[] NOT NULL
);


CREATE TABLE oncebox.kind_version (
    kind text NOT NULL,
    version integer NOT NULL,
    definition json NOT NULL,
    remembered_for interval
);


CREATE VIEW oncebox.rewound_kind AS
 SELECT k.name
   FROM oncebox.rewind r,
    oncebox.kind k
  WHERE ((r.verdict IS NULL) AND (((r.catalog_version = ( SELECT max(catalog.version) AS max
           FROM oncebox.catalog)) AND (((r.goes_on ->> k.name))::timestamp with time zone > clock_timestamp())) IS NOT TRUE));


CREATE TABLE oncebox.tenant_pause (
    tenant text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    paused_by text NOT NULL,
    reason text
);


CREATE VIEW oncebox.effect_detail AS
 SELECT e.id,
    i.idempotency_key,
    e.kind,
    e.state,
        CASE
            WHEN (e.state <> ALL (ARRAY['proposed'::text, 'waiting'::text, 'ready'::text])) THEN e.reason
            WHEN k.removed THEN format('The kind %s is no longer in the catalog. Apply a catalog that has it.'::text, k.name)
            WHEN (e.kind IN ( SELECT rewound_kind.name
               FROM oncebox.rewound_kind)) THEN 'The database may have gone back in time, and forgotten that this was sent. It is held until an operator has run `oncebox recover`.'::text
            WHEN (k.paused_by IS NOT NULL) THEN format('The kind %s is paused by %s%s.'::text, k.name, k.paused_by, (': '::text || rtrim(k.pause_reason, '.'::text)))
            WHEN ((e.tenant <> ''::text) AND (EXISTS ( SELECT
               FROM oncebox.tenant_pause p
              WHERE ((p.tenant = e.tenant) AND (p.kind = ANY (ARRAY[''::text, e.kind])))))) THEN ( SELECT format('The tenant %s is paused%s by %s%s.'::text, (p.tenant COLLATE "default"), (' for '::text || NULLIF(p.kind, ''::text)), p.paused_by, (': '::text || rtrim(p.reason, '.'::text))) AS format
               FROM oncebox.tenant_pause p
              WHERE ((p.tenant = e.tenant) AND (p.kind = ANY (ARRAY[''::text, e.kind])))
              ORDER BY p.kind
             LIMIT 1)
            WHEN ((e.state = 'proposed'::text) AND (i.run_at > clock_timestamp())) THEN to_char((i.run_at AT TIME ZONE 'UTC'::text), '"Scheduled for "YYYY-MM-DD HH24:MI:SS" UTC."'::text)
            WHEN ((e.state = 'waiting'::text) AND (e.held_by = 'subject'::text)) THEN COALESCE((('Waiting for effect '::text || NULLIF(COALESCE(( SELECT effect.id
               FROM oncebox.effect
              WHERE ((effect.subject = e.subject) AND effect.has_turn AND (effect.finished_at IS NULL))), ( SELECT min(effect.id) AS min
               FROM oncebox.effect
              WHERE ((effect.subject = e.subject) AND (effect.finished_at IS NULL)))), e.id)) || ', which has the same subject.'::text), 'Its turn has come.'::text)
            WHEN ((e.state <> 'waiting'::text) AND ( SELECT bool_and((k.name = ANY (dispatcher.hung))) AS bool_and
               FROM oncebox.dispatcher
              WHERE ((k.name = ANY (dispatcher.kinds)) AND (dispatcher.seen_at > (clock_timestamp() - '00:00:30'::interval))))) THEN format('Every slot of %s is taken by a call that hangs. Restart its dispatchers.'::text, k.name)
            WHEN ((e.state <> 'waiting'::text) AND ( SELECT (breaker.open_until IS NOT NULL)
               FROM oncebox.breaker
              WHERE (breaker.name = concat(((chr(31) || NULLIF(e.tenant, ''::text)) || chr(31)), k.breaker)))) THEN format('The provider is failing, so the breaker %s lets only probes through.'::text, k.breaker)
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
        CASE
            WHEN ((e.state = 'failed'::text) AND k.may_correct) THEN oncebox.is_open_refusal(e.id)
            ELSE (e.correctable AND (i.replacements < 5) AND (e.ask IS NULL))
        END AS correctable,
    (i.run ->> 'conversation'::text) AS conversation,
    NULLIF(e.tenant, ''::text) AS tenant,
    e.reference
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
    effect_detail.correctable,
    effect_detail.conversation,
    effect_detail.tenant,
    effect_detail.reference
   FROM oncebox.effect_detail
  WHERE (( SELECT has_table_privilege(('oncebox.effect'::regclass)::oid, 'SELECT'::text) AS has_table_privilege) OR (effect_detail.kind = ANY (ARRAY( SELECT kind.name
           FROM oncebox.kind
          WHERE (oncebox.tenants_for(kind.name) IS NULL)))) OR ((effect_detail.kind, effect_detail.tenant) IN ( SELECT kind.name,
            unnest(oncebox.tenants_for(kind.name)) AS unnest
           FROM oncebox.kind)));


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
    payload_digest bytea,
    run_tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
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


CREATE TABLE oncebox.role_grant (
    role name NOT NULL,
    kind text,
    tenant text,
    settles boolean DEFAULT false NOT NULL
);


CREATE VIEW oncebox.kind_grant AS
 SELECT to_regrole(quote_ident((role_grant.role)::text)) AS role,
    role_grant.kind
   FROM oncebox.role_grant
  WHERE (role_grant.tenant IS NULL);


CREATE TABLE oncebox.kind_history (
    id bigint NOT NULL,
    kind text,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    event text NOT NULL,
    actor text NOT NULL,
    reason text,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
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
    (k.paused_by IS NOT NULL) AS paused,
    k.several,
    k.may_correct,
    k.per_tenant,
    oncebox.tenants_for(k.name) AS tenants
   FROM (oncebox.kind k
     JOIN oncebox.kind_version v ON (((v.kind = k.name) AND (v.version = k.version))))
  WHERE ((NOT k.removed) AND oncebox.may_use(k.name));


CREATE TABLE oncebox.likeness (
    effect_id bigint NOT NULL,
    digest bytea NOT NULL
);


CREATE TABLE oncebox.lineage (
    is_only boolean DEFAULT true NOT NULL,
    identity text,
    quiet_since timestamp with time zone NOT NULL,
    CONSTRAINT lineage_is_only_check CHECK (is_only)
);


CREATE TABLE oncebox.loose_end (
    id bigint NOT NULL,
    effect_id bigint NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    task text NOT NULL,
    attempt integer,
    due_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT loose_end_task_check CHECK ((task = ANY (ARRAY['wake'::text, 'notify'::text, 'undo'::text])))
);


ALTER TABLE oncebox.loose_end ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.loose_end_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.lost_claim (
    kind text NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    since timestamp with time zone NOT NULL,
    generation integer,
    catalog_version integer,
    account text,
    is_harmless boolean NOT NULL,
    rewind bigint NOT NULL
);


CREATE TABLE oncebox.mcp_server (
    name text NOT NULL,
    definition json NOT NULL
);


CREATE VIEW oncebox.own_breaker AS
 SELECT breaker.name,
    breaker.failures,
    breaker.openings,
    breaker.open_until,
    breaker.probe_effect,
    breaker.probe_lease,
    breaker.tenant
   FROM oncebox.breaker
  WHERE oncebox.is_own(breaker.tenant)
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_decision AS
 SELECT decision.key,
    decision.name,
    decision.created_at,
    decision.recorded_by,
    decision.run,
    decision.effect_ids,
    decision.tenant
   FROM oncebox.decision
  WHERE oncebox.is_own(decision.tenant)
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_effect AS
 SELECT effect.id,
    effect.due_at,
    effect.state_since,
    effect.finished_at,
    effect.gated_at,
    effect.waiting_since,
    effect.waits_for,
    effect.reversed_by,
    effect.doubt_since,
    effect.lease_id,
    effect.retried_for,
    effect.tries,
    effect.attempt,
    effect.revision,
    effect.generation,
    effect.catalog_version,
    effect.reached,
    effect.correctable,
    effect.possible_duplicate,
    effect.erased,
    effect.has_turn,
    effect.kind,
    effect.subject,
    effect.follows_key,
    effect.state,
    effect.reason,
    effect.provider_key,
    effect.correction,
    effect.facts,
    effect.results,
    effect.verdict,
    effect.approvals,
    effect.progress,
    effect.late_confirmation,
    effect.reply,
    effect.result,
    effect.bytes,
    effect.held_by,
    effect.alive_until,
    effect.masks,
    effect.tenant,
    effect.account,
    effect.was_accepted,
    effect.reference,
    effect.ask
   FROM oncebox.effect
  WHERE oncebox.is_own(effect.tenant)
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_effect_detail AS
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
    effect_detail.correctable,
    effect_detail.conversation,
    effect_detail.tenant,
    effect_detail.reference
   FROM oncebox.effect_detail
  WHERE oncebox.is_own(effect_detail.tenant);


CREATE VIEW oncebox.own_history AS
 SELECT history.id,
    history.effect_id,
    history.at,
    history.revision,
    history.attempt,
    history.event,
    history.state,
    history.actor,
    history.run_id,
    history.reason,
    history.detail,
    history.payload_digest,
    history.run_tenant
   FROM oncebox.history
  WHERE (EXISTS ( SELECT
           FROM oncebox.own_effect
          WHERE (own_effect.id = history.effect_id)))
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_intent AS
 SELECT intent.id,
    intent.transaction_id,
    intent.created_at,
    intent.run_at,
    intent.replacements,
    intent.idempotency_key,
    intent.kind,
    intent.event_key,
    intent.recorded_by,
    intent.payload,
    intent.digests,
    intent.run,
    intent.tenant
   FROM oncebox.intent
  WHERE oncebox.is_own(intent.tenant)
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_kind AS
 SELECT kind.name,
    kind.version,
    kind.one_per,
    kind.may_differ,
    kind.followed_on,
    kind.has_subject,
    kind.limits,
    kind.breaker,
    kind.removed,
    kind.paused_by,
    kind.pause_reason,
    kind.several,
    kind.may_correct,
    kind.per_tenant
   FROM oncebox.kind
  WHERE kind.per_tenant
 OFFSET 0;


CREATE VIEW oncebox.own_kind_history AS
 SELECT kind_history.id,
    kind_history.kind,
    kind_history.at,
    kind_history.event,
    kind_history.actor,
    kind_history.reason,
    kind_history.tenant
   FROM oncebox.kind_history
  WHERE oncebox.is_own(kind_history.tenant)
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_likeness AS
 SELECT likeness.effect_id,
    likeness.digest
   FROM oncebox.likeness
  WHERE (EXISTS ( SELECT
           FROM oncebox.own_effect
          WHERE (own_effect.id = likeness.effect_id)))
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_loose_end AS
 SELECT loose_end.id,
    loose_end.effect_id,
    loose_end.kind,
    loose_end.state,
    loose_end.task,
    loose_end.attempt,
    loose_end.due_at
   FROM oncebox.loose_end
  WHERE (EXISTS ( SELECT
           FROM oncebox.own_effect
          WHERE (own_effect.id = loose_end.effect_id)))
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_lost_claim AS
 SELECT lost_claim.kind,
    lost_claim.key,
    lost_claim.tenant,
    lost_claim.since,
    lost_claim.generation,
    lost_claim.catalog_version,
    lost_claim.account,
    lost_claim.is_harmless,
    lost_claim.rewind
   FROM oncebox.lost_claim
  WHERE oncebox.is_own(lost_claim.tenant)
  WITH CASCADED CHECK OPTION;


CREATE VIEW oncebox.own_report AS
 SELECT report.digest,
    report.at,
    report.kind,
    report.tenant,
    report.reference,
    report.provider_key,
    report.outcome,
    report.result,
    report.reason,
    report.actor,
    report.look_at,
    report.flag,
    report.effect_id
   FROM oncebox.report
  WHERE oncebox.is_own(report.tenant)
  WITH CASCADED CHECK OPTION;


CREATE TABLE oncebox.run_note (
    id bigint NOT NULL,
    run_id text NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    actor text NOT NULL,
    note jsonb NOT NULL,
    digest bytea NOT NULL,
    is_counted boolean DEFAULT false NOT NULL,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);


CREATE VIEW oncebox.own_run_note AS
 SELECT run_note.id,
    run_note.run_id,
    run_note.at,
    run_note.actor,
    run_note.note,
    run_note.digest,
    run_note.is_counted,
    run_note.tenant
   FROM oncebox.run_note
  WHERE oncebox.is_own(run_note.tenant)
  WITH CASCADED CHECK OPTION;


CREATE TABLE oncebox.spending (
    effect_id bigint NOT NULL,
    budget text NOT NULL,
    scope text NOT NULL,
    amount numeric NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT spending_amount_check CHECK ((amount >= (0)::numeric))
);


CREATE VIEW oncebox.own_spending AS
 SELECT spending.effect_id,
    spending.budget,
    spending.scope,
    spending.amount,
    spending.at
   FROM oncebox.spending
  WHERE (EXISTS ( SELECT
           FROM oncebox.own_effect
          WHERE (own_effect.id = spending.effect_id)))
  WITH CASCADED CHECK OPTION;


CREATE TABLE oncebox.tenant_tally (
    tenant text NOT NULL COLLATE pg_catalog."C",
    span integer NOT NULL,
    at timestamp with time zone NOT NULL,
    counts jsonb NOT NULL
)
WITH (fillfactor='70');


CREATE VIEW oncebox.own_tally AS
 SELECT spans.span,
        CASE spans.span
            WHEN 0 THEN '1970-01-01 00:00:00+00'::timestamp with time zone
            ELSE t.at
        END AS at,
    split_part(each.key, ' '::text, 1) AS measure,
    substr(each.key, (strpos(each.key, ' '::text) + 1)) AS label,
    (each.value)::numeric AS value
   FROM (( VALUES (60,60), (3600,3600), (0,3600)) spans(span, stored)
     JOIN oncebox.tenant_tally t ON ((t.span = spans.stored))),
    LATERAL jsonb_each(t.counts) each(key, value)
  WHERE oncebox.is_own(t.tenant);


CREATE VIEW oncebox.own_tenant_pause AS
 SELECT tenant_pause.tenant,
    tenant_pause.kind,
    tenant_pause.paused_by,
    tenant_pause.reason
   FROM oncebox.tenant_pause
  WHERE oncebox.is_own(tenant_pause.tenant)
  WITH CASCADED CHECK OPTION;


CREATE TABLE oncebox.term (
    hash bigint NOT NULL,
    effect_id bigint NOT NULL
);


CREATE VIEW oncebox.own_term AS
 SELECT term.hash,
    term.effect_id
   FROM oncebox.term
  WHERE (EXISTS ( SELECT
           FROM oncebox.own_effect
          WHERE (own_effect.id = term.effect_id)))
  WITH CASCADED CHECK OPTION;


CREATE TABLE oncebox.undo_request (
    event_key text NOT NULL COLLATE pg_catalog."C",
    actor text NOT NULL,
    reason text,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);


CREATE VIEW oncebox.own_undo_request AS
 SELECT undo_request.event_key,
    undo_request.actor,
    undo_request.reason,
    undo_request.tenant
   FROM oncebox.undo_request
  WHERE oncebox.is_own(undo_request.tenant)
  WITH CASCADED CHECK OPTION;


CREATE TABLE oncebox.rate (
    name text NOT NULL,
    tokens double precision NOT NULL,
    at timestamp with time zone NOT NULL
)
WITH (fillfactor='10');


ALTER TABLE oncebox.rewind ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.rewind_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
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
    limits jsonb,
    CONSTRAINT session_check CHECK (((token_digest IS NULL) = ((actor IS NOT NULL) AND (roles IS NOT NULL))))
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


CREATE TABLE oncebox.term_cursor (
    is_only boolean DEFAULT true NOT NULL,
    fields jsonb DEFAULT '{}'::jsonb NOT NULL,
    upto bigint DEFAULT 0 NOT NULL,
    CONSTRAINT term_cursor_is_only_check CHECK (is_only)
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
    tenants text[],
    CONSTRAINT token_check CHECK (((tenants IS NOT NULL) = starts_with(digest, 'limited:'::text))),
    CONSTRAINT token_roles_check CHECK (((roles <> '{}'::text[]) AND (roles <@ '{agent,approver,operator,viewer,reporter,delegate}'::text[])))
);


CREATE TABLE oncebox.undo (
    event_key text COLLATE pg_catalog."C",
    actor text,
    reason text,
    tenant text DEFAULT ''::text COLLATE pg_catalog."C"
)
INHERITS (oncebox.undo_request);


CREATE TABLE oncebox.witness (
    name text NOT NULL,
    beat bigint DEFAULT 0 NOT NULL,
    at timestamp with time zone,
    joined_at timestamp with time zone,
    saw_upto timestamp with time zone,
    owes boolean DEFAULT false NOT NULL,
    told_of bigint
)
WITH (fillfactor='20');


CREATE TABLE public.suppliers (
    id text,
    active boolean,
    price numeric
);


INSERT INTO oncebox.alembic_version VALUES ('0011');


INSERT INTO oncebox.answered_call VALUES (3, '\xa1a13f5d35bc22d29a9a4d24b531a9abebd78003d7cf6826036e15181e48f2ed', 'c1bbf577-aa1d-498e-9e24-24eba8205af2', 0);
INSERT INTO oncebox.answered_call VALUES (7, '\xf23bacce615e02d0892874a12a107054aebb9e090d0e638b03545af7ec00a147', 'c1bbf577-aa1d-498e-9e24-24eba8205af2', 0);
INSERT INTO oncebox.answered_call VALUES (18, '\x2c0393f70fce17fb6dbf3439003003030cf88a772d51302a27319df09248b63d', '66ed77f3-b47c-459a-aff1-8bfa891d75e5', 0);
INSERT INTO oncebox.answered_call VALUES (22, '\xb05f573137c9b79dee0fc8e3e2f286c32fe4cde21631710c32e45a98f3c1c862', '66ed77f3-b47c-459a-aff1-8bfa891d75e5', 0);


INSERT INTO oncebox.catalog VALUES (1, '{"namespace":"released","limits":{},"plain":[],"kinds":{"charge":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"]},"refund":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d"},"text":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d"},"receipt":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d"},"order":{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"}}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d"},"numbered":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"several":5,"may_correct":true},"corrected":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"may_correct":true},"single":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"]},"line":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"one_per":["charge"],"several":2},"keyed_row":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"order":"{{ key }}"}},"fill_defaults":false,"may_differ":["note"]}}}', '2026-12-30 04:22:23.038571+00', 'test');


INSERT INTO oncebox.decision VALUES ('erased', 'default', '2026-12-30 04:22:26.232231+00', 'role:postgres', NULL, '{33}', '');


INSERT INTO oncebox.dispatcher VALUES ('host:4919:5589', '{charge,refund,text,receipt,order,numbered,corrected,single,line,keyed_row}', '2026-12-30 04:22:25.01221+00', '{}', '0.2.0', 2, '{}');


INSERT INTO oncebox.effect VALUES (1, '2026-12-30 04:22:25.160618+00', '2026-12-30 04:22:25.160619+00', '2026-12-30 04:22:25.160619+00', NULL, '2026-12-30 04:22:23.245486+00', NULL, NULL, NULL, NULL, 0.10853088099997876, 1, 1, 1, 0, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'done', NULL, '001432a9-02b2-5d8a-8bd5-afaa5e6114d0', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 1}, "status": 200}', '{"id": 1}', 133, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (3, '2026-12-30 04:22:25.548557+00', '2026-12-30 04:22:25.548558+00', '2026-12-30 04:22:25.548559+00', NULL, '2026-12-30 04:22:25.522365+00', NULL, NULL, NULL, NULL, 0.012542056000029334, 1, 2, 2, 1, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'done', NULL, '72b13b20-eeba-5435-b622-4320d3300806', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 2}, "status": 200}', '{"id": 2}', 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (6, '2026-12-30 04:22:25.580953+00', '2026-12-30 04:22:25.580953+00', '2026-12-30 04:22:25.580954+00', NULL, '2026-12-30 04:22:25.561838+00', NULL, NULL, NULL, NULL, 0.013144655999894894, 1, 1, 1, 0, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'done', NULL, '75f64f3b-9be1-5f7a-b281-684f0ba5801b', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 3}, "status": 200}', '{"id": 3}', 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (7, '2026-12-30 04:22:25.635543+00', '2026-12-30 04:22:25.635544+00', '2026-12-30 04:22:25.635544+00', NULL, '2026-12-30 04:22:25.6199+00', NULL, NULL, NULL, NULL, 0.00864539099995909, 1, 2, 2, 1, 1, true, false, false, false, false, 'corrected', NULL, NULL, 'done', NULL, '0f43472d-0c16-520a-8f00-4d022f0b41f0', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 4}, "status": 200}', '{"id": 4}', 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (9, '2026-12-30 04:22:25.676593+00', '2026-12-30 04:22:25.676594+00', '2026-12-30 04:22:25.676594+00', NULL, '2026-12-30 04:22:25.642873+00', NULL, NULL, NULL, NULL, 0.02846465600009651, 1, 1, 1, 0, 1, true, false, false, false, false, 'single', NULL, NULL, 'done', NULL, 'a07fac16-09b9-5f06-9d09-c600058b874a', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 5}, "status": 200}', '{"id": 5}', 90, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (11, '2026-12-30 04:22:25.730973+00', '2026-12-30 04:22:25.730973+00', '2026-12-30 04:22:25.730974+00', NULL, '2026-12-30 04:22:25.702899+00', NULL, NULL, NULL, NULL, 0.006495964000009735, 1, 1, 1, 0, 1, true, false, false, false, false, 'line', NULL, NULL, 'done', NULL, '3350f938-cad3-5c60-be19-3ad7f2d58fa6', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 6}, "status": 200}', '{"id": 6}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (13, '2026-12-30 04:22:25.756827+00', '2026-12-30 04:22:25.756828+00', '2026-12-30 04:22:25.756829+00', NULL, '2026-12-30 04:22:25.739618+00', NULL, NULL, NULL, NULL, 0.009043570000017098, 1, 1, 1, 0, 1, true, false, false, false, false, 'line', NULL, NULL, 'done', NULL, '4ce786ea-28c1-5096-a3fb-4df535311291', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 7}, "status": 200}', '{"id": 7}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (14, '2026-12-30 04:22:25.780916+00', '2026-12-30 04:22:25.780916+00', '2026-12-30 04:22:25.780917+00', NULL, '2026-12-30 04:22:25.767162+00', NULL, NULL, NULL, NULL, 0.008812742000031903, 1, 1, 1, 0, 1, true, false, false, false, false, 'line', NULL, NULL, 'done', NULL, 'ab8e02ed-5932-59d1-8256-b37f8b698e70', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 8}, "status": 200}', '{"id": 8}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (15, '2026-12-30 04:22:25.81734+00', '2026-12-30 04:22:25.817341+00', '2026-12-30 04:22:25.817341+00', NULL, '2026-12-30 04:22:25.784709+00', NULL, NULL, NULL, NULL, 0.017357532999994874, 1, 1, 1, 0, 1, true, false, false, false, false, 'keyed_row', NULL, NULL, 'done', NULL, '614322db-450f-5fc4-8ce5-59ba511fce33', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 9}, "status": 200}', '{"id": 9}', 61, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (16, '2026-12-30 04:22:25.847609+00', '2026-12-30 04:22:25.84761+00', '2026-12-30 04:22:25.84761+00', NULL, '2026-12-30 04:22:25.828056+00', NULL, NULL, NULL, NULL, 0.011576180000020031, 1, 1, 1, 0, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'done', 'Erased by user:operator.', 'f3cf5edc-5bdf-5d91-80d0-9b0e6560a5a7', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 135, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (28, '2026-12-30 04:22:26.00769+00', '2026-12-30 04:22:26.007691+00', '2026-12-30 04:22:26.007691+00', NULL, '2026-12-30 04:22:25.993536+00', NULL, NULL, NULL, NULL, 0.009134865999953945, 1, 1, 1, 0, 1, true, false, false, true, false, 'line', NULL, NULL, 'done', 'Erased by user:operator.', '5f41ee48-ef46-5d25-a14f-72e69282fb11', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (18, '2026-12-30 04:22:25.891099+00', '2026-12-30 04:22:25.8911+00', '2026-12-30 04:22:25.891101+00', NULL, '2026-12-30 04:22:25.877707+00', NULL, NULL, NULL, NULL, 0.005783600000086153, 1, 2, 2, 1, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'done', 'Erased by user:operator.', '4d69938d-0ac4-539b-8075-fe07c1466775', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 118, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (21, '2026-12-30 04:22:25.913328+00', '2026-12-30 04:22:25.913328+00', '2026-12-30 04:22:25.913329+00', NULL, '2026-12-30 04:22:25.899544+00', NULL, NULL, NULL, NULL, 0.005859057999941797, 1, 1, 1, 0, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'done', 'Erased by user:operator.', 'fa484806-afbc-5d86-a580-b8b39e5ec4db', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 118, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (22, '2026-12-30 04:22:25.950604+00', '2026-12-30 04:22:25.950604+00', '2026-12-30 04:22:25.950605+00', NULL, '2026-12-30 04:22:25.933703+00', NULL, NULL, NULL, NULL, 0.006469615000014528, 1, 2, 2, 1, 1, true, false, false, true, false, 'corrected', NULL, NULL, 'done', 'Erased by user:operator.', '00f3da23-1c15-51c1-955e-9d5a0b5ceb57', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 118, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (24, '2026-12-30 04:22:25.964864+00', '2026-12-30 04:22:25.964864+00', '2026-12-30 04:22:25.964865+00', NULL, '2026-12-30 04:22:25.956437+00', NULL, NULL, NULL, NULL, 0.005377886000019316, 1, 1, 1, 0, 1, true, false, false, true, false, 'single', NULL, NULL, 'done', 'Erased by user:operator.', '14d6f63f-7482-510c-9a21-be0bb65124ab', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 92, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (26, '2026-12-30 04:22:25.986772+00', '2026-12-30 04:22:25.986773+00', '2026-12-30 04:22:25.986773+00', NULL, '2026-12-30 04:22:25.976462+00', NULL, NULL, NULL, NULL, 0.005285087000061139, 1, 1, 1, 0, 1, true, false, false, true, false, 'line', NULL, NULL, 'done', 'Erased by user:operator.', '12208053-1401-5f38-8852-58d55b7725c8', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (29, '2026-12-30 04:22:26.031504+00', '2026-12-30 04:22:26.031505+00', '2026-12-30 04:22:26.031505+00', NULL, '2026-12-30 04:22:26.011794+00', NULL, NULL, NULL, NULL, 0.008450739999943835, 1, 1, 1, 0, 1, true, false, false, true, false, 'line', NULL, NULL, 'done', 'Erased by user:operator.', '78ebc790-bf9a-501a-a606-653c7b02453e', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (30, '2026-12-30 04:22:26.053797+00', '2026-12-30 04:22:26.053798+00', '2026-12-30 04:22:26.053799+00', NULL, '2026-12-30 04:22:26.037381+00', NULL, NULL, NULL, NULL, 0.010819135000019742, 1, 1, 1, 0, 1, true, false, false, true, false, 'keyed_row', NULL, NULL, 'done', 'Erased by user:operator.', '3dadc5da-b53d-595b-861d-5593a24f8747', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 63, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (31, '2026-12-30 04:22:26.186134+00', '2026-12-30 04:22:26.186135+00', '2026-12-30 04:22:26.186136+00', NULL, '2026-12-30 04:22:26.149121+00', NULL, NULL, NULL, NULL, 0.029992651999918962, 1, 1, 1, 0, 1, true, false, false, false, false, 'charge', NULL, NULL, 'done', NULL, '1c40ea1c-a3ff-57ee-a0d1-f14e8e675249', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 19}, "status": 200}', '{"id": 19}', 103, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (33, '2026-12-30 04:22:26.26017+00', '2026-12-30 04:22:26.260171+00', '2026-12-30 04:22:26.260172+00', NULL, '2026-12-30 04:22:26.234315+00', NULL, NULL, NULL, NULL, 0.01038928900004521, 1, 1, 1, 0, 1, true, false, false, true, false, 'charge', NULL, NULL, 'done', 'Erased by user:operator: The customer asked.', '7ef060a0-6e3d-50dc-b536-95bea9a6f75b', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 74, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (34, '2026-12-30 04:22:26.335434+00', '2026-12-30 04:22:26.335434+00', '2026-12-30 04:22:26.335435+00', NULL, '2026-12-30 04:22:26.323102+00', NULL, NULL, NULL, NULL, 0.008318183000028512, 1, 1, 1, 0, 1, true, false, false, false, false, 'refund', NULL, NULL, 'failed', 'The provider answered 402.', '5a070db1-ac99-5cbc-8200-b5d3aa0b06d3', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 402}', NULL, 17, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (35, '2026-12-30 04:22:26.358154+00', '2026-12-30 04:22:26.358154+00', NULL, NULL, '2026-12-30 04:22:26.344923+00', NULL, NULL, '2026-12-30 04:22:26.353531+00', NULL, 0.00961963999998261, 1, 1, 1, 0, 1, true, false, false, false, false, 'text', NULL, NULL, 'in_doubt', 'The provider answered 500. It may have happened, and a repeat is not safe.', '9372d353-7d2b-5102-8b5e-c7474d86811d', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 500}', NULL, 2, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (36, '2026-12-30 04:22:26.407882+00', '2026-12-30 04:22:26.407882+00', '2026-12-30 04:22:26.407883+00', '2026-12-30 04:22:26.407883+00', '2026-12-30 04:22:26.367793+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, true, false, false, false, 'order', NULL, NULL, 'rejected', 'No active supplier SUP-0.', NULL, NULL, '{"supplier": null}', '{}', '{"rule": null, "decision": "reject"}', NULL, NULL, NULL, NULL, NULL, 36, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (37, '2026-12-30 04:22:26.46412+00', '2026-12-30 04:22:26.464121+00', '2026-12-30 04:22:26.464121+00', '2026-12-30 04:22:26.439161+00', '2026-12-30 04:22:26.420126+00', NULL, NULL, NULL, NULL, 0.017911258000026464, 1, 1, 1, 0, 1, true, false, false, false, false, 'order', NULL, NULL, 'done', NULL, '0a4061e0-8366-5f2c-94d6-d8a306c077b0', NULL, '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"rule": "small", "budgets": [{"left": 2000, "name": "purchasing", "amount": 50}], "decision": "allow"}', NULL, NULL, NULL, '{"body": {"id": 21}, "status": 200}', '{"id": 21}', 38, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (38, '2026-12-30 04:22:26.807908+00', '2026-12-30 04:22:26.807909+00', '2026-12-30 04:22:26.80791+00', '2026-12-30 04:22:26.797448+00', '2026-12-30 04:22:26.472017+00', NULL, NULL, NULL, NULL, 0.0064543020000655815, 1, 1, 3, 0, 1, true, false, false, false, false, 'order', NULL, NULL, 'done', NULL, 'ac3c93a5-d148-5ddd-a807-138efcb0f03d', '{"quantity": 900, "supplier": "SUP-42"}', '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 900}], "request": "c7ea26c6b25ab102dd85614c59ac78035e727cca77a584519f70d45dffb5c2e5", "decision": "review", "approvals": 2, "approvers": []}', '[{"at": "2026-12-30T04:22:26.548990Z", "by": "user:first", "reason": null}, {"at": "2026-12-30T04:22:26.603164Z", "by": "user:second", "reason": "Stock is short"}]', NULL, NULL, '{"body": {"id": 22}, "status": 200}', '{"id": 22}', 40, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (40, '2026-12-30 04:22:28.933445+00', '2026-12-30 04:22:26.933446+00', NULL, NULL, '2026-12-30 04:22:26.920982+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, false, false, false, false, 'receipt', NULL, NULL, 'waiting', 'Waiting for charge, which is not recorded for this event.', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 53, 'aae907e3e56d226de0e626d2', NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (41, '2026-12-30 04:22:26.979991+00', '2026-12-30 04:22:26.979992+00', '2026-12-30 04:22:26.979992+00', NULL, '2099-01-01 00:00:00+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'charge', NULL, NULL, 'cancelled', 'Cancelled by user:operator.', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 13, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (42, '2026-12-30 04:22:27.81218+00', '2026-12-30 04:22:27.049203+00', NULL, NULL, '2026-12-30 04:22:26.994042+00', NULL, NULL, '2026-12-30 04:22:27.006725+00', NULL, 0.8129856330468024, 1, 1, 1, 0, 1, true, false, false, false, false, 'refund', NULL, NULL, 'ready', 'The provider answered 503. Next try after 763ms.', '60b4f9bf-9006-5a30-a418-5b9604f5502a', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 23}, "status": 503}', NULL, 16, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (43, '2026-12-30 04:22:29.071567+00', '2026-12-30 04:22:27.071567+00', NULL, NULL, '2026-12-30 04:22:27.064723+00', NULL, NULL, NULL, 4914346728188470002, 0, 1, 1, 1, 0, 1, false, false, false, false, false, 'charge', NULL, NULL, 'running', NULL, '5be22086-ac06-5571-b60a-621b03831258', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 74, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (44, '2026-12-30 04:22:27.116417+00', '2026-12-30 04:22:27.116497+00', NULL, NULL, '2026-12-30 04:22:27.116417+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'charge', NULL, NULL, 'proposed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 74, NULL, NULL, NULL, '', NULL, false, NULL, NULL);
INSERT INTO oncebox.effect VALUES (39, '2026-12-30 04:22:26.901408+00', '2026-12-30 04:22:26.85407+00', NULL, '2026-12-30 04:22:26.854071+00', '2026-12-30 04:22:26.83894+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, false, false, false, false, 'order', NULL, NULL, 'awaiting_approval', 'Approved by user:first. It needs 1 more.', NULL, NULL, '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"over": [], "rule": "large", "budgets": [{"left": 1050, "name": "purchasing", "amount": 700}], "request": "bcef2338da47047730a39ae667c18855a0a2bbd1d46b1f4f42a2cd0bc86fb22e", "decision": "review", "approvals": 2, "approvers": []}', '[{"at": "2026-12-30T04:22:26.895946Z", "by": "user:first", "reason": null}]', NULL, NULL, NULL, NULL, 39, NULL, NULL, NULL, '', NULL, false, NULL, NULL);


INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (1, 1, '2026-12-30 04:22:23.245526+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x74450923531674cc2c3b5f072284b63b418fa3ead0c9e930bb878b3d071c4a05', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (2, 1, '2026-12-30 04:22:25.143577+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (3, 1, '2026-12-30 04:22:25.161089+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (4, 3, '2026-12-30 04:22:25.466517+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa36966171af5c600c3cda16c58ad9ea2a8110956912c9f8482bd9d9b2db9e48c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (5, 3, '2026-12-30 04:22:25.488298+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (6, 3, '2026-12-30 04:22:25.499269+00', 1, 1, 'refused', 'failed', 'host:4919:5589', NULL, 'The provider answered 422.', '{"reply": {"body": {"id": null}, "status": 422}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (7, 3, '2026-12-30 04:22:25.526057+00', 2, 1, 'replaced', 'proposed', 'role:postgres', NULL, NULL, '{"run": {"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}, "reply": {"body": {"id": null}, "status": 422}, "changed": {"cents": 200}, "refusal": "The provider answered 422.", "transaction": "746", "previous_run": {"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}, "previous_payload": {"cents": 9000, "charge": "ch_2"}}', '\xb18c8b509a6152ecf1b0a0253a505960bd80916081132d77116b776a639c8b47', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (8, 3, '2026-12-30 04:22:25.542199+00', 2, 2, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (9, 3, '2026-12-30 04:22:25.548777+00', 2, 2, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (10, 6, '2026-12-30 04:22:25.561848+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x98015f03cb39cf7ad1ae143c69739749cfede2c187746d510e3f228eaa10221c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (11, 6, '2026-12-30 04:22:25.57289+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (12, 6, '2026-12-30 04:22:25.581409+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (13, 7, '2026-12-30 04:22:25.590755+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x9fc177d10c0ce9b6e660e7aab90289a505086c7ab674651144b67fa48c3d94a9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (14, 7, '2026-12-30 04:22:25.601665+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (15, 7, '2026-12-30 04:22:25.608871+00', 1, 1, 'refused', 'failed', 'host:4919:5589', NULL, 'The provider answered 422.', '{"reply": {"body": {"id": null}, "status": 422}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (16, 7, '2026-12-30 04:22:25.620838+00', 2, 1, 'replaced', 'proposed', 'role:postgres', NULL, NULL, '{"run": {"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}, "reply": {"body": {"id": null}, "status": 422}, "changed": {"cents": 400, "charge": "ch_3"}, "refusal": "The provider answered 422.", "transaction": "758", "previous_run": {"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}, "previous_payload": {"cents": 9000, "charge": "ch_typo"}}', '\xf295ba4e8a939907ed6bb3e79cf224e88ae09cf1993a685a28bcfdaa1f58c306', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (17, 7, '2026-12-30 04:22:25.629776+00', 2, 2, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (18, 7, '2026-12-30 04:22:25.635693+00', 2, 2, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (19, 9, '2026-12-30 04:22:25.642879+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb8706e67d766d14943e4716c917c3e02eab84ab891e6bb3fe2f84587f602beda', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (20, 9, '2026-12-30 04:22:25.666685+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (21, 9, '2026-12-30 04:22:25.676793+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (22, 9, '2026-12-30 04:22:25.693946+00', 1, 1, 'duplicate', NULL, 'role:postgres', NULL, NULL, '{"run": {"conversation": "of MSG-kept"}, "differs": {"note": "Reworded"}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (23, 11, '2026-12-30 04:22:25.702904+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa20f15f92342dfb6cfbb04d8366d7c62454f7bde6399c626eb618b42e8731458', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (24, 11, '2026-12-30 04:22:25.726398+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (25, 11, '2026-12-30 04:22:25.731173+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (26, 13, '2026-12-30 04:22:25.739625+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x73a230dd5e952cbfdbba79af70f0ced9bba04ada43ae8f2efdc0c26c06248cb4', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (27, 13, '2026-12-30 04:22:25.74687+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (28, 13, '2026-12-30 04:22:25.75698+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (29, 14, '2026-12-30 04:22:25.767168+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xd5d72d2b7c20266271927b4699c800f71e18df75cec80af9bfd606c354a27854', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (30, 14, '2026-12-30 04:22:25.776067+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (31, 14, '2026-12-30 04:22:25.781029+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (32, 15, '2026-12-30 04:22:25.784713+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xadc2da6797b824a57ef1449ddd8214618a2cde823f2937000edc096b799b54c7', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (33, 15, '2026-12-30 04:22:25.804152+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (34, 15, '2026-12-30 04:22:25.817497+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (35, 16, '2026-12-30 04:22:25.828061+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x74450923531674cc2c3b5f072284b63b418fa3ead0c9e930bb878b3d071c4a05', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (36, 16, '2026-12-30 04:22:25.838349+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (37, 16, '2026-12-30 04:22:25.847744+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (38, 18, '2026-12-30 04:22:25.857231+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa36966171af5c600c3cda16c58ad9ea2a8110956912c9f8482bd9d9b2db9e48c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (39, 18, '2026-12-30 04:22:25.862744+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (42, 18, '2026-12-30 04:22:25.887338+00', 2, 2, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (43, 18, '2026-12-30 04:22:25.891219+00', 2, 2, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (44, 21, '2026-12-30 04:22:25.899549+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x98015f03cb39cf7ad1ae143c69739749cfede2c187746d510e3f228eaa10221c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (45, 21, '2026-12-30 04:22:25.909172+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (46, 21, '2026-12-30 04:22:25.913434+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (47, 22, '2026-12-30 04:22:25.918286+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x9fc177d10c0ce9b6e660e7aab90289a505086c7ab674651144b67fa48c3d94a9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (48, 22, '2026-12-30 04:22:25.922375+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (51, 22, '2026-12-30 04:22:25.946172+00', 2, 2, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (52, 22, '2026-12-30 04:22:25.95077+00', 2, 2, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (54, 24, '2026-12-30 04:22:25.961453+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (55, 24, '2026-12-30 04:22:25.965054+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (58, 26, '2026-12-30 04:22:25.983167+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (59, 26, '2026-12-30 04:22:25.986921+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (61, 28, '2026-12-30 04:22:26.00093+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (79, 31, '2026-12-30 04:22:26.18001+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (90, 35, '2026-12-30 04:22:26.35367+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (93, 36, '2026-12-30 04:22:26.408034+00', 1, 0, 'rejected', 'rejected', 'host:4919:5589', NULL, 'No active supplier SUP-0.', '{"facts": {"supplier": null}, "verdict": {"rule": null, "decision": "reject"}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (53, 24, '2026-12-30 04:22:25.956442+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb8706e67d766d14943e4716c917c3e02eab84ab891e6bb3fe2f84587f602beda', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (57, 26, '2026-12-30 04:22:25.976466+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa20f15f92342dfb6cfbb04d8366d7c62454f7bde6399c626eb618b42e8731458', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (60, 28, '2026-12-30 04:22:25.993542+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x73a230dd5e952cbfdbba79af70f0ced9bba04ada43ae8f2efdc0c26c06248cb4', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (63, 29, '2026-12-30 04:22:26.011799+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xd5d72d2b7c20266271927b4699c800f71e18df75cec80af9bfd606c354a27854', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (66, 30, '2026-12-30 04:22:26.037389+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xadc2da6797b824a57ef1449ddd8214618a2cde823f2937000edc096b799b54c7', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (56, 24, '2026-12-30 04:22:25.97392+00', 1, 1, 'duplicate', NULL, 'role:postgres', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (78, 31, '2026-12-30 04:22:26.149127+00', 1, 0, 'recorded', 'proposed', 'role:postgres', 'run-1', NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (81, 31, '2026-12-30 04:22:26.220759+00', 1, 1, 'duplicate', NULL, 'role:postgres', 'run-2', NULL, '{"run": {"id": "run-2"}, "differs": {"note": "Reworded."}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (82, 33, '2026-12-30 04:22:26.23432+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (86, 34, '2026-12-30 04:22:26.323107+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xe3e6b851d5f6f0dc835ff97d2d1a05276217fe3de3d0f9c29be9fe6d57e1a02d', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (89, 35, '2026-12-30 04:22:26.344928+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (92, 36, '2026-12-30 04:22:26.367798+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x37069f36dfa1754ed8244ce2761b3d61aa411fdd9f0e497685c29bedef2b665a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (94, 37, '2026-12-30 04:22:26.420132+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x6161af0d6f498ed2910493f8a25e2afee53544777aaf4713ab06c3687ce81186', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (98, 38, '2026-12-30 04:22:26.472023+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0732fa0fd0773de3465301555ec60f96d16b78b12673dda7c5383317354b8aba', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (105, 39, '2026-12-30 04:22:26.838945+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xaa03d0ea148ed6a5c50f177105a65a8cc042da3cc0f5d10d7634b867db75f443', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (108, 40, '2026-12-30 04:22:26.920988+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x1f6e02511b1c89bd72ef1acdbbe726cccdede084d735298766fb50d057da6d78', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (110, 41, '2026-12-30 04:22:26.946977+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xba0045583c6e765a5ba6d529a963e2fda41f894a79277f5f94b51f8184a3936a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (112, 42, '2026-12-30 04:22:26.994048+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x85b64d729bd44aeeee102d1e16b906ba42f894e14c871ba440bc87853f5bbea8', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (115, 43, '2026-12-30 04:22:27.064729+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (117, 44, '2026-12-30 04:22:27.116424+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (62, 28, '2026-12-30 04:22:26.00797+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (64, 29, '2026-12-30 04:22:26.026596+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (65, 29, '2026-12-30 04:22:26.031644+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (67, 30, '2026-12-30 04:22:26.047152+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (68, 30, '2026-12-30 04:22:26.053943+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (69, 16, '2026-12-30 04:22:26.14237+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (70, 28, '2026-12-30 04:22:26.142454+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (71, 18, '2026-12-30 04:22:26.142474+00', 2, 2, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (72, 21, '2026-12-30 04:22:26.142491+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (73, 22, '2026-12-30 04:22:26.142507+00', 2, 2, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (74, 24, '2026-12-30 04:22:26.142523+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (75, 26, '2026-12-30 04:22:26.142543+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (76, 29, '2026-12-30 04:22:26.142558+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (77, 30, '2026-12-30 04:22:26.142574+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (40, 18, '2026-12-30 04:22:25.866656+00', 1, 1, 'refused', 'failed', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (41, 18, '2026-12-30 04:22:25.880523+00', 2, 1, 'replaced', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb18c8b509a6152ecf1b0a0253a505960bd80916081132d77116b776a639c8b47', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (49, 22, '2026-12-30 04:22:25.926193+00', 1, 1, 'refused', 'failed', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (50, 22, '2026-12-30 04:22:25.936325+00', 2, 1, 'replaced', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xf295ba4e8a939907ed6bb3e79cf224e88ae09cf1993a685a28bcfdaa1f58c306', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (80, 31, '2026-12-30 04:22:26.186324+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (83, 33, '2026-12-30 04:22:26.252799+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (84, 33, '2026-12-30 04:22:26.260361+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (85, 33, '2026-12-30 04:22:26.319818+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator: The customer asked.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (87, 34, '2026-12-30 04:22:26.332275+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (88, 34, '2026-12-30 04:22:26.335611+00', 1, 1, 'refused', 'failed', 'host:4919:5589', NULL, 'The provider answered 402.', '{"reply": {"body": {"id": null}, "status": 402}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (91, 35, '2026-12-30 04:22:26.358284+00', 1, 1, 'unknown', 'in_doubt', 'host:4919:5589', NULL, 'The provider answered 500. It may have happened, and a repeat is not safe.', '{"reply": {"body": {"id": null}, "status": 500}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (95, 37, '2026-12-30 04:22:26.439446+00', 1, 0, 'allowed', 'ready', 'host:4919:5589', NULL, 'The rule small allows it.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"rule": "small", "budgets": [{"left": 2000, "name": "purchasing", "amount": 50}], "decision": "allow"}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (96, 37, '2026-12-30 04:22:26.456693+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (97, 37, '2026-12-30 04:22:26.464283+00', 1, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (99, 38, '2026-12-30 04:22:26.502861+00', 1, 0, 'sent_to_review', 'awaiting_approval', 'host:4919:5589', NULL, 'The rule large asks for review. It needs 2 different approvers.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 1000}], "request": "f4bdcb9b5918400ec74beaf3e259ff83bf4f8b3f9fadd2f2a4b0d73621ee7065", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (100, 38, '2026-12-30 04:22:26.561312+00', 2, 0, 'approved', 'proposed', 'user:first', NULL, 'Approved by user:first. It needs 1 more.', '{"set": {"quantity": 900}, "previous_payload": {"quantity": 1000, "supplier": "SUP-42"}}', '\x39dc73dd14b04b765c89626a8331ada18d0c3e71a378f79421be382242a8d4d9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (101, 38, '2026-12-30 04:22:26.610074+00', 3, 0, 'approved', 'proposed', 'user:second', NULL, 'Approved by user:second: Stock is short.', NULL, '\x39dc73dd14b04b765c89626a8331ada18d0c3e71a378f79421be382242a8d4d9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (102, 38, '2026-12-30 04:22:26.797611+00', 3, 0, 'allowed', 'ready', 'host:4919:5589', NULL, 'Approved by user:first and user:second, and checked again.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 900}], "request": "c7ea26c6b25ab102dd85614c59ac78035e727cca77a584519f70d45dffb5c2e5", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (103, 38, '2026-12-30 04:22:26.803406+00', 3, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (104, 38, '2026-12-30 04:22:26.808045+00', 3, 1, 'confirmed', 'done', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (106, 39, '2026-12-30 04:22:26.854218+00', 1, 0, 'sent_to_review', 'awaiting_approval', 'host:4919:5589', NULL, 'The rule large asks for review. It needs 2 different approvers.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1050, "name": "purchasing", "amount": 700}], "request": "bcef2338da47047730a39ae667c18855a0a2bbd1d46b1f4f42a2cd0bc86fb22e", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (107, 39, '2026-12-30 04:22:26.904096+00', 1, 0, 'approved', 'awaiting_approval', 'user:first', NULL, 'Approved by user:first. It needs 1 more.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (109, 40, '2026-12-30 04:22:26.933792+00', 1, 0, 'held', 'waiting', 'host:4919:5589', NULL, 'Waiting for charge, which is not recorded for this event.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (111, 41, '2026-12-30 04:22:26.981269+00', 1, 0, 'cancelled', 'cancelled', 'user:operator', NULL, 'Cancelled by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (113, 42, '2026-12-30 04:22:27.00684+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (114, 42, '2026-12-30 04:22:27.049362+00', 1, 1, 'unknown', 'ready', 'host:4919:5589', NULL, 'The provider answered 503. Next try after 763ms.', '{"reply": {"body": {"id": 23}, "status": 503}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (116, 43, '2026-12-30 04:22:27.07172+00', 1, 1, 'claimed', 'running', 'host:4919:5589', NULL, NULL, NULL, NULL, '');


INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (3, '742', '2026-12-30 04:22:25.466438+00', NULL, 1, 'MSG-kept#2', 'numbered', 'MSG-kept', 'role:postgres', '{"cents": 200, "charge": "ch_2"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (1, '736', '2026-12-30 04:22:23.244808+00', NULL, 0, 'MSG-kept', 'numbered', 'MSG-kept', 'role:postgres', '{"note": "First", "cents": 100, "charge": "ch_1"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (6, '750', '2026-12-30 04:22:25.561772+00', NULL, 0, 'MSG-kept#3', 'numbered', 'MSG-kept', 'role:postgres', '{"cents": 300, "charge": "ch_1"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (16, '782', '2026-12-30 04:22:25.82799+00', NULL, 0, 'MSG-erased', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"note": "qR4HW758ShyjJFbtEch7MR5gVLReZDqEptX/j9yzYLE=", "cents": "ohhzGnbJlgmcVdKTrpALlAOCtE3VLeYSj0qZJtQxolI=", "charge": "C1N6Wwn7KVZ/f2sBpni+o1Whsnkf6Pd/qJb7XkMDPFI="}, "spelt_out": {"note": "qR4HW758ShyjJFbtEch7MR5gVLReZDqEptX/j9yzYLE=", "cents": "ohhzGnbJlgmcVdKTrpALlAOCtE3VLeYSj0qZJtQxolI=", "charge": "C1N6Wwn7KVZ/f2sBpni+o1Whsnkf6Pd/qJb7XkMDPFI=", "currency": "IhAhw5iv/dbe0QIHM+YkZ4SQAkRpzupFIGSCTCLDL/c="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (7, '754', '2026-12-30 04:22:25.590681+00', NULL, 1, 'MSG-kept', 'corrected', 'MSG-kept', 'role:postgres', '{"cents": 400, "charge": "ch_3"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (9, '762', '2026-12-30 04:22:25.642798+00', NULL, 0, 'MSG-kept', 'single', 'MSG-kept', 'role:postgres', '{"note": "As first worded", "cents": 500, "charge": "ch_4"}', NULL, '{"conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (11, '768', '2026-12-30 04:22:25.70284+00', NULL, 0, 'MSG-kept/ch_5', 'line', 'MSG-kept', 'role:postgres', '{"cents": 1, "charge": "ch_5"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (13, '771', '2026-12-30 04:22:25.739562+00', NULL, 0, 'MSG-kept/ch_5#2', 'line', 'MSG-kept', 'role:postgres', '{"cents": 2, "charge": "ch_5"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (14, '775', '2026-12-30 04:22:25.76709+00', NULL, 0, 'MSG-kept/ch_6', 'line', 'MSG-kept', 'role:postgres', '{"cents": 1, "charge": "ch_6"}', NULL, '{"execution": "c1bbf577-aa1d-498e-9e24-24eba8205af2", "conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (15, '779', '2026-12-30 04:22:25.784657+00', NULL, 0, 'MSG-kept', 'keyed_row', 'MSG-kept', 'role:postgres', '{"cents": 1, "charge": "ch_7"}', NULL, '{"conversation": "of MSG-kept"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (28, '813', '2026-12-30 04:22:25.993482+00', NULL, 0, 'MSG-erased/ch_5#2', 'line', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "ZuN/vMvRHtS4FAR4BMV4GHwf0I1nqCxaDg8+eGWvGrQ=", "charge": "6J6eoXexmBDvkgNHGeFGd5b71Gy4X55PFacXlXw3r1w="}, "spelt_out": {"cents": "ZuN/vMvRHtS4FAR4BMV4GHwf0I1nqCxaDg8+eGWvGrQ=", "charge": "6J6eoXexmBDvkgNHGeFGd5b71Gy4X55PFacXlXw3r1w=", "currency": "KkujLxR4bHrs9VuEkTx+IPK9k7L7ojpuh8V5iH/Sn7k="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (18, '787', '2026-12-30 04:22:25.857182+00', NULL, 1, 'MSG-erased#2', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "flhOeimP6O7KpTJgFaNkivwm2YvasJbmOunK9cTgzYw=", "charge": "EY3w9OgeDq2NZ+qsw0J4yRds0+RyxADk/QAW30fBsb8="}, "spelt_out": {"cents": "flhOeimP6O7KpTJgFaNkivwm2YvasJbmOunK9cTgzYw=", "charge": "EY3w9OgeDq2NZ+qsw0J4yRds0+RyxADk/QAW30fBsb8=", "currency": "e8x+QIo4JkJ62MCHXEWK7eh2pNIFbtxkBFlUYyfTGuM="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (33, '832', '2026-12-30 04:22:26.234259+00', NULL, 0, 'erased', 'charge', 'erased', 'role:postgres', NULL, '{"payload": {"id": "u+vRxCyNj//RAKHsMiPGk05rLfs3UP9o6G5xzKB1Rs8=", "note": "g8crbMyEpDz0oBJVEa6B78Se5HEZwL46KQTgKm/lC6w=", "amount": "+4PjlnXyRyqkEGeW2L62zrUlx4J0bz6zIVinFdxI8vs="}, "correction": null}', NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (21, '795', '2026-12-30 04:22:25.899497+00', NULL, 0, 'MSG-erased#3', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "pBBdo+z0GFs2EKIN2TD4jpDOvm8i8np0x2OT9gaUzrE=", "charge": "tjwAnPT78m61/KrbsJfOCH7K5iSJSKyrebW8PHgKErs="}, "spelt_out": {"cents": "pBBdo+z0GFs2EKIN2TD4jpDOvm8i8np0x2OT9gaUzrE=", "charge": "tjwAnPT78m61/KrbsJfOCH7K5iSJSKyrebW8PHgKErs=", "currency": "nPQUGovm47zjJgcrRDt2ZLcR1smy3mXybyvg5YTKp+M="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (34, '837', '2026-12-30 04:22:26.323012+00', NULL, 0, 'failed', 'refund', 'failed', 'role:postgres', '{"amount": 19.99}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (35, '841', '2026-12-30 04:22:26.344875+00', NULL, 0, 'in_doubt', 'text', 'in_doubt', 'role:postgres', '{}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (22, '798', '2026-12-30 04:22:25.9181+00', NULL, 1, 'MSG-erased', 'corrected', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "aBSPHggBXfh/+/8+Qc3UQtKj0bshBHgRWXluwjuc1EI=", "charge": "NOptVxhGL8veDwEhWgq0V31xpZRQmj0+eyTezCbQ11M="}, "spelt_out": {"cents": "aBSPHggBXfh/+/8+Qc3UQtKj0bshBHgRWXluwjuc1EI=", "charge": "NOptVxhGL8veDwEhWgq0V31xpZRQmj0+eyTezCbQ11M=", "currency": "i1EVynrWlmJG6j9f+/kPe4hBH+v+VNNgcljHLkGI5T8="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (24, '805', '2026-12-30 04:22:25.95638+00', NULL, 0, 'MSG-erased', 'single', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"note": "39/Za+o6wIQVnptJR+CSjpzVZcvVqq0KPIsgvhJ5kl8=", "cents": "B72EtZyuw98xOp7xfnrTyEw9/VowoUmefOvQRT11sq8=", "charge": "90y2GcQAw1LBCRSh2a6upumF7o4/fUkYMt4Dg/lmAMQ="}, "spelt_out": {"note": "39/Za+o6wIQVnptJR+CSjpzVZcvVqq0KPIsgvhJ5kl8=", "cents": "B72EtZyuw98xOp7xfnrTyEw9/VowoUmefOvQRT11sq8=", "charge": "90y2GcQAw1LBCRSh2a6upumF7o4/fUkYMt4Dg/lmAMQ=", "currency": "bMHiDexefuXka+3GL2QFyXG6O3CUmhm3LjElN3KKBlM="}, "correction": null}', '{"conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (31, '825', '2026-12-30 04:22:26.149048+00', NULL, 0, 'done', 'charge', 'done', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, '{"id": "run-1", "cost": 0.04}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (36, '845', '2026-12-30 04:22:26.36773+00', NULL, 0, 'rejected/SUP-0', 'order', 'rejected', 'role:postgres', '{"quantity": 5, "supplier": "SUP-0"}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (37, '849', '2026-12-30 04:22:26.420059+00', NULL, 0, 'allowed/SUP-42', 'order', 'allowed', 'role:postgres', '{"quantity": 50, "supplier": "SUP-42"}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (38, '855', '2026-12-30 04:22:26.471955+00', NULL, 0, 'approved/SUP-42', 'order', 'approved', 'role:postgres', '{"quantity": 1000, "supplier": "SUP-42"}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (39, '866', '2026-12-30 04:22:26.838889+00', NULL, 0, 'awaiting_approval/SUP-42', 'order', 'awaiting_approval', 'role:postgres', '{"quantity": 700, "supplier": "SUP-42"}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (40, '871', '2026-12-30 04:22:26.920917+00', NULL, 0, 'running', 'receipt', 'running', 'role:postgres', '{"to": "Zoë <zoe@example.com>", "name": "Zoë & Co"}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (41, '874', '2026-12-30 04:22:26.946896+00', '2099-01-01 00:00:00+00', 0, 'cancelled', 'charge', 'cancelled', 'role:postgres', '{"amount": 5}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (42, '877', '2026-12-30 04:22:26.993985+00', NULL, 0, 'ready', 'refund', 'ready', 'role:postgres', '{"amount": 0.07}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (43, '882', '2026-12-30 04:22:27.064658+00', NULL, 0, 'running', 'charge', 'running', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (44, '885', '2026-12-30 04:22:27.116342+00', NULL, 0, 'proposed', 'charge', 'proposed', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, NULL, '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (26, '810', '2026-12-30 04:22:25.976414+00', NULL, 0, 'MSG-erased/ch_5', 'line', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "hQSznmRz2U9s22BwCAIg9SAI3rl+lzP1RxvM23Mz9ew=", "charge": "YkL/8fiAafOnGSNNMjc72VRBYnzat6QE73oEPY2DnHc="}, "spelt_out": {"cents": "hQSznmRz2U9s22BwCAIg9SAI3rl+lzP1RxvM23Mz9ew=", "charge": "YkL/8fiAafOnGSNNMjc72VRBYnzat6QE73oEPY2DnHc=", "currency": "JCfUV3qhevHcUAGpkngHidZnUjjO6m/gTzI6IaE786c="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (29, '817', '2026-12-30 04:22:26.011735+00', NULL, 0, 'MSG-erased/ch_6', 'line', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "JzPm2jSH3wx07OAklMX4e+/PNqOG5u3FHWGoe6SKCmI=", "charge": "/8EIqyr+E3zKJj4t+UxKC00sul0QcXRf+Yf3sMK7oFI="}, "spelt_out": {"cents": "JzPm2jSH3wx07OAklMX4e+/PNqOG5u3FHWGoe6SKCmI=", "charge": "/8EIqyr+E3zKJj4t+UxKC00sul0QcXRf+Yf3sMK7oFI=", "currency": "mYOPz/Gekhrlk1pSj0vPwYGCfXJW+kEV6rsHmkgaMJ0="}, "correction": null}', '{"execution": "66ed77f3-b47c-459a-aff1-8bfa891d75e5", "conversation": "of MSG-erased"}', '');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (30, '820', '2026-12-30 04:22:26.0373+00', NULL, 0, 'MSG-erased', 'keyed_row', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "FJCcfvoY6CQL2oIybzatKRa72Tb+fWkpz6oPDdu+ox8=", "charge": "3H6SwQxu4/w6gmNQlldPr7/OjsGRIGv/F08AOPBoDfw="}, "spelt_out": {"cents": "FJCcfvoY6CQL2oIybzatKRa72Tb+fWkpz6oPDdu+ox8=", "charge": "3H6SwQxu4/w6gmNQlldPr7/OjsGRIGv/F08AOPBoDfw=", "currency": "v3FtwFFfWky7ybbjpT0qNYDys+DzpesSkkRq2Y2Wyys="}, "correction": null}', '{"conversation": "of MSG-erased"}', '');


INSERT INTO oncebox.kind VALUES ('charge', 1, '{}', '{note}', '{cancelled,done,failed,rejected}', false, '{}', NULL, false, NULL, NULL, NULL, false, false);
INSERT INTO oncebox.kind VALUES ('text', 1, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false);
INSERT INTO oncebox.kind VALUES ('receipt', 1, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false);
INSERT INTO oncebox.kind VALUES ('order', 1, '{supplier}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false);
INSERT INTO oncebox.kind VALUES ('numbered', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, 5, true, false);
INSERT INTO oncebox.kind VALUES ('corrected', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, true, false);
INSERT INTO oncebox.kind VALUES ('single', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false);
INSERT INTO oncebox.kind VALUES ('line', 1, '{charge}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, 2, false, false);
INSERT INTO oncebox.kind VALUES ('keyed_row', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false);
INSERT INTO oncebox.kind VALUES ('refund', 1, '{}', '{}', '{}', false, '{}', NULL, false, 'user:operator', 'Gateway incident', NULL, false, false);


INSERT INTO oncebox.kind_history OVERRIDING SYSTEM VALUE VALUES (1, 'refund', '2026-12-30 04:22:27.040938+00', 'paused', 'user:operator', 'Gateway incident', '');


INSERT INTO oncebox.kind_version VALUES ('charge', 1, '{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"],"namespace":"released","has_dependants":true}', '87600:00:00');
INSERT INTO oncebox.kind_version VALUES ('refund', 1, '{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d","namespace":"released"}', '87600:00:00');
INSERT INTO oncebox.kind_version VALUES ('text', 1, '{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d","namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('receipt', 1, '{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d","namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('order', 1, '{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"}}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d","namespace":"released"}', '87600:00:00');
INSERT INTO oncebox.kind_version VALUES ('numbered', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"several":5,"may_correct":true,"namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('corrected', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"may_correct":true,"namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('single', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('line', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"one_per":["charge"],"several":2,"namespace":"released"}', NULL);
INSERT INTO oncebox.kind_version VALUES ('keyed_row', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"order":"{{ key }}"}},"fill_defaults":false,"may_differ":["note"],"namespace":"released"}', NULL);


INSERT INTO oncebox.lineage VALUES (true, '7724947679299724059 00000001 17011/17089', '2026-12-30 04:22:22.8446+00');


INSERT INTO oncebox.role_grant VALUES ('released_agent', 'charge', NULL, false);


INSERT INTO oncebox.run_note OVERRIDING SYSTEM VALUE VALUES (1, 'run-1', '2026-12-30 04:22:26.226165+00', 'role:postgres', '{"value": 12.5, "outcome": "paid"}', '\x428d3a298dc360998649ab102504d6a01dcf866c055fa812e79264736652ce48', true, '');


INSERT INTO oncebox.run_tally VALUES ('run-1', 29976742, '', 0.04, true);
INSERT INTO oncebox.run_tally VALUES ('run-2', 29976742, '', 0, false);


INSERT INTO oncebox.seal VALUES (1, 117, '2026-12-30 04:22:27.150446+00', '\x0000000000000001a9b4ce3e3a6c04fb071abe3e921df2576d9695b0f6f0de8c737c15a199b1658000000000000000023447c4d9ef9a3a001a4f25558195ab1c6d9695b0f6f0de8c737c15a199b165800000000000000003ce6433a125c94cdea7f8bd30daf8281a6d9695b0f6f0de8c737c15a199b165800000000000000004ef4d3ed5a4f5c4bab229e462ad7826706d9695b0f6f0de8c737c15a199b1658000000000000000053162eea23e8d4151bbc3150a2c0c1cd66d9695b0f6f0de8c737c15a199b16580000000000000000619fd94cacd15c07be24f6adbacfa2063679b8c6c40a0ea45e21feeea871b2f2c0000000000000007fc300b3bc683e8a24b7e3e288a262ee55c160842c5c3c91ec6416cafed21cbf70000000000000008142f9b3c3304b2731bc1c7fb4fc7f5a86d9695b0f6f0de8c737c15a199b1658000000000000000091bf77a12670d8eaba0796b1d8de29f426d9695b0f6f0de8c737c15a199b16580000000000000000a0013d823d3a93758f31284cf63d709596d9695b0f6f0de8c737c15a199b16580000000000000000badc7a6fc3ecf76265d58c6cf40b229b06d9695b0f6f0de8c737c15a199b16580000000000000000c87117840c03c31e6d10d0bc00fba3a266d9695b0f6f0de8c737c15a199b16580000000000000000dc8c2cd86f97ddfbc9585a584e6e0fa1f6d9695b0f6f0de8c737c15a199b16580000000000000000e41e4bc71e2d729738e807a3b6e57f6956d9695b0f6f0de8c737c15a199b16580000000000000000fd1aa9fe00cd157c782dba4bb85f4cadf679b8c6c40a0ea45e21feeea871b2f2c000000000000001076d53e3261a59fd9eec4417d8701d5dae254cb84987466c45cde1f416378de8800000000000000115599a52e05c946040d4aaf972c7cf1f56d9695b0f6f0de8c737c15a199b165800000000000000012640c715f8efd26539aa41b21ed9e3f7e6d9695b0f6f0de8c737c15a199b1658000000000000000138bcf06d182d98399e245fd9981618dd86d9695b0f6f0de8c737c15a199b165800000000000000014765d51f37bc21d8ef2ef14ee0b340ba26d9695b0f6f0de8c737c15a199b165800000000000000015ff57538629350fb7332c75bbab3718496d9695b0f6f0de8c737c15a199b1658000000000000000165938ff051c92545e93cec603a6b074f813a2cde75de83a61d703c94d5db51f4400000000000000170490bce424edb038e53f5acde0b978366d9695b0f6f0de8c737c15a199b165800000000000000018687e284dddeb539c1c1ce72c5d5b3a4c6d9695b0f6f0de8c737c15a199b165800000000000000019de764e3b34da2533e83536c145e668476d9695b0f6f0de8c737c15a199b16580000000000000001a86c4b6686029eccb52965c9cafeaa29b6d9695b0f6f0de8c737c15a199b16580000000000000001bd292b23e4e4becc594e2f3a97fefb45f6d9695b0f6f0de8c737c15a199b16580000000000000001cdd0516c73d235546fa97422b2e6924256d9695b0f6f0de8c737c15a199b16580000000000000001ddd811ba63dc5a6cd861935d7fc6d8a7b6d9695b0f6f0de8c737c15a199b16580000000000000001edf2b9a3dfc77ea1cab9cf237ebfefb276d9695b0f6f0de8c737c15a199b16580000000000000001fde1699bd11cf5d286408eaa0ced51d9a6d9695b0f6f0de8c737c15a199b165800000000000000020b8987df2c2a35cde665fd64d47f7caec6d9695b0f6f0de8c737c15a199b165800000000000000021eddf0fd0235fa10fb8a53541eedeedbb6d9695b0f6f0de8c737c15a199b165800000000000000022568c2c60bae0fea5901c6289ea811a2b6d9695b0f6f0de8c737c15a199b1658000000000000000232df047d2a4bfbd63e42d34fd65fa88256d9695b0f6f0de8c737c15a199b165800000000000000024932197d6d3cadc463423e537eaaf1cfd6d9695b0f6f0de8c737c15a199b165800000000000000025c5575c7054443511705cd7b5cf321b196d9695b0f6f0de8c737c15a199b16580000000000000002662eca4beea7ff32ae6190930a3c315ee6d9695b0f6f0de8c737c15a199b1658000000000000000279aa40a773fe7eb5de57110acff2d80d86d9695b0f6f0de8c737c15a199b1658000000000000000283460607d201b53d22f165f6321e02aa66d9695b0f6f0de8c737c15a199b165800000000000000029d40bf62ca2e3c42967a0a7dece04c2fb6d9695b0f6f0de8c737c15a199b16580000000000000002a774bc58799050efb43502ecf2b7c63386d9695b0f6f0de8c737c15a199b16580000000000000002bf0822c31efcd06720539e6ed15347d306d9695b0f6f0de8c737c15a199b16580000000000000002c1cf59fde7980b1028b0c9ea53a4f01c76d9695b0f6f0de8c737c15a199b16580000000000000002d56ea5b62b4bf758cf897b93df6d76f186d9695b0f6f0de8c737c15a199b16580000000000000002edafb29a3cccbe670fc7bec1045a331176d9695b0f6f0de8c737c15a199b16580000000000000002fd5eb4f7d34ec011e758ff213c89ec3656d9695b0f6f0de8c737c15a199b165800000000000000030977d70382978230f3e6200450e10e3046d9695b0f6f0de8c737c15a199b165800000000000000031b3c5404ebdee9f76099f770c7abb296e6d9695b0f6f0de8c737c15a199b16580000000000000003294b09d414a43e14cdbc9d1c9e79ac28a6d9695b0f6f0de8c737c15a199b165800000000000000033222983ce1721f8c3eee0ac2a8daa3cfb6d9695b0f6f0de8c737c15a199b165800000000000000034c1f7cabc0af84638cf0e1d5377f572df6d9695b0f6f0de8c737c15a199b16580000000000000003592e703b32a1e2fa584e374fccce4ccfe6d9695b0f6f0de8c737c15a199b165800000000000000036ee71a6e2a08f208f3b74209bdd1466dd6d9695b0f6f0de8c737c15a199b1658000000000000000375b28c1fd2889247be196d18a3b5294b46d9695b0f6f0de8c737c15a199b1658000000000000000381c51814fc502fd12e1efaaa4cf0b0cf16d9695b0f6f0de8c737c15a199b1658000000000000000398eedb49fd59c56567fd0755f2db567f36d9695b0f6f0de8c737c15a199b16580000000000000003a13f905e996321c7d527423340ec3997b6d9695b0f6f0de8c737c15a199b16580000000000000003bd36dc067b7372ffb2b24f421ac124eb86d9695b0f6f0de8c737c15a199b16580000000000000003c2ce34b27df1aa03ba09a69f32be377646d9695b0f6f0de8c737c15a199b16580000000000000003ddc6757c8b1055b7318adde3008b095ea6d9695b0f6f0de8c737c15a199b16580000000000000003e21b550e054276cc3869cd440c5d384356d9695b0f6f0de8c737c15a199b16580000000000000003f0742f28e04a4f748f88a1b2eb6e8de146d9695b0f6f0de8c737c15a199b165800000000000000040011f944e45196819c9e7448d26ca0bda6d9695b0f6f0de8c737c15a199b165800000000000000041c26f858b0713b460bc6a914287d2765d6d9695b0f6f0de8c737c15a199b16580000000000000004286b1824ff6e2a4e332f68e5698464c396d9695b0f6f0de8c737c15a199b16580000000000000004387b36c9260c9d124c1fb2fef8a6a88596d9695b0f6f0de8c737c15a199b165800000000000000044f02b95e10c07a97f84420f78a3df4ce36d9695b0f6f0de8c737c15a199b165800000000000000045908878e0552facf47d33e07c18ad1ac632960bffce8ee1c91a26471d388fc14b00000000000000465391d2978c12ed9649a4c8c70cedec4132960bffce8ee1c91a26471d388fc14b0000000000000047eab02d88278d902bd72fdb2e5705ddf532960bffce8ee1c91a26471d388fc14b0000000000000048b1e7ed1048fa4b9dbff5784cef519f0f32960bffce8ee1c91a26471d388fc14b0000000000000049104efe9774e438e5abdd321c45fc346d32960bffce8ee1c91a26471d388fc14b000000000000004afd33441be4fd6382a08b01e56e6594ec32960bffce8ee1c91a26471d388fc14b000000000000004bf263a991279356c68c16389c50c4594f32960bffce8ee1c91a26471d388fc14b000000000000004c50e402476346a6e012fc3b308791f84232960bffce8ee1c91a26471d388fc14b000000000000004de187e9d0cf0188228743f84a19b4039232960bffce8ee1c91a26471d388fc14b000000000000004e729d4cfb4b2b549ab239c1fa31db9e9a6d9695b0f6f0de8c737c15a199b16580000000000000004f4384adb33ced2f610aa8ba521ae75ff66d9695b0f6f0de8c737c15a199b165800000000000000050b649df0d7cdbcbc90139ab584a41f01a6d9695b0f6f0de8c737c15a199b1658000000000000000515c7d723295c1a4133a6b9e736b8c0e824ceb5fc1d241639fa2655f14d601606100000000000000522daaa908d327406ab150b33baff584076d9695b0f6f0de8c737c15a199b16580000000000000005371be8cac2ed3dd5d2a0935b2f385d4ab6d9695b0f6f0de8c737c15a199b165800000000000000054aebb97fccc7ec551eb73475f8c4249ff6d9695b0f6f0de8c737c15a199b16580000000000000005587be1a429e4a3836e7daef28f67c5d460ac9a53161d3d1fd033551fd50afa03800000000000000566d9532ebf92ef47167b8e45de31576d16d9695b0f6f0de8c737c15a199b16580000000000000005717ffe20fb59f62bffc91a296e43ed0726d9695b0f6f0de8c737c15a199b1658000000000000000580d0f64db1367a676822b055b722c52cd65d0ef4d21cd4ed1bd26c05b64a07ffb00000000000000599625c12a0b9d1aef59a8163b3f2cc6796d9695b0f6f0de8c737c15a199b16580000000000000005ad519149d3e244c2a8e15072c8e463e3a6d9695b0f6f0de8c737c15a199b16580000000000000005b273b8c24baf8862a26f83469bce986ccf10b899fa72a24cea47a58667c599360000000000000005c5cf9b021f8844ffc06f18488f74e86a16d9695b0f6f0de8c737c15a199b16580000000000000005d9bc7b61d42511fa5982203d7cf16c5b4b65009091f86509744ec516caf62cff3000000000000005e982d8db836a14e2472d132e682ac09096d9695b0f6f0de8c737c15a199b16580000000000000005f724412bbb186ef0179357f41560e073b1b327d46e6303d1fbdc6c6ff3bfbe2350000000000000060fc17517ba5992ccffb782c961f8a4e8a6d9695b0f6f0de8c737c15a199b165800000000000000061dc2430960d0f3a2f420cdc41476b07806d9695b0f6f0de8c737c15a199b1658000000000000000624ee8ae300e009cac63ae9b7681576e116d9695b0f6f0de8c737c15a199b165800000000000000063a8943415428b70e5a6d88e059b58f532d207b80cffdeb1855d4220e82629365600000000000000647891ad3954805ff93520b94c755557972db76640cae10707defd32e1f69306930000000000000065cb0d68dc4574cb394eaa7cae240f538573be1cb422c79a46eeb15c1a82f322b600000000000000662a2780695115fce31caf1355cbd462f590fbb9906228d322131fa31ab4e28fd20000000000000067eb52e90d1db2c937c48f4c8eb0b6f99d6d9695b0f6f0de8c737c15a199b1658000000000000000689348366bc2ec4ad795450233c0c69a826d9695b0f6f0de8c737c15a199b165800000000000000069dc797449ff086f7e41679add17a27da16d9695b0f6f0de8c737c15a199b16580000000000000006a672ca05b168675d636afd07878fe8d42f691516ed5a8b4387edfc81170d39cbb000000000000006bfb15fde2c7818505d97b9590cf1c7cc51c3850845bec0da13953ba838043f231000000000000006c8d5d4d6377e27e87f58ad1a8b0c0991c6d9695b0f6f0de8c737c15a199b16580000000000000006d283fe1a16b17bff6109d736122fca089104feb2bdcc283dd8dbc41fde99c298a000000000000006e0b0bd510000c9ae94b3faa2d04b113126d9695b0f6f0de8c737c15a199b16580000000000000006f6b7839076635f81770e3b25fd063753e23b19628d81f75d5167933988967867b0000000000000070d7d8942bef38d6b0353ca9486bafb1746d9695b0f6f0de8c737c15a199b165800000000000000071724419d6d1a57a4d29b8886b4b39216a6d9695b0f6f0de8c737c15a199b165800000000000000072562371f0d7c97cec990927ba71f600b8d0eb82f9a17493c2ea22eb4e6ad81e95000000000000007380eb6320a14cec21e7b0cc50462e09876d9695b0f6f0de8c737c15a199b165800000000000000074079e3ece39e51037fbe3d4239a7541336d9695b0f6f0de8c737c15a199b165800000000000000075978177051ad51b206f3ee1663416fc606d9695b0f6f0de8c737c15a199b16580', '\x71dea755e70df4703cc5b4caa7ef01cd08860fc6c1cf8d84662cf82bb3b13f95');


INSERT INTO oncebox.spending VALUES (37, 'purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', 50, '2026-12-30 04:22:26.436849+00');
INSERT INTO oncebox.spending VALUES (38, 'purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', 900, '2026-12-30 04:22:26.796296+00');


INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'peak', '', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'peak', '', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt_confirmed', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt_confirmed', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt_confirmed', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt_confirmed', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt_confirmed', 'numbered', 4);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt_confirmed', 'numbered', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'numbered', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'failed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'failed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'duplicate', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'duplicate', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'duplicate', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'reworded', 'single', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'reworded', 'single', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'reworded', 'single', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'failed', 'numbered', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'failed', 'numbered', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'numbered', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'closed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'closed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'done', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'done', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt_confirmed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt_confirmed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'opened', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'opened', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'recorded', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'recorded', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (60, '2026-12-30 04:22:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (3600, '2026-12-30 04:00:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'cost', '', 0.04);


INSERT INTO oncebox.tally_cursor VALUES (true, '{[118,9223372036854775807)}', 117, '{}');


INSERT INTO oncebox.term_cursor VALUES (true, '{}', 0);


INSERT INTO oncebox.token VALUES ('b33df3e4fbde838fa3d7c66c2f60de5cdaca28aec656ee542af9b9b08523dfbb', 'bot', '{agent}', '{charge}', '2026-12-30 04:22:23.149608+00', 'user:operator', NULL, NULL, NULL);
INSERT INTO oncebox.token VALUES ('30b877c32c2c94aa8c9cee8e26f1dac8872de8eecbbb5650f78a3437bf35d57d', 'gone', '{operator}', NULL, '2026-12-30 04:22:23.180782+00', 'user:operator', NULL, '2026-12-30 04:22:23.21283+00', NULL);


INSERT INTO oncebox.witness VALUES ('host:4919:5589', 3, '2026-12-30 04:22:26.752875+00', '2026-12-30 04:22:24.94056+00', NULL, false, NULL);


INSERT INTO public.suppliers VALUES ('SUP-42', true, 38.0);


SELECT pg_catalog.setval('oncebox.history_id_seq', 117, true);


SELECT pg_catalog.setval('oncebox.intent_id_seq', 44, true);


SELECT pg_catalog.setval('oncebox.kind_history_id_seq', 1, true);


SELECT pg_catalog.setval('oncebox.loose_end_id_seq', 1, false);


SELECT pg_catalog.setval('oncebox.rewind_id_seq', 1, false);


SELECT pg_catalog.setval('oncebox.run_note_id_seq', 1, true);


ALTER TABLE ONLY oncebox.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);


ALTER TABLE ONLY oncebox.answered_call
    ADD CONSTRAINT answered_call_pkey PRIMARY KEY (effect_id, digest, execution);


ALTER TABLE ONLY oncebox.breaker
    ADD CONSTRAINT breaker_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.catalog
    ADD CONSTRAINT catalog_pkey PRIMARY KEY (version);


ALTER TABLE ONLY oncebox.decision
    ADD CONSTRAINT decision_pkey PRIMARY KEY (key, name, tenant);


ALTER TABLE ONLY oncebox.dispatcher
    ADD CONSTRAINT dispatcher_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.effect
    ADD CONSTRAINT effect_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.handle
    ADD CONSTRAINT handle_pkey PRIMARY KEY (effect_id, generation, digest);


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


ALTER TABLE ONLY oncebox.likeness
    ADD CONSTRAINT likeness_pkey PRIMARY KEY (effect_id);


ALTER TABLE ONLY oncebox.lineage
    ADD CONSTRAINT lineage_pkey PRIMARY KEY (is_only);


ALTER TABLE ONLY oncebox.loose_end
    ADD CONSTRAINT loose_end_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.lost_claim
    ADD CONSTRAINT lost_claim_pkey PRIMARY KEY (kind, key);


ALTER TABLE ONLY oncebox.mcp_server
    ADD CONSTRAINT mcp_server_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.rate
    ADD CONSTRAINT rate_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.report
    ADD CONSTRAINT report_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.rewind
    ADD CONSTRAINT rewind_pkey PRIMARY KEY (id);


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


ALTER TABLE ONLY oncebox.tenant_pause
    ADD CONSTRAINT tenant_pause_pkey PRIMARY KEY (tenant, kind);


ALTER TABLE ONLY oncebox.tenant_tally
    ADD CONSTRAINT tenant_tally_pkey PRIMARY KEY (tenant, span, at);


ALTER TABLE ONLY oncebox.term_cursor
    ADD CONSTRAINT term_cursor_pkey PRIMARY KEY (is_only);


ALTER TABLE ONLY oncebox.term
    ADD CONSTRAINT term_pkey PRIMARY KEY (hash, effect_id);


ALTER TABLE ONLY oncebox.token
    ADD CONSTRAINT token_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.undo
    ADD CONSTRAINT undo_pkey PRIMARY KEY (event_key);


ALTER TABLE ONLY oncebox.undo_request
    ADD CONSTRAINT undo_request_pkey PRIMARY KEY (event_key, tenant);


ALTER TABLE ONLY oncebox.witness
    ADD CONSTRAINT witness_pkey PRIMARY KEY (name);


CREATE INDEX effect_accepted ON oncebox.effect USING btree (kind, state_since) WHERE (state = 'accepted'::text);


CREATE INDEX effect_exceptions ON oncebox.effect USING btree (state, id) WHERE (state = ANY (ARRAY['awaiting_approval'::text, 'in_doubt'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text]));


CREATE INDEX effect_failures ON oncebox.effect USING btree (finished_at) WHERE (state = 'failed'::text);


CREATE INDEX effect_holds ON oncebox.effect USING btree (held_by, due_at) WHERE (state = 'waiting'::text);


CREATE INDEX effect_kept ON oncebox.effect USING btree (kind, finished_at) WHERE ((finished_at IS NOT NULL) AND (NOT erased));


CREATE INDEX effect_line ON oncebox.effect USING btree (subject, id) WHERE ((subject IS NOT NULL) AND (finished_at IS NULL));


CREATE INDEX effect_possible_duplicates ON oncebox.effect USING btree (id) WHERE possible_duplicate;


CREATE INDEX effect_queue ON oncebox.effect USING btree (kind, state, due_at) WHERE (finished_at IS NULL);


CREATE INDEX effect_tenant_queue ON oncebox.effect USING btree (kind, state, tenant, due_at) WHERE ((tenant <> ''::text) AND (state <> ALL (ARRAY['done'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text])));


CREATE UNIQUE INDEX effect_turn ON oncebox.effect USING btree (subject) WHERE (has_turn AND (finished_at IS NULL));


CREATE INDEX effect_unsent ON oncebox.effect USING btree (kind, waiting_since) WHERE ((state = ANY (ARRAY['waiting'::text, 'awaiting_approval'::text, 'ready'::text])) AND (doubt_since IS NULL) AND (progress IS NULL));


CREATE INDEX handle_by_digest ON oncebox.handle USING btree (digest);


CREATE INDEX history_by_effect ON oncebox.history USING btree (effect_id);


CREATE INDEX history_of_run ON oncebox.history USING btree (run_id, run_tenant) WHERE (run_id IS NOT NULL);


CREATE INDEX intent_by_conversation ON oncebox.intent USING btree (((run ->> 'conversation'::text)), tenant, id) WHERE ((run ->> 'conversation'::text) IS NOT NULL);


CREATE INDEX intent_by_kind ON oncebox.intent USING btree (kind COLLATE "C", id);


CREATE INDEX intent_by_tenant ON oncebox.intent USING btree (tenant, id) WHERE (tenant <> ''::text);


CREATE INDEX intent_by_time ON oncebox.intent USING btree (created_at) INCLUDE (id);


CREATE INDEX intent_by_transaction ON oncebox.intent USING btree (transaction_id);


CREATE INDEX likeness_by_digest ON oncebox.likeness USING btree (digest, effect_id);


CREATE INDEX loose_end_by_time ON oncebox.loose_end USING btree (due_at, id);


CREATE INDEX report_by_reference ON oncebox.report USING btree (reference);


CREATE INDEX report_by_time ON oncebox.report USING btree (at);


CREATE INDEX report_due ON oncebox.report USING btree (look_at) WHERE (look_at IS NOT NULL);


CREATE INDEX report_flagged ON oncebox.report USING btree (effect_id) WHERE (flag IS NOT NULL);


CREATE UNIQUE INDEX rewind_open ON oncebox.rewind USING btree ((true)) WHERE (verdict IS NULL);


CREATE UNIQUE INDEX role_grant_once ON oncebox.role_grant USING btree (role, COALESCE(kind, ''::text), COALESCE(tenant, ''::text));


CREATE INDEX run_note_of_run ON oncebox.run_note USING btree (run_id, tenant);


CREATE INDEX run_note_uncounted ON oncebox.run_note USING btree (id) WHERE (NOT is_counted);


CREATE INDEX spending_by_budget ON oncebox.spending USING btree (budget, scope, at) INCLUDE (amount, effect_id);


CREATE INDEX tenant_tally_minutes ON oncebox.tenant_tally USING btree (at) WHERE (span = 60);


CREATE INDEX term_by_effect ON oncebox.term USING btree (effect_id);


CREATE UNIQUE INDEX token_name_in_use ON oncebox.token USING btree (name) WHERE (revoked_at IS NULL);


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OF id, effect_id, at, revision, attempt, event, state, actor, run_id, payload_digest OR TRUNCATE ON oncebox.history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON oncebox.kind_history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON oncebox.seal FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE CONSTRAINT TRIGGER drop_text_if_erased AFTER INSERT ON oncebox.history DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (((new.state IS NULL) AND (new.detail <> '{"run": null, "differs": null}'::jsonb))) EXECUTE FUNCTION oncebox.drop_text_if_erased();


CREATE TRIGGER erase_only BEFORE UPDATE ON oncebox.history FOR EACH ROW WHEN (((new.detail IS NOT NULL) OR ((new.reason IS NOT NULL) AND (new.reason IS DISTINCT FROM old.reason)))) EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER grant_by_name INSTEAD OF INSERT ON oncebox.kind_grant FOR EACH ROW EXECUTE FUNCTION oncebox.grant_by_name();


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


REVOKE ALL ON FUNCTION oncebox.admit(grantee regrole) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.advice_on(k oncebox.kind, m oncebox.match, payload jsonb, run jsonb, conflict_cause text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.apply_report(r oncebox.report, may_wait boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.batch_problem(effects jsonb, fields text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.best_match(k oncebox.kind, event_key text, first_key text, payload jsonb, execution text, OUT best oncebox.match, OUT count integer, OUT next_key text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.call_digest(id bigint, kind text, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.cancel(kind text, key text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.cancel(kind text, key text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.choose_searched_fields() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, correction jsonb, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.count_running(lock_class integer, name text, kinds text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.decide(key text, effects jsonb, name text, run jsonb, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.decide(key text, effects jsonb, name text, run jsonb, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.decision(key text, name text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.decision(key text, name text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.differing_fields(first jsonb, second jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.digest(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.drop_text_if_erased() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.due_tenants(kind text, states text[], after text, steps integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.effect_at_rest(kind text, key text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.effect_at_rest(kind text, key text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.effect_key(event_key text, one_per text[], payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.effect_soon_at_rest(kind text, key text, seconds double precision) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.effect_soon_at_rest(kind text, key text, seconds double precision) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.is_consistent(state text, reason text, lease_id bigint, finished_at timestamp with time zone, doubt_since timestamp with time zone, correctable boolean, reached boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, sent jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.field_digests(id bigint, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.gateway_for(server text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.gateway_for(server text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.grant_by_name() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.handle_of(kind text, tenant text, sort text, name text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_claim(who text, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_moved() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.hear_report(e oncebox.effect, h oncebox.handle, r oncebox.report) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.hold_off_erasure(id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.in_utc(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.input_refusal(k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, checked_version integer, fault text, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_agents_refusal(e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_held(of_kind text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_let_go(i oncebox.intent, e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_open_refusal(effect_id bigint) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.is_open_refusal(effect_id bigint) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.is_own(tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_rewound() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_superseded(first oncebox.intent) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.json_problem(what text, value jsonb, limit_kib integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.likeness_of(kind text, fields text[], payload jsonb, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lineage_now() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.tenants_for(kind text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.tenants_for(kind text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.may_see(kind text, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.may_use(kind text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.may_use(kind text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.name_problem(what text, value text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_answer(first oncebox.intent, payload jsonb, run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_repeat(id bigint, event text, actor text, run jsonb, differs text[], payload jsonb, advice text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.record_again(k oncebox.kind, event_key text, first_key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, refusal oncebox.receipt) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.record_many(effects jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.record_many(effects jsonb) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.record_sorted(effects jsonb, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.refusal(outcome text, reason text, kind text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.refuse_change() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.replace_payload(k oncebox.kind, first oncebox.intent, revision integer, payload jsonb, run jsonb, run_at timestamp with time zone, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.request_meant(e oncebox.effect, h oncebox.handle, r oncebox.report) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.reschedule(kind text, key text, run_at timestamp with time zone, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.reschedule(kind text, key text, run_at timestamp with time zone, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.rights_problem() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.rule_for(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb, execution text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.run_problem(run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.schema_revision() FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.schema_revision() TO released_agent;


REVOKE ALL ON FUNCTION oncebox.settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.spelt_out(kind text, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.sure_parts(schemas jsonb[], root jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.take_back(e oncebox.effect, event text, run_at timestamp with time zone, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.tenants_key(tenant text, key text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.term_of(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.try_amend(verb text, kind text, key text, run_at timestamp with time zone, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_amend(verb text, kind text, key text, run_at timestamp with time zone, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_note(run_id text, note jsonb, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_note(run_id text, note jsonb, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_record_all(effects jsonb, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_record_all(effects jsonb, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_tenant(kind text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_tenant(kind text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.window_key(kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.window_key(kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) FROM PUBLIC;


GRANT SELECT ON TABLE oncebox.effects TO released_agent;


GRANT SELECT ON TABLE oncebox.kinds TO released_agent;


