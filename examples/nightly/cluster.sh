#!/usr/bin/env bash
# Tunes a model through a Dask cluster on this machine: cluster.sh MODEL [flags of tune]
# It binds to loopback, since a cluster runs whatever code it is sent. For other machines, see TLS
# in docs/guide/teams.md.
set -euo pipefail
private=(--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0)
address=tcp://127.0.0.1:8786
logs=$(mktemp -d)
echo "Dask's own messages are in $logs." >&2
trap 'kill $(jobs -p)' EXIT

dask scheduler "${private[@]}" --port 8786 >"$logs/scheduler.txt" 2>&1 &
dask worker "$address" "${private[@]}" >"$logs/worker.txt" 2>&1 &
for _ in {1..60}; do grep -q "Registered to" "$logs/worker.txt" && break || sleep 0.5; done
tilewright tune "$@" -o tuning.db --cluster "$address"
