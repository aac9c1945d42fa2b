"""Stoker's step of RT-DETR, against transformers' own on the same weights and random draws."""

import warnings
from collections import Counter

import pytest
import torch
import transformers
from stopping import Stopper, interrupt, training
from support import assert_not_rounded
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.loss.loss_rt_detr import RTDetrForObjectDetectionLoss

import stoker
from stoker.errors import TrainingError
from stoker.tasks.detection.losses import DenoisingGroups, GroundTruth, set_loss
from stoker.tasks.detection.model import IMAGENET, Detector, RtDetr, pretrained_detector

CLASSES, QUERIES = 3, 6
TERMS = ("loss_vfl", "loss_bbox", "loss_giou")
WIDTHS = ("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim")


def small(kind="rt_detr", **settings):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    usual = {
        **dict.fromkeys(WIDTHS, 16),
        "backbone_config": backbone,
        "freeze_backbone_batch_norms": False,
        "encoder_in_channels": [8] * 3,
        "decoder_in_channels": [16] * 3,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "decoder_layers": 2,
        "num_queries": QUERIES,
        "num_denoising": 8,
        "num_labels": CLASSES,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **usual | settings)
    network = transformers.AutoModelForObjectDetection.from_config(config)
    for module in network.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.BatchNorm2d):
            module.reset_parameters()
    return RtDetr(network, *IMAGENET).train()


def batch_of(counts, device="cpu"):
    torch.manual_seed(sum(counts))
    labels = [
        {
            "class_labels": torch.randint(CLASSES, (count,)).to(device),
            "boxes": (torch.rand(count, 4) * 0.6 + 0.05).to(device),
        }
        for count in counts
    ]
    return torch.rand(len(counts), 3, 64, 96).to(device), labels


def outcome(forward, model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    output = forward(model, *batch)
    output["loss"].backward()
    return {
        "loss": output["loss"],
        **{name: output["loss_dict"][name] for name in TERMS},
        **{name: output[name][:, -QUERIES:] for name in ("logits", "pred_boxes")},
        **{name: p.grad for name, p in model.named_parameters() if p.grad is not None},
    }


def assert_as_transformers(model, counts):
    batch = batch_of(counts)
    ours, theirs = (outcome(kind.forward, model, batch) for kind in (RtDetr, Detector))
    torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=1e-5, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("counts", [(2, 3, 1), (0, 4, 0, 1), (0, 0), (1,), (7, 2), (3, 11)])
def test_values_terms_and_gradients_are_those_of_transformers(counts, training):
    assert_as_transformers(small().train(training), counts)


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "rt_detr_v2"},
        {"num_denoising": 0},
        {"auxiliary_loss": False},
        {"use_focal_loss": False},
        {"dropout": 0.2},
        {"num_feature_levels": 4},
        {"label_noise_ratio": 1.5, "box_noise_scale": 0.4},
        {"matcher_alpha": 0.6, "matcher_gamma": 1.0, "matcher_class_cost": 30.0},
        {"matcher_bbox_cost": 0.1, "matcher_giou_cost": 9.0},
        {"focal_loss_alpha": 0.3, "focal_loss_gamma": 1.5, "weight_loss_vfl": 3.0},
        {"weight_loss_bbox": 0.5, "weight_loss_giou": 7.0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_checkpoints_settings_count(settings):
    assert_as_transformers(small(**settings), (4, 0, 3))


@pytest.mark.parametrize("seed", range(8))
def test_random_outputs_are_matched_as_transformers_matches_them(seed):
    config = transformers.RTDetrConfig(num_labels=CLASSES)
    torch.manual_seed(seed)
    _, labels = batch_of(torch.randint(40, (4,)).tolist())
    logits = (4 * torch.randn(4, 4, 30, CLASSES)).requires_grad_()
    boxes = torch.rand(4, 4, 30, 4, requires_grad=True)
    layers = logits[1:].transpose(0, 1), boxes[1:].transpose(0, 1)
    theirs, *_ = RTDetrForObjectDetectionLoss(
        logits[-1], labels, "cpu", boxes[-1], config, *layers, logits[0], boxes[0]
    )
    ours, _ = set_loss(logits, boxes, GroundTruth.of(labels), DenoisingGroups(), config)
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss, (logits, boxes))) for loss in (ours, theirs))
    )


