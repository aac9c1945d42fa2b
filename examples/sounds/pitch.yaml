# With a pitch.csv beside it: stoker train pitch.yaml
task: pitch.py:Pitch
data: {train: pitch.csv, seconds: 0.5, valid: 0.3, test: {share: 0.2, by: room}}
