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

-- One row. `namespace` goes into the provider keys of a catalog that names none, so that two
-- installations which share a provider never share a key.
CREATE TABLE oncebox.installation (
    id        uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    namespace text NOT NULL
);
INSERT INTO oncebox.installation (namespace) VALUES (gen_random_uuid());

-- A kind's definition, under the catalog version that changed it.
-- json, not jsonb: the order of fields decides the bytes of a request.
CREATE TABLE oncebox.kind_version (
    kind       text NOT NULL,
    version    integer NOT NULL REFERENCES oncebox.catalog,
    definition json NOT NULL,
    remembered_for interval,
    -- Every default in its schema, at any depth.
    defaults   jsonb GENERATED ALWAYS AS (
        jsonb_path_query_array((definition -> 'schema')::jsonb, 'strict $.**.default', '{}', true)) STORED,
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
    -- How many standing effects a model's calls may make under one key: `several`, or its default.
    most_effects integer NOT NULL DEFAULT 1000,
    each_call    boolean NOT NULL DEFAULT false,
    has_dependants boolean NOT NULL DEFAULT false,
    -- For an upsert, its bound fields.
    ordered_by   text[],
    -- Another kind's `undo`, `notify` or `ask` names it.
    is_follow_up boolean NOT NULL DEFAULT false,
    -- Its callers run its effects themselves. The next two columns are only set for such a kind.
    in_place     boolean NOT NULL DEFAULT false,
    is_gated     boolean NOT NULL DEFAULT false,
    observe      boolean NOT NULL DEFAULT false,
    FOREIGN KEY (name, version) REFERENCES oncebox.kind_version
);

-- The two sources of a kind that runs in place: its entry in the catalog, and the keys that its guard
-- has declared. Either may be null. `with_declared` makes its definition of them.
CREATE TABLE oncebox.in_place_kind (
    name     text PRIMARY KEY,
    entry    json,
    declared json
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
    -- For a model's call, what `names_in` found in its payload.
    names           jsonb,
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

-- The calls that an effect has answered, other than the one that stands. `round` is how often the
-- effect had been corrected by then.
CREATE TABLE oncebox.answered_call (
    effect_id bigint NOT NULL,
    digest    bytea NOT NULL,
    execution text COLLATE "C" NOT NULL,
    round     smallint NOT NULL,
    PRIMARY KEY (effect_id, digest, execution)
);

-- A model's calls are judged one at a time, by writing this row for their conversation and their event.
CREATE TABLE oncebox.turn (
    digest   bytea PRIMARY KEY,
    began_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (fillfactor = 90);

-- What one pass of an agent over an event has been answered, as sets of effects' ids.
CREATE TABLE oncebox.execution (
    tenant        text COLLATE "C",
    event_key     text COLLATE "C",
    name          text COLLATE "C",
    -- The effects that have answered one of its calls. Those that it recorded itself need not be here.
    matched       int8multirange NOT NULL,
    -- For kinds with each_call, the effects whose result or error it has been given.
    heard         int8multirange NOT NULL,
    -- The effects that it has been told it left unmatched, and the kinds of the calls stopped for that.
    told          int8multirange NOT NULL,
    stopped_kinds text[] NOT NULL,
    -- For each kind, the earlier effect that answered its last call, if one did.
    latest        jsonb NOT NULL,
    PRIMARY KEY (tenant, event_key, name)
);

-- The answer to a call that came with an id, under a digest of its event, kind, id and arguments.
CREATE TABLE oncebox.call_id (
    digest    bytea PRIMARY KEY,
    execution text NOT NULL,
    outcome   text NOT NULL,
    effect_id bigint,
    cause     text,
    twins     bigint[],
    differs   text[] NOT NULL
);

-- A model's call that was not recorded, since it may repeat one of `twins`. Its id is that of the
-- entry in the history of the first twin.
CREATE TABLE oncebox.stopped_call (
    id        bigint PRIMARY KEY,
    at        timestamptz NOT NULL DEFAULT clock_timestamp(),
    tenant    text COLLATE "C" NOT NULL,
    event_key text COLLATE "C" NOT NULL,
    kind      text NOT NULL,
    first_key text COLLATE "C" NOT NULL,
    run       jsonb NOT NULL,
    run_at    timestamptz,
    actor     text NOT NULL,
    cause     text NOT NULL,
    twins     bigint[] NOT NULL,
    -- These two are null once it is erased.
    payload   jsonb,
    names     jsonb,
    -- When dispatchers will see whether it needs a person. Null once they have, or nobody need.
    review_at timestamptz,
    -- The effect that has since taken it up.
    effect_id bigint
);
CREATE INDEX stopped_call_of_event ON oncebox.stopped_call (event_key, tenant);
CREATE INDEX stopped_call_by_twin ON oncebox.stopped_call USING gin (twins) WITH (fastupdate = off);
CREATE INDEX stopped_call_due ON oncebox.stopped_call (review_at) WHERE review_at IS NOT NULL;
CREATE INDEX stopped_call_kept ON oncebox.stopped_call (kind, at) WHERE payload IS NOT NULL;

-- Each caller's recent keyless calls through a gateway, and those whose answers have not reached it.
-- `call` is a digest of the caller, the kind and the payload.
CREATE TABLE oncebox.keyless_call (
    call        text,
    tenant      text,
    caller      bytea NOT NULL,
    event_key   text NOT NULL,
    at          timestamptz NOT NULL,
    is_answered boolean NOT NULL,
    PRIMARY KEY (call, tenant)
);
CREATE INDEX keyless_call_by_caller ON oncebox.keyless_call (caller, at);

-- A guarded call, under a digest of its caller and of the lease that the caller named. It keeps the
-- verdict, so that the caller can ask again while it waits, and the attempt that it won, if any.
CREATE TABLE oncebox.guarded_call (
    lease     bytea PRIMARY KEY,
    effect_id bigint NOT NULL,
    attempt   integer,
    call      bytea NOT NULL,
    event_key text NOT NULL,
    -- Only under each_call, where the execution must learn that the result has reached it.
    execution text,
    outcome   text NOT NULL,
    cause     text,
    twins     bigint[]
);
CREATE INDEX guarded_call_of_another ON oncebox.guarded_call (effect_id) WHERE outcome = 'duplicate' AND attempt IS NOT NULL;

-- What would have become of a call that ran while its kind was only observed: it would have been
-- allowed, absorbed, stopped, reviewed or denied. That is null until a dispatcher has judged its gate.
CREATE TABLE oncebox.observation (
    effect_id bigint PRIMARY KEY,
    look_at   timestamptz,
    kind      text NOT NULL,
    would     text
);
CREATE INDEX observation_due ON oncebox.observation (kind, look_at) WHERE look_at IS NOT NULL;

-- For kinds with `similar`, digests of the fields by which an effect's twins are found: with their
-- defaults, and as they were given. The second finds an equal request once a default has changed.
CREATE TABLE oncebox.likeness (
    effect_id bigint PRIMARY KEY,
    digest    bytea NOT NULL,
    as_given  bytea
);
CREATE INDEX likeness_by_digest ON oncebox.likeness (digest, effect_id);
CREATE INDEX likeness_by_given ON oncebox.likeness (as_given, effect_id) WHERE as_given IS NOT NULL;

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
            WHEN state = ANY ('{failed,rejected,cancelled,errored}')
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
    previous_reversal  bigint,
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
    -- The part that is already delivered, such as the recipients who have their copy. Erasing leaves {}.
    progress           jsonb,
    -- An older attempt's reply and result, which arrived while a newer one was running.
    late_confirmation  jsonb,
    reply              jsonb,
    result             jsonb,
    -- The size of the payload and the run as text, by which batches are bounded.
    bytes              integer,
    -- While it is waiting, this names what holds it. Effects with the same key are woken together.
    hold_key           text,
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
    -- It is a refusal, and the agent's next call about the same things became that effect.
    followed_by        bigint,
    -- The call may repeat these effects, for this reason, so only a person can let it through.
    twins              bigint[],
    doubt_cause        text,
    -- Effects with one value here are sent in the order of their ids. See `line_of`.
    line               bigint,
    -- A short digest of the credentials that the last attempt had, unless they name their account.
    credentials        text,
    -- For a notification whose payload could not be made yet: the effect and template that it is from.
    unmade             jsonb,
    -- The sort of thing that hold_key names. `HoldType` in oncebox_core/effects/moves.py lists them.
    hold_type          text,
    is_reversal        boolean NOT NULL DEFAULT false,
    -- Its tool paused the run, and only the call with this id may run it again.
    resumed_by         text,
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
CREATE INDEX effect_errors ON oncebox.effect (id) WHERE state = 'errored';
CREATE INDEX effect_holds ON oncebox.effect (hold_key, due_at) WHERE state = 'waiting';
CREATE INDEX effect_unsent ON oncebox.effect (kind, waiting_since)
    WHERE state IN ('waiting', 'awaiting_approval', 'ready')
      AND doubt_since IS NULL AND progress IS NULL;

CREATE INDEX effect_in_line ON oncebox.effect (line, id) WHERE line IS NOT NULL AND finished_at IS NULL;
CREATE INDEX effect_sent_in_line ON oncebox.effect (line, id) WHERE line IS NOT NULL AND attempt > 0;
CREATE INDEX effect_accepted ON oncebox.effect (kind, state_since) WHERE state = 'accepted';

-- The last effect that passed the gate on a fact with these parameters. Until it has ended, the fact
-- may not show what it does, so no other passes on that fact.
CREATE TABLE oncebox.fact_turn (
    digest    text PRIMARY KEY,
    effect_id bigint NOT NULL
);

-- An effect has reached this state, and what that sets off is not all done. Dispatchers finish it.
CREATE TABLE oncebox.pending_follow_up (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    effect_id bigint NOT NULL,
    kind      text NOT NULL,
    state     text NOT NULL,
    task      text NOT NULL CHECK (task IN ('wake', 'notify', 'undo')),
    attempt   integer,
    due_at    timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX pending_follow_up_by_time ON oncebox.pending_follow_up (due_at, id);

-- A row about one of the archive's files has 0 as its effect, and the file's digest as its payload's.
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
    -- The kinds whose slots are all taken by calls that outlived their timeout. Where that is so of one
    -- tenant's share, the name has the tenant in it too.
    hung    text[] NOT NULL DEFAULT '{}',
    -- With Redis, the Dramatiq queue that it takes messages from.
    queue   text
);

CREATE FUNCTION oncebox.digest(value jsonb) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(convert_to(value::text, 'UTF8'));

CREATE FUNCTION oncebox.refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP <> 'TRUNCATE' AND current_setting('oncebox.archiving', true) = 'on' THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION '% on oncebox.% is refused: these rows only ever leave for the archive.', TG_OP, TG_TABLE_NAME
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
    -- When the latest of those happened, by the provider's own clock.
    heard_at   timestamptz,
    PRIMARY KEY (effect_id, generation, digest)
);
CREATE INDEX handle_by_digest ON oncebox.handle (digest);

-- A report that has settled nothing. It has a flag that says why a person should see it, or else is
-- kept for seven days. It is applied again at look_at, which is infinity while it fits no effect.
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
    occurred_at  timestamptz,
    CHECK ((look_at IS NULL) <> (flag IS NULL))
);
CREATE INDEX report_by_reference ON oncebox.report (reference);
CREATE INDEX report_by_time ON oncebox.report (at);
CREATE INDEX report_strays ON oncebox.report (tenant, at) WHERE look_at = 'infinity';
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

