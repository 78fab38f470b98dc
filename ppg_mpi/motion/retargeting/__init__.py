"""Retargeting: from a BVH recording of a person to a clip for a character or a robot."""
