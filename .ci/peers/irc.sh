#!/bin/bash
# Installs the IRC server that the example channel is tested against, and checks the Python that the
# channel tests run: that example, and the Matrix client.
set -euo pipefail

prefix=/usr/local/lib/nacelle-peers/irc
checkers=(ruff==0.17.8 mypy==2.5.0)

if ! [ -f "$prefix/installed" ] || [ "$(cat "$prefix/installed")" != "${checkers[*]}" ]; then
    rm -rf "$prefix"
    python3 -m venv "$prefix"
    "$prefix/bin/pip" install --quiet --disable-pip-version-check "${checkers[@]}"
    apt-get update --quiet=2
    apt-get install --quiet=2 --no-install-recommends libident libgnutls30 >/dev/null
    # Unpacked rather than installed, so that no system daemon starts.
    (cd "$prefix" && apt-get download --quiet=2 ngircd && dpkg --extract ngircd_*.deb root)
    echo "${checkers[*]}" >"$prefix/installed"
fi

cd "$(dirname "$0")/../.."
scripts=(examples/channels/irc.py tests/it/channels/matrix/client.py)
"$prefix/bin/ruff" check --quiet --no-cache --line-length 110 --select E,F,W,I,B,UP,ANN,SIM "${scripts[@]}"
"$prefix/bin/ruff" format --quiet --no-cache --line-length 110 --diff "${scripts[@]}"
# matrix-nio is installed elsewhere.
"$prefix/bin/mypy" --strict --ignore-missing-imports --no-error-summary --cache-dir /dev/null "${scripts[@]}"