-- An event stays undone for ever. The request is open until nothing of the event is running or in
-- doubt, and its reversals are recorded.
CREATE TABLE oncebox.undo_request (
    event_key text COLLATE "C" NOT NULL,
    actor     text NOT NULL,
    reason    text,
    tenant    text COLLATE "C" NOT NULL DEFAULT '',
    is_open   boolean NOT NULL DEFAULT true,
    PRIMARY KEY (event_key, tenant)
);

CREATE INDEX undo_request_open ON oncebox.undo_request (event_key, tenant) WHERE is_open;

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

-- An effect's share of a budget. When the effect ends without having happened, its amount moves to
-- `returned`, and back again if it turns out to have happened after all.
CREATE TABLE oncebox.spending (
    effect_id  bigint NOT NULL,
    budget     text NOT NULL,
    scope      text NOT NULL,
    amount     numeric NOT NULL CHECK (amount >= 0),
    at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    returned   numeric NOT NULL DEFAULT 0,
    PRIMARY KEY (effect_id, budget)
);
CREATE INDEX spending_by_budget ON oncebox.spending (budget, scope, at) INCLUDE (amount, effect_id);

-- The sum of a scope's shares that were taken after `since`, less the changes that are listed below.
-- Each check carries it forward, and so reads only what is new. It can always be worked out afresh.
CREATE TABLE oncebox.spending_total (
    budget text NOT NULL,
    scope  text NOT NULL,
    since  timestamptz NOT NULL,
    amount numeric NOT NULL,
    PRIMARY KEY (budget, scope)
) WITH (fillfactor = 50);

-- A change is listed, and not added at once, since a caller's open transaction would then lock the total.
CREATE TABLE oncebox.spending_change (
    budget text NOT NULL,
    scope  text NOT NULL,
    id     bigint GENERATED ALWAYS AS IDENTITY,
    at     timestamptz NOT NULL,
    amount numeric NOT NULL,
    PRIMARY KEY (budget, scope, id)
);

CREATE FUNCTION oncebox.note_spending() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.spending_change (budget, scope, at, amount)
    SELECT * FROM (VALUES (OLD.budget, OLD.scope, OLD.at, -OLD.amount), (NEW.budget, NEW.scope, NEW.at, NEW.amount))
        change (budget, scope, at, amount) WHERE amount <> 0 AND OLD IS DISTINCT FROM NEW;
    RETURN NULL;
END $$;

CREATE TRIGGER note_spending AFTER INSERT OR UPDATE OR DELETE ON oncebox.spending
    FOR EACH ROW EXECUTE FUNCTION oncebox.note_spending();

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
    -- digest of what may be erased (16). The entries of archived rows are in the archive's files.
    entries     bytea NOT NULL,
    hash        bytea NOT NULL
);
ALTER TABLE oncebox.seal ALTER entries SET STORAGE EXTERNAL;
CREATE INDEX seal_by_row ON oncebox.seal (upto);
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON oncebox.seal
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();


-- ================================================================================================
-- The archive
-- ================================================================================================

CREATE TABLE oncebox.archive_file (
    number    integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    folder    text NOT NULL,
    name      text NOT NULL UNIQUE,
    digest    bytea NOT NULL,
    first_row bigint NOT NULL,
    -- For each kind, when the oldest of its effects ended that the file has not erased.
    unerased  jsonb NOT NULL
);

-- An erasure that has yet to reach a file. It is of one effect, or else of all of a tenant's.
CREATE TABLE oncebox.archive_erasure (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    file      integer NOT NULL,
    effect_id bigint,
    tenant    text COLLATE "C",
    actor     text NOT NULL,
    reason    text NOT NULL
);

-- What many archived effects have in common, such as their state and the names of their fields.
CREATE TABLE oncebox.archived_shape (
    id     integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    kind   text NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    traits jsonb NOT NULL
);
CREATE INDEX archived_shape_by_kind ON oncebox.archived_shape (kind);

-- All that stays of an archived effect. `restore_event` makes an erased effect of it again.
CREATE TABLE oncebox.archived_effect (
    event       uuid NOT NULL,
    id          bigint NOT NULL,
    began_at    timestamptz NOT NULL,
    finished_at timestamptz NOT NULL,
    shape       integer NOT NULL,
    -- The first file that had it. Any later one has it only as erased.
    file        integer NOT NULL,
    -- What its key has after the stem.
    suffix      text NOT NULL,
    -- Six bytes of each field's digest, in the order of the shape's fields.
    digests     bytea NOT NULL,
    -- What not every effect has, such as a correction, or a conversation and with that its stem.
    rest        jsonb,
    PRIMARY KEY (event, id)
);
CREATE INDEX archived_effect_by_id ON oncebox.archived_effect USING brin (id) WITH (autosummarize);
CREATE INDEX archived_effect_by_conversation ON oncebox.archived_effect ((rest ->> 'conversation'))
    WHERE rest ->> 'conversation' IS NOT NULL;

-- The events and conversations that are about to be archived. A call takes its own mark away, and the
-- archiver waits for every transaction that began before the mark. So neither works beside the other.
CREATE TABLE oncebox.archive_mark (name uuid PRIMARY KEY, at timestamptz NOT NULL);

-- An event's own key may end in #2, as another's further effect does, so the two come back together.
CREATE FUNCTION oncebox.stem_of(stored_key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN strpos(stored_key, '#') = 0 THEN stored_key ELSE regexp_replace(stored_key, '(#[0-9]+)+$', '') END;

CREATE FUNCTION oncebox.archive_name(stem text) RETURNS uuid LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(stem, 'UTF8')), 'hex'), 32)::uuid;

