"""What the library needs of PostgreSQL: connections, the recording functions and the views."""
