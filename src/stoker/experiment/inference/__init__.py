"""Using finished runs: loading, predicting, averaging and intervals."""
