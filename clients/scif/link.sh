#!/usr/bin/env bash
# Makes libscif.so.0 from the static library that `cargo build -p mpxy-scif` leaves in BUILD_DIR.
#
#   clients/scif/link.sh BUILD_DIR [OUT_DIR]
#
# OUT_DIR is BUILD_DIR/scif by default. Keep it off the system's library path, where the result
# would shadow a real libscif.
set -euo pipefail

[ $# -eq 1 ] || [ $# -eq 2 ] || { echo "usage: $0 BUILD_DIR [OUT_DIR]" >&2; exit 2; }
archive=$1/libmpxy_scif.a
out=${2:-$1/scif}
[ -f "$archive" ] || { echo "$archive is missing: run cargo build -p mpxy-scif" >&2; exit 1; }

mkdir -p "$out"
# Each name pulls its part of the archive in. A program that uses the old file keeps it.
needed=()
for name in open close bind listen connect accept send recv register unregister mmap munmap \
    readfrom writeto vreadfrom vwriteto fence_mark fence_wait fence_signal get_nodeIDs poll; do
    needed+=("-Wl,--require-defined=scif_$name")
done
"${CC:-cc}" -shared -o "$out/libscif.so.0.$$" "${needed[@]}" "$archive" \
    -Wl,-soname,libscif.so.0 -Wl,--version-script="$(dirname "$0")/libscif.map" \
    -Wl,--gc-sections -Wl,--strip-debug -Wl,-z,defs,-z,relro,-z,now,-z,nodelete -lpthread -ldl -lm
mv "$out/libscif.so.0.$$" "$out/libscif.so.0"
