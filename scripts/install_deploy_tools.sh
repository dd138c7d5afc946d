#!/usr/bin/env bash
# Installs the programs that tests/deploy needs into .tools/bin. Needs micromamba and Debian's apt.
# It starts no service, and does nothing when they are there already.
set -euo pipefail

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"

missing() {
    for program in "$@"; do
        [[ -x "$tools/bin/$program" ]] || return 0
    done
    return 1
}

if missing helm etcd kube-apiserver kubectl bwrap; then
    [[ -d "$tools/conda-meta" ]] && action=install || action=create
    micromamba "$action" --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
        kubernetes-helm kubernetes-server kubernetes-client etcd bubblewrap
fi

# Unpacked and not installed, as Debian's package would start a Prometheus of its own.
if missing prometheus promtool; then
    download="$(mktemp -d)"
    trap 'rm -rf "$download"' EXIT
    chmod 755 "$download"
    cd "$download"
    apt-get download -qq prometheus 2>/dev/null || { apt-get update -qq && apt-get download -qq prometheus; }
    # From Debian 13 on, promtool is a package of its own.
    if apt-cache show promtool >/dev/null 2>&1; then apt-get download -qq promtool; fi
    for package in *.deb; do dpkg-deb --extract "$package" root; done
    install root/usr/bin/prometheus root/usr/bin/promtool "$tools/bin"
fi

echo "The deployment tools are in $tools/bin"
