#!/usr/bin/env bash
# `cargo install --locked --git URL mpxyd` gives a program whose demo works for an ordinary user.
# It installs the last commit, unoptimised and on top of the tests' build, to save time.
# needs: binutils ibverbs-utils
# shellcheck source=tests/suites/lib.sh
source "$(dirname "$0")/lib.sh"
need_programs cargo git objdump ibv_devinfo

name=$(basename "$work" | tr '[:upper:]' '[:lower:]')
repository=$work/$name
mkdir "$repository"
git -C "$root" archive HEAD | tar -x -C "$repository"
git -C "$repository" init -q
git -C "$repository" add -A
git -C "$repository" -c user.name=test -c user.email=test@example.org commit -q -m "A copy"
forget_checkout() { rm -rf "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/"$name"-*; }
defer forget_checkout

step "cargo install"
cargo install --quiet --locked --git "file://$repository" mpxyd \
    --debug --root "$work/prefix" --target-dir "$root/target"
[ "$(ls "$work/prefix/bin")" = mpxyd ] || fail "it installed more than mpxyd"

step "mpxyd demo"
mkdir -m 1777 "$work/tmp"
as_user=()
[ "$(id -u)" -ne 0 ] || as_user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
cd /
within "${as_user[@]}" env -i TMPDIR="$work/tmp" "$work/prefix/bin/mpxyd" demo | tee "$work/demo.log"
[ "$(grep -c 'the copy is identical' "$work/demo.log")" -eq 2 ] || fail "the demo checked no copy"
[ -z "$(ls -A "$work/tmp")" ] || fail "the demo left files behind"

step "mpxyd run, which carries its libraries"
within "${as_user[@]}" env -i TMPDIR="$work/tmp" "$work/prefix/bin/mpxyd" run --lib-dir "$work/tmp/lib" --print-env >"$work/env.sh"
grep -q "$work/tmp/lib/libibverbs.so.1" "$work/env.sh" || fail "it does not preload the library"
objdump -T "$work/tmp/lib/libibverbs.so.1" >"$work/symbols"
grep -q 'IBVERBS_1.1 *ibv_open_device' "$work/symbols" || fail "the library lacks its symbols"
mpxyd=$work/prefix/bin/mpxyd
start_daemon installed
within "$mpxyd" run --socket "$(socket_of installed)" --lib-dir "$work/lib" -- ibv_devinfo >"$work/devinfo"
grep -q 'hca_id:.*mpxy0' "$work/devinfo" || fail "a verbs program finds no device"
step "passed"
