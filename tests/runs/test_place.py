"""Which folder a run gets."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from stoker import ConfigError
from stoker.runs.identity import Identity
from stoker.runs.metric_log import read_rows
from stoker.runs.names import find_run
from stoker.runs.place import Place


def claim(place, setting, seed=0):
    parts = {"lr": str(setting), "seed": str(seed)}
    first = {"status": "running", "identity": parts, "member": place.member}
    with place.claim(Identity(parts), first, restart=False) as choice:
        return choice.folder.path


def test_versions_are_counted_by_number_and_found_again():
    place = Place(Path("run[1]"))
    Path("run[1]@old").mkdir()
    folders = [claim(place, setting) for setting in range(12)]
    assert folders == [Path("run[1]"), *(Path(f"run[1]@{n}") for n in range(2, 13))]
    assert [claim(place, setting) for setting in range(12)] == folders
    assert place.newest().path == Path("run[1]@12")


def test_jobs_that_start_together_never_mix_their_settings():
    jobs = [(setting, seed) for setting in range(3) for seed in range(4)]
    together = Barrier(len(jobs))

    def start(job):
        together.wait()
        return claim(Place(Path("base"), f"seed{job[1]}"), *job)

    with ThreadPoolExecutor(len(jobs)) as pool:
        folders = list(pool.map(start, jobs))
    assert len(set(folders)) == len(jobs)
    homes = {
        (setting, folder.parent.name) for (setting, _), folder in zip(jobs, folders, strict=True)
    }
    assert sorted(name for _, name in homes) == ["base", "base@2", "base@3"]


def test_a_run_is_found_by_any_path_that_names_it_alone():
    run = claim(Place(Path("runs/group/base"), "seed0"), 0)
    for name in (run, "runs/group", "group/base", "group/base/seed0"):
        assert find_run(name, Path("runs")).path == run
    claim(Place(Path("runs/group/base"), "seed1"), 0, 1)
    with pytest.raises(ConfigError, match=r"holds 2 runs.*seed0, seed1"):
        find_run("group/base", Path("runs"))
    with pytest.raises(ConfigError, match="not a run folder"):
        find_run("other", Path("runs"))


def test_a_row_that_a_kill_cut_short_is_passed_over():
    Path("metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"st')
    assert read_rows(Path("metrics.jsonl")) == [{"step": 1}, {"step": 2}]
