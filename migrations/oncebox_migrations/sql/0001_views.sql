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
           WHEN k.paused_by IS NOT NULL
               THEN format('The kind %s is paused by %s%s.', k.name, k.paused_by,
                           ': ' || rtrim(k.pause_reason, '.'))
           WHEN e.state = 'proposed' AND i.run_at > clock_timestamp()
               THEN to_char(i.run_at AT TIME ZONE 'UTC', '"Scheduled for "YYYY-MM-DD HH24:MI:SS" UTC."')
           WHEN e.state <> 'waiting'
               AND (SELECT open_until IS NOT NULL FROM oncebox.breaker WHERE name = k.breaker)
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
       e.correctable AND i.replacements < 5 AS correctable
FROM oncebox.effect e
JOIN oncebox.intent i ON i.id = e.id
JOIN oncebox.kind k ON k.name = e.kind;

CREATE VIEW oncebox.effects WITH (security_barrier) AS
SELECT * FROM oncebox.effect_detail
WHERE kind = ANY (ARRAY(
    SELECT name FROM oncebox.kind
    WHERE has_table_privilege('oncebox.effect'::regclass, 'SELECT') OR oncebox.may_use(name)
));

-- What an agent needs to know of a kind. Where and how it is sent stays out.
CREATE VIEW oncebox.kinds WITH (security_barrier) AS
SELECT k.name,
       k.version,
       v.definition ->> 'description' AS description,
       v.definition -> 'schema' AS schema,
       ARRAY(SELECT json_array_elements_text(v.definition -> 'bound')) AS bound,
       k.one_per,
       k.may_differ,
       k.paused_by IS NOT NULL AS paused
FROM oncebox.kind k
JOIN oncebox.kind_version v ON (v.kind, v.version) = (k.name, k.version)
WHERE NOT k.removed AND oncebox.may_use(k.name);
