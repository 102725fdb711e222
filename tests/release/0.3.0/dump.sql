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


SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE oncebox.execution (
    tenant text NOT NULL COLLATE pg_catalog."C",
    event_key text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    matched int8multirange NOT NULL,
    heard int8multirange NOT NULL,
    told int8multirange NOT NULL,
    stopped_kinds text[] NOT NULL,
    latest jsonb NOT NULL
);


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
    per_tenant boolean DEFAULT false NOT NULL,
    most_effects integer DEFAULT 1000 NOT NULL,
    each_call boolean DEFAULT false NOT NULL,
    has_dependants boolean DEFAULT false NOT NULL,
    ordered_by text[],
    is_follow_up boolean DEFAULT false NOT NULL,
    in_place boolean DEFAULT false NOT NULL,
    is_gated boolean DEFAULT false NOT NULL,
    observe boolean DEFAULT false NOT NULL
);


CREATE TYPE oncebox.call AS (
	k oncebox.kind,
	tenant text,
	event_key text,
	first_key text,
	payload jsonb,
	run jsonb,
	run_at timestamp with time zone,
	actor text,
	execution text,
	has_several boolean,
	core jsonb,
	schema jsonb,
	bound text[],
	names jsonb,
	seen oncebox.execution,
	began_at timestamp with time zone
);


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
	tenant text,
	repeat text,
	twins jsonb
);


CREATE TYPE oncebox.claim AS (
	receipt oncebox.receipt,
	next text,
	patience double precision,
	is_observed boolean,
	attempt integer,
	provider_key text,
	payload jsonb
);


CREATE TYPE oncebox.comparison AS (
	is_equal boolean,
	differs text[],
	conflicts text[],
	stands jsonb,
	uncorrected text[]
);


CREATE TYPE oncebox.decision_receipt AS (
	key text,
	name text,
	created boolean,
	created_at timestamp with time zone,
	run jsonb,
	effects oncebox.receipt[]
);


CREATE TYPE oncebox.sibling AS (
	id bigint,
	is_of_event boolean,
	is_matched boolean,
	stands boolean,
	equality integer,
	is_reworded boolean,
	is_restated boolean,
	is_done boolean,
	names_the_same boolean,
	shares_a_name boolean,
	needs_a_person boolean,
	is_denied boolean,
	is_heard boolean,
	is_open_refusal boolean,
	is_replaceable boolean,
	is_tried_again boolean,
	is_old_refusal boolean,
	was_recorded_now boolean,
	awaits_caller boolean,
	is_same_error boolean,
	was_run_here boolean
);


CREATE TYPE oncebox.survey AS (
	siblings oncebox.sibling[],
	unmatched bigint[],
	has_unmatched_own boolean,
	all_unmatched bigint[],
	latest bigint,
	countered_by bigint,
	count integer,
	newest bigint,
	is_full boolean,
	was_stopped boolean,
	surely_insists boolean
);


CREATE TYPE oncebox.verdict AS (
	action text,
	effect_id bigint,
	cause text,
	twins bigint[]
);


CREATE FUNCTION oncebox.caller() RETURNS name
    LANGUAGE sql STABLE
    RETURN COALESCE((NULLIF(current_setting('role'::text), 'none'::text))::name, SESSION_USER);


CREATE FUNCTION oncebox.actor(claimed text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((claimed IS NOT NULL) AND pg_has_role(oncebox.caller(), CURRENT_USER, 'USAGE'::text)) THEN claimed ELSE ('role:'::text || (oncebox.caller())::text) END;


CREATE FUNCTION oncebox.add_effect(c oncebox.call, s oncebox.survey) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.admit(grantee regrole) RETURNS void
    LANGUAGE plpgsql
    AS $_$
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
            WHEN state = ANY ('{awaiting_approval,accepted}')
                THEN finished_at IS NULL AND doubt_since IS NULL
            WHEN state = 'in_doubt' THEN finished_at IS NULL AND doubt_since IS NOT NULL
            WHEN state = ANY ('{failed,rejected,cancelled,errored}')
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
    previous_reversal bigint,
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
    hold_key text,
    alive_until timestamp with time zone,
    masks text[],
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    account text,
    was_accepted boolean DEFAULT false NOT NULL,
    reference text,
    ask jsonb,
    followed_by bigint,
    twins bigint[],
    doubt_cause text,
    line bigint,
    credentials text,
    unmade jsonb,
    hold_type text,
    is_reversal boolean DEFAULT false NOT NULL,
    resumed_by text,
    CONSTRAINT state_is_consistent CHECK (oncebox.is_consistent(state, reason, lease_id, finished_at, doubt_since, correctable, reached))
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='20000', autovacuum_vacuum_cost_delay='1', autovacuum_analyze_scale_factor='0.02', vacuum_index_cleanup='on', vacuum_truncate=off);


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
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    names jsonb
);


CREATE FUNCTION oncebox.advice_on(c oncebox.call, i oncebox.intent, e oncebox.effect, m oncebox.comparison, v oncebox.verdict) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.answer_with(c oncebox.call, v oncebox.verdict, outcome text, is_asked_again boolean) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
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
    occurred_at timestamp with time zone,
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


CREATE FUNCTION oncebox.archive_name(stem text) RETURNS uuid
    LANGUAGE sql STABLE
    RETURN ("left"(encode(sha256(convert_to(stem, 'UTF8'::name)), 'hex'::text), 32))::uuid;


CREATE FUNCTION oncebox.archived_in(file integer, rest jsonb) RETURNS text
    LANGUAGE sql STABLE
    AS $$
    SELECT format('It was archived, to the file %s.', name)
        || CASE WHEN rest ? 'progress' THEN ' A part of it was delivered.' ELSE '' END
    FROM oncebox.archive_file WHERE number = file
$$;


