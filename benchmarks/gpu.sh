#!/usr/bin/env bash
# Runs the GPU tests and benchmarks, and appends a section for each part to one report.
#
#   bash benchmarks/gpu.sh path/to/arcface_torch path/to/ARoFace [PART ...]
#
# Part              What it reports                                                   Needs
# tests             The tests marked `cuda` outside tests/host, with each failure's trace
# runs              Those in tests/host, which are complete training runs
# speed             loops.py: the three lines with and without the experimental paths, and `train`
# heads             parts.py
# onnx              `finetune` and `eval` with and without the experimental paths     MODEL, TRAIN, TEST
# accuracy-RECIPE   `darface train`, then `darface eval --folder` of all runs so far  TRAIN, TEST
#
# By default all parts run, with the recipes off, paper and darface. A part that fails or exceeds TIMEOUT does not stop
# the others. The environment gives the inputs and overrides the defaults below: TRAIN and TEST are directories of
# aligned faces with different identities, and MODEL is an ONNX recognition model.
set -uo pipefail
host=$(realpath -e "${1:?pass the arcface_torch directory}") || exit 2
aroface=$(realpath -e "${2:?pass the ARoFace directory}") || exit 2
shift 2
root=$(realpath "$(dirname "$0")/..")

: "${REPORT:=gpu-report.md}" "${OUTPUT:=work_dirs/gpu}" "${TIMEOUT:=560}" "${WORKERS:=8}"
: "${CASES:=r50:128:93431}" "${ROUNDS:=3}" "${FINETUNE_OPTIONS:=}"
: "${NETWORK:=r50}" "${BATCH_SIZE:=128}" "${EPOCHS:=44}"
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} ARCFACE_TORCH=$host COLUMNS=160 PYTHONUNBUFFERED=1
export host aroface root OUTPUT WORKERS CASES ROUNDS FINETUNE_OPTIONS NETWORK BATCH_SIZE EPOCHS
unset DARFACE_EXPERIMENTAL_GPU

run_pytest() {
    local options=(-m cuda -v -ra --tb=short --durations=5)
    if ((WORKERS > 1)) && python -c "import xdist" 2>/dev/null; then options+=(-n "$WORKERS"); fi
    cd "$root" && OMP_NUM_THREADS=2 python -m pytest "${options[@]}" "$@"
}

# Runs `darface` without and with the experimental paths, and prints the ratio of the wall-clock times.
compare_paths() {
    local milliseconds=() flag start
    for flag in 0 1; do
        rm -f "$OUTPUT/tuned.onnx"
        start=$(date +%s%3N)
        DARFACE_EXPERIMENTAL_GPU=$flag python -m darface_plugin "$@" || return
        milliseconds+=($(($(date +%s%3N) - start)))
    done
    awk "BEGIN { printf \"$1: %.1f s by default, %.1f s experimental, speed-up %.2f\n\", \
        ${milliseconds[0]} / 1e3, ${milliseconds[1]} / 1e3, ${milliseconds[0]} / ${milliseconds[1]} }"
}

compare_onnx_paths() {
    local status=0
    : "${MODEL:?set it to an ONNX model}" "${TRAIN:?set it to a directory}" "${TEST:?set it to a directory}"
    compare_paths eval "$MODEL" --folder "$TEST" || status=$?
    compare_paths finetune "$MODEL" "$TRAIN" --out "$OUTPUT/tuned.onnx" $FINETUNE_OPTIONS || status=$?
    return $status
}

measure_accuracy() {
    local directory=$OUTPUT/$1 status=0
    : "${TRAIN:?set it to a directory}" "${TEST:?set it to a directory}"
    rm -rf "$directory"
    echo "config = dict(network='$NETWORK', batch_size=$BATCH_SIZE, num_epoch=$EPOCHS, fp16=True, frequent=200," \
        "num_workers=$WORKERS, save_all_states=False, darface=dict(recipe='$1', tune=True))" >"$directory.py"
    python -m darface_plugin train "$directory.py" --host "$host" --set "rec=$TRAIN" --set "output=$directory" \
        >"$directory.log" 2>&1 || status=$?
    tail -n 30 "$directory.log"
    ((status == 0)) || return $status
    python -m darface_plugin eval "$OUTPUT"/*/model.pt --folder "$TEST" --host "$host"
}

run_part() {
    case $1 in
    tests) run_pytest tests --ignore tests/host ;;
    runs) run_pytest tests/host ;;
    speed) python "$root/benchmarks/loops.py" "$host" "$aroface" --rounds "$ROUNDS" --cases $CASES ;;
    heads) python "$root/benchmarks/parts.py" "$host" ;;
    onnx) compare_onnx_paths ;;
    accuracy-?*) measure_accuracy "${1#accuracy-}" ;;
    *) echo "Unknown part '$1'. The comment at the top of gpu.sh lists the parts." && return 2 ;;
    esac
}
export -f run_pytest compare_paths compare_onnx_paths measure_accuracy run_part

(($#)) || set -- tests runs speed heads onnx accuracy-off accuracy-paper accuracy-darface
mkdir -p "$OUTPUT" "$(dirname "$REPORT")"
machine=$(python -c "import torch; cuda = torch.cuda
print(cuda.get_device_name() if cuda.is_available() else 'no GPU', 'torch ' + torch.__version__, sep=', ')")
exit_status=0
for part; do
    SECONDS=0
    {
        printf '## %s\n\n%s, %s\n\n```\n' "$part" "$(date -u +%FT%RZ)" "$machine"
        # On SIGINT, pytest still prints the traces of the tests that have failed.
        timeout --signal=INT --kill-after=20 "$TIMEOUT" bash -c 'run_part "$0"' "$part" 2>&1 </dev/null
        status=$?
        printf '```\n\n%s: exit status %d after %d s (124 or 137 is a timeout)\n\n' "$part" $status $SECONDS
        exit $status
    } | tee -a "$REPORT" || exit_status=1
done
grep ': exit status ' "$REPORT"
exit $exit_status
