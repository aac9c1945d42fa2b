# Blood cells, on a CPU. Put the BCCD folder of github.com/Shenggan/BCCD_Dataset beside this file.
task: detection
data:
  train: BCCD/ImageSets/Main/train.txt
  valid: BCCD/ImageSets/Main/val.txt
  test: BCCD/ImageSets/Main/test.txt
  size: [224, 288]
  augment: {vertical_flip: 0.5}   # a slide has no up
model: {type: rtdetr, backbone: resnet18, queries: 100, denoising: 50}
freeze: "*.embedder"              # the backbone's stem
precision: bf16                   # for a CPU with AVX-512 BF16 or AMX; on others, fp32 is faster
epochs: 32
batch_size: 4
eval_every: {every: 4 epochs, after: 75%, then: 2 epochs}
