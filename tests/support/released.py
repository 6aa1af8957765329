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
    """The keys of formats 1 and 2 that today's format does not share."""
    shared = "state log leases lease-ends open spent idle overrides override_ends paused paused_scopes openings"
    shared += " callers reserved ticket last-write beat reply running"
    names = [key.decode() for key in server.client.keys("{dramatiq-guards}:v[12]:*")]
    return [name for name in names if name.split(":")[2] not in shared.split()]
