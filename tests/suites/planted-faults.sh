#!/usr/bin/env bash
# Shows that the simulation can fail: plants one fault at a time in a copy of the core, and
# requires the random runs to catch it.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git ls-files -z | xargs -0 cp --parents -t "$work"
cd "$work"
export CARGO_TARGET_DIR=$work/target RUST_BACKTRACE=0 SIM_RUNS=1000

simulate() { cargo test --quiet --locked -p mpxy-sim --test random "$@" mixed >log 2>&1; }

# plant NAME FILE OLD NEW COMPLAINT
plant() {
    local file=proxy-core/src/$2 text
    text=$(<"$file")
    [[ $text == *"$3"* ]] || { echo "FAILED: $file no longer has: $3" >&2; exit 1; }
    printf '%s\n' "${text/"$3"/"$4"}" >"$file"
    simulate --no-run || { cat log >&2; exit 1; }
    if simulate || ! grep -Eq "$5" log; then
        cat log >&2
        echo "FAILED: the simulation did not catch: $1" >&2
        exit 1
    fi
    echo "ok: $1: $(grep -Eom1 "$5" log) ($(grep -om1 'SIM_SEED=[0-9]*' log))"
    printf '%s\n' "$text" >"$file"
}

plant "no RTU gate" qp/news.rs \
    $'        if !connection.open {\n            self.pause(cx);' \
    $'        if !connection.open {\n            self.open(cx, None);' \
    'before the RTU'
plant "copies overtake each other" proxy_in/place.rs \
    'self.copies > 0 && !may_overlap' 'false && !may_overlap' \
    "last byte showed|contents are wrong|data is wrong|result is wrong|no progress"
plant "the peer is answered before the copy ends" proxy_in/mod.rs \
    'piece.copying || piece.after > self.done' 'piece.after > self.done' \
    "not at the target|data is wrong|result is wrong|last byte showed|no progress"
plant "receives are not flushed" qp/ending.rs \
    $'self.home.fabric);\n        self.receives.flush(cx);' 'self.home.fabric);' \
    'no progress|never ended'
plant "staging is not given back at a flush" proxy_out/mod.rs \
    'self.pieces.iter().filter_map(|piece| piece.lease)' \
    'self.pieces.iter().skip(1).filter_map(|piece| piece.lease)' \
    'hold staging|outlives its domain|leaked|no progress'
plant "a queue pair that waits for staging is never woken" staging.rs \
    'pool.waiting.front().copied()' 'None' \
    'no progress|nothing touched'
