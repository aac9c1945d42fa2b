# EfficientGCN-B0's published recipe, for a GPU. Put NTU RGB+D's .skeleton files in ./ntu.
# For B2 or B4, add model.scale=2 or model.scale=4 to the command.
task: skeleton
data:
  train: ntu
  protocol: xsub       # or xsub120 or xset120; xview has a file of its own
  valid: null          # all of the training side is trained on, and the last weights are kept
  frames: 288
  fit: pad
  normalise: none
  augment: none
model: {type: efficientgcn, scale: 0, layer: sg}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {type: cosine, warmup: 10 epochs}
epochs: 70
batch_size: 16
drop_last: true
