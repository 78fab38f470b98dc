"""The training loop, its phases, their losses and optimisers, and extensions. Start reading at loop.py."""
