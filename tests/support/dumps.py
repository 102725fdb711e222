import re
import subprocess

from oncebox_service.postgres import find_programs


def dump(url, *options):
    """Plain SQL with no psql commands in it, so that any driver and any later server can run it."""
    program = find_programs() / "pg_dump"
    text = subprocess.check_output([program, "--inserts", "--no-owner", *options, url], text=True)
    return re.sub(r"^(\\(un)?restrict |SET transaction_timeout|--( |$)).*\n+", "", text, flags=re.M)
