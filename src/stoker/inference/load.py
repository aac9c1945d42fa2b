"""`stoker.load`: from the folder of a run, or of an experiment, to something that predicts."""

import copy
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.config.compose import Overrides
from stoker.config.schema import ExperimentConfig
from stoker.config.scoring import THRESHOLD_METRICS, AtLeast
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
from stoker.inference.choosing import best_runs, candidates, find_group, finished_members
from stoker.inference.ensemble import Ensemble
from stoker.inference.trained import TrainedModel
from stoker.runs.folder import RunFolder
from stoker.runs.listing import Run
from stoker.runs.names import locate, only_run, tell_version
from stoker.runs.out_of_fold import able_to_predict
from stoker.runs.predictions import Predictions, have_predictions
from stoker.runs.remote.mirror import fetch
from stoker.runs.selection import runs_root
from stoker.state.attributes import Changes, restore_model
from stoker.state.randomness import borrowed_generators
from stoker.state.store import CheckpointStore
from stoker.state.weights import Weights, load_weights
from stoker.tasks.prepare import restored

if TYPE_CHECKING:
    from stoker.inference.greedy import Blend

log = logging.getLogger(__name__)


def load(
    run: str | Path,
    overrides: Overrides = (),
    *,
    best: bool = False,
    ensemble: bool = False,
    checkpoint: str | int = "best",
    model: Any = None,
    trust_code: bool = False,
    runs: str | Path | None = None,
) -> TrainedModel | Ensemble:
    """Opens a run's folder, which is all that is needed to predict; or an experiment's, whose
    finished seeds and folds are then averaged. `run` is its path, or a name such as `housing/base`,
    which means the newest finished version below the root `runs`.

    Of a group such as `housing`, `best` takes the setting that is best on validation, and
    `ensemble` the blend of its trials that is.

    `checkpoint` is "best", "last" or a step. `model` is the module, or the function that builds
    it, for a run that was given a live one. `overrides` supplies settings such as `device`, and
    other live objects: a `task`, or a `loss`, which only `evaluate` needs.
    """
    root = runs_root(runs)
    if ensemble:
        blend = _blend(run, root, best, checkpoint)
        folders = [each.folder for each in blend.runs]
    elif best:
        folders = [each.folder for each in able_to_predict(best_runs(run, root))]
    else:
        folders = _folders(run, root)
    is_alone = len(set(folders)) == 1
    loaded = {
        folder: _load(folder, overrides, checkpoint, model, trust_code, is_alone=is_alone)
        for folder in dict.fromkeys(folders)
    }
    if ensemble:
        rule = config_to_predict(folders[0], overrides, trust_code=trust_code)[0].threshold
        if isinstance(rule, AtLeast) or rule in THRESHOLD_METRICS:
            fitted = {"threshold": blend.valid.fit_threshold(rule, blend.runs[0].positive)}
            loaded = {
                k: replace(v, config=v.config.model_copy(update=fitted)) for k, v in loaded.items()
            }
        return Ensemble([loaded[folder] for folder in folders], blend.valid)
    if is_alone:
        return loaded[folders[0]]
    log.info("Averaging the %d runs in %s", len(folders), folders[0].path.parent)
    return Ensemble(list(loaded.values()))


def _folders(name: str | Path, root: Path) -> list[RunFolder]:
    """The one run that the name stands for, or an experiment's finished members."""
    path = locate(name, root, or_else="pass --best (best=True)")
    tell_version(name, path)
    finished = [] if (path / "run.json").exists() else finished_members(path)
    if finished:
        return [run.folder for run in able_to_predict(finished)]
    if (folder := only_run(path)).read()["status"] == "pruned":
        log.warning("%s was pruned, so these weights are only partly trained.", folder.path)
    return [folder]


def _blend(name: str | Path, root: Path, best: bool, checkpoint: str | int) -> "Blend":
    from stoker.inference.greedy import Blend

    if best:
        raise ConfigError("ask for the best setting or for an ensemble, not both")
    if checkpoint != "best":
        raise ConfigError("an ensemble is chosen by the predictions of the checkpoint `best`")
    if not (group := find_group(name, root)):
        raise ConfigError(
            f"an ensemble is chosen among the settings of a group, and {locate(name, root)} is one "
            "setting. Its seeds and folds are averaged anyway."
        )
    return Blend.of(candidates(group))


def _load(
    folder: RunFolder,
    overrides: Overrides,
    checkpoint: str | int,
    model: Any,
    trust_code: bool,
    *,
    is_alone: bool,
) -> TrainedModel:
    fetch(folder.path)
    config, sources = config_to_predict(folder, overrides, trust_code=trust_code)
    _check_is_not_settled(folder, overrides)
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
    family.make_room(module, weights)
    Weights(module).load_state_dict(weights)
    is_chosen = str(checkpoint) in ("best", str(folder.read()["best_step"]))
    return TrainedModel(module.eval(), config, family, code, folder, is_chosen, position=position)


def _check_is_not_settled(folder: RunFolder, overrides: Overrides) -> None:
    """What completed the model is among its weights, so another value would be passed over."""
    if clash := _sections(overrides) & _sections(folder.read().get("completed_with", ())):
        raise ConfigError(
            f"{min(clash)}: this is settled in training. `stoker resume` takes another value."
        )


def _sections(keys: Iterable[str]) -> set[str]:
    return {key.partition("=")[0].partition(".")[0] for key in keys}


def _with_asked_threshold(
    config: ExperimentConfig, given: ExperimentConfig, folder: RunFolder, overrides: Overrides
) -> ExperimentConfig:
    """A rule among the overrides is fitted to the run's saved predictions."""
    asked = _sections(overrides)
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
    fetch(folder.path, checkpoints=True)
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
