# A variational autoencoder with a KL warm-up. From this folder: stoker train vae.yaml
task: {type: bars.py:Evidence, warmup: 0.3}
data:
  train: {type: bars.py:bars, count: 4096}
  valid: 0.1
model: {type: bars.py:VAE, width: 64, latent: 8}
optimizer: {type: adam, lr: 5e-3}
monitor: {metric: loss/bound, mode: min}    # the loss itself is lowest before the warm-up ends
epochs: 30
batch_size: 64
