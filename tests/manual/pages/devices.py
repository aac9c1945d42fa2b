from support import record, write_config


def prepare():
    write_config("model.yaml", device="cpu")


def check(names):
    assert record("runs/model/base/seed0")["status"] == "finished"