-- Field digests as an archived effect keeps them.
CREATE FUNCTION oncebox.shortened(digests jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT coalesce(jsonb_object_agg(key, left(value, 8)), '{}') FROM jsonb_each_text(digests)
$$;

CREATE FUNCTION oncebox.archived_in(file integer, rest jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('It was archived, to the file %s.', name)
        || CASE WHEN rest ? 'progress' THEN ' A part of it was delivered.' ELSE '' END
    FROM oncebox.archive_file WHERE number = file
$$;

-- Brings an event's archived effects back as erased ones, so that the one rule for repeats judges a call.
-- The caller has locked `intent` in ROW EXCLUSIVE mode, by which the archiver knows to wait for it.
CREATE FUNCTION oncebox.restore_event(stored_key text) RETURNS void LANGUAGE plpgsql AS $$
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

-- The same for the other events of a conversation that bore on an event which began at this moment.
CREATE FUNCTION oncebox.restore_conversation(conversation text, began_at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM oncebox.archive_mark WHERE name = oncebox.archive_name(chr(31) || conversation);
    PERFORM oncebox.restore_event(stem) FROM (
        SELECT DISTINCT rest ->> 'stem' AS stem FROM oncebox.archived_effect
        WHERE rest ->> 'conversation' = conversation AND finished_at > $2 - interval '1 hour' ORDER BY 1) others;
END $$;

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
    tenants    text[]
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
    settles boolean NOT NULL DEFAULT false,
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY
);

CREATE UNIQUE INDEX role_grant_once
    ON oncebox.role_grant (role, coalesce(kind, ''), coalesce(tenant, ''));

-- Only a process that has the grant's credentials can work out a name, or unseal its tokens.
CREATE TABLE oncebox.oauth_tokens (name text PRIMARY KEY, sealed text);

-- Locks the row, and stores `sealed` unless that is null. It answers with what is stored then.
CREATE FUNCTION oncebox.keep_oauth_tokens(name text, sealed text) RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO oncebox.oauth_tokens AS kept VALUES ($1, $2)
    ON CONFLICT (name) DO UPDATE SET sealed = coalesce($2, kept.sealed) RETURNING kept.sealed
$$;

-- All that a role with a grant may call and read.
CREATE FUNCTION oncebox.admit(grantee regrole) RETURNS void LANGUAGE plpgsql AS $$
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
END $$;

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

CREATE FUNCTION oncebox.is_granted_by_name(kind text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.role_grant g
        WHERE g.kind = $1 AND pg_has_role(oncebox.caller(), to_regrole(quote_ident(g.role))::oid, 'USAGE')
          AND NOT pg_has_role(oncebox.caller(), current_user, 'USAGE'));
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

-- A process names the newest revision that it knows, so that a later schema can turn it away.
CREATE FUNCTION oncebox.revision_for(known text) RETURNS text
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
    -- Neon stays on PostgreSQL's first timeline through a restore, and has timelines of its own.
    timeline := coalesce(nullif(current_setting('neon.timeline_id', true), ''),
                         left(pg_walfile_name(pg_current_wal_insert_lsn()), 8));
    RETURN concat_ws(' ', cluster, timeline, tables);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state
    OR internal_error OR undefined_function OR raise_exception THEN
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
    told_of   bigint,
    is_retired boolean NOT NULL DEFAULT false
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
    ended_by        text,
    -- Dispatchers have vouched for their own claims, which proves nothing of those that callers made.
    holds_in_place  boolean NOT NULL DEFAULT false
);
CREATE UNIQUE INDEX rewind_open ON oncebox.rewind ((true)) WHERE verdict IS NULL;

CREATE VIEW oncebox.rewound_kind AS
SELECT DISTINCT k.name FROM oncebox.rewind r, oncebox.kind k
WHERE r.holds_in_place AND k.in_place OR r.verdict IS NULL AND (
    r.catalog_version = (SELECT max(version) FROM oncebox.catalog)
    AND (r.goes_on ->> k.name)::timestamptz > clock_timestamp()) IS NOT TRUE;

CREATE FUNCTION oncebox.is_held(of_kind text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- The view is slow to start, and few databases have ever gone back in time.
    IF NOT EXISTS (SELECT FROM oncebox.rewind) THEN
        RETURN false;
    END IF;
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
    -- Where a redelivery may put another call under this key, a digest of the payload that was sent.
    payload_digest  text,
    PRIMARY KEY (kind, key)
);

-- An event that had a lost claim on such a key. Any of its effects of that kind may be the lost call.
CREATE TABLE oncebox.lost_event (
    kind      text NOT NULL,
    tenant    text COLLATE "C" NOT NULL,
    event_key text COLLATE "C" NOT NULL,
    since     timestamptz NOT NULL,
    PRIMARY KEY (kind, tenant, event_key)
);

-- The lost claim that an effect must take on before it is sent, as JSON, if there is one.
CREATE FUNCTION oncebox.lost_claim_on(effect_id bigint) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT coalesce(
            (SELECT to_json(l) FROM oncebox.lost_claim l WHERE (l.kind, l.key) = (i.kind, i.idempotency_key)),
            (SELECT json_build_object('since', l.since) FROM oncebox.lost_event l
             WHERE (l.kind, l.tenant, l.event_key) = (i.kind, i.tenant, i.event_key)
               AND NOT (SELECT reached FROM oncebox.effect WHERE id = effect_id)))
        FROM oncebox.intent i WHERE i.id = effect_id);
END $$;

-- A model's call that was sent in a gap. Unlike a lost claim, it does not go by a key that another call can take.
CREATE TABLE oncebox.lost_call (
    tenant         text COLLATE "C" NOT NULL,
    event_key      text COLLATE "C" NOT NULL,
    kind           text NOT NULL,
    payload_digest text NOT NULL,
    since          timestamptz NOT NULL,
    PRIMARY KEY (tenant, event_key, kind, payload_digest)
);

