from support import houses, write_config


def prepare():
    write_config("concrete.yaml", data={"test": 0.2}, epochs=1)
    houses(5).to_csv("new.csv", index=False)


def check(names):
    assert names["result"].reused
    assert names["result"].metrics == {}
