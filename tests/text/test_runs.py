import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from ruamel.yaml import YAML
from stopping import Stopper, assert_same_runs, interrupt, stops_anywhere, training
from support import cli, record
from tiny_text import reviews, save_checkpoint

import stoker
from stoker.errors import ConfigError, DataError

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXTS = ["rare rain today", "the soup", "", "a very very very good goal of it"]


def probabilities(result, data=TEXTS):
    return stoker.load(result.directory).predict(data, "probabilities")


def held_out(result, split="valid"):
    (file,) = Path(result.directory, "predictions").glob(f"{split}.*")
    return pd.read_parquet(file) if file.suffix == ".parquet" else pd.read_csv(file)


def test_it_learns_and_predicts_on_its_own(train, device):
    save_checkpoint("model", initializer_range=0.1, num_hidden_layers=1, **NO_DROPOUT)
    reviews(160).to_csv("reviews.csv", index=False)
    result = train({"optimizer.lr": 0.01}, model="model", epochs=8, device=device)
    shutil.rmtree("model")
    Path("reviews.csv").unlink()
    new = reviews(30, seed=1)
    assert (stoker.load(result.directory).predict(new)["prediction"] == new["topic"]).mean() > 0.8


@pytest.mark.parametrize("more", [{}, {"micro_batch": 5}, {"devices": 2}])
def test_training_is_the_plain_loop_on_padded_batches(train, more):
    folder = save_checkpoint("model", labels=["food", "sport", "weather"], **NO_DROPOUT)
    settings = {"optimizer": {"type": "sgd", "lr": 0.1}, "schedule": None, "clip_norm": None}
    settings["loss"] = "cross_entropy"
    result = train({"data.valid": None}, model=folder, shuffle=False, **settings, **more)

    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, table = transformers.AutoTokenizer.from_pretrained(folder), reviews()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for start in range(0, 48, 12):
        inputs = tokenizer(
            list(table["text"][start : start + 12]), padding=True, return_tensors="pt"
        )
        optimizer.zero_grad()
        plain(**inputs, labels=torch.arange(12) % 3).loss.backward()
        optimizer.step()
    expected = plain(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1)
    np.testing.assert_allclose(probabilities(result), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("more", [{}, {"lora": 2, "micro_batch": 5}])
def test_it_stops_anywhere(config, more):
    stops_anywhere(training(config, {"batch_size": 9, **more}))


def test_a_checkpoint_s_own_classes_bind_by_name(train):
    folder = save_checkpoint("model", labels=["weather", "food", "sport"])
    result = train({"optimizer.lr": 0.0}, model=folder)
    answers = transformers.pipeline("text-classification", folder, top_k=None)(TEXTS)
    expected = [
        [each["score"] for each in sorted(row, key=lambda x: x["label"])] for row in answers
    ]
    np.testing.assert_allclose(probabilities(result), expected, atol=1e-5)


@pytest.mark.parametrize(("first", "second"), [(None, None), (2, None), (None, 2), (2, 3)])
def test_weights_of_a_run_bind_by_class_name(train, checkpoint, first, second):
    model = str(checkpoint("gpt2"))
    source = train({"optimizer.lr": 0.01}, model=model, lora=first)
    other = reviews(30, seed=2).query("topic != 'food'").replace("the ", "rare ", regex=True)
    other.to_csv("other.csv", index=False)
    more = {"data.train": "other.csv", "optimizer.lr": 0.0, "weights": str(source.directory)}
    tuned = train(more, model=model, lora=second, name="tuned")
    before, after = (stoker.load(each.directory).predict(TEXTS, "raw") for each in (source, tuned))
    np.testing.assert_allclose(after, before[:, 1:], atol=1e-5)


def test_lora_changes_only_its_adapters_and_the_head(train):
    model = stoker.load(train(lora={"rank": 2, "targets": "query"}).directory).model
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    adapters = {name for name in trained if ".query.lora_" in name}
    assert len(adapters) == 4
    assert {name.split(".")[-2] for name in trained - adapters} == {"dense", "classifier"}
    with pytest.raises(ConfigError, match="Did you mean 'query'"):
        train(lora={"targets": "querry"})


def test_predict_takes_raw_text_in_every_form(train):
    model = stoker.load(train({"data.id": "key"}).directory)
    expected = np.vstack([model.predict(text, "probabilities") for text in TEXTS])
    table = pd.DataFrame({"Text": TEXTS, "key": ["d", "c", "b", "a"]})
    table.to_csv("new.csv", index=False)
    table.to_csv("table.txt", index=False, sep="\t")
    table.to_parquet("new.parquet")
    Path("lines.txt").write_text("\r\n".join(TEXTS) + "\r\n", "utf-16", newline="")
    files = ["new.csv", "table.txt", Path("new.parquet"), "lines.txt"]
    for data in [TEXTS, iter(TEXTS), np.array(TEXTS), table["Text"], table, *files]:
        np.testing.assert_allclose(model.predict(data, "probabilities"), expected, atol=1e-6)
    assert model.predict("new.csv")["key"].tolist() == ["d", "c", "b", "a"]
    for data, message in [("gone.csv", "not there"), ([("a", "b")], "not a text"), ([], "no text")]:
        with pytest.raises(DataError, match=message):
            model.predict(data)


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_extract_gives_what_the_last_layer_sees(train, checkpoint, architecture):
    model = stoker.load(train(model=str(checkpoint(architecture))).directory)
    layer = [each for each in model.model.modules() if isinstance(each, torch.nn.Linear)][-1]
    logits = layer(torch.from_numpy(model.extract(TEXTS))).detach()
    np.testing.assert_allclose(logits, model.predict(TEXTS, "raw"), atol=1e-5)


def test_a_layer_is_extracted_with_a_row_for_each_text(train):
    model = stoker.load(train().directory)
    states, alone = (model.extract(x, "network.bert.embeddings") for x in (TEXTS, TEXTS[1]))
    np.testing.assert_allclose(states[1, :4], alone[0], atol=1e-6)


def test_copies_of_a_text_stay_on_one_side(train):
    table = reviews(24)
    shouted = table.assign(text=table["text"].str.upper() + " ", key=table["key"] + "!")
    pd.concat([table, shouted]).to_csv("reviews.csv", index=False)
    rows = set(held_out(train())["row"])
    assert {(row + 24) % 48 for row in rows} == rows


def test_the_latest_dates_are_held_out(train):
    days = pd.date_range("2023-12-01", periods=48)
    reviews().assign(day=days.strftime("%d/%m/%Y")).to_csv("reviews.csv", index=False)
    result = train({"data.test": {"share": 0.25, "latest": "day"}})
    assert held_out(result, "test")["row"].tolist() == list(range(36, 48))


def test_cut_texts_are_counted(config, capsys):
    stoker.train(config, {"data.max_length": 10})
    count = (reviews()["text"].str.split().str.len() + 2 > 10).sum()
    assert (
        f"{count} of the 48 texts of {Path('reviews.csv').absolute()} are cut at 10"
        in capsys.readouterr().err
    )


def test_rows_that_give_a_text_several_labels_need_a_kind(train):
    table = reviews()
    table.assign(topic=table["tags"].str.split(";")).explode("topic").to_csv("reviews.csv")
    with pytest.raises(DataError, match=r"data\.kind to multilabel"):
        train()
    found = held_out(train({"data.kind": "multilabel", "data.id": "key"})).set_index("key")
    tags = table.set_index("key")["tags"][found.index]
    assert (found["target_very"] == tags.str.contains("very")).all()


def test_a_sweep_gives_each_model_its_own_tokenizer(config, checkpoint):
    models = [str(checkpoint("gpt2")), str(checkpoint())]
    results = stoker.train(config, {"sweep": {"model": models}}, verbose=0)
    saved = [json.loads(Path(each.directory, "inputs.json").read_text()) for each in results]
    assert [each["checkpoint"]["tokenizer"]["pad_id"] for each in saved] == [2, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.text": "txet"}, "no column 'txet'"),
        ({"data.id": "nothing"}, "no column 'nothing'"),
        ({"data.target": "text"}, "name the column 'text' twice"),
        ({"data.max_length": 40}, "at most 32 tokens"),
        ({"model": "./nowhere"}, "does not exist"),
        ({"model": "torch.nn:Linear"}, "expected a name on the hub"),
    ],
)
def test_mistakes_are_explained(train, overrides, message):
    with pytest.raises((ConfigError, DataError), match=message):
        train(overrides)


