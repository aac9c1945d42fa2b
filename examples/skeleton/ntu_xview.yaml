# The published recipe across cameras, which alone turns each clip to face the same way.
extends: ntu.yaml
data: {protocol: xview, fit: loop, normalise: view}
