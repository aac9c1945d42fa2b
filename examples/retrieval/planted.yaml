# COOT on made-up files in its real format. First run: python make_planted.py
task: retrieval
data:
  train:
    meta: planted/meta_all.json
    split: train
    views: {video: planted/video.h5, text: planted/text.h5}
  valid: {split: val}
  test: {split: test}
model: {type: coot, width: 64, heads: 2}  # small, for a CPU
epochs: 10
