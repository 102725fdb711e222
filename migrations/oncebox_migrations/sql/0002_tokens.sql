-- A token is 256 random bits, so a plain SHA-256 digest cannot be reversed by guessing.
CREATE TABLE oncebox.token (
    digest     text PRIMARY KEY,
    name       text NOT NULL,
    roles      text[] NOT NULL CHECK (roles <> '{}' AND roles <@ '{agent,approver,operator,viewer}'),
    -- Null means every kind.
    kinds      text[],
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    created_by text NOT NULL,
    expires_at timestamptz,
    revoked_at timestamptz
);
CREATE UNIQUE INDEX token_name_in_use ON oncebox.token (name) WHERE revoked_at IS NULL;
