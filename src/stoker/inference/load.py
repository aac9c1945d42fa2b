"""`stoker.load`: from the folder of a run, or of an experiment, to something that predicts."""

import copy
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stoker.config.compose import Overrides
from stoker.config.schema import ExperimentConfig
from stoker.config.scoring import AtLeast
from stoker.config.values import is_placeholder
from stoker.distributed.world import World
from stoker.engine.position import Position
from stoker.errors import ConfigError
from stoker.experiment import resolve
from stoker.experiment.build import build_model
from stoker.experiment.hardware import choose_device
from stoker.experiment.live_loss import with_stand_in
from stoker.experiment.saved import config_to_predict
from stoker.experiment.saved_state import read_inputs, saved_attributes
from stoker.identity.fingerprint import digest_beside
from stoker.identity.user_code import UserCode
from stoker.inference.ensemble import Ensemble
from stoker.inference.trained import TrainedModel
from stoker.runs.folder import RunFolder
from stoker.runs.listing import Run, members_of
from stoker.runs.names import locate, only_run, tell_version
from stoker.runs.out_of_fold import able_to_predict
from stoker.runs.predictions import Predictions, have_predictions
from stoker.runs.selection import runs_root
from stoker.state.attributes import Changes, restore_model
from stoker.state.randomness import borrowed_generators
from stoker.state.store import CheckpointStore
from stoker.state.weights import Weights, load_weights
from stoker.tasks.prepare import restored

log = logging.getLogger(__name__)


def load(
    run: str | Path,
    overrides: Overrides = (),
    *,
    checkpoint: str | int = "best",
    model: Any = None,
    trust_code: bool = False,
    runs: str | Path | None = None,
) -> TrainedModel | Ensemble:
    """Opens a run's folder, which is all that is needed to predict; or an experiment's, whose
    finished seeds and folds are then averaged. `run` is its path, or a name such as `housing/base`,
    which means the newest finished version below the root `runs`.

    `checkpoint` is "best", "last" or a step. `model` is the module, or the function that builds
    it, for a run that was given a live one. `overrides` supplies settings such as `device`, and
    other live objects: a `task`, or a `loss`, which only `evaluate` needs.
    """
    folders = _folders(run, runs_root(runs))
    members = [
        _load(folder, overrides, checkpoint, model, trust_code, is_alone=len(folders) == 1)
        for folder in folders
    ]
    if len(members) == 1:
        return members[0]
    log.info("Averaging the %d runs in %s", len(folders), folders[0].path.parent)
    return Ensemble(members)


def _folders(name: str | Path, root: Path) -> list[RunFolder]:
    """The one run that the name stands for, or an experiment's finished members."""
    path = locate(name, root)
    tell_version(name, path)
    members = [] if (path / "run.json").exists() else members_of(path)
    finished = [run for run in members if run.is_finished]
    if len(members) < 2 or not finished:
        return [only_run(path)]
    if odd := next((run for run in finished if run.setting != finished[0].setting), None):
        raise ConfigError(
            f"{odd.folder.path} and {finished[0].folder.path} differ in more than their seed and "
            "fold, so they are not averaged. Name one of them."
        )
    if left_out := Counter(run.status for run in members if not run.is_finished):
        log.warning(
            "Only %d of the %d runs in %s are finished and used (%s).",
            len(finished),
            len(members),
            path,
            ", ".join(f"{count} {status}" for status, count in left_out.items()),
        )
    return [run.folder for run in able_to_predict(finished)]


