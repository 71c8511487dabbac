#!/usr/bin/env bash
# Clients that run as nobody, with no capabilities, in their own user, PID, IPC, mount and network
# namespaces, and see only the sockets and their own programs. The daemons run as another user.
# needs: gcc util-linux
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
need_root
need_programs cc unshare setpriv ldd

nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps=-all --no-new-privs)
"${nobody[@]}" unshare --user true || skip "this kernel gives ordinary users no user namespaces"

step "furnishing the sandbox"
box=$work/box
install -d -m 755 "$box" "$box/run"
install -d -o 65534 "$box/data"
install -m 755 "$mpxyd" "$box/mpxyd"
flags=(-Wall -Wextra -Werror -O1 -pthread -I "$root/clients/mpxy/include")
cc "${flags[@]}" -o "$box/confined" "$root/tests/c/confined.c"
cc "${flags[@]}" -o "$box/operations" "$root/tests/c/mpxy/operations.c" "$bin_dir/libmpxy.a" -ldl -lm
ldd "$box"/{mpxyd,confined,operations} | grep -P '^\t' | grep -oP '/\S+' | sort -u |
    xargs -I '{}' install -D -m 755 '{}' "$box{}"
chmod -R a+rX "$box"
sandbox=("${nobody[@]}" unshare --user --map-current-user --pid --ipc --mount --net --fork
    --kill-child "--root=$box" /confined)

# start_daemon runs $mpxyd, and the daemons must be able to write their sockets and locks.
mpxyd=$work/as-daemon
printf '#!/bin/sh\nexec setpriv --reuid 1 --regid 1 --clear-groups %q "$@"\n' "$box/mpxyd" >"$mpxyd"
chmod 755 "$mpxyd"
chown 1 "$work"
for name in near far; do
    start_daemon $name socket_mode=0666
    [ "$(stat -c %u "$(socket_of $name)")" -eq 1 ] || fail "the daemon is not the other user's"
    ln "$(socket_of $name)" "$box/run/$name.sock"
done

step "every operation, between two daemons"
within "${sandbox[@]}" /operations /run/near.sock /run/far.sock
step "every operation, on one daemon"
within "${sandbox[@]}" /operations /run/near.sock /run/near.sock

head -c 20000003 /dev/urandom >"$box/data/file"
chmod 644 "$box/data/file"
for from in shared ordinary; do
    for to in shared ordinary; do
        step "send from $from memory, recv into $to"
        spawn recv "${sandbox[@]}" /mpxyd recv --socket /run/far.sock --service 1 --memory $to /data/copy
        wait_for_text recv listening
        within "${sandbox[@]}" /mpxyd send --socket /run/near.sock --to "$(listen_of far)" \
            --service 1 --memory $from /data/file
        reap recv || fail "recv"
        cmp "$box/data/file" "$box/data/copy"
        rm "$box/data/copy"
    done
done
