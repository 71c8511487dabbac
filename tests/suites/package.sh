#!/usr/bin/env bash
# The Debian package: it installs, serves another user's transfer as the service user, is upgraded
# under a client, and is removed cleanly. The host sees none of it: the suite has a mount
# namespace of its own, with overlays on the system's directories.
# needs: adduser binutils dpkg-dev gcc man-db pkg-config systemd util-linux
if [ "$(id -u)" -eq 0 ] && [ "${1:-}" != --unshared ]; then exec unshare --mount "$0" --unshared; fi
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
need_root
need_programs cargo-deb dpkg setpriv systemd-analyze man objdump

step "build the package from the binaries in $bin_dir"
profile=$(basename "$bin_dir")
deb=$work/mpxyd.deb
(cd "$root" && cargo deb --quiet -p mpxyd --no-build --fast --profile "${profile/debug/dev}" -o "$deb") >/dev/null

mkdir "$work/layers"
mount -t tmpfs layers "$work/layers"
defer umount --lazy "$work/layers"
for dir in etc usr var; do
    mkdir "$work/layers/$dir" "$work/layers/$dir.work"
    mount -t overlay overlay "/$dir" \
        -o "lowerdir=/$dir,upperdir=$work/layers/$dir,workdir=$work/layers/$dir.work"
done
mount -t tmpfs -o mode=755 run /run

# The scripts are to believe that systemd runs; what they ask of it is recorded.
mkdir -p /run/systemd/system
rm -f /usr/sbin/policy-rc.d /etc/dpkg/dpkg.cfg.d/*
mkdir /usr/real
mv /usr/bin/systemctl /usr/real/
cat >/usr/bin/systemctl <<EOF
#!/bin/sh
echo "\$*" >>$work/systemctl.log
case "\$*" in
--root*) exec /usr/real/systemctl "\$@" ;;
*is-enabled*) echo enabled ;;
esac
EOF
chmod +x /usr/bin/systemctl
asked_to() { grep -Eq "(^| )($1) .*mpxyd.service" "$work/systemctl.log"; }
run_dpkg() { dpkg --no-triggers "$@" >>"$work/dpkg.log" 2>&1 || fail "dpkg $*"; }

step "install"
run_dpkg -i "$deb"
mapfile -t installed < <(dpkg -L mpxyd | grep -E 'mpxy|libscif')
asked_to start || fail "the service was not started"
[ -L /etc/systemd/system/sockets.target.wants/mpxyd.socket ] || fail "the socket is not enabled"
for page in mpxyd.8 mpxyd.conf.5; do
    man --warnings "$page" >"$work/page" 2>"$work/man.log"
    if [ -s "$work/man.log" ] || ! grep -q SEE "$work/page"; then fail "man $page"; fi
done
bash -c 'source /usr/share/bash-completion/completions/mpxyd && complete -p mpxyd' >/dev/null
objdump -T /usr/lib/mpxyd/libscif.so.0 >"$work/symbols"
grep -q 'SCIF_0.0 *scif_open' "$work/symbols" || fail "libscif has no symbol version"
! grep 'Base *scif_' "$work/symbols" || fail "these symbols of libscif have no version"
objdump -T /usr/lib/libdaplompxy.so >"$work/symbols"
grep -q dat_provider_init "$work/symbols" || fail "the DAT provider has no entry point"
ldconfig
ldconfig -p >"$work/libraries"
! grep /mpxyd/libscif "$work/libraries" || fail "our libscif could shadow a real one"
read -ra c_flags < <(pkg-config --cflags --libs mpxy)
cc -o "$work/counter" /usr/share/doc/mpxyd/examples/counter.c "${c_flags[@]}"
! "$work/counter" 2>"$work/counter.out" || fail "a C example ran without a daemon"
grep -q mpxyd.sock "$work/counter.out" || fail "a C example does not start with the installed libmpxy"
spawn verbs /usr/bin/mpxyd -P --set fabric=verbs --set listen=127.0.0.1:0 --set "socket_path=$work/v"
wait_for_text verbs "verbs"
stop verbs

step "check the units"
systemd-analyze verify mpxyd.service mpxyd.socket
systemd-analyze security --offline=true --threshold=30 mpxyd.service | tail -n 1

step "serve nobody's transfer as the service user, with the paths of uDAPL's file"
printf '%s\n' 'log_file /var/log/mpxyd.log' 'lock_file /var/run/mpxyd.pid' >>/etc/mpxyd.conf
install -d -o mpxyd -g mpxyd /run/mpxyd
install -d -o nobody "$work/nobody"
as_nobody=(setpriv --reuid nobody --regid nogroup --clear-groups env -i /usr/bin/mpxyd)
read -ra command < <(sed -n 's/^ExecStart=//p' /lib/systemd/system/mpxyd.service)
spawn service setpriv --reuid mpxyd --regid mpxyd --clear-groups --no-new-privs \
    env -i RUNTIME_DIRECTORY=/run/mpxyd "${command[@]}" --set listen=127.0.0.1:0 --set fabric=tcp
wait_for_text service "is ready"
listen=$("${as_nobody[@]}" status --json | sed -nE 's/.*"listen": "([^"]+)".*/\1/p')
head -c 3000000 /dev/urandom >"$work/source"
chmod 644 "$work/source"
serve_transfer() {
    spawn recv "${as_nobody[@]}" recv --service 1 --memory "$1" "$work/nobody/$1"
    wait_for_text recv listening
    within "${as_nobody[@]}" send --to "$listen" --service 1 --memory "$1" "$work/source"
    reap recv || fail "recv"
    cmp "$work/source" "$work/nobody/$1"
}
serve_transfer shared

step "upgrade, under a program that listens"
: >"$work/systemctl.log"
serving_pid() { "${as_nobody[@]}" status --json | sed -nE 's/^  "pid": ([0-9]+).*/\1/p'; }
old=$(serving_pid)
spawn recv "${as_nobody[@]}" recv --service 2 "$work/nobody/kept"
wait_for_text recv listening
run_dpkg -i "$deb"
[ "$(serving_pid)" != "$old" ] || fail "the daemon was not replaced"
[ "/proc/$(serving_pid)/exe" -ef /usr/bin/mpxyd ] || fail "the daemon is not the new program"
within "${as_nobody[@]}" send --to "$listen" --service 2 "$work/source"
reap recv || fail "recv"
cmp "$work/source" "$work/nobody/kept"
! asked_to 'stop|restart|try-restart' || fail "the upgrade restarted the service"
serve_transfer ordinary

step "remove"
within /usr/bin/mpxyd drain --timeout "$patience"
within /usr/bin/mpxyd -k
reap service || fail "the daemon did not stop cleanly"
run_dpkg --purge mpxyd
asked_to stop || fail "the service was not stopped"
for path in "${installed[@]}" /run/mpxyd; do
    [ ! -e "$path" ] || fail "$path is left"
done
[ -z "$(find /etc/systemd -name '*mpxyd*')" ] || fail "links to the units are left"
step "passed"