-- The kinds of the calls that this effect's event made in a gap, and has not made again. A model that
-- reruns the event may have chosen this effect in their place, unless it is one of the lost calls itself.
-- That stays so when a doubt about this effect ends with the finding that it was not sent.
CREATE FUNCTION oncebox.lost_choices(effect_id bigint) RETURNS text[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

CREATE FUNCTION oncebox.has_claim(who text, effect bigint, number integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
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

-- Whether the database lacks a dispatcher's last heartbeat or its last claim.
CREATE FUNCTION oncebox.has_forgotten(who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT beat FROM oncebox.witness WHERE name = who), 0) < last_beat
        OR NOT oncebox.has_claim(who, effect, number);
END $$;

-- Each claim asks this in its own transaction, since a pooler hides reconnections.
CREATE FUNCTION oncebox.may_send(of_kind text, who text, last_beat bigint, effect bigint, number integer)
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
        AND (SELECT bool_or(h.event = 'refused' AND h.attempt = e.attempt) AND NOT bool_or(
                        h.event IN ('unknown', 'lease_lost', 'retried', 'resolved', 'cancelled',
                                    'called_off', 'undone', 'rewound')
                        OR h.event = 'approved' AND h.payload_digest IS NOT NULL)
             FROM oncebox.history h WHERE h.effect_id = e.id);
END $$;

-- Whether its schema, a check or its provider refused it, in a way that an agent may correct. Such an
-- effect did not happen. Every other effect stands.
CREATE FUNCTION oncebox.is_refusal(i oncebox.intent, e oncebox.effect) RETURNS boolean LANGUAGE sql STABLE
RETURN e.state IN ('failed', 'rejected') AND (e.followed_by IS NOT NULL
    OR NOT e.erased AND i.replacements < 5 AND (e.correctable AND e.ask IS NULL OR oncebox.is_agents_refusal(e)));

-- Whether a person or a later message has likely dealt with a refusal by now.
CREATE FUNCTION oncebox.is_old_refusal(i oncebox.intent, e oncebox.effect) RETURNS boolean LANGUAGE sql STABLE
RETURN e.finished_at <= clock_timestamp() - interval '10 minutes' OR oncebox.is_superseded(i);

-- Whether this failure's caller was asked to correct it: it is a model, or the kind has may_correct.
CREATE FUNCTION oncebox.was_left_to_agent(effect_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i, oncebox.kind k
        WHERE e.id = effect_id AND i.id = effect_id AND k.name = e.kind
          AND (k.may_correct OR i.run ->> 'execution' IS NOT NULL) AND oncebox.is_agents_refusal(e));
END $$;

-- Whether the agent may still correct this failure.
CREATE FUNCTION oncebox.is_open_refusal(effect_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN oncebox.was_left_to_agent(effect_id) AND EXISTS (
        SELECT FROM oncebox.effect e, oncebox.intent i
        WHERE e.id = effect_id AND i.id = effect_id AND e.followed_by IS NULL AND oncebox.may_see(e.kind, e.tenant)
          AND oncebox.is_refusal(i, e) AND NOT oncebox.is_old_refusal(i, e));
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
           WHEN k.paused_by IS NOT NULL AND (e.tenant <> '' AND oncebox.tenants_for(k.name) IS NOT NULL)
               THEN format('The kind %s is paused.', k.name)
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
           WHEN k.in_place AND (e.state = 'ready' OR e.state = 'proposed' AND NOT k.is_gated)
               THEN concat_ws(' ', e.reason, to_char(e.state_since AT TIME ZONE 'UTC',
                   '"It runs when its caller makes the call again. Nobody has come for it since "YYYY-MM-DD HH24:MI" UTC."'))
           WHEN e.state = 'waiting' AND e.hold_type = 'subject' THEN coalesce(
               'Waiting for effect ' || nullif(coalesce(
                   (SELECT id FROM oncebox.effect
                    WHERE subject = e.subject AND has_turn AND finished_at IS NULL),
                   (SELECT min(id) FROM oncebox.effect
                    WHERE subject = e.subject AND finished_at IS NULL)), e.id)
               || ', which has the same subject.', 'Its turn has come.')
           WHEN e.state <> 'waiting' AND EXISTS (
               SELECT FROM oncebox.effect o WHERE o.line = e.line AND o.id < e.id AND o.finished_at IS NULL
                 AND o.state IN ('ready', 'running'))
               THEN 'Waiting for an earlier effect of its kind, which is sent first.'
           WHEN e.state <> 'waiting' AND (
               SELECT bool_and(k.name = ANY (hung)) FROM oncebox.dispatcher
               WHERE k.name = ANY (kinds) AND seen_at > clock_timestamp() - interval '30s')
               THEN format('Every slot of %s is taken by a call that hangs. Restart its dispatchers.',
                           k.name)
           WHEN e.state <> 'waiting' AND e.tenant <> '' AND (
               SELECT bool_and(chr(31) || e.tenant || chr(31) || k.name = ANY (hung)) FROM oncebox.dispatcher
               WHERE k.name = ANY (kinds) AND seen_at > clock_timestamp() - interval '30s')
               THEN format('Every slot that this tenant may have of %s is taken by a call that hangs. '
                           'Restart its dispatchers.', k.name)
           WHEN e.state <> 'waiting'
               AND (SELECT open_until IS NOT NULL FROM oncebox.breaker
                    WHERE name = concat(chr(31) || nullif(e.tenant, '') || chr(31), k.breaker))
               THEN format('The provider is failing, so the breaker %s lets only probes through.',
                           k.breaker)
           WHEN e.state <> 'waiting' AND e.attempt = 0 AND k.limits <> '{}'
               THEN format('Waiting for its turn under the limit %s.', array_to_string(k.limits, ', '))
           WHEN e.reason IS NULL AND NOT EXISTS (
               SELECT FROM oncebox.dispatcher WHERE k.name = ANY (kinds) AND seen_at > clock_timestamp() - interval '30s')
               THEN 'Waiting for a dispatcher. None is running for this kind, so start `oncebox dispatch`.'
           WHEN e.reason IS NULL AND e.tenant <> '' AND (
               SELECT o.state_since < clock_timestamp() - interval '2s' FROM oncebox.effect o
               WHERE (o.kind, o.state, o.tenant) = (e.kind, 'running', e.tenant) AND o.tenant <> ''
                 AND o.state NOT IN ('done', 'failed', 'rejected', 'cancelled') ORDER BY o.due_at LIMIT 1)
               THEN 'Waiting for earlier calls of this tenant, which its provider is slow to answer.'
           WHEN e.reason IS NULL AND e.tenant <> '' AND e.due_at < clock_timestamp() - interval '2s' AND (
               SELECT o.state_since < clock_timestamp() - interval '2s' FROM oncebox.effect o
               WHERE (o.kind, o.state) = (e.kind, 'running') AND o.finished_at IS NULL ORDER BY o.due_at LIMIT 1)
               THEN 'Waiting for a slot, while the providers of other tenants are slow to answer.'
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
       CASE WHEN e.state IN ('proposed', 'waiting', 'ready') OR e.state = 'running' AND e.due_at > clock_timestamp()
            THEN e.due_at END AS due_at,
       e.doubt_since,
       CASE WHEN e.doubt_since IS NOT NULL THEN e.doubt_since + (
           SELECT remembered_for FROM oncebox.kind_version
           WHERE kind = e.kind AND version = e.catalog_version) END AS window_closes_at,
       e.erased,
       e.possible_duplicate,
       CASE WHEN has_table_privilege('oncebox.effect'::regclass, 'SELECT') THEN e.facts END AS facts,
       e.verdict,
       e.approvals,
       CASE WHEN e.state = 'failed' THEN oncebox.is_open_refusal(e.id)
            ELSE e.correctable AND i.replacements < 5 AND e.ask IS NULL END AS correctable,
       i.run ->> 'conversation' AS conversation,
       nullif(e.tenant, '') AS tenant,
       e.reference,
       e.followed_by,
       e.twins
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

CREATE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE (SELECT has_table_privilege('oncebox.effect'::regclass, 'SELECT')
              AND (current_setting('oncebox.tenants', true) <> '') IS NOT TRUE)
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
       oncebox.tenants_for(k.name) AS tenants,
       k.each_call,
       k.is_follow_up AND NOT oncebox.is_granted_by_name(k.name) AS is_follow_up,
       k.in_place,
       k.observe,
       ((v.definition -> 'declared')::jsonb ? 'schema') IS TRUE AS checks_its_own_payload,
       coalesce(v.definition -> 'tool', v.definition -> 'mcp') ->> 'server' AS server
FROM oncebox.kind k
JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
WHERE NOT k.removed AND oncebox.may_use(k.name);

-- ================================================================================================
-- The state machine
-- ================================================================================================

-- Every legal change of state. `event` is what the history calls it. Two statements write a state:
-- `move` below, and the one for batches in oncebox_core/effects/moves.py. Both are held to this table.
CREATE VIEW oncebox.transition (event, sources, targets, cause) AS VALUES
    -- An agent makes these moves.
    ('recorded', '{new}'::text[], '{proposed}'::text[], 'An agent recorded it.'),
    ('replaced', '{rejected}', '{proposed}', 'The agent corrected a rejected payload.'),
    ('replaced', '{failed}', '{proposed}', 'The agent corrected what the provider refused.'),
    ('rescheduled', '{proposed,waiting,awaiting_approval,ready}', '{proposed}', 'The agent gave it a new time.'),
    ('called_off', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}', 'The agent cancelled it.'),

    -- The gate makes these moves.
    ('held', '{proposed,waiting,ready}', '{waiting}', 'Something that it needs is missing.'),
    ('held', '{ready}', '{ready}', 'It may have been sent, so it is held past the gate.'),
    ('rejected', '{proposed,waiting,ready}', '{rejected}', 'Its schema, a check or a rule stopped it.'),
    ('sent_back', '{proposed,waiting}', '{awaiting_approval,failed}', 'A person''s correction did not pass.'),
    ('sent_to_review', '{proposed,waiting}', '{awaiting_approval}', 'A rule or a budget needs a person.'),
    ('allowed', '{proposed,waiting}', '{ready}', 'It passed the gate.'),
    ('unmasked', '{proposed,waiting,ready}', '{proposed}', 'A value in it turned out to be no secret.'),
    ('mended', '{proposed,waiting,ready}', '{proposed}', 'The template of its payload works now.'),
    ('regated', '{ready}', '{proposed}', 'Its kind or connection changed, or its facts grew old.'),
    ('expired', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}', 'It was not sent within expires_after.'),

    -- Attempts make these moves. Any attempt ends in done if an earlier one is confirmed meanwhile.
    ('claimed', '{proposed,waiting,ready}', '{running}', 'A dispatcher or its caller took a lease on it.'),
    ('claimed', '{in_doubt}', '{running}', 'Its caller came again, and a repeat is safe.'),
    ('window_closed', '{ready}', '{in_doubt}', 'The provider may have forgotten its key.'),
    ('account_changed', '{ready}', '{in_doubt}', 'Its connection now names another account.'),
    ('confirmed', '{running}', '{done}', 'The provider confirmed the call.'),
    ('accepted', '{running}', '{done,accepted}', 'The provider will answer later.'),
    ('not_sent', '{running}', '{ready,done,failed,in_doubt}', 'The call did nothing.'),
    ('refused', '{running}', '{done,failed,in_doubt}', 'The provider said no.'),
    ('unknown', '{running}', '{ready,done,in_doubt}', 'The call may have acted.'),
    ('errored', '{running}', '{done,errored,in_doubt}', 'A guarded tool gave its caller an error.'),
    ('paused', '{running}', '{ready,done,in_doubt}', 'A guarded tool paused its run.'),
    ('lease_lost', '{running}', '{ready,done,failed,in_doubt}', 'Its dispatcher or its caller fell silent.'),
    ('late_errored', '{in_doubt}', '{errored}', 'A caller that had fallen silent got an error.'),
    ('late_confirmed', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}', '{done}',
     'An old attempt was confirmed.'),
    ('late_accepted', '{proposed,waiting,awaiting_approval,ready,in_doubt}', '{accepted}',
     'An old attempt was accepted.'),
    ('overdue', '{accepted}', '{in_doubt}', 'No report came by its deadline.'),
    ('rewound', '{proposed,waiting,ready}', '{ready}', 'It may have been sent in a gap, and has a key.'),
    ('rewound', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled}', '{in_doubt}',
     'It may have been sent in a gap.'),

    -- A provider's report or a lookup makes these moves.
    ('reported', '{proposed,waiting,awaiting_approval,ready,failed,rejected,cancelled,in_doubt,accepted}', '{done}',
     'It says that it happened.'),
    ('reported', '{ready,done,in_doubt,accepted}', '{failed}', 'It failed, or was returned.'),
    ('looked_up', '{in_doubt}', '{in_doubt}', 'The answer proved nothing.'),
    ('looked_up', '{accepted}', '{accepted}', 'It has not ended yet.'),
    ('found', '{in_doubt,accepted}', '{done}', 'The provider has it.'),
    ('found_failed', '{in_doubt,accepted}', '{failed}', 'The provider shows it as failed.'),
    ('found_absent', '{in_doubt}', '{proposed,failed,cancelled}', 'The provider lacks it.'),

    -- A person makes these moves.
    ('approved', '{awaiting_approval}', '{proposed,awaiting_approval}', 'An approver said yes.'),
    ('approved', '{proposed}', '{proposed}', 'Another said yes before a correction was judged.'),
    ('voided', '{proposed,waiting,awaiting_approval,ready}', '{proposed}',
     'An approval by a stolen token was taken back.'),
    ('declined', '{awaiting_approval}', '{rejected}', 'An approver said no.'),
    ('cancelled', '{proposed,waiting,awaiting_approval,ready}', '{cancelled}',
     'It was cancelled, or its event was undone.'),
    ('cancelled', '{ready}', '{in_doubt}', 'It was cancelled, but may have been sent.'),
    ('retried', '{failed}', '{proposed}', 'An operator retried it.'),
    ('resolved', '{in_doubt}', '{proposed,done,failed,cancelled}', 'An operator settled it.');

