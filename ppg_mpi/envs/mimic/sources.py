"""Finds the files that other files refer to: a robot's includes and meshes, and the clips in a list."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ppg_mpi.envs.mimic.files import read_bytes, read_table
from ppg_mpi.errors import InputError


class Listed(NamedTuple):
    """A clip in a list of clips, with its sampling weight."""

    path: str
    weight: float


def is_mjcf(path: str | None) -> bool:
    """Whether the path has the suffix of an MJCF file, MuJoCo's XML format."""
    return path is not None and Path(path).suffix.lower() in (".xml", ".mjcf")


def is_urdf(path: str | None) -> bool:
    """Whether the path has the suffix of a URDF file."""
    return path is not None and Path(path).suffix.lower() == ".urdf"


def is_robot_file(path: str | None) -> bool:
    """Whether the path names an MJCF or URDF file."""
    return is_mjcf(path) or is_urdf(path)


def packaged_file(name: str, urdf: str) -> str | None:
    """Resolve package://PACKAGE/PATH, if the URDF file is inside that package or beside it.

    Otherwise return None.
    """
    if not name.startswith("package://"):
        return None
    package, _, inside = name.removeprefix("package://").partition("/")
    places = (one / inside for folder in Path(urdf).absolute().parents for one in (folder / package, folder))
    return next(map(str, filter(os.path.isfile, places)), None)


def checksum_with_includes(path: str) -> str:
    """Return the SHA-256 of a file followed by every file that it refers to."""
    digest = hashlib.sha256(read_bytes(path))
    for other in _named_in(path):
        digest.update(Path(other).read_bytes())
    return digest.hexdigest()


def _named_in(path: str) -> list[str]:
    if is_robot_file(path):
        return _named_in_xml(path)
    return [clip.path for clip in listed_clips(path) if clip.path != path]


def clips_in(path: str, for_a_robot: bool) -> list[str]:
    """Return the clips in a folder and its subfolders, sorted by path.

    A path that is not a folder is one clip.
    """
    if not os.path.isdir(path):
        return [path]
    suffixes = (".csv", ".npz") if for_a_robot else (".txt", ".json")
    files = (one for one in sorted(Path(path).rglob("*")) if one.suffix.lower() in suffixes and one.is_file())
    # Skip hidden files and folders, since editors and operating systems leave hidden copies of files.
    found = [str(one) for one in files if not any(part[0] == "." for part in one.relative_to(path).parts)]
    if not found:
        raise InputError(
            f"The folder {path} has no {' or '.join(suffixes)} file. Check the path. ppg-mpi motion convert "
            "makes a clip from BVH."
        )
    return found


def listed_clips(path: str) -> list[Listed]:
    """Return the clips that a DeepMimic file of weighted clips lists. Any other file is a single clip."""
    if path.lower().endswith(".npz") or not re.search(rb'"motions"\s*:', read_bytes(path), re.IGNORECASE):
        return [Listed(path, 1)]
    clips = []
    for entry in read_table(path).with_keys(["Motions"]).tables("Motions"):
        entry = entry.with_keys(["File", "Weight"])
        name = os.path.expanduser(str(entry.get("File")))
        # Clip paths in DeepMimic's lists are relative to the current folder. Also try the folders above the
        # list file, so that a run works from any folder.
        places = (folder / name for folder in (Path.cwd(), *Path(path).absolute().parents))
        if not (found := next(filter(os.path.isfile, places), None)):
            raise InputError(
                f"{entry.where}: there is no file {name}, from the current folder or from those that hold "
                "the list. Correct the path."
            )
        clips.append(Listed(str(found), entry.number("Weight", 1, at_least=0)))
    if not any(clip.weight for clip in clips):
        raise InputError(f"{path} gives every clip a Weight of 0. Give at least one a positive Weight.")
    return [clip for clip in clips if clip.weight]


def _named_in_xml(path: str) -> list[str]:
    """Return the existing files that an MJCF or URDF file refers to. MuJoCo reports any missing ones later.

    This uses regular expressions, because MuJoCo reads files that a strict XML parser refuses.
    """
    documents = [Path(path).resolve()]
    names = []
    folders = [""]
    # `documents` grows during the loop, as each XML file's <include> files are appended.
    for document in documents:
        text = re.sub(r"(?s)<!--.*?-->", "", read_bytes(str(document)).decode(errors="replace"))
        for key, _, value in re.findall(r"""\b(file|filename|meshdir|assetdir)\s*=\s*(["'])(.*?)\2""", text):
            if key == "filename":
                names.append(packaged_file(value, path) or value)
            elif key != "file":
                folders.append(value)
            elif not is_mjcf(value):
                names.append(value)
            else:
                places = ((one.parent / value).resolve() for one in (documents[0], document))
                if (found := next(filter(os.path.isfile, places), None)) and found not in documents:
                    documents.append(found)
    assets = (one.parent / folder / name for name in names for one in documents for folder in folders)
    return list(
        dict.fromkeys(os.path.normpath(one) for one in (*documents[1:], *assets) if os.path.isfile(one))
    )
