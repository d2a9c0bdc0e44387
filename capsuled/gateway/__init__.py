"""The gateway: a process with no privilege, one for each user, that parses the DNS, TLS and HTTP of capsules.

It decides nothing and dials nobody. The daemon gives it bytes, or two sockets that are already connected.
"""
