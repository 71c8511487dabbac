#compdef mpxyd

autoload -U is-at-least

_mpxyd() {
    typeset -A opt_args
    typeset -a _arguments_options
    local ret=1

    if is-at-least 5.2; then
        _arguments_options=(-s -S -C)
    else
        _arguments_options=(-s -C)
    fi

    local context curcontext="$curcontext" state line
    _arguments "${_arguments_options[@]}" : \
'-O+[Read the settings from FILE instead of /etc/mpxyd.conf]:FILE:_files' \
'--config=[Read the settings from FILE instead of /etc/mpxyd.conf]:FILE:_files' \
'*--set=[Override one setting; may be repeated]:KEY=VALUE:_default' \
'--keeper=[This process stands in for the daemon in this process group]:GROUP:_default' \
'-P[Stay in the foreground]' \
'--foreground[Stay in the foreground]' \
'-d[Stay in the foreground, with the log /tmp/mpxyd.log.pid.UID and the lock /tmp/mpxyd.pid.UID]' \
'--debug[Stay in the foreground, with the log /tmp/mpxyd.log.pid.UID and the lock /tmp/mpxyd.pid.UID]' \
'-k[Stop the daemon that these flags or MPXYD_SOCKET describe, and wait for its end]' \
'--kill[Stop the daemon that these flags or MPXYD_SOCKET describe, and wait for its end]' \
'--detached[This is the child of a daemon that detaches]' \
'--successor[This process is to replace the daemon at the other end of its standard input]' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
'-V[Print version]' \
'--version[Print version]' \
":: :_mpxyd_commands" \
"*::: :->mpxyd" \
&& ret=0
    case $state in
    (mpxyd)
        words=($line[1] "${words[@]}")
        (( CURRENT += 1 ))
        curcontext="${curcontext%:*:*}:mpxyd-command-$line[1]:"
        case $line[1] in
            (run)
_arguments "${_arguments_options[@]}" : \
'--socket=[The daemon'\''s socket \[default\: \$MPXYD_SOCKET, the user'\''s own, then /run/mpxyd/mpxyd.sock\]]:PATH:_files' \
'--lib-dir=[Where to put the libraries \[default\: in the user'\''s cache folder\]]:FOLDER:_files' \
'--report[Have each process say, as it ends, how much it moved through mpxyd]' \
'()--print-env[Run nothing, and print the variables as commands for a shell. Needs no daemon]' \
'-h[Print help]' \
'--help[Print help]' \
'*::program -- The program and its arguments:_default' \
&& ret=0
;;
(send)
_arguments "${_arguments_options[@]}" : \
'--to=[The receiving daemon\: its listen address, or its raw address as mcm\:HEX]:HOST[:PORT]:_default' \
'--service=[The number that the receiver listens on]:N:_default' \
'--socket=[The daemon'\''s socket \[default\: \$MPXYD_SOCKET, the user'\''s own, then /run/mpxyd/mpxyd.sock\]]:PATH:_files' \
'--device=[The device, and its port \[default\: the first active one\]]:NAME[:PORT]:_default' \
'--memory=[The memory that holds the data]:MEMORY:((shared\:"Mapped by the daemon too, and never copied on the way"
ordinary\:"Private to the process, and copied through staging"))' \
'--cm=[The connection manager; both ends need the same]:CM:((mcm\:"The proxy'\''s own"
scm\:"uDAPL'\''s socket manager, on the TCP port 1000 above the service"
ucm\:"uDAPL'\''s datagram manager"))' \
'--peer-user=[The user that the other end must run as\: a name, a number or \`any\` \[default\: your own\]]:NAME|any:_default' \
'--timeout=[Give up if there is no connection after this long]:SECONDS:_default' \
'-q[Print nothing but errors]' \
'--quiet[Print nothing but errors]' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
':file -- The file, or - for standard input:_files' \
&& ret=0
;;
(recv)
_arguments "${_arguments_options[@]}" : \
'--service=[The number to listen on]:N:_default' \
'--socket=[The daemon'\''s socket \[default\: \$MPXYD_SOCKET, the user'\''s own, then /run/mpxyd/mpxyd.sock\]]:PATH:_files' \
'--device=[The device, and its port \[default\: the first active one\]]:NAME[:PORT]:_default' \
'--memory=[The memory that holds the data]:MEMORY:((shared\:"Mapped by the daemon too, and never copied on the way"
ordinary\:"Private to the process, and copied through staging"))' \
'--cm=[The connection manager; both ends need the same]:CM:((mcm\:"The proxy'\''s own"
scm\:"uDAPL'\''s socket manager, on the TCP port 1000 above the service"
ucm\:"uDAPL'\''s datagram manager"))' \
'--peer-user=[The user that the other end must run as\: a name, a number or \`any\` \[default\: your own\]]:NAME|any:_default' \
'--timeout=[Give up if a sender'\''s handshake, once begun, takes longer than this]:SECONDS:_default' \
'-q[Print nothing but errors]' \
'--quiet[Print nothing but errors]' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
':file -- The file to write, or - for standard output:_files' \
&& ret=0
;;
(bench)
_arguments "${_arguments_options[@]}" : \
'--op=[The operation]:OP:((write\:"RDMA write"
send\:"Send and receive"
read\:"RDMA read"
fetch-add\:"Atomic fetch-and-add"))' \
'--size=[Bytes in a message, or K or M of them \[default\: 1M; 8 with --latency or fetch-add\]]:BYTES:_default' \
'--seconds=[How long to measure]:N:_default' \
'--socket=[The daemon'\''s socket \[default\: \$MPXYD_SOCKET, the user'\''s own, then /run/mpxyd/mpxyd.sock\]]:PATH:_files' \
'--device=[The device, and its port \[default\: the first active one\]]:NAME[:PORT]:_default' \
'--memory=[The memory that holds the data]:MEMORY:((shared\:"Mapped by the daemon too, and never copied on the way"
ordinary\:"Private to the process, and copied through staging"))' \
'--cm=[The connection manager; both ends need the same]:CM:((mcm\:"The proxy'\''s own"
scm\:"uDAPL'\''s socket manager, on the TCP port 1000 above the service"
ucm\:"uDAPL'\''s datagram manager"))' \
'--peer-user=[The user that the other end must run as\: a name, a number or \`any\` \[default\: your own\]]:NAME|any:_default' \
'(--latency)--depth=[Requests in flight, rounded down to a power of two \[default\: 4 MiB of them, 2 to 4096\]]:N:_default' \
'--clients=[Busy client processes, each with a connection]:N:_default' \
'--idle=[Also attach N clients with a silent connection each]:N:_default' \
'--fabric=[The daemons'\'' fabric]:FABRIC:((tcp\:"The embedded fabric"
verbs\:"This host'\''s adapter"))' \
'--listen=[The daemons'\'' address; on RoCE it chooses the GID]:HOST:_default' \
'*--set=[A setting for the daemons; may be repeated]:KEY=VALUE:_default' \
'(--fabric --same-host --listen --set)--to=[Measure against \`bench --serve\` behind this daemon]:HOST[:PORT]:_default' \
'--service=[The number that the target listens on]:N:_default' \
'--timeout=[Give up if there is no connection after this long]:SECONDS:_default' \
'--latency[Time one request at a time\: a ping-pong, or the round trip of a read or an atomic]' \
'--json[Print one JSON object]' \
'--staged[Land through the daemon even with shared memory]' \
'--beside-bulk[Measure beside another client'\''s stream of 1 MiB writes]' \
'--same-host[Put both ends behind one daemon]' \
'(--to --fabric --same-host --listen --set)--serve[Be the target of other hosts'\'' benches, until interrupted]' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
&& ret=0
;;
(demo)
_arguments "${_arguments_options[@]}" : \
'--fabric=[The daemons'\'' fabric]:FABRIC:((tcp\:"The embedded fabric"
verbs\:"This host'\''s adapter"))' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
'::file -- The file to move \[default\: 64 MiB of random bytes\]:_files' \
&& ret=0
;;
(bench-job)
_arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
':job -- What to do, in JSON:_default' \
&& ret=0
;;
(tied)
_arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
':parent -- The parent'\''s process id:_default' \
'*::arguments -- The command line:_default' \
&& ret=0
;;
(status)
_arguments "${_arguments_options[@]}" : \
'--socket=[The daemon'\''s socket \[default\: MPXYD_SOCKET, your own daemon'\''s, then the system'\''s\]]:PATH:_files' \
'--watch=[Keep printing, with rates, at this interval]::SECONDS:_default' \
'--json[Print one JSON object; with --watch, one a line]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(drain)
_arguments "${_arguments_options[@]}" : \
'--socket=[The daemon'\''s socket \[default\: MPXYD_SOCKET, your own daemon'\''s, then the system'\''s\]]:PATH:_files' \
'--timeout=[Fail if clients remain after this long \[default\: wait for ever\]]:SECONDS:_default' \
'(--timeout)--cancel[Take new clients again]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(upgrade)
_arguments "${_arguments_options[@]}" : \
'--socket=[The daemon'\''s socket \[default\: MPXYD_SOCKET, your own daemon'\''s, then the system'\''s\]]:PATH:_files' \
'--timeout=[Give up if the new process, or the pausing of connections, takes longer than this]:SECONDS:_default' \
'--force[End the connections and clients that cannot be carried over]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(check-config)
_arguments "${_arguments_options[@]}" : \
'-O+[Read the settings from FILE instead of /etc/mpxyd.conf]:FILE:_files' \
'--config=[Read the settings from FILE instead of /etc/mpxyd.conf]:FILE:_files' \
'*--set=[Override one setting; may be repeated]:KEY=VALUE:_default' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(doctor)
_arguments "${_arguments_options[@]}" : \
'-O+[Read the settings from FILE instead of /etc/mpxyd.conf]:FILE:_files' \
'--config=[Read the settings from FILE instead of /etc/mpxyd.conf]:FILE:_files' \
'*--set=[Override one setting; may be repeated]:KEY=VALUE:_default' \
'--socket=[The daemon'\''s socket \[default\: MPXYD_SOCKET, then the one that the settings name\]]:PATH:_files' \
'--to=[Also try the way to another host'\''s daemon\: UDP, TCP, the key, version and fabric, and a large packet each way]:HOST[:PORT]:_default' \
'--self-test=[Also move data through this host'\''s RDMA adapters, and check every kind of request. Give TEXT to run only the checks that have it in their names]::TEXT:_default' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(keygen)
_arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
':file -- The file to create:_files' \
&& ret=0
;;
(completions)
_arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
':shell -- The shell:(bash elvish fish powershell zsh)' \
&& ret=0
;;
(generate)
_arguments "${_arguments_options[@]}" : \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
':document:((man8\:"mpxyd(8)"
man5\:"mpxyd.conf(5)"
config\:"etc/mpxyd.conf"
keys\:"The tables of docs/configuration.md"))' \
&& ret=0
;;
(help)
_arguments "${_arguments_options[@]}" : \
":: :_mpxyd__subcmd__help_commands" \
"*::: :->help" \
&& ret=0

    case $state in
    (help)
        words=($line[1] "${words[@]}")
        (( CURRENT += 1 ))
        curcontext="${curcontext%:*:*}:mpxyd-help-command-$line[1]:"
        case $line[1] in
            (run)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(send)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(recv)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(bench)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(demo)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(bench-job)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(tied)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(status)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(drain)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(upgrade)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(check-config)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(doctor)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(keygen)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(completions)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(generate)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(help)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
        esac
    ;;
esac
;;
        esac
    ;;
esac
}

(( $+functions[_mpxyd_commands] )) ||
_mpxyd_commands() {
    local commands; commands=(
'run:Run an unmodified libibverbs or librdmacm program through the daemon' \
'send:Send a file to \`mpxyd recv\` behind another daemon' \
'recv:Receive one file from \`mpxyd send\`' \
'bench:Measure bandwidth, message rate or latency, and check the data' \
'demo:Start two daemons, move a file between them, and show what happened' \
'bench-job:One of the processes of \`bench\`' \
'tied:Run a command line of mpxyd that ends when its parent does' \
'status:Show a running daemon'\''s ports, clients, connections and counters' \
'drain:Make a daemon refuse new clients, and wait for the old ones to leave' \
'upgrade:Replace a daemon by the program now at its path, and keep its clients and connections' \
'check-config:Check the settings, and print those in effect' \
'doctor:Say what this host has and lacks, and how to mend it' \
'keygen:Write a new secret for the key_file setting' \
'completions:Print a shell'\''s completion script' \
'generate:Print a document that is made from the program'\''s own tables' \
'help:Print this message or the help of the given subcommand(s)' \
    )
    _describe -t commands 'mpxyd commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__bench_commands] )) ||
_mpxyd__subcmd__bench_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd bench commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__bench-job_commands] )) ||
_mpxyd__subcmd__bench-job_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd bench-job commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__check-config_commands] )) ||
_mpxyd__subcmd__check-config_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd check-config commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__completions_commands] )) ||
_mpxyd__subcmd__completions_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd completions commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__demo_commands] )) ||
_mpxyd__subcmd__demo_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd demo commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__doctor_commands] )) ||
_mpxyd__subcmd__doctor_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd doctor commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__drain_commands] )) ||
_mpxyd__subcmd__drain_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd drain commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__generate_commands] )) ||
_mpxyd__subcmd__generate_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd generate commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help_commands] )) ||
_mpxyd__subcmd__help_commands() {
    local commands; commands=(
'run:Run an unmodified libibverbs or librdmacm program through the daemon' \
'send:Send a file to \`mpxyd recv\` behind another daemon' \
'recv:Receive one file from \`mpxyd send\`' \
'bench:Measure bandwidth, message rate or latency, and check the data' \
'demo:Start two daemons, move a file between them, and show what happened' \
'bench-job:One of the processes of \`bench\`' \
'tied:Run a command line of mpxyd that ends when its parent does' \
'status:Show a running daemon'\''s ports, clients, connections and counters' \
'drain:Make a daemon refuse new clients, and wait for the old ones to leave' \
'upgrade:Replace a daemon by the program now at its path, and keep its clients and connections' \
'check-config:Check the settings, and print those in effect' \
'doctor:Say what this host has and lacks, and how to mend it' \
'keygen:Write a new secret for the key_file setting' \
'completions:Print a shell'\''s completion script' \
'generate:Print a document that is made from the program'\''s own tables' \
'help:Print this message or the help of the given subcommand(s)' \
    )
    _describe -t commands 'mpxyd help commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__bench_commands] )) ||
_mpxyd__subcmd__help__subcmd__bench_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help bench commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__bench-job_commands] )) ||
_mpxyd__subcmd__help__subcmd__bench-job_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help bench-job commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__check-config_commands] )) ||
_mpxyd__subcmd__help__subcmd__check-config_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help check-config commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__completions_commands] )) ||
_mpxyd__subcmd__help__subcmd__completions_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help completions commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__demo_commands] )) ||
_mpxyd__subcmd__help__subcmd__demo_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help demo commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__doctor_commands] )) ||
_mpxyd__subcmd__help__subcmd__doctor_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help doctor commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__drain_commands] )) ||
_mpxyd__subcmd__help__subcmd__drain_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help drain commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__generate_commands] )) ||
_mpxyd__subcmd__help__subcmd__generate_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help generate commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__help_commands] )) ||
_mpxyd__subcmd__help__subcmd__help_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help help commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__keygen_commands] )) ||
_mpxyd__subcmd__help__subcmd__keygen_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help keygen commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__recv_commands] )) ||
_mpxyd__subcmd__help__subcmd__recv_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help recv commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__run_commands] )) ||
_mpxyd__subcmd__help__subcmd__run_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help run commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__send_commands] )) ||
_mpxyd__subcmd__help__subcmd__send_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help send commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__status_commands] )) ||
_mpxyd__subcmd__help__subcmd__status_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help status commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__tied_commands] )) ||
_mpxyd__subcmd__help__subcmd__tied_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help tied commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__help__subcmd__upgrade_commands] )) ||
_mpxyd__subcmd__help__subcmd__upgrade_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd help upgrade commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__keygen_commands] )) ||
_mpxyd__subcmd__keygen_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd keygen commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__recv_commands] )) ||
_mpxyd__subcmd__recv_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd recv commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__run_commands] )) ||
_mpxyd__subcmd__run_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd run commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__send_commands] )) ||
_mpxyd__subcmd__send_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd send commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__status_commands] )) ||
_mpxyd__subcmd__status_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd status commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__tied_commands] )) ||
_mpxyd__subcmd__tied_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd tied commands' commands "$@"
}
(( $+functions[_mpxyd__subcmd__upgrade_commands] )) ||
_mpxyd__subcmd__upgrade_commands() {
    local commands; commands=()
    _describe -t commands 'mpxyd upgrade commands' commands "$@"
}

if [ "$funcstack[1]" = "_mpxyd" ]; then
    _mpxyd "$@"
else
    compdef _mpxyd mpxyd
fi
