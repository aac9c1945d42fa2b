import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

import object_store
import pytest


@pytest.fixture(scope="session")
def server():
    with object_store.serving() as port:
        yield port, object_store.client(port)


@dataclass
class Store:
    name: str
    client: object
    proxy: object_store.Proxy

    @property
    def url(self):
        return f"s3://{self.name}/team/runs"

    def objects(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return {each["Key"]: each["Size"] for each in listed}

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def new_machine(self):
        for variable in ("STOKER_CACHE", "XDG_STATE_HOME"):
            shutil.rmtree(os.environ[variable], ignore_errors=True)

    def mirrored(self, pattern):
        return sorted(Path(os.environ["STOKER_CACHE"], "s3-mirror").rglob(pattern))


@pytest.fixture
def store(server, monkeypatch):
    """An empty bucket, which Stoker reaches through the proxy."""
    port, client = server
    client.create_bucket(Bucket=(name := f"b{token_hex(6)}"))
    for variable in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    with object_store.Proxy(port) as proxy:
        for variable, value in object_store.variables(proxy.port).items():
            monkeypatch.setenv(variable, value)
        yield Store(name, client, proxy)
