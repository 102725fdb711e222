-- A token bucket: how many calls could start at the moment `at`.
CREATE TABLE oncebox.rate (
    name   text PRIMARY KEY,
    tokens double precision NOT NULL,
    at     timestamptz NOT NULL
) WITH (fillfactor = 10);

-- A row stays until its event has nothing running or in doubt, and its reversals are recorded.
CREATE TABLE oncebox.undo (
    event_key text COLLATE "C" PRIMARY KEY,
    actor     text NOT NULL,
    reason    text
);
