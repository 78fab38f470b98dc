#!/usr/bin/env bash
# A check of the auxiliary phase against the authors' runs, and the ablations of --preset benchmark. The same
# command goes on after a stop or a kill. Run it in the project's folder.
#     scripts/procgen_trials.sh FOLDER [ninja | ablations | candidates]
set -euo pipefail
folder=$1

# The authors' runs with short cycles average 2.7 to 2.8 over rows 21 to 24, and 3.3 to 3.6 over rows 29 to 32.
# On 2 Zen 3 cores, row 24 comes after 2h 20m, and row 32 about 65 minutes later.
ninja() {
    mpirun -np 2 ppg-mpi train --preset ppg --env_name ninja --n_pi 8 --interacts_total 2097152 --seed 0 \
        --log_dir "$folder/ninja" --resume
}

# The start of a benchmark run on one core, unless it has a curve: FOLDER NAME GAME STEPS [FLAG...]
# It is stopped from outside, since a lower interacts_total would change its schedules.
trial() {
    local run=$1/$2/$3 curve=docs/curves/$2/progress-$3.csv
    [ -e "$curve" ] && return
    ppg-mpi train --preset benchmark --env_name "$3" --seed 0 --threads 1 --quiet --log_dir "$run" --resume "${@:5}" &
    until awk -F, -v last="$4" 'NR > 1 && $2 >= last { done = 1 } END { exit !done }' "$run/progress.csv" 2>/dev/null; do
        kill -0 $! 2>/dev/null || return
        sleep 5
    done
    kill $! && wait $!
    mkdir -p "${curve%/*}"
    awk -F, -v last="$4" '
        NR == 1 { print "Misc/InteractCount,EpRewMean" }
        NR > 1 && $2 <= last && $2 % 16384 == 0 && $3 != "nan" { printf "%d,%.2f\n", $2, $3 }
    ' "$run/progress.csv" >"$curve"
}

# Reads lines of NAME GAME STEPS [FLAG...], and keeps every core busy with them.
trials() {
    export -f trial
    xargs -P "$(nproc)" -L 1 bash -c 'trial "$@"' - "$folder"
}

# Each changes one ingredient, and gets the steps that it makes while the whole preset makes 1M (docs/results.md).
# A clock would not be fair: a shared machine's speed can halve from one run to the next.
# The horizon hardly grows in 1M steps, so it gets a whole run of 4M, which is first since it is longest.
ablations() {
    while read -r name games steps flags; do
        for game in ${games//,/ }; do echo "ablation-$name-easy-run0 $game $steps${flags:+ $flags}"; done
    done <<'LIST' | trials
fixed-horizon starpilot 3997696 --interacts_total 4M --horizon_growth 1
distilled starpilot,maze,dodgeball 670000 --n_pi 8 --n_aux_epochs 1 --aux_mbsize 8 --aux_lr 2e-3 --aux_beta2 0.99 --aux_fraction 0.5
shallower starpilot,maze 1100000 --blocks 0,1,1
flattened starpilot 850000 --encoder impala --change_coef 0
adam starpilot 1040000 --optimizer adam --lr 5e-4
two-epochs starpilot 640000 --n_epoch_pi 2 --n_epoch_vf 2
no-last-action maze 1030000 --last_action false
no-change maze 1020000 --change_coef 0
LIST
}

# Candidates for a better preset, on the first 4M steps of its 8M schedule. "lean" drops the two ingredients
# that gave nothing in the ablations, and each of the others changes one more thing.
candidates() {
    local lean="--blocks 0,1,1 --horizon_growth 1"
    while read -r name flags; do
        for game in ninja caveflyer starpilot plunder; do
            echo "candidate-$name-easy-run0 $game 3997696 $lean${flags:+ $flags}"
        done
    done <<'LIST' | trials
lean
distilled --n_pi 8 --n_aux_epochs 1 --aux_mbsize 8 --aux_lr 2e-3 --aux_beta2 0.99 --aux_fraction 0.5
large-batch --num_envs 64 --lr_halved_at none
long-horizon --gamma 0.997
LIST
}

for part in ${2:-ninja ablations}; do "$part"; done
