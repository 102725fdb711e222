-- schema.sql says what each of these is for.

-- The locks are taken in the order in which callers and dispatchers take theirs.
LOCK TABLE oncebox.intent IN EXCLUSIVE MODE;
LOCK TABLE oncebox.effects IN ACCESS EXCLUSIVE MODE;

ALTER TABLE oncebox.effect
    ADD was_accepted boolean NOT NULL DEFAULT false, ADD reference text, ADD ask jsonb;
ALTER TABLE oncebox.role_grant ADD settles boolean NOT NULL DEFAULT false;
ALTER TABLE oncebox.token DROP CONSTRAINT token_roles_check, ADD CONSTRAINT token_roles_check
    CHECK (roles <> '{}' AND roles <@ '{agent,approver,operator,viewer,reporter,delegate}');

CREATE OR REPLACE FUNCTION oncebox.is_consistent(
    state text, reason text, lease_id bigint, finished_at timestamptz, doubt_since timestamptz,
    correctable boolean, reached boolean
) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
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

CREATE TABLE oncebox.handle (
    effect_id  bigint NOT NULL,
    generation integer NOT NULL,
    digest     bytea NOT NULL,
    since      timestamptz NOT NULL,
    heard      text[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (effect_id, generation, digest)
);
CREATE INDEX handle_by_digest ON oncebox.handle (digest);

CREATE TABLE oncebox.report (
    digest       bytea PRIMARY KEY,
    at           timestamptz NOT NULL,
    kind         text NOT NULL,
    tenant       text COLLATE "C" NOT NULL,
    reference    text,
    provider_key text,
    outcome      text NOT NULL,
    result       jsonb,
    reason       text,
    actor        text NOT NULL,
    look_at      timestamptz,
    flag         text,
    effect_id    bigint,
    CHECK ((look_at IS NULL) <> (flag IS NULL))
);
CREATE INDEX report_by_reference ON oncebox.report (reference);
CREATE INDEX report_by_time ON oncebox.report (at);
CREATE INDEX report_due ON oncebox.report (look_at) WHERE look_at IS NOT NULL;
CREATE INDEX report_flagged ON oncebox.report (effect_id) WHERE flag IS NOT NULL;

CREATE FUNCTION oncebox.handle_of(kind text, tenant text, sort text, name text) RETURNS bytea
LANGUAGE sql STABLE
RETURN sha256(convert_to(kind || ' ' || tenant || ' ' || sort || ' ' || name, 'UTF8'));

CREATE TABLE oncebox.term (
    hash      bigint NOT NULL,
    effect_id bigint NOT NULL,
    PRIMARY KEY (hash, effect_id)
);
CREATE INDEX term_by_effect ON oncebox.term (effect_id);

CREATE TABLE oncebox.term_cursor (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    fields  jsonb NOT NULL DEFAULT '{}',
    upto    bigint NOT NULL DEFAULT 0
);
INSERT INTO oncebox.term_cursor DEFAULT VALUES;

CREATE FUNCTION oncebox.choose_searched_fields() RETURNS void LANGUAGE sql AS $$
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
SELECT oncebox.choose_searched_fields();

CREATE FUNCTION oncebox.term_of(value jsonb) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE jsonb_typeof(value)
    WHEN 'string' THEN hashtextextended(value ->> 0, 0)
    WHEN 'number' THEN hashtextextended(trim_scale(value::numeric)::text, 0)
END;

CREATE OR REPLACE FUNCTION oncebox.admit(grantee regrole) RETURNS void LANGUAGE plpgsql AS $$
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
            ELSE e.correctable AND i.replacements < 5 AND e.ask IS NULL END AS correctable,
       i.run ->> 'conversation' AS conversation,
       nullif(e.tenant, '') AS tenant,
       e.reference
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

CREATE OR REPLACE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE (SELECT has_table_privilege('oncebox.effect'::regclass, 'SELECT'))
   OR kind = ANY (ARRAY(SELECT name FROM oncebox.kind WHERE oncebox.tenants_for(name) IS NULL))
   OR (kind, tenant) IN (SELECT name, unnest(oncebox.tenants_for(name)) FROM oncebox.kind);

CREATE OR REPLACE VIEW oncebox.own_effect AS SELECT * FROM oncebox.effect
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_report AS SELECT * FROM oncebox.report
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_term AS SELECT * FROM oncebox.term
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE OR REPLACE VIEW oncebox.own_effect_detail AS SELECT * FROM oncebox.effect_detail WHERE oncebox.is_own(tenant);

CREATE OR REPLACE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

CREATE OR REPLACE FUNCTION oncebox.rule_for(
    k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb, execution text
) RETURNS oncebox.match LANGUAGE plpgsql STABLE AS $$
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

CREATE FUNCTION oncebox.request_meant(e oncebox.effect, h oncebox.handle, r oncebox.report) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN h.generation <> e.generation OR e.reference <> r.reference THEN 'earlier'
        WHEN e.reference = r.reference THEN 'current'
        WHEN EXISTS (SELECT FROM oncebox.history WHERE effect_id = e.id AND at > h.since AND attempt < e.attempt
                       AND event IN ('resolved', 'found_absent') AND state = 'proposed') THEN 'either'
        ELSE 'current' END;
END $$;

CREATE FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, sent jsonb)
RETURNS void LANGUAGE plpgsql AS $$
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

CREATE FUNCTION oncebox.hear_report(e oncebox.effect, h oncebox.handle, r oncebox.report)
RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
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

CREATE FUNCTION oncebox.apply_report(r oncebox.report, may_wait boolean) RETURNS oncebox.receipt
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

CREATE FUNCTION oncebox.try_settle(
    kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text,
    tenant text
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
           outcome, nullif(result, 'null'), nullif(reason, ''), oncebox.actor(actor)
    INTO r.at, r.kind, r.tenant, r.reference, r.provider_key, r.outcome, r.result, r.reason, r.actor;
    r.digest := oncebox.digest(jsonb_build_array(kind, r.tenant, r.reference, r.provider_key, outcome));
    RETURN oncebox.apply_report(r, true);
END $$;

CREATE FUNCTION oncebox.settle(
    kind text, reference text, outcome text, result jsonb DEFAULT NULL, provider_key text DEFAULT NULL,
    reason text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer constant oncebox.receipt :=
        oncebox.try_settle(kind, reference, outcome, result, provider_key, reason, NULL, tenant);
BEGIN
    IF answer.outcome NOT IN ('settled', 'duplicate', 'kept', 'flagged') THEN
        PERFORM oncebox.raise_refusal(answer);
    END IF;
    RETURN answer.outcome;
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;

-- A role that could record gets the functions that are new.
SELECT oncebox.admit(given.grantee) FROM pg_proc, aclexplode(proacl) given
WHERE oid = 'oncebox.record'::regproc AND given.grantee NOT IN (0, proowner);
