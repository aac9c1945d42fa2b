from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from stoker.accel.kernels import all_products, keeps_precision
from stoker.data.batches import Placement, stack_samples, tensors_of
from stoker.experiment.build import prepare_data
from stoker.experiment.plan import resolve
from stoker.tasks.detection.model import pretrained_detector, rtdetr, transplant
from stoker.tasks.detection.task import Detection


@pytest.fixture(scope="module")
def r18():
    return rtdetr(num_classes=80, pretrained=False)


def test_r18_is_the_published_model_and_starts_as_it_does(r18):
    assert sum(parameter.numel() for parameter in r18.parameters()) == 20_184_464
    norms = [module for module in r18.modules() if isinstance(module, nn.BatchNorm2d)]
    assert len(norms) > 60 and all((norm.weight == 1).all() for norm in norms)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        output = r18.eval()(torch.rand(1, 3, 128, 128))
    assert 0.003 < output["logits"].sigmoid().median() < 0.03
    assert output["pred_boxes"].dtype == output["logits"].dtype == torch.float32
    assert set((100 * output["pred_boxes"][..., 2]).round().flatten().tolist()) <= {5, 10, 20}


def test_the_backbone_computes_what_the_plain_resnet_does(r18):
    plain, deep = timm.create_model("resnet18").eval(), r18.network.model.backbone.model.eval()
    for norm in (module for module in plain.modules() if isinstance(module, nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(values, 0.5, 1)
    transplant(plain, deep)
    images = 5 * torch.rand(2, 3, 32, 64) - 2.5
    with torch.no_grad():
        expected = plain.maxpool(plain.act1(plain.bn1(plain.conv1(images))))
        torch.testing.assert_close(deep.embedder(images), expected, atol=1e-3, rtol=1e-3)
        for number, stage in enumerate(deep.encoder.stages, 1):
            # Where each 2×2 block is even, a shortcut that pools gives what one that skips does.
            given = torch.rand(2, expected.shape[1], 2, 2).repeat_interleave(2, 2)
            given = given.repeat_interleave(2, 3)
            expected = getattr(plain, f"layer{number}")(given)
            torch.testing.assert_close(stage(given), expected, atol=1e-3, rtol=1e-3)


class Fixed(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits, self.seen = torch.tensor([logits]), []

    def forward(self, images, labels=None):
        self.seen.append((tuple(images.shape[2:]), labels))
        boxes = torch.tensor([[[0.5, 0.5, 0.2, 0.4], [0.9, 0.1, 0.4, 0.1]]])
        return {"logits": self.logits, "pred_boxes": boxes, "loss": torch.tensor(3.0)}


def test_scores_are_sigmoids_unless_there_is_a_background():
    task, batch = Detection(["a", "b"]), (torch.zeros(1, 3, 32, 32),)
    found = task.predict(Fixed([[0.0, 2], [1, -9]]), batch)
    assert found["labels"].tolist() == [[1, 0, 0, 1]]
    torch.testing.assert_close(found["scores"], torch.tensor([[2.0, 1, 0, -9]]).sigmoid())
    expected = torch.tensor([[0.4, 0.3, 0.6, 0.7], [0.7, 0.05, 1, 0.15]])
    torch.testing.assert_close(found["boxes"][0, :2], expected)
    found = task.predict(Fixed([[0.0, 2, 9], [0, 0, 0]]), batch)
    assert found["scores"][0, 0] == pytest.approx(1 / 3) and found["labels"].max() == 1


def test_the_loss_is_summed_over_single_objects_at_one_of_the_scales():
    boxes = torch.tensor([[20.0, 10, 60, 30], [0, 0, 9, 9], [0, 0, 200, 100]])
    target = {"boxes": boxes, "labels": torch.tensor([1, 0, 0]), "size": torch.tensor([100, 200])}
    batch = torch.zeros(1, 3, 64, 128), [target | {"iscrowd": torch.tensor([0, 1, 0])}]
    task, model = Detection(["a", "b"], [64, 192]), Fixed([[0.0, 0], [0, 0]])
    torch.manual_seed(0)
    assert all(task.loss(model, batch)[:2] == (6, 2) for _ in range(12))
    assert {size for size, _ in model.seen} == {(32, 64), (96, 192)}
    task.loss(model.eval(), batch)
    size, (labels,) = model.seen[-1]
    assert size == (64, 128) and labels["class_labels"].tolist() == [1, 0]
    torch.testing.assert_close(labels["boxes"], torch.tensor([[0.2] * 4, [0.5, 0.5, 1, 1]]))


@pytest.mark.skipif(not keeps_precision(), reason="oneDNN would round to bf16 here")
def test_the_faster_linear_kernel_agrees_on_tokens():
    layer, tokens = nn.Linear(256, 128), torch.randn(300, 2, 256, requires_grad=True)

    def loss():
        return layer(tokens.transpose(0, 1)).relu_().square().mean((0, 2))[::7].sum()

    wanted = (tokens, *layer.parameters())
    with all_products():
        ours = torch.autograd.grad(loss(), wanted)
    theirs = torch.autograd.grad(loss(), wanted)
    torch.testing.assert_close(ours, theirs)


def test_targets_stay_on_the_host_until_the_task_has_joined_them(tiny):
    prepared = prepare_data(resolve(tiny, ()))
    scenes = prepared.splits["valid"].data
    images, targets = Placement(torch.device("meta"))(stack_samples([scenes[0], scenes[1]]))
    assert images.is_meta and not tensors_of(targets)
    model = Fixed([[0.0, 0], [0, 0]])
    assert Detection(["a", "b"]).loss(model, (images, targets)).count == 3
    assert all(tensor.is_meta for tensor in tensors_of(model.seen[0][1]))


def test_a_folder_without_a_processor_is_normalised_as_its_kind_is(tiny):
    from transformers import RTDetrImageProcessor

    model = pretrained_detector(name=Path("Tiny"), settings={}, classes=["ball"])
    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    theirs = RTDetrImageProcessor()(pixels, do_resize=False, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(model.normalised(pixels / 255), theirs)
