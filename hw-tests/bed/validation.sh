# shellcheck shell=bash
# Shared by the scripts that run twill validate on node0 of the test bed.
source hw-tests/bed/lib.sh

nodes=$RXE_NODES rsh=node-sh

# validate STATUS ARGUMENT...: runs on $nodes, requires that status, and keeps the table in $output.
validate() {
    local expected=$1 status=0
    shift
    output=$(timeout 280 twill validate --hosts "$nodes" --rsh "$rsh" "$@" </dev/null) || status=$?
    ((status == expected)) || fail "$output"$'\n'"the status is $status, and should be $expected"
    tail -n 1 <<<"$output"
}

blames_only() {
    expect_lines "^Failures point at $1 \([0-9]+ checks?\)\.$"
}