def test_a_folder_s_code_is_not_run(train):
    folder = Path(save_checkpoint("model"))
    (folder / "own.py").write_text("open('ran', 'w')")
    maps = {"AutoConfig": "own.A", "AutoModelForSequenceClassification": "own.B"}
    for name, more in [("config", maps), ("tokenizer_config", {"AutoTokenizer": [None, "own.C"]})]:
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": more}))
    stoker.load(train(model="model").directory).export("out", format="hf")
    assert not Path("ran").exists()
    assert not any("auto_map" in file.read_text() for file in Path("out").glob("*.json"))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["key", "text", "topic"], {"text": "text", "target": "topic", "kind": "multiclass"}),
        (["tags", "text", "key"], {"text": "text", "target": "tags", "kind": "multilabel"}),
        (["text", "reply", "price"], {"text": ["text", "reply"], "kind": "regression"}),
    ],
)
def test_init_finds_the_columns(columns, expected):
    reviews().assign(reply=reviews(seed=1)["text"])[columns].to_csv("table.csv")
    assert cli("init", "text", "table.csv", "-o", "first.yaml").exit_code == 0
    assert YAML(typ="safe").load(Path("first.yaml"))["data"].items() >= expected.items()


def test_a_run_keeps_to_the_commit_with_which_it_began(config, monkeypatch):
    def publish(commit, **settings):
        save_checkpoint(f"hub/models--owner--tiny/snapshots/{commit}", **settings)
        Path("hub/models--owner--tiny/refs").mkdir(exist_ok=True)
        Path("hub/models--owner--tiny/refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    publish("a" * 40)
    job = training(config, {"model": "owner/tiny", "lora": 2})
    unbroken = job("unbroken", [Stopper()])
    with pytest.raises(KeyboardInterrupt):
        job("stopped", [Stopper(1, interrupt)])
    publish("b" * 40, hidden_size=8)
    assert_same_runs(job("stopped", [Stopper()]), unbroken)


def test_folds_of_two_classes_are_averaged_and_reported(config):
    table = reviews()
    table.assign(topic=table["topic"].eq("food").map({True: "food", False: "other"})).to_csv(
        "reviews.csv"
    )
    results = stoker.train(config, {"folds": 2, "data.id": "key"}, verbose=0)
    assert sorted(key for each in results for key in held_out(each, "test")["key"]) == [
        *table["key"]
    ]
    assert record(results[0].directory)["positive"] == "food"
    mean = np.mean([probabilities(each) for each in results], 0)
    found = stoker.load(results[0].directory.parent).predict(TEXTS)
    np.testing.assert_allclose(found["probability_food"], mean[:, 0], atol=1e-6)
    assert cli("report", "-o", "report.html").exit_code == 0
