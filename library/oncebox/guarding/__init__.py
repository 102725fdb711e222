"""Run a tool in its caller's process, once its caller has won the attempt."""
