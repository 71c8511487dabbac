#!/usr/bin/env bash
# The Python package: installed in three ways, each of which runs the example; then its tests
# against real daemons, its linters, and one short round of its benchmark.
# needs: python3-venv git iproute2
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
need_programs python3 git cargo

package=$root/clients/python
# Debug builds into one folder, for one interpreter, so that the dependencies are compiled once.
export CARGO_TARGET_DIR=$root/target/python MATURIN_PEP517_ARGS="--profile dev"
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1 PYTHONDONTWRITEBYTECODE=1
export MPXYD_BIN_DIR=$bin_dir

tools=$work/tools/bin
python3 -m venv "$work/tools"
"$tools/pip" install --no-compile mypy==2.5.0 ruff==0.17.8 pytest==9.2.0 pytest-timeout==2.4.0 \
    numpy==2.4.6 pyzmq==27.3.0
start_daemon main

# try NAME WHAT: installs it into a fresh environment, and runs the example there.
try() {
    step "installing $1"
    python3 -m venv --without-pip "$work/$1"
    "$tools/pip" --python "$work/$1/bin/python" install --no-compile "$2"
    MPXYD_SOCKET=$(socket_of main) within "$work/$1/bin/python" "$package/examples/kv_cache.py" |
        tee "$work/example.log"
    grep -q "all 2048 blocks of prompt 1 are right" "$work/example.log" || fail "the example"
}

try checkout "$package"

"$tools/pip" wheel --no-deps --wheel-dir "$work/wheels" "$package"
wheels=("$work"/wheels/mpxy-*-cp311-abi3-*.whl)
try wheel "${wheels[0]}"

step "starting the tests"
"$tools/pip" install --no-compile "${wheels[0]}"
cd "$package"
spawn tests "$tools/pytest" --quiet -p no:cacheprovider -rs --tb=short --basetemp "$work/tests"

# A repository of the files as they are now, committed or not.
git init --quiet "$work/repository"
git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --ignore-failed-read -cT - | tar -C "$work/repository" -x
git -C "$work/repository" add --all
git -C "$work/repository" -c user.name=test -c user.email=test@localhost commit --quiet -m test
try git "git+file://$work/repository#subdirectory=clients/python"

step "linters"
"$tools/ruff" check --no-cache
"$tools/ruff" format --no-cache --check
"$tools/mypy" --cache-dir "$work/mypy" --strict python tests examples bench
cargo fmt --check
cargo clippy --quiet -- -D warnings

step "waiting for the tests"
patience=$((patience * 4)) reap tests || { cat "$work/tests.log"; fail "the tests"; }
tail -n 5 "$work/tests.log"

step "the benchmark"
MPXY_PYTHON=$tools/python "$root/bench/run" array-shared blocks-ordinary-zmq blocks-ordinary-socket \
    --rounds 1 --seconds 0.1 --out "$work/bench"
[ "$(grep -c '^| Python.*[0-9]×' "$work/bench/results.md")" = 3 ] || fail "the benchmark's rows"
