"""Overlays of host folders: copying one, and carrying changes between it and the capsule's copy.

A manifest records what both sides last agreed on. A sync and an apply are the same work in opposite directions: scan
one side against the manifest, plan against the other, and write.

All of this runs in a helper. The host is read and written with the caller's rights, and the copy with the launcher's.
"""
