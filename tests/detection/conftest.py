import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import stoker

COLOURS = {"ball": (230, 40, 40), "crate": (40, 60, 230)}
CATEGORY_IDS = {"ball": 7, "crate": 90}


@pytest.fixture
def shapes():
    """Writes pictures of balls and crates to `images`. Returns (name, width, height, boxes)."""

    def write(count=6, folder="images", seed=0):
        random, written = np.random.default_rng(seed), []
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            width, height = (96, 64) if number % 2 else (80, 100)
            image, boxes = Image.new("RGB", (width, height), (200, 200, 190)), []
            for half in range(0 if number == 2 else 1 + number % 2):
                name = list(COLOURS)[(number // 2 + half + number) % 2]
                wide, high = random.integers(18, 34, 2).tolist()
                x = half * width // 2 + int(random.integers(width // 2 - wide))
                y = int(random.integers(height - high))
                pen = ImageDraw.Draw(image)
                shape = pen.ellipse if name == "ball" else pen.rectangle
                shape((x, y, x + wide - 1, y + high - 1), fill=COLOURS[name])
                boxes.append((name, x, y, x + wide, y + high))
            (image.convert("L") if number == 4 else image).save(f"{folder}/p{number}.png")
            written.append((f"p{number}.png", width, height, boxes))
        return written

    return write


@pytest.fixture
def write_coco():
    def write(pictures, path="boxes.json", ids=CATEGORY_IDS):
        images = [
            {"id": f"id-{name}", "file_name": name, "width": width, "height": height, "day": n // 2}
            for n, (name, width, height, _) in enumerate(pictures)
        ]
        annotations = [
            {"image_id": f"id-{name}", "category_id": ids[label], "bbox": [x, y, r - x, b - y]}
            | dict(*extra)
            for name, _, _, boxes in pictures
            for label, x, y, r, b, *extra in boxes
        ]
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        document = {"images": images, "annotations": annotations, "categories": categories}
        Path(path).write_text(json.dumps(document))
        return Path(path)

    return write


@pytest.fixture
def tiny(shapes, write_coco):
    """A config whose model is a real RT-DETR, but a very small one, in a folder."""
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    backbone = RTDetrResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[3, 4],
    )
    config = RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[8, 8],
        feat_strides=[16, 32],
        num_feature_levels=2,
        decoder_in_channels=[16, 16],
        **dict.fromkeys(
            ["encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 16
        ),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        encoder_layers=0,
        decoder_layers=1,
        num_queries=5,
        num_denoising=4,
        num_labels=11,
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    model = RTDetrForObjectDetection(config)
    # Random boxes would be slivers, whose overlaps turn on the hundredth of a pixel.
    for parameter in model.model.enc_bbox_head.layers[-1].parameters():
        torch.nn.init.constant_(parameter, 0.0 if parameter.ndim == 2 else 1.0)
    model.save_pretrained("Tiny")
    data = {"train": str(write_coco(shapes())), "valid": {"where": {"day": 2}}, "size": 64}
    return {"task": "detection", "data": data, "model": "./Tiny", "epochs": 1, "batch_size": 2}


@pytest.fixture
def train(tiny):
    return lambda **overrides: stoker.train(tiny, overrides, verbose=0)[0]
