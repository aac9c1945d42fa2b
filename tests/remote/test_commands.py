"""Each command on a machine that has never seen the runs, against the same on a local folder."""

import json
from pathlib import Path

import object_store
import pytest
from support import cli, logged, mlp, regression, weights_bytes, write_config

import stoker
from stoker.errors import ConfigError, StorageError


def said(*words):
    done = cli(*words)
    assert done.exit_code == 0, done.stderr
    return done


def manifest_of(store):
    (key,) = (key for key in store.objects() if "/manifest-" in key)
    return key, json.loads(store.read(key))


def test_a_new_machine_lists_tags_predicts_and_reuses(store):
    config, there = write_config(), ["--runs", store.url]
    said("train", config)
    assert f"--runs {store.url}" in said("train", config, *there).stderr
    said("tag", "houses/base", "good", *there)

    store.new_machine()
    (run,), (local,) = (json.loads(said("list", "--json", *r).stdout)["runs"] for r in (there, []))
    assert (run["status"], run["tags"], run["metrics"]) == ("finished", ["good"], local["metrics"])
    said("compare", "houses", *there)
    assert not store.mirrored("model.safetensors")
    predict = ["predict", "houses/base", "houses.csv"]
    assert said(*predict, *there).stdout == said(*predict).stdout
    assert "Reusing" in said("train", config, *there).stderr
    assert not store.mirrored("state.safetensors")
    last = [*predict, "--checkpoint", "last"]
    assert said(*last, *there).stdout == said(*last).stdout

    key, manifest = manifest_of(store)
    assert len(store.objects()) == len(manifest["files"]) + 2  # and the tags: nothing is left over
    texts = [*map(store.read, store.objects())]
    texts += [file.read_bytes() for file in store.mirrored("*") if file.is_file()]
    secrets = (object_store.KEY.encode(), object_store.SECRET.encode())
    assert not any(secret in text for text in texts for secret in secrets)

    assert "cluster needs a folder" in cli("train", config, "cluster=ray", *there).stderr
    for key in store.objects():
        store.delete(key)
    assert json.loads(said("list", "--json", *there).stdout)["runs"] == []
    assert not store.mirrored("tags.json")


@pytest.mark.slow
def test_clean_removes_what_it_would_in_a_folder(store):
    def cleaned(runs, *words):
        store.new_machine()
        found = json.loads(said("clean", *words, "--yes", "--json", "--runs", runs).stdout)["runs"]
        return [
            (each["name"], each["whole"], len(each["files"]), each["removed"]) for each in found
        ]

    config = write_config(checkpoint={"every": "1 epochs", "keep": "all"}, epochs=3)
    for runs in ("runs", store.url):
        stoker.train(config, runs=runs)
        said("tag", "houses/base", "old", "--runs", runs)
    assert cleaned("runs") == cleaned(store.url) == [("houses/base/seed0", False, 4, True)]
    assert len(store.mirrored("state.safetensors")) == 1  # what went was never downloaded
    assert len(store.objects()) == len(manifest_of(store)[1]["files"]) + 2
    longer = [stoker.resume("houses/base", ["epochs=4"], runs=r) for r in ("runs", store.url)]
    assert weights_bytes(longer[0].directory) == weights_bytes(longer[1].directory)
    for words in ("--superseded", "--all-checkpoints"):
        assert cleaned(store.url, words) == cleaned("runs", words) != []
    (left,) = (key for key in store.objects() if "/base/" in key)
    assert json.loads(store.read(left))["files"] == {}
    store.new_machine()
    predict = ["predict", "houses/base", "houses.csv"]
    assert said(*predict, "--runs", store.url).stdout == said(*predict).stdout


