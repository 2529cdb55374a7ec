#!/usr/bin/env bash
# Runs a set of experiments on one machine, without Slurm. See docs/dgx.md.
#
#   CONFIG=llama31_8b_h100_1x8 CONT=llama31-bench DATADIR=/data LOGDIR=/logs NEXP=10 scripts/run_with_docker.sh [key=value...]
set -euo pipefail

refuse() { echo "error: $*" >&2; exit 2; }
for name in CONFIG CONT DATADIR LOGDIR; do
  [[ -n ${!name:-} ]] || refuse "$name is not set"
done
[[ ${NEXP:=1} =~ ^[1-9][0-9]*$ ]] || refuse "NEXP: should be a whole number, at least 1"
[[ -d $DATADIR ]] || refuse "DATADIR: $DATADIR is not a folder"
docker image inspect "$CONT" >/dev/null 2>&1 || refuse "CONT: docker has no image $CONT; build or pull it first"
mkdir -p "$LOGDIR" || refuse "LOGDIR: cannot write to $LOGDIR"
DATADIR=$(realpath -- "$DATADIR") LOGDIR=$(realpath -- "$LOGDIR")

options=(--rm --init --gpus=all --ipc=host --ulimit=memlock=-1 --ulimit=stack=67108864 --stop-timeout=600
  "--user=$(id -u):$(id -g)" --env=HOME=/tmp --env=USER=llama31-bench --env=MLPERF_CACHES_CLEARED)
mount() { options+=("--mount=type=bind,\"source=${1//\"/\"\"}\",\"target=${1//\"/\"\"}\"${2:-}"); } # a line of CSV
mount "$LOGDIR"
[[ $DATADIR == "$LOGDIR" ]] || mount "$DATADIR" ,readonly
if [[ -f $CONFIG ]]; then # its folder, for the files that it extends
  CONFIG=$(realpath -- "$CONFIG") folder=$(dirname -- "$(realpath -- "$CONFIG")")
  [[ $folder == "$DATADIR" || $folder == "$LOGDIR" ]] || mount "$folder" ,readonly
fi
for name in $(compgen -e | grep -E '^(NCCL|NVTE|CUDA|WANDB|HF)_' || true); do
  options+=("--env=$name")
done
read -ra seeds <<<"${SEEDS:-}"

verdict=0
for ((number = 0; number < NEXP; number++)); do
  run=$LOGDIR/run_$number result=$LOGDIR/result_$number.txt
  if [[ ! -e $result ]]; then
    export MLPERF_CACHES_CLEARED=0
    if [[ ${CLEAR_CACHES:-1} != 0 ]] && bash -c "${DROPCACHE_CMD:-sync && sudo -n /sbin/sysctl vm.drop_caches=3}"; then
      MLPERF_CACHES_CLEARED=1
    else
      echo "warning: the page cache was not dropped, and the log will say so" >&2
    fi
    status=0
    docker run "${options[@]}" "$CONT" llama31-bench train "$CONFIG" "data.root=$DATADIR" \
      ${seeds[number]:+"seed=${seeds[number]}"} "$@" "output_dir=$run" || status=$?
    ((status == 0 || status == 3)) || exit "$status"
    cp -- "$run/mllog.txt" "$result"
  fi
  grep -q '"run_stop".*"status": "success"' "$result" || verdict=3
done
exit "$verdict"
