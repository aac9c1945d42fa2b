"""A folder of data counts by the content and names of its files."""

from pathlib import Path

from stoker.identity.identify import digest_content


def test_linked_folders_count_and_hidden_files_and_runs_do_not():
    for name in ("data/a/one", "elsewhere/two", "data/.hidden", "data/runs/x/run.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("1")
    Path("data/b").symlink_to("../elsewhere")
    Path("data/a/loop").symlink_to("..")
    digests = [digest_content(Path("data"))]
    for name in ("data/.hidden", "data/runs/x/log.txt", "elsewhere/two"):
        Path(name).write_text("2")
        digests.append(digest_content(Path("data")))
    Path("data/a").rename("data/c")
    assert digests[0] == digests[1] == digests[2] != digests[3] != digest_content(Path("data"))
