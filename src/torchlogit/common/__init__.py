"""Errors, array utilities, atomic files and other services that every package may use."""
