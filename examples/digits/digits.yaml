# Run make_table.py first.
task: tabular
data:
  train: digits.csv
  target: digit
  test: 0.2
