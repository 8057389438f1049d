"""The folders of each release, of which a file that several have is stored once.

`copies.json` gives, for each file that is left out, the stored file that has its bytes.
"""

import hashlib
import json
import shutil
from pathlib import Path

HERE = Path(__file__).resolve().parent
COPIES, CHECKSUMS = HERE / "copies.json", HERE / "checksums.json"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def restore(release, destination):
    """Put a release's folders together in `destination`, as that release wrote them."""
    shutil.copytree(HERE / release, destination)
    for copy, original in json.loads(COPIES.read_text()).items():
        if copy.startswith(f"{release}/"):
            path = destination / Path(copy).relative_to(release)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(HERE / original, path)
    return destination


def checksum(folder):
    digest = hashlib.sha256()
    for path in files_in(folder):
        digest.update(path.relative_to(folder).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def add(release):
    """Record a new release's checksum, and delete those of its files that are stored already."""
    copies, checksums = json.loads(COPIES.read_text()), json.loads(CHECKSUMS.read_text())
    stored = {path.read_bytes(): path for name in ("frozen", *checksums) for path in files_in(HERE / name)}
    checksums[release] = checksum(HERE / release)
    for path in files_in(HERE / release):
        if (original := stored.setdefault(path.read_bytes(), path)) != path:
            copies[path.relative_to(HERE).as_posix()] = original.relative_to(HERE).as_posix()
            path.unlink()
    COPIES.write_text(json.dumps(copies, indent=2) + "\n")
    CHECKSUMS.write_text(json.dumps(checksums, indent=2) + "\n")
