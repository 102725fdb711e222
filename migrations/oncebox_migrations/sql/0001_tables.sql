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
    FOREIGN KEY (name, version) REFERENCES oncebox.kind_version
);

-- Open while open_until is set. Past that moment, one call at a time probes the provider.
CREATE TABLE oncebox.breaker (
    name         text PRIMARY KEY,
    failures     integer NOT NULL DEFAULT 0,
    openings     integer NOT NULL DEFAULT 0,
    open_until   timestamptz,
    probe_effect bigint,
    probe_lease  bigint
);

CREATE TABLE oncebox.kind_history (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    kind   text NOT NULL REFERENCES oncebox.kind,
    at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    event  text NOT NULL,
    actor  text NOT NULL,
    reason text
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
    UNIQUE (idempotency_key, kind)
);
CREATE INDEX intent_by_transaction ON oncebox.intent (transaction_id);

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
            WHEN state = 'awaiting_approval' THEN finished_at IS NULL AND doubt_since IS NULL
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
CREATE INDEX effect_line ON oncebox.effect (subject, id)
    WHERE subject IS NOT NULL AND finished_at IS NULL;
CREATE UNIQUE INDEX effect_turn ON oncebox.effect (subject) WHERE has_turn AND finished_at IS NULL;
CREATE INDEX effect_kept ON oncebox.effect (kind, finished_at)
    WHERE finished_at IS NOT NULL AND NOT erased;
CREATE INDEX effect_exceptions ON oncebox.effect (state, id)
    WHERE state IN ('awaiting_approval', 'in_doubt', 'failed', 'rejected', 'cancelled');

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
    payload_digest bytea
);
CREATE INDEX history_by_effect ON oncebox.history (effect_id);
CREATE INDEX history_by_run ON oncebox.history (run_id) WHERE run_id IS NOT NULL;

CREATE TABLE oncebox.decision (
    key         text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    recorded_by text NOT NULL,
    run         jsonb,
    effect_ids  bigint[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (key, name)
);

-- A sign of life, for people to read. No lease depends on it.
CREATE TABLE oncebox.dispatcher (
    name    text PRIMARY KEY,
    kinds   text[] NOT NULL,
    seen_at timestamptz NOT NULL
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
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON oncebox.kind_history
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();
CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.intent
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();
CREATE TRIGGER keep_identity BEFORE DELETE OR TRUNCATE ON oncebox.effect
    FOR EACH STATEMENT EXECUTE FUNCTION oncebox.refuse_change();
