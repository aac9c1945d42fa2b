# A small GAN, with an optimiser for each side. From this folder: stoker train gan.yaml
task: ring.py:Adversarial
data:
  train: {type: ring.py:ring, count: 4096}
model: {type: ring.py:Rivals, width: 64}
optimizers:    # in this order, on every batch
  critic: {type: adam, lr: 4e-3, betas: [0.5, 0.99], params: "critic.*"}
  generator: {type: adam, lr: 1e-3, betas: [0.5, 0.99], params: "generator.*"}
schedule: {type: cosine}
ema: 0.99
steps: 2000
batch_size: 128
