"""media/: the text, images and histograms that callbacks log. Rows of the metric log name them."""

import re
import shutil
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from stoker.io.files import replacing, writing
from stoker.runs.folder import RunFolder

MEDIA_FILE = re.compile(r"media/[A-Za-z0-9_]*-[0-9]+-[0-9a-f]{16}\.(?:txt|png|json)")


def write_media(folder: RunFolder, name: str, step: int, suffix: str, content: bytes) -> str:
    """Gives the file's path within the folder. The digest keeps apart names that look alike."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[:60]
    file = f"media/{stem}-{step:09d}-{xxh3_64_hexdigest(name.encode() + content)}{suffix}"
    path = folder.path / file
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(content)
    return file


def media_files(folder: RunFolder) -> dict[str, Path]:
    """By their paths within the folder. A link is not one: it could name any file at all."""
    found = {f"media/{path.name}": path for path in folder.path.glob("media/*")}
    return {k: v for k, v in found.items() if MEDIA_FILE.fullmatch(k) and not v.is_symlink()}


def prune_media(folder: RunFolder) -> None:
    """Removes those that no row names."""
    if files := media_files(folder):
        for file in files.keys() - MEDIA_FILE.findall(folder.metrics.read_text("latin-1")):
            files[file].unlink()


def copy_media(source: RunFolder, target: RunFolder) -> None:
    for file, path in media_files(source).items():
        (target.path / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target.path / file)
