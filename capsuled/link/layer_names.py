"""Naming layers by their content."""

import base64
import hashlib


def layer_name(content: object) -> str:
    """Derive a layer's name. It is short, since mount options hold one page, yet too long for anyone to forge."""
    return base64.urlsafe_b64encode(hashlib.sha256(ascii(content).encode()).digest()[:12]).decode()
