"""Loading a trained model, predicting with it, and exporting it."""
