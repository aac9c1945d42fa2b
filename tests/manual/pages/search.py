from support import write_config

QUICK = {"housing.yaml": {}, "tuned.yaml": {"sweep.draws": 3, "sweep.confirm": 3}}


def prepare():
    write_config("housing.yaml", data={"test": 0.1})


def check(names):
    assert len(names["search"]["trials"]) == len(names["results"]) == 3
