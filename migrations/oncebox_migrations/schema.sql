-- Today's schema, to read. Databases are built by the revisions in versions/, and a test checks that
-- those give exactly this. To change the schema, add a revision and make the same change here.

CREATE SCHEMA oncebox;

-- Alembic keeps the schema's revision here.
CREATE TABLE oncebox.alembic_version (
    version_num varchar(32) NOT NULL CONSTRAINT alembic_version_pkc PRIMARY KEY
);


-- ================================================================================================
-- The catalog, effects and their history
-- ================================================================================================

CREATE TABLE oncebox.catalog (
    version    integer PRIMARY KEY,
    document   json NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    applied_by text NOT NULL
);

-- A kind's definition, under the catalog version that changed it.
-- json, not jsonb: the order of fields decides the bytes of a request.
CREATE TABLE oncebox.kind_version (
    kind       text NOT NULL,
    version    integer NOT NULL REFERENCES oncebox.catalog,
    definition json NOT NULL,
    remembered_for interval,
    PRIMARY KEY (kind, version)
);

CREATE TABLE oncebox.kind (
    name         text PRIMARY KEY,
    version      integer NOT NULL,
    one_per      text[] NOT NULL,
    may_differ   text[] NOT NULL,
    -- The states whose arrival sets something else off.
    followed_on  text[] NOT NULL,
    has_subject  boolean NOT NULL,
    limits       text[] NOT NULL,
    breaker      text,
    removed      boolean NOT NULL DEFAULT false,
    paused_by    text,
    pause_reason text,
    several      integer,
    may_correct  boolean NOT NULL DEFAULT false,
    per_tenant   boolean NOT NULL DEFAULT false,
    FOREIGN KEY (name, version) REFERENCES oncebox.kind_version
);

-- The newest catalog's `mcp_servers`, for gateways. Each kind keeps its own copy, with its version.
CREATE TABLE oncebox.mcp_server (
    name       text PRIMARY KEY,
    definition json NOT NULL
);

-- Open while open_until is set. Past that moment, one call at a time probes the provider.
-- A tenant's own breaker has the tenant in its name too.
CREATE TABLE oncebox.breaker (
    name         text PRIMARY KEY,
    failures     integer NOT NULL DEFAULT 0,
    openings     integer NOT NULL DEFAULT 0,
    open_until   timestamptz,
    probe_effect bigint,
    probe_lease  bigint,
    tenant       text COLLATE "C" NOT NULL DEFAULT ''
);

CREATE TABLE oncebox.kind_history (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Null where all of a tenant's kinds were paused or resumed.
    kind   text REFERENCES oncebox.kind,
    at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    event  text NOT NULL,
    actor  text NOT NULL,
    reason text,
    tenant text COLLATE "C" NOT NULL DEFAULT ''
);

-- An empty kind stands for all of the tenant's kinds.
CREATE TABLE oncebox.tenant_pause (
    tenant    text COLLATE "C" NOT NULL,
    kind      text NOT NULL,
    paused_by text NOT NULL,
    reason    text,
    PRIMARY KEY (tenant, kind)
);

-- What the caller asked for. Until it is erased, dispatchers leave this row alone,
-- so a repeat under REPEATABLE READ never meets a row that changed after its snapshot.
CREATE TABLE oncebox.intent (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Ids are handed out before commit, so paging finds late commits by transaction instead.
    transaction_id  xid8 NOT NULL DEFAULT pg_current_xact_id(),
    created_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    run_at          timestamptz,
    replacements    smallint NOT NULL DEFAULT 0,
    idempotency_key text COLLATE "C" NOT NULL,
    kind            text NOT NULL,
    event_key       text COLLATE "C" NOT NULL,
    recorded_by     text NOT NULL,
    payload         jsonb,
    -- In place of an erased payload.
    digests         jsonb,
    run             jsonb,
    -- In every table, an empty tenant means none. With one, idempotency_key is TENANT:KEY.
    tenant          text COLLATE "C" NOT NULL DEFAULT '',
    UNIQUE (idempotency_key, kind)
);
CREATE INDEX intent_by_transaction ON oncebox.intent (transaction_id);
-- For searches by kind and by time. Both only ever grow at their ends, so recording hardly pays.
-- The collation keeps the first from any query that does not ask for it. Without statistics, the
-- planner would take it in place of the key's index, and read a whole kind to find one event.
CREATE INDEX intent_by_kind ON oncebox.intent (kind COLLATE "C", id);
CREATE INDEX intent_by_time ON oncebox.intent (created_at) INCLUDE (id);
CREATE INDEX intent_by_conversation ON oncebox.intent ((run ->> 'conversation'), tenant, id)
    WHERE run ->> 'conversation' IS NOT NULL;
CREATE INDEX intent_by_tenant ON oncebox.intent (tenant, id) WHERE tenant <> '';

