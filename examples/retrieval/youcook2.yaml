# COOT's published recipe for YouCook2 with HowTo100M features. It has not been run, for want of
# the data. Put the authors' folder `youcook2` beside this file, and correct the names to its own.
task: retrieval
data:
  train:
    meta: youcook2/meta_100m.json
    split: train
    views:
      video: youcook2/video_feat_100m.h5
      text: youcook2/text_feat_youcook2_meta_all_transformers_bert-base-uncased_bert_paper_-2,-1.h5
  valid: {split: val}
model: {type: coot, dropout: 0.05}
loss: {type: max_margin, margin: 0.2, cluster: 1, cycle: 0.001}
optimizer: {type: radam, lr: 9e-4, betas: [0.56, 0.98]}
schedule: {type: plateau, patience: 5 epochs, factor: 0.1}
monitor: r@1
epochs: 100
batch_size: 64
