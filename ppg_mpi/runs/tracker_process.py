"""The script that tracker.py starts. It reads one JSON object per line, and passes each on to W&B."""

import json
import signal
import sys

import wandb

SECONDS_TO_FINISH = 600


def main() -> None:
    """Read `wandb.init`'s arguments from the first line of standard input, and log the other lines."""
    # Skip a line without a newline, which the training job was writing when it was killed.
    messages = (json.loads(line) for line in sys.stdin if line.endswith("\n"))
    run = wandb.init(**next(messages), resume="allow")
    first_new_step = run.step
    exit_code = 1
    for message in messages:
        if "exit_code" in message:
            exit_code = message["exit_code"]
        # Skip steps that wandb already has, since a resumed run repeats the rows since its checkpoint.
        elif message["step"] >= first_new_step:
            row = message.get("scalars") or {"video": wandb.Video(message["clip"], format="mp4")}
            run.log(row, step=message["step"])
    # Set a deadline for wandb to finish: if the training job was killed, nothing else would end this process.
    signal.alarm(SECONDS_TO_FINISH)
    run.finish(exit_code)


if __name__ == "__main__":
    main()
