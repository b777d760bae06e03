# shellcheck shell=bash
# Shared by the scripts that run on node0 of the test bed.
set -euo pipefail

# With no TCP, a job that fails to use verbs fails.
export TWILL_TRANSPORTS=shm,verbs

fail() {
    echo "$*" >&2
    exit 1
}

# expect_lines PATTERN...: requires a line that matches each in $output, and shows the first.
expect_lines() {
    local pattern
    for pattern; do
        grep -E -m 1 -- "$pattern" <<<"${output-}" | tr -s ' ' || fail "$output"$'\n'"no line matches: $pattern"
    done
}

# on HOSTS COMMAND...: runs a job with one rank for each slot of HOSTS.
on() {
    timeout "${DEADLINE-120}" twill run --rsh node-sh --bind-to none --hosts "$@" </dev/null
}

# run_programs LIST: runs each MPI program in a list.
run_programs() {
    local hosts source arguments
    while read -r hosts source arguments; do
        # shellcheck disable=SC2086
        on "$hosts" "$(basename "$source" .c)" $arguments || fail "$source $arguments failed on $hosts"
    done < <(grep -v '^#' "$1")
}

# counter NAME HOST...: the sum of one of Soft-RoCE's counters.
counter() {
    local name=$1 host
    shift
    for host; do node-sh "$host" rdma statistic show link rxe0/1; done |
        awk -v name="$name" '{ for (i = 1; i < NF; i++) if ($i == name) { sum += $(i + 1); found = 1 } }
            END { if (found) print sum; else exit 1 }'
}

# impaired HOST NETEM COMMAND...: runs COMMAND while what HOST sends is delayed or lost.
impaired() (
    host=$1
    node-sh "$host" "tc qdisc add dev eth0 root netem limit 100000 $2"
    trap 'node-sh "$host" tc qdisc del dev eth0 root' EXIT
    "${@:3}"
)

# with_loss COMMAND...: runs it while 5% of the packets between node0 and node1 are lost.
with_loss() { impaired node0 'loss 5%' impaired node1 'loss 5%' "$@"; }

# across HOSTS: the transport's own test between processes.
across() {
    local folder
    folder=$(mktemp -d -p "$BED")
    on "$1" env SHARED_FOLDER="$folder" device-tests --ignored across_nodes:: >"$folder/log" 2>&1 ||
        fail "$(<"$folder/log")"
    grep -q '1 passed' "$folder/log" || fail "$(<"$folder/log")"
    rm -r "$folder"
}

# perftest PROGRAM ARGUMENT...: prints the row of results.
perftest() {
    node-sh node1 "$@" >/dev/null 2>&1 &
    until node-sh node1 ss -Hltn sport = 18515 | grep -q .; do sleep 0.1; done
    "$@" node1 | grep -E '^ *[0-9]+ +[0-9]+ '
    wait
}
