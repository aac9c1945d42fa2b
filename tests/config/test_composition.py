"""`extends`, `same_as`, `ref` and overrides, before any schema."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.config.compose import compose
from stoker.config.writing import to_yaml
from stoker.errors import ConfigError

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def composed(text, *overrides):
    return compose(write("main.yaml", text), overrides).plain()


def test_mappings_merge_and_lists_replace():
    write("base.yaml", "model: {type: mlp, hidden: [8, 8], dropout: 0.1}\nepochs: 3")
    assert composed("extends: base.yaml\nmodel: {hidden: [4]}") == {
        "model": {"type": "mlp", "hidden": [4], "dropout": 0.1},
        "epochs": 3,
    }


@pytest.mark.parametrize("section", ["sgd", "{type: sgd}"])
def test_a_new_type_replaces_its_section(section):
    write("base.yaml", "optimizer: {type: adamw, betas: [0.8, 0.9]}")
    assert composed(f"extends: base.yaml\noptimizer: {section}") == {"optimizer": {"type": "sgd"}}


def test_later_parents_win_and_are_found_from_the_file_that_names_them():
    write("parts/root.yaml", "seed: 1\nepochs: 1\nema: 0.5")
    write("parts/left.yaml", "extends: root.yaml\nepochs: 2")
    write("parts/right.yaml", "epochs: 3\nseed: 3")
    text = "extends: [parts/left.yaml, parts/right.yaml]\nseed: 4"
    assert composed(text) == {"seed": 4, "epochs": 3, "ema": 0.5}


def test_steps_and_epochs_displace_each_other():
    assert composed("epochs: 3", "steps=10") == {"steps": 10}
    assert composed("steps: 10", "epochs=3") == {"epochs": 3}


def test_templates_fill_missing_keys_in_any_order_and_see_overrides():
    text = """
    model: {same_as: ref.wide, dropout: 0.5}
    ref:
      wide: {same_as: ref.small, hidden: [64]}
      small: {type: mlp, hidden: [8], dropout: 0.1, activation: relu}
    """
    model = {"type": "mlp", "hidden": [64], "dropout": 0.5, "activation": "gelu"}
    assert composed(text, "ref.small.activation=gelu") == {"model": model}


def test_a_template_may_be_a_value_or_lie_inside_another_template():
    text = "a: {same_as: b.c}\nb: {same_as: ref}\nref: {c: [1, 2]}"
    assert composed(text) == {"a": [1, 2], "b": {"c": [1, 2]}}


def test_an_override_leaves_the_other_users_of_an_alias_alone():
    assert composed("a: &x {n: 1}\nb: *x\nc: {<<: *x, m: 2}", "a.n=5") == {
        "a": {"n": 5},
        "b": {"n": 1},
        "c": {"n": 1, "m": 2},
    }


@pytest.mark.parametrize(
    ("text", "override", "expected"),
    [
        ("model: mlp", "model.dropout=0.1", {"type": "mlp", "dropout": 0.1}),
        ("model: {hidden: [8, 8]}", "model.hidden.1=4", {"hidden": [8, 4]}),
        ("folds: 10", "folds.seed=1", {"count": 10, "seed": 1}),
        ("folds: 10", "folds.column=fold", {"column": "fold"}),
        ("monitor: f1", "monitor.mode=max", {"metric": "f1", "mode": "max"}),
        ("monitor: {metric: f1, mode: max}", "monitor.metric=loss", {"metric": "loss"}),
        ("freeze: body", "freeze.until=10%", {"params": "body", "until": "10%"}),
        ("data: {test: 0.2}", "data.test.by=town", {"test": {"share": 0.2, "by": "town"}}),
        ("data: {test: a.csv}", "data.test.share=0.2", {"test": {"share": 0.2}}),
        ("data: {test: {share: 0.2}}", "data.test.where.a=1", {"test": {"where": {"a": 1}}}),
        ("name: x", "name=a=b", "a=b"),
    ],
)
def test_an_override_adds_to_what_is_there(text, override, expected):
    assert list(composed(text, override).values()) == [expected]
    assert composed("{}", text.replace(": ", "=", 1), override) == composed(text, override)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        ("010", 10),
        ("no", "no"),
        ("on", "on"),
        ("1:30", "1:30"),
        ("2024-01-31", "2024-01-31"),
        ("true", True),
        ("~", None),
        ("'1'", "1"),
        ("10%", "10%"),
        ("[1, a]", [1, "a"]),
        ("${HOME}", "${HOME}"),
    ],
)
def test_files_and_overrides_are_yaml_1_2(written, value):
    for found in (composed(f"key: {written}"), composed("{}", f"key={written}")):
        assert found == {"key": value}
        assert isinstance(found["key"], type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding):
    Path("a.yaml").write_bytes("name: größe \r\n\r\ndata:\r\n  valid: 0.1\r\n".encode(encoding))
    assert compose("a.yaml").plain() == {"name": "größe", "data": {"valid": 0.1}}


def bomb(link, indent=""):
    lines = [f"l{n + 1}: &l{n + 1} [{', '.join([link.format(n)] * 9)}]" for n in range(12)]
    return "\n".join(indent + line for line in ["l0: &l0 [x]", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", r"main.yaml:3: duplicate key 'a', first set at main.yaml:1"),
        ("extends: main.yaml", r"main.yaml:1: .*cycle: main.yaml -> main.yaml"),
        ("a: 1\nextends: gone.yaml", r"main.yaml:2: cannot read .*gone.yaml"),
        ("extends: 3", "takes a file name"),
        ("a: {same_as: b}\nb: {same_as: a}", "cycle"),
        ("a: {b: {same_as: a}}", "cycle"),
        ("a: &a [*a]", "cycle"),
        ("a: {same_as: ref.smal}\nref: {small: {}}", r"main.yaml:1: .*Did you mean 'small'"),
        (bomb("*l{}"), "more than 100,000 values"),
        ("ref:\n" + bomb("{{same_as: ref.l{}}}", "  "), "more than 100,000 values"),
        ("a: " + "[" * 500 + "]" * 500, "nested more than"),
        ("a: !!python/name:math.pi", "not allowed"),
        ("a:\n\tb: 1", r"main.yaml:2: .*Indent with spaces"),
        ('a: "C:\\data\\x.csv"', "backslash needs single quotes"),
        ("a: *.bias", r"Quote text that starts with \*"),
        ("a: 1\n---\nb: 2", "single document"),
        ("%YAML 1.7\n---\na: 1", "YAML 1.2"),
        ("", "a config is a mapping"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals(text, message):
    with pytest.raises(ConfigError, match=message):
        composed(text)


@pytest.mark.parametrize("override", ["a", "=1", "a..b=1", "a=[1", "a.2=0", "extends=b.yaml"])
def test_a_faulty_override_is_quoted(override):
    with pytest.raises(ConfigError) as caught:
        composed("a: [1, 2]", override)
    assert str(caught.value).startswith(f"override {override!r}")


keys = st.sampled_from("abcd")
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner),
    max_leaves=8,
)
documents = st.dictionaries(keys, values)


def merged(base, over):
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), item) for key, item in over.items()}


@seeded
@given(documents)
def test_what_is_written_is_read_back(document):
    Path("a.yaml").write_text(to_yaml(document), encoding="utf-8")
    assert compose("a.yaml").plain() == document


def test_text_that_looks_like_something_else_is_written_as_text():
    texts = ["Null", "TRUE", "~", "1e3", "0x1F", "1_0", ".5", ".inf", "2024-01-02", "<<", "=", ""]
    texts += [
        "a: b",
        "a:",
        "a #b",
        "a, b",
        "[a]",
        "- a",
        "*a",
        "it's",
        "a ",
        "\U0001f600\n",
        "k" * 2000,
    ]
    texts += ["2 epochs", "10%", "model.py:Net", "../data/x.csv", "<lambda>", r"C:\data", "größe"]
    document = {"flat": {t: t for t in texts[:-8]}, "deep": [{t: [t, [t]]} for t in texts]}
    document["long"] = {"k" * 2000: 1e-05}
    for inline in (True, False):
        Path("a.yaml").write_text(to_yaml(document, inline=inline), encoding="utf-8")
        assert compose("a.yaml").plain() == document


@seeded
@given(documents, documents)
def test_parents_overrides_and_templates_all_merge_alike(base, over):
    expected = merged(base, over)
    Path("base.yaml").write_text(to_yaml(base), encoding="utf-8")
    assert compose({"extends": "base.yaml"} | over).plain() == expected
    assert compose(base, over).plain() == expected
    assert compose({"x": {"same_as": "ref"} | over, "ref": base}).plain() == {"x": expected}


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from([*"a1:-[]{},&*!?|>'\"#%\n ", ": ", "<<", "same_as", "!!int "])))
def test_any_text_is_read_or_refused(pieces):
    try:
        assert isinstance(composed("".join(pieces)), dict)
    except ConfigError as error:
        assert str(error).startswith("main.yaml")