CREATE FUNCTION oncebox.require_transition(source text, event text, target text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM oncebox.transition t
                   WHERE t.event = $2 AND source = ANY (t.sources) AND target = ANY (t.targets)) THEN
        RAISE EXCEPTION 'No effect goes from % to % by the event %. This is a fault in Oncebox. Please report it.',
            source, target, event;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION oncebox.has_ended(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN state IN ('done', 'failed', 'rejected', 'cancelled', 'errored');

-- An effect that ends in one of these did not happen, and gives back its share of any budget.
CREATE FUNCTION oncebox.did_not_happen(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN state IN ('failed', 'rejected', 'cancelled');

-- Whether a move sets anything off: a notification, another effect that waits for this one, or an undo.
-- It returns a table, since the planner can then inline it in the statement for batches.
CREATE FUNCTION oncebox.follow_up_rule(e oncebox.effect, from_state text) RETURNS TABLE (is_needed boolean)
LANGUAGE sql STABLE AS $$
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

-- Moves one effect, whose row the caller has locked. `e` is that row with the changes made to it.
-- Dispatchers do whatever the move sets off.
CREATE FUNCTION oncebox.move(
    e oncebox.effect, event text, actor text, said text,
    detail jsonb DEFAULT NULL, payload jsonb DEFAULT NULL, run_id text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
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

-- The counts of the tenants in the setting oncebox.tenants, in the shape of `tally`. The hours together
-- stand in for its rows of all time.
CREATE VIEW oncebox.scoped_tally AS
SELECT spans.span, CASE spans.span WHEN 0 THEN 'epoch' ELSE t.at END AS at,
       split_part(each.key, ' ', 1) AS measure, substr(each.key, strpos(each.key, ' ') + 1) AS label,
       each.value::numeric AS value
FROM (VALUES (60, 60), (3600, 3600), (0, 3600)) spans (span, stored)
JOIN oncebox.tenant_tally t ON t.span = spans.stored, jsonb_each(t.counts) each
WHERE t.tenant = ANY (current_setting('oncebox.tenants')::text[]);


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

-- An expression that found nothing would give every event the same key, and all but the first would be lost.
CREATE FUNCTION oncebox.key_problem(what text, value text) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN value ~ ('^\s*(nan|<?nil>?|\[undefined\]|[A-Za-z]+[-_:/])\s*$|(^|[-_:/ ])(null|NULL|NaN)\s*$'
                  '|(^|[-_:/ ])(None|undefined|\[object Object\]|<no value>|\{[a-z_.]+\})([-_:/ ]|$)|\$\{|\{\{[^#]*$')
        THEN format('The %s is %s, which looks like an expression that found nothing. Check that it reads the input event.',
                    what, to_json(left(value, 80)))
    ELSE oncebox.name_problem(what, value)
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

-- For the fields of a run that say how a model's call is judged.
CREATE FUNCTION oncebox.call_problem(field text, value jsonb, run jsonb) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN CASE
        WHEN run ->> 'execution' IS NULL THEN format(
            'run.%s needs run.execution, a fresh id for each pass of the agent over the event. Pass that too.', field)
        WHEN field = 'on_doubt' THEN CASE WHEN value ->> 0 NOT IN ('stop', 'review')
            THEN 'run.on_doubt must be stop or review.' END
        WHEN jsonb_typeof(value) = 'array' THEN CASE WHEN value @? 'strict $[*] ? (@.type() != "string")'
            THEN format('run.%s must be a list of names.', field) END
        ELSE oncebox.key_problem('run ' || field, value ->> 0) END;
END $$;

CREATE FUNCTION oncebox.run_problem(run jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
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
END $$;


-- ================================================================================================
-- Receipts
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
    -- Why a call is doubtful, or for a conflict that no differing field explains, no_execution or too_many.
    conflict_cause  text,
    -- For the developer, and never for a model: the catalog key that would have let the call in.
    advice          text,
    tenant          text,
    -- How a model's call repeats this effect: rerun, loop or reworded.
    repeat          text,
    -- The effects that a model must hear of: those that make its call doubtful, or a later one of the kind.
    twins           jsonb
);

-- The effect, without its facts, once no dispatcher will send it by itself. Callers that wait ask this, since
-- it costs far less than planning a query on the view.
CREATE FUNCTION oncebox.effect_at_rest(kind text, key text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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
           NULL, NULL, NULL, NULL)::oncebox.receipt;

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
                   e.idempotency_key, e.correctable, NULL, NULL, NULL, e.tenant, NULL, NULL)::oncebox.receipt
        FROM oncebox.effect_detail e WHERE e.id = receipt_for.id
    );
END $$;


-- ================================================================================================
-- Comparing calls
-- ================================================================================================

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

-- What a schema's `$ref` points to. A reference is a JSON Pointer that is escaped as in a URL.
CREATE FUNCTION oncebox.target_of(reference text, root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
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

-- These schemas, and those that they refer to or combine. An `anyOf` of one schema and null is treated
-- as that schema. Any other choice is followed only `with_choices`, since it may not apply.
CREATE FUNCTION oncebox.schema_parts(schemas jsonb[], root jsonb, with_choices boolean DEFAULT false)
RETURNS jsonb[] LANGUAGE sql IMMUTABLE AS $$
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
$$;

-- The value with each field that it leaves out, and that has a default, filled in.
CREATE FUNCTION oncebox.with_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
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

-- The value without each field that only says its default.
CREATE FUNCTION oncebox.without_defaults(value jsonb, parts jsonb[], root jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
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

-- A payload as it is compared with a repeat: leaving a field out says the same as its default.
-- That is today's default, or the one under the given catalog version.
CREATE FUNCTION oncebox.spelt_out(kind text, payload jsonb, version integer DEFAULT 2147483647) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    schema constant jsonb := (
        SELECT CASE WHEN v.defaults <> '[]' THEN (v.definition -> 'schema')::jsonb END FROM oncebox.kind_version v
        WHERE v.kind = $1 AND v.version <= $3 ORDER BY v.version DESC LIMIT 1);
BEGIN
    IF schema IS NULL THEN
        RETURN payload;
    END IF;
    RETURN oncebox.with_defaults(payload, oncebox.schema_parts(ARRAY[schema], schema), schema);
END $$;

-- The same for an effect's payload or correction. What may have been sent keeps the defaults that it
-- was sent with, and takes today's only for fields that had none.
CREATE FUNCTION oncebox.as_sent(e oncebox.effect, payload jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (e.state NOT IN ('proposed', 'waiting', 'awaiting_approval', 'ready') OR num_nonnulls(e.doubt_since, e.progress) > 0)
        AND e.catalog_version < (SELECT version FROM oncebox.kind WHERE name = e.kind)
    THEN
        payload := oncebox.spelt_out(e.kind, payload, e.catalog_version);
    END IF;
    RETURN oncebox.spelt_out(e.kind, payload);
END $$;

-- The schemas other than today's that calls of a kind may have met since this moment.
-- Calls go on meeting the one before until an `apply` has committed, so this looks a little further back.
CREATE FUNCTION oncebox.earlier_schemas(k oncebox.kind, since timestamptz) RETURNS jsonb[]
LANGUAGE plpgsql STABLE AS $$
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

CREATE FUNCTION oncebox.likeness_as_given(kind text, fields text[], payload jsonb, tenant text) RETURNS bytea
LANGUAGE sql STABLE STRICT AS $$
    SELECT oncebox.digest(jsonb_build_array('given', $1, $4, $2, oncebox.field_digests(0, jsonb_object_agg(key, oncebox.in_utc(value)))))
    FROM jsonb_each($3) WHERE key = ANY ($2)
$$;

CREATE FUNCTION oncebox.call_digest(id bigint, kind text, payload jsonb) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN oncebox.digest(oncebox.field_digests(id, oncebox.spelt_out(kind, payload)));
END $$;

-- The digests under which this call may have been noted since that moment, with today's first. It may
-- spell out defaults that did not exist then, as a guarded tool's call does once the tool has a new parameter.
-- Only if its defaults `may_be_filled_in` for the model can today's default stand for an earlier one.
CREATE FUNCTION oncebox.call_digests(
    id bigint, k oncebox.kind, payload jsonb, since timestamptz, may_be_filled_in boolean DEFAULT false
) RETURNS bytea[] LANGUAGE plpgsql STABLE AS $$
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

-- Whether the schema lists this value for the place that the path leads to. A null step is a list's item.
CREATE FUNCTION oncebox.is_enum_value(value jsonb, path text[], schema jsonb) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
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
END $$;

-- The last word of a field's name, in the singular.
CREATE FUNCTION oncebox.last_word(field text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN rtrim(lower(substring(field FROM '([A-Z]?[a-z]+|[A-Z]+s?)[^A-Za-z]*$')), 's');

CREATE FUNCTION oncebox.is_prose(word text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN word = ANY ('{answer,body,caption,comment,content,desc,description,detail,explanation,feedback,greeting,heading}'::text[]
    || '{headline,html,instruction,justification,markdown,memo,message,msg,note,prompt,question,rationale,reason}'::text[]
    || '{remark,reply,response,subject,summary,text,title}'::text[]);

-- A name is an argument that says which thing a call is about: an id, address, path, date or code.
-- The answer maps each field's path to its names, sorted and with spaces between them, so that the order
-- of a list does not count. Nor do an opening #, a closing full stop, a moment's time zone, or case
-- outside an opaque id.
-- The planner expects huge payloads here, and would spend half a second compiling the query.
CREATE FUNCTION oncebox.names_in(payload jsonb, schema jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET jit = off AS $$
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
END $$;

CREATE FUNCTION oncebox.each_name(names jsonb) RETURNS SETOF text LANGUAGE sql IMMUTABLE AS $$
    SELECT string_to_table(value, ' ') FROM jsonb_each_text(names)
$$;

-- Whether two calls differ in no name that both have. Merging them then gives the same in either order.
CREATE FUNCTION oncebox.name_the_same(first jsonb, second jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN first || second = second || first;

-- A field differs only if it does both as the call would have been then and as it is spelt out today.
-- So a call that is made again stays equal, whatever has become of the defaults.
CREATE FUNCTION oncebox.differing_both_ways(first jsonb, spelt jsonb, other_then jsonb, other_spelt jsonb)
RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT field FROM unnest(oncebox.differing_fields(first, other_then)) field
                 WHERE spelt -> field IS DISTINCT FROM other_spelt -> field)
$$;

CREATE TYPE oncebox.comparison AS (
    is_equal  boolean,
    -- The fields that differ from the caller's standing payload, and those of them outside may_differ.
    differs   text[],
    conflicts text[],
    -- The effect's values in the fields where this call has others.
    stands    jsonb,
    -- The fields outside may_differ that differ from a person's correction. It is null if there is none.
    uncorrected text[]
);

-- Whether the call differs from the payload, or else from its correction, only in these fields and in may_differ.
CREATE FUNCTION oncebox.differs_only_in(m oncebox.comparison, fields text[]) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN m.conflicts <@ fields OR (m.uncorrected <@ fields) IS TRUE;

-- Compares a call with an effect's payload. A person's correction counts as equal too.
CREATE FUNCTION oncebox.compare(k oncebox.kind, i oncebox.intent, e oncebox.effect, payload jsonb)
RETURNS oncebox.comparison LANGUAGE plpgsql STABLE AS $$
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


-- ================================================================================================
-- The rule for repeats
-- ================================================================================================
-- docs/conversations.md states the rule, and numbers its lines. `survey` finds the effects that bear on
-- a call, `relate` says how each does, and `judge` decides from that alone.
--
-- A call with an execution is a model's. One without is called plain here: it comes from a program,
-- which cannot be asked to think again, so it gets a conflict where a model's call would be doubtful.

CREATE TYPE oncebox.call AS (
    k           oncebox.kind,
    tenant      text,
    event_key   text,
    -- The key of the event's first effect of this kind, with the tenant and any one_per values.
    first_key   text,
    payload     jsonb,
    run         jsonb,
    run_at      timestamptz,
    actor       text,
    execution   text,
    -- The kind allows a number of effects, whatever they name.
    has_several boolean,
    -- Fields that any equal or reworded payload must contain. They spare most comparisons.
    core        jsonb,
    schema      jsonb,
    bound       text[],
    names       jsonb,
    -- What its execution has been answered so far. A plain call has `matched` only, and only in a batch.
    seen        oncebox.execution,
    -- When its event's first call came.
    began_at    timestamptz
);

CREATE FUNCTION oncebox.read_call(
    k oncebox.kind, tenant text, key text, payload jsonb, run jsonb, run_at timestamptz, actor text
) RETURNS oncebox.call LANGUAGE plpgsql STABLE AS $$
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

-- A call's names without those that the model did not choose: bound fields, and defaults.
CREATE FUNCTION oncebox.names_from_model(c oncebox.call) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT oncebox.each_name(oncebox.names_in(c.payload - (c.k).may_differ - c.bound, c.schema))
    EXCEPT
    SELECT unnest(ARRAY[given #>> '{}', lower(given #>> '{}')])
    FROM jsonb_path_query(c.schema, 'strict $.**.default', silent => true) given
$$;

-- Those of them that an effect has too. An erased effect has no names left, so it may have had any.
CREATE FUNCTION oncebox.shared_names(c oncebox.call, i oncebox.intent) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT name FROM oncebox.names_from_model(c) name
    WHERE i.digests IS NOT NULL OR name IN (SELECT oncebox.each_name(i.names))
$$;

-- The fields that only say why a call is made.
CREATE FUNCTION oncebox.remarks_among(fields text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT field FROM unnest(fields) field
                 WHERE field ~* '(comment|description|explanation|justification|memo|note|rationale|reason|remark)s?$')
$$;

-- How an earlier effect of the same kind bears on a call.
CREATE TYPE oncebox.sibling AS (
    id               bigint,
    -- Otherwise it is of another event in the conversation.
    is_of_event      boolean,
    is_matched       boolean,
    stands           boolean,
    -- It is 0 if the call equals its payload, 1 if a call that it has answered, and 2 if that was before
    -- its payload was replaced. It is null if the call equals none of these.
    equality         integer,
    is_reworded      boolean,
    -- It is another event's, and the call asks for it again with another note or reason. Or it is erased,
    -- and the call may equal it.
    is_restated      boolean,
    is_done          boolean,
    names_the_same   boolean,
    shares_a_name    boolean,
    -- It is in doubt, or awaits approval.
    needs_a_person   boolean,
    is_denied        boolean,
    -- The kind has each_call, and its result or error has reached its caller.
    is_heard         boolean,
    -- It is a refusal in this event, and no call about the same things has followed it.
    is_open_refusal  boolean,
    -- This call would replace it, and not follow it under a further key.
    is_replaceable   boolean,
    -- Even an equal call replaces it.
    is_tried_again   boolean,
    -- It is a refusal that has likely been dealt with in another way by now.
    is_old_refusal   boolean,
    was_recorded_now boolean,
    -- It runs in place, and nobody has come to run it yet.
    awaits_caller    boolean,
    -- It errored, and the call corrects nothing but prose.
    is_same_error    boolean,
    -- Another event recorded it, and this one came for it and ran it.
    was_run_here     boolean
);

-- Whether a plain call may replace this effect's payload.
CREATE FUNCTION oncebox.is_correctable(k oncebox.kind, i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE sql STABLE
RETURN e.followed_by IS NULL AND oncebox.is_refusal(i, e)
    AND (e.state = 'rejected' OR k.may_correct AND NOT oncebox.is_old_refusal(i, e));

-- Whether an effect counts against a call. With `several`, a plain call gets past a failure, unless that
-- was withdrawn, is erased or has likely been redone. Its late correction would otherwise be a further effect.
CREATE FUNCTION oncebox.stands(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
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

-- Whether an effect of any kind has been recorded after this one, in its event or its conversation.
CREATE FUNCTION oncebox.has_later_write(first oncebox.intent) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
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

-- An object or a list has one digest, so another default inside it makes it seem to differ from an erased effect's.
-- These are the differing fields that hold or held a default, if the schema has changed since the effect was recorded.
CREATE FUNCTION oncebox.unsure_fields(c oncebox.call, i oncebox.intent, m oncebox.comparison) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT DISTINCT field FROM oncebox.earlier_schemas(c.k, i.created_at) earlier,
            unnest(CASE WHEN earlier <> '{}' THEN earlier || c.schema END) schema,
            oncebox.schema_parts(ARRAY[schema], schema) parts,
            oncebox.with_defaults(c.payload, parts, schema) spelt,
            oncebox.without_defaults(spelt, parts, schema) bare, jsonb_each(spelt) f (field, value)
        WHERE field = ANY (m.conflicts || m.uncorrected) AND jsonb_typeof(value) IN ('object', 'array')
          AND value IS DISTINCT FROM bare -> field)
$$;

CREATE FUNCTION oncebox.relate(c oncebox.call, i oncebox.intent, e oncebox.effect) RETURNS oncebox.sibling
LANGUAGE plpgsql STABLE AS $$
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

-- False only where `relate` would find nothing equal, reworded or named the same in this payload.
CREATE FUNCTION oncebox.may_resemble(payload jsonb, names jsonb, core jsonb, own_names jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (payload @> core OR own_names IS NOT NULL AND oncebox.name_the_same(names, own_names)) IS NOT FALSE;

-- A one_per value may itself end in #2, so only the payload says for sure whose further effect this is.
CREATE FUNCTION oncebox.is_under_key(i oncebox.intent, one_per text[], first_key text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN starts_with(i.idempotency_key, first_key) AND coalesce(
    oncebox.tenants_key(i.tenant, oncebox.effect_key(i.event_key, one_per, i.payload)) = first_key,
    substr(i.idempotency_key, length(first_key) + 1) ~ '^(#[0-9]+)?$');

-- Whether leaving this effect unmatched suggests that a rerun has chosen otherwise. What a program has
-- recorded of another kind does not, since no model chose it.
CREATE FUNCTION oncebox.could_have_recorded(c oncebox.call, i oncebox.intent) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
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

-- The stopped calls that this one names again. Only an execution that was told can be said to insist.
CREATE FUNCTION oncebox.stops_repeated_by(c oncebox.call) RETURNS SETOF oncebox.stopped_call
LANGUAGE sql STABLE AS $$
    SELECT * FROM oncebox.stopped_call s
    WHERE s.event_key = c.event_key AND s.tenant = c.tenant AND s.first_key = c.first_key
      AND s.kind = (c.k).name AND s.effect_id IS NULL
      AND (s.run ->> 'execution' = c.execution OR c.run -> 'resumed' = 'true')
      AND ((c.k).one_per <> '{}' OR (c.names @> s.names) IS NOT FALSE)
$$;

-- All that `judge` knows of a call's event and conversation.
CREATE TYPE oncebox.survey AS (
    siblings          oncebox.sibling[],
    -- The first ten standing effects that the execution could have recorded, and has not matched.
    unmatched         bigint[],
    has_unmatched_own boolean,
    -- Every effect that it has not matched, which it is told of if this call is stopped for one.
    all_unmatched     bigint[],
    -- The newest standing effect of the kind that it has matched.
    latest            bigint,
    -- A later effect of another kind about the same thing, which may have reversed that, as unlock does lock.
    countered_by      bigint,
    -- These go by the effects under the call's first key.
    count             integer,
    newest            bigint,
    is_full           boolean,
    -- The execution has been told that a call naming these same things was stopped.
    was_stopped       boolean,
    -- That stop still has its names. An erased one may have been about other things, so it waives no review.
    surely_insists    boolean
);

-- The planner is held to the key's index, since a table that grows fast has no useful statistics.
CREATE FUNCTION oncebox.survey(c oncebox.call) RETURNS oncebox.survey LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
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
END $$;

-- `action` is one of:
--   repeat   That effect answers. For a model's call, `cause` is rerun, loop or reworded.
--   create   A new effect is recorded. With `twins`, it goes to review.
--   replace  The call corrects that effect in place. With `twins`, it goes to review.
--   stop     The call is doubtful because of `twins`.
--   refuse   There is no room for it beside that effect.
CREATE TYPE oncebox.verdict AS (action text, effect_id bigint, cause text, twins bigint[]);

-- Lines 2 to 8. Line 1 needs no judging, and is in `carry_out`.
CREATE FUNCTION oncebox.judge(c oncebox.call, s oncebox.survey) RETURNS oncebox.verdict
LANGUAGE plpgsql IMMUTABLE AS $$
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

-- Judges a call of a plan, among the plan's earlier calls of that kind. It reads and writes no effect.
-- Each of `earlier` has a `payload`, and the `names` and the `action` that it got here, if it came here.
-- The answer names them by their places in that list, counted from 1. `takes_up` are the stopped ones
-- that this call names again.
CREATE FUNCTION oncebox.try_plan(kind text, payload jsonb, earlier jsonb, run jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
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


-- ================================================================================================
-- Carrying out a verdict
-- ================================================================================================

-- What is stored of a run. The rest speaks of one call only.
CREATE FUNCTION oncebox.lasting(run jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN run - '{call_id,retry_id,resumed,kinds,bound,on_doubt}'::text[];

CREATE FUNCTION oncebox.new_execution(c oncebox.call) RETURNS oncebox.execution LANGUAGE sql IMMUTABLE
RETURN ROW(c.tenant, c.event_key, c.execution, '{}', '{}', '{}', '{}', '{}')::oncebox.execution;

-- Waits until no other model's call of this event or conversation is being judged, and then reads what
-- the execution has seen. The row is written and not just locked, so that a caller whose snapshot lacks
-- another's call gets 40001. A plain call needs no turn. Either sort brings back what was archived.
CREATE FUNCTION oncebox.take_turn(c oncebox.call) RETURNS oncebox.call LANGUAGE plpgsql AS $$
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

CREATE FUNCTION oncebox.store_execution(x oncebox.execution) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO oncebox.execution SELECT (x).* ON CONFLICT (tenant, event_key, name) DO UPDATE
    SET (matched, heard, told, stopped_kinds, latest) = (x.matched, x.heard, x.told, x.stopped_kinds, x.latest);
END $$;

CREATE FUNCTION oncebox.id_set(ids bigint[]) RETURNS int8multirange LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(range_agg(int8range(id, id + 1)), '{}') FROM unnest(ids) id
$$;

-- Links a repeating run to the effect, and returns the history's id. It takes no lock on the effect.
CREATE FUNCTION oncebox.note_repeat(
    id bigint, event text, actor text, run jsonb, differs text[] DEFAULT '{}',
    payload jsonb DEFAULT NULL, advice text DEFAULT NULL, more jsonb DEFAULT '{}'
) RETURNS bigint LANGUAGE plpgsql AS $$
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

-- Notes a judged call. Erasing its event would not reach another event's history, so its own words
-- stay out of that. A duplicate's payload has none.
CREATE FUNCTION oncebox.note_call(
    c oncebox.call, i oncebox.intent, event text, differs text[], advice text, more jsonb
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF i.event_key <> c.event_key OR c.payload IS NULL THEN
        c.run := c.run - 'recommendations';
        differs := CASE event WHEN 'duplicate' THEN differs END;
    END IF;
    RETURN oncebox.note_repeat(i.id, event, c.actor, c.run, differs, c.payload, advice, more);
END $$;

CREATE FUNCTION oncebox.keeps_answers(c oncebox.call) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN c.execution IS NOT NULL OR c.has_several OR (c.k).may_correct;

CREATE FUNCTION oncebox.note_answer(first oncebox.intent, payload jsonb, run jsonb) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO oncebox.answered_call
    VALUES (first.id, oncebox.call_digest(first.id, first.kind, payload),
            coalesce(run ->> 'execution', ''), first.replacements)
    ON CONFLICT DO NOTHING
$$;

-- What a model is told of these effects. Their keys and bound fields stay out.
CREATE FUNCTION oncebox.describe(ids bigint[]) RETURNS jsonb LANGUAGE plpgsql STABLE STRICT AS $$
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

-- A later write must not be overtaken by an earlier one. So an upsert's effects with equal bound values
-- form a line, or else those of one event that a model made. Any other kind's form one in a conversation.
-- A guarded tool's calls run in the order in which their caller makes them, so they form none.
CREATE FUNCTION oncebox.line_of(k oncebox.kind, tenant text, event_key text, payload jsonb, run jsonb)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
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

-- Null if the key is taken. It waits for a transaction that is recording that key.
CREATE FUNCTION oncebox.insert_effect(
    kind text, full_key text, event_key text, payload jsonb, run jsonb, run_at timestamptz, actor text,
    tenant text, names jsonb, line bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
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

-- Null if another caller came first, or a person has taken up a refusal that this call corrects.
CREATE FUNCTION oncebox.add_effect(c oncebox.call, s oncebox.survey) RETURNS bigint LANGUAGE plpgsql AS $$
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

-- Returns the fields that have changed, or null if the effect is no longer the refusal that was judged.
CREATE FUNCTION oncebox.replace_payload(c oncebox.call, effect_id bigint) RETURNS text[]
LANGUAGE plpgsql AS $$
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

-- For the developer: the catalog key that would have let the call in. It is null where the call is known
-- to come from a rerun, since then it was right to stop it.
CREATE FUNCTION oncebox.advice_on(
    c oncebox.call, i oncebox.intent, e oncebox.effect, m oncebox.comparison, v oncebox.verdict
) RETURNS text LANGUAGE plpgsql STABLE AS $$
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
END $$;

-- The receipt with which an earlier effect answers a call, or refuses it. A call that is only asked
-- again under its call id has been through here before, so it adds nothing to the history.
CREATE FUNCTION oncebox.answer_with(c oncebox.call, v oncebox.verdict, outcome text, is_asked_again boolean)
RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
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

-- The receipt of a doubtful call is its first twin's. It describes them all.
CREATE FUNCTION oncebox.receipt_for_stop(v oncebox.verdict, latest bigint, differs text[]) RETURNS oncebox.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    receipt oncebox.receipt := oncebox.receipt_for(v.twins[1], 'conflict', differs);
BEGIN
    receipt.conflict_cause := v.cause;
    -- A later call may have changed what a twin did, as a second change of seat does.
    receipt.twins := oncebox.describe(v.twins || CASE WHEN latest > v.twins[1] THEN latest END);
    RETURN receipt;
END $$;

CREATE FUNCTION oncebox.stop_call(c oncebox.call, s oncebox.survey, v oncebox.verdict) RETURNS oncebox.receipt
LANGUAGE plpgsql AS $$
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

-- The receipt of a call that has become an effect, or has corrected one with these `changed` fields.
CREATE FUNCTION oncebox.note_recorded(c oncebox.call, s oncebox.survey, v oncebox.verdict, changed text[])
RETURNS oncebox.receipt LANGUAGE plpgsql AS $$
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

-- Judges a call, and does what the verdict says. With a `refusal`, only an earlier effect can answer it.
CREATE FUNCTION oncebox.carry_out(c oncebox.call, refusal oncebox.receipt) RETURNS oncebox.receipt
LANGUAGE plpgsql SET jit = off AS $$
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

-- Remembers a doubtful call whose caller has been told of it already, and records nothing.
CREATE FUNCTION oncebox.remember_stop(item jsonb, actor text) RETURNS void LANGUAGE plpgsql AS $$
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

-- A model may not call again, so a stopped call that names something new is not left to it. Ten minutes
-- on, dispatchers call this, and the call goes to review. It returns the effect that now answers it.
CREATE FUNCTION oncebox.review_stopped_call(stop_id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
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


-- ================================================================================================
-- Recording one effect
-- ================================================================================================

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
END $$;

-- The one implementation of recording. It returns its refusals as outcomes, because raising them
-- would abort the caller's transaction, and a savepoint for each call would overflow
-- PostgreSQL's cache of 64 subtransactions.
--
-- A client that validates first passes the kind's version that it used and any fault that it
-- found. A fault refuses a new effect, but a repeat of an older effect still gets its receipt.
-- A batch passes the effects that have answered its earlier calls as `matched`.
--
-- Each transaction pays to set up every expression that it reaches, so the usual way has few.
CREATE FUNCTION oncebox.try_call(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text, tenant text, matched int8multirange DEFAULT NULL
) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

-- The effect that stands for a key: the first under it, or what followed if that was refused. An event's
-- own effect comes before another event's further effect whose key is spelt the same.
CREATE FUNCTION oncebox.standing_effect(kind text, key text, tenant text) RETURNS bigint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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
        oncebox.try_call(kind, key, payload, run, run_at, NULL, NULL, NULL, tenant));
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

-- Records in the order of identity, so that two batches cannot deadlock, and answers in the order given.
-- A model's calls keep their own order within an event, since that bears on how they are judged.
CREATE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
LANGUAGE plpgsql AS $$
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
$$;

-- A refusal comes back as the only receipt, with `created` null. A plan lists the calls that it has
-- stopped among its effects, with `stopped`, so that the event remembers them.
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
        RAISE EXCEPTION '% was already recorded %.', refusal.kind,
            coalesce('for this key, with a different ' || nullif(array_to_string(refusal.differs, ', '), ''),
                     format('as effect %s, which this decision may repeat', refusal.id)) USING ERRCODE = 'unique_violation';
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
CREATE FUNCTION oncebox.end_as_reported(e oncebox.effect, r oncebox.report, said text, noted jsonb, sent jsonb)
RETURNS void LANGUAGE plpgsql AS $$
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

-- Of a tenant's reports that fit no effect, the newest 10,000 are kept, up to 16 MiB. One that is only
-- early finds its effect within moments, so the oldest are worth the least.
CREATE FUNCTION oncebox.drop_surplus_reports(of_tenant text) RETURNS void LANGUAGE sql AS $$
    DELETE FROM oncebox.report WHERE digest = ANY (ARRAY(
        SELECT digest FROM oncebox.report WHERE look_at = 'infinity' AND digest = ANY (ARRAY(
            SELECT digest FROM (
                SELECT digest, count(*) OVER newer AS place, sum(pg_column_size(result)) OVER newer AS bytes
                FROM oncebox.report WHERE tenant = of_tenant AND look_at = 'infinity'
                WINDOW newer AS (ORDER BY at DESC ROWS UNBOUNDED PRECEDING)) strays
            WHERE place >= 10000 OR bytes > 16 * 2 ^ 20)) FOR UPDATE SKIP LOCKED))
$$;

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

-- Whoever passes a report on may not know which values are secrets, so fields go by their names too.
CREATE FUNCTION oncebox.without_credentials(value jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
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
END $$;

CREATE FUNCTION oncebox.try_settle(
    kind text, reference text, outcome text, result jsonb, provider_key text, reason text, actor text,
    tenant text, occurred_at timestamptz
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
           outcome, oncebox.without_credentials(nullif(result, 'null')), nullif(reason, ''), oncebox.actor(actor),
           occurred_at
    INTO r.at, r.kind, r.tenant, r.reference, r.provider_key, r.outcome, r.result, r.reason, r.actor, r.occurred_at;
    r.digest := oncebox.digest(jsonb_build_array(kind, r.tenant, r.reference, r.provider_key, outcome));
    RETURN oncebox.apply_report(r, true);
END $$;

-- The answer is settled, duplicate, kept or flagged.
CREATE FUNCTION oncebox.settle(
    kind text, reference text, outcome text, result jsonb DEFAULT NULL, provider_key text DEFAULT NULL,
    reason text DEFAULT NULL, tenant text DEFAULT NULL, occurred_at timestamptz DEFAULT NULL
) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer constant oncebox.receipt :=
        oncebox.try_settle(kind, reference, outcome, result, provider_key, reason, NULL, tenant, occurred_at);
BEGIN
    IF answer.outcome NOT IN ('settled', 'duplicate', 'kept', 'flagged') THEN
        PERFORM oncebox.raise_refusal(answer);
    END IF;
    RETURN answer.outcome;
END $$;


-- ================================================================================================
-- Kinds that run in place
-- ================================================================================================

-- A duration such as 1h30m. It is null if the text is none, or is out of range.
CREATE FUNCTION oncebox.seconds_of(duration text) RETURNS double precision LANGUAGE sql IMMUTABLE AS $$
    SELECT total FROM (
        SELECT sum(part[1]::numeric * ('{"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}'::jsonb -> part[2])::numeric)
        FROM regexp_matches(duration, '([0-9]+(?:\.[0-9]+)?) *(ms|s|m|h|d)', 'g') part
        WHERE duration ~ '^ *([0-9]{1,12}(\.[0-9]{1,12})? *(ms|s|m|h|d) *)+$') parts (total)
    WHERE total > 0 AND total <= 3650 * 86400
$$;

-- The definition of a kind that runs in place. A guard's keys count only where the catalog is silent, and
-- `declared` lists those that do. Once the catalog has the kind, it alone can observe it or set each_call.
-- For a gateway's tool, `server` is the catalog's entry for its server. Its `kind` has keys for all its tools.
CREATE FUNCTION oncebox.with_declared(entry json, declared json, server json) RETURNS json LANGUAGE sql IMMUTABLE AS $$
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

-- Stores the kind's definition under this version of the catalog, from both of its sources.
CREATE FUNCTION oncebox.store_in_place(of_kind text, new_version integer) RETURNS void LANGUAGE plpgsql AS $$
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

-- A guard cannot declare a key that makes a dispatcher read a source or record another kind, since its
-- agent would then act with the dispatcher's secrets. Dispatchers check its rules before they apply them.
CREATE FUNCTION oncebox.declaration_problem(keys jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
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
$$;

-- Registers a guard's kind, or its new keys. The answer is a refusal, or else empty.
CREATE FUNCTION oncebox.try_declare(kind text, keys json, actor text) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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
END $$;


-- ================================================================================================
-- Attempts that callers make
-- ================================================================================================
-- An agent may hold only a grant, so these functions do for one effect what a dispatcher's claim and
-- settlement do for a batch. docs/guards.md describes them from the caller's side.

-- The lease that a caller names is its own only together with who it is.
CREATE FUNCTION oncebox.lease_of(actor text, lease text) RETURNS bytea LANGUAGE sql STABLE
RETURN oncebox.digest(jsonb_build_array(actor, lease));

CREATE FUNCTION oncebox.lease_id_of(lease bytea) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN ('x' || left(encode(lease, 'hex'), 15))::bit(60)::bigint;

-- With `local`, a commit would not wait for a synchronous standby, and a failover would forget it.
CREATE FUNCTION oncebox.commit_durably() RETURNS text LANGUAGE sql
RETURN CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
            THEN set_config('synchronous_commit', 'on', true) END;

-- Ends the attempt of a running effect, whose row is locked. Nobody retries it, so what may have acted
-- is in doubt, and what has not waits for its caller. An earlier doubt stays until a call is confirmed.
CREATE FUNCTION oncebox.end_attempt(e oncebox.effect, outcome text, actor text, said text) RETURNS text
LANGUAGE plpgsql AS $$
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

-- No dispatcher need be running, so each claim looks for callers that have died.
CREATE FUNCTION oncebox.doubt_lost_leases(c oncebox.call) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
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

-- Whether running an effect that is in doubt once more can do no harm. An upsert could write over a
-- later one, and after a failover a key may have been another call's.
CREATE FUNCTION oncebox.is_safe_to_repeat(e oncebox.effect) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT e.erased AND NOT EXISTS (
               SELECT FROM oncebox.history WHERE effect_id = e.id AND event IN ('rewound', 'cancelled', 'called_off', 'undone'))
       AND (v.definition ->> 'repeat' = 'upsert' AND NOT oncebox.has_later_write(i)
            OR e.doubt_since + v.remembered_for > clock_timestamp() + interval '1 minute')
    FROM oncebox.kind_version v, oncebox.intent i WHERE (v.kind, v.version, i.id) = (e.kind, e.catalog_version, e.id)
$$;

-- Makes the move that keeps an unsent effect from running now, if there is one, and returns whether it
-- may run. Its row is locked.
CREATE FUNCTION oncebox.screen(k oncebox.kind, e oncebox.effect, c oncebox.call, is_new boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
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

CREATE FUNCTION oncebox.server_of(declared json) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT definition FROM oncebox.mcp_server WHERE name = declared -> 'tool' ->> 'server'
$$;

-- Records a call of a kind that is only observed. Every call runs, so each is an effect of its own.
CREATE FUNCTION oncebox.observe(c oncebox.call, fault text) RETURNS oncebox.receipt LANGUAGE plpgsql SET jit = off AS $$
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

-- `next` is what the caller is to do:
--   run      It has won the attempt. With `payload`, that is what must be run, and not what it asked for.
--   wait     Ask again under the same lease, for up to `patience` seconds, or with none until that changes.
--   tell     Give the receipt to the model.
--   switch   Its mode does not fit `is_observed`, so nothing was recorded.
CREATE TYPE oncebox.claim AS (
    receipt oncebox.receipt, next text, patience double precision, is_observed boolean,
    attempt integer, provider_key text, payload jsonb
);

-- The effect's row is locked.
CREATE FUNCTION oncebox.start_attempt(c oncebox.call, e oncebox.effect, key text, lease bytea, seconds double precision)
RETURNS oncebox.effect LANGUAGE plpgsql AS $$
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

-- Records a guarded call and, if it may run, claims it, in one transaction. Asking again under the same
-- `lease` is not another call. One lease wins at most one attempt.
--
-- `mode` is claim, or ask for a caller that cannot run its tool yet, or observe for one that will run it
-- whatever the answer. `earlier` is a lease under which the caller has run this kind for this event
-- before. A database that lacks it has gone back in time.
CREATE FUNCTION oncebox.try_claim(
    kind text, key text, payload jsonb, run jsonb, actor text, checked_version integer, fault text, tenant text,
    lease text, seconds double precision, mode text, earlier text
) RETURNS oncebox.claim LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

-- Returns those of the caller's leases that it still holds.
CREATE FUNCTION oncebox.try_renew(leases text[], seconds double precision, actor text) RETURNS SETOF text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    WITH held AS (
        SELECT named, e.id FROM unnest(leases) named
        JOIN oncebox.guarded_call g ON g.lease = oncebox.lease_of(oncebox.actor(actor), named)
        JOIN oncebox.effect e ON e.id = g.effect_id AND e.lease_id = oncebox.lease_id_of(g.lease)
        ORDER BY e.id FOR NO KEY UPDATE OF e)
    UPDATE oncebox.effect e SET due_at = clock_timestamp() + make_interval(secs => least(greatest(seconds, 1), 3600))
    FROM held WHERE e.id = held.id RETURNING named
$$;

-- What an attempt says after it has lost its lease. The effect's row is locked.
CREATE FUNCTION oncebox.end_attempt_late(e oncebox.effect, number integer, outcome text, actor text, said text, late jsonb)
RETURNS text LANGUAGE plpgsql AS $$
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
END $$;

-- Stores how a caller's own attempt ended. A repeat changes nothing. The answer is a refusal, or else has
-- the effect's id and state. `call_id` is the call that may go on after a pause.
CREATE FUNCTION oncebox.try_end_attempt(
    lease text, outcome text, reason text, reply jsonb, result jsonb, call_id text, actor text
) RETURNS oncebox.receipt LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

-- The key for a gateway's call that came with none. It is that of an equal call whose answer has not
-- reached this caller, or within `seconds` that of its last write. Otherwise it is new. `repeat` says
-- which: unanswered, late (its ending is old news by now), window, or null.
CREATE FUNCTION oncebox.key_for_call(
    kind text, payload jsonb, caller text, seconds double precision, actor text, tenant text
) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

-- Cancels the effect that this caller recorded under this lease, unless an attempt has begun.
CREATE FUNCTION oncebox.call_off(lease text, actor text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM oncebox.take_back(own, 'called_off', NULL, oncebox.actor(actor)) FROM (
        SELECT e AS own FROM oncebox.guarded_call g JOIN oncebox.effect e ON e.id = g.effect_id
        WHERE g.lease = oncebox.lease_of(oncebox.actor(actor), call_off.lease) AND g.outcome = 'created'
          AND e.attempt = 0 AND e.state IN ('proposed', 'waiting', 'awaiting_approval', 'ready')
        FOR NO KEY UPDATE OF e) locked;
END $$;

-- Notes whether the answer to a keyless call has reached its caller. Only that caller knows the key.
CREATE FUNCTION oncebox.mark_answered(key text, is_answered boolean) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE oncebox.keyless_call SET is_answered = $2 WHERE call = substr($1, 6, 32) AND event_key = $1
$$;


-- ================================================================================================
-- Older releases
-- ================================================================================================

-- An older process must stop with a clear error. So the functions with which it starts, records and
-- claims say what to do.
CREATE FUNCTION oncebox.turn_away() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'This process is of an older release of Oncebox than the database. Upgrade it to 0.3 or later.'
        USING ERRCODE = 'feature_not_supported';
END $$;

CREATE FUNCTION oncebox.schema_revision() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'SELECT oncebox.turn_away()';

CREATE FUNCTION oncebox.try_record(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text, tenant text DEFAULT NULL
) RETURNS oncebox.receipt
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'SELECT oncebox.refusal(NULL, oncebox.turn_away())';

CREATE FUNCTION oncebox.may_claim(of_kind text, who text, last_beat bigint, effect bigint, number integer)
RETURNS boolean LANGUAGE sql AS 'SELECT oncebox.turn_away() IS NULL';

-- `oncebox grant` gives a role the functions that it needs.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;
