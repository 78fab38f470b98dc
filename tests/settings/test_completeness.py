"""Every setting has a test of what it means.

A setting of the algorithm gets a test in this folder, marked with `@checks`. Its expected value is worked out
from the manual's formulas. A test that only finds the weights changed would pass a wrong sign.
"""

import dataclasses
import importlib
from pathlib import Path

from ppg_mpi import Config
from tests.support import ROOT

# These have no formula. They concern files, jobs or other libraries, and are tested with those.
TESTED_ELSEWHERE = {
    "atari": "test_frames_are_standard_and_episodes_are_restored_without_loading_the_rom",
    "log_info": "test_memory_solves_what_cannot_be_solved_without",
    "critic_obs": "test_the_critics_parts_reach_the_value_and_never_the_action",
    "policy_obs": "test_the_policy_sees_only_its_own_groups",
    "env_version": "test_a_release_and_this_tree_continue_its_runs_to_the_same_bits",
    "vec_env_fn": "test_a_function_by_name_is_found_by_every_command",
    "env_processes": "test_they_step_at_the_same_time_and_play_as_they_would_here",
    "opponents": "test_snapshots_play_their_share_and_are_not_learned_from",
    "demonstrations": "test_a_clone_has_the_normaliser_the_actions_and_the_noise_of_its_episodes",
    "clone_updates": "test_the_episodes_kept_aside_are_not_learned_from",
    "value_warmup": "test_only_the_value_learns_during_the_warm_up",
    "overlap": "test_it_gives_the_bits_and_the_logs_of_staleness",
    "preempt": "test_a_straggler_is_cut_short_and_the_record_repeats_the_run",
    "preempt_from": "test_a_straggler_is_cut_short_and_the_record_repeats_the_run",
    "init_from": "test_a_new_run_starts_from_weights_and_their_normaliser",
    "label": "test_many_runs_give_one_table_and_labels_and_tasks_group_them",
    "extension_kwargs": "test_extensions_apply_in_order_with_their_own_arguments",
    "train_mode": "test_a_run_of_an_earlier_release_stays_in_eval_mode",
    "snapshot_every": "test_snapshots_and_the_best_survive_a_resume_and_stand_alone",
    "stop_at_return": "test_a_run_stops_at_a_return_and_stays_stopped",
    "aux_store": "test_replay_gives_the_same_weights_as_stored_frames",
    "backend": "test_features_differ_but_backends_and_communicators_do_not",
    "checkpoint_minutes": "test_checkpoints_follow_the_clock_and_two_are_kept",
    "device": "test_cuda_agrees_with_the_cpu",
    "eval_episodes": "test_held_out_scores_leave_the_weights_alone",
    "eval_every": "test_held_out_scores_leave_the_weights_alone",
    "log_dir": "test_run_folder",
    "lossy_resume": "test_what_cannot_be_kept_is_named_at_the_start_and_stops_a_resume",
    "fresh_episodes": "test_a_failure_is_saved_first_and_fresh_episodes_get_past_it",
    "env_restarts": "test_the_limit_is_for_the_whole_run",
    "log_wrapped_rewards": "test_the_logs_and_eval_have_the_tasks_own_returns",
    "log_new_eps": "test_new_episodes_are_each_logged_once",
    "tensorboard": "test_tensorboard_has_each_row_once_across_a_resume",
    "quiet": "test_quiet_prints_only_warnings",
    "video_every": "test_clips_reach_the_folder_and_tensorboard_across_a_resume",
    "wandb": "test_a_resumed_run_continues_its_wandb_run",
    "timeout": "test_a_failure_on_one_rank_ends_the_job_and_says_why",
}


def checked_here():
    names = [path.stem for path in Path(__file__).parent.glob("test_*.py")]
    modules = [importlib.import_module(f"tests.settings.{name}") for name in names]
    tests = [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]
    return {setting for test in tests for setting in getattr(test, "checked_settings", ())}


def test_every_setting_has_a_test():
    assert checked_here() | set(TESTED_ELSEWHERE) == {field.name for field in dataclasses.fields(Config)}


def test_the_tests_that_are_named_here_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [test for test in TESTED_ELSEWHERE.values() if f"def {test}(" not in sources] == []
