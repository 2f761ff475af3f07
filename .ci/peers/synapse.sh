#!/bin/bash
# Installs Synapse, the homeserver that the Matrix tests start, and a client for encrypted rooms.
set -euo pipefail

prefix=/usr/local/lib/nacelle-peers/synapse
packages=(matrix-synapse==1.163.0 'matrix-nio[e2e]==0.26.0')

if [ -f "$prefix/installed" ] && [ "$(cat "$prefix/installed")" = "${packages[*]}" ]; then
    exit 0
fi
rm -rf "$prefix"
python3 -m venv "$prefix"
"$prefix/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"
echo "${packages[*]}" >"$prefix/installed"
