#!/usr/bin/env bash
# Installs libmpxy, its header and its pkg-config file, after `cargo build --release -p mpxy`.
#
#   install.sh [PREFIX]      /usr/local by default; DESTDIR and MPXYD_BIN_DIR are honoured
set -euo pipefail

here=$(dirname "$0")
built=${MPXYD_BIN_DIR:-$here/../../target/release}
prefix=$(realpath -m "${1:-/usr/local}")
to=${DESTDIR:-}$prefix

install -D -m 644 "$here/include/mpxy.h" "$to/include/mpxy.h"
install -D -m 644 "$built/libmpxy.a" "$to/lib/libmpxy.a"
install -D -m 644 "$built/libmpxy.so" "$to/lib/libmpxy.so.1"
ln -sf libmpxy.so.1 "$to/lib/libmpxy.so"
mkdir -p "$to/lib/pkgconfig"
{
    echo "prefix=$prefix"
    tail -n +2 "$here/mpxy.pc"
} >"$to/lib/pkgconfig/mpxy.pc"
