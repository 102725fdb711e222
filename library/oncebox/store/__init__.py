"""All of Oncebox's SQL. Each function takes a `Db` and runs in its caller's transaction."""
