"""The fork server that makes inits and helpers."""
