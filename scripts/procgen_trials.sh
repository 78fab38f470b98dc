#!/usr/bin/env bash
# A check of the auxiliary phase against the authors' runs, and the ablations of --preset benchmark. The same
# command goes on after a stop or a kill. Run it in the project's folder.
#     scripts/procgen_trials.sh FOLDER [ninja | ablations]
set -euo pipefail
folder=$1

# The authors' runs with short cycles average 2.7 to 2.8 over rows 21 to 24, and 3.3 to 3.6 over rows 29 to 32.
# On 2 Zen 3 cores, row 24 comes after 2h 20m, and row 32 about 65 minutes later.
ninja() {
    mpirun -np 2 ppg-mpi train --preset ppg --env_name ninja --n_pi 8 --interacts_total 2097152 --seed 0 \
        --log_dir "$folder/ninja" --resume
}

# 12 minutes of the benchmark preset on one core, unless it has a curve: FOLDER NAME GAME [FLAG...]
trial() {
    local run=$1/$2/$3 curve=docs/curves/$2/progress-$3.csv
    [ -e "$curve" ] && return
    timeout --foreground 12m ppg-mpi train --preset benchmark --env_name "$3" --seed 0 --threads 1 \
        --quiet --log_dir "$run" --resume "${@:4}" || [ $? = 124 ] || return
    mkdir -p "${curve%/*}"
    awk -F, '
        NR == 1 { for (i = 1; i <= NF; i++) column[$i] = i; print "Misc/InteractCount,EpRewMean,Misc/TimeElapsed"; next }
        { steps = $column["Misc/InteractCount"]; score = $column["EpRewMean"]; time = $column["Misc/TimeElapsed"] }
        steps % 16384 == 0 && score != "nan" { printf "%d,%.2f,%d\n", steps, score, time }
    ' "$run/progress.csv" >"$curve"
}

# Reads lines of NAME GAME [FLAG...], and keeps every core busy with them.
trials() {
    export -f trial
    xargs -P "$(nproc)" -L 1 bash -c 'trial "$@"' - "$folder"
}

# Each changes one ingredient, and gets the same time. So make them all on one machine, with nothing else running.
# The picture's change is never learned on starpilot, which scrolls, so dodgeball stands in for it there.
ablations() {
    while read -r name games flags; do
        for game in ${games//,/ }; do echo "ablation-$name-easy-run0 $game${flags:+ $flags}"; done
    done <<'LIST' | trials
whole starpilot,maze,dodgeball --seed 2
distilled starpilot,maze,dodgeball --n_pi 8 --n_aux_epochs 1 --aux_mbsize 8 --aux_lr 2e-3 --aux_beta2 0.99 --aux_fraction 0.5
two-epochs starpilot,maze --n_epoch_pi 2 --n_epoch_vf 2
adam starpilot,maze --optimizer adam --lr 5e-4
no-change maze,dodgeball --change_coef 0
no-last-action starpilot,maze --last_action false
shallower starpilot,maze --blocks 0,1,1
LIST
}

for part in ${2:-ninja ablations}; do "$part"; done
