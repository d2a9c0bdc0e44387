"""Git's files and their formats. No git is run: a capsule's repository is untrusted, and its image may have none."""
