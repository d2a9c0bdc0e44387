"""Names and places that the daemon and its workers must agree on."""

# What every init calls itself. The daemon knows a process inside a capsule by an ancestor of this name.
INIT_NAME = "capsule-init"
HOSTNAME = "capsule"
# The default user of the `host` image.
HOST_USER = "capsule"
HOST_UID = 1000
SECRETS = "/mnt/secrets"
# Away from the ports that servers usually take, and below those that the kernel hands out.
PROXY = ("127.0.0.1", 15128)
# With `full` networking, pasta answers name queries at this address.
RESOLVER = "169.254.53.53"
# Where `mke2fs` and `mount` are looked for.
TOOLS_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# Remedies that either side may have to name.
MORE_IDS = "install newuidmap and give the daemon's user 65,536 ids in /etc/subuid and /etc/subgid, or run it as root"
AS_HOST_ROOT = (
    "writing through as the host's root could leave setuid programs there;"
    " use the mode overlay, give the folder to another user, or set asHostRoot"
)
