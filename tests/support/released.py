"""Released versions of the package, from the repository's history."""

import io
import subprocess
import zipfile
from pathlib import Path

#: The commit that was released as 0.1.0, which stores format 1.
FORMAT_1 = "3b6c41b"
#: The commit that was released as 0.2.0, which stores format 2.
FORMAT_2 = "3b15812"


def unpack(commit, folder):
    """Returns a folder that has the package as it was."""
    command = ["git", "archive", "--format=zip", commit, "dramatiq_guards"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    zipfile.ZipFile(io.BytesIO(archive)).extractall(target := Path(folder, commit))
    return target


def old_keys(server):
    """The keys of formats 1 and 2 that today's format does not share, and those of the migration."""
    shared = "state log leases lease-ends open spent idle overrides override_ends notices paused paused_scopes openings"
    shared += " callers reserved last-write beat reply running"
    names = [key.decode().split(":", 1)[1] for key in server.client.keys("{dramatiq-guards}:v[12]:*")]
    old = [name for name in names if name.split(":")[1] not in shared.split() and name != "v2:ticket"]
    return old + server.client.keys("*:v3:shown*") + server.client.keys("*:v3:old-keys")