-- The calls that an effect has answered, other than the one that stands, for kinds with `several`
-- or `may_correct`. `round` is how often the effect had been corrected by then.
CREATE TABLE oncebox.answered_call (
    effect_id bigint NOT NULL,
    digest    bytea NOT NULL,
    execution text COLLATE "C" NOT NULL,
    round     smallint NOT NULL,
    PRIMARY KEY (effect_id, digest, execution)
);

-- For kinds with `similar`, a digest of the fields by which an effect's twins are found.
CREATE TABLE oncebox.likeness (
    effect_id bigint PRIMARY KEY,
    digest    bytea NOT NULL
);
CREATE INDEX likeness_by_digest ON oncebox.likeness (digest, effect_id);

-- A function, because each statement parses a constraint's own text anew, and a record is one row.
CREATE FUNCTION oncebox.is_consistent(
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

-- Where each intent stands. No foreign key points here: a caller's open transaction would hold
-- a lock on the row for as long as it liked.
CREATE TABLE oncebox.effect (
    id                 bigint PRIMARY KEY,
    -- When a dispatcher should look next. While running, that is when the lease ends.
    due_at             timestamptz NOT NULL,
    state_since        timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at        timestamptz,
    gated_at           timestamptz,
    -- What expires_after counts from.
    waiting_since      timestamptz NOT NULL,
    -- A reversal waits until the one before it has ended.
    waits_for          bigint,
    reversed_by        bigint,
    -- The start of the first attempt whose outcome is still unknown.
    doubt_since        timestamptz,
    -- Tells apart two claims with one attempt number, of which the first never committed.
    lease_id           bigint,
    -- Seconds in calls and backoff. Waiting for anything else does not use up give_up_after.
    retried_for        double precision NOT NULL DEFAULT 0,
    tries              integer NOT NULL DEFAULT 0,
    attempt            integer NOT NULL DEFAULT 0,
    revision           integer NOT NULL DEFAULT 1,
    generation         integer NOT NULL DEFAULT 0,
    catalog_version    integer,
    -- Some attempt may have reached the provider.
    reached            boolean NOT NULL DEFAULT false,
    -- Rejected for its payload, which the caller may replace.
    correctable        boolean NOT NULL DEFAULT false,
    possible_duplicate boolean NOT NULL DEFAULT false,
    erased             boolean NOT NULL DEFAULT false,
    has_turn           boolean NOT NULL DEFAULT false,
    kind               text NOT NULL,
    subject            text,
    -- For a notification or a reversal, the key of the effect that it follows from.
    follows_key        text,
    state              text NOT NULL DEFAULT 'proposed',
    reason             text,
    provider_key       text,
    -- A person's version of the payload. It is sent in place of the caller's.
    correction         jsonb,
    -- What the gate last saw and said, and who has approved that.
    facts              jsonb,
    results            jsonb,
    verdict            jsonb,
    approvals          jsonb,
    -- The part that is already delivered, such as the recipients who have their copy.
    progress           jsonb,
    -- An older attempt's reply and result, which arrived while a newer one was running.
    late_confirmation  jsonb,
    reply              jsonb,
    result             jsonb,
    -- The size of the payload and the run as text, by which batches are bounded.
    bytes              integer,
    -- While it is waiting, a token for what holds it. Those with one token are woken together.
    held_by            text,
    -- A call that outlived its timeout may be running until then. Its dispatcher renews this.
    alive_until        timestamptz,
    -- For a notification or a reversal, the masks that stand in its payload for secrets.
    masks              text[],
    tenant             text COLLATE "C" NOT NULL DEFAULT '',
    -- A digest of the connection's fields, other than its secrets, as the last attempt had them.
    account            text,
    -- The provider has accepted this generation, and may have said what it calls it.
    was_accepted       boolean NOT NULL DEFAULT false,
    reference          text,
    -- If it asks someone to approve another effect: what its link is made of, and where that goes.
    ask                jsonb,
    CONSTRAINT state_is_consistent CHECK (oncebox.is_consistent(
        state, reason, lease_id, finished_at, doubt_since, correctable, reached))
) WITH (
    -- Every effect leaves dead rows at the head of the queue's index, so vacuum by their number
    -- and not by their share of a table that only grows.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_cost_delay = 1,
    autovacuum_analyze_scale_factor = 0.02,
    vacuum_index_cleanup = on,
    vacuum_truncate = off
);
CREATE INDEX effect_queue ON oncebox.effect (kind, state, due_at) WHERE finished_at IS NULL;
-- Its condition does not name finished_at, so that a query for one tenant cannot use the index above.
CREATE INDEX effect_tenant_queue ON oncebox.effect (kind, state, tenant, due_at)
    WHERE tenant <> '' AND state NOT IN ('done', 'failed', 'rejected', 'cancelled');
CREATE INDEX effect_line ON oncebox.effect (subject, id)
    WHERE subject IS NOT NULL AND finished_at IS NULL;
CREATE UNIQUE INDEX effect_turn ON oncebox.effect (subject) WHERE has_turn AND finished_at IS NULL;
CREATE INDEX effect_kept ON oncebox.effect (kind, finished_at)
    WHERE finished_at IS NOT NULL AND NOT erased;
CREATE INDEX effect_exceptions ON oncebox.effect (state, id)
    WHERE state IN ('awaiting_approval', 'in_doubt', 'failed', 'rejected', 'cancelled');
CREATE INDEX effect_possible_duplicates ON oncebox.effect (id) WHERE possible_duplicate;
CREATE INDEX effect_failures ON oncebox.effect (finished_at) WHERE state = 'failed';
CREATE INDEX effect_holds ON oncebox.effect (held_by, due_at) WHERE state = 'waiting';
CREATE INDEX effect_unsent ON oncebox.effect (kind, waiting_since)
    WHERE state IN ('waiting', 'awaiting_approval', 'ready')
      AND doubt_since IS NULL AND progress IS NULL;

CREATE INDEX effect_accepted ON oncebox.effect (kind, state_since) WHERE state = 'accepted';

-- An effect has reached this state, and what that sets off is not all done. Dispatchers finish it.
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

CREATE TABLE oncebox.history (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    effect_id bigint NOT NULL,
    at        timestamptz NOT NULL DEFAULT clock_timestamp(),
    revision  integer NOT NULL,
    attempt   integer NOT NULL,
    event     text NOT NULL,
    -- The state that the event led to; null where it changed nothing.
    state     text,
    actor     text NOT NULL,
    run_id    text,
    reason    text,
    detail    jsonb,
    -- Where the event set the payload. It outlasts the payload's erasure.
    payload_digest bytea,
    -- Two tenants may use one run id, so a row with a run_id also says whose that is.
    run_tenant text COLLATE "C" NOT NULL DEFAULT ''
);
CREATE INDEX history_by_effect ON oncebox.history (effect_id);
CREATE INDEX history_of_run ON oncebox.history (run_id, run_tenant) WHERE run_id IS NOT NULL;

CREATE TABLE oncebox.decision (
    key         text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    recorded_by text NOT NULL,
    run         jsonb,
    effect_ids  bigint[] NOT NULL DEFAULT '{}',
    tenant      text COLLATE "C" NOT NULL DEFAULT '',
    PRIMARY KEY (key, name, tenant)
);

-- A sign of life, for people to read. No lease depends on it.
CREATE TABLE oncebox.dispatcher (
    name    text PRIMARY KEY,
    kinds   text[] NOT NULL,
    seen_at timestamptz NOT NULL,
    -- For each kind, the ${...} references that the dispatcher cannot read.
    lacks   jsonb NOT NULL DEFAULT '{}',
    version text,
    -- How much of the catalog's language it reads. See catalog/levels.py.
    catalog_level integer NOT NULL DEFAULT 1,
    -- The kinds whose slots are all taken by calls that outlived their timeout.
    hung    text[] NOT NULL DEFAULT '{}'
);

CREATE FUNCTION oncebox.digest(value jsonb) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(convert_to(value::text, 'UTF8'));

CREATE FUNCTION oncebox.refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% on oncebox.% is refused: these rows are kept for ever.', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'restrict_violation';
END $$;

CREATE TRIGGER append_only BEFORE DELETE OR TRUNCATE
    OR UPDATE OF id, effect_id, at, revision, attempt, event, state, actor, run_id, payload_digest
    ON oncebox.history FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();
CREATE TRIGGER erase_only BEFORE UPDATE ON oncebox.history FOR EACH ROW
    WHEN (NEW.detail IS NOT NULL OR NEW.reason IS NOT NULL AND NEW.reason IS DISTINCT FROM OLD.reason)
    EXECUTE FUNCTION oncebox.refuse_change();

-- A repeat's wording enters the history in its caller's transaction, where an erasure cannot see it.
-- So at commit it is dropped if the effect was erased meanwhile, or is being erased.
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

-- False if it is too late for that. It never waits.
CREATE FUNCTION oncebox.hold_off_erasure(id bigint) RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM oncebox.intent i WHERE i.id = $1 AND i.digests IS NULL FOR SHARE SKIP LOCKED)
$$;

