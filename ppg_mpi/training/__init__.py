"""The loop, its phases, their objectives and optimisers, and extensions. Start at loop.py."""
