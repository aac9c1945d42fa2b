"""`stoker export`: an ONNX model and its contract, checked against `predict`."""
