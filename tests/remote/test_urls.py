from pathlib import Path

import pytest
from click.testing import CliRunner
from torch import nn

import stoker
from stoker.cli.main import main
from stoker.errors import ConfigError


@pytest.mark.parametrize(
    "url",
    ["ftp://me:hunter2@host/runs", "file:///runs", "s3://me:hunter2@bucket/runs", "s3://b/../up"],
)
def test_a_url_that_cannot_be_served_is_an_error(url):
    told = [CliRunner().invoke(main, ["list", "--runs", url])]
    told.append(CliRunner().invoke(main, ["list"], env={"STOKER_RUNS": url}))
    assert [each.exit_code for each in told] == [2, 2]
    assert not any("hunter2" in each.output for each in told)
    for given in (url, Path(url)):
        with pytest.raises(ConfigError, match="cannot be kept"):
            stoker.train({}, runs=given)
        with pytest.raises(ConfigError, match="cannot be kept"):
            stoker.Trainer(nn.Linear(1, 1), directory=given)
    assert not list(Path().iterdir())