CREATE FUNCTION oncebox.as_sent(e oncebox.effect, payload jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF (e.state NOT IN ('proposed', 'waiting', 'awaiting_approval', 'ready') OR num_nonnulls(e.doubt_since, e.progress) > 0)
        AND e.catalog_version < (SELECT version FROM oncebox.kind WHERE name = e.kind)
    THEN
        payload := oncebox.spelt_out(e.kind, payload, e.catalog_version);
    END IF;
    RETURN oncebox.spelt_out(e.kind, payload);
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


CREATE FUNCTION oncebox.call_digest(id bigint, kind text, payload jsonb) RETURNS bytea
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN oncebox.digest(oncebox.field_digests(id, oncebox.spelt_out(kind, payload)));
END $$;


CREATE FUNCTION oncebox.call_digests(id bigint, k oncebox.kind, payload jsonb, since timestamp with time zone, may_be_filled_in boolean DEFAULT false) RETURNS bytea[]
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.call_off(lease text, actor text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    PERFORM oncebox.take_back(own, 'called_off', NULL, oncebox.actor(actor)) FROM (
        SELECT e AS own FROM oncebox.guarded_call g JOIN oncebox.effect e ON e.id = g.effect_id
        WHERE g.lease = oncebox.lease_of(oncebox.actor(actor), call_off.lease) AND g.outcome = 'created'
          AND e.attempt = 0 AND e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready')
        FOR NO KEY UPDATE OF e) locked;
END $$;


CREATE FUNCTION oncebox.call_problem(field text, value jsonb, run jsonb) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $_$
BEGIN
    RETURN CASE
        WHEN run ->> 'execution' IS NULL THEN format(
            'run.%s needs run.execution, a fresh id for each pass of the agent over the event. Pass that too.', field)
        WHEN field = 'on_doubt' THEN CASE WHEN value ->> 0 NOT IN ('stop', 'review')
            THEN 'run.on_doubt must be stop or review.' END
        WHEN jsonb_typeof(value) = 'array' THEN CASE WHEN value @? 'strict $[*] ? (@.type() != "string")'
            THEN format('run.%s must be a list of names.', field) END
        ELSE oncebox.key_problem('run ' || field, value ->> 0) END;
END $_$;


CREATE FUNCTION oncebox.cancel(kind text, key text, tenant text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN (oncebox.raise_refusal(oncebox.try_amend('cancel', kind, key, NULL, NULL, tenant))).outcome;
END $$;


CREATE FUNCTION oncebox.carry_out(c oncebox.call, refusal oncebox.receipt) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    SET jit TO 'off'
    AS $$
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


CREATE FUNCTION oncebox.commit_durably() RETURNS text
    LANGUAGE sql
    RETURN CASE WHEN (current_setting('synchronous_commit'::text) = ANY (ARRAY['off'::text, 'local'::text])) THEN set_config('synchronous_commit'::text, 'on'::text, true) ELSE NULL::text END;


CREATE FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb) RETURNS oncebox.comparison
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.could_have_recorded(c oncebox.call, i oncebox.intent) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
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
        RAISE EXCEPTION '% was already recorded %.', refusal.kind,
            coalesce('for this key, with a different ' || nullif(array_to_string(refusal.differs, ', '), ''),
                     format('as effect %s, which this decision may repeat', refusal.id)) USING ERRCODE = 'unique_violation';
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
$_$;


CREATE FUNCTION oncebox.declaration_problem(keys jsonb) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $_$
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
$_$;


CREATE FUNCTION oncebox.describe(ids bigint[]) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT
    AS $$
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


CREATE FUNCTION oncebox.did_not_happen(state text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (state = ANY (ARRAY['failed'::text, 'rejected'::text, 'cancelled'::text]));


CREATE FUNCTION oncebox.differing_both_ways(first jsonb, spelt jsonb, other_then jsonb, other_spelt jsonb) RETURNS text[]
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT ARRAY(SELECT field FROM unnest(oncebox.differing_fields(first, other_then)) field
                 WHERE spelt -> field IS DISTINCT FROM other_spelt -> field)
$$;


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


CREATE FUNCTION oncebox.differs_only_in(m oncebox.comparison, fields text[]) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((m).conflicts <@ fields) OR (((m).uncorrected <@ fields) IS TRUE));


CREATE FUNCTION oncebox.digest(value jsonb) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN sha256(convert_to((value)::text, 'UTF8'::name));


CREATE FUNCTION oncebox.doubt_lost_leases(c oncebox.call) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


CREATE FUNCTION oncebox.drop_surplus_reports(of_tenant text) RETURNS void
    LANGUAGE sql
    AS $$
    DELETE FROM oncebox.report WHERE digest = ANY (ARRAY(
        SELECT digest FROM oncebox.report WHERE look_at = 'infinity' AND digest = ANY (ARRAY(
            SELECT digest FROM (
                SELECT digest, count(*) OVER newer AS place, sum(pg_column_size(result)) OVER newer AS bytes
                FROM oncebox.report WHERE tenant = of_tenant AND look_at = 'infinity'
                WINDOW newer AS (ORDER BY at DESC ROWS UNBOUNDED PRECEDING)) strays
            WHERE place >= 10000 OR bytes > 16 * 2 ^ 20)) FOR UPDATE SKIP LOCKED))
$$;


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


CREATE FUNCTION oncebox.each_name(names jsonb) RETURNS SETOF text
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT string_to_table(value, ' ') FROM jsonb_each_text(names)
$$;


CREATE FUNCTION oncebox.earlier_schemas(k oncebox.kind, since timestamp with time zone) RETURNS jsonb[]
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, noted jsonb, sent jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.end_attempt(e oncebox.effect, outcome text, actor text, said text) RETURNS text
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.end_attempt_late(e oncebox.effect, number integer, outcome text, actor text, said text, late jsonb) RETURNS text
    LANGUAGE plpgsql
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.field_digests(id bigint, payload jsonb) RETURNS jsonb
    LANGUAGE sql STABLE STRICT
    AS $$
    SELECT coalesce(jsonb_object_agg(key, encode(oncebox.digest(jsonb_build_array(id, key,
        regexp_replace(value::text, '("(?:[^"\\]|\\.)*")|(\.\d*[1-9])0+(?!\d)|\.0+(?!\d)', '\1\2', 'g'))),
        'base64')), '{}')
    FROM jsonb_each(payload)
$$;


CREATE FUNCTION oncebox.follow_up_rule(e oncebox.effect, from_state text) RETURNS TABLE(is_needed boolean)
    LANGUAGE sql STABLE
    AS $$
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


CREATE FUNCTION oncebox.handle_of(kind text, tenant text, sort text, name text) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN sha256(convert_to(((((((kind || ' '::text) || tenant) || ' '::text) || sort) || ' '::text) || name), 'UTF8'::name));


CREATE FUNCTION oncebox.has_claim(who text, effect bigint, number integer) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.has_ended(state text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (state = ANY (ARRAY['done'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text, 'errored'::text]));


CREATE FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN coalesce((SELECT beat FROM oncebox.witness WHERE name = who), 0) < last_beat
        OR NOT oncebox.has_claim(who, effect, number);
END $$;


CREATE FUNCTION oncebox.has_later_write(first oncebox.intent) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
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
    heard text[] DEFAULT '{}'::text[] NOT NULL,
    heard_at timestamp with time zone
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


CREATE FUNCTION oncebox.hold_off_erasure(id bigint) RETURNS boolean
    LANGUAGE sql
    AS $_$
    SELECT EXISTS (
        SELECT FROM oncebox.intent i WHERE i.id = $1 AND i.digests IS NULL FOR SHARE SKIP LOCKED)
$_$;


CREATE FUNCTION oncebox.id_set(ids bigint[]) RETURNS int8multirange
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT coalesce(range_agg(int8range(id, id + 1)), '{}') FROM unnest(ids) id
$$;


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
END $_$;


CREATE FUNCTION oncebox.insert_effect(kind text, full_key text, event_key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, tenant text, names jsonb, line bigint) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.is_agents_refusal(e oncebox.effect) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN e.state = 'failed' AND e.progress IS NULL AND e.follows_key IS NULL
        AND (SELECT bool_or(h.event = 'refused' AND h.attempt = e.attempt) AND NOT bool_or(
                        h.event IN ('unknown', 'lease_lost', 'retried', 'resolved', 'cancelled',
                                    'called_off', 'undone', 'rewound')
                        OR h.event = 'approved' AND h.payload_digest IS NOT NULL)
             FROM oncebox.history h WHERE h.effect_id = e.id);
END $$;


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


CREATE FUNCTION oncebox.is_old_refusal(i oncebox.intent, e oncebox.effect) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (((e).finished_at <= (clock_timestamp() - '00:10:00'::interval)) OR oncebox.is_superseded(i));


CREATE FUNCTION oncebox.is_refusal(i oncebox.intent, e oncebox.effect) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (((e).state = ANY (ARRAY['failed'::text, 'rejected'::text])) AND (((e).followed_by IS NOT NULL) OR ((NOT (e).erased) AND ((i).replacements < 5) AND (((e).correctable AND ((e).ask IS NULL)) OR oncebox.is_agents_refusal(e)))));


CREATE FUNCTION oncebox.is_correctable(k oncebox.kind, i oncebox.intent, e oncebox.effect) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (((e).followed_by IS NULL) AND oncebox.is_refusal(i, e) AND (((e).state = 'rejected'::text) OR ((k).may_correct AND (NOT oncebox.is_old_refusal(i, e)))));


CREATE FUNCTION oncebox.is_enum_value(value jsonb, path text[], schema jsonb) RETURNS boolean
    LANGUAGE plpgsql IMMUTABLE
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.is_granted_by_name(kind text) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.role_grant g
        WHERE g.kind = $1 AND pg_has_role(oncebox.caller(), to_regrole(quote_ident(g.role))::oid, 'USAGE')
          AND NOT pg_has_role(oncebox.caller(), current_user, 'USAGE'));
END $_$;


CREATE FUNCTION oncebox.is_held(of_kind text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    -- The view is slow to start, and few databases have ever gone back in time.
    IF NOT EXISTS (SELECT FROM oncebox.rewind) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM oncebox.rewound_kind WHERE name = of_kind);
END $$;


CREATE FUNCTION oncebox.is_open_refusal(effect_id bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN oncebox.was_left_to_agent(effect_id) AND EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i
        WHERE e.id = effect_id AND i.id = effect_id AND e.followed_by IS NULL AND oncebox.may_see(e.kind, e.tenant)
          AND oncebox.is_refusal(i, e) AND NOT oncebox.is_old_refusal(i, e));
END $$;


CREATE FUNCTION oncebox.is_prose(word text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (word = ANY ((('{answer,body,caption,comment,content,desc,description,detail,explanation,feedback,greeting,heading}'::text[] || '{headline,html,instruction,justification,markdown,memo,message,msg,note,prompt,question,rationale,reason}'::text[]) || '{remark,reply,response,subject,summary,text,title}'::text[])));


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
    holds_in_place boolean DEFAULT false NOT NULL,
    CONSTRAINT rewind_verdict_check CHECK ((verdict = ANY (ARRAY['vouched'::text, 'continued'::text, 'doubt'::text, 'nothing_lost'::text])))
);


CREATE FUNCTION oncebox.is_rewound() RETURNS boolean
    LANGUAGE sql
    RETURN (oncebox.has_moved() OR (EXISTS (SELECT FROM oncebox.rewind WHERE (rewind.verdict IS NULL))));


CREATE FUNCTION oncebox.is_safe_to_repeat(e oncebox.effect) RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    SELECT NOT e.erased AND NOT EXISTS (
               SELECT FROM oncebox.history WHERE effect_id = e.id AND event IN ('rewound', 'cancelled', 'called_off', 'undone'))
       AND (v.definition ->> 'repeat' = 'upsert' AND NOT oncebox.has_later_write(i)
            OR e.doubt_since + v.remembered_for > clock_timestamp() + interval '1 minute')
    FROM oncebox.kind_version v, oncebox.intent i WHERE (v.kind, v.version, i.id) = (e.kind, e.catalog_version, e.id)
$$;


CREATE FUNCTION oncebox.tenants_key(tenant text, key text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (tenant <> ''::text) THEN ((tenant || ':'::text) || key) ELSE key END;


CREATE FUNCTION oncebox.is_under_key(i oncebox.intent, one_per text[], first_key text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (starts_with((i).idempotency_key, first_key) AND COALESCE((oncebox.tenants_key((i).tenant, oncebox.effect_key((i).event_key, one_per, (i).payload)) = first_key), (substr((i).idempotency_key, (length(first_key) + 1)) ~ '^(#[0-9]+)?$'::text)));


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


CREATE FUNCTION oncebox.judge(c oncebox.call, s oncebox.survey) RETURNS oncebox.verdict
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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


CREATE FUNCTION oncebox.keep_oauth_tokens(name text, sealed text) RETURNS text
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
    INSERT INTO oncebox.oauth_tokens AS kept VALUES ($1, $2)
    ON CONFLICT (name) DO UPDATE SET sealed = coalesce($2, kept.sealed) RETURNING kept.sealed
$_$;


CREATE FUNCTION oncebox.keeps_answers(c oncebox.call) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((c).execution IS NOT NULL) OR (c).has_several OR (c).k.may_correct);


CREATE FUNCTION oncebox.key_for_call(kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.name_problem(what text, value text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((value IS NULL) OR (btrim(value, ' 	
'::text) = ''::text)) THEN format('The %s is empty. Give 1 to 255 characters.'::text, what) WHEN (length(value) > 255) THEN format('The %s has %s characters; the limit is 255. Use a shorter one.'::text, what, length(value)) ELSE NULL::text END;


CREATE FUNCTION oncebox.key_problem(what text, value text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (value ~ '^\s*(nan|<?nil>?|\[undefined\]|[A-Za-z]+[-_:/])\s*$|(^|[-_:/ ])(null|NULL|NaN)\s*$|(^|[-_:/ ])(None|undefined|\[object Object\]|<no value>|\{[a-z_.]+\})([-_:/ ]|$)|\$\{|\{\{[^#]*$'::text) THEN format('The %s is %s, which looks like an expression that found nothing. Check that it reads the input event.'::text, what, to_json("left"(value, 80))) ELSE oncebox.name_problem(what, value) END;


CREATE FUNCTION oncebox.last_word(field text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN rtrim(lower("substring"(field, '([A-Z]?[a-z]+|[A-Z]+s?)[^A-Za-z]*$'::text)), 's'::text);


CREATE FUNCTION oncebox.lasting(run jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE
    RETURN (run - '{call_id,retry_id,resumed,kinds,bound,on_doubt}'::text[]);


CREATE FUNCTION oncebox.lease_id_of(lease bytea) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN ((('x'::text || "left"(encode(lease, 'hex'::text), 15)))::bit(60))::bigint;


CREATE FUNCTION oncebox.lease_of(actor text, lease text) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN oncebox.digest(jsonb_build_array(actor, lease));


CREATE FUNCTION oncebox.likeness_as_given(kind text, fields text[], payload jsonb, tenant text) RETURNS bytea
    LANGUAGE sql STABLE STRICT
    AS $_$
    SELECT oncebox.digest(jsonb_build_array('given', $1, $4, $2, oncebox.field_digests(0, jsonb_object_agg(key, oncebox.in_utc(value)))))
    FROM jsonb_each($3) WHERE key = ANY ($2)
$_$;


CREATE FUNCTION oncebox.likeness_of(kind text, fields text[], payload jsonb, tenant text) RETURNS bytea
    LANGUAGE sql STABLE STRICT
    AS $_$
    SELECT oncebox.digest(jsonb_build_array(
               $1, $4, oncebox.field_digests(0, jsonb_object_agg(field, oncebox.in_utc(spelt -> field)))))
    FROM unnest($2) field, oncebox.spelt_out($1, $3) spelt
$_$;


CREATE FUNCTION oncebox.line_of(k oncebox.kind, tenant text, event_key text, payload jsonb, run jsonb) RETURNS bigint
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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
    -- Neon stays on PostgreSQL's first timeline through a restore, and has timelines of its own.
    timeline := coalesce(nullif(current_setting('neon.timeline_id', true), ''),
                         left(pg_walfile_name(pg_current_wal_insert_lsn()), 8));
    RETURN concat_ws(' ', cluster, timeline, tables);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state
    OR internal_error OR undefined_function OR raise_exception THEN
    RETURN concat_ws(' ', cluster, timeline, tables);
END $$;


CREATE FUNCTION oncebox.lost_choices(effect_id bigint) RETURNS text[]
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.lost_claim_on(effect_id bigint) RETURNS json
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN (
        SELECT coalesce(
            (SELECT to_json(l) FROM oncebox.lost_claim l WHERE (l.kind, l.key) = (i.kind, i.idempotency_key)),
            (SELECT json_build_object('since', l.since) FROM oncebox.lost_event l
             WHERE (l.kind, l.tenant, l.event_key) = (i.kind, i.tenant, i.event_key)
               AND NOT (SELECT reached FROM oncebox.effect WHERE id = effect_id)))
        FROM oncebox.intent i WHERE i.id = effect_id);
END $$;


CREATE FUNCTION oncebox.mark_answered(key text, is_answered boolean) RETURNS void
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
    UPDATE oncebox.keyless_call SET is_answered = $2 WHERE call = substr($1, 6, 32) AND event_key = $1
$_$;


CREATE FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer) RETURNS boolean
    LANGUAGE sql
    AS $$SELECT oncebox.turn_away() IS NULL$$;


CREATE FUNCTION oncebox.name_the_same(first jsonb, second jsonb) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((first || second) = (second || first));


CREATE FUNCTION oncebox.may_resemble(payload jsonb, names jsonb, core jsonb, own_names jsonb) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((payload @> core) OR ((own_names IS NOT NULL) AND oncebox.name_the_same(names, own_names))) IS NOT FALSE);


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


CREATE FUNCTION oncebox.may_send(of_kind text, who text, last_beat bigint, effect bigint, number integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN NOT (oncebox.has_moved() OR oncebox.has_forgotten(who, last_beat, effect, number)
                OR oncebox.is_held(of_kind));
END $$;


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


CREATE FUNCTION oncebox.move(e oncebox.effect, event text, actor text, said text, detail jsonb DEFAULT NULL::jsonb, payload jsonb DEFAULT NULL::jsonb, run_id text DEFAULT NULL::text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.names_from_model(c oncebox.call) RETURNS SETOF text
    LANGUAGE sql STABLE
    AS $_$
    SELECT oncebox.each_name(oncebox.names_in(c.payload - (c.k).may_differ - c.bound, c.schema))
    EXCEPT
    SELECT unnest(ARRAY[given #>> '{}', lower(given #>> '{}')])
    FROM jsonb_path_query(c.schema, 'strict $.**.default', silent => true) given
$_$;


CREATE FUNCTION oncebox.names_in(payload jsonb, schema jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT
    SET jit TO 'off'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.new_execution(c oncebox.call) RETURNS oncebox.execution
    LANGUAGE sql IMMUTABLE
    RETURN ROW((c).tenant, (c).event_key, (c).execution, '{}'::int8multirange, '{}'::int8multirange, '{}'::int8multirange, '{}'::text[], '{}'::jsonb)::oncebox.execution;


CREATE FUNCTION oncebox.note_answer(first oncebox.intent, payload jsonb, run jsonb) RETURNS void
    LANGUAGE sql
    AS $$
    INSERT INTO oncebox.answered_call
    VALUES (first.id, oncebox.call_digest(first.id, first.kind, payload),
            coalesce(run ->> 'execution', ''), first.replacements)
    ON CONFLICT DO NOTHING
$$;


CREATE FUNCTION oncebox.note_call(c oncebox.call, i oncebox.intent, event text, differs text[], advice text, more jsonb) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF i.event_key <> c.event_key OR c.payload IS NULL THEN
        c.run := c.run - 'recommendations';
        differs := CASE event WHEN 'duplicate' THEN differs END;
    END IF;
    RETURN oncebox.note_repeat(i.id, event, c.actor, c.run, differs, c.payload, advice, more);
END $$;


CREATE FUNCTION oncebox.note_recorded(c oncebox.call, s oncebox.survey, v oncebox.verdict, changed text[]) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.note_repeat(id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}'::text[], payload jsonb DEFAULT NULL::jsonb, advice text DEFAULT NULL::text, more jsonb DEFAULT '{}'::jsonb) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.note_spending() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO oncebox.spending_change (budget, scope, at, amount)
    SELECT * FROM (VALUES (OLD.budget, OLD.scope, OLD.at, -OLD.amount), (NEW.budget, NEW.scope, NEW.at, NEW.amount))
        change (budget, scope, at, amount) WHERE amount <> 0 AND OLD IS DISTINCT FROM NEW;
    RETURN NULL;
END $$;


CREATE FUNCTION oncebox.observe(c oncebox.call, fault text) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    SET jit TO 'off'
    AS $$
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


CREATE FUNCTION oncebox.read_call(k oncebox.kind, tenant text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text) RETURNS oncebox.call
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[] DEFAULT '{}'::text[]) RETURNS oncebox.receipt
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (
        SELECT ROW(e.id, outcome, e.state, differs, e.result, e.reason, e.reply, e.kind,
                   e.idempotency_key, e.correctable, NULL, NULL, NULL, e.tenant, NULL, NULL)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;


CREATE FUNCTION oncebox.receipt_for_stop(v oncebox.verdict, latest bigint, differs text[]) RETURNS oncebox.receipt
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    receipt oncebox.receipt := oncebox.receipt_for(v.twins[1], 'conflict', differs);
BEGIN
    receipt.conflict_cause := v.cause;
    -- A later call may have changed what a twin did, as a second change of seat does.
    receipt.twins := oncebox.describe(v.twins || CASE WHEN latest > v.twins[1] THEN latest END);
    RETURN receipt;
END $$;


CREATE FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb DEFAULT NULL::jsonb, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, tenant text DEFAULT NULL::text) RETURNS SETOF oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_call(kind, key, payload, run, run_at, NULL, NULL, NULL, tenant));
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


CREATE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL::text) RETURNS oncebox.receipt
    LANGUAGE sql IMMUTABLE
    RETURN ROW(NULL::bigint, outcome, NULL::text, '{}'::text[], NULL::jsonb, reason, NULL::jsonb, kind, NULL::text, false, NULL::jsonb, NULL::text, NULL::text, NULL::text, NULL::text, NULL::jsonb)::oncebox.receipt;


CREATE FUNCTION oncebox.refuse_change() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF TG_OP <> 'TRUNCATE' AND current_setting('oncebox.archiving', true) = 'on' THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION '% on oncebox.% is refused: these rows only ever leave for the archive.', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'restrict_violation';
END $$;


CREATE FUNCTION oncebox.relate(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS oncebox.sibling
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.remarks_among(fields text[]) RETURNS text[]
    LANGUAGE sql IMMUTABLE
    AS $_$
    SELECT ARRAY(SELECT field FROM unnest(fields) field
                 WHERE field ~* '(comment|description|explanation|justification|memo|note|rationale|reason|remark)s?$')
$_$;


CREATE FUNCTION oncebox.remember_stop(item jsonb, actor text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.replace_payload(c oncebox.call, effect_id bigint) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.require_transition(source text, event text, target text) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $_$
BEGIN
    IF NOT EXISTS (SELECT FROM oncebox.transition t
                   WHERE t.event = $2 AND source = ANY (t.sources) AND target = ANY (t.targets)) THEN
        RAISE EXCEPTION 'No effect goes from % to % by the event %. This is a fault in Oncebox. Please report it.',
            source, target, event;
    END IF;
    RETURN true;
END $_$;


CREATE FUNCTION oncebox.reschedule(kind text, key text, run_at timestamp with time zone, tenant text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN (oncebox.raise_refusal(
        oncebox.try_amend('reschedule', kind, key, run_at, NULL, tenant))).outcome;
END $$;


CREATE FUNCTION oncebox.restore_conversation(conversation text, began_at timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $_$
BEGIN
    DELETE FROM oncebox.archive_mark WHERE name = oncebox.archive_name(chr(31) || conversation);
    PERFORM oncebox.restore_event(stem) FROM (
        SELECT DISTINCT rest ->> 'stem' AS stem FROM oncebox.archived_effect
        WHERE rest ->> 'conversation' = conversation AND finished_at > $2 - interval '1 hour' ORDER BY 1) others;
END $_$;


CREATE FUNCTION oncebox.restore_event(stored_key text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.review_stopped_call(stop_id bigint) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.revision_for(known text) RETURNS text
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$SELECT version_num::text FROM oncebox.alembic_version$$;


CREATE FUNCTION oncebox.rights_problem() RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (NOT oncebox.may_use(NULL::text)) THEN format('The role %1$I may not use the outbox. Run `oncebox grant %1$I`.'::text, oncebox.caller()) ELSE NULL::text END;


CREATE FUNCTION oncebox.run_problem(run jsonb) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.schema_parts(schemas jsonb[], root jsonb, with_choices boolean DEFAULT false) RETURNS jsonb[]
    LANGUAGE sql IMMUTABLE
    AS $_$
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
$_$;


CREATE FUNCTION oncebox.schema_revision() RETURNS text
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$SELECT oncebox.turn_away()$$;


CREATE FUNCTION oncebox.screen(k oncebox.kind, e oncebox.effect, c oncebox.call, is_new boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.seconds_of(duration text) RETURNS double precision
    LANGUAGE sql IMMUTABLE
    AS $_$
    SELECT total FROM (
        SELECT sum(part[1]::numeric * ('{"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}'::jsonb -> part[2])::numeric)
        FROM regexp_matches(duration, '([0-9]+(?:\.[0-9]+)?) *(ms|s|m|h|d)', 'g') part
        WHERE duration ~ '^ *([0-9]{1,12}(\.[0-9]{1,12})? *(ms|s|m|h|d) *)+$') parts (total)
    WHERE total > 0 AND total <= 3650 * 86400
$_$;


CREATE FUNCTION oncebox.server_of(declared json) RETURNS json
    LANGUAGE sql STABLE
    AS $$
    SELECT definition FROM oncebox.mcp_server WHERE name = declared -> 'tool' ->> 'server'
$$;


CREATE FUNCTION oncebox.settle(kind text, reference text, outcome text, result jsonb DEFAULT NULL::jsonb, provider_key text DEFAULT NULL::text, reason text DEFAULT NULL::text, tenant text DEFAULT NULL::text, occurred_at timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    answer constant oncebox.receipt :=
        oncebox.try_settle(kind, reference, outcome, result, provider_key, reason, NULL, tenant, occurred_at);
BEGIN
    IF answer.outcome NOT IN ('settled', 'duplicate', 'kept', 'flagged') THEN
        PERFORM oncebox.raise_refusal(answer);
    END IF;
    RETURN answer.outcome;
END $$;


CREATE FUNCTION oncebox.shared_names(c oncebox.call, i oncebox.intent) RETURNS SETOF text
    LANGUAGE sql STABLE
    AS $$
    SELECT name FROM oncebox.names_from_model(c) name
    WHERE i.digests IS NOT NULL OR name IN (SELECT oncebox.each_name(i.names))
$$;


CREATE FUNCTION oncebox.shortened(digests jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE STRICT
    AS $$
    SELECT coalesce(jsonb_object_agg(key, left(value, 8)), '{}') FROM jsonb_each_text(digests)
$$;


CREATE FUNCTION oncebox.spelt_out(kind text, payload jsonb, version integer DEFAULT 2147483647) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT
    AS $_$
DECLARE
    schema constant jsonb := (
        SELECT CASE WHEN v.defaults <> '[]' THEN (v.definition -> 'schema')::jsonb END FROM oncebox.kind_version v
        WHERE v.kind = $1 AND v.version <= $3 ORDER BY v.version DESC LIMIT 1);
BEGIN
    IF schema IS NULL THEN
        RETURN payload;
    END IF;
    RETURN oncebox.with_defaults(payload, oncebox.schema_parts(ARRAY[schema], schema), schema);
END $_$;


CREATE FUNCTION oncebox.standing_effect(kind text, key text, tenant text) RETURNS bigint
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.stands(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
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


CREATE FUNCTION oncebox.start_attempt(c oncebox.call, e oncebox.effect, key text, lease bytea, seconds double precision) RETURNS oncebox.effect
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.stem_of(stored_key text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (strpos(stored_key, '#'::text) = 0) THEN stored_key ELSE regexp_replace(stored_key, '(#[0-9]+)+$'::text, ''::text) END;


CREATE FUNCTION oncebox.stop_call(c oncebox.call, s oncebox.survey, v oncebox.verdict) RETURNS oncebox.receipt
    LANGUAGE plpgsql
    AS $$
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


CREATE TABLE oncebox.stopped_call (
    id bigint NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    event_key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    first_key text NOT NULL COLLATE pg_catalog."C",
    run jsonb NOT NULL,
    run_at timestamp with time zone,
    actor text NOT NULL,
    cause text NOT NULL,
    twins bigint[] NOT NULL,
    payload jsonb,
    names jsonb,
    review_at timestamp with time zone,
    effect_id bigint
);


CREATE FUNCTION oncebox.stops_repeated_by(c oncebox.call) RETURNS SETOF oncebox.stopped_call
    LANGUAGE sql STABLE
    AS $$
    SELECT * FROM oncebox.stopped_call s
    WHERE s.event_key = c.event_key AND s.tenant = c.tenant AND s.first_key = c.first_key
      AND s.kind = (c.k).name AND s.effect_id IS NULL
      AND (s.run ->> 'execution' = c.execution OR c.run -> 'resumed' = 'true')
      AND ((c.k).one_per <> '{}' OR (c.names @> s.names) IS NOT FALSE)
$$;


CREATE FUNCTION oncebox.store_execution(x oncebox.execution) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO oncebox.execution SELECT (x).* ON CONFLICT (tenant, event_key, name) DO UPDATE
    SET (matched, heard, told, stopped_kinds, latest) = (x.matched, x.heard, x.told, x.stopped_kinds, x.latest);
END $$;


CREATE FUNCTION oncebox.store_in_place(of_kind text, new_version integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.survey(c oncebox.call) RETURNS oncebox.survey
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.take_back(e oncebox.effect, event text, run_at timestamp with time zone, actor text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.take_turn(c oncebox.call) RETURNS oncebox.call
    LANGUAGE plpgsql
    AS $$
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


CREATE FUNCTION oncebox.target_of(reference text, root jsonb) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE STRICT
    AS $$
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


CREATE FUNCTION oncebox.try_call(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text, matched int8multirange DEFAULT NULL::int8multirange) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_claim(kind text, key text, payload jsonb, run jsonb, actor text, checked_version integer, fault text, tenant text, lease text, seconds double precision, mode text, earlier text) RETURNS oncebox.claim
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text, tenant text DEFAULT NULL::text) RETURNS oncebox.decision_receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.try_declare(kind text, keys json, actor text) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.try_end_attempt(lease text, outcome text, reason text, reply jsonb, result jsonb, call_id text, actor text) RETURNS oncebox.receipt
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


CREATE FUNCTION oncebox.try_plan(kind text, payload jsonb, earlier jsonb, run jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $$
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


CREATE FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text DEFAULT NULL::text) RETURNS oncebox.receipt
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$SELECT oncebox.refusal(NULL, oncebox.turn_away())$$;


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


CREATE FUNCTION oncebox.try_renew(leases text[], seconds double precision, actor text) RETURNS SETOF text
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    WITH held AS (
        SELECT named, e.id FROM unnest(leases) named
        JOIN oncebox.guarded_call g ON g.lease = oncebox.lease_of(oncebox.actor(actor), named)
        JOIN oncebox.effect e ON e.id = g.effect_id AND e.lease_id = oncebox.lease_id_of(g.lease)
        ORDER BY e.id FOR NO KEY UPDATE OF e)
    UPDATE oncebox.effect e SET due_at = clock_timestamp() + make_interval(secs => least(greatest(seconds, 1), 3600))
    FROM held WHERE e.id = held.id RETURNING named
$$;


CREATE FUNCTION oncebox.try_settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text, tenant text, occurred_at timestamp with time zone) RETURNS oncebox.receipt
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
           outcome, oncebox.without_credentials(nullif(result, 'null')), nullif(reason, ''), oncebox.actor(actor),
           occurred_at
    INTO r.at, r.kind, r.tenant, r.reference, r.provider_key, r.outcome, r.result, r.reason, r.actor, r.occurred_at;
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


CREATE FUNCTION oncebox.turn_away() RETURNS text
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE EXCEPTION 'This process is of an older release of Oncebox than the database. Upgrade it to 0.3 or later.'
        USING ERRCODE = 'feature_not_supported';
END $$;


CREATE FUNCTION oncebox.unsure_fields(c oncebox.call, i oncebox.intent, m oncebox.comparison) RETURNS text[]
    LANGUAGE sql STABLE
    AS $$
    SELECT ARRAY(
        SELECT DISTINCT field FROM oncebox.earlier_schemas(c.k, i.created_at) earlier,
            unnest(CASE WHEN earlier <> '{}' THEN earlier || c.schema END) schema,
            oncebox.schema_parts(ARRAY[schema], schema) parts,
            oncebox.with_defaults(c.payload, parts, schema) spelt,
            oncebox.without_defaults(spelt, parts, schema) bare, jsonb_each(spelt) f (field, value)
        WHERE field = ANY (m.conflicts || m.uncorrected) AND jsonb_typeof(value) IN ('object', 'array')
          AND value IS DISTINCT FROM bare -> field)
$$;


CREATE FUNCTION oncebox.was_left_to_agent(effect_id bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i, oncebox.kind k
        WHERE e.id = effect_id AND i.id = effect_id AND k.name = e.kind
          AND (k.may_correct OR i.run ->> 'execution' IS NOT NULL) AND oncebox.is_agents_refusal(e));
END $$;


CREATE FUNCTION oncebox.with_declared(entry json, declared json, server json) RETURNS json
    LANGUAGE sql IMMUTABLE
    AS $$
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


CREATE FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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


CREATE FUNCTION oncebox.without_credentials(value jsonb) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE STRICT
    AS $_$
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
END $_$;


CREATE FUNCTION oncebox.without_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE
    AS $$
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


CREATE TABLE oncebox.alembic_version (
    version_num character varying(32) NOT NULL
);


CREATE TABLE oncebox.answered_call (
    effect_id bigint NOT NULL,
    digest bytea NOT NULL,
    execution text NOT NULL COLLATE pg_catalog."C",
    round smallint NOT NULL
);


CREATE TABLE oncebox.archive_erasure (
    id bigint NOT NULL,
    file integer NOT NULL,
    effect_id bigint,
    tenant text COLLATE pg_catalog."C",
    actor text NOT NULL,
    reason text NOT NULL
);


ALTER TABLE oncebox.archive_erasure ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.archive_erasure_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.archive_file (
    number integer NOT NULL,
    folder text NOT NULL,
    name text NOT NULL,
    digest bytea NOT NULL,
    first_row bigint NOT NULL,
    unerased jsonb NOT NULL
);


ALTER TABLE oncebox.archive_file ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.archive_file_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.archive_mark (
    name uuid NOT NULL,
    at timestamp with time zone NOT NULL
);


CREATE TABLE oncebox.archived_effect (
    event uuid NOT NULL,
    id bigint NOT NULL,
    began_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone NOT NULL,
    shape integer NOT NULL,
    file integer NOT NULL,
    suffix text NOT NULL,
    digests bytea NOT NULL,
    rest jsonb
);


CREATE TABLE oncebox.archived_shape (
    id integer NOT NULL,
    digest bytea NOT NULL,
    kind text NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    traits jsonb NOT NULL
);


ALTER TABLE oncebox.archived_shape ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.archived_shape_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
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


CREATE TABLE oncebox.call_id (
    digest bytea NOT NULL,
    execution text NOT NULL,
    outcome text NOT NULL,
    effect_id bigint,
    cause text,
    twins bigint[],
    differs text[] NOT NULL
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
    hung text[] DEFAULT '{}'::text[] NOT NULL,
    queue text
);


CREATE TABLE oncebox.kind_version (
    kind text NOT NULL,
    version integer NOT NULL,
    definition json NOT NULL,
    remembered_for interval,
    defaults jsonb GENERATED ALWAYS AS (jsonb_path_query_array(((definition -> 'schema'::text))::jsonb, 'strict $.**."default"'::jsonpath, '{}'::jsonb, true)) STORED
);


CREATE VIEW oncebox.rewound_kind AS
 SELECT DISTINCT k.name
   FROM oncebox.rewind r,
    oncebox.kind k
  WHERE ((r.holds_in_place AND k.in_place) OR ((r.verdict IS NULL) AND (((r.catalog_version = ( SELECT max(catalog.version) AS max
           FROM oncebox.catalog)) AND (((r.goes_on ->> k.name))::timestamp with time zone > clock_timestamp())) IS NOT TRUE)));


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
            WHEN ((k.paused_by IS NOT NULL) AND ((e.tenant <> ''::text) AND (oncebox.tenants_for(k.name) IS NOT NULL))) THEN format('The kind %s is paused.'::text, k.name)
            WHEN (k.paused_by IS NOT NULL) THEN format('The kind %s is paused by %s%s.'::text, k.name, k.paused_by, (': '::text || rtrim(k.pause_reason, '.'::text)))
            WHEN ((e.tenant <> ''::text) AND (EXISTS ( SELECT
               FROM oncebox.tenant_pause p
              WHERE ((p.tenant = e.tenant) AND (p.kind = ANY (ARRAY[''::text, e.kind])))))) THEN ( SELECT format('The tenant %s is paused%s by %s%s.'::text, (p.tenant COLLATE "default"), (' for '::text || NULLIF(p.kind, ''::text)), p.paused_by, (': '::text || rtrim(p.reason, '.'::text))) AS format
               FROM oncebox.tenant_pause p
              WHERE ((p.tenant = e.tenant) AND (p.kind = ANY (ARRAY[''::text, e.kind])))
              ORDER BY p.kind
             LIMIT 1)
            WHEN ((e.state = 'proposed'::text) AND (i.run_at > clock_timestamp())) THEN to_char((i.run_at AT TIME ZONE 'UTC'::text), '"Scheduled for "YYYY-MM-DD HH24:MI:SS" UTC."'::text)
            WHEN (k.in_place AND ((e.state = 'ready'::text) OR ((e.state = 'proposed'::text) AND (NOT k.is_gated)))) THEN concat_ws(' '::text, e.reason, to_char((e.state_since AT TIME ZONE 'UTC'::text), '"It runs when its caller makes the call again. Nobody has come for it since "YYYY-MM-DD HH24:MI" UTC."'::text))
            WHEN ((e.state = 'waiting'::text) AND (e.hold_type = 'subject'::text)) THEN COALESCE((('Waiting for effect '::text || NULLIF(COALESCE(( SELECT effect.id
               FROM oncebox.effect
              WHERE ((effect.subject = e.subject) AND effect.has_turn AND (effect.finished_at IS NULL))), ( SELECT min(effect.id) AS min
               FROM oncebox.effect
              WHERE ((effect.subject = e.subject) AND (effect.finished_at IS NULL)))), e.id)) || ', which has the same subject.'::text), 'Its turn has come.'::text)
            WHEN ((e.state <> 'waiting'::text) AND (EXISTS ( SELECT
               FROM oncebox.effect o
              WHERE ((o.line = e.line) AND (o.id < e.id) AND (o.finished_at IS NULL) AND (o.state = ANY (ARRAY['ready'::text, 'running'::text])))))) THEN 'Waiting for an earlier effect of its kind, which is sent first.'::text
            WHEN ((e.state <> 'waiting'::text) AND ( SELECT bool_and((k.name = ANY (dispatcher.hung))) AS bool_and
               FROM oncebox.dispatcher
              WHERE ((k.name = ANY (dispatcher.kinds)) AND (dispatcher.seen_at > (clock_timestamp() - '00:00:30'::interval))))) THEN format('Every slot of %s is taken by a call that hangs. Restart its dispatchers.'::text, k.name)
            WHEN ((e.state <> 'waiting'::text) AND (e.tenant <> ''::text) AND ( SELECT bool_and(((((chr(31) || e.tenant) || chr(31)) || k.name) = ANY (dispatcher.hung))) AS bool_and
               FROM oncebox.dispatcher
              WHERE ((k.name = ANY (dispatcher.kinds)) AND (dispatcher.seen_at > (clock_timestamp() - '00:00:30'::interval))))) THEN format('Every slot that this tenant may have of %s is taken by a call that hangs. Restart its dispatchers.'::text, k.name)
            WHEN ((e.state <> 'waiting'::text) AND ( SELECT (breaker.open_until IS NOT NULL)
               FROM oncebox.breaker
              WHERE (breaker.name = concat(((chr(31) || NULLIF(e.tenant, ''::text)) || chr(31)), k.breaker)))) THEN format('The provider is failing, so the breaker %s lets only probes through.'::text, k.breaker)
            WHEN ((e.state <> 'waiting'::text) AND (e.attempt = 0) AND (k.limits <> '{}'::text[])) THEN format('Waiting for its turn under the limit %s.'::text, array_to_string(k.limits, ', '::text))
            WHEN ((e.reason IS NULL) AND (NOT (EXISTS ( SELECT
               FROM oncebox.dispatcher
              WHERE ((k.name = ANY (dispatcher.kinds)) AND (dispatcher.seen_at > (clock_timestamp() - '00:00:30'::interval))))))) THEN 'Waiting for a dispatcher. None is running for this kind, so start `oncebox dispatch`.'::text
            WHEN ((e.reason IS NULL) AND (e.tenant <> ''::text) AND ( SELECT (o.state_since < (clock_timestamp() - '00:00:02'::interval))
               FROM oncebox.effect o
              WHERE (((o.kind = e.kind) AND (o.state = 'running'::text) AND (o.tenant = e.tenant)) AND (o.tenant <> ''::text) AND (o.state <> ALL (ARRAY['done'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text])))
              ORDER BY o.due_at
             LIMIT 1)) THEN 'Waiting for earlier calls of this tenant, which its provider is slow to answer.'::text
            WHEN ((e.reason IS NULL) AND (e.tenant <> ''::text) AND (e.due_at < (clock_timestamp() - '00:00:02'::interval)) AND ( SELECT (o.state_since < (clock_timestamp() - '00:00:02'::interval))
               FROM oncebox.effect o
              WHERE (((o.kind = e.kind) AND (o.state = 'running'::text)) AND (o.finished_at IS NULL))
              ORDER BY o.due_at
             LIMIT 1)) THEN 'Waiting for a slot, while the providers of other tenants are slow to answer.'::text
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
            WHEN ((e.state = ANY (ARRAY['proposed'::text, 'waiting'::text, 'ready'::text])) OR ((e.state = 'running'::text) AND (e.due_at > clock_timestamp()))) THEN e.due_at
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
            WHEN (e.state = 'failed'::text) THEN oncebox.is_open_refusal(e.id)
            ELSE (e.correctable AND (i.replacements < 5) AND (e.ask IS NULL))
        END AS correctable,
    (i.run ->> 'conversation'::text) AS conversation,
    NULLIF(e.tenant, ''::text) AS tenant,
    e.reference,
    e.followed_by,
    e.twins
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
    effect_detail.reference,
    effect_detail.followed_by,
    effect_detail.twins
   FROM oncebox.effect_detail
  WHERE (( SELECT (has_table_privilege(('oncebox.effect'::regclass)::oid, 'SELECT'::text) AND ((current_setting('oncebox.tenants'::text, true) <> ''::text) IS NOT TRUE))) OR (effect_detail.kind = ANY (ARRAY( SELECT kind.name
           FROM oncebox.kind
          WHERE (oncebox.tenants_for(kind.name) IS NULL)))) OR ((effect_detail.kind, effect_detail.tenant) IN ( SELECT kind.name,
            unnest(oncebox.tenants_for(kind.name)) AS unnest
           FROM oncebox.kind)));


CREATE TABLE oncebox.fact_turn (
    digest text NOT NULL,
    effect_id bigint NOT NULL
);


CREATE TABLE oncebox.guarded_call (
    lease bytea NOT NULL,
    effect_id bigint NOT NULL,
    attempt integer,
    call bytea NOT NULL,
    event_key text NOT NULL,
    execution text,
    outcome text NOT NULL,
    cause text,
    twins bigint[]
);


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


CREATE TABLE oncebox.in_place_kind (
    name text NOT NULL,
    entry json,
    declared json
);


CREATE TABLE oncebox.installation (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    namespace text NOT NULL
);


ALTER TABLE oncebox.intent ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.intent_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.keyless_call (
    call text NOT NULL,
    tenant text NOT NULL,
    caller bytea NOT NULL,
    event_key text NOT NULL,
    at timestamp with time zone NOT NULL,
    is_answered boolean NOT NULL
);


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
    oncebox.tenants_for(k.name) AS tenants,
    k.each_call,
    (k.is_follow_up AND (NOT oncebox.is_granted_by_name(k.name))) AS is_follow_up,
    k.in_place,
    k.observe,
    ((((v.definition -> 'declared'::text))::jsonb ? 'schema'::text) IS TRUE) AS checks_its_own_payload,
    (COALESCE((v.definition -> 'tool'::text), (v.definition -> 'mcp'::text)) ->> 'server'::text) AS server
   FROM (oncebox.kind k
     JOIN oncebox.kind_version v ON (((v.kind = k.name) AND (v.version = k.version))))
  WHERE ((NOT k.removed) AND oncebox.may_use(k.name));


CREATE TABLE oncebox.likeness (
    effect_id bigint NOT NULL,
    digest bytea NOT NULL,
    as_given bytea
);


CREATE TABLE oncebox.lineage (
    is_only boolean DEFAULT true NOT NULL,
    identity text,
    quiet_since timestamp with time zone NOT NULL,
    CONSTRAINT lineage_is_only_check CHECK (is_only)
);


CREATE TABLE oncebox.lost_call (
    tenant text NOT NULL COLLATE pg_catalog."C",
    event_key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    payload_digest text NOT NULL,
    since timestamp with time zone NOT NULL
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
    rewind bigint NOT NULL,
    payload_digest text
);


CREATE TABLE oncebox.lost_event (
    kind text NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    event_key text NOT NULL COLLATE pg_catalog."C",
    since timestamp with time zone NOT NULL
);


CREATE TABLE oncebox.mcp_server (
    name text NOT NULL,
    definition json NOT NULL
);


CREATE TABLE oncebox.oauth_tokens (
    name text NOT NULL,
    sealed text
);


CREATE TABLE oncebox.observation (
    effect_id bigint NOT NULL,
    look_at timestamp with time zone,
    kind text NOT NULL,
    would text
);


CREATE TABLE oncebox.pending_follow_up (
    id bigint NOT NULL,
    effect_id bigint NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    task text NOT NULL,
    attempt integer,
    due_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT pending_follow_up_task_check CHECK ((task = ANY (ARRAY['wake'::text, 'notify'::text, 'undo'::text])))
);


ALTER TABLE oncebox.pending_follow_up ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.pending_follow_up_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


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


CREATE TABLE oncebox.role_grant (
    role name NOT NULL,
    kind text,
    tenant text,
    settles boolean DEFAULT false NOT NULL,
    id bigint NOT NULL
);


ALTER TABLE oncebox.role_grant ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.role_grant_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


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


CREATE TABLE oncebox.tenant_tally (
    tenant text NOT NULL COLLATE pg_catalog."C",
    span integer NOT NULL,
    at timestamp with time zone NOT NULL,
    counts jsonb NOT NULL
)
WITH (fillfactor='70');


CREATE VIEW oncebox.scoped_tally AS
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
  WHERE (t.tenant = ANY ((current_setting('oncebox.tenants'::text))::text[]));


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


CREATE TABLE oncebox.spending (
    effect_id bigint NOT NULL,
    budget text NOT NULL,
    scope text NOT NULL,
    amount numeric NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    returned numeric DEFAULT 0 NOT NULL,
    CONSTRAINT spending_amount_check CHECK ((amount >= (0)::numeric))
);


CREATE TABLE oncebox.spending_change (
    budget text NOT NULL,
    scope text NOT NULL,
    id bigint NOT NULL,
    at timestamp with time zone NOT NULL,
    amount numeric NOT NULL
);


ALTER TABLE oncebox.spending_change ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME oncebox.spending_change_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


CREATE TABLE oncebox.spending_total (
    budget text NOT NULL,
    scope text NOT NULL,
    since timestamp with time zone NOT NULL,
    amount numeric NOT NULL
)
WITH (fillfactor='50');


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


CREATE TABLE oncebox.term (
    hash bigint NOT NULL,
    effect_id bigint NOT NULL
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
    CONSTRAINT token_roles_check CHECK (((roles <> '{}'::text[]) AND (roles <@ '{agent,approver,operator,viewer,reporter,delegate}'::text[])))
);


CREATE VIEW oncebox.transition AS
 SELECT "*VALUES*".column1 AS event,
    "*VALUES*".column2 AS sources,
    "*VALUES*".column3 AS targets,
    "*VALUES*".column4 AS cause
   FROM (VALUES ('recorded'::text,'{new}'::text[],'{proposed}'::text[],'An agent recorded it.'::text), ('replaced'::text,'{rejected}'::text[],'{proposed}'::text[],'The agent corrected a rejected payload.'::text), ('replaced'::text,'{failed}'::text[],'{proposed}'::text[],'The agent corrected what the provider refused.'::text), ('rescheduled'::text,'{proposed,waiting,awaiting_approval,ready}'::text[],'{proposed}'::text[],'The agent gave it a new time.'::text), ('called_off'::text,'{proposed,waiting,awaiting_approval,ready}'::text[],'{cancelled}'::text[],'The agent cancelled it.'::text), ('held'::text,'{proposed,waiting,ready}'::text[],'{waiting}'::text[],'Something that it needs is missing.'::text), ('held'::text,'{ready}'::text[],'{ready}'::text[],'It may have been sent, so it is held past the gate.'::text), ('rejected'::text,'{proposed,waiting,ready}'::text[],'{rejected}'::text[],'Its schema, a check or a rule stopped it.'::text), ('sent_back'::text,'{proposed,waiting}'::text[],'{awaiting_approval,failed}'::text[],'A person''s correction did not pass.'::text), ('sent_to_review'::text,'{proposed,waiting}'::text[],'{awaiting_approval}'::text[],'A rule or a budget needs a person.'::text), ('allowed'::text,'{proposed,waiting}'::text[],'{ready}'::text[],'It passed the gate.'::text), ('unmasked'::text,'{proposed,waiting,ready}'::text[],'{proposed}'::text[],'A value in it turned out to be no secret.'::text), ('mended'::text,'{proposed,waiting,ready}'::text[],'{proposed}'::text[],'The template of its payload works now.'::text), ('regated'::text,'{ready}'::text[],'{proposed}'::text[],'Its kind or connection changed, or its facts grew old.'::text), ('expired'::text,'{proposed,waiting,awaiting_approval,ready}'::text[],'{cancelled}'::text[],'It was not sent within expires_after.'::text), ('claimed'::text,'{proposed,waiting,ready}'::text[],'{running}'::text[],'A dispatcher or its caller took a lease on it.'::text), ('claimed'::text,'{in_doubt}'::text[],'{running}'::text[],'Its caller came again, and a repeat is safe.'::text), ('window_closed'::text,'{ready}'::text[],'{in_doubt}'::text[],'The provider may have forgotten its key.'::text), ('account_changed'::text,'{ready}'::text[],'{in_doubt}'::text[],'Its connection now names another account.'::text), ('confirmed'::text,'{running}'::text[],'{done}'::text[],'The provider confirmed the call.'::text), ('accepted'::text,'{running}'::text[],'{done,accepted}'::text[],'The provider will answer later.'::text), ('not_sent'::text,'{running}'::text[],'{ready,done,failed,in_doubt}'::text[],'The call did nothing.'::text), ('refused'::text,'{running}'::text[],'{done,failed,in_doubt}'::text[],'The provider said no.'::text), ('unknown'::text,'{running}'::text[],'{ready,done,in_doubt}'::text[],'The call may have acted.'::text), ('errored'::text,'{running}'::text[],'{done,errored,in_doubt}'::text[],'A guarded tool gave its caller an error.'::text), ('paused'::text,'{running}'::text[],'{ready,done,in_doubt}'::text[],'A guarded tool paused its run.'::text), ('lease_lost'::text,'{running}'::text[],'{ready,done,failed,in_doubt}'::text[],'Its dispatcher or its caller fell silent.'::text), ('late_errored'::text,'{in_doubt}'::text[],'{errored}'::text[],'A caller that had fallen silent got an error.'::text), ('late_confirmed'::text,'{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}'::text[],'{done}'::text[],'An old attempt was confirmed.'::text), ('late_accepted'::text,'{proposed,waiting,awaiting_approval,ready,in_doubt}'::text[],'{accepted}'::text[],'An old attempt was accepted.'::text), ('overdue'::text,'{accepted}'::text[],'{in_doubt}'::text[],'No report came by its deadline.'::text), ('rewound'::text,'{proposed,waiting,ready}'::text[],'{ready}'::text[],'It may have been sent in a gap, and has a key.'::text), ('rewound'::text,'{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled}'::text[],'{in_doubt}'::text[],'It may have been sent in a gap.'::text), ('reported'::text,'{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}'::text[],'{done}'::text[],'It says that it happened.'::text), ('reported'::text,'{ready,done,in_doubt,accepted}'::text[],'{failed}'::text[],'It failed, or was returned.'::text), ('looked_up'::text,'{in_doubt}'::text[],'{in_doubt}'::text[],'The answer proved nothing.'::text), ('looked_up'::text,'{accepted}'::text[],'{accepted}'::text[],'It has not ended yet.'::text), ('found'::text,'{in_doubt,accepted}'::text[],'{done}'::text[],'The provider has it.'::text), ('found_failed'::text,'{in_doubt,accepted}'::text[],'{failed}'::text[],'The provider shows it as failed.'::text), ('found_absent'::text,'{in_doubt}'::text[],'{proposed,failed,cancelled}'::text[],'The provider lacks it.'::text), ('approved'::text,'{awaiting_approval}'::text[],'{proposed,awaiting_approval}'::text[],'An approver said yes.'::text), ('approved'::text,'{proposed}'::text[],'{proposed}'::text[],'Another said yes before a correction was judged.'::text), ('voided'::text,'{proposed,waiting,awaiting_approval,ready}'::text[],'{proposed}'::text[],'An approval by a stolen token was taken back.'::text), ('declined'::text,'{awaiting_approval}'::text[],'{rejected}'::text[],'An approver said no.'::text), ('cancelled'::text,'{proposed,waiting,awaiting_approval,ready}'::text[],'{cancelled}'::text[],'It was cancelled, or its event was undone.'::text), ('cancelled'::text,'{ready}'::text[],'{in_doubt}'::text[],'It was cancelled, but may have been sent.'::text), ('retried'::text,'{failed}'::text[],'{proposed}'::text[],'An operator retried it.'::text), ('resolved'::text,'{in_doubt}'::text[],'{proposed,done,failed,cancelled}'::text[],'An operator settled it.'::text)) "*VALUES*";


CREATE TABLE oncebox.turn (
    digest bytea NOT NULL,
    began_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
)
WITH (fillfactor='90');


CREATE TABLE oncebox.undo_request (
    event_key text NOT NULL COLLATE pg_catalog."C",
    actor text NOT NULL,
    reason text,
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    is_open boolean DEFAULT true NOT NULL
);


CREATE TABLE oncebox.witness (
    name text NOT NULL,
    beat bigint DEFAULT 0 NOT NULL,
    at timestamp with time zone,
    joined_at timestamp with time zone,
    saw_upto timestamp with time zone,
    owes boolean DEFAULT false NOT NULL,
    told_of bigint,
    is_retired boolean DEFAULT false NOT NULL
)
WITH (fillfactor='20');


CREATE TABLE public.suppliers (
    id text,
    active boolean,
    price numeric
);


INSERT INTO oncebox.alembic_version VALUES ('0014');


INSERT INTO oncebox.answered_call VALUES (7, '\x1bd8d755bc85aea5ad7e036c183dfcbdc478d4431ba855718636ed359299b768', '1797766f-c0f1-4804-888a-fae99349f282', 0);
INSERT INTO oncebox.answered_call VALUES (18, '\xeaee9d2174ed163c860e6b7d97cce73053b32c03c782bd0b8d8b99bd0f240383', '1692aee5-6d24-41c9-96a2-554460982bc2', 0);


INSERT INTO oncebox.catalog VALUES (1, '{"namespace":"released","limits":{},"plain":[],"kinds":{"charge":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"]},"refund":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d"},"text":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d"},"receipt":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d"},"order":{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"},"stable":true}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d"},"numbered":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"several":5,"may_correct":true},"corrected":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"may_correct":true},"single":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"]},"line":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"one_per":["charge"],"several":2},"keyed_row":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"order":"{{ key }}"}},"fill_defaults":false,"may_differ":["note"]}}}', '2027-01-02 20:11:51.230884+00', 'test');
INSERT INTO oncebox.catalog VALUES (2, '{"namespace":"released","limits":{},"plain":[],"kinds":{"charge":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"]},"refund":{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d"},"text":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d"},"receipt":{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d"},"order":{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"},"stable":true}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d"},"numbered":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"several":5,"may_correct":true},"corrected":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"may_correct":true},"single":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"]},"line":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"one_per":["charge"],"several":2},"keyed_row":{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"order":"{{ key }}"}},"fill_defaults":false,"may_differ":["note"]}}}', '2027-01-02 20:11:53.526578+00', 'role:postgres');


INSERT INTO oncebox.decision VALUES ('erased', 'default', '2027-01-02 20:11:53.672415+00', 'role:postgres', NULL, '{26}', '');


INSERT INTO oncebox.dispatcher VALUES ('host:15905:c5e5', '{charge,refund,text,receipt,order,numbered,corrected,single,line,keyed_row,buy_label}', '2027-01-02 20:11:53.644856+00', '{}', '0.3.0', '{}', NULL);


INSERT INTO oncebox.effect VALUES (1, '2027-01-02 20:11:52.754743+00', '2027-01-02 20:11:52.754743+00', '2027-01-02 20:11:52.754744+00', NULL, '2027-01-02 20:11:51.436077+00', NULL, NULL, NULL, NULL, 0.07010431900562253, 1, 1, 1, 0, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'done', NULL, '001432a9-02b2-5d8a-8bd5-afaa5e6114d0', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 1}, "status": 200}', '{"id": 1}', 133, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -8706910839230422749, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (2, '2027-01-02 20:11:52.833414+00', '2027-01-02 20:11:52.833415+00', '2027-01-02 20:11:52.833415+00', NULL, '2027-01-02 20:11:52.816417+00', NULL, NULL, NULL, NULL, 0.012278649002837483, 1, 1, 1, 0, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'failed', 'The provider answered 422.', '56ae2042-89fb-5757-be68-e8b6f1314c88', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 422}', NULL, 117, NULL, NULL, NULL, '', NULL, false, NULL, NULL, 3, NULL, NULL, -8706910839230422749, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (3, '2027-01-02 20:11:52.875576+00', '2027-01-02 20:11:52.875578+00', '2027-01-02 20:11:52.875579+00', NULL, '2027-01-02 20:11:52.854055+00', NULL, NULL, NULL, NULL, 0.014572434993169736, 1, 1, 1, 0, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'done', NULL, '75f64f3b-9be1-5f7a-b281-684f0ba5801b', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 2}, "status": 200}', '{"id": 2}', 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -8706910839230422749, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (4, '2027-01-02 20:11:52.908158+00', '2027-01-02 20:11:52.908159+00', '2027-01-02 20:11:52.908159+00', NULL, '2027-01-02 20:11:52.886049+00', NULL, NULL, NULL, NULL, 0.017364245999488048, 1, 1, 1, 0, 1, true, false, false, false, false, 'numbered', NULL, NULL, 'done', NULL, '2009795f-c0f3-51ee-9228-38308b8baea5', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 3}, "status": 200}', '{"id": 3}', 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -8706910839230422749, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (5, '2027-01-02 20:11:52.937441+00', '2027-01-02 20:11:52.937443+00', '2027-01-02 20:11:52.937443+00', NULL, '2027-01-02 20:11:52.917207+00', NULL, NULL, NULL, NULL, 0.016046618002292234, 1, 1, 1, 0, 1, true, false, false, false, false, 'corrected', NULL, NULL, 'failed', 'The provider answered 422.', '18c11948-a18b-5a43-abeb-8d761f6b1932', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 422}', NULL, 120, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -5003002918932807681, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (6, '2027-01-02 20:11:52.971647+00', '2027-01-02 20:11:52.971648+00', '2027-01-02 20:11:52.971649+00', NULL, '2027-01-02 20:11:52.95161+00', NULL, NULL, NULL, NULL, 0.014179018005961552, 1, 1, 1, 0, 1, true, false, false, false, false, 'corrected', NULL, NULL, 'done', NULL, 'fb9dac99-3024-5020-963e-05edf172f79c', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 4}, "status": 200}', '{"id": 4}', 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -5003002918932807681, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (7, '2027-01-02 20:11:52.997544+00', '2027-01-02 20:11:52.997545+00', '2027-01-02 20:11:52.997546+00', NULL, '2027-01-02 20:11:52.980353+00', NULL, NULL, NULL, NULL, 0.012674603996856604, 1, 1, 1, 0, 1, true, false, false, false, false, 'single', NULL, NULL, 'done', NULL, 'a07fac16-09b9-5f06-9d09-c600058b874a', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 5}, "status": 200}', '{"id": 5}', 143, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 686588448299076884, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (8, '2027-01-02 20:11:53.04949+00', '2027-01-02 20:11:53.049492+00', '2027-01-02 20:11:53.049492+00', NULL, '2027-01-02 20:11:53.021407+00', NULL, NULL, NULL, NULL, 0.010390303003077861, 1, 1, 1, 0, 1, true, false, false, false, false, 'line', NULL, NULL, 'done', NULL, '3350f938-cad3-5c60-be19-3ad7f2d58fa6', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 6}, "status": 200}', '{"id": 6}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -1126624003835439270, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (9, '2027-01-02 20:11:53.082768+00', '2027-01-02 20:11:53.082769+00', '2027-01-02 20:11:53.08277+00', NULL, '2027-01-02 20:11:53.057295+00', NULL, NULL, NULL, NULL, 0.018463666005118284, 1, 1, 1, 0, 1, true, false, false, false, false, 'line', NULL, NULL, 'done', NULL, '4ce786ea-28c1-5096-a3fb-4df535311291', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 7}, "status": 200}', '{"id": 7}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -1126624003835439270, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (10, '2027-01-02 20:11:53.111862+00', '2027-01-02 20:11:53.111864+00', '2027-01-02 20:11:53.111864+00', NULL, '2027-01-02 20:11:53.089882+00', NULL, NULL, NULL, NULL, 0.012980079001863487, 1, 1, 1, 0, 1, true, false, false, false, false, 'line', NULL, NULL, 'done', NULL, 'ab8e02ed-5932-59d1-8256-b37f8b698e70', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 8}, "status": 200}', '{"id": 8}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -1126624003835439270, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (11, '2027-01-02 20:11:53.130305+00', '2027-01-02 20:11:53.130306+00', '2027-01-02 20:11:53.130307+00', NULL, '2027-01-02 20:11:53.119317+00', NULL, NULL, NULL, NULL, 0.00802942700101994, 1, 1, 1, 0, 1, true, false, false, false, false, 'keyed_row', NULL, NULL, 'done', NULL, '614322db-450f-5fc4-8ce5-59ba511fce33', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 9}, "status": 200}', '{"id": 9}', 114, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 5866093329491016871, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (12, '2027-01-02 20:11:53.153441+00', '2027-01-02 20:11:53.153442+00', '2027-01-02 20:11:53.153443+00', NULL, '2027-01-02 20:11:53.140176+00', NULL, NULL, NULL, NULL, 0.0066105500009143725, 1, 1, 1, 0, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'done', 'Erased by user:operator.', 'f3cf5edc-5bdf-5d91-80d0-9b0e6560a5a7', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 135, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -6372044864459754546, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (13, '2027-01-02 20:11:53.170928+00', '2027-01-02 20:11:53.170928+00', '2027-01-02 20:11:53.170929+00', NULL, '2027-01-02 20:11:53.162213+00', NULL, NULL, NULL, NULL, 0.006027399998856708, 1, 1, 1, 0, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'failed', 'Erased by user:operator.', '59d0ed01-d0d3-51db-8284-e2fd7bcdefca', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 119, NULL, NULL, NULL, '', NULL, false, NULL, NULL, 14, NULL, NULL, -6372044864459754546, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (14, '2027-01-02 20:11:53.208452+00', '2027-01-02 20:11:53.208453+00', '2027-01-02 20:11:53.208454+00', NULL, '2027-01-02 20:11:53.183159+00', NULL, NULL, NULL, NULL, 0.01830068499839399, 1, 1, 1, 0, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'done', 'Erased by user:operator.', 'fa484806-afbc-5d86-a580-b8b39e5ec4db', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 118, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -6372044864459754546, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (15, '2027-01-02 20:11:53.230192+00', '2027-01-02 20:11:53.230193+00', '2027-01-02 20:11:53.230193+00', NULL, '2027-01-02 20:11:53.214198+00', NULL, NULL, NULL, NULL, 0.010810284002218395, 1, 1, 1, 0, 1, true, false, false, true, false, 'numbered', NULL, NULL, 'done', 'Erased by user:operator.', '59886337-2500-5e32-93ba-261b9e8fd88e', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 118, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -6372044864459754546, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (16, '2027-01-02 20:11:53.257897+00', '2027-01-02 20:11:53.257898+00', '2027-01-02 20:11:53.257899+00', NULL, '2027-01-02 20:11:53.236894+00', NULL, NULL, NULL, NULL, 0.016453809999802615, 1, 1, 1, 0, 1, true, false, false, true, false, 'corrected', NULL, NULL, 'failed', 'Erased by user:operator.', '4eee7444-89a7-5472-adae-0cc3a258a1ff', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 122, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -8469012681030727534, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (17, '2027-01-02 20:11:53.277723+00', '2027-01-02 20:11:53.277724+00', '2027-01-02 20:11:53.277724+00', NULL, '2027-01-02 20:11:53.267583+00', NULL, NULL, NULL, NULL, 0.005713001002732199, 1, 1, 1, 0, 1, true, false, false, true, false, 'corrected', NULL, NULL, 'done', 'Erased by user:operator.', '50796d20-9761-5349-b9a8-47038b254988', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 118, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, -8469012681030727534, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (18, '2027-01-02 20:11:53.303758+00', '2027-01-02 20:11:53.303759+00', '2027-01-02 20:11:53.303759+00', NULL, '2027-01-02 20:11:53.283363+00', NULL, NULL, NULL, NULL, 0.00973914899805095, 1, 1, 1, 0, 1, true, false, false, true, false, 'single', NULL, NULL, 'done', 'Erased by user:operator.', '14d6f63f-7482-510c-9a21-be0bb65124ab', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 145, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 2124582135891823692, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (24, '2027-01-02 20:11:53.631232+00', '2027-01-02 20:11:53.631233+00', '2027-01-02 20:11:53.631233+00', NULL, '2027-01-02 20:11:53.613058+00', NULL, NULL, NULL, NULL, 0.015256555001542438, 1, 1, 1, 0, 1, true, false, false, false, false, 'charge', NULL, NULL, 'done', NULL, '1c40ea1c-a3ff-57ee-a0d1-f14e8e675249', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 19}, "status": 200}', '{"id": 19}', 103, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (26, '2027-01-02 20:11:53.686226+00', '2027-01-02 20:11:53.686227+00', '2027-01-02 20:11:53.686228+00', NULL, '2027-01-02 20:11:53.674679+00', NULL, NULL, NULL, NULL, 0.005657868998241611, 1, 1, 1, 0, 1, true, false, false, true, false, 'charge', NULL, NULL, 'done', 'Erased by user:operator: The customer asked.', '7ef060a0-6e3d-50dc-b536-95bea9a6f75b', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 74, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (27, '2027-01-02 20:11:53.758873+00', '2027-01-02 20:11:53.758874+00', '2027-01-02 20:11:53.758875+00', NULL, '2027-01-02 20:11:53.748684+00', NULL, NULL, NULL, NULL, 0.007536946002801415, 1, 1, 1, 0, 1, true, false, false, false, false, 'refund', NULL, NULL, 'failed', 'The provider answered 402.', '5a070db1-ac99-5cbc-8200-b5d3aa0b06d3', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 402}', NULL, 17, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (28, '2027-01-02 20:11:53.783626+00', '2027-01-02 20:11:53.783627+00', NULL, NULL, '2027-01-02 20:11:53.775182+00', NULL, NULL, '2027-01-02 20:11:53.77995+00', NULL, 0.0058033440000144765, 1, 1, 1, 0, 1, true, false, false, false, false, 'text', NULL, NULL, 'in_doubt', 'The provider answered 500. It may have happened, and a repeat is not safe.', '9372d353-7d2b-5102-8b5e-c7474d86811d', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": null}, "status": 500}', NULL, 2, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (29, '2027-01-02 20:11:53.833261+00', '2027-01-02 20:11:53.833262+00', '2027-01-02 20:11:53.833262+00', '2027-01-02 20:11:53.833262+00', '2027-01-02 20:11:53.800769+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, true, false, false, false, 'order', NULL, NULL, 'rejected', 'No active supplier SUP-0.', NULL, NULL, '{"supplier": null}', '{}', '{"rule": null, "decision": "reject"}', NULL, NULL, NULL, NULL, NULL, 36, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (30, '2027-01-02 20:11:53.867654+00', '2027-01-02 20:11:53.867656+00', '2027-01-02 20:11:53.867656+00', '2027-01-02 20:11:53.857608+00', '2027-01-02 20:11:53.84155+00', NULL, NULL, NULL, NULL, 0.0074547080002957955, 1, 1, 1, 0, 1, true, false, false, false, false, 'order', NULL, NULL, 'done', NULL, '0a4061e0-8366-5f2c-94d6-d8a306c077b0', NULL, '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"rule": "small", "budgets": [{"left": 2000, "name": "purchasing", "amount": 50}], "decision": "allow"}', NULL, NULL, NULL, '{"body": {"id": 21}, "status": 200}', '{"id": 21}', 38, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (32, '2027-01-02 20:11:54.294723+00', '2027-01-02 20:11:54.249568+00', NULL, '2027-01-02 20:11:54.249569+00', '2027-01-02 20:11:54.235829+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, false, false, false, false, 'order', NULL, NULL, 'awaiting_approval', 'Approved by user:first. It needs 1 more.', NULL, NULL, '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"over": [], "rule": "large", "budgets": [{"left": 1050, "name": "purchasing", "amount": 700}], "request": "bcef2338da47047730a39ae667c18855a0a2bbd1d46b1f4f42a2cd0bc86fb22e", "decision": "review", "approvals": 2, "approvers": []}', '[{"at": "2027-01-02T20:11:54.290297Z", "by": "user:first", "reason": null}]', NULL, NULL, NULL, NULL, 39, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (33, '2027-01-02 20:11:56.322095+00', '2027-01-02 20:11:54.322096+00', NULL, NULL, '2027-01-02 20:11:54.308769+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, 1, false, false, false, false, false, 'receipt', NULL, NULL, 'waiting', 'Waiting for charge, which is not recorded for this event.', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 53, 'aae907e3e56d226de0e626d2', NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'arrival', false, NULL);
INSERT INTO oncebox.effect VALUES (34, '2027-01-02 20:11:54.371337+00', '2027-01-02 20:11:54.371337+00', '2027-01-02 20:11:54.371338+00', NULL, '2099-01-01 00:00:00+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'charge', NULL, NULL, 'cancelled', 'Cancelled by user:operator.', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 13, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (35, '2027-01-02 20:11:55.25001+00', '2027-01-02 20:11:54.442249+00', NULL, NULL, '2027-01-02 20:11:54.388058+00', NULL, NULL, '2027-01-02 20:11:54.394439+00', NULL, 0.858418650386594, 1, 1, 1, 0, 1, true, false, false, false, false, 'refund', NULL, NULL, 'ready', 'The provider answered 503. Next try after 807.8ms.', '60b4f9bf-9006-5a30-a418-5b9604f5502a', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"body": {"id": 23}, "status": 503}', NULL, 16, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (37, '2027-01-02 20:11:54.499941+00', '2027-01-02 20:11:54.499989+00', NULL, NULL, '2027-01-02 20:11:54.499941+00', NULL, NULL, NULL, NULL, 0, 0, 0, 1, 0, NULL, false, false, false, false, false, 'charge', NULL, NULL, 'proposed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 74, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (19, '2027-01-02 20:11:53.358734+00', '2027-01-02 20:11:53.358735+00', '2027-01-02 20:11:53.358736+00', NULL, '2027-01-02 20:11:53.327322+00', NULL, NULL, NULL, NULL, 0.0063121889979811385, 1, 1, 1, 0, 1, true, false, false, true, false, 'line', NULL, NULL, 'done', 'Erased by user:operator.', '12208053-1401-5f38-8852-58d55b7725c8', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 5919776071804257578, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (20, '2027-01-02 20:11:53.381214+00', '2027-01-02 20:11:53.381215+00', '2027-01-02 20:11:53.381215+00', NULL, '2027-01-02 20:11:53.366466+00', NULL, NULL, NULL, NULL, 0.009661727002821863, 1, 1, 1, 0, 1, true, false, false, true, false, 'line', NULL, NULL, 'done', 'Erased by user:operator.', '5f41ee48-ef46-5d25-a14f-72e69282fb11', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 5919776071804257578, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (21, '2027-01-02 20:11:53.396746+00', '2027-01-02 20:11:53.396747+00', '2027-01-02 20:11:53.396747+00', NULL, '2027-01-02 20:11:53.385663+00', NULL, NULL, NULL, NULL, 0.004661752995161805, 1, 1, 1, 0, 1, true, false, false, true, false, 'line', NULL, NULL, 'done', 'Erased by user:operator.', '78ebc790-bf9a-501a-a606-653c7b02453e', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 5919776071804257578, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (22, '2027-01-02 20:11:53.407992+00', '2027-01-02 20:11:53.407993+00', '2027-01-02 20:11:53.407993+00', NULL, '2027-01-02 20:11:53.400934+00', NULL, NULL, NULL, NULL, 0.004722733996459283, 1, 1, 1, 0, 1, true, false, false, true, false, 'keyed_row', NULL, NULL, 'done', 'Erased by user:operator.', '3dadc5da-b53d-595b-861d-5593a24f8747', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 116, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, 6702223384569610146, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (23, '2027-01-02 20:11:53.608404+00', '2027-01-02 20:11:53.609674+00', '2027-01-02 20:11:53.609511+00', NULL, '2027-01-02 20:11:53.576491+00', NULL, NULL, NULL, NULL, 0, 1, 1, 1, 0, 2, true, false, false, false, false, 'buy_label', NULL, NULL, 'done', NULL, 'f91ab298-e6f9-0750-d4f8-556fca9a88c2', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"json": "{\"label\":\"L-1\"}"}', '{"label": "L-1"}', 71, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (31, '2027-01-02 20:11:54.207145+00', '2027-01-02 20:11:54.207145+00', '2027-01-02 20:11:54.207146+00', '2027-01-02 20:11:54.200959+00', '2027-01-02 20:11:53.88776+00', NULL, NULL, NULL, NULL, 0.004559721004625317, 1, 1, 3, 0, 1, true, false, false, false, false, 'order', NULL, NULL, 'done', NULL, 'ac3c93a5-d148-5ddd-a807-138efcb0f03d', '{"quantity": 900, "supplier": "SUP-42"}', '{"supplier": {"price": 38.0, "active": true}}', '{}', '{"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 900}], "request": "c7ea26c6b25ab102dd85614c59ac78035e727cca77a584519f70d45dffb5c2e5", "decision": "review", "approvals": 2, "approvers": []}', '[{"at": "2027-01-02T20:11:53.949055Z", "by": "user:first", "reason": null}, {"at": "2027-01-02T20:11:54.001543Z", "by": "user:second", "reason": "Stock is short"}]', NULL, NULL, '{"body": {"id": 22}, "status": 200}', '{"id": 22}', 40, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);
INSERT INTO oncebox.effect VALUES (36, '2027-01-02 20:11:56.460385+00', '2027-01-02 20:11:54.460386+00', NULL, NULL, '2027-01-02 20:11:54.456098+00', NULL, NULL, NULL, 435954610518214238, 0, 1, 1, 1, 0, 1, false, false, false, false, false, 'charge', NULL, NULL, 'running', NULL, '5be22086-ac06-5571-b60a-621b03831258', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 74, NULL, NULL, NULL, '', NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, '4bd104', NULL, NULL, false, NULL);


INSERT INTO oncebox.execution VALUES ('', 'MSG-kept', '1797766f-c0f1-4804-888a-fae99349f282', '{[7,8)}', '{}', '{}', '{}', '{"single": 7}');
INSERT INTO oncebox.execution VALUES ('', 'MSG-erased', '1692aee5-6d24-41c9-96a2-554460982bc2', '{[18,19)}', '{}', '{}', '{}', '{"single": 18}');


INSERT INTO oncebox.guarded_call VALUES ('\xcb49547f71319e3d6ad214d2ed0757a28f52868d8a377fa09cc6fa870315a9ae', 23, 1, '\x928f2d374f557e3e0aca1ba733b585de5122e458a8d5554f842ec4898df404ce', 'MSG-guarded', NULL, 'created', NULL, NULL);


INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (1, 1, '2027-01-02 20:11:51.4361+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x74450923531674cc2c3b5f072284b63b418fa3ead0c9e930bb878b3d071c4a05', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (2, 1, '2027-01-02 20:11:52.746139+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (3, 1, '2027-01-02 20:11:52.755531+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (4, 2, '2027-01-02 20:11:52.816422+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa36966171af5c600c3cda16c58ad9ea2a8110956912c9f8482bd9d9b2db9e48c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (5, 2, '2027-01-02 20:11:52.828201+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (6, 2, '2027-01-02 20:11:52.833947+00', 1, 1, 'refused', 'failed', 'host:15905:c5e5', NULL, 'The provider answered 422.', '{"reply": {"body": {"id": null}, "status": 422}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (7, 3, '2027-01-02 20:11:52.854059+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb18c8b509a6152ecf1b0a0253a505960bd80916081132d77116b776a639c8b47', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (8, 2, '2027-01-02 20:11:52.854785+00', 1, 1, 'followed', NULL, 'role:postgres', NULL, 'The agent called again, as effect 3.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (9, 3, '2027-01-02 20:11:52.867722+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (10, 3, '2027-01-02 20:11:52.876463+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (11, 4, '2027-01-02 20:11:52.886052+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x98015f03cb39cf7ad1ae143c69739749cfede2c187746d510e3f228eaa10221c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (12, 4, '2027-01-02 20:11:52.902626+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (13, 4, '2027-01-02 20:11:52.90831+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (14, 5, '2027-01-02 20:11:52.917212+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x9fc177d10c0ce9b6e660e7aab90289a505086c7ab674651144b67fa48c3d94a9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (15, 5, '2027-01-02 20:11:52.932001+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (16, 5, '2027-01-02 20:11:52.937751+00', 1, 1, 'refused', 'failed', 'host:15905:c5e5', NULL, 'The provider answered 422.', '{"reply": {"body": {"id": null}, "status": 422}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (17, 6, '2027-01-02 20:11:52.951615+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xf295ba4e8a939907ed6bb3e79cf224e88ae09cf1993a685a28bcfdaa1f58c306', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (18, 6, '2027-01-02 20:11:52.964772+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (19, 6, '2027-01-02 20:11:52.971981+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (20, 7, '2027-01-02 20:11:52.980358+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb8706e67d766d14943e4716c917c3e02eab84ab891e6bb3fe2f84587f602beda', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (21, 7, '2027-01-02 20:11:52.992029+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (22, 7, '2027-01-02 20:11:52.997906+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (23, 7, '2027-01-02 20:11:53.012881+00', 1, 1, 'duplicate', NULL, 'role:postgres', NULL, 'single was called again for one event, with a different note. If both calls are meant, give the kind `several: 2`.', '{"run": {"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}, "differs": {"note": "Reworded"}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (24, 8, '2027-01-02 20:11:53.021412+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa20f15f92342dfb6cfbb04d8366d7c62454f7bde6399c626eb618b42e8731458', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (25, 8, '2027-01-02 20:11:53.041053+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (26, 8, '2027-01-02 20:11:53.049773+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (27, 9, '2027-01-02 20:11:53.0573+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x73a230dd5e952cbfdbba79af70f0ced9bba04ada43ae8f2efdc0c26c06248cb4', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (28, 9, '2027-01-02 20:11:53.073959+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (29, 9, '2027-01-02 20:11:53.083022+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (30, 10, '2027-01-02 20:11:53.089888+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xd5d72d2b7c20266271927b4699c800f71e18df75cec80af9bfd606c354a27854', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (31, 10, '2027-01-02 20:11:53.103861+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (32, 10, '2027-01-02 20:11:53.112082+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (33, 11, '2027-01-02 20:11:53.119321+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xadc2da6797b824a57ef1449ddd8214618a2cde823f2937000edc096b799b54c7', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (34, 11, '2027-01-02 20:11:53.126075+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (35, 11, '2027-01-02 20:11:53.130554+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (36, 12, '2027-01-02 20:11:53.140181+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x74450923531674cc2c3b5f072284b63b418fa3ead0c9e930bb878b3d071c4a05', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (37, 12, '2027-01-02 20:11:53.145475+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (38, 12, '2027-01-02 20:11:53.154788+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (39, 13, '2027-01-02 20:11:53.162219+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa36966171af5c600c3cda16c58ad9ea2a8110956912c9f8482bd9d9b2db9e48c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (40, 13, '2027-01-02 20:11:53.16696+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (42, 14, '2027-01-02 20:11:53.183166+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb18c8b509a6152ecf1b0a0253a505960bd80916081132d77116b776a639c8b47', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (44, 14, '2027-01-02 20:11:53.203281+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (45, 14, '2027-01-02 20:11:53.208728+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (46, 15, '2027-01-02 20:11:53.214206+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x98015f03cb39cf7ad1ae143c69739749cfede2c187746d510e3f228eaa10221c', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (47, 15, '2027-01-02 20:11:53.225284+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (48, 15, '2027-01-02 20:11:53.230486+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (49, 16, '2027-01-02 20:11:53.2369+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x9fc177d10c0ce9b6e660e7aab90289a505086c7ab674651144b67fa48c3d94a9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (50, 16, '2027-01-02 20:11:53.252813+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (52, 17, '2027-01-02 20:11:53.267587+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xf295ba4e8a939907ed6bb3e79cf224e88ae09cf1993a685a28bcfdaa1f58c306', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (53, 17, '2027-01-02 20:11:53.272524+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (54, 17, '2027-01-02 20:11:53.277917+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (55, 18, '2027-01-02 20:11:53.283368+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xb8706e67d766d14943e4716c917c3e02eab84ab891e6bb3fe2f84587f602beda', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (56, 18, '2027-01-02 20:11:53.296258+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (57, 18, '2027-01-02 20:11:53.303965+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (59, 19, '2027-01-02 20:11:53.327328+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xa20f15f92342dfb6cfbb04d8366d7c62454f7bde6399c626eb618b42e8731458', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (60, 19, '2027-01-02 20:11:53.352345+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (61, 19, '2027-01-02 20:11:53.358968+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (62, 20, '2027-01-02 20:11:53.366472+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x73a230dd5e952cbfdbba79af70f0ced9bba04ada43ae8f2efdc0c26c06248cb4', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (63, 20, '2027-01-02 20:11:53.374577+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (64, 20, '2027-01-02 20:11:53.381418+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (66, 21, '2027-01-02 20:11:53.393695+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (67, 21, '2027-01-02 20:11:53.396894+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (69, 22, '2027-01-02 20:11:53.404872+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (70, 22, '2027-01-02 20:11:53.40814+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (86, 24, '2027-01-02 20:11:53.628524+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (87, 24, '2027-01-02 20:11:53.631468+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (104, 30, '2027-01-02 20:11:53.867875+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (120, 35, '2027-01-02 20:11:54.39458+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (65, 21, '2027-01-02 20:11:53.385668+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xd5d72d2b7c20266271927b4699c800f71e18df75cec80af9bfd606c354a27854', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (68, 22, '2027-01-02 20:11:53.400937+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xadc2da6797b824a57ef1449ddd8214618a2cde823f2937000edc096b799b54c7', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (71, 12, '2027-01-02 20:11:53.480902+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (72, 13, '2027-01-02 20:11:53.481009+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (73, 14, '2027-01-02 20:11:53.481041+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (74, 15, '2027-01-02 20:11:53.481062+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (75, 16, '2027-01-02 20:11:53.481083+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (76, 17, '2027-01-02 20:11:53.481102+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (77, 18, '2027-01-02 20:11:53.481119+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (78, 19, '2027-01-02 20:11:53.481523+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (79, 20, '2027-01-02 20:11:53.481571+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (80, 21, '2027-01-02 20:11:53.481595+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (81, 22, '2027-01-02 20:11:53.481613+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (41, 13, '2027-01-02 20:11:53.171156+00', 1, 1, 'refused', 'failed', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (43, 13, '2027-01-02 20:11:53.18355+00', 1, 1, 'followed', NULL, 'role:postgres', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (51, 16, '2027-01-02 20:11:53.258224+00', 1, 1, 'refused', 'failed', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (58, 18, '2027-01-02 20:11:53.319937+00', 1, 1, 'duplicate', NULL, 'role:postgres', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (82, 23, '2027-01-02 20:11:53.576622+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xee897f9a5fadf153b9257dd72b313135cd70fa3c835618df9e3d8f99f988cd9a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (83, 23, '2027-01-02 20:11:53.604411+00', 1, 1, 'claimed', 'running', 'role:postgres', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (84, 23, '2027-01-02 20:11:53.609808+00', 1, 1, 'confirmed', 'done', 'role:postgres', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (85, 24, '2027-01-02 20:11:53.613063+00', 1, 0, 'recorded', 'proposed', 'role:postgres', 'run-1', NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (88, 24, '2027-01-02 20:11:53.665209+00', 1, 1, 'duplicate', NULL, 'role:postgres', 'run-2', NULL, '{"run": {"id": "run-2"}, "differs": {"note": "Reworded."}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (89, 26, '2027-01-02 20:11:53.674683+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (93, 27, '2027-01-02 20:11:53.74869+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xe3e6b851d5f6f0dc835ff97d2d1a05276217fe3de3d0f9c29be9fe6d57e1a02d', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (96, 28, '2027-01-02 20:11:53.775187+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (99, 29, '2027-01-02 20:11:53.800774+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x37069f36dfa1754ed8244ce2761b3d61aa411fdd9f0e497685c29bedef2b665a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (101, 30, '2027-01-02 20:11:53.841555+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x6161af0d6f498ed2910493f8a25e2afee53544777aaf4713ab06c3687ce81186', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (105, 31, '2027-01-02 20:11:53.887765+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0732fa0fd0773de3465301555ec60f96d16b78b12673dda7c5383317354b8aba', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (112, 32, '2027-01-02 20:11:54.235834+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xaa03d0ea148ed6a5c50f177105a65a8cc042da3cc0f5d10d7634b867db75f443', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (115, 33, '2027-01-02 20:11:54.308776+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x1f6e02511b1c89bd72ef1acdbbe726cccdede084d735298766fb50d057da6d78', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (117, 34, '2027-01-02 20:11:54.333238+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\xba0045583c6e765a5ba6d529a963e2fda41f894a79277f5f94b51f8184a3936a', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (119, 35, '2027-01-02 20:11:54.388064+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x85b64d729bd44aeeee102d1e16b906ba42f894e14c871ba440bc87853f5bbea8', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (122, 36, '2027-01-02 20:11:54.456105+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (124, 37, '2027-01-02 20:11:54.499948+00', 1, 0, 'recorded', 'proposed', 'role:postgres', NULL, NULL, NULL, '\x0f9063a6cc79a1c636944cc316e9591c71f1c8f13f9f57633e6b3e4c8aacf28b', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (90, 26, '2027-01-02 20:11:53.68067+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (91, 26, '2027-01-02 20:11:53.68645+00', 1, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (92, 26, '2027-01-02 20:11:53.741221+00', 1, 1, 'erased', NULL, 'user:operator', NULL, 'Erased by user:operator: The customer asked.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (94, 27, '2027-01-02 20:11:53.756213+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (95, 27, '2027-01-02 20:11:53.759076+00', 1, 1, 'refused', 'failed', 'host:15905:c5e5', NULL, 'The provider answered 402.', '{"reply": {"body": {"id": null}, "status": 402}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (97, 28, '2027-01-02 20:11:53.780136+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (98, 28, '2027-01-02 20:11:53.783833+00', 1, 1, 'unknown', 'in_doubt', 'host:15905:c5e5', NULL, 'The provider answered 500. It may have happened, and a repeat is not safe.', '{"reply": {"body": {"id": null}, "status": 500}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (100, 29, '2027-01-02 20:11:53.833438+00', 1, 0, 'rejected', 'rejected', 'host:15905:c5e5', NULL, 'No active supplier SUP-0.', '{"facts": {"supplier": null}, "verdict": {"rule": null, "decision": "reject"}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (102, 30, '2027-01-02 20:11:53.857902+00', 1, 0, 'allowed', 'ready', 'host:15905:c5e5', NULL, 'The rule small allows it.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"rule": "small", "budgets": [{"left": 2000, "name": "purchasing", "amount": 50}], "decision": "allow"}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (103, 30, '2027-01-02 20:11:53.862758+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (106, 31, '2027-01-02 20:11:53.902775+00', 1, 0, 'sent_to_review', 'awaiting_approval', 'host:15905:c5e5', NULL, 'The rule large asks for review. It needs 2 different approvers.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 1000}], "request": "f4bdcb9b5918400ec74beaf3e259ff83bf4f8b3f9fadd2f2a4b0d73621ee7065", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (107, 31, '2027-01-02 20:11:53.964085+00', 2, 0, 'approved', 'proposed', 'user:first', NULL, 'Approved by user:first. It needs 1 more.', '{"set": {"quantity": 900}, "previous_payload": {"quantity": 1000, "supplier": "SUP-42"}}', '\x39dc73dd14b04b765c89626a8331ada18d0c3e71a378f79421be382242a8d4d9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (108, 31, '2027-01-02 20:11:54.007105+00', 3, 0, 'approved', 'proposed', 'user:second', NULL, 'Approved by user:second: Stock is short.', NULL, '\x39dc73dd14b04b765c89626a8331ada18d0c3e71a378f79421be382242a8d4d9', '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (109, 31, '2027-01-02 20:11:54.201081+00', 3, 0, 'allowed', 'ready', 'host:15905:c5e5', NULL, 'Approved by user:first and user:second, and checked again.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1950, "name": "purchasing", "amount": 900}], "request": "c7ea26c6b25ab102dd85614c59ac78035e727cca77a584519f70d45dffb5c2e5", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (110, 31, '2027-01-02 20:11:54.20494+00', 3, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (111, 31, '2027-01-02 20:11:54.207272+00', 3, 1, 'confirmed', 'done', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (113, 32, '2027-01-02 20:11:54.249724+00', 1, 0, 'sent_to_review', 'awaiting_approval', 'host:15905:c5e5', NULL, 'The rule large asks for review. It needs 2 different approvers.', '{"facts": {"supplier": {"price": 38.0, "active": true}}, "verdict": {"over": [], "rule": "large", "budgets": [{"left": 1050, "name": "purchasing", "amount": 700}], "request": "bcef2338da47047730a39ae667c18855a0a2bbd1d46b1f4f42a2cd0bc86fb22e", "decision": "review", "approvals": 2, "approvers": []}, "catalog_version": 1}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (114, 32, '2027-01-02 20:11:54.296613+00', 1, 0, 'approved', 'awaiting_approval', 'user:first', NULL, 'Approved by user:first. It needs 1 more.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (116, 33, '2027-01-02 20:11:54.322486+00', 1, 0, 'held', 'waiting', 'host:15905:c5e5', NULL, 'Waiting for charge, which is not recorded for this event.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (118, 34, '2027-01-02 20:11:54.372785+00', 1, 0, 'cancelled', 'cancelled', 'user:operator', NULL, 'Cancelled by user:operator.', NULL, NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (121, 35, '2027-01-02 20:11:54.442563+00', 1, 1, 'unknown', 'ready', 'host:15905:c5e5', NULL, 'The provider answered 503. Next try after 807.8ms.', '{"reply": {"body": {"id": 23}, "status": 503}}', NULL, '');
INSERT INTO oncebox.history OVERRIDING SYSTEM VALUE VALUES (123, 36, '2027-01-02 20:11:54.460567+00', 1, 1, 'claimed', 'running', 'host:15905:c5e5', NULL, NULL, NULL, NULL, '');


INSERT INTO oncebox.in_place_kind VALUES ('buy_label', NULL, '{"schema":{"type":"object","properties":{"order":{"type":"string"}},"additionalProperties":true}}');


INSERT INTO oncebox.installation VALUES ('ce80b5c5-94b9-4461-a870-881b03163a54', '3b6a4073-d7a6-47fc-8c97-7bb5238809bf');


INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (1, '736', '2027-01-02 20:11:51.435371+00', NULL, 0, 'MSG-kept', 'numbered', 'MSG-kept', 'role:postgres', '{"note": "First", "cents": 100, "charge": "ch_1"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_1"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (2, '743', '2027-01-02 20:11:52.816369+00', NULL, 0, 'MSG-kept#2', 'numbered', 'MSG-kept', 'role:postgres', '{"cents": 9000, "charge": "ch_2"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_2"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (3, '747', '2027-01-02 20:11:52.853973+00', NULL, 0, 'MSG-kept#3', 'numbered', 'MSG-kept', 'role:postgres', '{"cents": 200, "charge": "ch_2"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_2"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (4, '751', '2027-01-02 20:11:52.886017+00', NULL, 0, 'MSG-kept#4', 'numbered', 'MSG-kept', 'role:postgres', '{"cents": 300, "charge": "ch_1"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_1"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (5, '755', '2027-01-02 20:11:52.917158+00', NULL, 0, 'MSG-kept', 'corrected', 'MSG-kept', 'role:postgres', '{"cents": 9000, "charge": "ch_typo"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_typo"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (6, '759', '2027-01-02 20:11:52.951557+00', NULL, 0, 'MSG-kept#2', 'corrected', 'MSG-kept', 'role:postgres', '{"cents": 400, "charge": "ch_3"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_3"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (7, '763', '2027-01-02 20:11:52.980296+00', NULL, 0, 'MSG-kept', 'single', 'MSG-kept', 'role:postgres', '{"note": "As first worded", "cents": 500, "charge": "ch_4"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_4"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (8, '769', '2027-01-02 20:11:53.021353+00', NULL, 0, 'MSG-kept/ch_5', 'line', 'MSG-kept', 'role:postgres', '{"cents": 1, "charge": "ch_5"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_5"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (9, '772', '2027-01-02 20:11:53.057238+00', NULL, 0, 'MSG-kept/ch_5#2', 'line', 'MSG-kept', 'role:postgres', '{"cents": 2, "charge": "ch_5"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_5"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (10, '776', '2027-01-02 20:11:53.089825+00', NULL, 0, 'MSG-kept/ch_6', 'line', 'MSG-kept', 'role:postgres', '{"cents": 1, "charge": "ch_6"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_6"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (11, '780', '2027-01-02 20:11:53.119276+00', NULL, 0, 'MSG-kept', 'keyed_row', 'MSG-kept', 'role:postgres', '{"cents": 1, "charge": "ch_7"}', NULL, '{"execution": "1797766f-c0f1-4804-888a-fae99349f282", "conversation": "of MSG-kept"}', '', '{"charge": "ch_7"}');
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (12, '784', '2027-01-02 20:11:53.140119+00', NULL, 0, 'MSG-erased', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"note": "/bvE/a4InA8qy0dmgwkIGmOPk1O09bcuUY8zRM+UQx8=", "cents": "7nMZu0ziciF15HHbFphnO1xvXyjQg9JnX1Ocis8ChDo=", "charge": "UTfKV9unB3QXtLbDrbatiFpBJtmcJYxsh1BHNPSOL/k="}, "spelt_out": {"note": "/bvE/a4InA8qy0dmgwkIGmOPk1O09bcuUY8zRM+UQx8=", "cents": "7nMZu0ziciF15HHbFphnO1xvXyjQg9JnX1Ocis8ChDo=", "charge": "UTfKV9unB3QXtLbDrbatiFpBJtmcJYxsh1BHNPSOL/k=", "currency": "Ip4PCBF878HmABL7UBcFegFCpTrLv4KskO7ecBo56QA="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (13, '788', '2027-01-02 20:11:53.16209+00', NULL, 0, 'MSG-erased#2', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "HKAPQwv/ruvMO0nHmroj3m0oPxucS+CmkcEM+pq+QO4=", "charge": "3zWgHJU70zI3JJTEQR5kNyiZ/jg2Vcn0gmzqfqxnmmQ="}, "spelt_out": {"cents": "HKAPQwv/ruvMO0nHmroj3m0oPxucS+CmkcEM+pq+QO4=", "charge": "3zWgHJU70zI3JJTEQR5kNyiZ/jg2Vcn0gmzqfqxnmmQ=", "currency": "E8t281HBlPXo5wQmztMUyibAt7wEDI5gFsg74G494gc="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (14, '792', '2027-01-02 20:11:53.183107+00', NULL, 0, 'MSG-erased#3', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "OWJcRgdI1U7wfYAd8TtNkpAUl6tx0XolFAUtkoz04pQ=", "charge": "2pvrZrlDImcd4nAVLjMdSFeTXXMirryJ4vuQXv5jH8A="}, "spelt_out": {"cents": "OWJcRgdI1U7wfYAd8TtNkpAUl6tx0XolFAUtkoz04pQ=", "charge": "2pvrZrlDImcd4nAVLjMdSFeTXXMirryJ4vuQXv5jH8A=", "currency": "CHLW26n6sAP0exK3q47wMawdZvOyiT2vfycAbHCycNc="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (24, '832', '2027-01-02 20:11:53.613008+00', NULL, 0, 'done', 'charge', 'done', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, '{"id": "run-1", "cost": 0.04}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (26, '840', '2027-01-02 20:11:53.674622+00', NULL, 0, 'erased', 'charge', 'erased', 'role:postgres', NULL, '{"payload": {"id": "eVPO4ifU0UVsGdLUdiv1ttRmYy1w41kHEENgRkfGXgk=", "note": "BOZISiw5iDpjE/tPjkx+pLyRCqczWqQB6guHRi/VtIY=", "amount": "QIbyc1EhENWjiTJid28z6q+bvKz2+azJyaPmA5s+fWY="}}', NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (27, '845', '2027-01-02 20:11:53.748631+00', NULL, 0, 'failed', 'refund', 'failed', 'role:postgres', '{"amount": 19.99}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (28, '849', '2027-01-02 20:11:53.775122+00', NULL, 0, 'in_doubt', 'text', 'in_doubt', 'role:postgres', '{}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (29, '853', '2027-01-02 20:11:53.800706+00', NULL, 0, 'rejected/SUP-0', 'order', 'rejected', 'role:postgres', '{"quantity": 5, "supplier": "SUP-0"}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (30, '857', '2027-01-02 20:11:53.841494+00', NULL, 0, 'allowed/SUP-42', 'order', 'allowed', 'role:postgres', '{"quantity": 50, "supplier": "SUP-42"}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (31, '863', '2027-01-02 20:11:53.887699+00', NULL, 0, 'approved/SUP-42', 'order', 'approved', 'role:postgres', '{"quantity": 1000, "supplier": "SUP-42"}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (32, '873', '2027-01-02 20:11:54.235748+00', NULL, 0, 'awaiting_approval/SUP-42', 'order', 'awaiting_approval', 'role:postgres', '{"quantity": 700, "supplier": "SUP-42"}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (33, '878', '2027-01-02 20:11:54.308689+00', NULL, 0, 'running', 'receipt', 'running', 'role:postgres', '{"to": "Zoë <zoe@example.com>", "name": "Zoë & Co"}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (34, '881', '2027-01-02 20:11:54.333168+00', '2099-01-01 00:00:00+00', 0, 'cancelled', 'charge', 'cancelled', 'role:postgres', '{"amount": 5}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (35, '884', '2027-01-02 20:11:54.387996+00', NULL, 0, 'ready', 'refund', 'ready', 'role:postgres', '{"amount": 0.07}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (36, '890', '2027-01-02 20:11:54.456038+00', NULL, 0, 'running', 'charge', 'running', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (37, '893', '2027-01-02 20:11:54.499872+00', NULL, 0, 'proposed', 'charge', 'proposed', 'role:postgres', '{"id": 1234567890123456789, "note": "Señor <&> \"Q\"", "amount": 1780.10}', NULL, NULL, '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (15, '796', '2027-01-02 20:11:53.214074+00', NULL, 0, 'MSG-erased#4', 'numbered', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "PetIh823D5rNvTjyFP4M8QJM9KXsTHIMBcJYSLULnPg=", "charge": "0HDoTLPrHm0Zx8Te4jR/VjUFGbqnuwVtYzm1S53nJm8="}, "spelt_out": {"cents": "PetIh823D5rNvTjyFP4M8QJM9KXsTHIMBcJYSLULnPg=", "charge": "0HDoTLPrHm0Zx8Te4jR/VjUFGbqnuwVtYzm1S53nJm8=", "currency": "TljUtdv4AWS4de0keI+jtV4oy5izYpZqXWdBZNfc8Xc="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (16, '800', '2027-01-02 20:11:53.236829+00', NULL, 0, 'MSG-erased', 'corrected', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "PO7sbyOZHj5Nz6n4ccK31+hAU0kP7BE3ut/79wFaJhQ=", "charge": "M+rLROsG/5yRtDCFnOGtnCitQlymDypMbTsbdI9B6YM="}, "spelt_out": {"cents": "PO7sbyOZHj5Nz6n4ccK31+hAU0kP7BE3ut/79wFaJhQ=", "charge": "M+rLROsG/5yRtDCFnOGtnCitQlymDypMbTsbdI9B6YM=", "currency": "IhAhw5iv/dbe0QIHM+YkZ4SQAkRpzupFIGSCTCLDL/c="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (17, '804', '2027-01-02 20:11:53.267542+00', NULL, 0, 'MSG-erased#2', 'corrected', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "PMGXhL0CUEGkDAfuOs4HcQ41oZpq+aCmt5dStTGI1IU=", "charge": "NIninkI00PQrXg8KmQ8f1eXYBsPSpy/sfky8gE6OKPs="}, "spelt_out": {"cents": "PMGXhL0CUEGkDAfuOs4HcQ41oZpq+aCmt5dStTGI1IU=", "charge": "NIninkI00PQrXg8KmQ8f1eXYBsPSpy/sfky8gE6OKPs=", "currency": "UWNTIx2BmsG2X4K2S2CqhtqdZrx5zI2g+BkIRbJ4SIA="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (18, '808', '2027-01-02 20:11:53.283306+00', NULL, 0, 'MSG-erased', 'single', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"note": "9QAHKTyXKnOIeQ3yVNkWIUoi/dxvUnCesDLKGK+DuCE=", "cents": "1AtBPnf/DVVPOBuFaVTjIFMVCOf/soqWxVIyc6txAz0=", "charge": "BDFMJSQ0ElZkhlMVyKtEXEfpCfDRdjCIkFQOMbEdvX0="}, "spelt_out": {"note": "9QAHKTyXKnOIeQ3yVNkWIUoi/dxvUnCesDLKGK+DuCE=", "cents": "1AtBPnf/DVVPOBuFaVTjIFMVCOf/soqWxVIyc6txAz0=", "charge": "BDFMJSQ0ElZkhlMVyKtEXEfpCfDRdjCIkFQOMbEdvX0=", "currency": "e8x+QIo4JkJ62MCHXEWK7eh2pNIFbtxkBFlUYyfTGuM="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (19, '813', '2027-01-02 20:11:53.327268+00', NULL, 0, 'MSG-erased/ch_5', 'line', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "8RJ2pF9W09gOu6QicxQkBbfMIdeIuD+A+Wa5uVrDLXE=", "charge": "FOD7bnkVex4ylufZSDB2ZINcgdzjBj51YAks3DcGkcg="}, "spelt_out": {"cents": "8RJ2pF9W09gOu6QicxQkBbfMIdeIuD+A+Wa5uVrDLXE=", "charge": "FOD7bnkVex4ylufZSDB2ZINcgdzjBj51YAks3DcGkcg=", "currency": "eRywNaOC1CgPek3jjeCi/9TQLKz/iV68LxpvIvY4Kp0="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (20, '816', '2027-01-02 20:11:53.366408+00', NULL, 0, 'MSG-erased/ch_5#2', 'line', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "XI/Z5oDmCT+1tSkc03g3oRDNit7xPIk5wwB1VNzHCxY=", "charge": "GZdXbJF9mrUZ0PvC6gfNKCwHBygS2IZ2zkNQFQBviqc="}, "spelt_out": {"cents": "XI/Z5oDmCT+1tSkc03g3oRDNit7xPIk5wwB1VNzHCxY=", "charge": "GZdXbJF9mrUZ0PvC6gfNKCwHBygS2IZ2zkNQFQBviqc=", "currency": "Ke+bFYVjCd8FWcHNY3/r3wJgePJaWVZQey74vlhNM0c="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (21, '820', '2027-01-02 20:11:53.385615+00', NULL, 0, 'MSG-erased/ch_6', 'line', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "kHOuNHIyoBiEgFpGihhM8lyqXZZT1Ltj9K4qUU1b4iw=", "charge": "JuAH+2gtXC3BKheeFlgVbng8FCXwZ9Fg8adeBz/tsno="}, "spelt_out": {"cents": "kHOuNHIyoBiEgFpGihhM8lyqXZZT1Ltj9K4qUU1b4iw=", "charge": "JuAH+2gtXC3BKheeFlgVbng8FCXwZ9Fg8adeBz/tsno=", "currency": "nPQUGovm47zjJgcrRDt2ZLcR1smy3mXybyvg5YTKp+M="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (22, '823', '2027-01-02 20:11:53.400896+00', NULL, 0, 'MSG-erased', 'keyed_row', 'MSG-erased', 'role:postgres', NULL, '{"payload": {"cents": "uS3Swk9TEwHVkC/j58N30sAnqDsEAQJy04V06yF2q48=", "charge": "4AmNaPCYp+mEYqZfGkmQOr5B7dltfYLwJm2KGQ1ViJM="}, "spelt_out": {"cents": "uS3Swk9TEwHVkC/j58N30sAnqDsEAQJy04V06yF2q48=", "charge": "4AmNaPCYp+mEYqZfGkmQOr5B7dltfYLwJm2KGQ1ViJM=", "currency": "i1EVynrWlmJG6j9f+/kPe4hBH+v+VNNgcljHLkGI5T8="}}', '{"execution": "1692aee5-6d24-41c9-96a2-554460982bc2", "conversation": "of MSG-erased"}', '', NULL);
INSERT INTO oncebox.intent OVERRIDING SYSTEM VALUE VALUES (23, '830', '2027-01-02 20:11:53.57607+00', NULL, 0, 'MSG-guarded', 'buy_label', 'MSG-guarded', 'role:postgres', '{"order": "ORD-1"}', NULL, '{"execution": "5d8f5f11-92a3-4432-8292-0b66d21e731f"}', '', '{"order": "ord-1"}');


INSERT INTO oncebox.kind VALUES ('charge', 1, '{}', '{note}', '{cancelled,done,errored,failed,rejected}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1, false, true, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('text', 1, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1000, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('receipt', 1, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('order', 1, '{supplier}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1000, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('numbered', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, 5, true, false, 5, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('corrected', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, true, false, 1000, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('single', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1000, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('line', 1, '{charge}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, 2, false, false, 2, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('keyed_row', 1, '{}', '{note}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1, false, false, NULL, false, false, false, false);
INSERT INTO oncebox.kind VALUES ('buy_label', 2, '{}', '{}', '{}', false, '{}', NULL, false, NULL, NULL, NULL, false, false, 1000, false, false, NULL, false, true, false, false);
INSERT INTO oncebox.kind VALUES ('refund', 1, '{}', '{}', '{}', false, '{}', NULL, false, 'user:operator', 'Gateway incident', NULL, false, false, 1, false, false, NULL, false, false, false, false);


INSERT INTO oncebox.kind_history OVERRIDING SYSTEM VALUE VALUES (1, 'refund', '2027-01-02 20:11:54.432788+00', 'paused', 'user:operator', 'Gateway incident', '');


INSERT INTO oncebox.kind_version VALUES ('charge', 1, '{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"expires_after":"3650d","may_differ":["note"],"namespace":"released","language":2,"has_dependants":true}', '87600:00:00', DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('refund', 1, '{"schema":{"type":"object"},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/refunds","form":{"amount":"{{ minor_units(payload.amount, 2) }}","metadata":{"order":"{{ key }}"}}},"expires_after":"3650d","namespace":"released","language":2}', '87600:00:00', DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('text', 1, '{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"ref":"{{ provider_key }}"}},"expires_after":"3650d","namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('receipt', 1, '{"schema":{"type":"object"},"repeat":"at_most_once","retry":{"first":"1s","max":"1s"},"breaker":false,"smtp":{"url":"${SMTP_URL}","from":"Tienda Ñandú <orders@example.com>","to":"{{ payload.to }}","subject":"Recibo de {{ key }} ✓","text":"Cargo {{ results.charge.id }}. ¡Gracias!","html":"<p>{{ payload.name }}</p>"},"after":["charge"],"expires_after":"3650d","namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('order', 1, '{"schema":{"type":"object","properties":{"quantity":{"type":"integer","minimum":1},"supplier":{"type":"string"}}},"repeat":{"key_header":"Idempotency-Key","remembered_for":"3650d"},"retry":{"first":"1s","max":"1s"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"facts":{"supplier":{"sql":"select active, price from suppliers where id = :id -- not :this","params":{"id":"{{ payload.supplier }}"},"stable":true}},"checks":[{"that":"facts.supplier != null && facts.supplier.active","else":"No active supplier {{ payload.supplier }}."}],"policy":[{"name":"small","when":"payload.quantity < 100","then":"allow"},{"name":"large","then":"review","approvals":2}],"one_per":["supplier"],"budgets":[{"name":"purchasing","limit":2000,"period":"3650d","amount":"payload.quantity"}],"expires_after":"3650d","namespace":"released","language":2}', '87600:00:00', DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('numbered', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"several":5,"may_correct":true,"namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('corrected', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"may_correct":true,"namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('single', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('line', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges"},"fill_defaults":false,"may_differ":["note"],"one_per":["charge"],"several":2,"namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('keyed_row', 1, '{"schema":{"type":"object","properties":{"charge":{"type":"string"},"cents":{"type":"integer"},"currency":{"type":"string","default":"EUR"},"note":{"type":"string"}}},"repeat":"at_most_once","retry":{"first":"20ms","max":"50ms"},"breaker":false,"http":{"url":"${PROVIDER_URL}/charges","json":{"order":"{{ key }}"}},"fill_defaults":false,"may_differ":["note"],"namespace":"released","language":2}', NULL, DEFAULT);
INSERT INTO oncebox.kind_version VALUES ('buy_label', 2, '{ "declared" : ["schema"], "fill_defaults" : true, "language" : 2, "repeat" : "at_most_once", "schema" : {"type":"object","properties":{"order":{"type":"string"}},"additionalProperties":true} }', NULL, DEFAULT);


INSERT INTO oncebox.lineage VALUES (true, '7726305610897366534 00000001 17377/17455', '2027-01-02 20:11:50.99367+00');


INSERT INTO oncebox.role_grant OVERRIDING SYSTEM VALUE VALUES ('released_agent', 'charge', NULL, false, 1);


INSERT INTO oncebox.run_note OVERRIDING SYSTEM VALUE VALUES (1, 'run-1', '2027-01-02 20:11:53.668994+00', 'role:postgres', '{"value": 12.5, "outcome": "paid"}', '\x428d3a298dc360998649ab102504d6a01dcf866c055fa812e79264736652ce48', true, '');


INSERT INTO oncebox.run_tally VALUES ('run-1', 29982011, '', 0.04, true);
INSERT INTO oncebox.run_tally VALUES ('run-2', 29982011, '', 0, false);


INSERT INTO oncebox.seal VALUES (1, 124, '2027-01-02 20:11:54.524999+00', '\x0000000000000001fa09767821d719e87ebd34d9405430306d9695b0f6f0de8c737c15a199b1658000000000000000028b3c71ec60e090bc16e4a0353cd01e556d9695b0f6f0de8c737c15a199b165800000000000000003004e70410cc3dc8578037db8246d6c126d9695b0f6f0de8c737c15a199b1658000000000000000046ce06d853221c6ecca1e8494ae07f5b56d9695b0f6f0de8c737c15a199b165800000000000000005a050f52563e8a939b87e97c92eadd8536d9695b0f6f0de8c737c15a199b165800000000000000006d2d08a32327ed0eea7ed5e10fb963fd9679b8c6c40a0ea45e21feeea871b2f2c0000000000000007c05f458626d3eb061a9efacbc28cb4a56d9695b0f6f0de8c737c15a199b1658000000000000000086c0b79b450d9b360f6b1b9563dbbfffed7730d056adae534f611d282e5e09524000000000000000993d475eea13dc801c14e51c06c0545926d9695b0f6f0de8c737c15a199b16580000000000000000ac72520e94bab094653e792b3386cb7b16d9695b0f6f0de8c737c15a199b16580000000000000000bcfc3c10729091cee5a0a25a52f5331046d9695b0f6f0de8c737c15a199b16580000000000000000cece0c52e81f07b8e4d075a2b78971ba86d9695b0f6f0de8c737c15a199b16580000000000000000dc80cd46eb342dc5519cb7b5ff55207776d9695b0f6f0de8c737c15a199b16580000000000000000ef7e16efed59864b62fe18cf5ff6b8fa86d9695b0f6f0de8c737c15a199b16580000000000000000f7492b92502797c359bc2f112671acc026d9695b0f6f0de8c737c15a199b16580000000000000001001f2ba7f98c1090a9f42a9bce95258bb679b8c6c40a0ea45e21feeea871b2f2c00000000000000110bf57bf91f98de560a89df3a5599a9746d9695b0f6f0de8c737c15a199b1658000000000000000121c01130a58251464ceba50eeea90524b6d9695b0f6f0de8c737c15a199b165800000000000000013ca7ebffbeb6bea56b563142b932fda886d9695b0f6f0de8c737c15a199b1658000000000000000148d1fde1571416f9510ddc95dbc907e006d9695b0f6f0de8c737c15a199b16580000000000000001518fcdf644d4e3d71623bd76f092c420e6d9695b0f6f0de8c737c15a199b16580000000000000001604ef41932b7050a725efc4f9d73c8b0b6d9695b0f6f0de8c737c15a199b165800000000000000017a395ea5d4ff120a86fc30a91ca9505cb8df17da7fb58bbe1fa1437030560f121000000000000001808f1c76065216a6e9d996d9878d7ff6d6d9695b0f6f0de8c737c15a199b1658000000000000000196905059fed994f297affc866b501dfd96d9695b0f6f0de8c737c15a199b16580000000000000001a9ac71cbb9e7db95c6de1596159a16c156d9695b0f6f0de8c737c15a199b16580000000000000001b76ded92c171738f560083d1c071e970d6d9695b0f6f0de8c737c15a199b16580000000000000001ce60a146749a506b42f13093508a0bfac6d9695b0f6f0de8c737c15a199b16580000000000000001d84afe83165d77eec805ff2db6c2f14976d9695b0f6f0de8c737c15a199b16580000000000000001e6fcdae0338f23ac9e759f2f6f76eb4596d9695b0f6f0de8c737c15a199b16580000000000000001f1242dc896f0d0c0bc12020fe626aa0376d9695b0f6f0de8c737c15a199b16580000000000000002050d1c4501288de6d0483555b0bf884cd6d9695b0f6f0de8c737c15a199b1658000000000000000218d3985b7b902add0dc8cf1a80032d9346d9695b0f6f0de8c737c15a199b165800000000000000022e3c793aa18986804d5523d877d49a3636d9695b0f6f0de8c737c15a199b165800000000000000023f775d200fb3a248954710355713bc6c36d9695b0f6f0de8c737c15a199b165800000000000000024018a1a85d4990b8cedb75d1694b5121e6d9695b0f6f0de8c737c15a199b165800000000000000025bff49e50db2fcd88bf42323ad96044c36d9695b0f6f0de8c737c15a199b165800000000000000026be268de2c5fbb1be1b8bc41d290125266d9695b0f6f0de8c737c15a199b1658000000000000000274e6958e33210091e48f6d338a16a89ae6d9695b0f6f0de8c737c15a199b16580000000000000002846ab66fe891e35ce941b07527955052d6d9695b0f6f0de8c737c15a199b165800000000000000029fde354b207acdac01808dc499ddc96a16d9695b0f6f0de8c737c15a199b16580000000000000002a3d503bebafe0c1a3b37643673ebafbfd6d9695b0f6f0de8c737c15a199b16580000000000000002bde3049d9937694801b618060afcc17c36d9695b0f6f0de8c737c15a199b16580000000000000002cd28bdb318c61bad425a86f2446c6ca016d9695b0f6f0de8c737c15a199b16580000000000000002d735b45f1158e6019a6dec746e03787106d9695b0f6f0de8c737c15a199b16580000000000000002e030c986fa5dcf2df1e516adb8159744e6d9695b0f6f0de8c737c15a199b16580000000000000002f61c429d34d797f4aa57f017f744bd6056d9695b0f6f0de8c737c15a199b165800000000000000030536bee90f4093352acac6a24fca879216d9695b0f6f0de8c737c15a199b165800000000000000031c05ae9cbf1d4145998060b51003684656d9695b0f6f0de8c737c15a199b165800000000000000032a6e7a12750be4d74b47f18231d53b6446d9695b0f6f0de8c737c15a199b16580000000000000003322294e6158ae958c3e22cd4ade10e0636d9695b0f6f0de8c737c15a199b165800000000000000034be0aff9af2155e74c801b3631655efd66d9695b0f6f0de8c737c15a199b1658000000000000000354997d2843d2cd94a42b571f4860dcdd06d9695b0f6f0de8c737c15a199b165800000000000000036e66f425f3c7e8d28301a69dc189a1af26d9695b0f6f0de8c737c15a199b16580000000000000003754beccb905f1874640849652d254f1d56d9695b0f6f0de8c737c15a199b165800000000000000038b294604cf3138133ab1f42ac8681d49d6d9695b0f6f0de8c737c15a199b1658000000000000000398ca25e19ecb10d0cc8de2b1079fc007f6d9695b0f6f0de8c737c15a199b16580000000000000003a1b554d16862d7d49e931017bf1db0c3c6d9695b0f6f0de8c737c15a199b16580000000000000003badc2a53841eb425c3fdb14d8b369a7a36d9695b0f6f0de8c737c15a199b16580000000000000003c64431ff9a34e49cbc5c915d69dc4584b6d9695b0f6f0de8c737c15a199b16580000000000000003dd5748a0a2d2bfb8a950ca9c2a09ca1fa6d9695b0f6f0de8c737c15a199b16580000000000000003eb576271f11128c3845d9408f8cbbfee16d9695b0f6f0de8c737c15a199b16580000000000000003f87be103099a533bdcf54bf405d7149756d9695b0f6f0de8c737c15a199b165800000000000000040afafb0fc9b720761dd77e7de56957c2c6d9695b0f6f0de8c737c15a199b165800000000000000041fb19147120311279837e8822cd0ac0f16d9695b0f6f0de8c737c15a199b165800000000000000042f31aac278696c00af68d18d3e59384b66d9695b0f6f0de8c737c15a199b165800000000000000043b53f14c816ca67caea51b39715b777596d9695b0f6f0de8c737c15a199b1658000000000000000441582d97f2a1c3edbd669d286d59e7c566d9695b0f6f0de8c737c15a199b1658000000000000000458152b1e26e3aa58e3b21e5933745a1dd6d9695b0f6f0de8c737c15a199b16580000000000000004676196c90b56a8be4cc38ea1598498fd46d9695b0f6f0de8c737c15a199b16580000000000000004767c1442175c31f2fb453aa809f11866632960bffce8ee1c91a26471d388fc14b00000000000000484349b36893f57237014bdf7e296a253432960bffce8ee1c91a26471d388fc14b0000000000000049faa01ec2ae6c95c34b3fee55157fb92f32960bffce8ee1c91a26471d388fc14b000000000000004af2e153c382546ce91641614ea049a4ab32960bffce8ee1c91a26471d388fc14b000000000000004b9c0dde91480fd30fa02fe120fc38b6c332960bffce8ee1c91a26471d388fc14b000000000000004c64d013d27aefa0fafb6a6a423d0dcd3932960bffce8ee1c91a26471d388fc14b000000000000004dcdbb9b149ae02e8a9797d8d65dffec8a32960bffce8ee1c91a26471d388fc14b000000000000004eb93378e4424af5ddbc682646ff371b7432960bffce8ee1c91a26471d388fc14b000000000000004f51d6f6c14b962acfc7c45529796099eb32960bffce8ee1c91a26471d388fc14b000000000000005094d0b12a4b239fefe2cbaa003c83a81932960bffce8ee1c91a26471d388fc14b0000000000000051d9b4a33f2761573bd1e5d04b6d0facd032960bffce8ee1c91a26471d388fc14b00000000000000527429a5901a6b8371fe3812144c7f4f176d9695b0f6f0de8c737c15a199b16580000000000000005352f78930bbc7b798a852b0bdaba76cd36d9695b0f6f0de8c737c15a199b16580000000000000005406c37ff7fde588c743792f429440b22c6d9695b0f6f0de8c737c15a199b165800000000000000055a37f0825c5a3fd6c6f4552908f1486f56d9695b0f6f0de8c737c15a199b1658000000000000000566078f2908b354b9aa3937b83b39a58936d9695b0f6f0de8c737c15a199b16580000000000000005743664397dc5a86c2ffa84b1af7e1f9be6d9695b0f6f0de8c737c15a199b1658000000000000000583aac9efba2c47acb8d5d35b0c6adc1a74ceb5fc1d241639fa2655f14d601606100000000000000592f9533e7ab7db3558fa987e5dbb2f0346d9695b0f6f0de8c737c15a199b16580000000000000005ad95bf9766031bf0380382bdfb1c065986d9695b0f6f0de8c737c15a199b16580000000000000005b49d696a581aeb066142102441100a5c36d9695b0f6f0de8c737c15a199b16580000000000000005c2e726efee85ecc9e6998d0778c6ad4230ac9a53161d3d1fd033551fd50afa038000000000000005da32a24afc87216b1250e6a5d67f815576d9695b0f6f0de8c737c15a199b16580000000000000005e4a34f2166dd848415ce8a55acb58f5956d9695b0f6f0de8c737c15a199b16580000000000000005f71b633991271cc0dab2ea352d2edd2d565d0ef4d21cd4ed1bd26c05b64a07ffb00000000000000607bce022f85635d4eab14689d165b63576d9695b0f6f0de8c737c15a199b1658000000000000000614affc464a740348bdc34d161d962af9c6d9695b0f6f0de8c737c15a199b16580000000000000006246410a79323c56a14d4e10db1d694284f10b899fa72a24cea47a58667c59936000000000000000632c0e89634ae6e86dc0221c2f8d0cc7436d9695b0f6f0de8c737c15a199b1658000000000000000648d33cf8b973a00438159afe3a12a7a85b65009091f86509744ec516caf62cff300000000000000659230ab58e02e69d48916bd44218352d96d9695b0f6f0de8c737c15a199b165800000000000000066818781e335aa96f7c05f8d52811d5c321b327d46e6303d1fbdc6c6ff3bfbe2350000000000000067cdc18c689fbcb9f8c924859a82fd6df46d9695b0f6f0de8c737c15a199b1658000000000000000688dedd5a45f402f6d922c9817b521f9476d9695b0f6f0de8c737c15a199b165800000000000000069969e17817a017c8e38c29987f73659656d9695b0f6f0de8c737c15a199b16580000000000000006a0aa67148bda37bc6b7bfa657b1701169d207b80cffdeb1855d4220e826293656000000000000006b20ccbeeabe60fa96a67234740495e7322db76640cae10707defd32e1f6930693000000000000006ce33f18f4c50da164f165cea352bd3fe873be1cb422c79a46eeb15c1a82f322b6000000000000006d77069c8bb84d6527f45bd5b822a29a7590fbb9906228d322131fa31ab4e28fd2000000000000006e8417f6f01a43332ddc59e05c8990fb006d9695b0f6f0de8c737c15a199b16580000000000000006f9f4fdb2b794405ffffb7050830167d7f6d9695b0f6f0de8c737c15a199b1658000000000000000703e103f39b1cad5eab374e25f2e8240046d9695b0f6f0de8c737c15a199b16580000000000000007180a0703a711d7121f51a221d7ea8cf7ff691516ed5a8b4387edfc81170d39cbb000000000000007261f01325d8642ec46d8eab4bd04cacf71c3850845bec0da13953ba838043f23100000000000000730718acdcb1160e3e48d39dd953e5ae926d9695b0f6f0de8c737c15a199b165800000000000000074a2ceecf52363eff7ccf56a7130811e73104feb2bdcc283dd8dbc41fde99c298a000000000000007505e2ac7c1e96767463b4f19d8aaae1036d9695b0f6f0de8c737c15a199b1658000000000000000766f941c3bf9a76ace3fcf70dc433a676523b19628d81f75d5167933988967867b00000000000000772f1c430b127004edd93b1849b5e3e9e96d9695b0f6f0de8c737c15a199b1658000000000000000788fcee6cd94316d70c2e7668268c626e56d9695b0f6f0de8c737c15a199b165800000000000000079e463aaae1a4957cb346a21b89fe60870eedaabdd30dca8e426588734c4d3b1c9000000000000007a4678cd8c42d0c561e3b1de584f2e91bd6d9695b0f6f0de8c737c15a199b16580000000000000007b74f4c91d2837c62f69c9437385ae05736d9695b0f6f0de8c737c15a199b16580000000000000007c08973a72377b5646556b6dfdb6548ad06d9695b0f6f0de8c737c15a199b16580', '\x361558373daf42104a7047331ac6cee0246b6b200e668516684b8d47afe7483c');


INSERT INTO oncebox.spending VALUES (30, 'purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', 50, '2027-01-02 20:11:53.854743+00', 0);
INSERT INTO oncebox.spending VALUES (31, 'purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', 900, '2027-01-02 20:11:54.199747+00', 0);


INSERT INTO oncebox.spending_total VALUES ('purchasing', 'e3b0c44298fc1c149afbf4c8996fb924', '2017-01-04 20:11:54.247094+00', 950);


INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'peak', '', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'peak', '', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'duplicate', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'reworded', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'charge', 5);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'charge', 5);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'charge', 3);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'charge', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'receipt', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'cancelled', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'charge', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'numbered', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'refund', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'duplicate', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'duplicate', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'duplicate', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'reworded', 'single', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'reworded', 'single', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'reworded', 'single', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'failed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'failed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'corrected', 4);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'order', 3);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'order', 4);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'line', 6);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'line', 6);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'line', 6);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'closed', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'closed', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'closed', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'order', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'done', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'done', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'done', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt_confirmed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt_confirmed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt_confirmed', 'corrected', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'numbered', 8);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'keyed_row', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'single', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'single', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'single', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'ever_rejected', 'order', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'needed_a_person', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'needed_a_person', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'needed_a_person', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'first_attempt', 'text', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'buy_label', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'failed', 'numbered', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'failed', 'numbered', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'failed', 'numbered', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'opened', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'recorded', 'refund', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'outcome', 'paid', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'outcome_value', 'paid', 12.5);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'run', '', 2);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'complete', '', 1);
INSERT INTO oncebox.tally VALUES (60, '2027-01-02 20:11:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (3600, '2027-01-02 20:00:00+00', 'cost', '', 0.04);
INSERT INTO oncebox.tally VALUES (0, '1970-01-01 00:00:00+00', 'cost', '', 0.04);


INSERT INTO oncebox.tally_cursor VALUES (true, '{[125,9223372036854775807)}', 124, '{}');


INSERT INTO oncebox.term_cursor VALUES (true, '{}', 0);


INSERT INTO oncebox.token VALUES ('8e0ec317dd62a5ef8fdf3042399c42882fa1adca81bf45d787cec0bd1b97055a', 'bot', '{agent}', '{charge}', '2027-01-02 20:11:51.340926+00', 'user:operator', NULL, NULL, NULL);
INSERT INTO oncebox.token VALUES ('961afe3abcdd51e3f2b61955a23aedef99df0659131be02500bcadbe63631ad4', 'gone', '{operator}', NULL, '2027-01-02 20:11:51.370971+00', 'user:operator', NULL, '2027-01-02 20:11:51.401982+00', NULL);


INSERT INTO oncebox.turn VALUES ('\xe51429f272467052a2140a3a4a28c5d12576d6365d96b6e4c2a9d27e216622bf', '2027-01-02 20:11:51.425448+00');
INSERT INTO oncebox.turn VALUES ('\x147a01c7ae9fd41962d79f68ea88778e6398a491ba1b903669de42fd8e968d4a', '2027-01-02 20:11:51.425791+00');
INSERT INTO oncebox.turn VALUES ('\x7dcda79d0ac3cd7fa46ce4128795e11bfde39f1854a9b65e06d4ccc91e7cc67a', '2027-01-02 20:11:53.13951+00');
INSERT INTO oncebox.turn VALUES ('\x919c6ce3aef930d0089802e54ee8c84b394a387e939b57917fb4d121d453c8de', '2027-01-02 20:11:53.139563+00');
INSERT INTO oncebox.turn VALUES ('\x547b96e408b5f50419476da201fc041de0dd214b9f41fec1cc125c9d13f7b98d', '2027-01-02 20:11:53.554285+00');


INSERT INTO oncebox.witness VALUES ('host:15905:c5e5', 3, '2027-01-02 20:11:54.40526+00', '2027-01-02 20:11:52.595953+00', NULL, false, NULL, false);


INSERT INTO public.suppliers VALUES ('SUP-42', true, 38.0);


SELECT pg_catalog.setval('oncebox.archive_erasure_id_seq', 1, false);


SELECT pg_catalog.setval('oncebox.archive_file_number_seq', 1, false);


SELECT pg_catalog.setval('oncebox.archived_shape_id_seq', 1, false);


SELECT pg_catalog.setval('oncebox.history_id_seq', 124, true);


SELECT pg_catalog.setval('oncebox.intent_id_seq', 37, true);


SELECT pg_catalog.setval('oncebox.kind_history_id_seq', 1, true);


SELECT pg_catalog.setval('oncebox.pending_follow_up_id_seq', 1, false);


SELECT pg_catalog.setval('oncebox.rewind_id_seq', 1, false);


SELECT pg_catalog.setval('oncebox.role_grant_id_seq', 1, true);


SELECT pg_catalog.setval('oncebox.run_note_id_seq', 1, true);


SELECT pg_catalog.setval('oncebox.spending_change_id_seq', 2, true);


ALTER TABLE ONLY oncebox.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);


ALTER TABLE ONLY oncebox.answered_call
    ADD CONSTRAINT answered_call_pkey PRIMARY KEY (effect_id, digest, execution);


ALTER TABLE ONLY oncebox.archive_erasure
    ADD CONSTRAINT archive_erasure_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.archive_file
    ADD CONSTRAINT archive_file_name_key UNIQUE (name);


ALTER TABLE ONLY oncebox.archive_file
    ADD CONSTRAINT archive_file_pkey PRIMARY KEY (number);


ALTER TABLE ONLY oncebox.archive_mark
    ADD CONSTRAINT archive_mark_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.archived_effect
    ADD CONSTRAINT archived_effect_pkey PRIMARY KEY (event, id);


ALTER TABLE ONLY oncebox.archived_shape
    ADD CONSTRAINT archived_shape_digest_key UNIQUE (digest);


ALTER TABLE ONLY oncebox.archived_shape
    ADD CONSTRAINT archived_shape_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.breaker
    ADD CONSTRAINT breaker_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.call_id
    ADD CONSTRAINT call_id_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.catalog
    ADD CONSTRAINT catalog_pkey PRIMARY KEY (version);


ALTER TABLE ONLY oncebox.decision
    ADD CONSTRAINT decision_pkey PRIMARY KEY (key, name, tenant);


ALTER TABLE ONLY oncebox.dispatcher
    ADD CONSTRAINT dispatcher_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.effect
    ADD CONSTRAINT effect_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.execution
    ADD CONSTRAINT execution_pkey PRIMARY KEY (tenant, event_key, name);


ALTER TABLE ONLY oncebox.fact_turn
    ADD CONSTRAINT fact_turn_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.guarded_call
    ADD CONSTRAINT guarded_call_pkey PRIMARY KEY (lease);


ALTER TABLE ONLY oncebox.handle
    ADD CONSTRAINT handle_pkey PRIMARY KEY (effect_id, generation, digest);


ALTER TABLE ONLY oncebox.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.in_place_kind
    ADD CONSTRAINT in_place_kind_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.installation
    ADD CONSTRAINT installation_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.intent
    ADD CONSTRAINT intent_idempotency_key_kind_key UNIQUE (idempotency_key, kind);


ALTER TABLE ONLY oncebox.intent
    ADD CONSTRAINT intent_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.keyless_call
    ADD CONSTRAINT keyless_call_pkey PRIMARY KEY (call, tenant);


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


ALTER TABLE ONLY oncebox.lost_call
    ADD CONSTRAINT lost_call_pkey PRIMARY KEY (tenant, event_key, kind, payload_digest);


ALTER TABLE ONLY oncebox.lost_claim
    ADD CONSTRAINT lost_claim_pkey PRIMARY KEY (kind, key);


ALTER TABLE ONLY oncebox.lost_event
    ADD CONSTRAINT lost_event_pkey PRIMARY KEY (kind, tenant, event_key);


ALTER TABLE ONLY oncebox.mcp_server
    ADD CONSTRAINT mcp_server_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.oauth_tokens
    ADD CONSTRAINT oauth_tokens_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.observation
    ADD CONSTRAINT observation_pkey PRIMARY KEY (effect_id);


ALTER TABLE ONLY oncebox.pending_follow_up
    ADD CONSTRAINT pending_follow_up_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.rate
    ADD CONSTRAINT rate_pkey PRIMARY KEY (name);


ALTER TABLE ONLY oncebox.report
    ADD CONSTRAINT report_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.rewind
    ADD CONSTRAINT rewind_pkey PRIMARY KEY (id);


ALTER TABLE ONLY oncebox.role_grant
    ADD CONSTRAINT role_grant_pkey PRIMARY KEY (id);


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


ALTER TABLE ONLY oncebox.spending_change
    ADD CONSTRAINT spending_change_pkey PRIMARY KEY (budget, scope, id);


ALTER TABLE ONLY oncebox.spending
    ADD CONSTRAINT spending_pkey PRIMARY KEY (effect_id, budget);


ALTER TABLE ONLY oncebox.spending_total
    ADD CONSTRAINT spending_total_pkey PRIMARY KEY (budget, scope);


ALTER TABLE ONLY oncebox.stopped_call
    ADD CONSTRAINT stopped_call_pkey PRIMARY KEY (id);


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


ALTER TABLE ONLY oncebox.turn
    ADD CONSTRAINT turn_pkey PRIMARY KEY (digest);


ALTER TABLE ONLY oncebox.undo_request
    ADD CONSTRAINT undo_request_pkey PRIMARY KEY (event_key, tenant);


ALTER TABLE ONLY oncebox.witness
    ADD CONSTRAINT witness_pkey PRIMARY KEY (name);


CREATE INDEX archived_effect_by_conversation ON oncebox.archived_effect USING btree (((rest ->> 'conversation'::text))) WHERE ((rest ->> 'conversation'::text) IS NOT NULL);


CREATE INDEX archived_effect_by_id ON oncebox.archived_effect USING brin (id) WITH (autosummarize='true');


CREATE INDEX archived_shape_by_kind ON oncebox.archived_shape USING btree (kind);


CREATE INDEX effect_accepted ON oncebox.effect USING btree (kind, state_since) WHERE (state = 'accepted'::text);


CREATE INDEX effect_errors ON oncebox.effect USING btree (id) WHERE (state = 'errored'::text);


CREATE INDEX effect_exceptions ON oncebox.effect USING btree (state, id) WHERE (state = ANY (ARRAY['awaiting_approval'::text, 'in_doubt'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text]));


CREATE INDEX effect_failures ON oncebox.effect USING btree (finished_at) WHERE (state = 'failed'::text);


CREATE INDEX effect_holds ON oncebox.effect USING btree (hold_key, due_at) WHERE (state = 'waiting'::text);


CREATE INDEX effect_in_line ON oncebox.effect USING btree (line, id) WHERE ((line IS NOT NULL) AND (finished_at IS NULL));


CREATE INDEX effect_kept ON oncebox.effect USING btree (kind, finished_at) WHERE ((finished_at IS NOT NULL) AND (NOT erased));


CREATE INDEX effect_line ON oncebox.effect USING btree (subject, id) WHERE ((subject IS NOT NULL) AND (finished_at IS NULL));


CREATE INDEX effect_possible_duplicates ON oncebox.effect USING btree (id) WHERE possible_duplicate;


CREATE INDEX effect_queue ON oncebox.effect USING btree (kind, state, due_at) WHERE (finished_at IS NULL);


CREATE INDEX effect_sent_in_line ON oncebox.effect USING btree (line, id) WHERE ((line IS NOT NULL) AND (attempt > 0));


CREATE INDEX effect_tenant_queue ON oncebox.effect USING btree (kind, state, tenant, due_at) WHERE ((tenant <> ''::text) AND (state <> ALL (ARRAY['done'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text])));


CREATE UNIQUE INDEX effect_turn ON oncebox.effect USING btree (subject) WHERE (has_turn AND (finished_at IS NULL));


CREATE INDEX effect_unsent ON oncebox.effect USING btree (kind, waiting_since) WHERE ((state = ANY (ARRAY['waiting'::text, 'awaiting_approval'::text, 'ready'::text])) AND (doubt_since IS NULL) AND (progress IS NULL));


CREATE INDEX guarded_call_of_another ON oncebox.guarded_call USING btree (effect_id) WHERE ((outcome = 'duplicate'::text) AND (attempt IS NOT NULL));


CREATE INDEX handle_by_digest ON oncebox.handle USING btree (digest);


CREATE INDEX history_by_effect ON oncebox.history USING btree (effect_id);


CREATE INDEX history_of_run ON oncebox.history USING btree (run_id, run_tenant) WHERE (run_id IS NOT NULL);


CREATE INDEX intent_by_conversation ON oncebox.intent USING btree (((run ->> 'conversation'::text)), tenant, id) WHERE ((run ->> 'conversation'::text) IS NOT NULL);


CREATE INDEX intent_by_kind ON oncebox.intent USING btree (kind COLLATE "C", id);


CREATE INDEX intent_by_tenant ON oncebox.intent USING btree (tenant, id) WHERE (tenant <> ''::text);


CREATE INDEX intent_by_time ON oncebox.intent USING btree (created_at) INCLUDE (id);


CREATE INDEX intent_by_transaction ON oncebox.intent USING btree (transaction_id);


CREATE INDEX keyless_call_by_caller ON oncebox.keyless_call USING btree (caller, at);


CREATE INDEX likeness_by_digest ON oncebox.likeness USING btree (digest, effect_id);


CREATE INDEX likeness_by_given ON oncebox.likeness USING btree (as_given, effect_id) WHERE (as_given IS NOT NULL);


CREATE INDEX observation_due ON oncebox.observation USING btree (kind, look_at) WHERE (look_at IS NOT NULL);


CREATE INDEX pending_follow_up_by_time ON oncebox.pending_follow_up USING btree (due_at, id);


CREATE INDEX report_by_reference ON oncebox.report USING btree (reference);


CREATE INDEX report_by_time ON oncebox.report USING btree (at);


CREATE INDEX report_due ON oncebox.report USING btree (look_at) WHERE (look_at IS NOT NULL);


CREATE INDEX report_flagged ON oncebox.report USING btree (effect_id) WHERE (flag IS NOT NULL);


CREATE INDEX report_strays ON oncebox.report USING btree (tenant, at) WHERE (look_at = 'infinity'::timestamp with time zone);


CREATE UNIQUE INDEX rewind_open ON oncebox.rewind USING btree ((true)) WHERE (verdict IS NULL);


CREATE UNIQUE INDEX role_grant_once ON oncebox.role_grant USING btree (role, COALESCE(kind, ''::text), COALESCE(tenant, ''::text));


CREATE INDEX run_note_of_run ON oncebox.run_note USING btree (run_id, tenant);


CREATE INDEX run_note_uncounted ON oncebox.run_note USING btree (id) WHERE (NOT is_counted);


CREATE INDEX seal_by_row ON oncebox.seal USING btree (upto);


CREATE INDEX spending_by_budget ON oncebox.spending USING btree (budget, scope, at) INCLUDE (amount, effect_id);


CREATE INDEX stopped_call_by_twin ON oncebox.stopped_call USING gin (twins) WITH (fastupdate=off);


CREATE INDEX stopped_call_due ON oncebox.stopped_call USING btree (review_at) WHERE (review_at IS NOT NULL);


CREATE INDEX stopped_call_kept ON oncebox.stopped_call USING btree (kind, at) WHERE (payload IS NOT NULL);


CREATE INDEX stopped_call_of_event ON oncebox.stopped_call USING btree (event_key, tenant);


CREATE INDEX tenant_tally_minutes ON oncebox.tenant_tally USING btree (at) WHERE (span = 60);


CREATE INDEX term_by_effect ON oncebox.term USING btree (effect_id);


CREATE UNIQUE INDEX token_name_in_use ON oncebox.token USING btree (name) WHERE (revoked_at IS NULL);


CREATE INDEX undo_request_open ON oncebox.undo_request USING btree (event_key, tenant) WHERE is_open;


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OF id, effect_id, at, revision, attempt, event, state, actor, run_id, payload_digest OR TRUNCATE ON oncebox.history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON oncebox.kind_history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON oncebox.seal FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE CONSTRAINT TRIGGER drop_text_if_erased AFTER INSERT ON oncebox.history DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (((new.state IS NULL) AND (new.detail <> '{"run": null, "differs": null}'::jsonb))) EXECUTE FUNCTION oncebox.drop_text_if_erased();


CREATE TRIGGER erase_only BEFORE UPDATE ON oncebox.history FOR EACH ROW WHEN (((new.detail IS NOT NULL) OR ((new.reason IS NOT NULL) AND (new.reason IS DISTINCT FROM old.reason)))) EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.effect FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.intent FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


CREATE TRIGGER note_spending AFTER INSERT OR DELETE OR UPDATE ON oncebox.spending FOR EACH ROW EXECUTE FUNCTION oncebox.note_spending();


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


REVOKE ALL ON FUNCTION oncebox.add_effect(c oncebox.call, s oncebox.survey) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.admit(grantee regrole) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_consistent(state text, reason text, lease_id bigint, finished_at timestamp with time zone, doubt_since timestamp with time zone, correctable boolean, reached boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.advice_on(c oncebox.call, i oncebox.intent, e oncebox.effect, m oncebox.comparison, v oncebox.verdict) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.answer_with(c oncebox.call, v oncebox.verdict, outcome text, is_asked_again boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.apply_report(r oncebox.report, may_wait boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.archive_name(stem text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.archived_in(file integer, rest jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.as_sent(e oncebox.effect, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.batch_problem(effects jsonb, fields text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.call_digest(id bigint, kind text, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.call_digests(id bigint, k oncebox.kind, payload jsonb, since timestamp with time zone, may_be_filled_in boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.call_off(lease text, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.call_off(lease text, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.call_problem(field text, value jsonb, run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.cancel(kind text, key text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.cancel(kind text, key text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.carry_out(c oncebox.call, refusal oncebox.receipt) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.choose_searched_fields() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.commit_durably() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.could_have_recorded(c oncebox.call, i oncebox.intent) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.count_running(lock_class integer, name text, kinds text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.decide(key text, effects jsonb, name text, run jsonb, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.decide(key text, effects jsonb, name text, run jsonb, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.decision(key text, name text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.decision(key text, name text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.declaration_problem(keys jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.describe(ids bigint[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.did_not_happen(state text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.differing_both_ways(first jsonb, spelt jsonb, other_then jsonb, other_spelt jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.differing_fields(first jsonb, second jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.differs_only_in(m oncebox.comparison, fields text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.digest(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.doubt_lost_leases(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.drop_surplus_reports(of_tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.drop_text_if_erased() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.due_tenants(kind text, states text[], after text, steps integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.each_name(names jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.earlier_schemas(k oncebox.kind, since timestamp with time zone) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.effect_at_rest(kind text, key text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.effect_at_rest(kind text, key text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.effect_key(event_key text, one_per text[], payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.effect_soon_at_rest(kind text, key text, seconds double precision) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.effect_soon_at_rest(kind text, key text, seconds double precision) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, noted jsonb, sent jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.end_attempt(e oncebox.effect, outcome text, actor text, said text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.end_attempt_late(e oncebox.effect, number integer, outcome text, actor text, said text, late jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.field_digests(id bigint, payload jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.follow_up_rule(e oncebox.effect, from_state text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.gateway_for(server text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.gateway_for(server text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.handle_of(kind text, tenant text, sort text, name text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_claim(who text, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_ended(state text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_later_write(first oncebox.intent) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.has_moved() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.hear_report(e oncebox.effect, h oncebox.handle, r oncebox.report) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.hold_off_erasure(id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.id_set(ids bigint[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.in_utc(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.input_refusal(k oncebox.kind, kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, checked_version integer, fault text, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.insert_effect(kind text, full_key text, event_key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, tenant text, names jsonb, line bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_agents_refusal(e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_superseded(first oncebox.intent) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_old_refusal(i oncebox.intent, e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_refusal(i oncebox.intent, e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_correctable(k oncebox.kind, i oncebox.intent, e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_enum_value(value jsonb, path text[], schema jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_granted_by_name(kind text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.is_granted_by_name(kind text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.is_held(of_kind text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_open_refusal(effect_id bigint) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.is_open_refusal(effect_id bigint) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.is_prose(word text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_rewound() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_safe_to_repeat(e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.tenants_key(tenant text, key text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.is_under_key(i oncebox.intent, one_per text[], first_key text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.json_problem(what text, value jsonb, limit_kib integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.judge(c oncebox.call, s oncebox.survey) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.keep_oauth_tokens(name text, sealed text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.keep_oauth_tokens(name text, sealed text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.keeps_answers(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.key_for_call(kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.key_for_call(kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.name_problem(what text, value text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.key_problem(what text, value text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.last_word(field text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lasting(run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lease_id_of(lease bytea) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lease_of(actor text, lease text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.likeness_as_given(kind text, fields text[], payload jsonb, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.likeness_of(kind text, fields text[], payload jsonb, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.line_of(k oncebox.kind, tenant text, event_key text, payload jsonb, run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lineage_now() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lost_choices(effect_id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.lost_claim_on(effect_id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.mark_answered(key text, is_answered boolean) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.mark_answered(key text, is_answered boolean) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.name_the_same(first jsonb, second jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.may_resemble(payload jsonb, names jsonb, core jsonb, own_names jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.tenants_for(kind text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.tenants_for(kind text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.may_see(kind text, tenant text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.may_send(of_kind text, who text, last_beat bigint, effect bigint, number integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.may_use(kind text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.may_use(kind text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.move(e oncebox.effect, event text, actor text, said text, detail jsonb, payload jsonb, run_id text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.names_from_model(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.names_in(payload jsonb, schema jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.new_execution(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_answer(first oncebox.intent, payload jsonb, run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_call(c oncebox.call, i oncebox.intent, event text, differs text[], advice text, more jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_recorded(c oncebox.call, s oncebox.survey, v oncebox.verdict, changed text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_repeat(id bigint, event text, actor text, run jsonb, differs text[], payload jsonb, advice text, more jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.note_spending() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.observe(c oncebox.call, fault text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.read_call(k oncebox.kind, tenant text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.receipt_for_stop(v oncebox.verdict, latest bigint, differs text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.record_many(effects jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.record_many(effects jsonb) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.record_sorted(effects jsonb, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.refusal(outcome text, reason text, kind text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.refuse_change() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.relate(c oncebox.call, i oncebox.intent, e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.remarks_among(fields text[]) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.remember_stop(item jsonb, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.replace_payload(c oncebox.call, effect_id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.request_meant(e oncebox.effect, h oncebox.handle, r oncebox.report) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.require_transition(source text, event text, target text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.reschedule(kind text, key text, run_at timestamp with time zone, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.reschedule(kind text, key text, run_at timestamp with time zone, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.restore_conversation(conversation text, began_at timestamp with time zone) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.restore_event(stored_key text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.review_stopped_call(stop_id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.revision_for(known text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.revision_for(known text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.rights_problem() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.run_problem(run jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.schema_parts(schemas jsonb[], root jsonb, with_choices boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.schema_revision() FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.schema_revision() TO released_agent;


REVOKE ALL ON FUNCTION oncebox.screen(k oncebox.kind, e oncebox.effect, c oncebox.call, is_new boolean) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.seconds_of(duration text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.server_of(declared json) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, tenant text, occurred_at timestamp with time zone) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, tenant text, occurred_at timestamp with time zone) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.shared_names(c oncebox.call, i oncebox.intent) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.shortened(digests jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.spelt_out(kind text, payload jsonb, version integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.standing_effect(kind text, key text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.standing_effect(kind text, key text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.stands(c oncebox.call, i oncebox.intent, e oncebox.effect) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.start_attempt(c oncebox.call, e oncebox.effect, key text, lease bytea, seconds double precision) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.stem_of(stored_key text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.stop_call(c oncebox.call, s oncebox.survey, v oncebox.verdict) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.stops_repeated_by(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.store_execution(x oncebox.execution) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.store_in_place(of_kind text, new_version integer) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.survey(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.take_back(e oncebox.effect, event text, run_at timestamp with time zone, actor text) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.take_turn(c oncebox.call) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.target_of(reference text, root jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.term_of(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.try_amend(verb text, kind text, key text, run_at timestamp with time zone, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_amend(verb text, kind text, key text, run_at timestamp with time zone, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_call(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text, matched int8multirange) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_call(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text, matched int8multirange) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_claim(kind text, key text, payload jsonb, run jsonb, actor text, checked_version integer, fault text, tenant text, lease text, seconds double precision, mode text, earlier text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_claim(kind text, key text, payload jsonb, run jsonb, actor text, checked_version integer, fault text, tenant text, lease text, seconds double precision, mode text, earlier text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_declare(kind text, keys json, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_declare(kind text, keys json, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_end_attempt(lease text, outcome text, reason text, reply jsonb, result jsonb, call_id text, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_end_attempt(lease text, outcome text, reason text, reply jsonb, result jsonb, call_id text, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_note(run_id text, note jsonb, actor text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_note(run_id text, note jsonb, actor text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_plan(kind text, payload jsonb, earlier jsonb, run jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_plan(kind text, payload jsonb, earlier jsonb, run jsonb) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_record(kind text, key text, payload jsonb, run jsonb, run_at timestamp with time zone, actor text, checked_version integer, fault text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_record_all(effects jsonb, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_record_all(effects jsonb, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_renew(leases text[], seconds double precision, actor text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_renew(leases text[], seconds double precision, actor text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text, tenant text, occurred_at timestamp with time zone) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_settle(kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text, tenant text, occurred_at timestamp with time zone) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.try_tenant(kind text, tenant text) FROM PUBLIC;
GRANT ALL ON FUNCTION oncebox.try_tenant(kind text, tenant text) TO released_agent;


REVOKE ALL ON FUNCTION oncebox.turn_away() FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.unsure_fields(c oncebox.call, i oncebox.intent, m oncebox.comparison) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.was_left_to_agent(effect_id bigint) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.with_declared(entry json, declared json, server json) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.without_credentials(value jsonb) FROM PUBLIC;


REVOKE ALL ON FUNCTION oncebox.without_defaults(value jsonb, parts jsonb[], root jsonb) FROM PUBLIC;


GRANT SELECT ON TABLE oncebox.effects TO released_agent;


GRANT SELECT ON TABLE oncebox.kinds TO released_agent;


