# Logs the two-input example to MLflow. From this folder: stoker train tracked.yaml
extends: ../two_inputs/two_inputs.yaml
callbacks:
  - {type: tracking.py:MLflow, store: mlruns, experiment: wear}