def test_under_bf16_the_loss_is_the_fp32_loss_of_the_outputs():
    model, batch = small(), batch_of((2, 0, 3))

    def in_fp32(*arguments, enc_topk_logits, **others):
        with torch.autocast("cpu", enabled=False):
            logits = enc_topk_logits.float()
            return RTDetrForObjectDetectionLoss(*arguments, enc_topk_logits=logits, **others)

    model.network.loss_function = in_fp32
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        losses = []
        for kind in (RtDetr, Detector):
            torch.manual_seed(1)
            losses.append(kind.forward(model, *batch)["loss"])
    assert losses[0].dtype == torch.float32
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


def test_queries_can_be_learnt():
    model = small(learn_initial_query=True)
    model(*batch_of((2, 1)))["loss"].backward()
    assert model.network.model.weight_embedding.weight.grad.any()


def test_a_model_that_gives_nan_fails_as_any_other(train):
    class Spoil(stoker.Callback):
        def on_start(self, event):
            head = event.model.network.model.enc_bbox_head
            torch.nn.init.constant_(head.layers[-1].bias, torch.nan)

    with pytest.raises(TrainingError, match="step 1"):
        train(callbacks=[Spoil()])


def test_only_rt_detr_gets_this_loss():
    def built(config):
        architecture = config.to_dict()
        with torch.device("meta"):
            return pretrained_detector(name="", settings={}, classes=[], architecture=architecture)

    assert type(built(small("rt_detr_v2").network.config)) is RtDetr
    assert type(built(transformers.YolosConfig(num_hidden_layers=1))) is Detector


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen[function.overloadpacket.__name__] += 1
        return function(*arguments, **keywords or {})


def test_a_step_reads_no_values_and_does_not_grow_with_the_batch():
    model, seen = small(), []
    for counts in [(1, 1), (1, 2), (4, 0, 9, 2, 1, 1)]:  # the first fills the caches
        batch = batch_of(counts)
        model.zero_grad()
        with Counting() as counting:
            model(*batch)["loss"].backward()
        seen.append(counting.seen)
    assert seen[1] == seen[2] and not seen[1].keys() & {"_local_scalar_dense", "nonzero"}


@pytest.mark.gpu
@pytest.mark.emulated(inexact="deformable attention samples a grid")
def test_a_gpu_gives_the_same_loss_and_is_waited_for_once():
    model, counts = small().eval(), (2, 0, 7)
    expected = model(*batch_of(counts))["loss"]
    batch = batch_of(counts, "cuda")
    with torch.backends.cudnn.flags(enabled=False):  # its TF32 could pick other queries
        assert model.cuda()(*batch)["loss"].item() == pytest.approx(expected.item(), rel=0.01)
    model.train()(*batch)["loss"].backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(*batch)["loss"].backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchroniz" in str(w.message)]
    assert len(waits) == 1, waits


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.emulated(inexact="deformable attention samples a grid", waits="for the matching")
def test_it_trains_and_predicts_on_a_gpu(train, precision):
    result = train(device="cuda", precision=precision, epochs=2, workers=0)
    assert 0 < result.metrics["valid"]["loss"] < 1000
    for device in ("cuda", "cpu"):
        found = stoker.load(result.directory, {"device": device}).predict("images")
        assert len(found) == 6 * 5 * 2 and all(0 <= box["score"] <= 1 for box in found)


@pytest.mark.gpu
@pytest.mark.emulated(inexact="deformable attention samples a grid", waits="for the matching")
def test_on_a_gpu_it_resumes_and_its_scores_keep_their_bits(tiny):
    job = training(tiny, {"device": "cuda", "precision": "bf16", "epochs": 2, "workers": 0})
    with pytest.raises(KeyboardInterrupt):
        job("runs", [Stopper(2, interrupt)])
    (result,) = job("runs", [stopper := Stopper()])
    assert stopper.starts == [2] and not result.exact
    raw = stoker.load(result.directory, {"device": "cuda"}).predict("images", "raw")
    assert_not_rounded(raw["logits"])
    assert_not_rounded(raw["pred_boxes"])
