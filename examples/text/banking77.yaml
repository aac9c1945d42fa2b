# BANKING77: 77 intents of a bank's customers. Put its train.csv and test.csv beside this file.
task: text
data:
  train: train.csv
  test: test.csv
  text: text
  target: category
model: sentence-transformers/all-MiniLM-L6-v2
