"""The daemon's side of a sandbox: the launcher, ids, cgroups and the link to each init."""
