#!/bin/bash
# Installs what the email tests start: Dovecot for IMAP and submission, and aiosmtpd as its relay.
set -euo pipefail

packages=(dovecot-imapd dovecot-submissiond python3-aiosmtpd)

if dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    exit 0
fi
# The tests start their own servers. This is Debian's way to keep the system's from starting.
policy=/usr/sbin/policy-rc.d
if ! [ -e "$policy" ]; then
    trap 'rm "$policy"' EXIT
    install --mode 755 <(printf '#!/bin/sh\nexit 101\n') "$policy"
fi
apt-get update --quiet=2
DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "${packages[@]}" >/dev/null