CREATE CONSTRAINT TRIGGER drop_text_if_erased AFTER INSERT ON oncebox.history
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
    WHEN (NEW.state IS NULL AND NEW.detail <> '{"run": null, "differs": null}')
    EXECUTE FUNCTION oncebox.drop_text_if_erased();

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON oncebox.kind_history
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();
CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.intent
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();
CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.effect
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


-- ================================================================================================
-- Providers that answer later
-- ================================================================================================

-- A name under which a provider may report on one generation of an effect: the provider key that it
-- was sent, or the reference that it gave. Only a digest is kept, so it outlasts an erasure.
CREATE TABLE oncebox.handle (
    effect_id  bigint NOT NULL,
    generation integer NOT NULL,
    digest     bytea NOT NULL,
    -- The claim of the first attempt that can have led to this name.
    since      timestamptz NOT NULL,
    -- The outcomes that were reported under this name, by which a repeat is recognised.
    heard      text[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (effect_id, generation, digest)
);
CREATE INDEX handle_by_digest ON oncebox.handle (digest);

-- A report that has settled nothing. It is looked at again at look_at, or else has a flag that says
-- why a person should see it. Either sort is dropped after seven days.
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

-- `sort` is key or reference. The answer is null where the name is.
CREATE FUNCTION oncebox.handle_of(kind text, tenant text, sort text, name text) RETURNS bytea
LANGUAGE sql STABLE
RETURN sha256(convert_to(kind || ' ' || tenant || ' ' || sort || ' ' || name, 'UTF8'));


-- ================================================================================================
-- Search by a bound or subject value
-- ================================================================================================

-- A hash of each value that an effect's payload has had in one of the fields below.
CREATE TABLE oncebox.term (
    hash      bigint NOT NULL,
    effect_id bigint NOT NULL,
    PRIMARY KEY (hash, effect_id)
);
CREATE INDEX term_by_effect ON oncebox.term (effect_id);

-- One row: each kind's fields that are indexed, and the history id up to which they are.
-- Dispatchers do this in the background, so that recording does not pay for it.
CREATE TABLE oncebox.term_cursor (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    fields  jsonb NOT NULL DEFAULT '{}',
    upto    bigint NOT NULL DEFAULT 0
);
INSERT INTO oncebox.term_cursor DEFAULT VALUES;

-- Each kind's bound fields are indexed, and those that its subject is made of.
-- A field that is new to a kind with effects starts the index afresh.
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

CREATE FUNCTION oncebox.term_of(value jsonb) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE jsonb_typeof(value)
    WHEN 'string' THEN hashtextextended(value ->> 0, 0)
    WHEN 'number' THEN hashtextextended(trim_scale(value::numeric)::text, 0)
END;


-- ================================================================================================
-- Rate limits and undo
-- ================================================================================================

-- A token bucket: how many calls could start at the moment `at`.
CREATE TABLE oncebox.rate (
    name   text PRIMARY KEY,
    tokens double precision NOT NULL,
    at     timestamptz NOT NULL
) WITH (fillfactor = 10);

-- Claims under one limit take turns. The count is made after the wait, so it sees the last one's calls.
CREATE FUNCTION oncebox.count_running(lock_class integer, name text, kinds text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_class, hashtext(name));
    RETURN (SELECT count(*) FROM oncebox.effect
            WHERE kind = ANY (kinds) AND state = 'running' AND finished_at IS NULL);
END $$;

-- A row stays until its event has nothing running or in doubt, and its reversals are recorded.
CREATE TABLE oncebox.undo_request (
    event_key text COLLATE "C" NOT NULL,
    actor     text NOT NULL,
    reason    text,
    tenant    text COLLATE "C" NOT NULL DEFAULT '',
    PRIMARY KEY (event_key, tenant)
);

-- The requests that have no tenant. 0.1.0 knows only this table, and would misread the others.
CREATE TABLE oncebox.undo (
    event_key text COLLATE "C" PRIMARY KEY,
    actor     text NOT NULL,
    reason    text,
    tenant    text COLLATE "C" NOT NULL DEFAULT ''
) INHERITS (oncebox.undo_request);

-- The tenants that have due effects of a kind in these states, and are not paused. Under a backlog,
-- those are the tenants of its two ends, and of a walk that goes on from `after` for so many steps.
-- `after` in the answer says where to go on, and is empty once the walk has come round.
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


-- ================================================================================================
-- Budgets, notes and seals
-- ================================================================================================

-- An effect's share of a budget. The row goes when the effect ends without having happened.
CREATE TABLE oncebox.spending (
    effect_id  bigint NOT NULL,
    budget     text NOT NULL,
    scope      text NOT NULL,
    amount     numeric NOT NULL CHECK (amount >= 0),
    at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (effect_id, budget)
);
CREATE INDEX spending_by_budget ON oncebox.spending (budget, scope, at) INCLUDE (amount, effect_id);

CREATE TABLE oncebox.run_note (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run_id text NOT NULL,
    at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor  text NOT NULL,
    note   jsonb NOT NULL,
    -- Agents repeat their notes too, and a cost must not count twice.
    digest bytea NOT NULL,
    is_counted boolean NOT NULL DEFAULT false,
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    UNIQUE (run_id, digest)
);
CREATE INDEX run_note_of_run ON oncebox.run_note (run_id, tenant);
CREATE INDEX run_note_uncounted ON oncebox.run_note (id) WHERE NOT is_counted;

-- Each row seals the history ids in (the last row's upto, upto], and the row before it.
CREATE TABLE oncebox.seal (
    number      bigint PRIMARY KEY,
    upto        bigint NOT NULL,
    at          timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- For each history row: its id (8 bytes), the digest of what is kept for ever (16), and the
    -- digest of what may be erased (16).
    entries     bytea NOT NULL,
    hash        bytea NOT NULL
);
ALTER TABLE oncebox.seal ALTER entries SET STORAGE EXTERNAL;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON oncebox.seal
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


-- ================================================================================================
-- The tally
-- ================================================================================================

-- Counts drawn from the history and the notes, so that reading them costs the same at any size.
-- `label` is a kind, a workflow or an outcome. `span` is 60 or 3600 seconds, or 0 for all time.
CREATE TABLE oncebox.tally (
    span    integer NOT NULL,
    at      timestamptz NOT NULL,
    measure text NOT NULL,
    label   text NOT NULL,
    value   numeric NOT NULL,
    PRIMARY KEY (span, at, measure, label)
) WITH (fillfactor = 70);

-- Each tenant's part of the tally, by minute and by hour. One row holds all of its counts, under
-- "MEASURE LABEL", since a row for each would cost more than a small tenant's effects do.
CREATE TABLE oncebox.tenant_tally (
    tenant text COLLATE "C" NOT NULL,
    span   integer NOT NULL,
    at     timestamptz NOT NULL,
    counts jsonb NOT NULL,
    PRIMARY KEY (tenant, span, at)
) WITH (fillfactor = 70);

CREATE INDEX tenant_tally_minutes ON oncebox.tenant_tally (at) WHERE span = 60;

-- One row: the history ids that have not been counted. A gap may be a row that has yet to commit,
-- until `writers` have ended; then no id up to `horizon` can still appear.
CREATE TABLE oncebox.tally_cursor (
    is_only   boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    uncounted int8multirange NOT NULL DEFAULT '{[1,9223372036854775807)}',
    horizon   bigint NOT NULL DEFAULT 0,
    writers   text[] NOT NULL DEFAULT '{}'
);
INSERT INTO oncebox.tally_cursor DEFAULT VALUES;

-- What each run has added to the tally so far.
CREATE TABLE oncebox.run_tally (
    run_id      text PRIMARY KEY,
    minute      bigint NOT NULL,
    workflow    text NOT NULL,
    cost        numeric NOT NULL,
    is_complete boolean NOT NULL
);


-- ================================================================================================
-- Tokens and sessions
-- ================================================================================================

-- A token is 256 random bits, so a plain SHA-256 digest cannot be reversed by guessing.
-- With `tenants`, the digest of a token or of a session starts with `limited:`. So 0.1.0, which
-- would ignore the limit, does not find it.
CREATE TABLE oncebox.token (
    digest     text PRIMARY KEY,
    name       text NOT NULL,
    roles      text[] NOT NULL CHECK (
        roles <> '{}' AND roles <@ '{agent,approver,operator,viewer,reporter,delegate}'),
    -- Null means every kind.
    kinds      text[],
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    created_by text NOT NULL,
    expires_at timestamptz,
    revoked_at timestamptz,
    tenants    text[] CHECK ((tenants IS NOT NULL) = starts_with(digest, 'limited:'))
);
CREATE UNIQUE INDEX token_name_in_use ON oncebox.token (name) WHERE revoked_at IS NULL;

-- A browser that is signed in, by the digest of its cookie. With a token, it lasts no longer than
-- the token does. Otherwise an identity provider vouched for `actor`.
CREATE TABLE oncebox.session (
    digest       text PRIMARY KEY,
    expires_at   timestamptz NOT NULL,
    token_digest text REFERENCES oncebox.token,
    actor        text,
    roles        text[],
    -- For each role that is held for some tenants only, those tenants.
    limits       jsonb,
    CHECK ((token_digest IS NULL) = (actor IS NOT NULL AND roles IS NOT NULL))
);


-- ================================================================================================
-- Database roles
-- ================================================================================================

-- A null kind means every kind, and a null tenant every tenant and none. The role is held by name,
-- so that a dump can be restored without it.
CREATE TABLE oncebox.role_grant (
    role    name NOT NULL,
    kind    text,
    tenant  text,
    settles boolean NOT NULL DEFAULT false
);

CREATE UNIQUE INDEX role_grant_once
    ON oncebox.role_grant (role, coalesce(kind, ''), coalesce(tenant, ''));

-- All that a role with a grant may call and read.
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
             oncebox.window_key, oncebox.may_use, oncebox.tenants_for, oncebox.schema_revision,
             oncebox.settle, oncebox.try_settle
         TO %1$s', grantee);
END $$;

-- The `grant` and `revoke` of 0.1.0 write to this, and must work while it runs on this schema.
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

-- Inside SECURITY DEFINER, current_user is the owner. This is the role that made the call.
CREATE FUNCTION oncebox.caller() RETURNS name LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

-- Only the owner's connections, such as the API's, may record in someone else's name.
CREATE FUNCTION oncebox.actor(claimed text) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN claimed IS NOT NULL AND pg_has_role(oncebox.caller(), current_user, 'USAGE') THEN claimed
    ELSE 'role:' || oncebox.caller()
END;

-- The tenants for which the caller may use a kind, or any kind if that is null. The answer is null
-- where there is no such limit, and empty where the caller may not use the kind at all.
-- The service limits one of the owner's transactions by setting oncebox.tenants.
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

-- With a null kind, it says whether the caller may use any.
CREATE FUNCTION oncebox.may_use(kind text) RETURNS boolean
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

-- A key as idempotency_key holds it.
CREATE FUNCTION oncebox.tenants_key(tenant text, key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN tenant <> '' THEN tenant || ':' || key ELSE key END;

CREATE FUNCTION oncebox.rights_problem() RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN NOT oncebox.may_use(NULL) THEN format(
    'The role %1$I may not use the outbox. Run `oncebox grant %1$I`.', oncebox.caller()) END;

CREATE FUNCTION oncebox.schema_revision() RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT version_num::text FROM oncebox.alembic_version';


-- ================================================================================================
-- A database that has gone back in time
-- ================================================================================================

-- The cluster, its timeline and the identity of the tables. A restart or a crash changes none of them.
-- Where a host keeps the first two to itself, the tables and the dispatchers' last commits must tell.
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

-- One row: lineage_now() as dispatchers last knew it, and when one of them last stopped.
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

-- Each dispatcher's heartbeat. After a rewind, those that were alive owe an account of what is lost.
CREATE TABLE oncebox.witness (
    name      text PRIMARY KEY,
    beat      bigint NOT NULL DEFAULT 0,
    at        timestamptz,
    joined_at timestamptz,
    -- It has seen every other that had joined by then, and so would miss them.
    saw_upto  timestamptz,
    owes      boolean NOT NULL DEFAULT false,
    -- The last rewind of which it gave its account.
    told_of   bigint
) WITH (fillfactor = 20);

-- Whatever happened between `since` and `noticed_at` may be forgotten. Kinds hold until the verdict.
CREATE TABLE oncebox.rewind (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    cause           text NOT NULL,
    since           timestamptz NOT NULL,
    noticed_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    is_loss_seen    boolean NOT NULL DEFAULT false,
    -- A dispatcher that was alive from before the gap has given its account.
    is_witnessed    boolean NOT NULL DEFAULT false,
    -- The accounts do not cover all of the gap.
    is_partial      boolean NOT NULL DEFAULT false,
    -- Until when each kind goes on whose repeat is surely harmless, under this version of the catalog.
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

-- What may have been sent in a gap. It goes by key, since ids are handed out again, and stays until
-- its effect is next about to be sent. With no generation, it is only presumed.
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

CREATE FUNCTION oncebox.has_claim(who text, effect bigint, number integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN effect IS NULL OR EXISTS (
        SELECT FROM oncebox.history
        WHERE effect_id = effect AND attempt = number AND event = 'claimed' AND actor = who);
END $$;

-- Whether the database lacks a dispatcher's last heartbeat or its last claim.
CREATE FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT beat FROM oncebox.witness WHERE name = who), 0) < last_beat
        OR NOT oncebox.has_claim(who, effect, number);
END $$;

-- Each claim asks this in its own transaction, since a pooler hides reconnections.
CREATE FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT (oncebox.has_moved() OR oncebox.has_forgotten(who, last_beat, effect, number)
                OR oncebox.is_held(of_kind));
END $$;

CREATE FUNCTION oncebox.is_rewound() RETURNS boolean LANGUAGE sql
RETURN oncebox.has_moved() OR EXISTS (SELECT FROM oncebox.rewind WHERE verdict IS NULL);


-- ================================================================================================
-- Which refusals an agent may correct
-- ================================================================================================

-- Whether a later event of its conversation has an effect of its kind, which has likely redone it.
CREATE FUNCTION oncebox.is_superseded(first oncebox.intent) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.intent i
        WHERE i.run ->> 'conversation' = first.run ->> 'conversation' AND i.tenant = first.tenant
          AND i.id > first.id AND i.kind = first.kind AND i.event_key <> first.event_key
          AND (SELECT follows_key IS NULL FROM oncebox.effect WHERE id = i.id));
END $$;

-- Whether it failed by a refusal that was the agent's to correct: the direct reply to an attempt,
-- of an effect that has never been in doubt, and that no person has touched.
CREATE FUNCTION oncebox.is_agents_refusal(e oncebox.effect) RETURNS boolean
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

-- Whether a call could replace this refused effect now.
CREATE FUNCTION oncebox.is_open_refusal(effect_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i
        WHERE e.id = effect_id AND i.id = effect_id AND i.replacements < 5 AND NOT e.erased
          AND e.finished_at > clock_timestamp() - interval '10 minutes'
          AND oncebox.may_see(e.kind, e.tenant) AND oncebox.is_agents_refusal(e) AND NOT oncebox.is_superseded(i));
END $$;


-- ================================================================================================
-- Views
-- ================================================================================================

-- Every effect, for the owner. Reasons that hold for a whole kind are worked out here,
-- so that pausing a backlog writes one row.
CREATE VIEW oncebox.effect_detail AS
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

CREATE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE (SELECT has_table_privilege('oncebox.effect'::regclass, 'SELECT'))
   OR kind = ANY (ARRAY(SELECT name FROM oncebox.kind WHERE oncebox.tenants_for(name) IS NULL))
   OR (kind, tenant) IN (SELECT name, unnest(oncebox.tenants_for(name)) FROM oncebox.kind);

-- What an agent needs to know of a kind. Where and how it is sent stays out.
CREATE VIEW oncebox.kinds WITH (security_barrier) AS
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

-- ================================================================================================
-- What a transaction sees once it is confined to some tenants
-- ================================================================================================

-- `store/access/confinement.py` turns every query of such a transaction to these views.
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

CREATE VIEW oncebox.own_report AS SELECT * FROM oncebox.report
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_lost_claim AS SELECT * FROM oncebox.lost_claim
WHERE oncebox.is_own(tenant) WITH CHECK OPTION;

CREATE VIEW oncebox.own_term AS SELECT * FROM oncebox.term
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_history AS SELECT * FROM oncebox.history
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_spending AS SELECT * FROM oncebox.spending
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_likeness AS SELECT * FROM oncebox.likeness
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_loose_end AS SELECT * FROM oncebox.loose_end
WHERE EXISTS (SELECT FROM oncebox.own_effect WHERE id = effect_id) WITH CHECK OPTION;

CREATE VIEW oncebox.own_effect_detail AS SELECT * FROM oncebox.effect_detail WHERE oncebox.is_own(tenant);

-- OFFSET 0 makes it read-only, since a kind is not any one tenant's to change.
CREATE VIEW oncebox.own_kind AS SELECT * FROM oncebox.kind WHERE per_tenant OFFSET 0;

-- The hours together stand in for the tally's rows of all time.
CREATE VIEW oncebox.own_tally AS
SELECT spans.span, CASE spans.span WHEN 0 THEN 'epoch' ELSE t.at END AS at,
       split_part(each.key, ' ', 1) AS measure, substr(each.key, strpos(each.key, ' ') + 1) AS label,
       each.value::numeric AS value
FROM (VALUES (60, 60), (3600, 3600), (0, 3600)) spans (span, stored)
JOIN oncebox.tenant_tally t ON t.span = spans.stored, jsonb_each(t.counts) each
WHERE oncebox.is_own(t.tenant);


-- ================================================================================================
-- Limits on input
-- ================================================================================================

-- Each *_problem function returns the sentence that refuses its input, or null.

CREATE FUNCTION oncebox.name_problem(what text, value text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN value IS NULL OR btrim(value, E' \t\r\n') = ''
        THEN format('The %s is empty. Give 1 to 255 characters.', what)
    WHEN length(value) > 255
        THEN format('The %s has %s characters; the limit is 255. Use a shorter one.',
                    what, length(value))
END;

CREATE FUNCTION oncebox.json_problem(what text, value jsonb, limit_kib integer) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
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
END $$;

CREATE FUNCTION oncebox.run_problem(run jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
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


-- ================================================================================================
-- Recording one effect
-- ================================================================================================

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
    correctable     boolean,
    -- What stands where a repeat asked for something else: fields of `payload`, and `run_at`.
    stands          jsonb,
    -- For a conflict that no differing field explains: no_execution or too_many.
    conflict_cause  text,
    -- For the developer, and never for a model: the catalog key that would have let the call in.
    advice          text,
    tenant          text
);

-- The effect, without its facts, once no dispatcher will send it. Callers that wait ask this, since
-- it costs far less than planning a query on the view.
CREATE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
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

-- The same, but it waits a moment for that. It costs less and sees the end sooner than polling does.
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

CREATE FUNCTION oncebox.refusal(outcome text, reason text, kind text DEFAULT NULL)
RETURNS oncebox.receipt LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, outcome, NULL, '{}', NULL, reason, NULL, kind, NULL, false, NULL, NULL,
           NULL, NULL)::oncebox.receipt;

-- Whose a call is. The answer is a refusal, or else has only `tenant`, which is empty for none.
-- A null kind is for what belongs to no one kind, such as a run.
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

CREATE FUNCTION oncebox.receipt_for(id bigint, outcome text, differs text[] DEFAULT '{}')
RETURNS oncebox.receipt LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT ROW(e.id, outcome, e.state, differs, e.result, e.reason, e.reply, e.kind,
                   e.idempotency_key, e.correctable, NULL, NULL, NULL, e.tenant)::oncebox.receipt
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

-- The parts of a JSON Schema that apply whatever the value. A choice counts if its only other is null.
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

-- The value with each field that it leaves out, and that has a default, filled in.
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

-- A payload as it is compared with a repeat: leaving a field out says the same as its default.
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

-- A moment is the same in any time zone.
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

-- Fields that are left out count as null, or as their default.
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

-- Links a repeating run to the effect. It reads the effect's row and takes no lock on it.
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

-- How a call relates to one effect of its event. `line` is the first rule of `rule_for` that holds.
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

-- Fills in what comparing the payloads can tell. A person's correction counts as equal too.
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

-- Whether a failure was withdrawn, or has likely been redone in a later message.
CREATE FUNCTION oncebox.is_let_go(i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN oncebox.is_superseded(i)
        OR e.finished_at <= clock_timestamp() - interval '10 minutes' AND oncebox.is_agents_refusal(e)
        OR EXISTS (SELECT FROM oncebox.history h
                   WHERE h.effect_id = e.id AND h.event IN ('cancelled', 'called_off', 'undone'));
END $$;

-- The rules for matching and correcting. Of an event's effects, the one with the lowest line answers:
--   1. The call equals its standing payload, or a call that it has answered.
--   2. The call equals a payload that has since been replaced.
--   3. It is unclaimed, and differs only in may_differ.
--   4. It is unclaimed, and differs otherwise.
--   5. It can be corrected.
--   6. None of these, so the call is a further effect.
-- With `several`, an effect is unclaimed unless it has failed or has answered this execution.
-- Without, the event has only one, which is unclaimed unless it can be corrected.
CREATE FUNCTION oncebox.rule_for(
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

-- The effect that answers a call, how many its event has, and the key that a further one would get.
-- Of equals, it is the oldest, except that the newest is corrected.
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

-- False if the effect is no longer the correctable revision that the caller compared with.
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

-- Null where the call is known to come from a rerun, since then it was right to stop it.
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

-- Answers a call for an event that has an effect of this kind: duplicate, conflict or replaced.
-- The outcome `further` tells `try_record` to record another effect, under the receipt's key.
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

-- Why nothing at all can be recorded from this input. If something can, it answers as try_tenant does.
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

CREATE FUNCTION oncebox.raise_refusal(receipt oncebox.receipt) RETURNS oncebox.receipt
LANGUAGE plpgsql AS $$
BEGIN
    IF receipt.id IS NULL AND receipt.reason IS NOT NULL THEN
        RAISE EXCEPTION '%', receipt.reason USING ERRCODE = CASE receipt.outcome
            WHEN 'forbidden' THEN 'insufficient_privilege' ELSE 'invalid_parameter_value' END;
    END IF;
    RETURN receipt;
END $$;

-- SETOF, so that `SELECT (oncebox.record(...)).*` runs it once and not once for each column.
CREATE FUNCTION oncebox.record(
    kind text, key text, payload jsonb, run jsonb DEFAULT NULL, run_at timestamptz DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF oncebox.receipt ROWS 1
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN NEXT oncebox.raise_refusal(
        oncebox.try_record(kind, key, payload, run, run_at, NULL, NULL, NULL, tenant));
END $$;


-- ================================================================================================
-- Recording batches, decisions and notes
-- ================================================================================================

CREATE FUNCTION oncebox.batch_problem(effects jsonb, fields text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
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

-- Records in the order of identity, so that two batches cannot deadlock,
-- and answers in the order given. The batch is one execution, for kinds that tell those apart.
CREATE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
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

CREATE FUNCTION oncebox.record_many(effects jsonb) RETURNS SETOF oncebox.receipt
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

-- All or none: every receipt, or only the first refusal or conflict.
CREATE FUNCTION oncebox.try_record_all(effects jsonb, actor text) RETURNS oncebox.receipt[]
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

CREATE TYPE oncebox.decision_receipt AS (
    key        text,
    name       text,
    created    boolean,
    created_at timestamptz,
    run        jsonb,
    effects    oncebox.receipt[]
);

-- A caller sees only the effects of kinds that it may use.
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

-- A refusal comes back as the only receipt, with `created` null.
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

-- Returns the sentence that refuses the note, or null.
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


-- ================================================================================================
-- Cancelling and rescheduling, by the caller that records
-- ================================================================================================

-- The effect's row is locked, and it has certainly not been sent. It leaves its line, and gives back
-- its share of any budget.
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

-- `verb` is cancel or reschedule. The receipt's outcome is changed, too_late, not_found or a refusal.
-- It is too_late if any one effect could not be changed, though the others are.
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


-- ================================================================================================
-- Settling by a provider's report
-- ================================================================================================

-- Whether a report is about the effect's `current` request, an `earlier` one, or could be `either`.
-- An effect that was declared not sent goes out again under its provider key, as another request.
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

-- The effect's row is locked. Dispatchers do what its end sets off. `sent` is the payload of the
-- request that is reported on, if the effect has been corrected since.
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

-- What a report means for the one generation that it fits. The effect's row is locked.
-- The answer's `outcome` is settled, duplicate, kept or flagged, and its `reason` is the flag.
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

-- The one implementation of settling, for a report that has just come or that was kept.
-- With `may_wait`, it waits for the effect's row. Otherwise a locked row keeps the report for later.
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

-- The answer is settled, duplicate, kept or flagged.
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


-- ================================================================================================
-- Gateways
-- ================================================================================================

-- A server's definition, and the tool behind each of its kinds that the caller may use. It is null if
-- there is no such server, or if the caller's grants are all for other kinds.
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

-- The key for a call that came with none. It is that of an equal call by the same caller which has not
-- ended, or was done within the window. Otherwise it is the next in their series. Calls that race
-- work out the same key, so recording makes them one effect, and no lock is needed.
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

-- `oncebox grant` gives a role the functions that it needs.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;
