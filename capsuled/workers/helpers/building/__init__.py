"""The work of a build: reading its sources, writing them into a step, and making layers of steps."""
