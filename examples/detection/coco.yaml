# RT-DETR-R18's published recipe, for GPUs. Put COCO's 2017 folders and `annotations` in ./coco.
task: detection
data:
  train: coco/annotations/instances_train2017.json
  valid: coco/annotations/instances_val2017.json
  size: 640
  scales: [480, 512, 544, 576, 608, 640, 640, 640, 672, 704, 736, 768, 800]
  augment: strong
model: {type: rtdetr, backbone: resnet18}
optimizer:
  type: adamw
  lr: 1e-4
  weight_decay: 1e-4
  groups:
    - {params: "*.backbone.*.normalization", lr: 1e-5, weight_decay: 0}
    - {params: "*.backbone", lr: 1e-5}
    - params: ["*.bias", "*norm*", "*_input_proj.*.1.weight", "*.enc_output.1.weight"]
      weight_decay: 0
schedule: constant
clip_norm: 0.1
ema: 0.9999
precision: fp16
sync_bn: true
devices: 4
epochs: 72
batch_size: 16
drop_last: true
