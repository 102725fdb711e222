-- A browser that is signed in, by the digest of its cookie. With a token, it lasts no longer than
-- the token does. Otherwise an identity provider vouched for `actor`.
CREATE TABLE oncebox.session (
    digest       text PRIMARY KEY,
    expires_at   timestamptz NOT NULL,
    token_digest text REFERENCES oncebox.token,
    actor        text,
    roles        text[],
    CHECK ((token_digest IS NULL) = (actor IS NOT NULL AND roles IS NOT NULL))
);

-- For searches by kind and by time. Both only ever grow at their ends, so recording hardly pays.
-- The collation keeps the first from any query that does not ask for it. Without statistics, the
-- planner would take it in place of the key's index, and read a whole kind to find one event.
CREATE INDEX intent_by_kind ON oncebox.intent (kind COLLATE "C", id);
CREATE INDEX intent_by_time ON oncebox.intent (created_at) INCLUDE (id);
CREATE INDEX effect_possible_duplicates ON oncebox.effect (id) WHERE possible_duplicate;
CREATE INDEX effect_failures ON oncebox.effect (finished_at) WHERE state = 'failed';
