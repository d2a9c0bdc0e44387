"""The Dockerfile language, as BuildKit reads it. Nothing here does any I/O."""
