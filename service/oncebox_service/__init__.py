"""The command line, and all else that runs as a program."""
