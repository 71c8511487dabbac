#!/usr/bin/env bash
# Lints and type-checks the benchmark's scripts, and runs one row of it. No speed is asserted.
# needs: python3-venv ucx-utils iproute2
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --disable-pip-version-check mypy==2.5.0 ruff==0.17.8
"$work/venv/bin/ruff" check --no-cache bench
"$work/venv/bin/ruff" format --no-cache --check bench
"$work/venv/bin/mypy" --cache-dir "$work/mypy" --strict --scripts-are-modules bench/run bench/*.py
bench/run ping --rounds 1 --seconds 0.2 --out "$work/out"
grep -Eq '^\| 8-byte ping-pong.*tag_lat.*[0-9]×' "$work/out/results.md"
