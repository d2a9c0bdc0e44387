"""Names and places that the daemon and its workers must agree on."""

# What every init calls itself. The daemon knows a process inside a capsule by an ancestor of this name.
INIT_NAME = "capsule-init"
HOSTNAME = "capsule"
# The default user of the `host` image.
HOST_USER = "capsule"
HOST_UID = 1000
SECRETS = "/mnt/secrets"
# Files in memory that the init makes. Users can open those that they may, but not list them.
PROVIDED = "/dev/.capsule"
# Where the HTTP proxy of version 0.1.0 listened.
PROXY = ("127.0.0.1", 15128)
# Where a capsule sends its name queries, and the addresses that stand for names there. No real host has any of them.
RESOLVER = "169.254.53.53"
NAMED_ADDRESSES = "198.18.0.0/15"
# The variables by which programs find a bundle of certificates to trust.
TRUST_VARIABLES = """
    SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT CARGO_HTTP_CAINFO
    NPM_CONFIG_CAFILE AWS_CA_BUNDLE DENO_CERT
""".split()
# Where `mke2fs` and `mount` are looked for.
TOOLS_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# Remedies that either side may have to name.
MORE_IDS = "install newuidmap and give the daemon's user 65,536 ids in /etc/subuid and /etc/subgid, or run it as root"
AS_HOST_ROOT = (
    "writing through as the host's root could leave setuid programs there;"
    " use the mode overlay, give the folder to another user, or set asHostRoot"
)
