#!/usr/bin/env bash
# Runs that have yet to be made: two checks of fidelity, and the proof of --preset benchmark. The same command
# goes on after a stop or a kill. Run it in the project's folder.
#     scripts/procgen_trials.sh FOLDER [ninja | ppo | games | more | ablations]
set -euo pipefail
folder=$1

# The authors' runs with short cycles average 2.7 to 2.8 over rows 21 to 24, and 3.3 to 3.6 over rows 29 to 32.
# About 3 hours of 2 Zen 5 cores, and over 5 of Zen 3.
ninja() {
    mpirun -np 2 ppg-mpi train --preset ppg --env_name ninja --n_pi 8 --interacts_total 2097152 --seed 0 \
        --log_dir "$folder/ninja" --resume
}

# Whether the first weights explain our lag behind the published PPO: see docs/results.md.
ppo() {
    ppg-mpi sweep "$folder/ppo" --over seed=1,2 --over extension=none,scripts.baselines_start:BaselinesStart \
        --preset ppo --env_name starpilot --distribution_mode easy --workers 1 --max_grad_norm 0.5 \
        --clip_value 0.2 --minibatch_unit step --vfcoef 0.25 --adam_eps 1e-5 --interacts_total 786432
}

benchmark() { ppg-mpi sweep "$folder/$1" --preset benchmark "${@:2}"; }

# A game takes about 80 minutes of one Zen 3 core. Those that have a curve are left out.
game() {
    local run=$1/games/$2 curve=docs/curves/benchmark-easy-run0/progress-$2.csv
    [ -e "$curve" ] && return
    ppg-mpi train --preset benchmark --env_name "$2" --seed 0 --threads 1 --quiet --log_dir "$run" --resume || return
    awk -F, 'NR == 1 || ($2 % 16384 == 0 && $3 != "nan") { print $2 "," (NR == 1 ? $3 : sprintf("%.2f", $3)) }' \
        "$run/progress.csv" >"$curve"
}

games() {
    export -f game
    mkdir -p docs/curves/benchmark-easy-run0
    # shellcheck disable=SC2016
    printf '%s\n' starpilot dodgeball maze plunder bigfish bossfight caveflyer chaser climber coinrun fruitbot heist \
        jumper leaper miner ninja | xargs -P "$(nproc)" -n 1 bash -c 'game "$@"' - "$folder"
}

more() {
    benchmark second-seed --over env_name=starpilot,dodgeball,maze,plunder --seed 1
    benchmark 200-levels --over env_name=starpilot,maze --num_levels 200 --eval_every 1M --seed 0
    benchmark hard --over env_name=starpilot,bigfish --distribution_mode hard --seed 0
}

# Each takes one ingredient away, but for the last, which adds an auxiliary phase.
ablations() {
    while read -r name flags; do
        # shellcheck disable=SC2086
        benchmark "$name" --over env_name=starpilot,maze --interacts_total 2.5M --seed 0 --label "$name" $flags </dev/null
    done <<'LIST'
whole
no-change --change_coef 0
no-last-action --last_action false
unhalved --lr_halved_at none
fixed-horizon --horizon_growth 1
shallower --blocks 0,1,1
distilled --n_pi 8 --n_aux_epochs 1 --aux_mbsize 8 --aux_lr 2e-3 --aux_beta2 0.99
LIST
}

for part in ${2:-ninja ppo games more ablations}; do "$part"; done
