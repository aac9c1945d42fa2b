import io
import json
import math
import re
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, confusion_matrix
from support import cli

from stoker.io.files import write_table
from stoker.report.charts import Scale, band_of
from stoker.report.classes import calibration, precision_recall
from stoker.runs.metric_log import Entry
from stoker.runs.search import Confirmation, Finalist, Search, Trial


class Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_endtag, self.handle_data = self.tree.end, self.tree.data

    def handle_starttag(self, name, attributes):
        self.tree.start(name, dict(attributes))
        if name in ("meta", "img", "wbr"):
            self.tree.end(name)


def page(*words):
    result = cli("report", "-o", "page.html", *words)
    assert result.exit_code == 0, result.stderr
    reader = Reader()
    reader.feed(Path("page.html").read_text(encoding="utf-8"))
    return reader.tree.close()


def text(element):
    return "".join(element.itertext())


def cells(element):
    return [[text(cell) for cell in row.findall("td")] for row in element.iter("tr")][1:]


def part(root, kind):
    return next(each for each in root.iter() if kind in each.get("class", "").split())


def keep(folder, table, losses=(3.0, 2.0, 1.0)):
    (folder / "predictions").mkdir()
    write_table(pd.DataFrame(table), folder / "predictions" / "test.csv")
    system = {"samples_per_second": 1500.0, "memory_mb": 321.0}
    rows = [
        {"step": n, "epoch": n, "split": split, "metrics": {"loss": loss}, "system": system}
        for n, loss in enumerate(losses, 1)
        for split in ("train", "valid")
    ]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_the_page_has_every_part_and_fetches_nothing(write_seeds, write_run):
    table = {"row": [0, 1, 2], "id": ["007", "NA", "c"], "price": [1.0, 2.0, 3.0]}
    folders = write_seeds("g/base", [1.0, 1.2, 1.1])
    for seed, folder in enumerate(folders):
        keep(folder, table | {"prediction": [1.5, 4.0 + seed, 2.0]})
    write_seeds("g/fast", [2.0, 2.3, 2.1], valid=2.0, setting={"optimizer.lr": "0.1"})
    write_run("g/base", seed=3, status="failed", error="the loss is infinite")
    root = page("--baseline", "base")
    assert [text(heading) for heading in root.iter("h3")] == [
        "Results",
        "Spread of the scores",
        "Learning curves",
        "Predictions of base",
        "Config differences",
        "Speed and memory",
        "Unfinished runs",
    ]
    assert cells(part(root, "worst")) == [
        ["1", "NA", "2.000", "5.000", "+3.000"],
        ["2", "c", "3.000", "2.000", "-1.000"],
        ["0", "007", "1.000", "1.500", "+0.500"],
    ]
    for expected in ("3/4", "worse", "optimizer.lr 0.001 → 0.1", "1,500", "321 MB", "is infinite"):
        assert expected in text(root.find("body"))
    assert not re.search(r"<script|<link|src=|url\(|@import|https?:", Path("page.html").read_text())


def test_the_confusion_matrix_is_scikit_learns_and_labels_stay_text(write_run):
    name, labels = "<img src=x onerror=alert(1)>", ["<script>a</script>", '"><b x="', "=1+1", "007"]
    random = np.random.default_rng(0)
    truth, chances = random.choice(labels, 60), random.dirichlet(np.ones(4), 60)
    predicted = np.array(labels)[chances.argmax(1)]
    table = {"row": range(60), name: truth, "prediction": predicted}
    table |= {f"probability_{label}": p for label, p in zip(labels, chances.T, strict=True)}
    keep(write_run(f"g/{name}", setting={name: name}), table)
    root = page("--title", "</title><script>")
    matrix = part(root, "confusion")
    counts = [[int(cell or 0) for cell in row] for row in cells(matrix)]
    assert counts == confusion_matrix(truth, predicted, labels=labels).tolist()
    assert [text(cell) for cell in matrix[0][1:]] == labels
    assert text(part(root, "name")) == name
    assert not [each for each in root.iter() if each.tag in ("script", "img")]


@pytest.mark.parametrize(
    "content", ["", "row,price,prediction\n", "row,price,prediction\n0,1,2\n1,x", "a\n1\n", "\x00"]
)
def test_damaged_predictions_cost_only_their_part(write_run, content):
    folder = write_run("g/base")
    keep(folder, {})
    (folder / "predictions" / "test.csv").write_text(content)
    headings = [text(heading) for heading in page().iter("h3")]
    assert "Learning curves" in headings and "Predictions of base" not in headings


