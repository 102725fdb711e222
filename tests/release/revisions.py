import hashlib

from tests.support.paths import ROOT


def revision_digests():
    """A line for each file of each revision, as `sha256sum` prints it."""
    folder = ROOT / "migrations/oncebox_migrations"
    for path in sorted([*folder.glob("sql/*.sql"), *folder.glob("versions/*.py")]):
        yield f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(ROOT)}"
