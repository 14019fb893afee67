#!/usr/bin/env bash
# One run under Open MPI, with one process per GPU. Start it on the first host of the list.
# What comes before `--` goes to mpirun, and the rest to `flaxcnn train`.
#
#   launch/mpi.sh -np 16 --host a:8,b:8 -- --config cifar100_hybrid --workdir /shared/hybrid
set -euo pipefail

options=()
while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
done
if (($# < 2)); then
    echo "Usage: $0 MPIRUN_OPTIONS -- FLAXCNN_OPTIONS" >&2
    exit 2
fi
shift

export JAX_COORDINATOR_ADDRESS=${JAX_COORDINATOR_ADDRESS:-$(hostname):29500}
# Each rank tells JAX who it is, since JAX's own detection needs mpi4py under Open MPI 5.
rank='
export JAX_NUM_PROCESSES=$OMPI_COMM_WORLD_SIZE JAX_PROCESS_ID=$OMPI_COMM_WORLD_RANK
export JAX_LOCAL_DEVICE_IDS=$OMPI_COMM_WORLD_LOCAL_RANK
exec flaxcnn train "$@"'
# Unbound, because a rank tied to one core would starve its own input threads.
exec mpirun --bind-to none -x PATH -x JAX_COORDINATOR_ADDRESS "${options[@]}" \
    bash -c "$rank" rank "$@"
