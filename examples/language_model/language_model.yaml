# A character-level language model on a stream. From this folder: stoker train language_model.yaml
task: characters.py:NextCharacter
data:
  train: {type: characters.py:Lines, seed: 0}
  valid: {type: characters.py:Lines, seed: 1, count: 200}
collate: characters.py:pad
model: {type: characters.py:CharacterModel, width: 96}
optimizer: {type: adamw, lr: 1e-2}
schedule: {type: cosine, warmup: 5%}
clip_norm: 1.0
steps: 400
batch_size: 32
micro_batch: 16    # the gradient is still that of the mean over all 32 lines' characters
callbacks: [characters.py:Writer]