@pytest.mark.parametrize(
    "losses", [[1.0], [0.0, 0.0], [1e-30, 1e30, 1e300], [None, math.inf], [-1, -2]]
)
def test_odd_numbers_are_drawn(write_seeds, losses):
    for folder in write_seeds("g/base", [1e30, 1e30]):
        keep(folder, {"row": [0, 1], "price": [5.0, None], "prediction": [5.0, 1.0]}, losses)
    drawn = [value for each in page().iter() for value in each.attrib.values()]
    assert not [value for value in drawn if re.search(r"\b(nan|inf)\b", value)]


def test_a_band_spans_the_seeds_and_ends_when_most_have():
    losses = [[4, 2, 1, 1], [6, 4, 2], [5, 3]]
    logs = [{"valid": [Entry(n, n, {"m": v}, {}) for n, v in enumerate(run)]} for run in losses]
    band = band_of(logs, "valid", "m", "step")
    assert [band.x.tolist(), band.low.tolist(), band.mean.tolist(), band.high.tolist()] == [
        [0, 1, 2],
        [4, 2, 1],
        [5, 3, 1.5],
        [6, 4, 2],
    ]


@pytest.mark.parametrize(
    "ends", [(0, 1), (-3, 7), (43_900, 44_100), (0, 5e5), (1e-9, 3e-9), (1e9, 1e9 + 1e4), (2, 2)]
)
def test_ticks_differ_and_say_where_they_are(ends):
    scale = Scale.over(ends)
    sizes = {"k": "e3", "M": "e6", "G": "e9", ",": ""}
    assert len(scale.ticks()) >= 2
    for value, label in scale.ticks().items():
        said = float(label.translate(str.maketrans(sizes)))
        assert scale.share(said) == pytest.approx(scale.share(value), abs=1e-3)


