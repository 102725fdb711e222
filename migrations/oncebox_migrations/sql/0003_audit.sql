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
    UNIQUE (run_id, digest)
);

-- Returns the sentence that refuses the note, or null.
CREATE FUNCTION oncebox.try_note(run_id text, note jsonb, actor text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    problem text := coalesce(
        oncebox.name_problem('run id', run_id), oncebox.json_problem('note', note, 64));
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
        INSERT INTO oncebox.run_note (run_id, actor, note, digest)
        VALUES (try_note.run_id, oncebox.actor(try_note.actor), try_note.note, oncebox.digest(note))
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN problem;
END $$;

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

REVOKE ALL ON FUNCTION oncebox.try_note FROM PUBLIC;
DO $$
DECLARE
    grantee regrole;
BEGIN
    FOR grantee IN SELECT DISTINCT role FROM oncebox.kind_grant JOIN pg_roles r ON r.oid = role LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION oncebox.try_note TO %s', grantee);
    END LOOP;
END $$;
