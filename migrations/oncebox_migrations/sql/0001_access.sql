-- A null kind means every kind.
CREATE TABLE oncebox.kind_grant (
    role regrole NOT NULL,
    kind text
);
CREATE UNIQUE INDEX kind_grant_once ON oncebox.kind_grant (role, coalesce(kind, ''));

-- Inside SECURITY DEFINER, current_user is the owner. This is the role that made the call.
CREATE FUNCTION oncebox.caller() RETURNS name LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

-- Only the owner's connections, such as the API's, may record in someone else's name.
CREATE FUNCTION oncebox.actor(claimed text) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN claimed IS NOT NULL AND pg_has_role(oncebox.caller(), current_user, 'USAGE') THEN claimed
    ELSE 'role:' || oncebox.caller()
END;

CREATE FUNCTION oncebox.may_use(kind text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_has_role(oncebox.caller(), current_user, 'USAGE') THEN
        RETURN true;
    END IF;
    RETURN EXISTS (
        SELECT FROM oncebox.kind_grant g
        WHERE (g.kind IS NULL OR g.kind = may_use.kind)
          AND pg_has_role(oncebox.caller(), g.role, 'USAGE')
    );
END $$;

CREATE FUNCTION oncebox.schema_revision() RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT version_num::text FROM oncebox.alembic_version';