@pytest.mark.parametrize("train", ["pictures", "pictures.npz"])
def test_the_worst_images_are_shown_until_the_data_changes(train):
    greys, labels = np.arange(24) * 10, np.arange(24) % 3
    pixels = np.broadcast_to(greys[:, None, None], (24, 8, 8)).astype(np.uint8)

    def save(pixels):
        np.savez("pictures.npz", images=pixels, labels=labels)
        for row, picture in enumerate(pixels):
            Path(f"pictures/{row // 8}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(f"pictures/{row // 8}/{row}.png")

    save(pixels)
    config = {"task": "image", "data": {"train": train, "valid": 0.2, "test": 0.4}}
    Path("g.yaml").write_text(json.dumps(config | {"model": "cnn", "steps": 1}))
    assert cli("train", "g.yaml").exit_code == 0
    images = list(page().iter("img"))
    shown = [
        Image.open(io.BytesIO(b64decode(each.get("src").partition(",")[2]))) for each in images
    ]
    rows = [int(each.get("alt").removeprefix("row ")) for each in images]
    assert rows and [np.mean(each) for each in shown] == pytest.approx(greys[rows], abs=2)
    save(pixels[::-1])
    assert not list(page().iter("img"))


def test_only_a_web_page_is_written(write_run):
    record = write_run("g/base") / "run.json"
    assert cli("report", "-o", record).exit_code == cli("report", "-o", "no/a.html").exit_code == 2


def test_runs_that_have_not_finished_still_show_their_curves(write_run):
    keep(write_run("g/base", status="interrupted"), {})
    write_run("g/fast", status="failed", setting={"ema": "0.9"})
    headings = [text(heading) for heading in page("--baseline", "base").iter("h3")]
    assert headings == ["Results", "Learning curves", "Config differences", "Unfinished runs"]


def test_tags_are_averaged_over_seeds_and_scored_one_by_one(write_run):
    names = "row,target_a,target_b,prediction_a,prediction_b,probability_a,probability_b\n"
    seeds = ["0,1,1,1,1,0.9,0.6\n1,1,0,1,0,0.6,0.1\n", "0,1,1,1,1,0.9,0.8\n1,1,0,0,0,0.1,0.1\n"]
    for seed, rows in enumerate(seeds):
        (folder := write_run("g/base", seed=seed) / "predictions").mkdir()
        (folder / "test.csv").write_text(names + rows)
    assert cli("report").exit_code == 0
    text = re.sub(r"(<[^>]*>)+", " ", Path("report.html").read_text())
    assert "a 2 1.000 0.500 0.667 b 1 1.000 1.000 1.000" in text


def screened(share=0.05):
    sick, noise = np.arange(400) < share * 400, np.random.default_rng(0).normal(size=400)
    return sick, (1 / (1 + np.exp(3 - 3 * sick - noise))).round(2)


def write_classifier(write_run, share):
    sick, chances = screened(share)
    scores = {"loss": 0.1, "accuracy": float(((chances > 0.5) == sick).mean())}
    metrics = {"valid": scores, "test": scores}
    folder = write_run("g/base", metrics=metrics, directions={"accuracy": "max"}, positive="<sick>")
    names = np.array(["well", "<sick>"])
    table = {"row": range(400), "state": names[sick * 1], "prediction": names[(chances > 0.5) * 1]}
    table |= {"probability_<sick>": chances, "probability_well": 1 - chances}
    (folder / "predictions").mkdir()
    for split in metrics:
        write_table(pd.DataFrame(table), folder / f"predictions/{split}.csv")


def test_the_curves_are_scikit_learns():
    sick, chances = screened()
    recall, precision = precision_recall(chances, sick)
    area = np.diff(recall) @ precision[1:]
    assert area == pytest.approx(average_precision_score(sick, chances))
    said, shares, counts = calibration(chances, sick)
    np.testing.assert_allclose((shares, said), calibration_curve(sick, chances, n_bins=10))
    assert counts.sum() == 400


def test_rare_classes_lead_with_average_precision_and_the_majority(write_run):
    write_classifier(write_run, 0.05)
    root, expected = page(), average_precision_score(*screened())
    own, majority = ([*map(text, card)] for card in part(root, "cards")[:2])
    assert own[:2] == ["Test average_precision (<sick>)", f"{expected:.4f}"]
    assert majority == ["Always predicting well", "0.0500", "average_precision · accuracy 0.9500"]
    titles = [text(each) for each in root.iter("figcaption")]
    assert "Precision for <sick> (dashed: by chance)" in titles
    assert "Calibration: the share that is <sick>" in titles
    asked = [text(card[0]) for card in part(page("--metric", "accuracy"), "cards")]
    assert asked[:2] == ["Test accuracy", "Always predicting well"]


def test_even_classes_lead_with_accuracy(write_run):
    write_classifier(write_run, 0.4)
    assert [text(card[0]) for card in part(page(), "cards")] == ["Test accuracy", "Runs finished"]


def test_each_class_has_its_score_and_the_worst_is_first(write_run):
    scores = {"map": 0.4, "map/cat": 0.6, "map/a/b": 0.2, "map/dog": None, "map50": 0.5}
    write_run("g/base", metrics={"valid": scores}, directions={"map": "max"})
    assert cells(part(page(), "narrow")) == [["a/b", "0.2000"], ["cat", "0.6000"], ["dog", "NaN"]]


def test_importance_is_drawn_with_its_intervals(write_run):
    path = write_run("g/base") / "importance.csv"
    header = "column,importance,low,high,metric,split\n"
    path.write_text(f"{header}NA,0.1,-0.2,0.4,mae,test\n<b>,2,1,3,mae,test\n")
    chart = part(page(), "strips")
    assert [text(row[0]) for row in chart[1:-1]] == ["<b>", "NA"]
    assert [each.get("class") for each in chart.iter("circle")] == ["point c0", "point"]
    assert text(chart[1][1]) == "2.000 [1.000, 3.000]"
    for damaged in ("", header, "a,b\n1,2\n"):
        path.write_text(damaged)
        assert "Columns that matter" not in text(page())


def test_a_search_shows_its_progress_and_the_key_that_matters(write_run):
    trials = [Trial("base", {}, 0, "finished", [2.0], 1.5)]
    write_run("g/base", 1.5)
    for n in range(1, 21):
        values = {"noise": n * 7 % 20 / 20, "<lr>": 10 ** (-n / 5), "kind": "ab"[n % 2]}
        status, score = ("finished", 1 + n / 10) if n <= 8 else ("pruned", None)
        trials.append(Trial(f"t{n}", values, 0, status, [2.0 + n], score))
        write_run(f"g/t{n}", score, setting={"lr": str(n)}, status=status)
    finalists = [Finalist("t1", [1.0, 1.1], -0.5, (-0.6, -0.4)), Finalist("base", [1.5, 1.6])]
    confirmation = Confirmation(finalists, True, "Tuning helped: t1 leads.")
    Search("valid", "mae", "min", 21, trials, True, confirmation).write(Path("runs/g"))
    blocks = {text(each[0]): each for each in page().iter("div") if each.get("class") == "block"}
    assert len(cells(blocks["Results"])) == 9
    chart = part(blocks["The search"], "chart")
    kinds = [each.get("class") for each in chart.iter()]
    assert (kinds.count("dot c0"), kinds.count("pruned")) == (9, 12)
    assert [row[0] for row in cells(blocks["The search"])] == ["t1", "base"]
    titles = [text(each) for each in blocks["Each key's effect"].iter("figcaption")]
    assert titles == ["<lr>: 93%", "noise: 0%", "kind: 0%"]
    assert "a (6 pruned)" in text(blocks["Each key's effect"])


def test_a_plain_sweep_shows_each_keys_effect(write_run):
    for n in range(6):
        write_run(f"g/t{n}", 1.0 + n, setting={"optimizer.lr": f"1e-0{n + 1}"})
    assert any(text(each).startswith("optimizer.lr: ") for each in page().iter("figcaption"))
