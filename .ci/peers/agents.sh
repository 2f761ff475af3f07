#!/bin/bash
# Installs the real programs that the agent tests talk to: the Claude Code CLI, an ACP agent and an
# MCP server. They go under /usr, with their own Python, because that is all a sandbox sees of the host.
set -euo pipefail

prefix=/usr/local/lib/nacelle-peers/agents
claude='claude-agent-sdk==0.2.184'
acp='mistral-vibe==3.0.2'
mcp='mcp-server-time==2026.10.19'

if [ -f "$prefix/installed" ] && [ "$(cat "$prefix/installed")" = "$claude $acp $mcp" ]; then
    exit 0
fi
rm -rf "$prefix"
umask 022
# The ACP agent needs a newer Python than Debian 12 has. Copies, because links into a private
# package cache would be unreadable in a sandbox.
micromamba create --quiet --yes --always-copy --prefix "$prefix/python" --channel conda-forge python=3.12 uv

# Each has its own environment, since they need different versions of one library.
install() {
    local environment=$prefix/$1
    shift
    "$prefix/python/bin/uv" venv --quiet --python "$prefix/python/bin/python" "$environment"
    UV_SYSTEM_CERTS=1 "$prefix/python/bin/uv" pip install --quiet --no-cache --compile-bytecode \
        --python "$environment/bin/python" "$@"
}
install claude --no-deps "$claude"
install acp "$acp"
install mcp "$mcp"

mkdir "$prefix/bin"
ln -s "$prefix/claude/lib/python3.12/site-packages/claude_agent_sdk/_bundled/claude" \
    "$prefix/acp/bin/vibe-acp" "$prefix/mcp/bin/mcp-server-time" "$prefix/bin/"
echo "$claude $acp $mcp" >"$prefix/installed"
