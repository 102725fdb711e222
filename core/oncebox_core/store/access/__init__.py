"""Who may do what: tokens, sessions and database roles."""
