"""Regression and classification from a table."""
