"""`stoker init` and `stoker check`."""

import logging
import shlex
from pathlib import Path
from typing import Any

import click

from stoker.cli.shared import DataPath, Shared, command, show
from stoker.cli.start_up import import_heavy
from stoker.cli.tooling import schema_text
from stoker.errors import ConfigError

_SCHEMA_FILE = ".stoker.schema.json"

log = logging.getLogger(__name__)


@command
@click.argument("task")
@click.argument("data", required=False, type=DataPath())
@click.option("-o", "--output", type=Path, metavar="FILE", help="[default: named after the data]")
def init(shared: Shared, task: str, data: Path | None, output: Path | None) -> None:
    """Write a short starter config, with what was found in DATA."""
    from stoker.io.files import write_text, writing
    from stoker.tasks.catalog import starter

    stem = data.resolve().name.partition(".")[0] if data else ""
    output = output or Path(f"{stem or task}.yaml")
    if output.exists():
        raise ConfigError(f"{output} exists already. Name another file with -o.")
    text = starter(task, data, output.absolute().parent)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output.with_name(_SCHEMA_FILE), schema_text(indent=None))
    write_text(output, f"# yaml-language-server: $schema=./{_SCHEMA_FILE}\n{text}")
    log.info("%s\nWrote %s. Next: stoker train %s", text, output, shlex.quote(str(output)))
    shared.emit({"config": str(output)})


@command
@click.argument("config", type=Path)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--data", "with_data", is_flag=True, help="Read the data too: roles and split sizes.")
def check(shared: Shared, config: Path, overrides: tuple[str, ...], with_data: bool) -> None:
    """Validate a config and print it resolved. None of your code is run."""
    from stoker.config.compose import compose
    from stoker.config.writing import plain_config, to_yaml
    from stoker.experiment.named_weights import with_named_weights
    from stoker.experiment.plan import resolve_document, settings
    from stoker.runs.selection import runs_root

    root = runs_root(shared.runs)
    values = plain_config(resolve_document(with_named_weights(compose(config, overrides), root)))
    settings(config, overrides, root)  # each value of a sweep is validated too
    found = _survey(config, overrides, root) if with_data else None
    if shared.as_json:
        shared.emit({"config": values} | ({"data": found} if found else {}))
        return
    show(to_yaml(values), end="")
    if found:  # as comments, so that the output is still a config
        lines = to_yaml(found, inline=False).splitlines()
        show("\n".join(["", *(f"# {line}" for line in lines)]))


def _survey(config: Path, overrides: tuple[str, ...], root: Path) -> dict[str, Any]:
    """The data as the first run would see it."""
    from stoker.experiment.plan import plan, settings

    if any(setting.builds_data for _, setting in settings(config, overrides, root)):
        raise ConfigError(
            "this data comes from your code, which check never runs. Use train --smoke."
        )
    import_heavy("stoker.experiment.build")
    from stoker.data.loaders import count_samples
    from stoker.experiment.build import prepare_data

    prepared = prepare_data(plan(config, overrides, root)[0].config)
    sizes = {name: count_samples(samples.data) for name, samples in prepared.splits.items()}
    return {"splits": sizes, "roles": prepared.roles, "notes": prepared.notes}
