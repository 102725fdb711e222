"""A copy of a cluster that takes its place, as a lagging replica does in a failover."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from oncebox_service.postgres.cluster import Cluster
from oncebox_service.postgres.programs import find_programs


@contextmanager
def lagging_copy(cluster):
    """A folder with the cluster as it is now. Started later, it has lost all that came since."""
    with (cluster.folder / "data/pg_hba.conf").open("a") as rules:
        rules.write("host replication all 127.0.0.1/32 scram-sha-256\n")
    with psycopg.connect(cluster.url) as connection:
        connection.execute("SELECT pg_reload_conf()")
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        command = [find_programs() / "pg_basebackup", "-d", cluster.url, "-D", data]
        subprocess.run([*command, "--checkpoint=fast", "--no-sync"], check=True)
        owner = (cluster.folder / "data").stat()
        for path in (data, *data.rglob("*")):
            os.chown(path, owner.st_uid, owner.st_gid)
        shutil.copy(cluster.folder / "url", name)
        yield Cluster(Path(name), {"fsync": "off"})
