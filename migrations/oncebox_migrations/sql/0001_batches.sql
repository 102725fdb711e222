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

-- Records in the order of identity, so that two batches cannot deadlock,
-- and answers in the order given.
CREATE FUNCTION oncebox.record_sorted(effects jsonb, actor text) RETURNS oncebox.receipt[]
LANGUAGE plpgsql AS $$
DECLARE
    receipts oncebox.receipt[] := array_fill(NULL::oncebox.receipt, ARRAY[jsonb_array_length(effects)]);
    next record;
BEGIN
    LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE;
    FOR next IN
        SELECT item, place
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
        LEFT JOIN oncebox.kind k ON k.name = item ->> 'kind'
        ORDER BY oncebox.effect_key(item ->> 'key', coalesce(k.one_per, '{}'), item -> 'payload')
                     COLLATE "C",
                 k.name COLLATE "C", place
    LOOP
        receipts[next.place] := oncebox.try_record(
            next.item ->> 'kind', next.item ->> 'key', next.item -> 'payload', next.item -> 'run',
            (next.item ->> 'run_at')::timestamptz, actor,
            (next.item ->> 'checked_version')::integer, next.item ->> 'fault');
    END LOOP;
    RETURN receipts;
END $$;

CREATE FUNCTION oncebox.record_many(effects jsonb) RETURNS SETOF oncebox.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    problem text := oncebox.batch_problem(effects, '{kind,key,payload,run,run_at}');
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
        effects, '{kind,key,payload,run,run_at,checked_version,fault}');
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
        PERFORM oncebox.note_repeat(receipt.id, 'conflict', oncebox.actor(actor),
                                    nullif(item -> 'run', 'null'), receipt.differs, item -> 'payload');
        IF NOT EXISTS (SELECT FROM oncebox.intent WHERE id = receipt.id) THEN
            receipt := oncebox.refusal('invalid', format(
                'This call holds %s twice for one key, with a different %s. Keep one of them.',
                receipt.kind, array_to_string(receipt.differs, ', ')), receipt.kind);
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
CREATE FUNCTION oncebox.decision(key text, name text DEFAULT 'default')
RETURNS SETOF oncebox.decision_receipt ROWS 1
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT d.key, d.name, false, d.created_at,
           CASE WHEN cardinality(mine.effects) = greatest(1, cardinality(d.effect_ids))
                     OR oncebox.may_use('') THEN d.run END,
           mine.effects
    FROM oncebox.decision d, LATERAL (SELECT ARRAY(
        SELECT oncebox.receipt_for(e.id, 'duplicate')
        FROM unnest(d.effect_ids) WITH ORDINALITY AS listed (id, place)
        JOIN oncebox.effect e USING (id)
        WHERE oncebox.may_use(e.kind)
        ORDER BY place
    ) AS effects) mine
    WHERE d.key = $1 AND d.name = $2
$$;

-- A refusal comes back as the only receipt, with `created` null.
CREATE FUNCTION oncebox.try_decide(key text, name text, effects jsonb, run jsonb, actor text)
RETURNS oncebox.decision_receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    answer oncebox.decision_receipt;
    problem text;
BEGIN
    run := nullif(run, 'null');
    problem := coalesce(
        oncebox.name_problem('key', key),
        oncebox.name_problem('decision''s name', name),
        oncebox.batch_problem(effects, '{kind,payload,run_at,checked_version,fault}'),
        CASE WHEN run IS NOT NULL THEN oncebox.run_problem(run) END);
    IF problem IS NOT NULL THEN
        answer.effects := ARRAY[oncebox.refusal('invalid', problem)];
        RETURN answer;
    END IF;

    INSERT INTO oncebox.decision AS d (key, name, recorded_by, run)
    VALUES (key, name, oncebox.actor(actor), run)
    ON CONFLICT ON CONSTRAINT decision_pkey DO NOTHING
    RETURNING d.key, d.name, true, d.created_at, d.run, NULL INTO answer;
    IF NOT FOUND THEN
        SELECT * INTO answer FROM oncebox.decision(key, name);
        IF cardinality(answer.effects) < (
            SELECT cardinality(d.effect_ids) FROM oncebox.decision d WHERE d.key = key AND d.name = name
        ) THEN
            answer.created := NULL;
            answer.effects := ARRAY[oncebox.refusal('forbidden',
                'Another agent has a decision of that key and name. Give yours its own name.')];
            RETURN answer;
        END IF;
        PERFORM oncebox.note_repeat(e.id, 'duplicate', oncebox.actor(actor), run)
        FROM unnest(answer.effects) e;
        RETURN answer;
    END IF;

    answer.effects := oncebox.try_record_all((
        SELECT coalesce(jsonb_agg(item || jsonb_build_object('key', key, 'run', run) ORDER BY place), '[]')
        FROM jsonb_array_elements(effects) WITH ORDINALITY AS listed (item, place)
    ), actor);
    IF (answer.effects[1]).outcome NOT IN ('created', 'duplicate', 'replaced') THEN
        DELETE FROM oncebox.decision d WHERE d.key = key AND d.name = name;
        answer.created := NULL;
    ELSE
        UPDATE oncebox.decision d
        SET effect_ids = ARRAY(
            SELECT e.id FROM unnest(answer.effects) WITH ORDINALITY e
            GROUP BY e.id ORDER BY min(e.ordinality))
        WHERE d.key = key AND d.name = name;
    END IF;
    RETURN answer;
END $$;

CREATE FUNCTION oncebox.decide(
    key text, effects jsonb, name text DEFAULT 'default', run jsonb DEFAULT NULL
) RETURNS SETOF oncebox.decision_receipt ROWS 1
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer oncebox.decision_receipt := oncebox.try_decide(key, name, effects, run, NULL);
    refusal oncebox.receipt := answer.effects[1];
BEGIN
    IF answer.created IS NULL THEN
        PERFORM oncebox.raise_refusal(refusal);
        RAISE EXCEPTION '% was already recorded for this key, with a different %.',
            refusal.kind, array_to_string(refusal.differs, ', ') USING ERRCODE = 'unique_violation';
    END IF;
    RETURN NEXT answer;
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA oncebox FROM PUBLIC;
