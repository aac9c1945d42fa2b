# A family of your own. Put 16-bit WAV files in clips/CLASS/, then: stoker train sounds.yaml
task: sounds.py:Sounds
data: {train: clips, seconds: 0.5}
model: {type: cnn, width: 16}
folds: 3
