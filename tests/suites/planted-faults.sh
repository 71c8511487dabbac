#!/usr/bin/env bash
# Shows that the simulation can fail: plants faults in a copy of the core, each behind a switch,
# builds that once, and requires the random runs to catch each fault when its switch is on.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git ls-files -z | xargs -0 cp --parents -t "$work"
cd "$work"
export CARGO_TARGET_DIR=$work/target RUST_BACKTRACE=0

cat >>proxy-core/src/lib.rs <<'RUST'
fn planted(fault: &str) -> bool {
    static CHOSEN: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("PLANTED").unwrap_or_default());
    *CHOSEN == fault
}
RUST

faults=() workloads=() complaints=()

# edit NAME FILE OLD NEW: in NEW, @ stands for OLD and FAULT for the switch.
edit() {
    local file=proxy-core/src/$2 text new
    text=$(<"$file")
    [[ $text == *"$3"* ]] || { echo "FAILED: $file no longer has: $3" >&2; exit 1; }
    new=${4//FAULT/"crate::planted(\"$1\")"}
    new=${new//@/"$3"}
    printf '%s\n' "${text/"$3"/"$new"}" >"$file"
}

# plant NAME FILE OLD NEW WORKLOAD COMPLAINT
plant() {
    edit "${@:1:4}"
    faults+=("$1") workloads+=("$5") complaints+=("$6")
}

plant "no RTU gate" cm/connection.rs \
    'qp.run(cx)' '{ if FAULT && !self.active { self.establish(cx, qp, None); } @ }' \
    mixed '(established|data moved) before the RTU'
plant "copies overtake each other" proxy_in/mod.rs \
    'self.copies > 0 && !may_overlap' '@ && !FAULT' \
    mixed "last byte showed|contents are wrong|data is wrong|result is wrong"
plant "the peer is answered before the copy ends" proxy_in/mod.rs \
    'fragment.copying || (inbound' '!FAULT && @' \
    mixed "not at the target|data is wrong|result is wrong|last byte showed"
plant "receives are not flushed" qp/mod.rs \
    'self.queues.receives.flush(cx.client);' 'if !FAULT { @ }' \
    mixed 'no progress|never ended'
plant "staging is not given back at a flush" proxy_out/mod.rs \
    'std::mem::take(&mut self.fragments)' '@.into_iter().skip(usize::from(FAULT))' \
    mixed 'hold staging|outlives its domain|leaked'
plant "a queue pair that waits for staging is never woken" proxy_out/mod.rs \
    'Stall::Staging, Some(at)' '@.filter(|_| !FAULT)' \
    progress 'waits for others|does not resume'
plant "stuck connections keep all the staging" staging/mod.rs \
    'None if first' '@ && !FAULT' \
    progress 'a ready connection waits for others'
plant "a stopped client keeps its locked memory" staging/mod.rs \
    'due <= env.now {' '@ if FAULT { continue; }' \
    a_stopped_client_keeps_no_locked_memory_from_others 'a ready connection waits for others'
plant "a send that waits at a shared queue keeps its locked memory" proxy_out/mod.rs \
    'mailbox.shared &&' '!FAULT && @' \
    progress 'a ready connection waits for others'
plant "a shared queue serves whoever asked last" srq.rs \
    'srq.line.push_back(qp);' 'if FAULT { srq.line.push_front(qp) } else { @ }' \
    turns 'do not take turns'
plant "a stopped peer keeps a shared queue's receives" client/reliable.rs \
    '!self.qp.queues.receives.holds_up_others(' 'FAULT || @' \
    turns 'strands the shared queue'
edit "a stopped peer keeps a shared queue's receives" srq.rs 'claimed > 0 &&' '!FAULT && @'
plant "a drain takes no notice of progress" cm/drain.rs \
    'moved || path.is_paced' '!FAULT && @' \
    endings 'gave up on work that was moving'
plant "an end that flushes requests counts as orderly" cm/connection.rs \
    'self.cause.cut_short(qp.queues.sends.unfinished(), peer);' 'if !FAULT { @ }' \
    mixed 'an orderly end has cut a request short'
plant "a crash looks like an orderly end" cm/peers.rs \
    'DisconnectReason::Orderly => return None,' '@ DisconnectReason::Died if FAULT => return None,' \
    endings 'reported as an orderly end'
plant "a write with immediate reports its last segment" mailbox.rs \
    'Arrival::Message(whole)' 'if FAULT { Arrival::Message(len) } else { @ }' \
    lengths "a message's length is wrong"

cargo test --quiet --locked -p mpxy-sim --test random --no-run
simulation=$(find target/debug/deps -name 'random-*' -executable)

# Without this, a fault could be "caught" by a run that fails anyway.
SIM_RUNS=20 "$simulation" >log 2>&1 || { cat log >&2; echo "FAILED: with no fault" >&2; exit 1; }

failed=0
for index in "${!faults[@]}"; do
    # Other complaints may come first. The runs end once grep has found the right one and gone.
    if caught=$({ PLANTED=${faults[index]} SIM_RUNS=1500 SIM_KEEP_GOING=1 \
        "$simulation" --nocapture --exact "${workloads[index]}" 2>&1 || true; } |
        grep -Eom1 "${complaints[index]}"); then
        echo "ok: ${faults[index]}: ${caught%%$'\n'*} (after $SECONDS s)"
    else
        echo "FAILED: the simulation did not catch: ${faults[index]}" >&2
        failed=1
    fi
done
exit "$failed"
