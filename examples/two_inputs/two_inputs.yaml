# Your own model and Dataset. From this folder: stoker train two_inputs.yaml
task: custom
data:
  train: {type: machines.py:Machines, count: 2000}
  valid: 0.1
  test: 0.1
model: {type: machines.py:WearModel, width: 32}
loss: mse
metrics: [rmse, r2]
optimizer: {type: adamw, lr: 5e-3}
schedule: {type: cosine}
epochs: 10
batch_size: 64
