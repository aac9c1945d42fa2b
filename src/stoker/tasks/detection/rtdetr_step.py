"""RT-DETR from images and labels to its loss, on transformers' own layers.

transformers' `forward` makes the host wait for the device dozens of times, and launches most of
its kernels for one image or one head. It is still what predicts.
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.tasks.detection.denoising import Groups, Truth, noisy_copies
from stoker.tasks.detection.detector import Detector
from stoker.tasks.detection.set_loss import set_loss

MODEL_TYPES = ("rt_detr", "rt_detr_v2")


class RtDetr(Detector):
    def train(self, mode: bool = True) -> Self:
        """In training, an encoder layer waits for the device to look for infinities, which a
        closing LayerNorm cannot give. All else that its own flag does is to turn on dropout."""
        super().train(mode)
        config = self.network.config
        if not (config.dropout or config.normalize_before):
            for stage in self.network.model.encoder.aifi:
                for layer in stage.layers:
                    layer.training = False
        return self

    def forward(
        self, images: Tensor, labels: list[dict[str, Tensor]] | None = None
    ) -> dict[str, Any]:
        if labels is None:
            return super().forward(images)
        config, truth = self.network.config, Truth.of(labels)
        groups = Groups.fitting(truth, config.num_denoising if self.training else 0)
        logits, boxes = self._heads(self._features(images), truth, groups)
        with torch.autocast(images.device.type, enabled=False):
            loss, terms = set_loss(logits.float(), boxes.float(), truth, groups, config)
        last = -1, slice(None), slice(groups.queries, None)
        return {"logits": logits[last], "pred_boxes": boxes[last], "loss": loss, "loss_dict": terms}

    def _features(self, images: Tensor) -> list[Tensor]:
        model = self.network.model
        maps = model.backbone.model(self.normalised(images)).feature_maps
        maps = [project(each) for project, each in zip(model.encoder_input_proj, maps, strict=True)]
        maps = model.encoder(maps).last_hidden_state
        # Any further levels are made from the coarsest map.
        projections = enumerate(model.decoder_input_proj)
        return [project(maps[min(level, len(maps) - 1)]) for level, project in projections]

    def _heads(self, maps: list[Tensor], truth: Truth, groups: Groups) -> tuple[Tensor, Tensor]:
        """The logits and boxes of the encoder and of each decoder layer: (head, batch, query, _)"""
        model, config = self.network.model, self.network.config
        shapes = [tuple(each.shape[2:]) for each in maps]
        tokens = torch.cat([each.flatten(2).transpose(1, 2) for each in maps], 1)
        queries, logits, boxes = self._proposals(tokens, shapes)
        starts, mask = boxes.detach(), None
        if groups.number:
            classes, copies = noisy_copies(truth, groups, config)
            queries = torch.cat([model.denoising_class_embed(classes), queries], 1)
            starts = torch.cat([copies, starts], 1)
            mask = groups.mask(config.num_queries, tokens.device)
        decoded = model.decoder(
            inputs_embeds=queries,
            encoder_hidden_states=tokens,
            encoder_attention_mask=mask,
            reference_points=starts,
            spatial_shapes=torch.tensor(shapes),  # is only checked, which is free on the host
            spatial_shapes_list=shapes,
        )

        def joined(first: Tensor, layers: Tensor) -> Tensor:
            if not config.auxiliary_loss:
                return layers[None, :, -1]
            padded = F.pad(first, (0, 0, groups.queries, 0))
            return torch.cat([padded[None], layers.transpose(0, 1)])

        return (
            joined(logits, decoded.intermediate_logits),
            joined(boxes.sigmoid(), decoded.intermediate_reference_points),
        )

    def _proposals(
        self, tokens: Tensor, shapes: list[tuple[int, ...]]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that score best, as queries, with their logits and those of their boxes."""
        model, config = self.network.model, self.network.config
        anchors, is_inside = model.generate_anchors(
            tuple(shapes), device=tokens.device, dtype=tokens.dtype
        )
        tokens = model.enc_output(tokens * is_inside.to(tokens.dtype))
        logits = model.enc_score_head(tokens)
        best = logits.detach().amax(2).topk(config.num_queries).indices[..., None]
        tokens, logits, anchors = (
            each.expand(len(best), -1, -1).gather(1, best.expand(-1, -1, each.shape[2]))
            for each in (tokens, logits, anchors)
        )
        boxes = model.enc_bbox_head(tokens) + anchors
        if config.learn_initial_query:
            return model.weight_embedding.weight.expand_as(tokens), logits, boxes
        return tokens.detach(), logits, boxes
