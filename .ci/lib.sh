# shellcheck shell=bash
# Shared by .ci/run and its steps, which run from the repository's root.
set -euo pipefail

TARGET=${CARGO_TARGET_DIR:-$PWD/target}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Runs apt-get for one step at a time, without starting services.
apt_get() {
    flock --close .ci/lib.sh bash -c 'source .ci/lib.sh; as_root "$@"' bash \
        env DEBIAN_FRONTEND=noninteractive RUNLEVEL=1 apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

# Installs the Debian packages that are missing.
need_packages() {
    local missing=() package
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    apt_get update
    apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Prints the path of the integration test called $1. Choosing a package instead of the workspace
# would choose other features too, and build everything again.
test_program() {
    cargo test --locked --workspace --test "$1" --no-run --message-format json-render-diagnostics |
        sed -n "s|.*\"executable\":\"\([^\"]*/deps/$1-[^\"]*\)\".*|\1|p" | grep .
}

# Installs the build that the tests use under a name of its own, and prints the prefix.
debug_install() {
    cargo xtask install --debug --as-tested --prefix "$TARGET/ci/$1" >&2
    echo "$TARGET/ci/$1"
}
