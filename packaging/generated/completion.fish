# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_mpxyd_global_optspecs
    string join \n P/foreground d/debug k/kill O/config= set= detached successor keeper= h/help V/version
end

function __fish_mpxyd_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_mpxyd_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_mpxyd_using_subcommand
    set -l cmd (__fish_mpxyd_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c mpxyd -n "__fish_mpxyd_needs_command" -s O -l config -d 'Read the settings from FILE instead of /etc/mpxyd.conf' -r -F
complete -c mpxyd -n "__fish_mpxyd_needs_command" -l set -d 'Override one setting; may be repeated' -r
complete -c mpxyd -n "__fish_mpxyd_needs_command" -l keeper -d 'This process stands in for the daemon in this process group' -r
complete -c mpxyd -n "__fish_mpxyd_needs_command" -s P -l foreground -d 'Stay in the foreground'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -s d -l debug -d 'Stay in the foreground, with the log /tmp/mpxyd.log.pid.UID and the lock /tmp/mpxyd.pid.UID'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -s k -l kill -d 'Stop the daemon that these flags or MPXYD_SOCKET describe, and wait for its end'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -l detached -d 'This is the child of a daemon that detaches'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -l successor -d 'This process is to replace the daemon at the other end of its standard input'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -s V -l version -d 'Print version'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "run" -d 'Run an unmodified libibverbs or librdmacm program through the daemon'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "send" -d 'Send a file to `mpxyd recv` behind another daemon'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "recv" -d 'Receive one file from `mpxyd send`'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "bench" -d 'Measure bandwidth, message rate or latency, and check the data'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "demo" -d 'Start two daemons, move a file between them, and show what happened'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "bench-job" -d 'One of the processes of `bench`'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "tied" -d 'Run a command line of mpxyd that ends when its parent does'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "status" -d 'Show a running daemon\'s ports, clients, connections and counters'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "drain" -d 'Make a daemon refuse new clients, and wait for the old ones to leave'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "upgrade" -d 'Replace a daemon by the program now at its path, and keep its clients and connections'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "check-config" -d 'Check the settings, and print those in effect'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "doctor" -d 'Say what this host has and lacks, and how to mend it'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "keygen" -d 'Write a new secret for the key_file setting'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "completions" -d 'Print a shell\'s completion script'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "generate" -d 'Print a document that is made from the program\'s own tables'
complete -c mpxyd -n "__fish_mpxyd_needs_command" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand run" -l socket -d 'The daemon\'s socket [default: $MPXYD_SOCKET, the user\'s own, then /run/mpxyd/mpxyd.sock]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand run" -l lib-dir -d 'Where to put the libraries [default: in the user\'s cache folder]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand run" -l report -d 'Have each process say, as it ends, how much it moved through mpxyd'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand run" -l print-env -d 'Run nothing, and print the variables as commands for a shell. Needs no daemon'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand run" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l to -d 'The receiving daemon: its listen address, or its raw address as mcm:HEX' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l service -d 'The number that the receiver listens on' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l socket -d 'The daemon\'s socket [default: $MPXYD_SOCKET, the user\'s own, then /run/mpxyd/mpxyd.sock]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l device -d 'The device, and its port [default: the first active one]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l memory -d 'The memory that holds the data' -r -f -a "shared\t'Mapped by the daemon too, and never copied on the way'
ordinary\t'Private to the process, and copied through staging'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l cm -d 'The connection manager; both ends need the same' -r -f -a "mcm\t'The proxy\'s own'
scm\t'uDAPL\'s socket manager, on the TCP port 1000 above the service'
ucm\t'uDAPL\'s datagram manager'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l peer-user -d 'The user that the other end must run as: a name, a number or `any` [default: your own]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -l timeout -d 'Give up if there is no connection after this long' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -s q -l quiet -d 'Print nothing but errors'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand send" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l service -d 'The number to listen on' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l socket -d 'The daemon\'s socket [default: $MPXYD_SOCKET, the user\'s own, then /run/mpxyd/mpxyd.sock]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l device -d 'The device, and its port [default: the first active one]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l memory -d 'The memory that holds the data' -r -f -a "shared\t'Mapped by the daemon too, and never copied on the way'
ordinary\t'Private to the process, and copied through staging'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l cm -d 'The connection manager; both ends need the same' -r -f -a "mcm\t'The proxy\'s own'
scm\t'uDAPL\'s socket manager, on the TCP port 1000 above the service'
ucm\t'uDAPL\'s datagram manager'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l peer-user -d 'The user that the other end must run as: a name, a number or `any` [default: your own]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -l timeout -d 'Give up if a sender\'s handshake, once begun, takes longer than this' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -s q -l quiet -d 'Print nothing but errors'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand recv" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l op -d 'The operation' -r -f -a "write\t'RDMA write'
send\t'Send and receive'
read\t'RDMA read'
fetch-add\t'Atomic fetch-and-add'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l size -d 'Bytes in a message, or K or M of them [default: 1M; 8 with --latency or fetch-add]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l seconds -d 'How long to measure' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l socket -d 'The daemon\'s socket [default: $MPXYD_SOCKET, the user\'s own, then /run/mpxyd/mpxyd.sock]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l device -d 'The device, and its port [default: the first active one]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l memory -d 'The memory that holds the data' -r -f -a "shared\t'Mapped by the daemon too, and never copied on the way'
ordinary\t'Private to the process, and copied through staging'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l cm -d 'The connection manager; both ends need the same' -r -f -a "mcm\t'The proxy\'s own'
scm\t'uDAPL\'s socket manager, on the TCP port 1000 above the service'
ucm\t'uDAPL\'s datagram manager'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l peer-user -d 'The user that the other end must run as: a name, a number or `any` [default: your own]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l depth -d 'Requests in flight, rounded down to a power of two [default: 4 MiB of them, 2 to 4096]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l clients -d 'Busy client processes, each with a connection' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l idle -d 'Also attach N clients with a silent connection each' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l fabric -d 'The daemons\' fabric' -r -f -a "tcp\t'The embedded fabric'
verbs\t'This host\'s adapter'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l listen -d 'The daemons\' address; on RoCE it chooses the GID' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l set -d 'A setting for the daemons; may be repeated' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l to -d 'Measure against `bench --serve` behind this daemon' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l service -d 'The number that the target listens on' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l timeout -d 'Give up if there is no connection after this long' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l latency -d 'Time one request at a time: a ping-pong, or the round trip of a read or an atomic'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l json -d 'Print one JSON object'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l staged -d 'Land through the daemon even with shared memory'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l beside-bulk -d 'Measure beside another client\'s stream of 1 MiB writes'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l same-host -d 'Put both ends behind one daemon'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -l serve -d 'Be the target of other hosts\' benches, until interrupted'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand demo" -l fabric -d 'The daemons\' fabric' -r -f -a "tcp\t'The embedded fabric'
verbs\t'This host\'s adapter'"
complete -c mpxyd -n "__fish_mpxyd_using_subcommand demo" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand bench-job" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand tied" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand status" -l socket -d 'The daemon\'s socket [default: MPXYD_SOCKET, your own daemon\'s, then the system\'s]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand status" -l watch -d 'Keep printing, with rates, at this interval' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand status" -l json -d 'Print one JSON object; with --watch, one a line'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand status" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand drain" -l socket -d 'The daemon\'s socket [default: MPXYD_SOCKET, your own daemon\'s, then the system\'s]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand drain" -l timeout -d 'Fail if clients remain after this long [default: wait for ever]' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand drain" -l cancel -d 'Take new clients again'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand drain" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand upgrade" -l socket -d 'The daemon\'s socket [default: MPXYD_SOCKET, your own daemon\'s, then the system\'s]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand upgrade" -l timeout -d 'Give up if the new process, or the pausing of connections, takes longer than this' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand upgrade" -l force -d 'End the connections and clients that cannot be carried over'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand upgrade" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand check-config" -s O -l config -d 'Read the settings from FILE instead of /etc/mpxyd.conf' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand check-config" -l set -d 'Override one setting; may be repeated' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand check-config" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand doctor" -s O -l config -d 'Read the settings from FILE instead of /etc/mpxyd.conf' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand doctor" -l set -d 'Override one setting; may be repeated' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand doctor" -l socket -d 'The daemon\'s socket [default: MPXYD_SOCKET, then the one that the settings name]' -r -F
complete -c mpxyd -n "__fish_mpxyd_using_subcommand doctor" -l to -d 'Also try the way to another host\'s daemon: UDP, TCP, the key, version and fabric, and a large packet each way' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand doctor" -l self-test -d 'Also move data through this host\'s RDMA adapters, and check every kind of request. Give TEXT to run only the checks that have it in their names' -r
complete -c mpxyd -n "__fish_mpxyd_using_subcommand doctor" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand keygen" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand completions" -s h -l help -d 'Print help'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand generate" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "run" -d 'Run an unmodified libibverbs or librdmacm program through the daemon'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "send" -d 'Send a file to `mpxyd recv` behind another daemon'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "recv" -d 'Receive one file from `mpxyd send`'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "bench" -d 'Measure bandwidth, message rate or latency, and check the data'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "demo" -d 'Start two daemons, move a file between them, and show what happened'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "bench-job" -d 'One of the processes of `bench`'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "tied" -d 'Run a command line of mpxyd that ends when its parent does'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "status" -d 'Show a running daemon\'s ports, clients, connections and counters'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "drain" -d 'Make a daemon refuse new clients, and wait for the old ones to leave'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "upgrade" -d 'Replace a daemon by the program now at its path, and keep its clients and connections'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "check-config" -d 'Check the settings, and print those in effect'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "doctor" -d 'Say what this host has and lacks, and how to mend it'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "keygen" -d 'Write a new secret for the key_file setting'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "completions" -d 'Print a shell\'s completion script'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "generate" -d 'Print a document that is made from the program\'s own tables'
complete -c mpxyd -n "__fish_mpxyd_using_subcommand help; and not __fish_seen_subcommand_from run send recv bench demo bench-job tied status drain upgrade check-config doctor keygen completions generate help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
