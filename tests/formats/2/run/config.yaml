task: {type: tabular}
data:
  train: /project/houses.csv
  valid: {share: 0.2}
  test: {share: 0.2}
  split_seed: 0
  positive: null
  target: [price]
  kind: auto
  features: null
  drop: []
  id: id
  types: {}
  header: true
  missing: []
  decimal: null
  day_first: null
  labels: {}
model:
  type: mlp
  hidden: [16, 16]
  dropout: 0.1
  batch_norm: false
  activation: relu
loss: {type: /project/own.py:loss}
output: null
metrics: null
optimizer:
  type: adamw
  groups: []
  lr: 0.03
optimizers: null
schedule: {type: plateau, warmup: null, patience: 1 epoch, factor: 0.1, floor: 0.0, min_delta: 0.0, relative: false}
epochs: 3
steps: null
batch_size: 8
micro_batch: null
eval_batch_size: auto
shuffle: auto
drop_last: auto
collate: null
input_dtype: null
target_dtype: null
clip_norm: null
clip_value: null
ema: 0.5
swa: null
precision: auto
weights: null
freeze:
  params: ['3']
  until: null
valid_sets: null
monitor: null
early_stopping: {patience: 9 epochs, min_delta: 0.0, relative: false}
eval_every: null
seed: 0
sync_bn: false
log_every: null
time_limit: null
checkpoint: {every: 5 steps, keep: 2}
device: auto
devices: auto
find_unused_parameters: false
workers: auto
threads: auto
compile: auto
deterministic: auto
callbacks: []
trackers: []
seeds: null
folds: null
sweep: null
stack: auto
group: null
name: null
