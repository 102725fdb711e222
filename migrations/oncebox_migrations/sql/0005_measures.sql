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

ALTER TABLE oncebox.run_note ADD is_counted boolean NOT NULL DEFAULT false;
CREATE INDEX run_note_uncounted ON oncebox.run_note (id) WHERE NOT is_counted;

-- For each kind, the ${...} references that the dispatcher cannot read.
ALTER TABLE oncebox.dispatcher ADD lacks jsonb NOT NULL DEFAULT '{}', ADD version text;
