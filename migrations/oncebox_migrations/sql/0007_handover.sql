-- A call keeps the body that it began with, also while it waits for the next revision's lock. The
-- body of 0006 would fail after that wait. This one looks up what to run only once it has the lock.
DO $$
BEGIN
    EXECUTE replace(pg_get_functiondef('oncebox.try_record'::regproc),
                    'FUNCTION oncebox.try_record(', 'FUNCTION oncebox.retired_record_one(');
END $$;

REVOKE ALL ON FUNCTION oncebox.retired_record_one FROM PUBLIC;

CREATE OR REPLACE FUNCTION oncebox.try_record(
    kind text, key text, payload jsonb, run jsonb, run_at timestamptz,
    actor text, checked_version integer, fault text
) RETURNS oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    RETURN oncebox.retired_record_one(kind, key, payload, run, run_at, actor, checked_version, fault);
END $$;
