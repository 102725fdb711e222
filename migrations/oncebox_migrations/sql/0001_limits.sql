-- Each *_problem function returns the sentence that refuses its input, or null.

CREATE FUNCTION oncebox.name_problem(what text, value text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN value IS NULL OR btrim(value, E' \t\r\n') = ''
        THEN format('The %s is empty. Give 1 to 255 characters.', what)
    WHEN length(value) > 255
        THEN format('The %s has %s characters; the limit is 255. Use a shorter one.',
                    what, length(value))
END;

CREATE FUNCTION oncebox.json_problem(what text, value jsonb, limit_kib integer) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    limit_bytes constant integer := limit_kib * 1024;
    printed text;
BEGIN
    IF jsonb_typeof(value) IS DISTINCT FROM 'object' THEN
        RETURN format('The %s must be a JSON object, not %s.',
                      what, coalesce(jsonb_typeof(value), 'null'));
    END IF;
    IF value @? 'strict $.**{32} ? (@.type() == "object" || @.type() == "array")' THEN
        RETURN format('The %s is nested more than 32 levels deep. Flatten it.', what);
    END IF;
    IF value @? 'strict $.** ? (@.type() == "number"
            && (@.abs() > 1.7976931348623157e308 || @ != 0 && @.abs() < 5e-324))' THEN
        RETURN format('The %s has a number beyond the range of a double. Send it as a string.', what);
    END IF;
    printed := value::text;
    IF octet_length(printed) BETWEEN limit_bytes AND 2 * limit_bytes THEN
        -- The limit is on compact JSON, and PostgreSQL prints a space after each separator.
        printed := regexp_replace(printed, '("(?:[^"\\]|\\.)*")| ', '\1', 'g');
    END IF;
    IF octet_length(printed) > limit_bytes THEN
        RETURN format('The %s is larger than %s KiB. Store the bulk elsewhere and send a reference.',
                      what, limit_kib);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION oncebox.run_problem(run jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    types constant jsonb := '{"id": ["string"], "step": ["string", "number"],
        "workflow": ["string"], "tools_used": ["array"], "recommendations": ["array"],
        "cost": ["number"], "traceparent": ["string"]}';
    problem text := oncebox.json_problem('run', run, 64);
    field record;
BEGIN
    IF problem IS NOT NULL THEN
        RETURN problem;
    END IF;
    FOR field IN SELECT * FROM jsonb_each(run) LOOP
        IF NOT types ? field.key THEN
            RETURN format('The run has no field %s. Its fields are id, step, workflow, tools_used, '
                          'recommendations, cost and traceparent.', to_json(left(field.key, 80)));
        ELSIF field.value <> 'null' AND NOT types -> field.key ? jsonb_typeof(field.value) THEN
            RETURN format('run.%s must be a JSON %s, not %s.',
                          field.key, types -> field.key ->> 0, jsonb_typeof(field.value));
        END IF;
    END LOOP;
    IF run @? 'strict $.tools_used[*] ? (@.type() != "string")' THEN
        RETURN 'run.tools_used must be a list of tool names.';
    END IF;
    IF run @? 'strict $.recommendations[*] ? (@.type() != "object" || exists(@.keyvalue() ? (
            !(@.key == "source" && @.value.type() == "string"
              || @.key == "action" && @.value.type() == "string"
              || @.key == "confidence" && @.value.type() == "number"
              || @.key == "evidence"))))' THEN
        RETURN 'Each of run.recommendations must be an object with source and action (strings), '
               'confidence (a number) and evidence, and no other field.';
    END IF;
    IF run ->> 'id' IS NOT NULL THEN
        RETURN oncebox.name_problem('run id', run ->> 'id');
    END IF;
    RETURN NULL;
END $$;
