#!/usr/bin/env bash
# Runs that have yet to be made, in order: two checks of fidelity, then trials towards a preset that reaches
# the Procgen paper's final score. The same command goes on after a stop or a kill.
#     scripts/procgen_trials.sh FOLDER [ninja | ppo | trials]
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

# Each changes one thing, beside predicting the picture's change, which gets both games started.
trials() {
    while read -r name flags; do
        # shellcheck disable=SC2086
        ppg-mpi sweep "$folder/$name" --over env_name=dodgeball,maze --preset rapid --seed 0 --change_coef 1 \
            --lr_schedule constant --interacts_total 3M --label "$name" $flags </dev/null
    done <<'LIST'
base
half-rate --lr 1e-3
two-epochs --n_epoch_pi 2 --n_epoch_vf 2
wide-strided --stride 2 --chans 32,32,64 --blocks 1,1,1
wide --chans 16,32,64
deeper --chans 16,16,32,64 --blocks 0,1,1,1
distilled --n_pi 8 --n_aux_epochs 1 --aux_mbsize 8 --aux_lr 2e-3 --aux_beta2 0.99
LIST
}

for part in ${2:-ninja ppo trials}; do "$part"; done