def _load(
    folder: RunFolder,
    overrides: Overrides,
    checkpoint: str | int,
    model: Any,
    trust_code: bool,
    *,
    is_alone: bool,
) -> TrainedModel:
    config, sources = config_to_predict(folder, overrides, trust_code=trust_code)
    config = _for_this_machine(config, folder.read()["auto"], overrides)
    config = _with_asked_threshold(with_stand_in(config, folder.read()), config, folder, overrides)
    if model is not None:
        config = config.model_copy(
            update={"model": config.model.model_copy(update={"type": model})}
        )
    code = UserCode(sources)
    with code.active(), borrowed_generators():
        family = restored(config, read_inputs(folder, config))
        module = build_model(config, family)
    if module is config.model.type and not is_alone:
        module = copy.deepcopy(module)  # a live module can hold only one member's weights
    weights, changes, position = _state(folder, checkpoint, module.state_dict().values())
    if changes:
        with code.active():
            device = choose_device(config.device, World(), module)
            restore_model(module, changes, device, partial(digest_beside, module))
    Weights(module).load_state_dict(weights)
    is_chosen = str(checkpoint) in ("best", str(folder.read()["best_step"]))
    return TrainedModel(module.eval(), config, family, code, folder, is_chosen, position=position)


def _with_asked_threshold(
    config: ExperimentConfig, given: ExperimentConfig, folder: RunFolder, overrides: Overrides
) -> ExperimentConfig:
    """A rule among the overrides is fitted to the run's saved predictions."""
    asked = {key.partition("=")[0].partition(".")[0] for key in overrides}
    if "calibration" in asked:
        raise ConfigError("calibration: this is settled in training. The output `raw` has none.")
    if "threshold" in asked and given.threshold is None:
        raise ConfigError("threshold: give a number or a rule. 0.5 gives the likelier class.")
    if not isinstance(rule := given.threshold, str | AtLeast):
        return config
    if "threshold" not in asked:
        if config.threshold is rule:
            log.warning("%s has no fitted threshold, as it is not finished.", folder.path)
        return config
    if not ((run := Run.read("", folder)) and have_predictions([run], "valid")):
        raise ConfigError(f"threshold: {folder.path} has no predictions for `valid` to fit it to")
    threshold = Predictions.read(run, "valid").fit_threshold(rule, run.positive)
    log.info("The threshold is %s.", threshold)
    return config.model_copy(update={"threshold": threshold})


def _for_this_machine(
    config: ExperimentConfig, resolved: Mapping[str, Any], overrides: Overrides
) -> ExperimentConfig:
    """The machine that trained is not this one; and live metrics were not saved."""
    asked = {key.partition("=")[0] for key in overrides}
    update: dict[str, Any] = dict.fromkeys({"device", "threads", "workers"} - asked, "auto")
    if config.metrics:
        update["metrics"] = [spec for spec in config.metrics if not is_placeholder(spec.type)]
    kept = {
        key: value
        for key, value in resolved.items()
        if key not in ("device", "threads", "workers", "precision", "stack")
    }
    return resolve.settle(config.model_copy(update=update), kept)


def _state(
    folder: RunFolder, checkpoint: str | int, built: Collection[Any]
) -> tuple[Mapping[str, Any], Changes | None, Position]:
    """The weights, what else training has changed in the model, and how far it had come."""
    record = folder.read()
    if checkpoint == "best" and folder.weights.exists():
        chosen = load_weights(folder.verified(folder.weights))
        return chosen, saved_attributes(folder), Position.of(record)
    store = CheckpointStore(folder.checkpoints)
    if checkpoint in ("best", "last"):
        state = store.newest(built, repair=False)
    elif not str(checkpoint).isdecimal():
        raise ConfigError(f"checkpoint: expected best, last or a step, not {checkpoint!r}")
    elif int(checkpoint) == record["best_step"]:
        return _state(folder, "best", built)
    else:
        state = store.load(int(checkpoint), built=built)
    if state is None:
        raise ConfigError(f"{folder.path} has no weights yet")
    best = state.get("best", {}).get("weights") if checkpoint == "best" else None
    weights: Mapping[str, Any] = best or state["model"] | state.get("ema", {})
    changes = state["attributes"]["changes"][0][0] if "attributes" in state else None
    return weights, changes, Position.in_checkpoint(record, state, of_best=bool(best))
