# COOT's published recipe for ActivityNet Captions. It has not been run, for want of the data.
# Put the authors' folder `activitynet` beside this file, and correct the names below to its own.
task: retrieval
data:
  train:
    meta: activitynet/meta_all.json
    split: train
    views:
      video: activitynet/features/ICEP_V3_global_pool_skip_8_direct_resize
      text: activitynet/text_feat_activitynet_meta_all_transformers_bert-base-uncased_bert_paper_-2,-1.h5
  valid: {split: val_1}
model: {type: coot, dropout: 0.025}
loss: {type: max_margin, margin: 0.2, cluster: 1, cycle: 0.01}
optimizer: {type: adam, lr: 1e-3, weight_decay: 2e-5}
schedule: {type: plateau, warmup: 3 epochs, patience: 2 epochs, factor: 0.1}
monitor: r@1
epochs: 100
batch_size: 64
