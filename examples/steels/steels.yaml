# Matbench's steels task (Dunn et al., with data from Citrine): the yield strength of 312 alloys,
# from their chemical formulas alone. The table, with the columns `formula` and `target` in
# Matbench's order, is not shipped. Put it beside this file, or name it with data.train=PATH.
task: tabular
data:
  train: steels_yield.csv
  target: target
  types: {formula: composition}    # needs the extra `materials`
folds: {count: 5, seed: 18012019}  # Matbench's own
loss: mae                          # what the benchmark scores
