"""Writes scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak) as a table."""

from pathlib import Path

from sklearn.datasets import load_digits

table = load_digits(as_frame=True).frame.rename(columns={"target": "digit"})
table.to_csv(Path(__file__).with_name("digits.csv"), index=False)
