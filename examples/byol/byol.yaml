# BYOL, whose teacher follows the student after each update. From this folder: stoker train byol.yaml
task: {type: tones.py:Bootstrap, momentum: 0.9}
data:
  train: {type: tones.py:tones, count: 4096}
model: {type: tones.py:Pair, width: 64}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: cosine}
steps: 1000
batch_size: 128