def test_a_manifest_cannot_lead_out_of_the_mirror(store):
    entry = {"upload": "1-ab", "size": 1, "digest": ""}
    outside = [
        {name: entry} for name in ("../up", str(Path("up").absolute()), "a/../../up", ".lock")
    ]
    for number, files in enumerate([*outside, {"up": entry | {"upload": "../1-ab"}}]):
        manifest = {"format": 1, "files": files, "token": "t", "owner": "", "seconds": 0}
        store.write(f"team/runs/{number}/.stoker/1-ab", b"x")
        store.write(f"team/runs/{number}/.stoker/manifest-{1:012d}.json", json.dumps(manifest))
    assert said("list", "--runs", store.url).stderr.count("names a file outside the run") == 5
    assert not store.mirrored("up")
    assert not Path("up").exists()


def test_an_address_that_cannot_be_served_says_why(store, monkeypatch):
    assert "there is no bucket s3://absent" in cli("list", "--runs", "s3://absent/runs").stderr
    with pytest.raises(ConfigError, match="needs a name"):
        stoker.Trainer(mlp(), directory=f"s3://{store.name}")
    slips = {"AWS_ENDPOINT_URL": f"127.0.0.1:{store.proxy.port}", "AWS_SESSION_TOKEN": "hunter2\r"}
    for name, value in slips.items():
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match=name) as caught:
            patch.setenv(name, value)
            stoker.load("houses", runs=store.url)
        assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("STOKER_PATIENCE", "0.01")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@127.0.0.1:{store.proxy.port}")
    store.proxy.share = 1
    with pytest.raises(StorageError, match="cannot be reached") as caught:
        stoker.train(write_config(), runs=store.url)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.slow
def test_a_trainer_is_forked_and_reused_on_new_machines(store):
    def fit(directory):
        trainer = stoker.Trainer(mlp(), directory=directory, epochs=2, verbose=0)
        return trainer, trainer.fit(regression(), 0.25)

    (trainer, _), url = fit("local"), f"{store.url}/mine"
    longer = trainer.resume(epochs=3)
    fit(url)
    store.new_machine()
    trainer, again = fit(url)
    assert again.reused
    assert weights_bytes(trainer.resume(epochs=3).directory) == weights_bytes(longer.directory)
    store.new_machine()
    assert "mine@2" in said("list", "--runs", f"s3://{store.name}").stdout


@pytest.mark.slow
def test_resume_and_named_weights_find_their_files(store):
    config = write_config()
    for runs in ("runs", store.url):
        stoker.train(config, runs=runs)
    for command in (
        lambda runs: stoker.train(config, ["weights=houses/base", "name=tuned"], runs=runs)[0],
        lambda runs: stoker.resume("houses/base", ["epochs=3"], runs=runs),
    ):
        store.new_machine()
        remote, local = command(store.url).directory, command("runs").directory
        assert (weights_bytes(remote), logged(remote)) == (weights_bytes(local), logged(local))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"seeds": 2, "folds": 2},
        {"seeds": 2, "jobs": 2, "sweep": {"optimizer.lr": [0.01, 0.02]}},
        {"sweep": {"draws": 4, "prune": "halving", "optimizer.lr": {"min": 0.001, "max": 0.1}}},
    ],
    ids=["folds", "jobs", "search"],
)
def test_many_runs_come_out_as_in_a_folder(store, settings):
    def files(root):
        names = ("oof.csv", "search.json", "valid.csv", "test.csv")
        return {p.relative_to(root): p.read_bytes() for name in names for p in root.rglob(name)}

    config, there = write_config(**settings), ["--runs", store.url]
    said("train", config)
    said("train", config, *there)
    store.new_machine()
    said("report", "houses", "-o", "page.html", *there)
    assert files(store.mirrored("runs")[0]) == files(Path("runs"))
    predict = ["predict", "houses", "houses.csv", "--best"]
    assert said(*predict, *there).stdout == said(*predict).stdout
    before = {key for key in store.objects() if ".stoker" in key}
    store.new_machine()
    said("train", config, *there)
    assert {key for key in store.objects() if ".stoker" in key} == before
