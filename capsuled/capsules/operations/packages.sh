# Runs in the capsule as its root, under sh or bash, with $action (install or remove) and $package set.

apt_get() {
    apt-get -y -q -o APT::Cmd::Pattern-Only=true -o DPkg::Lock::Timeout=120 -o Dpkg::Use-Pty=0 \
        -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold "$@"
}

# Packages that are neither installed nor removed, each with the version that was last configured, if any.
unfinished() {
    dpkg-query -W -f '${db:Status-Status} ${binary:Package} ${Config-Version}\n' |
        while read -r status name configured; do
            case $status in installed | not-installed | config-files) ;; *) echo "$name $configured" ;; esac
        done
}

# Take out what never worked, and install again what once did.
roll_back() {
    unfinished | while read -r name configured; do
        [ "$configured" ] || dpkg --purge --force-depends --force-remove-reinstreq "$name" </dev/null
    done
    timeout 120 dpkg --configure -a
    for name in $(unfinished | cut -d' ' -f1); do apt_get install --reinstall -- "$name"; done
    apt_get install --fix-broken
}

with_apt() {
    export DEBIAN_FRONTEND=noninteractive APT_LISTCHANGES_FRONTEND=none UCF_FORCE_CONFFOLD=1
    if [ "$(unfinished)$(ls /var/lib/dpkg/updates)" ]; then
        timeout 120 dpkg --force-confdef --force-confold --configure -a && [ -z "$(unfinished)" ] || roll_back
    fi
    if [ "$action" = install ]; then
        set -- install --no-install-recommends --no-remove -- "$package"
        # Lists that are missing or out of date show as a package that cannot be found or fetched.
        ls /var/lib/apt/lists/*Packages* >/dev/null 2>&1 && apt_get --download-only "$@" >/dev/null 2>&1 || apt_get update
    else
        set -- remove -- "$package"
    fi
    apt_get "$@" && return
    code=$?
    [ -z "$(unfinished)" ] || roll_back >/dev/null 2>&1
    return $code
}

with_apk() {
    apk fix --no-progress >/dev/null 2>&1
    if [ "$action" = install ]; then
        apk add --no-progress --update-cache -- "$package"
    else
        apk del --no-progress -- "$package"
    fi
}

with_dnf() {
    "$1" -y --setopt=install_weak_deps=0 "$action" "$package"
}

if command -v apt-get >/dev/null; then
    with_apt
elif command -v apk >/dev/null; then
    with_apk
elif manager=$(command -v dnf || command -v microdnf || command -v yum); then
    with_dnf "$manager"
else
    echo "the image has none of apt, apk and dnf" >&2
    exit 127
fi
