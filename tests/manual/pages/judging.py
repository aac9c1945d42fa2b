from support import write_config


def prepare():
    write_config(data={"test": 0.2}, epochs=8, optimizer={"lr": 0.05})


def check(names):
    assert [each.reused for each in names["results"]] == [True] * 9
    assert names["importance"]["column"][0] == "area"
    assert names["test"].suggestion > 0
