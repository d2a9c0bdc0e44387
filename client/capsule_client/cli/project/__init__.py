"""`capsule here`: a project's own capsule, with the caller's tools and none of their credentials."""
