#!/bin/sh
# usage: hosts.sh FOLDER COMMAND...   Runs the command on three hosts, and ends when the first two have.
# It is started in namespaces of its own, so the hosts reach only each other, and nothing outlives it.
set -eu
[ $$ = 1 ] || { echo "hosts.sh changes the network and the mounts, so start it as test_hosts.py does." >&2; exit 2; }
PATH=$PATH:/usr/sbin:/sbin
folder=$1
shift
mount -t tmpfs none /run
ip link add switch up type bridge
for host in 0 1 2; do
    ip netns add host$host
    ip link add port$host up master switch type veth peer name eth0 netns host$host
    ip -n host$host address add 10.0.0.1$host/24 dev eth0
    ip -n host$host link set eth0 up
    ip -n host$host link set lo up
    # As on Debian, a host's own name resolves to loopback.
    {
        echo 127.0.0.1 localhost
        for other in 0 1 2; do
            if [ $other = $host ]; then echo 127.0.1.1 host$other; else echo 10.0.0.1$other host$other; fi
        done
    } > "$folder/hosts$host"
    echo "hosts: files" > "$folder/nsswitch"
    ip netns exec host$host unshare --uts sh -ec '
        hostname "$1"; mount --bind "$2" /etc/hosts; mount --bind "$3" /etc/nsswitch.conf; shift 3; exec "$@"
    ' sh host$host "$folder/hosts$host" "$folder/nsswitch" "$@" > "$folder/log$host" 2>&1 &
    [ $host = 2 ] || survivors="${survivors:-} $!"
done
for process in $survivors; do wait "$process"; done
