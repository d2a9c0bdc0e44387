"""The state folder: its layout and its database."""
