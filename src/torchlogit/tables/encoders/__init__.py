"""Encode typed columns as a feature matrix, from statistics of the training rows."""
