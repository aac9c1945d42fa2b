"""Any of transformers' detectors, from the hub or a folder, with a head for the user's classes."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stoker.config.section import unknown
from stoker.errors import ConfigError, needs_extra
from stoker.tasks.detection.detector import IMAGENET, PRIOR, UNCHANGED, Detector
from stoker.tasks.detection.rtdetr_step import MODEL_TYPES, RtDetr

log = logging.getLogger(__name__)


def pretrained_detector(
    *,
    name: str | Path,
    settings: Mapping[str, Any],
    classes: list[str],
    architecture: Mapping[str, Any] | None = None,
) -> Detector:
    """Given the `architecture` that a run has saved, this reads nothing: the weights follow."""
    with needs_extra("detection", f"the model {name}"):
        import transformers
    models = transformers.AutoModelForObjectDetection
    if architecture is not None:
        config = _without_code(transformers.AutoConfig.for_model(**architecture), transformers)
        return _wrapped(models.from_config(config, trust_remote_code=False), *UNCHANGED)
    with _explained(name, transformers):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if strays := settings.keys() - (known := config.to_dict().keys()):
        raise ConfigError(f"model.settings: {unknown('setting', min(strays), known)}")
    labels = {
        "id2label": dict(enumerate(classes)),
        "label2id": {c: n for n, c in enumerate(classes)},
    }
    config.update({**settings, **labels})
    with _explained(name, transformers):
        network, loading = models.from_pretrained(
            name,
            config=_without_code(config, transformers),
            trust_remote_code=False,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,  # on a GPU it would fetch code from the hub, and swap it in mid-run
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])})
    log.info("Starting from %s. These start afresh: %s.", name, ", ".join(new) or "none")
    for key, parameter in network.named_parameters():
        # A bias with no place for the background is that of sigmoids, which start as rarely true.
        if key in new and key.endswith(".bias") and parameter.shape == (len(classes),):
            torch.nn.init.constant_(parameter, math.log(PRIOR / (1 - PRIOR)))
    return _wrapped(network.train(), *_normalisation(name, transformers))


def _without_code(config: Any, transformers: Any) -> Any:
    """A config, or its backbone's, can name classes and kernels for transformers to fetch."""
    vars(config).pop("auto_map", None)
    if "/" in str(config._attn_implementation):
        config._attn_implementation = None
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _without_code(part, transformers)
    return config


def _wrapped(network: Any, mean: Any, std: Any) -> Detector:
    return (RtDetr if network.config.model_type in MODEL_TYPES else Detector)(network, mean, std)


def _normalisation(name: str | Path, transformers: Any) -> tuple[Any, Any]:
    if isinstance(name, Path) and not (name / "preprocessor_config.json").exists():
        log.warning(
            "%s has no preprocessor_config.json, so it gets ImageNet's normalisation.", name
        )
        return IMAGENET
    with _explained(name, transformers):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return (processor.image_mean, processor.image_std) if processor.do_normalize else UNCHANGED


@contextmanager
def _explained(name: str | Path, transformers: Any) -> Iterator[None]:
    """Without transformers' own table of the weights that do not fit, which reads as a failure."""
    voice = transformers.logging
    verbosity, had_bar = voice.get_verbosity(), voice.is_progress_bar_enabled()
    voice.set_verbosity_error()
    voice.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub's client has errors of many unrelated classes
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(f"model: cannot load {name} as a detector: {reason}") from None
    finally:
        voice.set_verbosity(verbosity)
        if had_bar:
            voice.enable_progress_bar()
