"""Recording a capsule's files, bringing them back, and making layers of them. Runs with the launcher's privileges."""
