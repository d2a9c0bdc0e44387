"""Recording a capsule's files and bringing them back. Runs with the launcher's privileges."""
